"""What a run says when it has run out of memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from app import terminal
from app.config.job import Job
from app.errors import Failure
from app.runtime import memory
from app.runtime.plain import Runtime
from app.training.session import Session


@contextmanager
def explaining_a_shortage(
    job: Job, runtime: Runtime, session_by_then: Callable[[], Session | None]
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        raise Failure(_message(error, job, runtime, session_by_then())) from None


def _message(error: Exception, job: Job, runtime: Runtime, session: Session | None) -> str:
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
