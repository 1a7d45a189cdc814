"""Reading the global batch of one of a stored run's steps again, outside a run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from app import terminal
from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.distributed.placement import Placement, RuntimeOptions
from app.core.distributed.ranks import Ranks
from app.core.fingerprints import digest
from app.core.nested import map_tensors, tensors_in
from app.core.seeding import derive, seed_host
from app.errors import Refusal, join_names
from app.launch.imports import import_modules, require_definitions
from app.runs.folder import RunFolder
from app.runs.provenance.origin import Origin
from app.runs.replaying import attempt_at, require_same_size
from app.training.data.data_loaders import DataLoaders
from app.training.data.probe import probe
from app.training.data.splits import Splits


def stored_batch(config: Config, folder: RunFolder, step: int) -> Any:
    """Return the global batch that the run trained on at `step`, which counts from 1 as in logs."""
    config = replace(config, mode="train").with_dataloader(num_workers=0)
    import_modules(config.imports, Path.cwd())
    require_definitions({"data": config.data})
    runtime = Runtime(Placement(), Ranks(), RuntimeOptions())
    runtime.notices.show_with(terminal.notice)
    seed_host(derive(config.seed, "data"))
    splits = Splits(config, runtime.ranks)
    require_same_size(folder, splits.train_size)
    if before := Origin.read(folder.path):
        changed = before.data.changes_to(probe(splits, config, runtime.notices))
        if changed:
            runtime.notices.add(f"the data has changed since this run: {join_names(changed)}")
    loaders = DataLoaders(splits.with_loader_settings(config), splits, runtime)
    if type(step) is not int or not 1 <= step <= loaders.total_steps:
        raise Refusal(f"there is no step {step!r}. Give one from 1 to {loaders.total_steps}.")

    loaders.set_epoch_of(step - 1)
    samples = next(loaders.epochs.rest_of_epoch(step - 1))[:]
    layout = attempt_at(step, folder.result())["layout"]
    size = layout.get("micro_batch_size", len(samples))
    if splits.batch_sampler_epochs and not config.exact:
        ranks = layout.get("world_size", 1)
        size = config.with_dataloader(batch_size=len(samples)).micro_batch_size(ranks)
    parts = loaders.train.split(samples, size, step - 1).micro_batches
    read = splits.readers["train"].read_or_raise
    whole = read(samples, parts[0].seed)
    # If another seed gives the same batch, collating is not random, and the split does not matter.
    if len(parts) == 1 or digest(whole) == digest(read(samples, parts[1].seed)):
        return whole
    return _joined(whole, [read(part.samples, part.seed) for part in parts])


def _joined(whole: Any, parts: list[Any]) -> Any:
    """Concatenate collated micro-batches into a batch with the structure and shapes of `whole`.

    This is for a collate function that draws random numbers, as mixup does, since in the run it saw
    each micro-batch alone.
    """
    columns = zip(*map(tensors_in, parts), strict=True)
    try:
        return map_tensors(lambda like: torch.cat(next(columns)).view_as(like), whole)
    except (RuntimeError, ValueError, StopIteration):
        raise Refusal(
            f"the collate function draws random numbers, and this step's {len(parts)} "
            "micro-batches cannot be joined. Look at them with breakpoint() under mode=replay."
        ) from None
