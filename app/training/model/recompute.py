"""strategy.recompute: a block keeps only its inputs, and runs again for its backward pass."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.distributed.fsdp.blocks import find_blocks
from app.core.fingerprints import changed, is_audited
from app.core.gradients.buffers import saved_buffers
from app.core.nested import tensors_in
from app.errors import Refusal
from app.safeguards.inner_state import fingerprints_within, own_attributes
from app.safeguards.sketches import Sketch

# How far the outputs of two runs of a block may be apart, relative to what the block adds, when
# kernels add in any order. Each is several times the rounding of one operation in that precision.
_ROUNDING = {"32-true": 1e-4, "tf32": 1e-2, "16-mixed": 1e-2, "bf16-mixed": 5e-2}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CHANGEABLE = (Tensor, list, dict, set, deque, *_GENERATORS)


def recompute_blocks(module: nn.Module, config: Config, runtime: Runtime) -> None:
    names, notices = {each: name for name, each in module.named_modules()}, runtime.notices
    found = find_blocks(module, config.strategy.blocks)
    # One of torch's single layers keeps no more than its input anyway.
    blocks = [b for b in found if list(b.children()) or not type(b).__module__.startswith("torch.")]
    if not blocks:
        notices.add(
            "strategy.recompute saves nothing, as the model has no blocks of several layers in a "
            "Sequential or ModuleList; name their classes in strategy.blocks"
        )
    elif config.compile:
        notices.add("under compile=true, strategy.recompute may change the last digits")
    uses_cudnn = runtime.device.type == "cuda" and torch.backends.cudnn.enabled
    for block in blocks:
        if uses_cudnn and any(map(_is_rnn_with_dropout, block.modules())):
            notices.add(
                f"strategy.recompute leaves out {names[block]}, since cuDNN would draw other "
                "dropout masks for its recurrent layers in a second run"
            )
        else:
            recomputed = _Recomputed(block, names[block], runtime)
            block.forward = update_wrapper(partial(recomputed), block.forward)


def _is_rnn_with_dropout(layer: nn.Module) -> bool:
    """cuDNN keeps the state of such a layer's dropout itself, where torch cannot restore it."""
    return isinstance(layer, nn.RNNBase) and layer.dropout > 0 and layer.num_layers > 1


def _allowed_difference(runtime: Runtime) -> float:
    if torch.are_deterministic_algorithms_enabled():
        return 0
    # A CPU adds in any order only in fp32, in index_put with accumulate=True.
    return _ROUNDING[runtime.precision.name if runtime.device.type == "cuda" else "32-true"]


def _sketches_of(output: Any, arguments: Any = ()) -> list[Sketch]:
    return [Sketch(tensor, tensors_in(arguments)) for tensor in tensors_in(output)]


class _Recomputed:
    def __init__(self, block: nn.Module, name: str, runtime: Runtime) -> None:
        self._forward, self._name, self._calls = block.forward, name, 0
        self._runtime = runtime
        self._modules = list(block.modules())
        self._buffers = list(saved_buffers(block).values())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*arguments, **keywords)
        if torch.compiler.is_compiling():  # which takes care of side effects itself
            return checkpoint(self._forward, *arguments, use_reentrant=False, **keywords)
        self._calls += 1
        is_checked = is_audited(self._calls)
        run = self._twice(partial(self._forward, **keywords), is_checked)
        with set_checkpoint_early_stop(not is_checked):
            # The keywords' tensors go along, so that torch finds the GPU whose generator it keeps.
            return checkpoint(
                run, arguments, *tensors_in([arguments, keywords]), use_reentrant=False
            )

    def _twice(self, forward: Callable[..., Any], is_checked: bool) -> Callable[..., Any]:
        """What gives the same outputs when it is called again, and then leaves no trace."""
        before = self._state()
        first_outputs: list[Sketch] | None = None

        def run(arguments: tuple[Any, ...], *_: Any) -> Any:
            nonlocal first_outputs
            if first_outputs is None:
                output = forward(*arguments)
                first_outputs = _sketches_of(output, arguments) if is_checked else []
                return output
            held = self._contents() if is_checked else {}
            with self._as_in(before):
                output = forward(*arguments)
            if is_checked:
                outputs = _sketches_of(output)
                self._runtime.defer(partial(self._compare_outputs, first_outputs, outputs))
                self._runtime.defer(partial(self._compare_contents, held, self._contents()))
            return output

        return run

    def _compare_outputs(self, first: list[Sketch], second: list[Sketch]) -> None:
        allowed = _allowed_difference(self._runtime)
        if len(first) != len(second) or not all(
            one.is_close_to(other, allowed) for one, other in zip(first, second, strict=True)
        ):
            raise Refusal(
                f"{self._name} gives other outputs when it runs a second time, so "
                "strategy.recompute would give a wrong gradient. Keep it from changing its "
                "inputs, a list or a generator of its own, or leave it out of strategy.blocks."
            )

    def _compare_contents(self, before: dict[str, object], after: dict[str, object]) -> None:
        if names := changed(before, after):
            raise Refusal(
                f"the forward pass changes {names[0]} in place, which strategy.recompute would do "
                "twice. Return the value instead, keep it in a persistent buffer, or leave "
                f"{self._name} out of strategy.blocks."
            )

    def _contents(self) -> dict[str, object]:
        """Of what `_as_in` cannot keep a second run from changing."""
        changeable = {
            f"{path}.{key}": value
            for path, module in self._modules[0].named_modules(prefix=self._name)
            for key, value in [
                *own_attributes(module).items(),
                *module.named_buffers(recurse=False),
            ]
            if isinstance(value, _CHANGEABLE) and not key.startswith("__")  # FSDP's own state
        }
        return fingerprints_within(changeable)

    def _state(self) -> tuple[Any, ...]:
        attributes = [dict(vars(module)) for module in self._modules]
        buffers = [getattr(*slot).clone() for slot in self._buffers]
        return attributes, buffers, np.random.get_state(), random.getstate()

    @contextmanager
    def _as_in(self, state: tuple[Any, ...]) -> Iterator[None]:
        """torch does this for its own generators. Batch norm then moves only copies."""
        attributes, _, *generators = self._state()
        buffers = [getattr(*slot) for slot in self._buffers]
        self._set(state[0], [buffer.clone() for buffer in state[1]], *state[2:])
        try:
            yield
        finally:
            self._set(attributes, buffers, *generators)

    def _set(
        self, attributes: list[Any], buffers: list[Any], of_numpy: Any, of_random: Any
    ) -> None:
        for module, values in zip(self._modules, attributes, strict=True):
            vars(module).update(values)
        for (owner, key), buffer in zip(self._buffers, buffers, strict=True):
            setattr(owner, key, buffer)
        np.random.set_state(of_numpy)
        random.setstate(of_random)
