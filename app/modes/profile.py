"""mode=profile shows where a step's time goes, writes a trace, and suggests what to try."""

from contextlib import closing
from functools import partial
from typing import Any

from app import terminal
from app.assembly import open_data
from app.config.job import Job
from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.launch.starting import launch
from app.launch.stopping import Stop
from app.runs.logs import Logs
from app.runs.monitoring.gauges import MemoryGauge
from app.runs.results import begin_run, update_result
from app.training.data.splits import Splits
from app.tuning.auto import measure_workers
from app.tuning.profiling import (
    PhaseMarker,
    allocator_history,
    record_trace,
    time_phases,
    write_snapshot,
)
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
    advice = _advice(bound, config, runtime, splits, has_images)
    verdict = f"{shares[bound]:.0%} of each step {advice}"

    if ranks.is_main:
        with closing(Logs(job.folder, job.shown, 0, {})) as logs:
            phases = {f"profile/{name}_ms": 1000 * taken for name, taken in seconds.items()}
            logs.write_to_tensorboard(0, phases | {"profile/verdict": verdict})
        _show_table("A step", seconds, total)
        _show_table("The costliest operators, under the profiler", operators, None)
        terminal.say(f"\n{verdict}.", "bold")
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


def _advice(bound: str, config: Config, runtime: Runtime, splits: Splits, has_images: bool) -> str:
    """Say what takes most of a step, and what to try against that. Every rank must call this."""
    if bound == "data":
        workers = measure_workers(config, runtime, splits)
        if workers != config.dataloader.workers:
            return f"waits for data; try dataloader.num_workers={workers}"
        return (
            "waits for data; no other number of workers is faster here, so try more cores, "
            "decoding the data once beforehand, or serving whole batches with get_batch()"
        )
    if bound == "communication":
        is_sharded = runtime.shards_weights
        overrides = "strategy=ddp" if is_sharded else "strategy=none devices=1 nodes=1"
        return (
            f"is communication between the ranks; try {overrides}, or a larger "
            "dataloader.batch_size, which changes the experiment"
        )
    on_gpu, ranks = runtime.device.type == "cuda", runtime.ranks.size
    is_half = config.precision.name.endswith("mixed")
    options = {
        "precision=bf16-mixed": on_gpu and not is_half,
        "precision=32-true": is_half and not on_gpu,
        "channels_last=true": has_images and not config.channels_last,
        "a larger dataloader.micro_batch_size": config.micro_batches(ranks) > ranks,
        "compile=true": not config.compile,
    }
    if untried := [option for option, may_help in options.items() if may_help]:
        return f"is computation; try {' or '.join(untried[:2])}, which mode=tune times"
    return "is computation; try more devices"


def _show_table(title: str, seconds: dict[str, float], total: float | None) -> None:
    """Print the milliseconds of each part, and its share if there is a `total`."""
    rows = []
    for name, taken in seconds.items():
        share = f"{taken / total:.0%}" if total else ""
        rows.append([f"  {name}", f"{1000 * taken:.2f}", share])
    terminal.say("")
    terminal.table([title, "ms", "share" if total else ""], rows)
