"""The `cancel` command, which stops runs and sweeps with their work saved. It needs no torch."""

import time
from pathlib import Path

from app import terminal
from app.commands.arguments import Parser, runs_and_sweeps_at
from app.errors import Failure
from app.runs.attempt import is_locked
from app.runs.cancelling import request_stop
from app.runs.folder import RunFolder
from app.runs.states import Found, find, follow_up_note
from app.sweeps.slurm_queue import Queue, QueuedJob, cancel_jobs

_SECONDS_TO_SAVE = 300
_SECONDS_FOR_SLURM = 30


def main(arguments: list[str]) -> int:
    parser = Parser("cancel", "Stop runs or sweeps, here or on SLURM, with their work saved.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="a run or a sweep")
    found = runs_and_sweeps_at(parser.parse_args(arguments).folders)
    # A sweep's own process stops its jobs, and must not start others meanwhile.
    sweeps = [each.path for each in found if each.jobs]
    stopped = _stop_processes(sweeps)
    for sweep in sweeps:  # a command that waits for SLURM holds no lock
        request_stop(sweep)
    # Look again, since it may have added jobs. SLURM may also requeue one while it saves.
    found = [again for each in found for again in find(each.path)]
    for _ in range(2):
        stopped |= _stop_jobs(found)
    for each in found:
        if stopped & {each.path, *each.jobs}:
            how = "" if each.jobs else f" at step {RunFolder(each.path).result().get('step', 0)}"
            terminal.say(f"{each.path} has stopped{how}.")
    if stopped:
        terminal.say("To continue, repeat the command that started it.")
    else:
        terminal.say("Nothing is running or queued there.")
    return 0


def _stop_jobs(found: list[Found]) -> set[Path]:
    """Stop the runs and the SLURM jobs of these folders. Return the folders that had any."""
    runs = [path for each in found for path in each.jobs or [each.path]]
    notes = {path: RunFolder(path).job_info() for path in runs}
    notes |= {each.path: follow_up_note(each.path) for each in found if each.jobs}
    submitted = {path: noted for path, noted in notes.items() if noted.get("slurm_job")}
    on_slurm: dict[Path, QueuedJob] = {}
    if submitted:
        queue = Queue(_SECONDS_FOR_SLURM)
        jobs = {path: queue.active_job(path, noted) for path, noted in submitted.items()}
        on_slurm = {path: job for path, job in jobs.items() if job}
    # A job that trains is asked to stop, since after scancel it would have only seconds to save.
    not_training = [path for path in on_slurm if path not in runs or not is_locked(path)]
    for path in not_training:
        request_stop(path)
    cancel_jobs([on_slurm[path] for path in not_training])
    # A completing job has stopped by itself. It was cancelled only since SLURM may requeue it.
    were_at_work = {path for path in not_training if on_slurm[path].state != "completing"}
    return _stop_processes(runs) | were_at_work


def _stop_processes(folders: list[Path]) -> set[Path]:
    """Ask whatever holds these folders to stop, wait for that, and return the folders."""
    held = [folder for folder in folders if is_locked(folder)]
    for folder in held:
        request_stop(folder)
    if held:
        terminal.say("Saving, then stopping. That goes on if you press Ctrl-C.")
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    while left := [folder for folder in held if is_locked(folder)]:
        if time.monotonic() > deadline:
            raise Failure(
                f"error: {left[0]} has not stopped in {_SECONDS_TO_SAVE} s, and may still be "
                "saving. If it hangs, or an earlier version of samerun has started it, end it with "
                "kill or scancel."
            )
        time.sleep(0.2)
    return set(held)
