"""Builds the message of a run that has run out of memory."""

import math
import os

import torch

from app import terminal
from app.config.job import Job
from app.core.distributed.base import Runtime
from app.core.system.machine import free_bytes
from app.core.system.memory import PassOutOfMemory, held_bytes
from app.runs.results import execution
from app.training.data.data_loaders import DataLoaders
from app.tuning.profiling import write_snapshot


def explain_oom(
    error: BaseException, job: Job, runtime: Runtime, loaders: DataLoaders | None
) -> str:
    """Return a message that says where memory ran out, and which settings to try.

    On a GPU, also write a memory snapshot to the run folder.
    """
    config, ranks = job.config, runtime.ranks.size
    is_sharded = runtime.shards_weights
    where, options = "outside a forward or backward pass", []
    if isinstance(error, PassOutOfMemory) and loaders:
        key, is_training = error.key, error.key == "micro_batch_size"
        size = execution(loaders.effective_config(), runtime)[key]
        where = f"in {'a training' if is_training else 'an evaluation'} pass of {size}"
        is_pinned = is_training and (config.exact or loaders.splits.batch_sampler_epochs)
        # With a global batch norm, a rank holds all its micro-batches at once.
        would_help = not (is_training and runtime.batch_norm.is_global)
        if key not in loaders.auto_sizes and not is_pinned and would_help:
            options.append(f"dataloader.{key}=auto")
        if size > 1 and would_help:
            options.append(f"dataloader.{key}={math.ceil(size / 2)}")
    error = error.__cause__ or error
    is_mixed = config.precision.name.endswith("mixed")
    if not (is_mixed or config.portable):
        options.append("precision=bf16-mixed")
    can_recompute = not (config.strategy.recompute or (config.exact and config.compile))
    if where.startswith("in a training") and can_recompute:
        options.append("strategy.recompute=true")
    if is_sharded and is_mixed and not (config.strategy.low_precision or config.exact):
        options.append("strategy.low_precision=true")
    if not is_sharded:
        options.append("strategy=fsdp on several GPUs" if ranks == 1 else "strategy=fsdp")

    who = f"rank {runtime.ranks.rank} ran " if ranks > 1 else ""
    first_sentences = ". ".join(str(error).split(". ")[:2]).strip()
    lines = [
        f"error: {who}out of memory {where}: {_describe_usage(runtime.device)}.",
        f"  {type(error).__name__}: {first_sentences[:200]}",
        f"  Try {' or '.join(options or ['a smaller model'])}.",
    ]
    if snapshot := write_snapshot(runtime, job.folder):
        lines.append(f"  Open {terminal.short_path(snapshot)} at pytorch.org/memory_viz")
    return "\n".join(lines)


def _describe_usage(device: torch.device) -> str:
    """Say how much memory is used and how much is free."""
    if device.type != "cuda":
        return f"this rank holds {_size(held_bytes([os.getpid()]))}; {_size(free_bytes())} is free"
    free, total = torch.cuda.mem_get_info()
    return (
        f"at the peak {_size(torch.cuda.max_memory_allocated())} was allocated and "
        f"{_size(torch.cuda.max_memory_reserved())} reserved; {_size(free)} of the GPU's "
        f"{_size(total)} is free"
    )


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"
