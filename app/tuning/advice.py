"""The advice of mode=profile for a step that is bound by data, computation or communication."""

from app.config.schema import Config
from app.core.distributed.base import Runtime


def for_data(config: Config, workers: int) -> str:
    """Suggest how to wait less for data, given the number of workers that measured best."""
    if workers != config.dataloader.workers:
        return f"try dataloader.num_workers={workers}"
    return (
        "no other number of workers is faster here, so try more cores, decoding the data once "
        "beforehand, or serving whole batches with get_batch()"
    )


def for_compute(config: Config, runtime: Runtime, has_images: bool) -> str:
    """Suggest up to two settings that may speed up computation, or else more devices."""
    on_gpu, ranks = runtime.device.type == "cuda", runtime.ranks.size
    is_half = config.precision.name.endswith("mixed")
    options = {
        "precision=bf16-mixed": on_gpu and not is_half,
        "precision=32-true": is_half and not on_gpu,
        "channels_last=true": has_images and not config.channels_last,
        "a larger dataloader.micro_batch_size": config.micro_batches(ranks) > ranks,
        "compile=true": not config.compile,
    }
    untried = [option for option, may_help in options.items() if may_help][:2]
    return f"{' or '.join(untried)}, which mode=tune times" if untried else "more devices"


def for_communication(runtime: Runtime) -> str:
    """Suggest how to communicate less for each sample."""
    if runtime.placement.strategy == "fsdp":
        overrides = "strategy=ddp"
    else:
        overrides = "strategy=none devices=1 nodes=1"
    return f"{overrides}, or a larger dataloader.batch_size, which changes the experiment"
