"""Tracking which modules are in train mode, and which parameters are frozen."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from app.core.notices import Notices
from app.safeguards.inventory import is_norm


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
            notices.add(
                f"{name} is frozen, but its statistics will move, since the whole model was in "
                "eval mode; to keep them, call model.train() and then eval() on the frozen part"
            )
            return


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


class ChangedFlags:
    """Saves the `training` and `requires_grad` flags that the user's code has changed."""

    def __init__(self, root: nn.Module) -> None:
        self._owners: dict[str, tuple[object, str]] = {
            **{f"{name}:training": (module, "training") for name, module in root.named_modules()},
            **{f"{name}:trainable": (p, "requires_grad") for name, p in root.named_parameters()},
        }
        self._at_start = set(self._flags().items())

    def note_changes_at_start(self) -> None:
        """Always save the flags that have changed so far, even once they are changed back.

        A continued run makes these changes again, before it loads its checkpoint.
        """
        self._at_start &= self._flags().items()

    def state_dict(self) -> dict[str, bool]:
        return dict(self._flags().items() - self._at_start)

    def load_state_dict(self, state: dict[str, bool]) -> None:
        for key in state.keys() & self._owners.keys():
            setattr(*self._owners[key], state[key])

    def _flags(self) -> dict[str, bool]:
        return {key: getattr(*owner) for key, owner in self._owners.items()}
