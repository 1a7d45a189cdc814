"""State that changes during training, and that no checkpoint would hold."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from app.checkpoints.weights import check_storable
from app.errors import Refusal
from app.runtime.fingerprints import Fingerprint, changed
from app.runtime.nested import attributes_of
from app.training.layers import has_extra_state
from app.training.model import WrappedModel
from app.training.optimizer_state import is_torchs
from app.training.updates import Optimizers

# A cache that has grown is no state, so a tensor's shape counts as part of its name.
ByNameAndShape = dict[tuple[str, torch.Size], Fingerprint]


class UnsavedState:
    def __init__(self, model: WrappedModel, optimizers: Optimizers) -> None:
        self._model, self._module, self._optimizers = model, model.module, optimizers
        self._notices = model.runtime.notices
        self._before: ByNameAndShape = {}
        self._unsaveable: dict[str, object] = {}

    def check(self) -> None:
        self._refuse_hidden_optimizers()
        stray, stored = dict(self._stray_parameters()), self._module.state_dict().keys()
        buffers = {name: b for name, b in self._module.named_buffers() if name not in stored}
        now = _fingerprints(stray), _fingerprints(buffers), self._model.attributes.unsaveable()
        self._model.runtime.defer(partial(self._compare, *now))
        for name in [name for name, parameter in stray.items() if parameter.grad is not None][:1]:
            self._notices.add(
                f"{name} gets a gradient, but is not trained, since no nn.Module of the run has "
                "it; make the task an nn.Module that holds it, or freeze it"
            )

    def _compare(
        self, parameters: ByNameAndShape, buffers: ByNameAndShape, attributes: dict[str, object]
    ) -> None:
        for name in self._changed(parameters):
            raise Refusal(
                f"{name} changes during training, and no checkpoint would hold it. Make the task "
                "an nn.Module, and create that part in its __init__."
            )
        for name in self._changed(buffers):
            self._notices.add(
                f"{name} changes during training, but has persistent=False: it is not saved, and "
                "each rank has its own"
            )
        for name in changed(self._unsaveable or attributes, attributes):
            self._notices.add(
                f"{name} changes during training, and no checkpoint holds it; for a resume to "
                "repeat this run, make it a tensor, a number or a list of them"
            )
        self._unsaveable = attributes

    def check_optimizers(self) -> None:
        for each in self._optimizers.all:
            if not is_torchs(each.optimizer):
                states = [part.state_dict() for part in each.stateful_parts().values()]
                check_storable(states, f"the optimizer {type(each.optimizer).__name__}")

    def _changed(self, now: ByNameAndShape) -> list[str]:
        """Return the names of the tensors that have changed since the last check."""
        names = [key[0] for key, value in now.items() if self._before.get(key, value) != value]
        self._before |= now
        return names

    def _refuse_hidden_optimizers(self) -> None:
        for name, value in self._attributes():
            if isinstance(value, torch.optim.Optimizer) and value.state:
                trained = [n for n, p in self._model.parameters.items() if p in value.state]
                raise Refusal(
                    f"{name} is an optimizer{''.join(f' for {n}' for n in trained[:1])}, whose "
                    "state no checkpoint would hold. Make it an entry of the run's `optimizers`, "
                    "or save that state with an nn.Module's get_extra_state."
                )

    def _stray_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Those in plain attributes, of which no module of the run knows."""
        modules, parameters = set(self._module.modules()), set(self._module.parameters())
        for name, value in self._attributes():
            if isinstance(value, nn.Module) and value not in modules:
                yield from ((n, p) for n, p in value.named_parameters(name) if p not in parameters)
            # FSDP leaves its gathered copies in some layers' attributes.
            elif isinstance(value, nn.Parameter) and name.startswith("task."):
                is_registered = value in parameters or isinstance(self._module.task, nn.Module)
                yield from [] if is_registered else [(name, value)]

    def _attributes(self) -> Iterator[tuple[str, object]]:
        owners = {"task": self._module.task, **dict(self._module.named_modules())}
        for prefix, owner in owners.items():
            for name, value in [] if has_extra_state(owner) else attributes_of(owner):
                yield f"{prefix}.{name}", value


def _fingerprints(tensors: dict[str, Tensor]) -> ByNameAndShape:
    return {(name, tensor.shape): Fingerprint(tensor) for name, tensor in tensors.items()}
