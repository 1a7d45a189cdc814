"""Find the run folders beneath a path and read them. A damaged one does not stop the report."""

import math
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from app.config.schema import Config, config_to_dict, flatten
from app.core.system.machine import cores_per_rank
from app.core.system.signals import exit_with_parent
from app.errors import Refusal
from app.reports.curves import MAX_POINTS, MIN_POINTS, POINTS_PER_PAGE, Curve, read_curves
from app.runs.attempt import is_locked
from app.runs.folder import RunFolder
from app.runs.provenance.origin import Origin, versions_in
from app.runs.states import cause_in

_RUN_FILES = {"result.json", "portable.yaml", "config.yaml"}
_NOT_RUNS = ("checkpoints", "code", "wandb")  # folders of a run, which may hold a config.yaml too
_RUNS_WORTH_A_PROCESS = 100
# A run with one of these statuses stopped where it was told to, and result.json has all its scores.
ENDED = ("finished", "paused")


@dataclass
class Run:
    """What a report knows about one run folder."""

    path: Path
    label: str
    status: str
    problem: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # the flat config
    overrides: dict[str, str] = field(default_factory=dict)
    step: int | None = None
    total_steps: int | None = None
    objective: str = ""
    goal: str = "min"
    value: float | None = None  # the objective, for the last weights
    metrics: dict[str, float | None] = field(default_factory=dict)  # the last value of each
    curves: dict[str, Curve] = field(default_factory=dict)
    best_step: int | None = None
    best_value: float | None = None
    best_metrics: dict[str, float | None] = field(default_factory=dict)
    batch_size: int | None = None
    samples_per_step: float | None = None  # on average, since an epoch's last batch may be short
    samples_per_second: float | None = None
    data_wait_fraction: float | None = None
    peak_bytes: float | None = None
    weights: str | None = None  # the SHA-256 of a finished run's weights
    # The hashes of the code and the data that went into the weights, the oldest first. There are
    # several if it changed during training, and none if the run has stored none.
    code: tuple[str, ...] = ()
    data: tuple[str, ...] = ()
    origin: Origin | None = None
    started: float = 0


def find_runs(root: Path, shown_from: Path, may_fork: bool = False) -> list[Run]:
    """Read every run at or beneath `root`, labelled by its path relative to `shown_from`.

    With `may_fork`, which is safe only in a process without threads, several cores share the work.
    """
    paths = []
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if _RUN_FILES & set(files):
            subfolders[:] = [name for name in subfolders if name not in _NOT_RUNS]
            paths.append(Path(folder))
    # No page has room for more points than this, if a run has four curves.
    points = max(MIN_POINTS, min(MAX_POINTS, POINTS_PER_PAGE // (4 * len(paths) or 1)))
    labels = [os.path.relpath(path, shown_from) for path in paths]
    read = partial(read_run, max_points=points)
    processes = min(len(paths) // _RUNS_WORTH_A_PROCESS, cores_per_rank(1))
    if not may_fork or processes < 2:
        return list(map(read, paths, labels))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _begin_reader) as pool:
        return list(pool.map(read, paths, labels, chunksize=25))


def _begin_reader() -> None:
    """Leave it to the parent to answer a Ctrl-C, and never outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()


def read_run(path: Path, label: str, max_points: int = MAX_POINTS) -> Run:
    """Read a run folder. If that fails, return a run with the status "damaged" and the reason."""
    try:
        return _build_run(RunFolder(path), label, max_points)
    except Refusal as error:
        return Run(path, label, "damaged", problem=str(error))
    except (OSError, TypeError, ValueError, AttributeError, KeyError, OverflowError) as error:
        return Run(path, label, "damaged", problem=f"its files cannot be read: {error!r}")


def _build_run(folder: RunFolder, label: str, max_points: int) -> Run:
    config, result, job_info = folder.config(), folder.result(), folder.job_info()
    if not result and (not job_info or folder.checkpoints.exists()):
        raise Refusal(f"{folder.path / 'result.json'} is missing.")
    typed = (line.partition("=") for line in (result or job_info)["overrides"])
    is_queued = job_info.get("slurm_job") and not job_info.get("has_left_queue")
    run = Run(
        folder.path,
        label,
        status=str(result.get("status") or ("queued" if is_queued else "waiting")),
        settings=flatten(config_to_dict(config)),
        overrides={key.lstrip("+"): value for key, _, value in typed},
        objective=str(result.get("objective", config.objective)),
        goal=config.goal or "min",
    )
    if not result:
        return run
    if run.status == "running" and not is_locked(folder.path):
        run.status = "killed"
    run.problem = cause_in(result["error"])
    run.step, run.total_steps = int(result["step"]), result.get("total_steps")
    run.curves = read_curves(run.path, max_points)
    _add_metrics(run, {name: _finite_or_none(value) for name, value in result["metrics"].items()})
    if best := result.get("best"):
        run.best_step, run.best_value = int(best["step"]), _finite_or_none(best["value"])
        run.best_metrics = {
            name: _finite_or_none(value) for name, value in best.get("metrics", {}).items()
        }
    run.code, run.data = versions_in(result, "code_sha256"), versions_in(result, "data_sha256")
    run.origin, run.started = Origin.read(folder.path), float(result.get("started") or 0)
    run.samples_per_second = _finite_or_none(result["speed"].get("samples_per_second"))
    run.data_wait_fraction = _finite_or_none(result["speed"].get("data_wait_fraction"))
    _add_batch_size(run, result, config)
    memory = result["memory"]
    run.peak_bytes = _finite_or_none(
        memory.get("allocated_peak_bytes") or memory.get("host_peak_bytes")
    )
    if run.status == "finished" and result["weights_sha256"]:
        run.weights = str(result["weights_sha256"])
    return run


def _add_batch_size(run: Run, result: dict[str, Any], config: Config) -> None:
    run.batch_size = config.dataloader.batch_size
    if config.script or "batch_size" in config.of_loader:  # then the user's DataLoader decides
        layout = ("world_size", "micro_batch_size", "accumulation")
        run.batch_size = math.prod(result["execution"].get(key, 1) for key in layout)
    samples, steps = result.get("data_sizes", {}).get("train"), result.get("steps_per_epoch")
    run.samples_per_step = min(run.batch_size, samples / steps if samples and steps else math.inf)


def _add_metrics(run: Run, stored: dict[str, float | None]) -> None:
    """Fill in the run's metrics and objective from its curves and its `stored` metrics."""
    logged = {name: _finite_or_none(curve.values[-1]) for name, curve in run.curves.items()}
    if run.status in ENDED:
        run.metrics = stored | {name: logged[name] for name in logged if name not in stored}
    else:
        # result.json is rewritten only with a checkpoint; the log is further on.
        run.metrics = stored | logged
        run.step = max([run.step or 0, *(curve.steps[-1] for curve in run.curves.values())])
    run.value = run.metrics.get(run.objective)


def _finite_or_none(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
