"""mode=profile shows where a step's time goes, writes a trace, and suggests what to try."""

from contextlib import closing
from functools import partial
from typing import Any

from app import terminal
from app.assembly import open_data
from app.config.job import Job
from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.launch.starting import launch
from app.launch.stopping import Stop
from app.runs.logs import Logs
from app.runs.monitoring.gauges import MemoryGauge
from app.runs.results import begin_run, update_result
from app.tuning import advice
from app.tuning.auto import measure_workers
from app.tuning.memory import allocator_history, write_snapshot
from app.tuning.profiling import PhaseMarker, record_trace, time_phases
from app.tuning.timing import StepTimer, dry_run

_COMPUTE_PHASES = ("forward", "backward", "optimizer")


def run(job: Job, ranks: Ranks, stop: Stop) -> dict[str, Any]:
    return launch(partial(_profile, job), job, stop)


def _profile(job: Job, runtime: Runtime, stop: Stop) -> dict[str, Any]:
    ranks, marker = runtime.ranks, PhaseMarker(runtime)
    with open_data(job, runtime, stop) as loaders:
        config, splits = loaders.config, loaders.splits
        with closing(StepTimer(config, runtime, splits, ranks, marker, folder=job.folder)) as timer:
            begin_run(job, runtime, config, splits.origin)
            gauge, steps = MemoryGauge(runtime), timer.train_steps()
            seconds = time_phases(timer, steps, marker, stop)
            with allocator_history(runtime):
                trace = job.folder / f"trace-rank{ranks.rank}.json"
                operators = record_trace(steps, config.profile.steps, marker, trace)
                snapshot = write_snapshot(runtime, job.folder)
            memory = gauge.read()
    has_images = any(parameter.ndim == 4 for parameter in timer.model.module.parameters())
    # A batch sampler's batches vary in size, so take their mean.
    samples = timer.loaders.epochs.length / timer.loaders.epochs.first_step(1)
    if not splits.batch_sampler_epochs:
        samples = timer.loaders.config.dataloader.batch_size
    del timer, steps  # free their memory for the models that are timed next

    if ranks.size > 1:
        # DDP and FSDP communicate within the forward and backward passes. So time each rank alone,
        # and count the difference as communication.
        with dry_run(config.with_dataloader(num_workers=0), runtime, splits, marker) as timer:
            alone = time_phases(timer, timer.train_steps(), marker, stop)
        del timer
        for name in _COMPUTE_PHASES:
            seconds["communication"] += max(0, seconds[name] - alone[name])
            seconds[name] = min(seconds[name], alone[name])
    else:
        # A single process communicates nothing: in that phase it only finishes its gradients.
        seconds["optimizer"] += seconds["communication"]
        seconds["communication"] = 0.0
    total = sum(seconds.values())
    shares = {
        "data": seconds["data"] / total,
        "compute": sum(seconds[name] for name in _COMPUTE_PHASES) / total,
        "communication": seconds["communication"] / total,
    }
    bound = ranks.broadcast(max(shares, key=shares.__getitem__))
    if bound == "data":
        workers = measure_workers(config, runtime, splits)
        verdict = f"waits for data; {advice.for_data(config, workers)}"
    elif bound == "compute":
        verdict = f"is computation; try {advice.for_compute(config, runtime, has_images)}"
    else:
        verdict = f"is communication between the ranks; try {advice.for_communication(runtime)}"
    verdict = f"{shares[bound]:.0%} of each step {verdict}"

    if ranks.is_main:
        with closing(Logs(job.folder, job.shown, 0, {})) as logs:
            logs.write_to_tensorboard(
                0, {f"profile/{name}_ms": 1000 * taken for name, taken in seconds.items()}
            )
            logs.write_to_tensorboard(0, {"profile/verdict": verdict})
        _show(seconds, operators, verdict)
        terminal.say(f"Open {terminal.short_path(job.folder)}/trace-rank0.json at ui.perfetto.dev")
        if snapshot:
            terminal.say(f"Open {terminal.short_path(snapshot)} at pytorch.org/memory_viz")
    return update_result(
        job,
        runtime,
        status="finished",
        bound=bound,
        verdict=verdict,
        step_seconds=seconds,
        operator_seconds=operators,
        speed={"samples_per_second": samples / total, "data_wait_fraction": shares["data"]},
        memory=memory,
    )


def _show(seconds: dict[str, float], operators: dict[str, float], verdict: str) -> None:
    _show_table("A step", seconds, sum(seconds.values()))
    _show_table("The costliest operators, under the profiler", operators, None)
    terminal.say(f"\n{verdict}.", "bold")


def _show_table(title: str, seconds: dict[str, float], total: float | None) -> None:
    """Print the milliseconds of each part, and its share if there is a `total`."""
    rows = []
    for name, taken in seconds.items():
        share = f"{taken / total:.0%}" if total else ""
        rows.append([f"  {name}", f"{1000 * taken:.2f}", share])
    terminal.say("")
    terminal.table([title, "ms", "share" if total else ""], rows)
