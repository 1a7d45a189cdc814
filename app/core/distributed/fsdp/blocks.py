"""The parts of a model that FSDP gathers, and strategy.recompute runs again, one at a time."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from app.core.nested import map_tensors
from app.errors import Refusal, suggest


def find_blocks(root: nn.Module, class_names: list[str] | None) -> list[nn.Module]:
    """Inner blocks come before those that hold them, as `fully_shard` needs."""
    if class_names is None:
        candidates = list(_items_of_containers(root))
    else:
        present = {type(module).__name__ for module in root.modules()}
        for name in set(class_names) - present:
            raise Refusal(f"strategy.blocks: the model has no {name}. {suggest(name, present)}")
        candidates = [m for m in root.modules() if type(m).__name__ in class_names][::-1]
    # Weights that are tied across blocks stay with the root, which is gathered throughout.
    uses = _uses(root)
    return [
        block
        for block in candidates
        if (inside := _uses(block)) and all(uses[key] == count for key, count in inside.items())
    ]


def clone_outputs(block: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook by which FSDP prepares the backward."""
    return output.clone() if isinstance(output, Tensor) and output.requires_grad else output


def clone_views(block: nn.Module, inputs: Any, output: Any) -> Any:
    """As `clone_outputs`, but never so that later kernels see other strides than without FSDP."""
    if not isinstance(output, Tensor) or not output.requires_grad:
        return output
    is_input = any(output is each for each in inputs)
    has_gaps = torch.empty_like(output, device="meta").stride() != output.stride()
    return output if is_input or has_gaps else output.clone()


def copy_losses(root: nn.Module, inputs: Any, output: Any) -> Any:
    """Replace each scalar output by its sum, since FSDP warns of an output that is a view."""

    def summed(tensor: Tensor) -> Tensor:
        return tensor.sum() if tensor.requires_grad and tensor.ndim == 0 else tensor

    return map_tensors(summed, output) if torch.is_grad_enabled() else output


def _items_of_containers(module: nn.Module) -> Iterator[nn.Module]:
    """Other submodules are left alone: models often use their weights without calling them."""
    containers = nn.Sequential | nn.ModuleList
    for child in module.children():
        is_called = type(child).forward is not nn.Module.forward
        if isinstance(module, containers) and is_called:
            yield child
        else:
            yield from _items_of_containers(child)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(tensor) for _, tensor in module.named_parameters(remove_duplicate=False))
