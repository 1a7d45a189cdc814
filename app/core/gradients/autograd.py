"""Walking the graph that a backward pass will follow, and making parts of it add nothing."""

from collections.abc import Container, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from app.errors import Refusal

Gradients = tuple[Tensor | None, ...]


def graph_of(outputs: list[Tensor], ends: Container[Any] = ()) -> Iterator[Any]:
    """Yield each node behind the outputs once, but none that is reached only through `ends`."""
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [] if node in ends else _next_nodes(node)
            yield node


def is_reentrant(node: Any) -> bool:
    """A reentrant checkpoint hides its parameters from the graph, until its backward pass."""
    return hasattr(node, "preserve_rng_state")


def make_backward_add_zeros(loss: Tensor) -> None:
    """Make this loss's backward pass add zeros. Multiplying it by 0 would leave NaN as NaN.

    The pass itself must run, because the other ranks wait for its communication.
    """
    for node in graph_of([loss]):
        # Nodes that lead nowhere add into a `.grad`, and outlive this pass.
        if node.next_functions:
            node.register_hook(partial(_zeros, [False] * len(node.next_functions)))


def make_backward_reach_only(loss: Tensor, ends: list[Any]) -> None:
    """Make this loss's backward pass give zeros to all that is not on the way to these nodes."""
    callers: dict[Any, list[Any]] = {}
    for node in graph_of([loss], ends):
        for following in [] if node in ends else _next_nodes(node):
            callers.setdefault(following, []).append(node)
    on_the_way, pending = {loss.grad_fn}, list(ends)
    while pending:
        if (node := pending.pop()) not in on_the_way:
            on_the_way.add(node)
            pending += callers.get(node, [])
    for node in on_the_way.difference(ends):
        assert node is not None
        if is_reentrant(node):
            raise Refusal("batch_loss has a reentrant checkpoint. Give it use_reentrant=False.")
        node.register_hook(partial(_zeros, [each in on_the_way for each in _next_nodes(node)]))


def _next_nodes(node: Any) -> list[Any]:
    return [following for following, _ in node.next_functions]


def _zeros(are_kept: list[bool], gradients: Gradients, _: Any) -> Gradients:
    return tuple(
        gradient if is_kept or gradient is None else torch.zeros_like(gradient)
        for gradient, is_kept in zip(gradients, are_kept, strict=True)
    )
