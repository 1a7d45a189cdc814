"""Wait for submitted SLURM jobs, and print how each of them ends."""

import shlex
import sys
import time
from pathlib import Path
from typing import Any

from app import terminal
from app.errors import Refusal
from app.runner import Runner
from app.runs.attempt import is_locked
from app.runs.states import last_lines
from app.sweeps.planning import PlannedJob
from app.sweeps.slurm_queue import Queue


def wait_for_jobs(entries: list[PlannedJob], runner: Runner) -> None:
    """Poll SLURM until all the jobs have ended. Ctrl-C ends the wait, but not the jobs."""
    if not entries:
        return
    terminal.say("Waiting. The jobs carry on if you press Ctrl-C or close this terminal.")
    if runner.rung:
        terminal.say("The next rung is submitted by this command, or by a repeat of it.")
    waiting = {entry.job.folder: entry for entry in entries}
    states: dict[Path, str] = {}
    began = time.monotonic()
    earlier = {path: entry.folder.result() for path, entry in waiting.items()}
    try:
        while waiting:
            time.sleep(min(30, 1 + (time.monotonic() - began) / 60))
            try:
                queue = Queue()
            except Refusal:  # a busy controller answers next time
                continue
            for path, entry in list(waiting.items()):
                noted = entry.folder.job_info()
                job = queue.active_job(path, noted)
                if not job and not is_locked(path):
                    _print_ending(waiting.pop(path), noted.get("slurm_job", ""), earlier[path])
                elif job and job.state == "running" and states.get(path) != "running":
                    terminal.say(f"job {job.id} is running")
                states[path] = job.state if job else ""
    except KeyboardInterrupt:
        sweep = shlex.quote(terminal.short_path(runner.sweep_folder or Path()))
        terminal.say(f"\nThe jobs carry on. To see their progress: python -m app status {sweep}")
        terminal.say(f"To save and stop them: python -m app cancel {sweep}")
        if runner.rung:
            terminal.say(f"They pause at this rung. To go on: {entries[0].job.continue_command}")
        raise


def _print_ending(entry: PlannedJob, job_id: str, earlier: dict[str, Any]) -> None:
    """Print how a job ended. `earlier` is the result that its folder held before the wait."""
    result, job_info = entry.folder.result(), entry.folder.job_info()
    job = f"job {job_id} ({entry.job.folder.name})"
    is_new = bool(result) and result != earlier  # a job may end before it has written a result
    if entry.has_finished():
        is_paused = result["status"] == "paused"
        terminal.say(f"{job} paused at step {result['step']}" if is_paused else f"{job} finished")
    elif is_new and result["error"]:
        print(f"{job} failed:\n{result['error']}", file=sys.stderr)
    elif is_new and result["status"] == "interrupted":
        terminal.say(f"{job} was stopped, and saved at step {result['step']}")
    else:
        entry.folder.update_job_info(has_left_queue=True)
        log = Path(job_info.get("slurm_log", entry.folder.log))
        # A task on a bad node fails alone, and the others' logs say only that they were killed.
        logs = [log, *sorted(log.parent.glob(f"{job_id}_*_log{log.suffix}"))]
        for candidate in logs:
            if any(line.startswith("error: ") for line in _last_lines(candidate)):
                log = candidate
                break
        ending = _last_lines(log)
        why = "\n".join([f"The end of {log}:", *ending]) if ending else "It left no log."
        print(f"{job} ended without a result. {why}", file=sys.stderr)


def _last_lines(log: Path) -> list[str]:
    return last_lines(log)[-15:]
