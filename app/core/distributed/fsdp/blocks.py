"""Finding a model's blocks, and hooks that prepare their outputs for FSDP.

A block is a submodule that FSDP gathers, or strategy.recompute runs again, as one unit.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from app.core.nested import map_tensors
from app.errors import Refusal, suggest


def find_blocks(root: nn.Module, class_names: list[str] | None) -> list[nn.Module]:
    """Return the submodules of these classes or, by default, the layers of the model's containers.

    Inner blocks come before those that hold them, as `fully_shard` needs.
    """
    if class_names is None:
        candidates = list(_items_of_containers(root))
    else:
        present = {type(module).__name__ for module in root.modules()}
        if missing := set(class_names) - present:
            name = min(missing)
            raise Refusal(f"strategy.blocks: the model has no {name}. {suggest(name, present)}")
        candidates = [m for m in root.modules() if type(m).__name__ in class_names][::-1]
    # Weights that are tied across blocks stay with the root, which is gathered throughout.
    uses = _uses(root)
    blocks = []
    for block in candidates:
        inside = _uses(block)
        if inside and all(uses[key] == count for key, count in inside.items()):
            blocks.append(block)
    return blocks


def clone_outputs(block: nn.Module, inputs: Any, output: Any) -> Any:
    """Clone a block's output, as a forward hook, in case it is a view.

    An in-place operation on a view would drop the hook by which FSDP prepares the backward pass.
    """
    return output.clone() if isinstance(output, Tensor) and output.requires_grad else output


def clone_outputs_keeping_strides(block: nn.Module, inputs: Any, output: Any) -> Any:
    """Clone a block's output as `clone_outputs` does, unless that could change the run's bits.

    An output stays as it is if it is one of the inputs, or if its clone would have other strides.
    """
    if not isinstance(output, Tensor) or not output.requires_grad:
        return output
    is_input = any(output is each for each in inputs)
    has_gaps = torch.empty_like(output, device="meta").stride() != output.stride()
    return output if is_input or has_gaps else output.clone()


def copy_scalar_outputs(root: nn.Module, inputs: Any, output: Any) -> Any:
    """Replace each scalar output by its sum, since FSDP warns of an output that is a view."""

    def summed(tensor: Tensor) -> Tensor:
        return tensor.sum() if tensor.requires_grad and tensor.ndim == 0 else tensor

    return map_tensors(summed, output) if torch.is_grad_enabled() else output


def _items_of_containers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules with a `forward` that are items of a Sequential or ModuleList.

    Other submodules are left alone, since models often use their weights without calling them.
    """
    containers = nn.Sequential | nn.ModuleList
    for child in module.children():
        is_called = type(child).forward is not nn.Module.forward
        if isinstance(module, containers) and is_called:
            yield child
        else:
            yield from _items_of_containers(child)


def _uses(module: nn.Module) -> Counter[int]:
    """Count, by its id, under how many names the module holds each parameter."""
    return Counter(id(tensor) for _, tensor in module.named_parameters(remove_duplicate=False))
