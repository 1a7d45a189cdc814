"""The largest batches that fit, found on copies of the model. Every rank must ask."""

import bisect
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.system.memory import is_out_of_memory, release_memory
from app.training.data.splits import Splits
from app.tuning.memory import allocate_nccl_buffers, with_margin
from app.tuning.timing import Timer, dry_run

_MOST_STEPS = 10
_TRIAL_SECONDS = 0.05
# Passes that are longer, or slower for each sample by more than noise, gain nothing.
_LONGEST_PASS_SECONDS = 0.25
_AS_FAST = 0.85


def training_fits(config: Config, runtime: Runtime, splits: Splits) -> bool:
    """On every rank."""
    ranks = runtime.ranks.size
    size, passes = config.micro_batch_size(ranks), math.ceil(config.micro_batches(ranks) / ranks)
    # Every pass after the second needs what the second needs.
    brief = config.with_dataloader(batch_size=size * min(passes, 2) * ranks, micro_batch_size=size)
    return _fits(brief, runtime, splits, _train_with_state)


def evaluation_fits(config: Config, runtime: Runtime, splits: Splits) -> bool:
    def work(timer: Timer) -> None:
        if config.trains():
            _train_with_state(timer)
        with timer.model.eval_mode():
            next(timer.eval_passes())

    ranks = runtime.ranks.size
    brief = config.with_dataloader(batch_size=min(config.dataloader.batch_size, 2 * ranks))
    size = config.eval_batch_size(ranks)
    return _fits(brief.with_dataloader(eval_batch_size=size), runtime, splits, work)


def largest_micro_batch(config: Config, runtime: Runtime, splits: Splits, kept: int | None) -> int:
    """At most `kept`. If nothing fits, 1, with which the run itself then fails and says why."""
    share = math.ceil(config.dataloader.batch_size / runtime.ranks.size)
    most = min(share, kept or share)
    # Batches are cut evenly, so no other sizes occur.
    even = {math.ceil(share / passes) for passes in range(1, share + 1)}
    smaller = sorted(size for size in even if size < most)

    def is_too_large(size: int) -> bool:
        return not training_fits(config.with_dataloader(micro_batch_size=size), runtime, splits)

    if not smaller or not is_too_large(most):
        return most
    return smaller[bisect.bisect_left(smaller, True, lo=1, key=is_too_large) - 1]


def useful_eval_batch(config: Config, runtime: Runtime, splits: Splits, kept: int | None) -> int:
    """`kept` if it fits, or else the micro-batch, doubled while that fits and is no slower."""
    if not splits.largest_scored():
        return config.micro_batch_size(runtime.ranks.size)
    most = math.ceil(splits.largest_scored() / runtime.ranks.size)
    first = size = min(most, kept or config.micro_batch_size(runtime.ranks.size))

    def fits(size: int) -> bool:
        return evaluation_fits(config.with_dataloader(eval_batch_size=size), runtime, splits)

    while size > 1 and not fits(size):
        size //= 2
    if kept or size < first:
        return size
    best = _evaluation_speed(config, runtime, splits, size)
    while size < most and size < best * _LONGEST_PASS_SECONDS and fits(min(most, 2 * size)):
        speed = _evaluation_speed(config, runtime, splits, min(most, 2 * size))
        if speed < _AS_FAST * best:
            break
        size, best = min(most, 2 * size), max(best, speed)
    return size


def _evaluation_speed(config: Config, runtime: Runtime, splits: Splits, size: int) -> float:
    with dry_run(
        _bare(config, splits).with_dataloader(eval_batch_size=size), runtime, splits
    ) as timer:
        return max(timer.evaluation(_TRIAL_SECONDS).samples_per_second for _ in range(2))


def _fits(config: Config, runtime: Runtime, splits: Splits, work: Callable[[Timer], None]) -> bool:
    def attempt() -> None:
        with dry_run(_bare(config, splits), runtime, splits) as timer:
            work(timer)

    allocate_nccl_buffers(runtime)
    ran_out = False
    try:
        with with_margin(runtime):
            attempt()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        ran_out = True
    release_memory()
    return not runtime.ranks.all_reduce_max([ran_out])[0]


def _bare(config: Config, splits: Splits) -> Config:
    """Compiling for each size would take minutes, and compiled code seldom needs more memory."""
    # A worker reads if the run may have some, so that this process opens none of the data's files.
    workers = int(splits.may_fork and not splits.willing_to_move())
    return replace(config.with_dataloader(num_workers=workers), compile=False)


def _train_with_state(timer: Timer) -> None:
    """Until a step has run beside the state that the first update makes."""
    has_state = False
    for metrics in itertools.islice(timer.train_steps(), _MOST_STEPS):
        if has_state:
            return
        # A batch of weight 0 makes no update.
        has_state = any(update.grad_norm is not None for update in metrics.updates)
