"""Call a module's steps and hooks with the arguments that Lightning's Trainer would give them."""

import inspect
from typing import Any

from app.adapters.overridden import is_overridden
from app.core.nested import to_device
from app.errors import Refusal

STAGES = {"train": "training", "val": "validation", "test": "test", "predict": "predict"}


class ModuleCalls:
    """Calls a LightningModule's steps, with its hooks for moving a batch to the device."""

    def __init__(self, module: Any, datamodule: Any, run: Any) -> None:
        self._module, self._pin = module, run.config.dataloader.pin_memory
        self._before_transfer = _batch_hook("on_before_batch_transfer", datamodule, module)
        self._after_transfer = _batch_hook("on_after_batch_transfer", datamodule, module)
        if self._before_transfer:
            run.keep_batches_on_host()
        self._takes_index = {
            stage: _takes_batch_idx(getattr(module, f"{stage}_step")) for stage in STAGES.values()
        }

    def step(self, split: str, batch: Any, batch_idx: int, dataloader_idx: int | None) -> Any:
        """Run the split's step, such as `validation_step`, on one batch and return its result.

        The batch transfer hooks run first. Outside training, the batch start and end hooks run
        around the step. `dataloader_idx` is None if the split has only one loader.
        """
        module, stage = self._module, STAGES[split]
        if self._before_transfer:
            batch = self._before_transfer(batch, dataloader_idx or 0)
            if module.device.type != "cpu":
                batch = to_device(batch, module.device, self._pin)
        if self._after_transfer:
            batch = self._after_transfer(batch, dataloader_idx or 0)
        index = [batch_idx] if self._takes_index[stage] else []
        if split == "train":
            return module.training_step(batch, *index)
        loader = [] if dataloader_idx is None else [dataloader_idx]
        getattr(module, f"on_{stage}_batch_start")(batch, batch_idx, *loader)
        returned = getattr(module, f"{stage}_step")(batch, *index, *loader)
        getattr(module, f"on_{stage}_batch_end")(returned, batch, batch_idx, *loader)
        return returned

    def hook(self, name: str, batch_idx: int) -> None:
        """Call the module's hook of this name, and refuse its request to end the epoch early."""
        arguments: dict[str, list[Any]] = {
            "on_train_batch_start": [_NotGiven(name), batch_idx],
            "on_train_batch_end": [_NotGiven(name), _NotGiven(name), batch_idx],
            "teardown": ["fit"],
        }
        if getattr(self._module, name)(*arguments.get(name, [])) == -1:
            raise Refusal(
                f"{name} returned -1 to end the epoch early, which samerun does not support. Use a "
                "sampler to shorten the epoch."
            )


class _NotGiven:
    """Stands in for a training hook's `batch` or `outputs`, and raises when it is used.

    The hook must run alike on all ranks, and each rank has its own batch and outputs.
    """

    def __init__(self, hook: str) -> None:
        self._hook = hook

    def _refuse(self, *_: Any) -> Any:
        raise Refusal(
            f"{self._hook} uses its `batch` or `outputs`, which samerun cannot provide: the hook "
            "runs once per step, and must do the same on all ranks. Move that code to "
            "training_step."
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = __float__ = _refuse


def _batch_hook(name: str, datamodule: Any, module: Any) -> Any:
    """Return the data module's hook of this name, or else the module's, or else None."""
    for owner in (datamodule, module):
        if is_overridden(owner, name):
            return getattr(owner, name)
    return None


def _takes_batch_idx(step: Any) -> bool:
    """Tell whether a step method takes `batch_idx`.

    Lightning leaves it out if the method names only the batch, and perhaps `dataloader_idx`.
    """
    parameters = inspect.signature(step).parameters
    others = [each for each in parameters.values() if each.name != "dataloader_idx"]
    positional = [each for each in others if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return len(positional) > 1 or any(each.kind is each.VAR_POSITIONAL for each in others)
