"""A module's optimizers and schedulers, with Lightning's hooks and methods around an update."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from app.adapters.calls import ModuleCalls, call
from app.adapters.optimizers import read_optimizers
from app.adapters.overridden import is_redefined, package_of
from app.core.optimizers import parameters_of
from app.errors import OWN_LOOP, Refusal

_UPDATE_HOOKS = ("optimizer_zero_grad", "optimizer_step")


class Updates:
    """Builds the module's optimizers, and has the methods by which it takes part in updates."""

    def __init__(self, module: Any, calls: ModuleCalls, run: Any) -> None:
        self._module, self._calls, self._run, self._trainer = module, calls, run, module.trainer
        self.is_manual = not module.automatic_optimization
        self.has_update_hooks = any(is_redefined(module, name) for name in _UPDATE_HOOKS)
        self._manual: Any = None  # the run's `ManualUpdate`, once it trains
        self._losses: list[Tensor] = []  # what the present step has given to `manual_backward`
        self._is_in_training_step = False
        self._as_configured: list[Any] = []
        self._names: dict[Any, str] = {}  # of the parameters that the optimizers have

    def configure(self) -> list[dict[str, Any]]:
        """Return what the run needs of each optimizer: its schedulers, and `follows_length`."""
        module, trainer = self._module, self._trainer
        trainer.length_was_read = False
        optimizers, schedulers = read_optimizers(call(module.configure_optimizers), self.is_manual)
        self._names = {parameter: name for name, parameter in module.named_parameters()}
        trainer.optimizers = optimizers
        scheduler_config = package_of(module).utilities.types.LRSchedulerConfig
        trainer.lr_scheduler_configs = [scheduler_config(**each) for each in schedulers]
        self._as_configured = self._structure()
        follows_length = trainer.length_was_read and not self.is_manual
        built = {
            each: {"optimizer": each, "schedulers": [], "follows_length": follows_length}
            for each in optimizers
        }
        for settings in schedulers:
            owner = built.get(
                getattr(settings["scheduler"], "optimizer", None), built[optimizers[0]]
            )
            del settings["name"]
            if self.is_manual:  # the run saves it, and never finds it due
                settings["frequency"] = sys.maxsize
            elif is_redefined(module, "lr_scheduler_step"):
                settings["scheduler"] = _SteppedByModule(settings["scheduler"], module)
            owner["schedulers"].append(settings)
        return list(built.values())

    def refuse_replaced_optimizers(self) -> None:
        if self._as_configured and self._structure() != self._as_configured:
            raise Refusal(
                "a hook has replaced an optimizer or a scheduler, or has added a parameter group, "
                "which the run could not continue with. Build them all in configure_optimizers, "
                f"and change only their settings later. Or use {OWN_LOOP}."
            )

    def _structure(self) -> list[Any]:
        optimizers = [(id(each), len(each.param_groups)) for each in self._trainer.optimizers]
        return [*optimizers, *(id(each.scheduler) for each in self._trainer.lr_scheduler_configs)]

    def methods(self) -> dict[str, Any]:
        """Return what replaces the module's methods that need a real Trainer."""
        return {
            "optimizers": self._optimizers,
            "manual_backward": self._manual_backward,
            "clip_gradients": self._clip_gradients,
        }

    def training_step(self, run_step: Callable[[], Any], is_padding: bool) -> Any:
        """Run the module's `training_step` on a micro-batch, and the hook that gets its loss."""
        if self.is_manual:
            self._losses, self._is_in_training_step = [], True
            try:
                with nullcontext() if self._is_live else self._as_a_trial():
                    return run_step()
            finally:
                self._is_in_training_step = False
        returned = run_step()
        loss = returned.get("loss") if isinstance(returned, Mapping) else returned
        if loss is not None:
            self._calls.hook("on_before_backward", loss, with_callbacks=not is_padding)
        return returned

    # Automatic optimization

    def make_update(self, progress: Any, update: Any) -> None:
        """Make the run's `update` through the module's `optimizer_step`, if it has one."""
        if is_redefined(self._module, "optimizer_zero_grad"):
            self._optimizer_zero_grad(progress)
        if not is_redefined(self._module, "optimizer_step"):
            update.apply()
            return

        def step(closure: Callable[[], Any] | None = None) -> Any:
            loss = closure() if closure else None
            update.apply()
            return loss

        optimizer = _OptimizerStandIn(self._trainer.optimizers[0], step, self._module)
        arguments = progress.epoch, progress.step_in_epoch, optimizer, update.closure
        call(self._module.optimizer_step, *arguments)

    def _optimizer_zero_grad(self, progress: Any) -> None:
        """Call the module's hook on stand-ins for the gradients, which the update still needs."""
        optimizer = self._trainer.optimizers[0]
        own = [p for p in parameters_of(optimizer) if p.grad is not None]
        gradients = [parameter.grad for parameter in own]
        for parameter in own:
            parameter.grad = torch.ones_like(parameter)
        call(self._module.optimizer_zero_grad, progress.epoch, progress.step_in_epoch, optimizer)
        left = [self._run.runtime.to_local(p.grad).any() for p in own if p.grad is not None]
        if left and torch.stack(left).any():
            raise Refusal(
                "optimizer_zero_grad keeps gradients for the next step, but a step begins with "
                "none. To accumulate, raise dataloader.batch_size and set "
                "dataloader.micro_batch_size."
            )
        for parameter, gradient in zip(own, gradients, strict=True):
            parameter.grad = gradient

    def _clip_gradients(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        limit = self._run.config.train.clip_norm if gradient_clip_val is None else gradient_clip_val
        if not limit:
            return
        # They are looked up by name, since under FSDP a hook's module holds gathered copies.
        now = dict(self._module.named_parameters())
        own = [now[self._names[p]] for p in parameters_of(optimizer)]
        if gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(own, limit)
        else:
            nn.utils.clip_grad_norm_(own, limit)

    # Manual optimization

    def take_manual_update(self, update: Any) -> None:
        self._manual, self._trainer.optimizer_steps = update, 0

    def manual_loss(self, returned: Tensor | None) -> Tensor:
        """Return the loss to log: the step's own, or else the sum of those that it has used."""
        loss = sum(self._losses, torch.zeros(())) if returned is None else returned
        return loss.detach().float().requires_grad_()  # the run expects a loss with a gradient

    @property
    def _is_live(self) -> bool:
        """Whether this is a step of training, and no safeguard's trial, which updates nothing."""
        return bool(self._manual and self._manual.is_running)

    def _optimizers(self, use_pl_optimizer: bool = True) -> Any:
        optimizers = self._trainer.optimizers
        if self.is_manual:  # also without `use_pl_optimizer`, since a trial must not step them
            optimizers = [
                _OptimizerStandIn(each, partial(self._step_manually, each), self._module)
                for each in optimizers
            ]
        return optimizers[0] if len(optimizers) == 1 else optimizers

    def _manual_backward(self, loss: Tensor, *arguments: Any, **options: Any) -> None:
        if not self.is_manual:
            raise Refusal("self.manual_backward needs self.automatic_optimization = False.")
        if not self._is_in_training_step:  # a hook runs alike on all ranks, so none need average
            loss.backward(*arguments, **options)
            return
        self._losses.append(loss.detach().float().sum())
        if self._is_live:
            self._calls.hook("on_before_backward", loss)
            self._manual.backward(loss, *arguments, **options)
            self._calls.hook("on_after_backward")

    def _step_manually(self, optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
        if not self._trainer.is_in_step:  # in a hook, where all ranks have the same gradient
            self._trainer.optimizer_steps = self._trainer.global_step + 1
            return optimizer.step(closure) if closure else optimizer.step()
        if not self._is_in_training_step:
            raise Refusal(
                "an optimizer steps while a split is scored, so training would depend on how often "
                "the run validates. Adapt a copy of the model, with an optimizer of its own."
            )
        if not self._is_live:
            return closure() if closure else None

        def closure_with_hooks() -> Any:
            loss = closure() if closure else None
            self._calls.hook("on_before_optimizer_step", optimizer)
            return loss

        loss = self._manual.step(optimizer, closure_with_hooks)
        self._trainer.optimizer_steps += 1
        return loss

    @contextmanager
    def _as_a_trial(self) -> Iterator[None]:
        """Undo what the step does to its schedulers, and to `requires_grad` if it fails."""
        flags = {parameter: parameter.requires_grad for parameter in self._module.parameters()}
        schedulers = [each.scheduler for each in self._trainer.lr_scheduler_configs]
        groups = [group for each in self._trainer.optimizers for group in each.param_groups]
        states = copy.deepcopy([scheduler.state_dict() for scheduler in schedulers])
        settings = [dict(group) for group in groups]
        try:
            yield
        finally:
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)
            for group, before in zip(groups, settings, strict=True):
                group.update(before)
            for optimizer in self._trainer.optimizers:
                self._module.untoggle_optimizer(optimizer)
            for parameter, flag in flags.items():
                parameter.requires_grad = flag


class _OptimizerStandIn:
    """An optimizer whose `step` goes through the run, in place of Lightning's own wrapper."""

    def __init__(self, optimizer: Any, step: Callable[..., Any], module: Any) -> None:
        vars(self).update(optimizer=optimizer, step=step, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Let `isinstance` see the optimizer's class."""
        return type(self.optimizer)

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        self._module.toggle_optimizer(self)
        yield
        self._module.untoggle_optimizer(self)


class _SteppedByModule:
    """A scheduler that advances through the module's `lr_scheduler_step`."""

    def __init__(self, scheduler: Any, module: Any) -> None:
        self._scheduler, self._module = scheduler, module
        self.state_dict, self.load_state_dict = scheduler.state_dict, scheduler.load_state_dict

    def step(self, metric: float | None = None) -> None:
        # The run advances a scheduler before the next step, and the Trainer after the last one.
        self._module.trainer.go_to_end_of_last_step()
        value = None if metric is None else torch.tensor(metric)
        call(self._module.lr_scheduler_step, self._scheduler, value)
