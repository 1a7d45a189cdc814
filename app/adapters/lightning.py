"""Run a `LightningModule`'s steps and hooks as those of an ordinary task (task=lightning)."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from app.adapters.accumulators import Accumulators, State
from app.adapters.calls import STAGES, ModuleCalls
from app.adapters.data import DataModuleAdapter, prepare_data
from app.adapters.logged import LAST_STEP, Call, Logged
from app.adapters.optimizers import read_optimizers
from app.adapters.overridden import is_overridden, refuse_hooks
from app.adapters.trainer import TrainerStandIn
from app.core.optional_methods import is_lightning_module, optional_method
from app.errors import Refusal

# Each hook of a samerun task, with the hooks of the LightningModule that it calls.
_HOOKS = {
    "before_training": ["on_fit_start", "on_train_start"],
    "before_epoch": ["on_train_epoch_start"],
    "before_step": ["on_train_batch_start"],
    "after_step": ["on_train_batch_end"],
    "after_epoch": ["on_train_epoch_end"],
    "after_training": ["on_train_end", "on_fit_end", "teardown"],
}


class LightningTask:
    """The task that trains and scores a LightningModule through its own steps and hooks."""

    keeps_modes = True  # a submodule in eval mode stays so, as under Lightning's Trainer

    def setup(self, model: Any, run: Any) -> None:
        """Check the module, attach a stand-in for the Trainer, and call its setup hooks."""
        if not is_lightning_module(model) or not is_overridden(model, "training_step"):
            raise Refusal(
                "task=lightning trains a LightningModule with a training_step, but the model is a "
                f"{type(model).__name__}. Name yours in model._target_, or choose another task."
            )
        refuse_hooks(model, is_module=True)
        self._run, self._model = run, model
        self._data = run.data if isinstance(run.data, DataModuleAdapter) else None
        self._trainer = trainer = self._data.trainer if self._data else TrainerStandIn(run.ranks)
        trainer.run, trainer.model, trainer.progress, model.trainer = run, model, None, trainer
        prepare_data(model, run.ranks)
        run.reseed()
        model.setup("fit")
        model.configure_model()
        if self._data:
            self._data.share_datasets_with(model)

        self._calls = ModuleCalls(model, trainer.datamodule, run)
        self._accumulators = Accumulators(model, run)
        self._logged = Logged(self._accumulators.metrics, run)
        self._before_split: State | None = None
        trainer.replace_methods_of(model, self._logged)
        for hook, names in _HOOKS.items():
            if of_subclass := optional_method(self, hook):
                setattr(self, hook, partial(self._run_hook_and, of_subclass, hook))
            elif any(is_overridden(model, name) for name in names):
                setattr(self, hook, partial(self._run_hook, hook))
            elif not hook.endswith("_step"):
                setattr(self, hook, partial(self._run_hook_without_weights, hook))
        self._notice_unused_parts(model)

    def configure_optimizers(self, model: Any) -> dict[str, Any]:
        model.to(self._run.device)  # this also sets `device` on the module and its metrics
        self._trainer.length_was_read = False
        optimizer, schedulers = read_optimizers(model.configure_optimizers())
        self._trainer.optimizers = [optimizer]
        self._trainer.schedulers = [each["scheduler"] for each in schedulers]
        follows_length = self._trainer.length_was_read
        return {"optimizer": optimizer, "schedulers": schedulers, "follows_length": follows_length}

    def __call__(self, model: Any, batch: Any, progress: Any) -> dict[str, Any]:
        """Run the module's step on one micro-batch, and return its loss and what it has logged."""
        returned = self._step(batch, progress)
        returned = returned if isinstance(returned, Mapping) else {"loss": returned}
        # The leading slash keeps the split's name from being put before the logged name.
        output = {f"/{name}": value for name, value in self._logged.take_step_values().items()}
        if isinstance(loss := returned.get("loss"), Tensor) and loss.numel() == 1:
            output["loss"] = loss
        if progress.split != "train":
            return output
        if "loss" not in output:
            raise Refusal(
                "training_step must return the loss, or a dict with `loss`. To skip a batch, "
                "return a loss of 0 that is computed from the weights."
            )
        if "mean_over" in returned:
            output["weight"] = returned["mean_over"]
        return output

    def predict(self, model: Any, batch: Any, progress: Any) -> Mapping[str, Any]:
        if not is_overridden(model, "predict_step") and isinstance(batch, tuple | list):
            batch = batch[0]  # the default predict_step would pass the labels to forward() too
        returned = self._step(batch, progress)
        if isinstance(returned, tuple):
            return {f"prediction_{number}": part for number, part in enumerate(returned)}
        return returned if isinstance(returned, Mapping) else {"prediction": returned}

    def before_split(self, model: Any, progress: Any) -> None:
        """Call the module's start hooks for a validation, a test or a prediction."""
        self._undo_unfinished_split()
        model.to(self._run.device)
        self._before_split, stage = self._accumulators.snapshot(), STAGES[progress.split]
        self._logged.forget(progress.split)
        with self._accumulators.merged():
            self._update_callback_metrics(self._logged.values_so_far(LAST_STEP))
            self._call_hooks([f"on_{stage}_start", f"on_{stage}_epoch_start"], progress)

    def after_split(self, model: Any, progress: Any) -> dict[str, float]:
        """Call the module's end hooks for the split, and return the values logged over it."""
        split, stage = progress.split, STAGES[progress.split]
        with self._accumulators.merged():
            values = self._end_epoch(f"on_{stage}_epoch_end", progress)
            self._call_hooks([f"on_{stage}_end"], progress)
        self._before_split = None
        # The default objective, and the check for NaN, look for `val/loss`.
        for number, key in enumerate(self._run.sets[split]):
            suffix = f"/dataloader_idx_{number}" if len(self._run.sets[split]) > 1 else ""
            for name in (f"{split}_loss", f"{stage}_loss", "valid_loss", f"{split}/loss", "loss"):
                if name + suffix in values:
                    values.setdefault(f"{key}/loss", values[name + suffix])
        return values

    def state_dict(self) -> list[dict[str, Any]]:
        """Return what each rank has accumulated and logged in the present epoch. Collective."""
        self._undo_unfinished_split()
        own = {
            "accumulators": self._accumulators.storable(),
            "logged": self._logged.storable("train"),
            "callback_metrics": {n: float(v) for n, v in self._trainer.callback_metrics.items()},
        }
        of_ranks: list[dict[str, Any]] = self._run.ranks.all_gather(own)
        return of_ranks

    def load_state_dict(self, of_ranks: list[dict[str, Any]]) -> None:
        ranks = self._run.ranks
        self._accumulators.load([state["accumulators"] for state in of_ranks])
        self._logged.load([state["logged"] for state in of_ranks[ranks.rank :: ranks.size]])
        self._update_callback_metrics(of_ranks[0]["callback_metrics"])

    def _step(self, batch: Any, progress: Any) -> Any:
        """Call the module's step for the split. What a padding batch accumulates is undone."""
        split, is_padding = progress.split.partition("/")[0], progress.micro_batch is None
        sets = self._run.sets.get(split, [])
        loader = sets.index(progress.split) if len(sets) > 1 else None
        index = progress.step_in_epoch if split == "train" else progress.micro_batch or 0
        self._trainer.progress = progress
        self._logged.begin(Call(split, progress.samples, split == "train", loader), progress)
        before = self._accumulators.snapshot() if is_padding else None
        self._trainer.is_in_step = True
        is_training = split == "train" and not is_padding
        try:
            with self._accumulators.in_training_step() if is_training else nullcontext():
                returned = self._calls.step(split, batch, index, loader)
        finally:  # a step that runs out of memory is tried again, after the hooks
            self._trainer.is_in_step = False
        if before:
            self._accumulators.restore(before)
        return returned

    def _run_hook(self, hook: str, model: Any, progress: Any) -> dict[str, Any]:
        """Run the module's hooks for one of the task's hooks, and return the values to report."""
        if hook in ("after_step", "after_epoch"):  # global_step has moved on by then
            progress = replace(progress, step=progress.step + 1)
        if hook.endswith("_step"):
            self._call_hooks(_HOOKS[hook], progress)
            return self._logged.take_step_values()
        with self._accumulators.merged():
            if hook == "after_epoch":
                self._update_callback_metrics(self._logged.values_so_far(LAST_STEP))
                return self._end_epoch("on_train_epoch_end", progress)
            self._call_hooks(_HOOKS[hook], progress)
        if hook == "after_training" and self._trainer.datamodule is not None:
            self._trainer.datamodule.teardown("fit")
        return {}

    def _run_hook_and(self, method: Any, hook: str, model: Any, progress: Any) -> dict[str, Any]:
        """Run the module's hooks, and then the method that a subclass of this task has for them."""
        values, more = self._run_hook(hook, model, progress), method(model, progress)
        return values | dict(more) if isinstance(more, Mapping) else values

    def _run_hook_without_weights(self, hook: str, _: Any, progress: Any) -> dict[str, Any]:
        """Run a hook that the module has not overridden, and that so needs no weights.

        FSDP does not gather the weights for a hook whose model parameter is named `_`.
        """
        return self._run_hook(hook, self._model, progress)

    def _call_hooks(self, names: list[str], progress: Any) -> None:
        """Call those of the named hooks that the module overrides."""
        self._trainer.progress = progress
        overridden = [name for name in names if is_overridden(self._model, name)]
        for name in overridden:
            is_batch_hook = "_batch_" in name
            # Hooks run alike on all ranks, so only what rank 0 logs counts.
            self._logged.begin(Call(progress.split, self._run.ranks.is_main, is_batch_hook))
            self._calls.hook(name, progress.step_in_epoch)
        self._trainer.flush_logger()

    def _end_epoch(self, hook: str, progress: Any) -> dict[str, float]:
        """Call the split's epoch-end hook, and return the values logged over the epoch."""
        self._trainer.progress = progress
        if is_overridden(self._model, hook):
            self._update_callback_metrics(self._logged.values_so_far(progress.split))
            self._call_hooks([hook], progress)
            self._accumulators.refuse_rank_dependent_logs(hook, self._logged.call_values)
        values = self._logged.end_epoch(progress.split)
        self._update_callback_metrics(values)
        return values

    def _update_callback_metrics(self, values: dict[str, float]) -> None:
        self._trainer.callback_metrics |= {name: torch.tensor(v) for name, v in values.items()}

    def _undo_unfinished_split(self) -> None:
        """Undo what an interrupted split has accumulated.

        A split that ran out of memory, or met a bad sample, is evaluated again from its start.
        """
        if self._before_split:
            self._accumulators.restore(self._before_split)
            self._before_split = None

    def _notice_unused_parts(self, model: Any) -> None:
        """Leave out splits that have no step. Add notices of them, unused loaders and eval mode."""
        notices = self._run.notices
        for split in ("val", "test"):
            method = f"{STAGES[split]}_step"
            if self._run.sets[split] and not is_overridden(model, method):
                self._run.leave_out(split)
                notices.add(f"the module has no {method}, so `{split}` is not scored")
        if is_overridden(model, "train_dataloader") and not self._data:
            notices.add("the module's own loaders are not used; data=from_model would use them")
        for name, module in model.named_modules():
            if not module.training and any(p.requires_grad for p in module.parameters()):
                notices.add(f"{name or 'the module'} is in eval mode and stays so, as in Lightning")
                break
