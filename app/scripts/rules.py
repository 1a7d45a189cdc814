"""Watches what a script calls directly: its optimizers, `zero_grad` and clipping."""

import copyreg
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from app.core.distributed.base import Runtime
from app.core.gradients.autograd import graph_of
from app.core.optimizers import parameters_of
from app.errors import Refusal
from app.scripts.gradients import HeldGradients
from app.scripts.modules import Modules
from app.scripts.rank_checks import meet_at
from app.scripts.tracked import Tracked

_SET_IT_UP = (
    "Write module = session.setup(module, name=...) before its optimizer is built. Put a lone "
    "parameter into an nn.ParameterList, and freeze what is not trained with requires_grad_(False)."
)


class Rules:
    """Stops a script that would train otherwise on other ranks, or after a stop."""

    def __init__(
        self, modules: Modules, tracked: Tracked, gradients: HeldGradients, runtime: Runtime
    ) -> None:
        self._modules, self._tracked, self._gradients = modules, tracked, gradients
        self._runtime = runtime
        self.is_in_pass = False  # it stays true if the script leaves the loop over a step
        self._has_left_a_pass = False
        self._checked: WeakSet[Optimizer] = WeakSet()
        # Plain tensors that a loss has reached, such as a learned temperature or an input.
        self._other_leaves: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._stepping: list[tuple[Optimizer, ExitStack]] = []  # a wrapper's step has inner ones

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(register_optimizer_step_pre_hook(self._before_optimizer_step))
            undo.enter_context(register_optimizer_step_post_hook(self._after_optimizer_step))
            # `clip_grad_norm_` has no hook, but looks up this function each time that it is called.
            torchs_own = clip_grad._get_total_norm
            undo.callback(setattr, clip_grad, "_get_total_norm", torchs_own)
            clip_grad._get_total_norm = self._total_norm
            if self._runtime.shards_weights:
                from torch.distributed.tensor import DTensor

                copyreg.pickle(DTensor, _refuse_to_save_a_shard)
                undo.callback(copyreg.dispatch_table.pop, DTensor)
            yield

    @contextmanager
    def during_pass(self) -> Iterator[None]:
        """Refuse `zero_grad` within the block, and remember if the script leaves it early."""
        owners: list[Any] = [*self._tracked.optimizers, *self._modules.by_name.values()]
        for owner in owners:
            vars(owner)["zero_grad"] = _refuse_zero_grad
        self.is_in_pass = True
        try:
            yield
            self.is_in_pass = False
        finally:
            self._has_left_a_pass = self.is_in_pass
            for owner in owners:
                vars(owner).pop("zero_grad", None)

    def require_between_passes(self, call: str) -> None:
        """Refuse a call that needs the whole gradient, or that ranks must make equally often."""
        if self._has_left_a_pass:
            raise Refusal(
                "the script has left `for batch in step` early, so the gradient lacks some of the "
                "batch. Let that loop run to its end, and break or continue after it. If an error "
                "has ended it in a notebook, create a new Session."
            )
        if self.is_in_pass:
            raise Refusal(
                f"{call} is within `for batch in step`, which runs once for each micro-batch. Move "
                "it after that loop."
            )

    def refuse_own_ddp(self) -> None:
        """Refuse a script that has kept its own wrapper, which would average a second time."""
        own = set(self._modules.by_name.modules())
        # Not `isinstance`, which would wake up every lazy module among these objects.
        for each in gc.get_objects() if torch.distributed.is_initialized() else []:
            if issubclass(type(each), DistributedDataParallel) and each.module in own:
                raise Refusal(
                    "the script wraps its model in DistributedDataParallel, which the session does "
                    "itself under strategy=ddp. Leave that wrapper out."
                )

    def drop_spoiled_within_closure(self) -> None:
        for optimizer, _ in self._stepping:
            self._gradients.drop_if_spoiled(optimizer)

    def refuse_strangers(self, loss: Tensor) -> Callable[[], None]:
        """Return a check that the loss's coming backward pass has trained only what is set up."""
        leaves = [getattr(node, "variable", None) for node in graph_of([loss])]
        own = set(self._modules.parameters.values())
        self._other_leaves.update({each: True for each in leaves if type(each) is Tensor})
        others = [each for each in leaves if isinstance(each, nn.Parameter) and each not in own]

        def check() -> None:
            # FSDP's gathered copies are among the others, but have handed on their gradients.
            if strangers := [each for each in others if each.grad is not None]:
                self._runtime.notices.stop(
                    f"the loss trains a parameter of shape {list(strangers[0].shape)} that has not "
                    f"been set up, so it would be neither averaged nor saved. {_SET_IT_UP}",
                    kind="not set up",
                )

        return check

    def _before_optimizer_step(self, optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
        undo = ExitStack()
        if optimizer in self._tracked.optimizers or self._trains_set_up_module(optimizer):
            self.require_between_passes("optimizer.step()")
            if optimizer not in self._checked:
                needs_closure = any(arguments[1:]) or bool(keywords.get("closure"))
                self._check(optimizer, needs_closure)
            self._gradients.drop_if_spoiled(optimizer)
            if all(optimizer is not outer for outer, _ in self._stepping):
                undo.enter_context(self._runtime.stepping(optimizer))
        elif not self.is_in_pass and any(p in self._other_leaves for p in parameters_of(optimizer)):
            self._runtime.notices.stop(
                f"{type(optimizer).__name__} trains a tensor that belongs to no module that is set "
                f"up, so it would be neither averaged nor saved. {_SET_IT_UP}",
                kind="not set up",
            )
        self._stepping.append((optimizer, undo))

    def _after_optimizer_step(self, *_: Any) -> None:
        self._stepping.pop()[1].close()

    def _trains_set_up_module(self, optimizer: Optimizer) -> bool:
        """Tell such an optimizer from one that works on other tensors, as for an attack."""
        return not set(parameters_of(optimizer)).isdisjoint(self._modules.parameters.values())

    def _check(self, optimizer: Optimizer, needs_closure: bool) -> None:
        notices, kind = self._runtime.notices, type(optimizer).__name__
        if optimizer not in self._tracked.optimizers:
            notices.stop(
                f"{kind} makes a step but is not tracked, so a continued run would lose its state. "
                "Write session.track(optimizer=optimizer) before the loop, with another name for "
                "each further optimizer."
            )
        own = set(self._modules.by_name.parameters())
        if strangers := [p for p in parameters_of(optimizer) if p.requires_grad and p not in own]:
            notices.stop(
                f"{kind} has a parameter of shape {list(strangers[0].shape)} that belongs to no "
                f"module that is set up. {_SET_IT_UP}"
            )
        self._runtime.check_optimizer(optimizer, needs_closure)
        self._checked.add(optimizer)

    def _total_norm(
        self,
        tensors: Any,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        """Return the norm for `clip_grad_norm_`, with the same bits on shards as unsharded."""
        runtime = self._runtime
        if self.is_in_pass and self._are_own_gradients(tensors):
            self.require_between_passes("clip_grad_norm_")
        if any(map(runtime.is_sharded_by_rows, tensors)):
            meet_at("clip_grad_norm_", runtime.ranks)
            if norm_type == 2 and not error_if_nonfinite:
                return runtime.total_norm(list(tensors))
            tensors = [runtime.full_tensor(tensor) for tensor in tensors]
        return torch.nn.utils.get_total_norm(tensors, norm_type, error_if_nonfinite, foreach)

    def _are_own_gradients(self, tensors: list[Tensor]) -> bool:
        """Tell whether clipping is meant for the modules, which may have no gradient just now."""
        own = {parameter.grad for parameter in self._modules.parameters.values()}
        return not tensors or not own.isdisjoint(tensors)


def _refuse_zero_grad(*_: Any, **__: Any) -> NoReturn:
    raise Refusal(
        "zero_grad() is within `for batch in step`, where it would drop the gradient of the "
        "earlier micro-batches. Move it before that loop."
    )


def _refuse_to_save_a_shard(_: Any) -> NoReturn:
    raise Refusal(
        "under FSDP each rank holds only a part of the weights, which is all that torch.save would "
        "write. Use the run's weights.pt and best.pt, which are whole, or use strategy=ddp."
    )
