"""Call Lightning's hooks from the hooks of a samerun task, in the Trainer's order."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from app.adapters.accumulators import Accumulators
from app.adapters.callbacks import Callbacks
from app.adapters.calls import ModuleCalls
from app.adapters.logged import LAST_STEP, Call, Logged
from app.adapters.overridden import is_redefined
from app.adapters.trainer import TrainerStandIn
from app.adapters.updates import Updates
from app.adapters.whole_batch import WholeBatch
from app.core.optional_methods import optional_method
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


class TaskHooks:
    """Runs the hooks of a module and its callbacks that come between the passes."""

    def __init__(
        self,
        trainer: TrainerStandIn,
        calls: ModuleCalls,
        callbacks: Callbacks,
        accumulators: Accumulators,
        logged: Logged,
        updates: Updates,
        whole_batch: WholeBatch,
    ) -> None:
        self._trainer, self._model, self._run = trainer, trainer.model, trainer.run
        self._calls, self._callbacks, self._accumulators = calls, callbacks, accumulators
        self._logged, self._updates, self._whole_batch = logged, updates, whole_batch
        self.is_epoch_open = False  # whether an epoch has had a step, and not yet its end's hooks

    def methods_for(self, task: object) -> dict[str, Any]:
        """Return those of a task's optional methods that the module or a callback needs."""
        model, calls, is_manual = self._model, self._calls, self._updates.is_manual
        offered: dict[str, Any] = {}
        for hook, names in _HOOKS.items():
            is_used = any(map(calls.receivers, names))
            if hook == "after_validated_epoch" and not is_used:
                hook = "after_epoch"  # nothing can tell, and its values share the step's log line
            of_subclass = optional_method(task, hook.replace("_validated", ""))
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
        return offered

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
            self.call_hooks(_HOOKS[hook], progress)
        if hook == "before_training":
            self._callbacks.note_start()
        if hook == "after_training" and self._trainer.datamodule is not None:
            self._trainer.datamodule.teardown("fit")
        return {}

    def _run_step_hook(self, hook: str, progress: Any) -> dict[str, Any]:
        receivers = self._calls.receivers("on_train_batch_end") if hook == "after_step" else []
        if any(each.is_of_callback for each in receivers):  # a callback may read the step's values
            self.update_callback_metrics(self._logged.values_so_far(LAST_STEP))
        with self._accumulators.alike_on_all_ranks():
            self.call_hooks(_HOOKS[hook], progress)
        return self._logged.take_step_values()

    def _end_training_epoch(self, progress: Any) -> dict[str, float]:
        if not self.is_epoch_open:  # the run continues after this epoch's end
            return {}
        self.is_epoch_open = False
        self.update_callback_metrics(self._logged.values_so_far(LAST_STEP))
        return self.end_epoch(_HOOKS["after_validated_epoch"], progress)

    def _run_hook_and(self, method: Any, hook: str, model: Any, progress: Any) -> dict[str, Any]:
        """Run the module's hooks, and then the method that a subclass of the task has for them."""
        values, more = self._run_hook(hook, model, progress), method(model, progress)
        return values | dict(more) if isinstance(more, Mapping) else values

    def _run_hook_without_weights(self, hook: str, _: Any, progress: Any) -> dict[str, Any]:
        """Run a hook in which no code uses the weights.

        FSDP does not gather the weights for a hook whose model parameter is named `_`.
        """
        return self._run_hook(hook, self._model, progress)

    def call_hooks(self, names: list[str], progress: Any) -> None:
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
            self.pass_on_should_stop()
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

    def pass_on_should_stop(self) -> None:
        """Ask the run to stop if any rank's hook has. It is a collective."""
        should_stop = self._run.ranks.is_true_on_any(bool(self._trainer.should_stop))
        self._trainer.should_stop = self._run.requests.should_stop = should_stop

    def end_epoch(self, hooks: list[str], progress: Any) -> dict[str, float]:
        """Call the split's epoch-end hooks, and return the values logged over the epoch."""
        self._trainer.progress = progress
        for hook in filter(self._calls.receivers, hooks):
            self.update_callback_metrics(self._logged.values_so_far(progress.split))
            self.call_hooks([hook], progress)
            self._accumulators.refuse_rank_dependent_logs(hook, self._logged.call_values)
        values = self._logged.end_epoch(progress.split)
        self.update_callback_metrics(values)
        return values

    def update_callback_metrics(self, values: dict[str, float]) -> None:
        self._trainer.callback_metrics |= {name: torch.tensor(v) for name, v in values.items()}
