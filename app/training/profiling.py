"""The parts of a step: timed by the clock, and recorded by torch.profiler."""

import itertools
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import profiler
from torch.autograd import DeviceType

from app.records.files import write_text
from app.runtime.plain import Runtime
from app.runtime.signals import Stop
from app.training.timing import Served, Timer
from app.training.watcher import Watcher

PHASES = ("data", "forward", "backward", "communication", "optimizer")
_SECONDS = 1.5
_MOST_OPERATORS = 8


class Phases(Watcher):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.is_tracing = False
        self.seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """By the clock, each phase waits for the device. A trace shows them as they really run."""
        if self.is_tracing:
            with profiler.record_function(name):
                yield
            return
        began = time.perf_counter()
        yield
        self.runtime.wait()
        self.seconds[name] += time.perf_counter() - began

    def step(self, timer: Timer, served: Served) -> None:
        with self.phase("data"):
            share, batches = next(served)
        timer.train(share, self._timed(batches, len(share.micro_batches)))

    def _timed(self, batches: Iterator[Any], count: int) -> Iterator[Any]:
        for _ in range(count):
            with self.phase("data"):
                batch = next(batches)
                if not self.is_tracing:
                    # Or the wait for another rank's data would pass for communication.
                    self.runtime.ranks.highest([0])
            yield batch


def time_phases(timer: Timer, phases: Phases, stop: Stop) -> tuple[dict[str, float], Served]:
    """The seconds of each phase of a step, without the profiler, which slows small operators."""
    ranks, loading, served = phases.runtime.ranks, timer.session.config.dataloader, timer.steps()
    phases.is_tracing = False
    # Warming up also uses what the workers have loaded during the slow first step.
    for _ in range(3 + loading.workers * (1 + (loading.prefetch_factor or 2))):
        phases.step(timer, served)
    waves: list[dict[str, float]] = []
    began, wave = time.perf_counter(), max(1, loading.workers)
    while True:
        phases.seconds = dict.fromkeys(PHASES, 0.0)
        for _ in range(wave):
            phases.step(timer, served)
        waves.append(phases.seconds)
        signal, is_over = ranks.highest([stop.signal, time.perf_counter() - began > _SECONDS])
        if signal:
            stop.signal = signal
            raise KeyboardInterrupt
        if is_over and len(waves) > 2:
            return {n: statistics.fmean(w[n] for w in waves) / wave for n in PHASES}, served


def record(timer: Timer, phases: Phases, served: Served, path: Path) -> dict[str, float]:
    """Write a trace, and return the costliest operators' own seconds in a step."""
    runtime, steps = phases.runtime, timer.session.config.profile.steps
    on_gpu = runtime.device.type == "cuda"
    activities = [profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.CUDA] * on_gpu]
    phases.is_tracing = True
    schedule = profiler.schedule(wait=0, warmup=1, active=steps, repeat=1)
    with profiler.profile(activities=activities, schedule=schedule, acc_events=True) as recorded:
        for _ in range(1 + steps):
            phases.step(timer, served)
            runtime.wait()
            recorded.step()
    recorded.export_chrome_trace(str(path))
    _name_collectives(path)
    costs = {
        event.key: (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6
        for event in recorded.key_averages()
        if event.device_type == DeviceType.CPU and not event.is_user_annotation
    }
    costliest = sorted(costs, key=costs.__getitem__, reverse=True)
    return {name: costs[name] / steps for name in itertools.islice(costliest, _MOST_OPERATORS)}


def _name_collectives(path: Path) -> None:
    """Those within the passes run on threads of their own, where no range of ours can go."""
    trace = json.loads(path.read_bytes())
    events = []
    for event in trace["traceEvents"]:
        if event.get("ph") == "X" and event["name"].startswith(("gloo:", "nccl:")):
            events.append(event | {"name": "communication", "args": {}})
        events.append(event)
    write_text(path, json.dumps(trace | {"traceEvents": events}))
