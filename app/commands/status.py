"""The `status` command, which shows what each run and sweep is doing. It needs no torch."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from app import terminal
from app.commands.arguments import Parser, runs_and_sweeps_at
from app.errors import Refusal
from app.reports.keys import natural_sort_key
from app.runs.attempt import is_locked
from app.runs.cancelling import was_cancelled
from app.runs.folder import RunFolder
from app.runs.halving import read_halving
from app.runs.states import Found, cause_in, find, follow_up_note, last_lines, latest_logged
from app.sweeps.slurm_queue import Queue, QueuedJob

_SECONDS_FOR_SLURM = 5
_MOST_CAUSES = 10
# A sweep has the first of these states that any of its jobs has.
_STATES = ["running", "starting", "queued", "submitted", "waiting", "stopped", "killed", "failed"]
_STATES += ["damaged", "finished", "paused"]


@dataclass
class Row:
    """What is shown of a run, a job or a sweep. `--json` prints these fields."""

    folder: str
    state: str
    reason: str | None = None  # SLURM's for a queued job, or "dropped" or "stopped early"
    step: int | None = None
    total_steps: int | None = None
    objective: str | None = None
    value: float | None = None  # the objective's latest, or for a sweep the best of its jobs'
    seconds_left: float | None = None
    job_id: str | None = None
    cause: str | None = None  # of a failure
    log: str | None = None
    changed: float = 0  # when its folder was last written to, in seconds since 1970
    jobs: list["Row"] = field(default_factory=list)
    winner: str | None = None  # the overrides of a halving sweep's best setting


def main(arguments: list[str]) -> int:
    parser = Parser("status", "Show what runs and sweeps are doing. Name a sweep to see its jobs.")
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER", help="default: outputs")
    parser.add_argument("--json", action="store_true", help="print a list of objects, for scripts")
    options = parser.parse_intermixed_args(arguments)
    named, reader = options.folders, _Reader()
    found = runs_and_sweeps_at(named) if named else list(find(Path("outputs")))
    rows: list[Row] = []
    opened: list[Row] = []
    for each in found:
        row = reader.of_sweep(each) if each.jobs else reader.of_run(each.path)
        (opened if each.jobs and each.path in named else rows).append(row)
    rows.sort(key=lambda row: -row.changed)
    if options.json:
        print(json.dumps([asdict(row) for row in [*opened, *rows]], indent=2))
        return 0
    for sweep in opened:
        terminal.say(f"{sweep.folder}: {_state_text(sweep)}", "bold")
        _print(sweep.jobs, Path(sweep.folder))
        _print_causes([sweep] if sweep.cause else [])
        if (halving := read_halving(Path(sweep.folder))) and halving.winner:
            terminal.say(f"winner: {halving.winner}", "bold green")
            for name in halving.winners_jobs:
                terminal.say(f"  {sweep.folder}/{name}")
        elif halving:
            terminal.say(f"Halving has no winner yet. Its last rung was at {halving.rungs[-1]}.")
    if rows:
        _print(rows, Path())
    elif not opened:
        terminal.say("There are no runs under outputs/. Name a folder if yours are elsewhere.")
    if reader.slurm_error:
        terminal.notice(f"the jobs marked as submitted may have ended, since {reader.slurm_error}")
    return 0


class _Reader:
    """Works out states from the folders, and asks SLURM at most once."""

    slurm_error: Refusal | None = None

    @cached_property
    def _queue(self) -> Queue | None:
        try:
            return Queue(_SECONDS_FOR_SLURM)
        except Refusal as error:
            self.slurm_error = error
            return None

    def of_sweep(self, found: Found) -> Row:
        is_running = is_locked(found.path)
        jobs = [self.of_run(path, is_running) for path in found.jobs]
        jobs.sort(key=lambda job: natural_sort_key(job.folder))
        state = min((job.state for job in jobs), key=_STATES.index)
        row = Row(str(found.path), state, jobs=jobs, changed=max(job.changed for job in jobs))
        arrays = (job.job_id.partition("_")[0] for job in jobs if job.job_id)
        row.job_id = max(arrays, key=natural_sort_key, default=None)
        scored = [job for job in jobs if job.value is not None]
        if len({job.objective for job in scored}) == 1:
            with suppress(Refusal):
                best = max if RunFolder(Path(scored[0].folder)).config().goal == "max" else min
                row.objective, row.value = scored[0].objective, best(j.value or 0 for j in scored)
        if halving := read_halving(found.path):
            row.winner = halving.winner
            for job in jobs:
                if job.state == "paused" and Path(job.folder).name in halving.dropped_jobs:
                    job.reason = "dropped"
        if _STATES.index(state) > _STATES.index("submitted"):
            self._add_follow_up(row, found.path)
        return row

    def _add_follow_up(self, row: Row, sweep: Path) -> None:
        """Show the job that is to go on with a sweep, or why it has not."""
        noted = follow_up_note(sweep)
        if not noted or was_cancelled(sweep):
            return
        log = Path(noted["slurm_log"])
        if job := self._queue and self._queue.active_job(sweep, noted):
            row.state, row.reason, row.job_id = "queued", "its follow-up job", job.id
            return
        errors = [line for line in last_lines(log) if line.startswith("error: ")]
        if errors and log.stat().st_mtime >= row.changed:  # or the command has been repeated since
            row.cause, row.log = errors[-1], terminal.short_path(log)

    def of_run(self, path: Path, is_in_running_sweep: bool = False) -> Row:
        try:
            return self._read(RunFolder(path), is_in_running_sweep)
        except (Refusal, OSError, TypeError, ValueError, AttributeError, KeyError) as error:
            return Row(str(path), "damaged", cause=str(error))

    def _read(self, folder: RunFolder, is_in_running_sweep: bool) -> Row:
        is_held = is_locked(folder.path)  # first, or a run that ends just now would seem killed
        result, noted = folder.result(), folder.job_info()
        status = result.get("status")
        attempt = (result.get("attempts") or [{}])[-1]
        row = Row(str(folder.path), "", changed=_last_change(folder.path))
        row.job_id = noted.get("slurm_job") or attempt.get("slurm_job")
        if result:
            row.step, row.total_steps = result["step"], result.get("total_steps")
            row.objective = result.get("objective")
            row.value = result["metrics"].get(row.objective)
        # result.json is rewritten only with a checkpoint, and has no scores after a stop.
        if status in ("running", "interrupted"):
            step, value = latest_logged(folder.path, str(row.objective))
            row.step, row.value = max(row.step or 0, step), row.value if value is None else value
        # A job that has ended may have been submitted again since, to go further.
        is_submitted = bool(noted.get("slurm_job")) and not noted.get("has_left_queue")
        has_ended = status in ("finished", "paused") and _is_older(folder.path / "job.json")
        asks_slurm = is_submitted and not is_held and not has_ended
        job = self._queue.last_job(folder.path, noted) if asks_slurm and self._queue else None
        if is_held:
            row.state = "running" if status == "running" else "starting"
            row.seconds_left = _seconds_left(row, attempt) if status == "running" else None
        elif job and not job.has_ended and job.state != "completing":
            row.state = "starting" if job.state == "running" else "queued"
            row.reason = (job.reason or None) if row.state == "queued" else None
        elif asks_slurm and not self._queue and status not in ("failed", "finished", "paused"):
            row.state = "submitted"
        else:
            _add_ending(row, result, noted, job, is_in_running_sweep)
        return row


def _add_ending(
    row: Row, result: dict[str, Any], noted: dict[str, Any], job: QueuedJob | None, may_start: bool
) -> None:
    """Set the state of a run that nothing is working on, and the cause if it has failed."""
    path, status = Path(row.folder), result.get("status")
    is_cancelled = was_cancelled(path) or (job is not None and job.state == "cancelled")
    log = RunFolder(path).log
    if status in ("finished", "paused"):
        row.state, row.reason = status, "stopped early" if result.get("stopped_early") else None
    elif status == "failed":
        row.state, row.cause = status, cause_in(result["error"])
    elif status == "interrupted" or (is_cancelled and not status):
        row.state = "stopped"
    elif status or noted.get("slurm_job"):
        row.state, row.cause = "killed", "its process ended without writing a result"
        if noted.get("slurm_log"):
            log = Path(noted["slurm_log"])
            errors = [line for line in last_lines(log) if "error: " in line]
            row.cause = f"SLURM's state is {job.state}" if job else row.cause
            row.cause = errors[0] if errors else row.cause
    else:
        row.state = "waiting" if may_start else "stopped"
    if row.cause and log.exists():
        row.log = terminal.short_path(log.absolute())


def _is_older(file: Path) -> bool:
    """Tell whether a file of a run is older than the run's result."""
    return file.exists() and file.stat().st_mtime <= file.with_name("result.json").stat().st_mtime


def _last_change(run: Path) -> float:
    files = (run / name for name in ("result.json", "job.json", "portable.yaml"))
    return next((file.stat().st_mtime for file in files if file.exists()), 0)


def _seconds_left(row: Row, attempt: dict[str, Any]) -> float | None:
    """Estimate the time that is left from the pace of this attempt, with its validations."""
    done = (row.step or 0) - attempt.get("first_step", 0)
    if not (row.step and row.total_steps and done > 0 and "started" in attempt):
        return None
    elapsed: float = (Path(row.folder) / "metrics.jsonl").stat().st_mtime - attempt["started"]
    return float(round(max(0, elapsed) / done * (row.total_steps - row.step), 1))


def _state_text(row: Row) -> str:
    counts = Counter(job.state for job in row.jobs)
    if not counts:
        return f"{row.state} ({row.reason})" if row.reason else row.state
    text = ", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state])
    if row.reason:
        return f"{text}; {row.reason} is under way"
    return f"{text}; it has a winner" if row.winner else text


def _print(rows: list[Row], root: Path) -> None:
    cells = []
    for row in rows:
        step = "" if row.step is None else str(row.step)
        if row.total_steps not in (None, row.step):
            step += f"/{row.total_steps}"
        value = "" if row.value is None else f"{row.objective} {row.value:.4g}"
        left = "" if row.seconds_left is None else str(timedelta(seconds=round(row.seconds_left)))
        name = row.folder.removeprefix(f"{root}/") + ("/" if row.jobs else "")
        cells.append([name, _state_text(row), step, value, left, row.job_id or ""])
    terminal.table(["run", "state", "step", "objective", "time left", "job"], cells)
    _print_causes([each for row in rows for each in [row, *row.jobs] if each.cause])


def _print_causes(failed: list[Row]) -> None:
    for row in failed[:_MOST_CAUSES]:
        terminal.say(f"{row.folder}: {row.cause}", "red")
        if row.log:
            terminal.say(f"  log: {row.log}")
    if len(failed) > _MOST_CAUSES:
        terminal.say(f"{len(failed) - _MOST_CAUSES} more have failed. Name one to see its cause.")
