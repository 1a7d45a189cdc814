"""mode=profile: where a step's time goes, a trace of it, and what to try."""

from contextlib import closing
from functools import partial
from typing import Any

from app import terminal
from app.config.job import Job
from app.config.schema import Config
from app.records.folder import RunFolder
from app.records.logs import Logs
from app.runtime.launch import launch
from app.runtime.memory import MemoryGauge, allocator_history, write_snapshot
from app.runtime.plain import Runtime
from app.runtime.ranks import Ranks
from app.runtime.signals import Stop
from app.training.opening import measure_workers, open_job
from app.training.profiling import Phases, record, time_phases
from app.training.recorder import begin_run
from app.training.timing import Timer, rehearsing

_COMPUTE = ("forward", "backward", "optimizer")


def run(job: Job, ranks: Ranks, stop: Stop) -> dict[str, Any]:
    return launch(partial(_profile, job), job, stop)


def _profile(job: Job, runtime: Runtime, stop: Stop) -> dict[str, Any]:
    ranks, folder, phases = runtime.ranks, RunFolder(job.folder), Phases(runtime)
    with open_job(job, runtime) as session:
        if ranks.leads:
            begin_run(job, session)
        config, splits, gauge = session.config, session.splits, MemoryGauge(runtime)
        session.may_shrink = []  # or steps that failed would be timed
        timer = Timer(session, ranks, phases)
        seconds, served = time_phases(timer, phases, stop)
        with allocator_history(runtime):
            operators = record(timer, phases, served, job.folder / f"trace-rank{ranks.rank}.json")
            snapshot = write_snapshot(runtime, job.folder)
        memory = gauge.read()
        has_images = any(parameter.ndim == 4 for parameter in session.module.parameters())
        samples = session.config.dataloader.batch_size
    del session, timer, served  # the next ones need their memory

    if ranks.size > 1:
        # DDP and FSDP communicate within the passes. It costs what they take longer than alone.
        with rehearsing(config.loading(num_workers=0), runtime, splits, phases) as timer:
            alone, _ = time_phases(timer, phases, stop)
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
        verdict = f"waits for data; {_for_data(config, measure_workers(config, runtime, splits))}"
    elif bound == "compute":
        verdict = f"is computation; try {_for_compute(config, runtime, has_images)}"
    else:
        verdict = f"is communication between the ranks; try {_for_communication(runtime)}"
    verdict = f"{shares[bound]:.0%} of each step {verdict}"

    result = {}
    if ranks.leads:
        with closing(Logs(job.folder, job.config, 0, {})) as logs:
            logs.chart(0, {f"profile/{name}_ms": 1000 * taken for name, taken in seconds.items()})
            logs.chart(0, {"profile/verdict": verdict})
        _show(seconds, operators, verdict)
        terminal.say(f"Open {terminal.short(job.folder)}/trace-rank0.json at ui.perfetto.dev")
        if snapshot:
            terminal.say(f"Open {terminal.short(snapshot)} at pytorch.org/memory_viz")
        result = folder.update_result(
            status="finished",
            bound=bound,
            verdict=verdict,
            step_seconds=seconds,
            operator_seconds=operators,
            speed={"samples_per_second": samples / total, "data_wait_fraction": shares["data"]},
            memory=memory,
        )
    return ranks.broadcast(result)


def _for_data(config: Config, workers: int) -> str:
    if workers != config.dataloader.workers:
        return f"try dataloader.num_workers={workers}"
    return (
        "no other number of workers is faster here, so try more cores, decoding the data once "
        "beforehand, or serving whole batches with get_batch()"
    )


def _for_compute(config: Config, runtime: Runtime, has_images: bool) -> str:
    on_gpu, ranks = runtime.device.type == "cuda", runtime.ranks.size
    is_half = config.precision.name.endswith("mixed")
    options = {
        "precision=bf16-mixed": on_gpu and not is_half,
        "precision=32-true": is_half and not on_gpu,
        "channels_last=true": has_images and not config.channels_last,
        "a larger dataloader.micro_batch_size": config.micro_batches(ranks) > ranks,
        "compile=true": not config.compile,
    }
    untried = [option for option, may_help in options.items() if may_help][:2]
    return f"{' or '.join(untried)}, which mode=tune times" if untried else "more devices"


def _for_communication(runtime: Runtime) -> str:
    fewer = (
        "strategy=none devices=1 nodes=1" if runtime.is_whole_on_every_rank() else "strategy=ddp"
    )
    return f"{fewer}, or a larger dataloader.batch_size, which changes the experiment"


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
