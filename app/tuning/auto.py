"""Replacing each `auto` of a config by a measured count. Every rank must ask."""

from dataclasses import replace

from app.config.schema import MEASURABLE, Config
from app.core.distributed.base import Runtime
from app.core.system import memory
from app.runs.monitoring.stopwatch import Timing
from app.training.data.splits import Splits
from app.tuning.sizes import largest_micro_batch, useful_eval_batch
from app.tuning.timing import Timer, dry_run
from app.tuning.workers import fewest_workers

_TRIAL_SECONDS = 0.5


def resolve_auto(
    config: Config, runtime: Runtime, splits: Splits, earlier: dict[str, int]
) -> tuple[Config, list[str]]:
    """The config with counts, and the keys of the batch sizes among them.

    `earlier` has the sizes that were found for the run that this one goes on from.
    """
    if not config.trains() and config.dataloader.micro_batch_size == "auto":
        evaluated = config.dataloader.eval_batch_size or "auto"
        config = config.with_dataloader(micro_batch_size=None, eval_batch_size=evaluated)
    found = {}
    for key in [key for key in MEASURABLE if getattr(config.dataloader, key) == "auto"]:
        if key == "num_workers":
            found[key] = measure_workers(config, runtime, splits)
        else:
            find = largest_micro_batch if key == "micro_batch_size" else useful_eval_batch
            found[key] = find(config, runtime, splits, earlier.get(key))
        config = config.with_dataloader(**found)
        runtime.notices.add(f"auto chose dataloader.{key}={found[key]}")
        memory.release_memory()
    return config, [key for key in found if key != "num_workers"]


def measure_workers(config: Config, runtime: Runtime, splits: Splits) -> int:
    if runtime.device.type != "cpu" and splits.willing_to_move():
        return 0
    scores = not config.trains() and len(splits.readers) > 1
    # At a size that fits. If the given one does not, the run itself then says so.
    if scores:
        size = useful_eval_batch(
            config, runtime, splits, config.eval_batch_size(runtime.ranks.size)
        )
        config = config.with_dataloader(eval_batch_size=size)
    else:
        most = config.micro_batch_size(runtime.ranks.size)
        config = config.with_dataloader(
            micro_batch_size=largest_micro_batch(config, runtime, splits, most)
        )
    with dry_run(replace(config, compile=False), runtime, splits) as timer:

        def measure(count: int) -> Timing:
            if count == 0 and not splits.willing_to_move():
                return _without_workers(measure(1), timer, scores)
            timer.configure(timer.config.with_dataloader(num_workers=count))
            return (timer.evaluation if scores else timer.training)(_TRIAL_SECONDS)

        return fewest_workers(measure, runtime)


def _without_workers(with_one: Timing, timer: Timer, scores: bool) -> Timing:
    """Put together from two timings, since reading here could open files that workers inherit."""
    timer.configure(timer.config.with_dataloader(num_workers=0))
    reading = timer.reading(_TRIAL_SECONDS / 2, scores)
    step = with_one.step_seconds - with_one.wait_seconds + reading.wait_seconds
    speed = with_one.samples_per_second * with_one.step_seconds / step
    return Timing(speed, step, reading.wait_seconds, reading.busy_seconds)
