"""Call the steps and hooks of a module and its callbacks, as Lightning's Trainer would."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from app.adapters.callbacks import Callbacks, is_idle, needs_weights
from app.adapters.overridden import is_overridden, reads_argument
from app.core.nested import to_device
from app.errors import Refusal, with_users_line

STAGES = {"train": "training", "val": "validation", "test": "test", "predict": "predict"}


class Receiver(NamedTuple):
    """A hook of the module or of a callback, which takes the arguments that the module's does."""

    method: Callable[..., Any]
    first_arguments: tuple[Any, ...]  # a callback's hooks also get the trainer and the module

    @property
    def is_of_callback(self) -> bool:
        return bool(self.first_arguments)


class ModuleCalls:
    """Finds and calls the hooks of each name, and runs the steps between their batch hooks."""

    def __init__(self, module: Any, callbacks: Callbacks, run: Any) -> None:
        self._module, self._callbacks = module, callbacks
        self._receivers: dict[str, list[Receiver]] = {}
        owners = (module.trainer.datamodule, module)
        self._before_transfer = _first_overridden("on_before_batch_transfer", owners)
        self._transfer = _first_overridden("transfer_batch_to_device", owners)
        self._after_transfer = _first_overridden("on_after_batch_transfer", owners)
        self._to_device = partial(to_device, pin=run.config.dataloader.pin_memory)
        if self._before_transfer or self._transfer:
            run.keep_batches_on_host()
        self.changes_batches = bool(self._before_transfer or self._transfer or self._after_transfer)
        self._takes_index = {
            stage: _takes_batch_idx(getattr(module, f"{stage}_step")) for stage in STAGES.values()
        }

    def receivers(self, name: str) -> list[Receiver]:
        """Return the hooks of this name that do something, in the Trainer's order.

        "NAME:monitors" stands for the hooks of the callbacks that watch what the others have
        logged. They come last in `on_train_epoch_end`.
        """
        if name not in self._receivers:
            module, (hook, _, monitors) = self._module, name.partition(":")
            callbacks = self._callbacks.all
            if hook == "on_train_epoch_end":
                callbacks = [c for c in callbacks if self._callbacks.monitors(c) == bool(monitors)]
            found = [
                Receiver(getattr(callback, hook), (module.trainer, module))
                for callback in callbacks
                if is_overridden(callback, hook) and not is_idle(callback, hook)
            ]
            own = [Receiver(getattr(module, hook), ())] if is_overridden(module, name) else []
            self._receivers[name] = found + own
        return self._receivers[name]

    def need_weights(self, *names: str) -> bool:
        """Tell whether a hook of these names may use the weights, which FSDP must then gather."""
        return any(needs_weights(each.method) for name in names for each in self.receivers(name))

    def is_read(self, name: str, position: int) -> bool:
        """Tell whether a hook of this name may use its argument at this position."""
        return any(
            reads_argument(each.method, len(each.first_arguments) + position)
            for each in self.receivers(name)
        )

    def hook(self, name: str, *arguments: Any, with_callbacks: bool = True) -> Any:
        """Call the hooks of this name, and return what the module's returns."""
        returned = None
        for each in self.receivers(name):
            if not each.is_of_callback:
                returned = call(each.method, *arguments)
            elif with_callbacks:
                call(each.method, *each.first_arguments, *arguments)
        return returned

    def transferred(self, batch: Any, dataloader_idx: int | None) -> Any:
        """Return the batch on the device, after the hooks for moving it there."""
        device, index = self._module.device, dataloader_idx or 0
        if self._before_transfer:
            batch = call(self._before_transfer, batch, index)
        if self._transfer:
            batch = call(self._transfer, batch, device, index)
        elif self._before_transfer and device.type != "cpu":
            batch = self._to_device(batch, device)
        return call(self._after_transfer, batch, index) if self._after_transfer else batch

    def step(
        self, split: str, batch: Any, batch_idx: int, dataloader_idx: int | None, is_padding: bool
    ) -> Any:
        """Run the split's step, such as `validation_step`, on one batch and return its result.

        Outside training, the batch start and end hooks run around the step. Callbacks are not shown
        padding. `dataloader_idx` is None if the split has only one loader.
        """
        stage = STAGES[split]
        step = getattr(self._module, f"{stage}_step")
        index = [batch_idx] if self._takes_index[stage] else []
        if split == "train":
            return call(step, batch, *index)
        loader = [] if dataloader_idx is None else [dataloader_idx]
        hook = partial(self.hook, with_callbacks=not is_padding)
        hook(f"on_{stage}_batch_start", batch, batch_idx, *loader)
        returned = call(step, batch, *index, *loader)
        hook(f"on_{stage}_batch_end", returned, batch, batch_idx, *loader)
        return returned


def call(method: Callable[..., Any], *arguments: Any) -> Any:
    """Call the user's method, and bring out an `AttributeError` that one of its properties raises.

    `nn.Module` hides such an error, and reports the property itself as missing.
    """
    try:
        return method(*arguments)
    except AttributeError as error:
        hidden = error
    owner, name = hidden.obj, hidden.name
    while isinstance(found := getattr(type(owner), name or "", None), property) and found.fget:
        try:
            found.fget(owner)
            break
        except AttributeError as error:
            if (error.obj, error.name) == (owner, name):
                break
            hidden, owner, name = error, error.obj, error.name
    raise with_users_line(hidden) if isinstance(hidden, Refusal) else hidden


def _first_overridden(name: str, owners: tuple[Any, ...]) -> Any:
    return next((getattr(owner, name) for owner in owners if is_overridden(owner, name)), None)


def _takes_batch_idx(step: Any) -> bool:
    """Tell whether a step method takes `batch_idx`.

    Lightning leaves it out if the method names only the batch, and perhaps `dataloader_idx`.
    """
    parameters = inspect.signature(step).parameters
    others = [each for each in parameters.values() if each.name != "dataloader_idx"]
    positional = [each for each in others if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return len(positional) > 1 or any(each.kind is each.VAR_POSITIONAL for each in others)
