"""Finds batch sizes that fit in memory, by trying them on copies of the model.

The functions that try a size are collective: every rank must call them.
"""

import bisect
import itertools
import math
import os
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import psutil
import torch

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.system.machine import free_bytes
from app.core.system.memory import is_out_of_memory, release_memory
from app.training.data.splits import Splits
from app.tuning.timing import StepTimer, dry_run

_MAX_STEPS = 10
_TRIAL_SECONDS = 0.05
# The evaluation batch stops growing once a pass takes this long, or once its speed falls below this
# share of the best speed so far. A larger batch would gain nothing.
_LONGEST_PASS_SECONDS = 0.25
_MIN_SPEED_RATIO = 0.85
# The share of a device's memory that a probe leaves for fragmentation.
_MARGIN = 0.05
# The host's free memory also serves the loading workers, the file cache and other programs.
_SHARE_OF_THE_HOST = 0.75
_LONG_MESSAGE = 2**18  # in tensor elements


def training_fits(config: Config, runtime: Runtime, splits: Splits) -> bool:
    """Return whether a training step fits in memory on every rank."""
    ranks = runtime.ranks.size
    size, passes = config.micro_batch_size(ranks), math.ceil(config.micro_batches(ranks) / ranks)
    # Two micro-batches are enough, since later ones need no more memory than the second.
    probe = config.with_dataloader(batch_size=size * min(passes, 2) * ranks, micro_batch_size=size)
    return _fits(probe, runtime, splits, _train_with_optimizer_state)


def evaluation_fits(config: Config, runtime: Runtime, splits: Splits) -> bool:
    """Return whether an evaluation pass fits on every rank, beside any optimizer state."""

    def work(timer: StepTimer) -> None:
        if config.trains():
            _train_with_optimizer_state(timer)
        with timer.model.eval_mode():
            next(timer.eval_passes())

    ranks = runtime.ranks.size
    probe = config.with_dataloader(batch_size=min(config.dataloader.batch_size, 2 * ranks))
    size = config.eval_batch_size(ranks)
    return _fits(probe.with_dataloader(eval_batch_size=size), runtime, splits, work)


def largest_micro_batch(config: Config, runtime: Runtime, splits: Splits, limit: int | None) -> int:
    """Return the largest micro-batch size that fits, up to `limit`.

    If no size fits, return 1. The run itself then fails with that size, and says why.
    """
    share = math.ceil(config.dataloader.batch_size / runtime.ranks.size)
    most = min(share, limit or share)
    # A batch is split evenly into micro-batches, so only these sizes can occur.
    possible = {math.ceil(share / passes) for passes in range(1, share + 1)}
    smaller = sorted(size for size in possible if size < most)

    def is_too_large(size: int) -> bool:
        return not training_fits(config.with_dataloader(micro_batch_size=size), runtime, splits)

    if not smaller or not is_too_large(most):
        return most
    return smaller[bisect.bisect_left(smaller, True, lo=1, key=is_too_large) - 1]


def choose_eval_batch(config: Config, runtime: Runtime, splits: Splits, limit: int | None) -> int:
    """Return an evaluation batch size that fits in memory.

    Start from `limit`, or else from the micro-batch size, and halve it until it fits. Without a
    `limit`, a size that fits at once is doubled for as long as it still fits and is no slower.
    """
    if not splits.largest_scored():
        return config.micro_batch_size(runtime.ranks.size)
    most = math.ceil(splits.largest_scored() / runtime.ranks.size)
    first = size = min(most, limit or config.micro_batch_size(runtime.ranks.size))

    def fits(size: int) -> bool:
        return evaluation_fits(config.with_dataloader(eval_batch_size=size), runtime, splits)

    while size > 1 and not fits(size):
        size //= 2
    if limit or size < first:
        return size
    best = _evaluation_speed(config, runtime, splits, size)
    while size < most and size < best * _LONGEST_PASS_SECONDS and fits(min(most, 2 * size)):
        speed = _evaluation_speed(config, runtime, splits, min(most, 2 * size))
        if speed < _MIN_SPEED_RATIO * best:
            break
        size, best = min(most, 2 * size), max(best, speed)
    return size


def _evaluation_speed(config: Config, runtime: Runtime, splits: Splits, size: int) -> float:
    with dry_run(
        _probe_config(config, splits).with_dataloader(eval_batch_size=size), runtime, splits
    ) as timer:
        return max(timer.evaluation(_TRIAL_SECONDS).samples_per_second for _ in range(2))


def _fits(
    config: Config, runtime: Runtime, splits: Splits, work: Callable[[StepTimer], None]
) -> bool:
    """Run `work` on a copy of the model, and return whether no rank ran out of memory."""

    def attempt() -> None:
        with dry_run(_probe_config(config, splits), runtime, splits) as timer:
            work(timer)

    _allocate_nccl_buffers(runtime)
    ran_out = False
    try:
        with memory_margin(runtime):
            attempt()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        ran_out = True
    release_memory()
    return not runtime.ranks.is_true_on_any(ran_out)


def _probe_config(config: Config, splits: Splits) -> Config:
    """Return the config for a probe, which has at most one worker and does not compile.

    Compiling for each size would take minutes, and compiled code seldom needs more memory.
    """
    # If the run may fork workers later, read in a worker now. Otherwise this process could open the
    # data's files, and those workers would inherit them.
    workers = int(splits.may_fork and not splits.on_device_readers())
    return replace(config.with_dataloader(num_workers=workers), compile=False)


def _train_with_optimizer_state(timer: StepTimer) -> None:
    """Train until a step has run with the optimizer state that the first update allocates."""
    has_state = False
    for metrics in itertools.islice(timer.train_steps(), _MAX_STEPS):
        if has_state:
            return
        # A batch of weight 0 makes no update.
        has_state = any(update.grad_norm is not None for update in metrics.updates)


def _allocate_nccl_buffers(runtime: Runtime) -> None:
    """Make NCCL allocate its buffers now. Every rank must call this.

    NCCL allocates them at its first collective, outside torch's allocator. A memory probe runs no
    collectives, so it would otherwise count that memory as free.
    """
    if runtime.device.type == "cpu":
        return
    # By default, NCCL allocates an algorithm's buffers only when a message first needs them.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    ranks = runtime.ranks
    ranks.all_reduce_sum_into(torch.zeros(1, device=runtime.device))
    if runtime.options.exact:
        # Each pair of ranks has buffers of its own, and a long message needs more of them.
        rows = torch.zeros(1, ranks.size * _LONG_MESSAGE, device=runtime.device)
        ranks.scatter_columns(rows, [1] * ranks.size)
    runtime.synchronize()


@contextmanager
def memory_margin(runtime: Runtime) -> Iterator[None]:
    """Make allocations inside the block fail a little before the memory really runs out."""
    if runtime.device.type == "cuda":
        size = int(_MARGIN * torch.cuda.mem_get_info()[1])
        ballast = torch.empty(size, dtype=torch.uint8, device=runtime.device)
        try:
            yield
        finally:
            del ballast
    elif sys.platform == "linux":
        # Without a limit, Linux grants the allocation and kills the process when it is touched.
        before = resource.getrlimit(resource.RLIMIT_DATA)
        share = _SHARE_OF_THE_HOST * free_bytes() / runtime.placement.ranks_per_node
        limit = psutil.Process().memory_info().data + int(share)
        lowest = min(value for value in (limit, *before) if value != resource.RLIM_INFINITY)
        resource.setrlimit(resource.RLIMIT_DATA, (lowest, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)
    else:
        yield
