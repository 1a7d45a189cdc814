"""task=lightning: a `LightningModule`'s steps and hooks, as those of an ordinary task."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from app.adapters.accumulators import Accumulators, State
from app.adapters.calls import STAGES, ModuleCalls
from app.adapters.data import Loaders, prepare_data
from app.adapters.logged import LAST_STEP, Call, Logged
from app.adapters.optimizers import read_optimizers
from app.adapters.overridden import is_overridden, refuse_hooks
from app.adapters.trainer import TrainerStandIn
from app.core.fingerprints import is_audited
from app.core.optional_methods import is_lightning_module
from app.errors import Refusal

# Each of a task's hooks, with the module's that it calls.
_HOOKS = {
    "before_training": ["on_fit_start", "on_train_start"],
    "before_epoch": ["on_train_epoch_start"],
    "before_step": ["on_train_batch_start"],
    "after_step": ["on_train_batch_end"],
    "after_epoch": ["on_train_epoch_end"],
    "after_training": ["on_train_end", "on_fit_end", "teardown"],
}


class LightningTask:
    keeps_modes = True  # as the Trainer does

    def setup(self, model: Any, run: Any) -> None:
        if not is_lightning_module(model) or not is_overridden(model, "training_step"):
            raise Refusal(
                f"task=lightning trains a LightningModule with a training_step, and the model is a "
                f"{type(model).__name__}. Name yours in model._target_, or choose another task."
            )
        refuse_hooks(model, is_module=True)
        self._run, self._model = run, model
        self._data = run.data if isinstance(run.data, Loaders) else None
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
        trainer.answer_for(model, self._logged)
        for hook, names in _HOOKS.items():
            if any(is_overridden(model, name) for name in names):
                setattr(self, hook, partial(self._run_hook, hook))
            elif not hook.endswith("_step"):
                setattr(self, hook, partial(self._run_hook_without_weights, hook))
        self._say_what_is_left_out(model)

    def configure_optimizers(self, model: Any) -> dict[str, Any]:
        model.to(self._run.device)  # which is how `self.device` and the metrics learn of it
        self._trainer.has_told_length = False
        optimizer, schedulers = read_optimizers(model.configure_optimizers())
        self._trainer.optimizers = [optimizer]
        self._trainer.schedulers = [each["scheduler"] for each in schedulers]
        follows_length = self._trainer.has_told_length
        return {"optimizer": optimizer, "schedulers": schedulers, "follows_length": follows_length}

    def __call__(self, model: Any, batch: Any, progress: Any) -> dict[str, Any]:
        returned = self._step(batch, progress)
        returned = returned if isinstance(returned, Mapping) else {"loss": returned}
        output = {f"/{name}": value for name, value in self._logged.take_of_step().items()}
        if isinstance(loss := returned.get("loss"), Tensor) and loss.numel() == 1:
            output["loss"] = loss
        if progress.split != "train":
            return output
        if "loss" not in output:
            raise Refusal(
                "training_step must return the loss, or a dict with `loss`. To pass over a batch, "
                "return a loss of 0 that is computed from the weights."
            )
        if "mean_over" in returned:
            output["weight"] = returned["mean_over"]
        elif self._run.ranks.size > 1 and not self._run.config.pins_micro_batch():
            self._run.notices.add(
                "training_step's loss is taken for a mean over samples; if it is one over tokens "
                "or the like, also return their count as `mean_over`"
            )
        return output

    def predict(self, model: Any, batch: Any, progress: Any) -> Mapping[str, Any]:
        if not is_overridden(model, "predict_step") and isinstance(batch, tuple | list):
            batch = batch[0]  # Lightning's own passes it to forward(), labels and all
        returned = self._step(batch, progress)
        if isinstance(returned, tuple):
            return {f"prediction_{number}": part for number, part in enumerate(returned)}
        return returned if isinstance(returned, Mapping) else {"prediction": returned}

    def before_split(self, model: Any, progress: Any) -> None:
        self._forget_unfinished_split()
        model.to(self._run.device)
        self._before_split, stage = self._accumulators.snapshot(), STAGES[progress.split]
        self._logged.forget(progress.split)
        with self._accumulators.merged():
            self._publish(self._logged.so_far(LAST_STEP))
            self._call_hooks([f"on_{stage}_start", f"on_{stage}_epoch_start"], progress)

    def after_split(self, model: Any, progress: Any) -> dict[str, float]:
        split, stage = progress.split, STAGES[progress.split]
        with self._accumulators.merged():
            values = self._end_epoch(f"on_{stage}_epoch_end", progress)
            self._call_hooks([f"on_{stage}_end"], progress)
        self._before_split = None
        # The default objective, and the check for NaN, look for `val/loss`.
        for number, key in enumerate(self._run.sets[split]):
            own = f"/dataloader_idx_{number}" * (len(self._run.sets[split]) > 1)
            for name in (f"{split}_loss", f"{stage}_loss", "valid_loss", f"{split}/loss", "loss"):
                if name + own in values:
                    values.setdefault(f"{key}/loss", values[name + own])
        return values

    def state_dict(self) -> list[dict[str, Any]]:
        self._forget_unfinished_split()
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
        self._publish(of_ranks[0]["callback_metrics"])

    def _step(self, batch: Any, progress: Any) -> Any:
        split, is_padding = progress.split.partition("/")[0], progress.micro_batch is None
        sets = self._run.sets.get(split, [])
        loader = sets.index(progress.split) if len(sets) > 1 else None
        index = progress.step_in_epoch if split == "train" else progress.micro_batch or 0
        self._trainer.progress = progress
        self._logged.begin(Call(split, progress.samples, split == "train", loader), progress)
        before = self._accumulators.snapshot() if is_padding else None
        self._trainer.is_in_pass = True
        counts = split == "train" and not is_padding
        with self._accumulators.in_training_step() if counts else nullcontext():
            returned = self._calls.step(split, batch, index, loader)
        self._trainer.is_in_pass = False
        if before:
            self._accumulators.restore(before)
        return returned

    def _run_hook(self, hook: str, model: Any, progress: Any) -> dict[str, Any]:
        if hook in ("after_step", "after_epoch"):  # global_step has moved on by then
            progress = replace(progress, step=progress.step + 1)
        if hook.endswith("_step"):
            self._call_hooks(_HOOKS[hook], progress)
            return self._logged.take_of_step()
        with self._accumulators.merged():
            if hook == "after_epoch":
                self._publish(self._logged.so_far(LAST_STEP))
                return self._end_epoch("on_train_epoch_end", progress)
            self._call_hooks(_HOOKS[hook], progress)
        if hook == "after_training" and self._trainer.datamodule is not None:
            self._trainer.datamodule.teardown("fit")
        return {}

    def _run_hook_without_weights(self, hook: str, _: Any, progress: Any) -> dict[str, Any]:
        """The underscore spares FSDP gathering them."""
        return self._run_hook(hook, self._model, progress)

    def _call_hooks(self, names: list[str], progress: Any) -> None:
        self._trainer.progress = progress
        for name in [name for name in names if is_overridden(self._model, name)]:
            is_of_step = "_batch_" in name
            # Hooks run alike on all ranks, so only one counts.
            self._logged.begin(Call(progress.split, self._run.ranks.is_main, is_of_step))
            is_watched = name != "teardown" and (not is_of_step or is_audited(progress.step + 1))
            with self._data.unchanged_by(name) if self._data and is_watched else nullcontext():
                self._calls.hook(name, progress.step_in_epoch)
        self._trainer.flush_logger()

    def _end_epoch(self, hook: str, progress: Any) -> dict[str, float]:
        self._trainer.progress = progress
        if is_overridden(self._model, hook):
            self._publish(self._logged.so_far(progress.split))
            self._call_hooks([hook], progress)
            self._accumulators.refuse_sums_of_one_rank(hook, self._logged.of_call)
        values = self._logged.end_epoch(progress.split)
        self._publish(values)
        return values

    def _publish(self, values: dict[str, float]) -> None:
        self._trainer.callback_metrics |= {name: torch.tensor(v) for name, v in values.items()}

    def _forget_unfinished_split(self) -> None:
        """One that ran out of memory, or met a bad sample, is begun again."""
        if self._before_split:
            self._accumulators.restore(self._before_split)
            self._before_split = None

    def _say_what_is_left_out(self, model: Any) -> None:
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
