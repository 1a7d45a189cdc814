"""How many loading workers are worth having. Every rank must ask."""

from collections.abc import Callable

from app.config.checks import MAX_WORKERS
from app.core.distributed.base import Runtime
from app.core.system.machine import cores_a_rank, free_bytes
from app.core.system.memory import held_bytes, worker_pids
from app.runs.monitoring.stopwatch import Timing

# Taking a batch over from a worker costs about as much as this.
_HANDOVER_SECONDS = 0.001
_CLOSE = 0.95
# A worker grows as it touches pages that it shared with its rank.
_SHARE_OF_FREE_MEMORY = 0.5


def fewest_workers(measure: Callable[[int], Timing], runtime: Runtime) -> int:
    """The fewest that come close to the best speed. `measure` leaves its workers running."""
    alone = measure(0)
    if alone.wait_seconds - _HANDOVER_SECONDS < (1 - _CLOSE) * alone.step_seconds:
        return 0
    cores = cores_a_rank(runtime.placement.ranks_a_node)
    busy = max(alone.busy_seconds / alone.wait_seconds, 1 / MAX_WORKERS)
    most = _least(runtime, min(MAX_WORKERS, cores if busy > 0.5 else round(cores / busy)))

    speeds, count = {0: alone.samples_per_second}, 0
    while count < most:
        before, count = count, min(most, 2 * count or 1)
        timing = measure(count)
        speeds[count] = timing.samples_per_second
        if timing.wait_fraction < 1 - _CLOSE:
            break
        if before and speeds[before] > _CLOSE * speeds[count]:
            # One slow spell must not end the climb.
            for again in (before, count):
                speeds[again] = max(speeds[again], measure(again).samples_per_second)
            if speeds[before] > _CLOSE * speeds[count]:
                break
        most = _least(runtime, min(most, count + _room_for_more(runtime)))

    def fewest() -> int:
        return min(n for n, speed in speeds.items() if speed >= _CLOSE * max(speeds.values()))

    if (between := fewest() * 3 // 4) > 2 and between not in speeds:
        speeds[between] = measure(between).samples_per_second
    return fewest()


def _room_for_more(runtime: Runtime) -> int:
    pids = worker_pids()
    each = max(1, held_bytes(pids, alone=True) // max(1, len(pids)))
    return int(_SHARE_OF_FREE_MEMORY * free_bytes() / runtime.placement.ranks_a_node / each)


def _least(runtime: Runtime, count: int) -> int:
    return min(runtime.ranks.all_gather(count))
