"""Times the phases of a training step, traces them with torch.profiler, and records GPU memory."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import profiler
from torch.autograd import DeviceType

from app.core.distributed.base import Runtime
from app.core.system.files import write_text
from app.launch.stopping import Stop, raise_if_stopped
from app.runs.monitoring.observer import Observer
from app.runs.monitoring.stopwatch import PHASES
from app.tuning.timing import StepTimer, run_steps

_SECONDS = 1.5
_MIN_WAVES = 3
_MAX_OPERATORS = 8


class PhaseMarker(Observer):
    """Marks where each phase of a step begins.

    When phases are timed by the clock, it waits for the device between them. When they are traced,
    it only opens a profiler range for each, so that the trace shows them as they really run.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.is_tracing = runtime, False
        self._range = ExitStack()

    def on_phase(self, name: str) -> None:
        self._range.close()
        if not self.is_tracing:
            self.runtime.wait_for_device()
            if name == "forward":
                # Without this, waiting for another rank's data would count as communication.
                self.runtime.ranks.barrier()
        elif name in PHASES:
            self._range.enter_context(profiler.record_function(name))


def time_phases(
    timer: StepTimer, steps: Iterator[object], marker: PhaseMarker, stop: Stop
) -> dict[str, float]:
    """Return the mean seconds that a step spends in each phase.

    The profiler is off meanwhile, because it slows small operators down.
    """
    ranks, loading = marker.runtime.ranks, timer.config.dataloader
    marker.is_tracing = False
    # The warm-up also uses up the batches that the workers prefetched during the slow first step.
    run_steps(steps, 3 + loading.workers * (1 + (loading.prefetch_factor or 2)))
    mark, end = timer.stopwatch.mark(), time.perf_counter() + _SECONDS
    # Workers deliver their batches in waves of one each, so time whole waves.
    for waves in itertools.count(1):
        run_steps(steps, max(1, loading.workers))
        raise_if_stopped(stop, ranks)
        if ranks.is_true_on_any(time.perf_counter() > end) and waves >= _MIN_WAVES:
            break
    timing = timer.stopwatch.since(mark)
    assert timing is not None
    return timing.phase_seconds


def record_trace(
    steps: Iterator[object], count: int, marker: PhaseMarker, path: Path
) -> dict[str, float]:
    """Write a trace of `count` steps, and return the costliest operators' self seconds per step."""
    runtime = marker.runtime
    on_gpu = runtime.device.type == "cuda"
    activities = [profiler.ProfilerActivity.CPU]
    if on_gpu:
        activities.append(profiler.ProfilerActivity.CUDA)
    marker.is_tracing = True
    schedule = profiler.schedule(wait=0, warmup=1, active=count, repeat=1)
    with profiler.profile(activities=activities, schedule=schedule, acc_events=True) as recorded:
        for _ in range(1 + count):
            next(steps)
            runtime.synchronize()
            recorded.step()
    recorded.export_chrome_trace(str(path))
    _label_collectives(path)
    costs: dict[str, float] = {}
    events = recorded.key_averages()
    if on_gpu and not any(event.self_device_time_total for event in events):
        on_gpu = False
        runtime.notices.add(
            "the profiler has timed no kernel, as when CUPTI is missing or not allowed, so the "
            "operators' times are those of the host"
        )
    for event in events:
        if event.device_type == DeviceType.CPU and not event.is_user_annotation:
            microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            costs[event.key] = microseconds / 1e6
    costliest = sorted(costs, key=costs.__getitem__, reverse=True)
    return {name: costs[name] / count for name in costliest[:_MAX_OPERATORS]}


def _label_collectives(path: Path) -> None:
    """Add a "communication" range around each collective in a trace file.

    Collectives within a forward or backward pass run on threads of their own, where we cannot open
    a profiler range.
    """
    trace = json.loads(path.read_bytes())
    events = []
    for event in trace["traceEvents"]:
        if event.get("ph") == "X" and event["name"].startswith(("gloo:", "nccl:")):
            events.append(event | {"name": "communication", "args": {}})
        events.append(event)
    write_text(path, json.dumps(trace | {"traceEvents": events}))


@contextmanager
def allocator_history(runtime: Runtime) -> Iterator[None]:
    """Record when, and by which line, GPU memory is allocated, for a snapshot inside the block."""
    if runtime.device.type != "cuda":
        yield
        return
    # torch has no public way to record this history. It documents `_record_memory_history` for
    # that, in spite of the underscore.
    torch.cuda.memory._record_memory_history(max_entries=100_000, stacks="python")
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def write_snapshot(runtime: Runtime, folder: Path) -> Path | None:
    """Write a GPU memory snapshot for pytorch.org/memory_viz. Return its path, or None on a CPU."""
    if runtime.device.type != "cuda":
        return None
    path = folder / f"memory-rank{runtime.ranks.rank}.pickle"
    # The public `memory_snapshot()` returns only the segments, without the allocation history.
    torch.cuda.memory._dump_snapshot(str(path))
    return path
