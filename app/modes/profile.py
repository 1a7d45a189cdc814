"""mode=profile: where a step's time goes, a trace of it, and what to try."""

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
from app.tuning.profiling import PhaseBounds, record, time_phases
from app.tuning.timing import Timer, dry_run

_COMPUTE = ("forward", "backward", "optimizer")


def run(job: Job, ranks: Ranks, stop: Stop) -> dict[str, Any]:
    return launch(partial(_profile, job), job, stop)


def _profile(job: Job, runtime: Runtime, stop: Stop) -> dict[str, Any]:
    ranks, bounds = runtime.ranks, PhaseBounds(runtime)
    with open_data(job, runtime, stop) as loaders:
        config, splits = loaders.config, loaders.splits
        with closing(Timer(config, runtime, splits, ranks, bounds, folder=job.folder)) as timer:
            begin_run(job, runtime, config, splits.origin)
            gauge, steps = MemoryGauge(runtime), timer.train_steps()
            seconds = time_phases(timer, steps, bounds, stop)
            with allocator_history(runtime):
                trace = job.folder / f"trace-rank{ranks.rank}.json"
                operators = record(steps, config.profile.steps, bounds, trace)
                snapshot = write_snapshot(runtime, job.folder)
            memory = gauge.read()
    has_images = any(parameter.ndim == 4 for parameter in timer.model.module.parameters())
    samples = timer.loaders.epochs.length / timer.loaders.epochs.first_step(1)
    samples = samples if splits.sampled_epochs else timer.loaders.config.dataloader.batch_size
    del timer, steps  # the next ones need their memory

    if ranks.size > 1:
        # DDP and FSDP communicate within the passes. It costs what they take longer than alone.
        with dry_run(config.with_dataloader(num_workers=0), runtime, splits, bounds) as timer:
            alone = time_phases(timer, timer.train_steps(), bounds, stop)
        del timer
        for name in _COMPUTE:
            seconds["communication"] += max(0, seconds[name] - alone[name])
            seconds[name] = min(seconds[name], alone[name])
    else:
        # All that one process does between the passes and the update is to finish its gradients.
        seconds["optimizer"] += seconds["communication"]
        seconds["communication"] = 0.0
    total = sum(seconds.values())
    shares = {
        "data": seconds["data"] / total,
        "compute": sum(seconds[name] for name in _COMPUTE) / total,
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
            logs.chart(0, {f"profile/{name}_ms": 1000 * taken for name, taken in seconds.items()})
            logs.chart(0, {"profile/verdict": verdict})
        _show(seconds, operators, verdict)
        terminal.say(f"Open {terminal.short(job.folder)}/trace-rank0.json at ui.perfetto.dev")
        if snapshot:
            terminal.say(f"Open {terminal.short(snapshot)} at pytorch.org/memory_viz")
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
    for title, parts, total in [
        ("A step", seconds, sum(seconds.values())),
        ("The costliest operators, under the profiler", operators, None),
    ]:
        terminal.say("")
        terminal.table(
            [title, "ms", "share" if total else ""],
            [
                [f"  {name}", f"{1000 * taken:.2f}", f"{taken / total:.0%}" if total else ""]
                for name, taken in parts.items()
            ],
        )
    terminal.say(f"\n{verdict}.", "bold")
