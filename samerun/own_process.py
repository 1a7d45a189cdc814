"""The run of a `Session` in a process that samerun has not started: a script's, or a notebook's."""

import atexit
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from app import terminal
from app.config.checks import requested_ranks
from app.config.command import quoted
from app.config.job import Job
from app.config.scripts import NOTEBOOK, args_of
from app.core.distributed.allocation import allocation
from app.errors import Failure, Interrupted, Refusal, describe, refusing_unwritable, with_users_line
from app.launch.devices import choose_placement
from app.launch.requeueing import Requeueing
from app.launch.starting import rank_runtime
from app.launch.stopping import Stop, catching_signals
from app.modes import locked_job
from app.modes.train import find_start_together, leave_as_it_is
from app.runner import Composer
from app.runs.attempt import recording_failure
from app.runs.summary import summarize
from app.scripts.loop import ScriptLoop
from samerun.running import Folder, compose_with
from samerun.surroundings import set_until_undone

if TYPE_CHECKING:
    from types import TracebackType

_unfinished: "OwnProcess | None" = None


def compose_job(overrides: Sequence[str], config_dir: Folder | None, keys: dict[str, Any]) -> Job:
    """Return the job of the running script, with its flags and the arguments of its `Session`."""
    if {"-m", "--multirun"} & set(overrides):
        raise Refusal("a Session is one run. To sweep, use python -m app -m script=FILE.")
    file = _main_file()
    script, args = (str(file), args_of(sys.argv[1:])) if file else (NOTEBOOK, {})
    composer = compose_with(
        lambda command: Composer(command, script=script, args=args),
        list(overrides),
        config_dir,
        keys,
    )
    if composer.composed_job is None:
        raise Refusal("no run was made in this process. Leave out flags such as --cfg.")
    return composer.composed_job


class OwnProcess:
    """Opens a run in this process, and ends it as the script ends: finished, stopped or failed."""

    def __init__(
        self, overrides: Sequence[str], config_dir: Folder | None, keys: dict[str, Any]
    ) -> None:
        global _unfinished
        if _unfinished:
            _unfinished.abandon()
        self._is_notebook = _main_file() is None and sys.argv[0] not in ("-c", "-")
        self._undo, self._exit_status = ExitStack(), None
        if not self._is_notebook and not isinstance(sys.excepthook, _ErrorReport):
            sys.excepthook = _ErrorReport(sys.excepthook)
        names_strategy = "strategy" in keys or any(str(o).startswith("strategy") for o in overrides)
        under_launcher = ["strategy=auto"] if allocation() and not names_strategy else []
        job = _for_this_process(compose_job([*under_launcher, *overrides], config_dir, keys))
        self.loop = self._undo.enter_context(self._attempt(job))
        self.loop.end_script, self.loop.catches_signals = self._exit_stopped, self._is_notebook
        _unfinished = self
        self._undo.callback(self._forget)
        atexit.register(self._at_exit)
        if not self._is_notebook:
            set_until_undone(sys, "exit", self._noting_status(sys.exit), self._undo)

    def finish(self) -> None:
        try:
            self.loop.finish()
        except Exception as error:
            self.fail(error)
        self._undo.close()

    def fail(self, error: BaseException) -> NoReturn:
        """Record an error or a Ctrl-C in the run's folder, and raise what the user should see."""
        with self._undo:
            raise error

    def abandon(self) -> None:
        """End a run that its script or notebook has left unfinished."""
        with suppress(KeyboardInterrupt, Interrupted):
            self.fail(KeyboardInterrupt())
        if self.loop.record.is_open and self.loop.runtime.ranks.is_main:
            folder = terminal.short_path(self.loop.job.folder)
            terminal.notice(f"{folder} is left unfinished, since session.finish() was not called")

    @contextmanager
    def _attempt(self, job: Job) -> Iterator[ScriptLoop]:
        """Do around the block what `python -m app` does around a job."""
        requeueing = Requeueing()
        signals = nullcontext(Stop()) if self._is_notebook else catching_signals(announce=True)
        with refusing_unwritable():
            job.folder.mkdir(parents=True, exist_ok=True)
        with signals as stop, _removed_if_empty(job.folder), locked_job(job) as (job, ranks):
            try:
                with recording_failure(job, ranks.size > 1, lambda: stop.signal):
                    start = find_start_together(job, ranks)
                    if start is not None:
                        placement = choose_placement(job.config)
                        with rank_runtime(job.config, placement, ranks, stop) as runtime:
                            loop = ScriptLoop(job, start, runtime, stop)
                            with closing(loop):
                                yield loop
            except KeyboardInterrupt:
                raise Interrupted(stop.signal or signal.SIGINT) from None
            result = leave_as_it_is(job, ranks) if start is None else loop.result
            assert result is not None
            if ranks.is_main:
                summarize(result, job)
            if result["status"] == "interrupted":
                requeueing.exit_stopped(stop.signal or result["signal"])
        if start is None:  # the script would go on with untrained weights
            raise SystemExit

    def _exit_stopped(self) -> NoReturn:
        try:
            self._undo.close()
        except Interrupted:
            if self._is_notebook:
                raise KeyboardInterrupt from None
            raise
        raise SystemExit

    def _noting_status(self, exit: Any) -> Any:
        """Wrap `sys.exit`, since a function of `atexit` cannot learn the status otherwise."""

        def noting(status: Any = None) -> Any:
            self._exit_status = status
            return exit(status)

        return noting

    def _at_exit(self) -> None:
        if self._is_notebook:
            self.abandon()
            return
        try:
            if self._exit_status:
                self.fail(Failure(f"error: the script has exited with {self._exit_status}"))
            self.finish()
        except Exception as error:
            if not self._exit_status:
                # An error here would not change the status of the process.
                print(describe(error), file=sys.stderr, flush=True)
                sys.stdout.flush()
                os._exit(2 if isinstance(error, Refusal) else 1)

    def _forget(self) -> None:
        global _unfinished
        _unfinished = None
        atexit.unregister(self._at_exit)


class _ErrorReport:
    """A `sys.excepthook` that records the script's error in its run, and keeps refusals short."""

    def __init__(self, before: Any) -> None:
        self._before = before

    def __call__(self, kind: type, error: BaseException, traceback: "TracebackType | None") -> None:
        shown = with_users_line(error) if isinstance(error, Refusal) else error
        if _unfinished:
            with suppress(Exception):
                _unfinished.fail(shown)
        if not isinstance(error, Refusal | Failure):
            self._before(kind, error.with_traceback(traceback), traceback)
            return
        print(describe(shown), file=sys.stderr)
        raise SystemExit(2 if isinstance(error, Refusal) else 1)


def _main_file() -> Path | None:
    file = getattr(sys.modules["__main__"], "__file__", None)
    return Path(file).absolute() if file and Path(file).is_file() else None


def _for_this_process(job: Job) -> Job:
    """Refuse what only `python -m app` can do, and give the job its way to be continued."""
    config = job.config
    asked = {
        "mode=verify": config.mode == "verify",
        "code=stored": config.code == "stored",
        f"devices={config.devices}": not allocation() and (requested_ranks(config) or 1) > 1,
    }
    for setting, is_asked in asked.items():
        if is_asked:
            raise Refusal(
                f"{setting} needs samerun to start the script, which is running already. Use "
                f"python -m app script=FILE {setting}"
            )
    if not allocation() and config.devices == "auto":
        job = replace(job, config=replace(config, devices=1))
    folder = quoted(terminal.short_path(job.folder))
    if config.script == NOTEBOOK:
        how = "repeat the cells"
        how += "" if job.is_named else f", with 'hydra.run.dir={folder}' added to Session"
    elif job.is_named:
        how = "repeat the command"
    else:
        how = shlex.join(["python", "-m", "app", f"resume={folder}", f"hydra.run.dir={folder}"])
    return replace(job, continue_command=how)


@contextmanager
def _removed_if_empty(folder: Path) -> Iterator[None]:
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()
