"""Activation checkpointing, for `strategy.recompute`.

A block keeps only its inputs, and runs again in the backward pass.
"""

import random
from collections import deque
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.distributed.fsdp.blocks import find_blocks
from app.core.fingerprints import changed, is_audited
from app.core.gradients.buffers import saved_buffers
from app.core.nested import tensors_in
from app.errors import Refusal
from app.safeguards.inner_state import fingerprints_within, own_attributes
from app.safeguards.sketches import Sketch
from app.training.model.object_states import ObjectStates

# How far the outputs of two runs of a block may be apart, relative to what the block adds, when
# kernels add in any order. Each is several times the rounding of one operation in that precision.
_TOLERANCES = {"32-true": 1e-4, "tf32": 1e-2, "16-mixed": 1e-2, "bf16-mixed": 5e-2}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_MUTABLE_TYPES = (Tensor, list, dict, set, deque, *_GENERATORS)


def recompute_blocks(module: nn.Module, config: Config, runtime: Runtime) -> None:
    """Replace the `forward` of each of the model's blocks with one that is checkpointed."""
    names = {each: name for name, each in module.named_modules()}
    notices = runtime.notices
    found = find_blocks(module, config.strategy.blocks)
    # Leave out torch's single layers, which keep no more than their input anyway.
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
                f"strategy.recompute leaves out {names[block]}, since cuDNN would draw different "
                "dropout masks for its recurrent layers in a second run"
            )
        else:
            recomputed = _Recomputed(block, names[block], runtime)
            block.forward = update_wrapper(partial(recomputed), block.forward)


def _is_rnn_with_dropout(layer: nn.Module) -> bool:
    """Tell whether cuDNN would keep this layer's dropout state, where torch cannot restore it."""
    return isinstance(layer, nn.RNNBase) and layer.dropout > 0 and layer.num_layers > 1


def _allowed_difference(runtime: Runtime) -> float:
    if torch.are_deterministic_algorithms_enabled():
        return 0
    # On a CPU, the only sum without a fixed order is index_put with accumulate=True, in fp32.
    return _TOLERANCES[runtime.precision.name if runtime.device.type == "cuda" else "32-true"]


def _sketches_of(output: Any, arguments: Any = ()) -> list[Sketch]:
    return [Sketch(tensor, tensors_in(arguments)) for tensor in tensors_in(output)]


class _Recomputed:
    """A block's `forward` under torch's `checkpoint`, whose second run has no side effects.

    Now and then it checks that both runs give the same outputs.
    """

    def __init__(self, block: nn.Module, name: str, runtime: Runtime) -> None:
        self._forward, self._name, self._calls = block.forward, name, 0
        self._runtime = runtime
        self._modules = list(block.modules())
        self._buffers = list(saved_buffers(block).values())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*arguments, **keywords)
        if torch.compiler.is_compiling():  # the compiler takes care of side effects itself
            return checkpoint(self._forward, *arguments, use_reentrant=False, **keywords)
        self._calls += 1
        is_checked = is_audited(self._calls)
        run = self._repeatable(arguments, keywords, is_checked)
        # All passes must meet at each global batch norm, also in their second runs.
        stops_early = not (is_checked or self._runtime.batch_norm.is_sharing)
        # The tensors are also passed one by one, those of the keywords too, so that torch finds the
        # GPU whose random state it must restore.
        tensors = tensors_in([arguments, keywords])
        return checkpoint(run, *tensors, use_reentrant=False, early_stop=stops_early)

    def _repeatable(self, arguments: Any, keywords: Any, is_checked: bool) -> Callable[..., Any]:
        """Return a call of `forward` that repeats its first run, and then has no side effects."""
        forward = partial(self._forward, *arguments, **keywords)
        rewind = self._save_state([arguments, keywords], copies_buffers=True)
        first_outputs: list[Sketch] | None = None

        def run(*_: Any) -> Any:
            nonlocal first_outputs
            if first_outputs is None:
                output = forward()
                first_outputs = _sketches_of(output, arguments) if is_checked else []
                return output
            held = self._mutable_fingerprints() if is_checked else {}
            restore = self._save_state([arguments, keywords], copies_buffers=False)
            rewind()  # the buffers are now copies, so batch norm's statistics do not move twice
            try:
                output = forward()
            finally:
                restore()
            if is_checked:
                outputs = _sketches_of(output)
                self._runtime.defer(partial(self._compare_outputs, first_outputs, outputs))
                self._runtime.defer(
                    partial(self._compare_mutables, held, self._mutable_fingerprints())
                )
            return output

        return run

    def _compare_outputs(self, first: list[Sketch], second: list[Sketch]) -> None:
        allowed = _allowed_difference(self._runtime)
        if len(first) != len(second) or not all(
            one.is_close_to(other, allowed) for one, other in zip(first, second, strict=True)
        ):
            raise Refusal(
                f"{self._name} gives different outputs when it runs a second time, so "
                "strategy.recompute would give a wrong gradient. Keep it from writing into its "
                "inputs or a cache, and from changing a list or a generator of its own, or leave "
                "it out of strategy.blocks."
            )

    def _compare_mutables(self, before: dict[str, object], after: dict[str, object]) -> None:
        if names := changed(before, after):
            raise Refusal(
                f"the forward pass changes {names[0]} in place, which strategy.recompute would do "
                "twice. Return the value instead, keep it in a persistent buffer, or leave "
                f"{self._name} out of strategy.blocks."
            )

    def _mutable_fingerprints(self) -> dict[str, object]:
        """Fingerprint the block's mutable objects, whose changes `_save_state` cannot undo."""
        mutables: dict[str, Any] = {}
        for path, module in self._modules[0].named_modules(prefix=self._name):
            members = [*own_attributes(module).items(), *module.named_buffers(recurse=False)]
            for key, value in members:
                # Names that start with "__" hold FSDP's own state.
                if isinstance(value, _MUTABLE_TYPES) and not key.startswith("__"):
                    mutables[f"{path}.{key}"] = value
        return fingerprints_within(mutables)

    def _save_state(self, inputs: Any, copies_buffers: bool) -> Callable[[], None]:
        """Return a function that puts back the block's attributes and buffers, and its inputs.

        It also puts back NumPy's and Python's random states, as `checkpoint` does with torch's.
        """
        of_inputs = ObjectStates(inputs)
        attributes = [dict(vars(module)) for module in self._modules]
        buffers = [getattr(*slot) for slot in self._buffers]
        if copies_buffers:
            buffers = [buffer.clone() for buffer in buffers]
        of_numpy, of_random = np.random.get_state(), random.getstate()

        def put_back() -> None:
            of_inputs.put_back()
            for module, values in zip(self._modules, attributes, strict=True):
                vars(module).update(values)
            for (owner, key), buffer in zip(self._buffers, buffers, strict=True):
                setattr(owner, key, buffer.clone() if copies_buffers else buffer)
            np.random.set_state(of_numpy)
            random.setstate(of_random)

        return put_back
