"""The parts of a step: timed by the clock, and recorded by torch.profiler."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from torch import profiler
from torch.autograd import DeviceType

from app.core.distributed.base import Runtime
from app.core.system.files import write_text
from app.launch.stopping import Stop, raise_if_stopped
from app.runs.monitoring.observer import Observer
from app.runs.monitoring.stopwatch import PHASES
from app.tuning.timing import Timer, take

_SECONDS = 1.5
_LEAST_WAVES = 3
_MOST_OPERATORS = 8


class PhaseBounds(Observer):
    """For the clock, each phase waits for the device. A trace shows them as they really run."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.is_tracing = runtime, False
        self._range = ExitStack()

    def on_phase(self, name: str) -> None:
        self._range.close()
        if not self.is_tracing:
            self.runtime.synchronize()
            if name == "forward":
                # Or the wait for another rank's data would pass for communication.
                self.runtime.ranks.barrier()
        elif name in PHASES:
            self._range.enter_context(profiler.record_function(name))


def time_phases(
    timer: Timer, steps: Iterator[object], bounds: PhaseBounds, stop: Stop
) -> dict[str, float]:
    """The seconds of each phase of a step, without the profiler, which slows small operators."""
    ranks, loading = bounds.runtime.ranks, timer.config.dataloader
    bounds.is_tracing = False
    # Warming up also uses what the workers have loaded during the slow first step.
    take(steps, 3 + loading.workers * (1 + (loading.prefetch_factor or 2)))
    mark, end = timer.stopwatch.mark(), time.perf_counter() + _SECONDS
    for waves in itertools.count(1):
        take(steps, max(1, loading.workers))
        raise_if_stopped(stop, ranks)
        if ranks.all_reduce_max([time.perf_counter() > end])[0] and waves >= _LEAST_WAVES:
            break
    timing = timer.stopwatch.since(mark)
    assert timing is not None
    return timing.phase_seconds


def record(
    steps: Iterator[object], count: int, bounds: PhaseBounds, path: Path
) -> dict[str, float]:
    """Write a trace of `count` steps, and return the costliest operators' own seconds in one."""
    runtime = bounds.runtime
    on_gpu = runtime.device.type == "cuda"
    activities = [profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.CUDA] * on_gpu]
    bounds.is_tracing = True
    schedule = profiler.schedule(wait=0, warmup=1, active=count, repeat=1)
    with profiler.profile(activities=activities, schedule=schedule, acc_events=True) as recorded:
        for _ in range(1 + count):
            next(steps)
            runtime.synchronize()
            recorded.step()
    recorded.export_chrome_trace(str(path))
    _name_collectives(path)
    costs = {
        event.key: (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6
        for event in recorded.key_averages()
        if event.device_type == DeviceType.CPU and not event.is_user_annotation
    }
    costliest = sorted(costs, key=costs.__getitem__, reverse=True)
    return {name: costs[name] / count for name in itertools.islice(costliest, _MOST_OPERATORS)}


def _name_collectives(path: Path) -> None:
    """Those within the passes run on threads of their own, where no range of ours can go."""
    trace = json.loads(path.read_bytes())
    events = []
    for event in trace["traceEvents"]:
        if event.get("ph") == "X" and event["name"].startswith(("gloo:", "nccl:")):
            events.append(event | {"name": "communication", "args": {}})
        events.append(event)
    write_text(path, json.dumps(trace | {"traceEvents": events}))
