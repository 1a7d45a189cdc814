"""Rebuilding a run's model with its stored weights, for use outside a run."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from app import terminal
from app.config.building import build, build_callable, import_target
from app.config.definitions import read_definitions
from app.config.schema import Config, config_to_dict
from app.core.checkpoint import weights
from app.core.checkpoint.integrity import refuse_if_damaged
from app.core.checkpoint.stored import Checkpoint
from app.core.distributed.ranks import Ranks
from app.core.optional_methods import is_lightning_module
from app.errors import Failure, Refusal, join_names
from app.launch.imports import import_modules, require_definitions
from app.runs.folder import RunFolder, read_config
from app.runs.provenance.origin import Origin
from app.runs.provenance.recording import edited_code
from app.training.data.splits import Splits


def config_for_current_code(run: Path) -> Config:
    """Return a run's config, and print a notice if its code has been edited since."""
    config = read_config(run / "config.yaml")
    if config.script:
        raise Refusal(
            f"only the script of {run} can build its model and batches. Build the model, and load "
            "the state_dict in the run's weights.pt or best.pt."
        )
    before, definitions = Origin.read(run), read_definitions(config_to_dict(config))
    if before and (edited := edited_code(before, Path.cwd(), definitions)):
        terminal.notice(
            f"the code has changed since this run: {join_names(edited)}; the current code is used, "
            f"and the run's own is in {terminal.short_path(run / 'code')}"
        )
    return config


def stored_model(config: Config, folder: RunFolder, path: Path) -> nn.Module:
    """Build the run's model, load the weights file at `path`, and return it in eval mode."""
    import_modules(config.imports, Path.cwd())
    require_definitions({"model": config.model})
    result = folder.result()
    splits = partial(Splits, config.with_dataloader(num_workers=0), Ranks())
    arguments = config.model | result.get("model_sizes", {})
    if "from_data" in arguments.values():  # the run stored no sizes, so its data is needed
        task = build_callable("task", config.task, "(model, batch) -> dict")
        arguments = splits().with_learned_sizes(arguments, task)
    model: Any = build("model", arguments)
    stored = weights.read(path)
    folder.check_weights(path)
    if is_lightning_module(model):
        with suppress(Refusal, Failure):  # a model does not need its task, which may be gone
            import_target("task", config.task["_target_"])
    if config.is_lightning():
        from app.adapters.stored import setup_stored_module  # only Lightning projects need it

        setup_stored_module(model, config, result, set(stored), lambda: splits().built)
    names = weights.match_names(stored, model.state_dict())
    try:
        model.load_state_dict({own: stored[name] for own, name in names.items()})
    except RuntimeError as error:
        mismatch = str(error).splitlines()[1].strip()[:300]
        raise Refusal(
            f"{path} belongs to another model: {mismatch} Use the code that it was trained with."
        ) from None
    if result.get("checkpoint") and (newest := folder.checkpoints / result["checkpoint"]).exists():
        _load_attributes(model, newest, of_best=path == folder.best)
    built: nn.Module = model.eval()
    return built


def _load_attributes(model: nn.Module, path: Path, of_best: bool) -> None:
    """Restore the attributes that hooks have changed, such as a threshold.

    No weights file holds them, so they come from the checkpoint.
    """
    checkpoint = Checkpoint(path)
    attributes = checkpoint.state_of("attributes")
    if of_best:
        attributes = (checkpoint.state_of("task_at_best") or {}).get("attributes")
    if attributes:
        refuse_if_damaged(path / "state.pt")
    # A compiled module has the same plain name as its wrapper, and comes after it.
    owners = {weights.uncompiled_name(f"{n}."): m for n, m in model.named_modules(prefix="model")}
    for name, stored in (attributes or {}).items():
        prefix, _, attribute = name.rpartition(".")
        if (owner := owners.get(weights.uncompiled_name(f"{prefix}."))) is not None:
            vars(owner)[attribute] = stored["value"]
