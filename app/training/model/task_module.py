"""The model and its task as one module, so that a task may use the model in any way it likes."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from app.core.gradients.loss_weights import weight_of
from app.core.loading.batches import MicroBatch
from app.core.means import PassMetrics
from app.core.nested import tensors_in
from app.core.notices import Notices
from app.core.optional_methods import (
    GRADIENT_HOOKS,
    TASK_METHODS,
    can_take,
    is_lightning_module,
    optional_method,
    signature_of,
    takes_progress,
    uncalled_methods,
)
from app.errors import Refusal
from app.training.model.compiling import Compiler, plain_call
from app.training.progress import Progress, Requests
from app.training.split_outputs import copy_outputs_to_cpu

Rows = dict[str, Tensor]  # a task's `outputs`, with a row for each sample


class TaskOutput(NamedTuple):
    """What the task has returned for one micro-batch, in a checked form."""

    loss: Tensor
    weight: float | None  # what the loss is a mean over, if the task has said so
    metrics: list[PassMetrics]  # empty if the pass has a weight of 0
    outputs: Rows  # for the task's `score_split`, on the host; empty in training


class TaskModule(nn.Module):
    """Calls the task with the model, and checks what it returns. The strategy wraps this module."""

    def __init__(self, model: nn.Module, task: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.task = task
        self.progress = Progress(step=0, total_steps=1, epoch=0)  # set before each pass or step
        # Whether the task has code that runs once a step, and so may keep state anywhere.
        self.has_hooks = any(
            optional_method(task, name) for name in (*TASK_METHODS, *GRADIENT_HOOKS)
        )
        self.requests = Requests()
        self.needs_real_backward = False  # if false, a batch of weight 0 may skip the model
        self.kept_in_eval_mode: list[nn.Module] = []
        self.has_after_split = optional_method(task, "after_split") is not None
        self._takes_outputs = optional_method(task, "score_split") is not None
        self._takes_progress = takes_progress(_function_of(task), after=2)
        batch_loss = optional_method(task, "batch_loss")
        self._batch_loss_takes_progress = takes_progress(batch_loss, after=1)
        self._call: Callable[..., Any] = plain_call
        self._compiler: Compiler | None = None
        self.on_return: Callable[[Any], None] | None = None  # a safeguard sees the task's result

    @property
    def is_compiled(self) -> bool:
        return self._compiler is not None

    def saves_task_state(self) -> bool:
        """Tell whether the task is no module, but has `state_dict` and `load_state_dict`."""
        saves, loads = (
            getattr(self.task, name, None) for name in ("state_dict", "load_state_dict")
        )
        return not isinstance(self.task, nn.Module) and can_take(saves) and can_take(loads, {})

    def use_compiler(self, notices: Notices) -> None:
        """Compile the task with `torch.compile`, or only the model if the task takes `progress`."""
        self._compiler = Compiler()
        if self._takes_progress:  # its numbers would become constants of the compiled code
            notices.add("the task takes `progress`, so only its calls of the model are compiled")
            self._compiler.compile_calls_of(self.model)
        else:
            self._call = self._compiler.call

    def notices(self) -> Iterator[str]:
        """Yield notices about parts of the task that may not be used as their author expects."""
        if not self._takes_progress and "progress" in signature_of(_function_of(self.task)):
            yield "the task gets no `progress`: make it the third parameter, without a default"
        configures_optimizers = optional_method(self.task, "configure_optimizers")
        if is_lightning_module(self.model) and not configures_optimizers:
            yield "the LightningModule's steps and optimizers are not used; add task=lightning"
        yield from uncalled_methods(self.task)

    def forward(self, function: Callable[[], Any]) -> Any:
        """Call the function. All code that uses the weights goes through this method.

        DDP and FSDP act only around a module's `forward`.
        """
        return function()

    def progress_of(self, micro_batch: MicroBatch | None) -> Progress:
        if micro_batch is None or micro_batch.is_padding:
            return self.progress
        return replace(
            self.progress, micro_batch=micro_batch.index, samples=len(micro_batch.samples)
        )

    def call_task(self, batch: Any, micro_batch: MicroBatch | None = None) -> Any:
        if self._compiler:
            self._compiler.note_frozen(self.parameters())
        if self._takes_progress:
            returned = self.task(self.model, batch, self.progress_of(micro_batch))
        else:
            returned = self._call(self.task, self.model, batch)
        if self.on_return:
            self.on_return(returned)
        return returned

    def call_batch_loss(self, outputs: Rows) -> Any:
        task: Any = self.task
        if self._batch_loss_takes_progress:
            return task.batch_loss(outputs, self.progress)
        return task.batch_loss(outputs)

    def run_task(self, batch: Any, micro_batch: MicroBatch) -> TaskOutput:
        """Call the task on one micro-batch, and return its checked result."""
        returned = self.call_task(batch, micro_batch)
        loss, weight, scalars, outputs = self.read_returned(returned, "the task")
        return TaskOutput(loss, weight, self.metrics_of(micro_batch, weight, scalars), outputs)

    def metrics_of(
        self, micro_batch: MicroBatch, weight: float | None, scalars: dict[str, Any]
    ) -> list[PassMetrics]:
        """Return the metrics of a pass, or an empty list if it counts for nothing."""
        weight = weight_of(micro_batch, weight)
        index = micro_batch.index if self.training else 0  # a split may have many batches
        return [PassMetrics(weight, scalars, index)] if weight else []

    def read_returned(
        self, returned: Any, source: str
    ) -> tuple[Tensor, float | None, dict[str, Any], Rows]:
        """Check what a task has returned, and return its loss, weight, scalars and outputs."""
        if isinstance(returned, Tensor):
            returned = {"loss": returned}
        needs_loss = self.training or not self.has_after_split
        if not isinstance(returned, Mapping) or ("loss" not in returned and needs_loss):
            found = list(returned) if isinstance(returned, Mapping) else type(returned).__name__
            if source == "the task" and hasattr(self.task, "batch_loss"):
                raise Refusal(
                    "the task returned no `loss`, and its batch_loss is not used. Name that "
                    "method's parameter `outputs`."
                )
            raise Refusal(
                f"{source} returned no `loss` (it returned {found}). "
                'Return the loss, or a dict such as {"loss": loss}.'
            )
        outputs = {}
        if "outputs" in returned and self._takes_outputs:
            returned = dict(returned)
            given = returned.pop("outputs")
            outputs = {} if self.training else copy_outputs_to_cpu(given)
        scalars = scalars_of(returned)
        weight = checked_weight(returned["weight"]) if "weight" in returned else None
        scalars.pop("weight", None)
        loss = torch.as_tensor(returned.get("loss", 0.0))
        if self.training and torch.is_grad_enabled() and not loss.requires_grad:
            loss = self.stand_in_for_constant_loss(weight)
        if loss.ndim:
            loss = loss.sum()  # it has one element, and this makes it a scalar
        return loss, weight, scalars, outputs

    def stand_in_for_constant_loss(self, weight: float | None) -> Tensor:
        """Return a loss with a graph, in place of one that has no gradient, or refuse.

        A task may return early from a batch of weight 0, but the other ranks still wait for this
        rank's backward pass.
        """
        if weight != 0 or self.needs_real_backward:
            update = self.progress.update
            for_update = f" for the update {update}" if update else ""
            raise Refusal(
                f"the task's `loss` has no gradient{for_update}. "
                "Compute it from the model's output, without .item(), .detach() or no_grad(). "
                "Under FSDP, do so even for a batch whose `weight` is 0."
            )
        return next(p for p in self.parameters() if p.requires_grad).sum()


def _function_of(task: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function whose signature is the task's: a module's `forward`, or the task."""
    if isinstance(task, nn.Module) and type(task).__call__ is nn.Module.__call__:
        return task.forward
    return task


def loss_or_sum(returned: Any) -> Tensor | None:
    """Return the loss in what a task has returned, or else the sum of its tensors."""
    if isinstance(returned, Mapping) and "loss" in returned:
        returned = returned["loss"]
    sums = [tensor.detach().double().sum() for tensor in tensors_in(returned)]
    return torch.stack([each.to(sums[0].device) for each in sums]).sum() if sums else None


def scalars_of(returned: Mapping[str, Any]) -> dict[str, Any]:
    """Check that each value is one number, and start to copy those on a GPU to the host."""
    return {name: _checked_scalar(name, value) for name, value in returned.items()}


def _checked_scalar(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.numel() == 1:
            return value.item() if value.is_cpu else value.detach().to("cpu", non_blocking=True)
        found = f"a tensor of shape {list(value.shape)}"
    else:
        try:
            return float(value)
        except (TypeError, ValueError):
            found = f"a {type(value).__name__}"
    fix = "Return one number, a mean over the batch"
    if name == "outputs":
        fix += ", or give the task a method score_split(outputs)"
    else:
        fix += ", or leave it out; of a Hugging Face model's output, return `.loss`"
    raise Refusal(f"the task's `{name}` is {found}. {fix}.")


def checked_rows(given: Any) -> Rows:
    if not (
        isinstance(given, Mapping)
        and all(isinstance(value, Tensor) and value.ndim for value in given.values())
    ):
        raise Refusal("the task's `outputs` must be a dict of tensors, with a row for each sample.")
    return dict(given)


def checked_weight(value: Any) -> float:
    # This is the only value that the host needs at once, to know whether the pass counts.
    weight = float(value.item() if isinstance(value, Tensor) else value)
    if not (math.isfinite(weight) and weight >= 0):
        raise Refusal(f"`weight` is {weight}. Give a count of 0 or more.")
    return weight
