"""From a job to its session: the data is built, and each `auto` is measured."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from app.config.job import Job
from app.config.schema import MEASURABLE, Config
from app.runtime import memory
from app.runtime.plain import Runtime
from app.runtime.seeding import derive, seed_all
from app.training.building import import_targets
from app.training.session import Session
from app.training.shortage import explaining_a_shortage
from app.training.sizing import largest_micro_batch, useful_eval_batch
from app.training.splits import Splits
from app.training.timing import Timing, rehearsing
from app.training.workers import fewest_workers

_TRIAL_SECONDS = 0.5


@contextmanager
def open_job(job: Job, runtime: Runtime, kept: dict[str, int] | None = None) -> Iterator[Session]:
    """`kept` has the sizes that `auto` found for the run that this one goes on from."""
    session = None
    with explaining_a_shortage(job, runtime, lambda: session):
        splits = build_splits(job, runtime)
        config, found = measured(job.config, runtime, splits, kept or {})
        with closing(Session(config, runtime, splits)) as session:
            session.notices += notices_of(found)
            session.found = [key for key in found if key != "num_workers"]
            if runtime.survives_a_failed_pass and session.found:
                follows = config.dataloader.eval_batch_size is None
                session.may_shrink = session.found + ["eval_batch_size"] * follows
            yield session


def build_splits(job: Job, runtime: Runtime) -> Splits:
    import_targets(job.config, job.workdir)
    seed_all(derive(job.config.seed, "data"), runtime.device)
    splits = Splits.build(job.config.data)
    memory.release_memory()  # what loading it has freed would otherwise be kept
    return splits


def measured(
    config: Config, runtime: Runtime, splits: Splits, kept: dict[str, int]
) -> tuple[Config, dict[str, int]]:
    """The config with a count for each `auto`, and those counts."""
    if config.mode == "eval" and config.dataloader.micro_batch_size == "auto":
        evaluated = config.dataloader.eval_batch_size or "auto"
        config = config.loading(micro_batch_size=None, eval_batch_size=evaluated)
    found = {}
    for key in [key for key in MEASURABLE if getattr(config.dataloader, key) == "auto"]:
        if key == "num_workers":
            found[key] = measure_workers(config, runtime, splits)
        else:
            find = largest_micro_batch if key == "micro_batch_size" else useful_eval_batch
            found[key] = find(config, runtime, splits, kept.get(key))
        config = config.loading(**found)
        memory.release_memory()
    return config, found


def notices_of(found: dict[str, int]) -> list[str]:
    return [f"auto chose dataloader.{key}={count}" for key, count in found.items()]


def measure_workers(config: Config, runtime: Runtime, splits: Splits) -> int:
    if runtime.device.type != "cpu" and splits.willing_to_move():
        return 0
    scores = config.mode == "eval" and len(splits.readers) > 1
    # At a size that fits. If the given one does not, the run itself then says so.
    if scores:
        size = useful_eval_batch(
            config, runtime, splits, config.eval_batch_size(runtime.ranks.size)
        )
        config = config.loading(eval_batch_size=size)
    else:
        most = config.micro_batch_size(runtime.ranks.size)
        config = config.loading(micro_batch_size=largest_micro_batch(config, runtime, splits, most))
    with rehearsing(replace(config, compile=False), runtime, splits) as timer:

        def measure(count: int) -> Timing:
            timer.load_as(timer.session.config.loading(num_workers=count))
            return (timer.evaluation if scores else timer.training)(_TRIAL_SECONDS)

        return fewest_workers(measure, runtime)
