"""From a job to its session: the data is built, and each `auto` is measured."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from app import terminal
from app.config.job import Job
from app.config.schema import MEASURABLE, Config
from app.errors import Failure
from app.runtime import memory
from app.runtime.plain import Runtime
from app.runtime.seeding import derive, seed_all
from app.training.building import import_targets
from app.training.session import Session
from app.training.sizing import largest_micro_batch, useful_eval_batch
from app.training.splits import Splits
from app.training.timing import Timing, rehearsing
from app.training.workers import fewest_workers

_TRIAL_SECONDS = 0.3


@contextmanager
def open_job(job: Job, runtime: Runtime, kept: dict[str, int] | None = None) -> Iterator[Session]:
    """`kept` has the sizes that `auto` found for the run that this one goes on from."""
    session = None
    try:
        splits = build_splits(job, runtime)
        config, found = measured(job.config, runtime, splits, kept or {})
        with closing(Session(config, runtime, splits)) as session:
            session.notices += [f"auto chose dataloader.{key}={found[key]}" for key in found]
            session.found = [key for key in found if key != "num_workers"]
            if runtime.survives_a_failed_pass and session.found:
                follows = config.dataloader.eval_batch_size is None
                session.may_shrink = session.found + ["eval_batch_size"] * follows
            yield session
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        raise Failure(_out_of_memory(error, job, runtime, session)) from None


def build_splits(job: Job, runtime: Runtime) -> Splits:
    import_targets(job.config, job.workdir)
    seed_all(derive(job.config.seed, "data"), runtime.device)
    return Splits.build(job.config.data)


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


def measure_workers(config: Config, runtime: Runtime, splits: Splits) -> int:
    if runtime.device.type != "cpu" and splits.willing_to_move():
        return 0
    scores = config.mode == "eval" and len(splits.readers) > 1
    with rehearsing(replace(config, compile=False), runtime, splits) as timer:

        def measure(count: int) -> Timing:
            timer.load_as(timer.session.config.loading(num_workers=count))
            return (timer.evaluation if scores else timer.training)(_TRIAL_SECONDS)

        return fewest_workers(measure, runtime)


def _out_of_memory(error: Exception, job: Job, runtime: Runtime, session: Session | None) -> str:
    config, ranks = session.config if session else job.config, runtime.ranks.size
    options = []
    if session is None:
        what = "setting up the data and the model"
    else:
        key = "micro_batch_size" if session.module.training else "eval_batch_size"
        size = session.execution()[key]
        what = f"{'a training' if session.module.training else 'an evaluation'} pass of {size}"
        if key not in session.found and not (config.exact and key == "micro_batch_size"):
            options.append(f"dataloader.{key}=auto")
        if size > 1:
            options.append(f"dataloader.{key}={-(-size // 2)}")
    if not config.precision.name.endswith("mixed"):
        options.append("precision=bf16-mixed")
    if runtime.is_whole_on_every_rank() and not config.exact:
        options.append("strategy=fsdp" + " on several GPUs" * (ranks == 1))
    lines = [
        f"error: {f'rank {runtime.ranks.rank} ran ' * (ranks > 1)}out of memory in {what}: "
        f"{memory.figures(runtime.device)}.",
        f"  {type(error).__name__}: {'. '.join(str(error).split('. ')[:2]).strip()[:200]}",
        f"  Try {' or '.join(options or ['a smaller model'])}.",
    ]
    if snapshot := memory.write_snapshot(runtime, job.folder):
        lines.append(f"  Open {terminal.short(snapshot)} at pytorch.org/memory_viz")
    return "\n".join(lines)
