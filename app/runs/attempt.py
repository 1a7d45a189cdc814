"""Locks a run's folder for one attempt, and records the error there if the attempt fails.

An attempt is one execution of a job. A run that is stopped and continued has several.
"""

import errno
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from app import terminal
from app.config.job import Job
from app.core.checkpoint import folders as checkpoint_folders
from app.errors import Failure, Refusal, describe, refusing_unwritable
from app.runs import stalls
from app.runs.cancelling import stopping_on_request
from app.runs.folder import RunFolder

_LOCK = ".lock"
_FIRST_FAILURE = ".failure"


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Lock a folder against other processes, and yield the inode of its lock file.

    The operating system releases the lock if this process dies. The lock file is removed afterwards
    if the folder holds nothing else.
    """
    with refusing_unwritable():
        file = (folder / _LOCK).open("a")
    with file:
        inode = os.fstat(file.fileno()).st_ino
        try:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise Refusal(
                    f"another process is running in {folder}. Wait for it, or choose another name."
                ) from None
            raise Refusal(
                f"cannot lock {folder}: {error.strerror}. Put the run on a file system with locks."
            ) from None
        try:
            yield inode
        finally:
            if _lock_inode(folder) == inode and list(folder.iterdir()) == [folder / _LOCK]:
                (folder / _LOCK).unlink()


def checked_folder(job: Job) -> RunFolder:
    """Return the job's folder for writing, or fail if it is no longer the one that was locked.

    It may have been deleted or moved, and another process may have made a new one of that name.
    """
    if not _is_still_own(job):
        raise Failure(
            f"error: {job.folder} was deleted or moved while this run was in it. The run stops, "
            "and writes nothing more."
        )
    return RunFolder(job.folder)


def _is_still_own(job: Job) -> bool:
    return job.lock_inode in (None, _lock_inode(job.folder))


def _lock_inode(folder: Path) -> int:
    try:
        return (folder / _LOCK).stat().st_ino
    except OSError:
        return -1


def is_locked(folder: Path) -> bool:
    """Return whether another process holds the folder's lock. If in doubt, return True."""
    try:
        with (folder / _LOCK).open() as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


@contextmanager
def lock_job_folder(job: Job) -> Iterator[Job]:
    """Check and lock the job's folder, and yield the job with its `lock_inode` filled in."""
    RunFolder(job.folder).check_usable(job.config.mode)
    with locked(job.folder) as inode, stopping_on_request(job.folder):
        with refusing_unwritable():
            # Test that files can be made: the lock file may be the only writable thing here.
            (job.folder / _FIRST_FAILURE).touch()
            (job.folder / _FIRST_FAILURE).unlink()
        stalls.clear(job.folder)
        try:
            yield replace(job, lock_inode=inode)
        finally:
            terminal.copy_to(None)


@contextmanager
def recording_failure(job: Job, shared: bool, signal_number: Callable[[], int]) -> Iterator[None]:
    """Record an error or a Ctrl-C from the block in the run's folder, and raise it again.

    An error is raised as a `Failure`, except for a `Refusal` in a run of one rank. `shared` says
    that several ranks run the job. Only the first of them to fail then reports its error.
    """
    folder = RunFolder(job.folder)
    before = folder.result()
    try:
        yield
    except KeyboardInterrupt:
        terminal.console.show_cursor()  # rank 0 may have been killed with its bar showing
        if _is_still_own(job) and (now := folder.result()) != before and now["status"] == "running":
            with suppress(OSError):  # several ranks may write it at once
                folder.update_result(status="interrupted", signal=signal_number() or signal.SIGINT)
        raise
    except Exception as error:
        terminal.console.show_cursor()
        checked_folder(job)  # raises if the folder has been deleted or moved
        if shared and not _is_first_to_fail(job.folder):
            raise Failure("") from error  # this rank only lost its connection to the first
        # If the run has stalled, report that: this error only comes from shutting the run down.
        now, message = folder.result(), stalls.verdict_in(job.folder) or describe(error)
        has_begun = now != before
        # A refused single run leaves the folder as it was. A sweep's report needs the cause.
        if has_begun or job.in_sweep or not isinstance(error, Refusal):
            checkpoint_folders.discard_staged(folder.checkpoints)
            # An attempt that never began keeps the status that an earlier one reached. Not so in
            # a sweep, where the old result would be mistaken for that of the requested job.
            status = "failed" if has_begun or job.in_sweep else now.get("status", "failed")
            with suppress(OSError):  # the error itself may be a full disk
                folder.update_result(status=status, error=message)
                with folder.log.open("a", encoding="utf-8") as log:
                    print(message, file=log)
        if isinstance(error, Refusal) and not shared:
            raise
        raise Failure(message) from error


def _is_first_to_fail(folder: Path) -> bool:
    """Try to create the failure marker, and return False if another rank has done so already."""
    try:
        (folder / _FIRST_FAILURE).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
