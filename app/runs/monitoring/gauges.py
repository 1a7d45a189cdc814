"""Measures a run's speed and memory, seldom enough not to slow it down."""

import os
import time
from typing import Any

import numpy as np
import torch

from app.core.distributed.base import Runtime
from app.core.system.memory import held_bytes, worker_pids
from app.runs.monitoring.stopwatch import Stopwatch, Timing

# Our name for each figure, and its key in `torch.cuda.memory_stats()`.
_ALLOCATOR_STATS = {
    "allocated_bytes": "allocated_bytes.all.current",
    "allocated_peak_bytes": "allocated_bytes.all.peak",
    "reserved_bytes": "reserved_bytes.all.current",
    "reserved_peak_bytes": "reserved_bytes.all.peak",
    "allocator_retries": "num_alloc_retries",
}

_SECONDS_BETWEEN_READINGS = 5
# Counting shared memory pages takes longer the more there are. Readings are spaced so that they
# take at most this share of the run's time.
_LARGEST_SHARE_OF_TIME = 0.002


class Gauges:
    """Reads the speed and the memory of all ranks, and schedules the next reading."""

    def __init__(self, runtime: Runtime, stopwatch: Stopwatch) -> None:
        self._ranks, self._stopwatch, self._memory = runtime.ranks, stopwatch, MemoryGauge(runtime)
        self._last_reading = stopwatch.mark()
        # When the next reading is due. It is a step and not a time, so that all ranks agree. The
        # first reading is due at once, while the loader's workers are still alive.
        self.next_step = 0

    def read(self, step: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the values to log, and the fields for result.json. This is collective.

        The logged speed is that since the last reading, and the result's is the overall one.
        """
        began = time.thread_time()
        recent = self._slowest(self._stopwatch.since(self._last_reading))
        overall, memory = self._slowest(self._stopwatch.overall()), self._memory.read()
        self._last_reading = self._stopwatch.mark()
        if recent:
            pause = max(
                _SECONDS_BETWEEN_READINGS, (time.thread_time() - began) / _LARGEST_SHARE_OF_TIME
            )
            self.next_step = self._ranks.broadcast(step + round(pause / recent.step_seconds))
        values = {f"speed/{name}": value for name, value in _speed(recent).items()}
        values |= {f"memory/{name}": value for name, value in memory.items()}
        measured = {name: value for name, value in values.items() if value is not None}
        return measured, {"speed": _speed(overall), "memory": memory}

    def _slowest(self, own: Timing | None) -> Timing | None:
        """Return the timing of the rank that waits most for data, since all others wait for it."""
        ranks = self._ranks
        millionths = round(1e6 * own.wait_fraction) if own else 0
        # The rank is packed into the same integer, so that one all-reduce finds the argmax.
        (longest,) = ranks.all_reduce_max([millionths * ranks.size + ranks.rank])
        return ranks.broadcast(own, source=longest % ranks.size)


def _speed(timing: Timing | None) -> dict[str, float | None]:
    return {
        "samples_per_second": timing.samples_per_second if timing else None,
        "data_wait_fraction": timing.wait_fraction if timing else None,
    }


class MemoryGauge:
    """Measures the memory of the fullest node and the fullest GPU, with peaks from now on."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._host_peak = 0
        self._on_gpu = runtime.device.type == "cuda"
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.reset_accumulated_memory_stats()

    def read(self) -> dict[str, int | None]:
        """Return the memory figures, with None for the GPU's on a CPU. This is collective."""
        ranks = self._runtime.ranks
        pids = [os.getpid(), *worker_pids(), *(ranks.started_by if ranks.is_main else ())]
        stats = torch.cuda.memory_stats() if self._on_gpu else {}
        device = {name: stats.get(key, 0) for name, key in _ALLOCATOR_STATS.items()}
        placement = self._runtime.placement
        bytes_by_node = np.zeros(placement.nodes)
        bytes_by_node[ranks.rank // placement.ranks_per_node] = held_bytes(pids)
        host = int(ranks.all_reduce_sum_async(bytes_by_node)().max())
        self._host_peak = max(self._host_peak, host)
        most = ranks.all_reduce_max(list(device.values()))
        return {"host_bytes": host, "host_peak_bytes": self._host_peak} | {
            name: value if self._on_gpu else None for name, value in zip(device, most, strict=True)
        }
