"""Deciding which modules are in train mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from app.core.notices import Notices
from app.errors import join_names
from app.safeguards.inventory import is_norm
from app.training.model.layers import has_dropout


def in_eval_mode_on_purpose(root: nn.Module) -> list[nn.Module]:
    """Return the submodules of a newly built module that should stay in eval mode.

    These are frozen parts and norm layers that are in eval mode under a parent in train mode.
    Others are often in eval mode by accident, since `from_pretrained` leaves a whole model so.
    """
    kept: list[nn.Module] = []
    for parent in root.modules():
        for child in parent.children():
            if parent.training and not child.training and (is_norm(child) or _is_frozen(child)):
                kept += [module for module in child.modules() if not module.training]
    return kept


def note_frozen_norms(built: dict[str, nn.Module], kept: list[nn.Module], notices: Notices) -> None:
    """Add a notice if a frozen norm layer is put in train mode, where its statistics change.

    `built` has the modules that were built in eval mode, and `kept` those that stay in it.
    """
    for name, layer in built.items():
        has_statistics = getattr(layer, "running_mean", None) is not None
        if has_statistics and list(layer.parameters()) and _is_frozen(layer) and layer not in kept:
            notices.warn(
                f"{name} is frozen, but its statistics will move, since a model that is built "
                "wholly in eval mode is put in train mode; to keep them, call model.train() and "
                "then eval() on the frozen part"
            )
            return


def note_dropout_left_off(
    built: dict[str, nn.Module], kept: list[nn.Module], notices: Notices
) -> None:
    """Add a notice that names the outermost parts which stay in eval mode and have dropout."""
    kept_modules = set(kept)
    kept_names = {name for name, module in built.items() if module in kept_modules}
    outermost = [n for n in built if n in kept_names and n.rpartition(".")[0] not in kept_names]
    # A dropout layer that is itself put in eval mode is meant to be off.
    parts = [name for name in outermost if any(map(has_dropout, list(built[name].modules())[1:]))]
    if parts:
        notices.warn(
            f"dropout is off in {join_names(parts)}, since a frozen part that is built in eval "
            "mode stays so; to have it on, call train() on the model when you build it"
        )


def enter_train_mode(root: nn.Module, kept_in_eval_mode: list[nn.Module]) -> None:
    root.train()
    for module in kept_in_eval_mode:
        module.training = False


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


@contextmanager
def in_eval_mode(root: nn.Module) -> Iterator[None]:
    """Put the module in eval mode for the block, then give each submodule its mode back."""
    before = {module: module.training for module in root.modules()}
    root.eval()
    try:
        yield
    finally:
        root.train()  # a module may override train(), to undo what its eval() did
        for module, was_training in before.items():
            module.training = was_training
