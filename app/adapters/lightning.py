"""Run a `LightningModule`'s steps and hooks as those of an ordinary task (task=lightning)."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from app.adapters.accumulators import Accumulators, State
from app.adapters.callbacks import Callbacks
from app.adapters.calls import STAGES, ModuleCalls, call
from app.adapters.checkpoints import Checkpoints
from app.adapters.data import DataModuleAdapter, prepare_data
from app.adapters.logged import LAST_STEP, Call, Logged
from app.adapters.modes import ModeHooks
from app.adapters.overridden import is_overridden, package_of
from app.adapters.refusals import refuse_unsupported
from app.adapters.task_hooks import TaskHooks
from app.adapters.trainer import TrainerStandIn
from app.adapters.updates import Updates
from app.adapters.whole_batch import WholeBatch
from app.core.batch_norm.side_by_side import PassState, attributes_of_each_pass
from app.core.optional_methods import is_lightning_module
from app.errors import Refusal


class LightningTask:
    """The task that trains and scores a LightningModule through its own steps and hooks."""

    keeps_modes = True  # a submodule in eval mode stays so, as under Lightning's Trainer

    def setup(self, model: Any, run: Any) -> None:
        """Check the module, attach a stand-in for the Trainer, and call the setup hooks."""
        if not is_lightning_module(model) or not is_overridden(model, "training_step"):
            raise Refusal(
                "task=lightning trains a LightningModule with a training_step, but the model is a "
                f"{type(model).__name__}. Name yours in model._target_, or choose another task."
            )
        self._run, self._model = run, model
        self._data = run.data if isinstance(run.data, DataModuleAdapter) else None
        self._trainer = trainer = self._data.trainer if self._data else TrainerStandIn(run.ranks)
        trainer.begin(model, run)
        self._callbacks = callbacks = Callbacks(model, run)
        trainer.callbacks = callbacks.all
        refuse_unsupported(model, callbacks.all, run)
        self._calls = calls = ModuleCalls(model, callbacks, run)
        prepare_data(model, run.ranks)
        run.reseed()
        if run.folder and (run.folder / "result.json").exists():  # the files are this run's own
            warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
        calls.hook("setup", "fit")
        call(model.configure_model)
        calls.hook("configure_sharded_model")
        if self._data:
            self._data.share_datasets_with(model)

        self._accumulators = Accumulators(model, callbacks.called_in_passes(), run)
        self._logged = logged = Logged(self._accumulators.metrics, run)
        self._updates, self._modes = Updates(model, calls, run), ModeHooks(model)
        self._checkpoints = Checkpoints(model, calls, run)
        self.has_load_hook = bool(calls.receivers("on_load_checkpoint"))
        self.acting_callbacks = callbacks.acting_on_training()
        self._whole_batch = WholeBatch(calls, run)
        self._hooks = TaskHooks(
            trainer, calls, callbacks, self._accumulators, logged, self._updates, self._whole_batch
        )
        self._before_split: State | None = None
        self._before_padding: State | None = None
        log_methods = {"log": logged.log, "log_dict": logged.log_dict}
        trainer.replace_methods_of(model, **log_methods, **self._updates.methods())
        trainer.save_checkpoint = self._checkpoints.write_ckpt
        for callback in callbacks.all:
            vars(callback).update(log_methods)
        self._accumulators.mark_all_as_shared()
        callbacks.note_start()
        vars(self).update(self._hooks.methods_for(self))
        self._notice_unused_parts(model)

    def configure_optimizers(self, model: Any) -> list[dict[str, Any]]:
        model.to(self._run.device)  # this also sets `device` on the module and its metrics
        built = self._updates.configure()
        self._accumulators.mark_all_as_shared()  # what that call has set is no step's doing
        return built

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
        if self._updates.is_manual:
            return output | {"loss": self._updates.manual_loss(output.get("loss"))}
        if loss is None and returned.keys() == {"loss"}:
            return output | {"loss": 0.0, "weight": 0}  # the micro-batch counts for nothing
        if "loss" not in output:
            raise Refusal("training_step must return the loss, a dict with `loss`, or None.")
        if "mean_over" in returned:
            output["weight"] = returned["mean_over"]
        return output

    def states_of_each_pass(self) -> list[PassState]:
        """Return what a step needs for itself when micro-batches run side by side."""

        def undo_padding() -> bool:
            before, self._before_padding = self._before_padding, None
            if before:
                self._accumulators.restore(before)
            return before is not None

        def resume(is_padding: bool) -> None:
            self._before_padding = self._accumulators.snapshot() if is_padding else None

        return [
            attributes_of_each_pass(self._trainer, "progress", "is_in_step"),
            self._logged.of_each_pass(),
            PassState(undo_padding, resume),
        ]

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
        self._modes.before(stage)
        with self._accumulators.merged():
            self._hooks.update_callback_metrics(self._logged.values_so_far(LAST_STEP))
            self._hooks.call_hooks([f"on_{stage}_start", f"on_{stage}_epoch_start"], progress)

    def after_split(self, model: Any, progress: Any) -> dict[str, float]:
        """Call the module's end hooks for the split, and return the values logged over it."""
        split, stage = progress.split, STAGES[progress.split]
        with self._accumulators.merged():
            values = self._hooks.end_epoch([f"on_{stage}_epoch_end"], progress)
            self._hooks.call_hooks([f"on_{stage}_end"], progress)
        self._before_split = None
        self._modes.after(stage)
        # The default objective, and the check for NaN, look for `val/loss`.
        for number, key in enumerate(self._run.sets[split]):
            suffix = f"/dataloader_idx_{number}" if len(self._run.sets[split]) > 1 else ""
            for name in (f"{split}_loss", f"{stage}_loss", "valid_loss", f"{split}/loss", "loss"):
                if name + suffix in values:
                    values.setdefault(f"{key}/loss", values[name + suffix])
        return values

    def state_dict(self) -> list[dict[str, Any]]:
        """Return what each rank has accumulated and logged in the present epoch. Collective.

        Rank 0's entry also has the state that all ranks share.
        """
        self._undo_unfinished_split()
        trainer = self._trainer
        own = {
            "accumulators": self._accumulators.storable(),
            "logged": self._logged.storable("train"),
            "callback_metrics": {n: float(v) for n, v in trainer.callback_metrics.items()},
        }
        of_ranks: list[dict[str, Any]] = self._run.ranks.all_gather(own)
        of_ranks[0] |= {
            "callbacks": self._callbacks.state_dict(),
            "of_hooks": self._checkpoints.state_dict(),
            "is_epoch_open": self._hooks.is_epoch_open,
            "last_step": trainer.last_step,
            "optimizer_steps": trainer.optimizer_steps,
            "should_stop": self._run.requests.should_stop,
        }
        return of_ranks

    def load_state_dict(self, of_ranks: list[dict[str, Any]]) -> None:
        ranks, trainer, shared = self._run.ranks, self._trainer, of_ranks[0]
        self._hooks.is_epoch_open = shared.get("is_epoch_open", False)
        trainer.last_step = shared.get("last_step", trainer.last_step)
        trainer.optimizer_steps = shared.get("optimizer_steps")
        # With other callbacks, such as a more patient one, a run that has stopped may go on.
        if self._callbacks.load_state_dict(shared.get("callbacks", {})):
            trainer.should_stop = self._run.requests.should_stop = shared.get("should_stop", False)
        self._checkpoints.load_state_dict(shared.get("of_hooks"))
        self._accumulators.load([state["accumulators"] for state in of_ranks])
        self._logged.load([state["logged"] for state in of_ranks[ranks.rank :: ranks.size]])
        self._hooks.update_callback_metrics(shared["callback_metrics"])

    def _step(self, batch: Any, progress: Any) -> Any:
        """Call the module's step for the split. What a padding batch accumulates is undone."""
        split, is_padding = progress.split.partition("/")[0], progress.micro_batch is None
        sets, trainer = self._run.sets.get(split, []), self._trainer
        loader = sets.index(progress.split) if len(sets) > 1 else None
        index = progress.step_in_epoch if split == "train" else progress.micro_batch or 0
        is_training, should_stop = split == "train" and not is_padding, trainer.should_stop
        trainer.progress = progress
        if split == "train" and progress.step >= trainer.last_step[0]:
            trainer.last_step = progress.step + 1, progress.epoch, progress.ends_epoch
            self._hooks.is_epoch_open = True
            self._modes.note_training_modes()
        self._before_padding = self._accumulators.snapshot() if is_padding else None
        trainer.is_in_step = True
        try:
            batch = self._calls.transferred(batch, loader)
            samples = self._samples_in(batch, progress)
            self._logged.begin(Call(split, samples, split == "train", loader), progress)
            step = partial(self._calls.step, split, batch, index, loader, is_padding)
            with self._accumulators.in_training_step() if is_training else nullcontext():
                returned = (
                    self._updates.training_step(step, is_padding) if split == "train" else step()
                )
        finally:  # a step that runs out of memory is tried again, after the hooks
            trainer.is_in_step = False
        if self._before_padding:
            self._accumulators.restore(self._before_padding)
            self._before_padding = None
            trainer.should_stop = should_stop
        if is_training:
            self._whole_batch.note_pass(progress, batch, returned)
        if trainer.should_stop != should_stop:
            if self._run.ranks.size > 1:
                raise Refusal(
                    "a step sets trainer.should_stop, and sees only one rank's samples. Set it in "
                    "a hook, such as on_train_batch_end."
                )
            self._hooks.pass_on_should_stop()
        return returned

    def _samples_in(self, batch: Any, progress: Any) -> int:
        """Count a micro-batch's samples. The run takes a ready batch for a single one."""
        if not (progress.samples and self._data and progress.split in self._data.ready_sets):
            return int(progress.samples)
        try:
            return int(package_of(self._model).utilities.data.extract_batch_size(batch))
        except Exception:  # Lightning then needs `batch_size` in each call of self.log
            return 1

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
