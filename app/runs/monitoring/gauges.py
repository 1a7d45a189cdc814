"""A run's speed and memory, read seldom enough to cost nothing."""

import os
import time
from typing import Any

import numpy as np
import torch

from app.core.distributed.base import Runtime
from app.core.system.memory import held_bytes, worker_pids
from app.runs.monitoring.stopwatch import Stopwatch, Timing

_OF_THE_ALLOCATOR = {
    "allocated_bytes": "allocated_bytes.all.current",
    "allocated_peak_bytes": "allocated_bytes.all.peak",
    "reserved_bytes": "reserved_bytes.all.current",
    "reserved_peak_bytes": "reserved_bytes.all.peak",
    "allocator_retries": "num_alloc_retries",
}

_SECONDS_BETWEEN = 5
# Counting shared pages takes longer the more there are, and readings are spaced to match.
_LARGEST_SHARE_OF_TIME = 0.002


class Gauges:
    def __init__(self, runtime: Runtime, stopwatch: Stopwatch) -> None:
        self._ranks, self._stopwatch, self._memory = runtime.ranks, stopwatch, MemoryGauge(runtime)
        self._last_reading = stopwatch.mark()
        # A step and not a time, so that all ranks agree. At first, while the workers are alive.
        self.next_step = 0

    def read(self, step: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Every rank must ask. Returns values for the logs, and fields for result.json."""
        began = time.thread_time()
        recent = self._slowest(self._stopwatch.since(self._last_reading))
        overall, memory = self._slowest(self._stopwatch.overall()), self._memory.read()
        self._last_reading = self._stopwatch.mark()
        if recent:
            pause = max(_SECONDS_BETWEEN, (time.thread_time() - began) / _LARGEST_SHARE_OF_TIME)
            self.next_step = self._ranks.broadcast(step + round(pause / recent.step_seconds))
        values = {f"speed/{name}": value for name, value in _speed(recent).items()}
        values |= {f"memory/{name}": value for name, value in memory.items()}
        measured = {name: value for name, value in values.items() if value is not None}
        return measured, {"speed": _speed(overall), "memory": memory}

    def _slowest(self, own: Timing | None) -> Timing | None:
        """All ranks wait for the one that waits longest for its data."""
        ranks, millionths = self._ranks, round(1e6 * own.wait_fraction) if own else 0
        (longest,) = ranks.all_reduce_max([millionths * ranks.size + ranks.rank])
        return ranks.broadcast(own, source=longest % ranks.size)


def _speed(timing: Timing | None) -> dict[str, float | None]:
    return {
        "samples_per_second": timing.samples_per_second if timing else None,
        "data_wait_fraction": timing.wait_fraction if timing else None,
    }


class MemoryGauge:
    """Of the fullest node and the fullest GPU, from now on."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._host_peak = 0
        self._on_gpu = runtime.device.type == "cuda"
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.reset_accumulated_memory_stats()

    def read(self) -> dict[str, int | None]:
        """Every rank must ask."""
        ranks = self._runtime.ranks
        pids = [os.getpid(), *worker_pids(), *(ranks.started_by if ranks.is_main else ())]
        stats = torch.cuda.memory_stats() if self._on_gpu else {}
        device = {name: stats.get(key, 0) for name, key in _OF_THE_ALLOCATOR.items()}
        placement = self._runtime.placement
        of_nodes = np.zeros(placement.nodes)
        of_nodes[ranks.rank // placement.ranks_a_node] = held_bytes(pids)
        host = int(ranks.all_reduce_sum_async(of_nodes)().max())
        self._host_peak = max(self._host_peak, host)
        most = ranks.all_reduce_max(list(device.values()))
        return {"host_bytes": host, "host_peak_bytes": self._host_peak} | {
            name: value if self._on_gpu else None for name, value in zip(device, most, strict=True)
        }
