"""Lightning's `.ckpt` files, and what the checkpoint hooks add to a run's own checkpoints."""

import copy
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from omegaconf import Container

from app.adapters.calls import ModuleCalls
from app.adapters.overridden import is_overridden, package_of
from app.core.checkpoint import weights
from app.core.fingerprints import changed
from app.core.nested import is_plain
from app.safeguards.inner_state import fingerprints_within

_SAVE, _LOAD = "on_save_checkpoint", "on_load_checkpoint"


class Checkpoints:
    """Calls `on_save_checkpoint`, `on_load_checkpoint` and a data module's `state_dict`."""

    def __init__(self, module: Any, calls: ModuleCalls, run: Any) -> None:
        self._module, self._calls, self._run = module, calls, run
        self._datamodule = module.trainer.datamodule
        self._saves_data = is_overridden(self._datamodule, "state_dict")
        self._has_hooks = self._saves_data or bool(calls.receivers(_SAVE) + calls.receivers(_LOAD))

    def write_ckpt(self, filepath: Any, *_: Any, **__: Any) -> None:
        """Write a file for `load_from_checkpoint`. It is a collective."""
        run = self._run
        if not run.is_stored:
            return
        run.runtime.reshard()
        state_dict = weights.gather(self._module, run.runtime)
        if not run.ranks.is_main:  # the hooks run on all ranks, and expect every name
            state_dict = self._module.state_dict()
        checkpoint = self._with_additions(self._basic(state_dict))
        if run.ranks.is_main:
            Path(filepath).parent.mkdir(parents=True, exist_ok=True)
            weights.write(Path(filepath), _weights_only(checkpoint))
        run.ranks.barrier()

    def state_dict(self) -> dict[str, Any] | None:
        """Return what the hooks add to a checkpoint or replace in it. It is a collective.

        Of anything but tensors and plain values, only a fingerprint is kept, since loading it could
        run code. A continued run uses what its own hooks give for it.
        """
        if not self._has_hooks:
            return None
        with self._whole_weights():
            basic = self._basic(self._module.state_dict())
            tensors = dict(basic["state_dict"])
            saved = self._with_additions(dict(basic))
            added = {key: v for key, v in saved.items() if key not in basic or v is not basic[key]}
            added |= {key: basic[key] for key in ("epoch", "global_step")}
            added["state_dict"] = {
                name: v
                for name, v in saved.get("state_dict", {}).items()
                if v is not tensors.get(name)
            }
            values = copy.deepcopy({key: v for key, v in added.items() if is_plain(v)})
        others = {key: value for key, value in added.items() if key not in values}
        return {"values": values, "fingerprints": _fingerprints(others)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if not (self._has_hooks and state):
            return
        with self._whole_weights():
            checkpoint = self._with_additions(self._basic(self._module.state_dict()))
            values = copy.deepcopy(state["values"])
            tensors = checkpoint.get("state_dict", {}) | values.pop("state_dict", {})
            self._note_lost_values(state["fingerprints"], checkpoint)
            checkpoint |= values | {"state_dict": tensors}
            if self._saves_data and self._data_key in checkpoint:
                self._datamodule.load_state_dict(checkpoint[self._data_key])
            self._calls.hook(_LOAD, checkpoint)

    @property
    def _data_key(self) -> str:
        return type(self._datamodule).__qualname__

    def _whole_weights(self) -> Any:
        is_needed = self._calls.need_weights(_SAVE, _LOAD)
        return self._run.runtime.whole_weights() if is_needed else nullcontext()

    def _basic(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        trainer = self._module.trainer
        step, epoch = trainer.global_step, trainer.current_epoch
        return _basic_checkpoint(self._module, self._datamodule, state_dict, step, epoch)

    def _with_additions(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        if self._saves_data and (state := self._datamodule.state_dict()):
            checkpoint[self._data_key] = state
        self._calls.hook(_SAVE, checkpoint)
        return checkpoint

    def _note_lost_values(self, stored: dict[str, dict[str, str]], fresh: dict[str, Any]) -> None:
        now = _fingerprints({key: fresh[key] for key in stored if key in fresh})
        for key in changed(stored, now):
            self._run.notices.warn(
                f"checkpoint['{key}'] had changed in training, and starts afresh; a run stores "
                "only tensors and plain values, since loading other objects could run code"
            )


def stored_module_checkpoint(module: Any, step: int, epoch: int, added: Any) -> dict[str, Any]:
    """Return the content of a `.ckpt` file for a module that was rebuilt outside its run.

    `added` is what `Checkpoints.state_dict` gave in that run, if anything.
    """
    checkpoint = _basic_checkpoint(module, None, module.state_dict(), step, epoch)
    if not added or added["fingerprints"]:  # some values could not be stored
        module.on_save_checkpoint(checkpoint)
    if added:  # the hooks have seen the state of training there, which this module lacks
        values = {k: v for k, v in added["values"].items() if k not in ("epoch", "global_step")}
        tensors = values.pop("state_dict", {}) | checkpoint["state_dict"]
        checkpoint |= values | {"state_dict": tensors}
    return _weights_only(checkpoint)


def _basic_checkpoint(
    module: Any, datamodule: Any, state_dict: dict[str, Any], step: int, epoch: int
) -> dict[str, Any]:
    """Return a checkpoint of the weights and the hyperparameters, with Lightning's keys."""
    checkpoint = {
        "epoch": epoch,
        "global_step": step,
        "pytorch-lightning_version": package_of(module).__version__,
        "state_dict": state_dict,
    }
    # A hook may delete these. Their contents are in the run's own checkpoints.
    checkpoint |= {"callbacks": {}, "loops": {}, "optimizer_states": [], "lr_schedulers": []}
    for owner in (module, datamodule):
        if not (hparams := getattr(owner, "hparams", None)):
            continue
        # The name of the one argument that held them all, if any. It has no public accessor.
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME] = getattr(owner, "_hparams_name", None)
        if isinstance(hparams, Container):
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(hparams)
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = hparams
        else:
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(hparams)
    return checkpoint


def _weights_only(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Leave out the state of training, so that the Trainer refuses to resume from the file."""
    left_out = ("loops", "optimizer_states", "lr_schedulers")
    return {key: value for key, value in checkpoint.items() if key not in left_out}


def _fingerprints(values: dict[str, Any]) -> dict[str, dict[str, str]]:
    return {
        key: {path: repr(each) for path, each in fingerprints_within({"": value}).items()}
        for key, value in values.items()
    }
