"""Choosing the runtime for a strategy."""

from app.core.distributed.base import Runtime
from app.core.distributed.options import RuntimeOptions
from app.core.distributed.placement import Placement
from app.core.distributed.ranks import Ranks


def create_runtime(placement: Placement, ranks: Ranks, options: RuntimeOptions) -> Runtime:
    """Return this rank's runtime. For DDP and FSDP, `ranks` must be a `ProcessGroup`."""
    return runtime_class(placement, options)(placement, ranks, options)


def runtime_class(placement: Placement, options: RuntimeOptions) -> type[Runtime]:
    """Return the strategy's runtime class. Only DDP and FSDP pay for importing Lightning."""
    if placement.strategy == "none":
        return Runtime
    # Lightning takes seconds to import.
    from app.core.distributed.fabric import DDPRuntime, FSDPRuntime
    from app.core.distributed.fsdp.exact import ExactFSDPRuntime

    if placement.strategy == "ddp":
        return DDPRuntime
    return ExactFSDPRuntime if options.exact else FSDPRuntime
