"""Run a `LightningModule`'s steps and hooks as those of an ordinary task (task=lightning)."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from app.adapters.accumulators import Accumulators, State
from app.adapters.callbacks import Callbacks
from app.adapters.calls import STAGES, ModuleCalls, call
from app.adapters.checkpoints import Checkpoints
from app.adapters.data import DataModuleAdapter, prepare_data
from app.adapters.logged import LAST_STEP, Call, Logged
from app.adapters.modes import ModeHooks
from app.adapters.overridden import is_overridden, is_redefined, package_of
from app.adapters.refusals import refuse_unsupported
from app.adapters.trainer import TrainerStandIn
from app.adapters.updates import Updates
from app.adapters.whole_batch import WholeBatch
from app.core.batch_norm.side_by_side import PassState, attributes_of_each_pass
from app.core.optional_methods import is_lightning_module, optional_method
from app.errors import Refusal

# Each hook of a samerun task, with the hooks of Lightning that it calls, in this order.
_HOOKS = {
    "before_training": ["on_fit_start", "on_train_start"],
    "before_epoch": ["on_train_epoch_start"],
    "before_step": ["on_train_batch_start"],
    "after_backward": ["on_before_zero_grad", "on_after_backward"],
    "before_update": ["on_before_optimizer_step"],
    "clip_gradients": ["configure_gradient_clipping"],
    "after_step": ["on_train_batch_end"],
    "after_validated_epoch": ["on_train_epoch_end", "on_train_epoch_end:monitors"],
    "before_last_weights": ["on_train_end"],
    "after_training": ["on_fit_end", "teardown"],
}
_AROUND_UPDATE = ("after_backward", "before_update", "clip_gradients")
_IN_EACH_STEP = ("before_step", *_AROUND_UPDATE, "after_step")
_LIGHTNINGS_IN_EACH_STEP = {name for hook in _IN_EACH_STEP for name in _HOOKS[hook]}
_AT_EPOCH_END = ("after_epoch", "after_validated_epoch")
_ONLY_IF_USED = (*_IN_EACH_STEP, "before_last_weights")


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
        self._before_split: State | None = None
        self._before_padding: State | None = None
        self._is_epoch_open = False
        log_methods = {"log": logged.log, "log_dict": logged.log_dict}
        trainer.replace_methods_of(model, **log_methods, **self._updates.methods())
        trainer.save_checkpoint = self._checkpoints.write_ckpt
        for callback in callbacks.all:
            vars(callback).update(log_methods)
        self._accumulators.mark_all_as_shared()
        callbacks.note_start()
        self._offer_hooks()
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
            self._update_callback_metrics(self._logged.values_so_far(LAST_STEP))
            self._call_hooks([f"on_{stage}_start", f"on_{stage}_epoch_start"], progress)

    def after_split(self, model: Any, progress: Any) -> dict[str, float]:
        """Call the module's end hooks for the split, and return the values logged over it."""
        split, stage = progress.split, STAGES[progress.split]
        with self._accumulators.merged():
            values = self._end_epoch([f"on_{stage}_epoch_end"], progress)
            self._call_hooks([f"on_{stage}_end"], progress)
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
            "is_epoch_open": self._is_epoch_open,
            "last_step": trainer.last_step,
            "optimizer_steps": trainer.optimizer_steps,
            "should_stop": self._run.requests.should_stop,
        }
        return of_ranks

    def load_state_dict(self, of_ranks: list[dict[str, Any]]) -> None:
        ranks, trainer, shared = self._run.ranks, self._trainer, of_ranks[0]
        self._is_epoch_open = shared.get("is_epoch_open", False)
        trainer.last_step = shared.get("last_step", trainer.last_step)
        trainer.optimizer_steps = shared.get("optimizer_steps")
        # With other callbacks, such as a more patient one, a run that has stopped may go on.
        if self._callbacks.load_state_dict(shared.get("callbacks", {})):
            trainer.should_stop = self._run.requests.should_stop = shared.get("should_stop", False)
        self._checkpoints.load_state_dict(shared.get("of_hooks"))
        self._accumulators.load([state["accumulators"] for state in of_ranks])
        self._logged.load([state["logged"] for state in of_ranks[ranks.rank :: ranks.size]])
        self._update_callback_metrics(shared["callback_metrics"])

    def _offer_hooks(self) -> None:
        """Give this task those of a task's optional methods for which the project has a use."""
        model, calls, is_manual = self._model, self._calls, self._updates.is_manual
        offered: dict[str, Any] = {}
        for hook, names in _HOOKS.items():
            is_used = any(map(calls.receivers, names))
            if hook == "after_validated_epoch" and not is_used:
                hook = "after_epoch"  # nothing can tell, and its values share the step's log line
            of_subclass = optional_method(self, hook.replace("_validated", ""))
            if hook == "clip_gradients":  # a bare `pass` turns clipping off
                is_used = is_redefined(model, names[0])
            if of_subclass:
                offered[hook] = partial(self._run_hook_and, of_subclass, hook)
            elif (hook in _ONLY_IF_USED and not is_used) or (hook in _AROUND_UPDATE and is_manual):
                continue
            elif calls.need_weights(*names):
                offered[hook] = partial(self._run_hook, hook)
            else:
                offered[hook] = partial(self._run_hook_without_weights, hook)
        offered.setdefault("after_epoch", None)  # a subclass's comes after the module's
        if is_manual:
            offered["take_manual_update"] = self._updates.take_manual_update
        elif self._updates.has_update_hooks:
            offered["make_update"] = self._make_update
        if self._whole_batch.is_needed_before_step:
            offered["note_batch"] = self._whole_batch.note_batch
        vars(self).update(offered)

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
            self._is_epoch_open = True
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
            self._pass_on_should_stop()
        return returned

    def _samples_in(self, batch: Any, progress: Any) -> int:
        """Count a micro-batch's samples. The run takes a ready batch for a single one."""
        if not (progress.samples and self._data and progress.split in self._data.ready_sets):
            return int(progress.samples)
        try:
            return int(package_of(self._model).utilities.data.extract_batch_size(batch))
        except Exception:  # Lightning then needs `batch_size` in each call of self.log
            return 1

    def _make_update(self, progress: Any, update: Any) -> None:
        self._begin_logging(progress, is_in_each_step=True)
        self._updates.make_update(progress, update)

    def _run_hook(self, hook: str, model: Any, progress: Any) -> dict[str, Any]:
        """Run Lightning's hooks for one of the task's hooks, and return the values to report."""
        if hook == "after_step" or hook in _AT_EPOCH_END:
            progress = replace(progress, step=progress.step + 1)  # global_step has moved on by then
        if hook in _IN_EACH_STEP:
            return self._run_step_hook(hook, progress)
        with self._accumulators.merged():
            if hook in _AT_EPOCH_END:
                return self._end_training_epoch(progress)
            self._call_hooks(_HOOKS[hook], progress)
        if hook == "before_training":
            self._callbacks.note_start()
        if hook == "after_training" and self._trainer.datamodule is not None:
            self._trainer.datamodule.teardown("fit")
        return {}

    def _run_step_hook(self, hook: str, progress: Any) -> dict[str, Any]:
        receivers = self._calls.receivers("on_train_batch_end") if hook == "after_step" else []
        if any(each.is_of_callback for each in receivers):  # a callback may read the step's values
            self._update_callback_metrics(self._logged.values_so_far(LAST_STEP))
        with self._accumulators.alike_on_all_ranks():
            self._call_hooks(_HOOKS[hook], progress)
        return self._logged.take_step_values()

    def _end_training_epoch(self, progress: Any) -> dict[str, float]:
        if not self._is_epoch_open:  # the run continues after this epoch's end
            return {}
        self._is_epoch_open = False
        self._update_callback_metrics(self._logged.values_so_far(LAST_STEP))
        return self._end_epoch(_HOOKS["after_validated_epoch"], progress)

    def _run_hook_and(self, method: Any, hook: str, model: Any, progress: Any) -> dict[str, Any]:
        """Run the module's hooks, and then the method that a subclass of this task has for them."""
        values, more = self._run_hook(hook, model, progress), method(model, progress)
        return values | dict(more) if isinstance(more, Mapping) else values

    def _run_hook_without_weights(self, hook: str, _: Any, progress: Any) -> dict[str, Any]:
        """Run a hook in which no code uses the weights.

        FSDP does not gather the weights for a hook whose model parameter is named `_`.
        """
        return self._run_hook(hook, self._model, progress)

    def _call_hooks(self, names: list[str], progress: Any) -> None:
        """Call the hooks of these names, on the callbacks and on the module."""
        self._trainer.progress = progress
        used = [name for name in names if self._calls.receivers(name)]
        for name in used:
            self._begin_logging(progress, is_in_each_step=name in _LIGHTNINGS_IN_EACH_STEP)
            if self._calls.hook(name, *self._arguments_of(name, progress)) == -1:
                raise Refusal(
                    f"{name} returned -1 to end the epoch early, which samerun does not support. "
                    "Use a sampler to shorten the epoch."
                )
            self._whole_batch.refuse_lost_changes()
        if used:
            self._updates.refuse_replaced_optimizers()
            self._pass_on_should_stop()
        self._trainer.flush_logger()

    def _arguments_of(self, name: str, progress: Any) -> list[Any]:
        optimizer = next(iter(self._trainer.optimizers), None)
        match name:
            case "on_train_batch_start":
                return [self._whole_batch.before_step(), progress.step_in_epoch]
            case "on_train_batch_end":
                return [*self._whole_batch.after_step(), progress.step_in_epoch]
            case "on_before_zero_grad" | "on_before_optimizer_step":
                return [optimizer]
            case "configure_gradient_clipping":
                return [optimizer, self._trainer.gradient_clip_val, None]
            case "teardown":
                return ["fit"]
        return []

    def _begin_logging(self, progress: Any, is_in_each_step: bool) -> None:
        self._trainer.progress = progress
        # Hooks run alike on all ranks, so only what rank 0 logs counts.
        self._logged.begin(Call(progress.split, self._run.ranks.is_main, is_in_each_step))

    def _pass_on_should_stop(self) -> None:
        """Ask the run to stop if any rank's hook has. It is a collective."""
        should_stop = self._run.ranks.is_true_on_any(bool(self._trainer.should_stop))
        self._trainer.should_stop = self._run.requests.should_stop = should_stop

    def _end_epoch(self, hooks: list[str], progress: Any) -> dict[str, float]:
        """Call the split's epoch-end hooks, and return the values logged over the epoch."""
        self._trainer.progress = progress
        for hook in filter(self._calls.receivers, hooks):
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
