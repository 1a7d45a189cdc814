"""Finds how many data loader workers are worth having."""

from collections.abc import Callable

from app.config.checks import MAX_WORKERS
from app.core.distributed.base import Runtime
from app.core.system.machine import cores_per_rank, free_bytes
from app.core.system.memory import held_bytes, worker_pids
from app.runs.monitoring.stopwatch import Timing

# Receiving a batch from a worker takes about this long.
_HANDOVER_SECONDS = 0.001
# This share of the best speed counts as just as fast.
_NEARLY_BEST = 0.95
# Plan on only this share of the free memory, since a forked worker grows through copy-on-write.
_SHARE_OF_FREE_MEMORY = 0.5


def fewest_workers(measure: Callable[[int], Timing], runtime: Runtime) -> int:
    """Return the fewest workers that come close to the best speed. Every rank must call this.

    `measure(count)` times steps with that many workers. It must leave them running, so that their
    memory can be measured.
    """
    no_workers = measure(0)
    if no_workers.wait_seconds - _HANDOVER_SECONDS < (1 - _NEARLY_BEST) * no_workers.step_seconds:
        return 0
    cores = cores_per_rank(runtime.placement.ranks_per_node)
    # Loading that mostly waits for I/O can use more workers than there are cores.
    cpu_share = max(no_workers.busy_seconds / no_workers.wait_seconds, 1 / MAX_WORKERS)
    useful = cores if cpu_share > 0.5 else round(cores / cpu_share)
    most = _min_over_ranks(runtime, min(MAX_WORKERS, useful))

    # Double the count until steps hardly wait for data, or more workers stop helping.
    speeds, count = {0: no_workers.samples_per_second}, 0
    while count < most:
        before, count = count, min(most, 2 * count or 1)
        timing = measure(count)
        speeds[count] = timing.samples_per_second
        if timing.wait_fraction < 1 - _NEARLY_BEST:
            break
        if before and speeds[before] > _NEARLY_BEST * speeds[count]:
            # Measure both again, so that one noisy timing does not end the search.
            for again in (before, count):
                speeds[again] = max(speeds[again], measure(again).samples_per_second)
            if speeds[before] > _NEARLY_BEST * speeds[count]:
                break
        most = _min_over_ranks(runtime, min(most, count + _room_for_more(runtime)))

    def fewest() -> int:
        good_enough = _NEARLY_BEST * max(speeds.values())
        return min(n for n, speed in speeds.items() if speed >= good_enough)

    # Doubling may have overshot, so try one count a little lower.
    in_between = fewest() * 3 // 4
    if in_between > 2 and in_between not in speeds:
        speeds[in_between] = measure(in_between).samples_per_second
    return fewest()


def _room_for_more(runtime: Runtime) -> int:
    """Estimate how many more workers like the running ones fit in this rank's share of memory."""
    pids = worker_pids()
    each = max(1, held_bytes(pids, alone=True) // max(1, len(pids)))
    return int(_SHARE_OF_FREE_MEMORY * free_bytes() / runtime.placement.ranks_per_node / each)


def _min_over_ranks(runtime: Runtime, count: int) -> int:
    return min(runtime.ranks.all_gather(count))
