"""Replaces each `auto` under `dataloader` with a measured number.

The public functions are collective: every rank must call them.
"""

from dataclasses import replace

from app.config.schema import AUTO_KEYS, Config
from app.core.distributed.base import Runtime
from app.core.system import memory
from app.runs.monitoring.stopwatch import Timing
from app.training.data.splits import Splits
from app.tuning.sizes import choose_eval_batch, largest_micro_batch
from app.tuning.timing import StepTimer, dry_run
from app.tuning.workers import fewest_workers

_TRIAL_SECONDS = 0.5


def resolve_auto(
    config: Config, runtime: Runtime, splits: Splits, earlier: dict[str, int]
) -> tuple[Config, list[str]]:
    """Return the config with a number for each `auto`, and the keys of the batch sizes chosen.

    `earlier` holds the sizes that were found for the run that this one continues. They are kept if
    they still fit.
    """
    if not config.trains() and config.dataloader.micro_batch_size == "auto":
        eval_batch_size = config.dataloader.eval_batch_size or "auto"
        config = config.with_dataloader(micro_batch_size=None, eval_batch_size=eval_batch_size)
    found = {}
    auto_keys = [key for key in AUTO_KEYS if getattr(config.dataloader, key) == "auto"]
    for key in auto_keys:
        if key == "num_workers":
            found[key] = measure_workers(config, runtime, splits)
        elif key == "micro_batch_size":
            found[key] = largest_micro_batch(config, runtime, splits, earlier.get(key))
        else:
            found[key] = choose_eval_batch(config, runtime, splits, earlier.get(key))
        config = config.with_dataloader(**found)
        runtime.notices.add(f"auto chose dataloader.{key}={found[key]}")
        memory.release_memory()
    return config, [key for key in found if key != "num_workers"]


def measure_workers(config: Config, runtime: Runtime, splits: Splits) -> int:
    """Time steps on a copy of the model, and return the number of workers worth having."""
    if runtime.device.type != "cpu" and splits.on_device_readers():
        return 0
    evaluating = not config.trains() and len(splits.readers) > 1
    # Measure at a batch size that fits. If the given size does not fit, the run itself reports it.
    if evaluating:
        size = choose_eval_batch(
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
            if count == 0 and not splits.on_device_readers():
                return _without_workers(measure(1), timer, evaluating)
            timer.configure(timer.config.with_dataloader(num_workers=count))
            if evaluating:
                return timer.evaluation(_TRIAL_SECONDS)
            return timer.training(_TRIAL_SECONDS)

        return fewest_workers(measure, runtime)


def _without_workers(with_one: Timing, timer: StepTimer, evaluating: bool) -> Timing:
    """Estimate the timing without workers, from that with one worker and that of reading alone.

    Timing it directly would read in this process, which could open files that later workers
    inherit.
    """
    timer.configure(timer.config.with_dataloader(num_workers=0))
    reading = timer.reading(_TRIAL_SECONDS / 2, evaluating)
    step = with_one.step_seconds - with_one.wait_seconds + reading.wait_seconds
    speed = with_one.samples_per_second * with_one.step_seconds / step
    return Timing(speed, step, reading.wait_seconds, reading.busy_seconds)
