"""Walking the graph that a backward pass will follow, and making parts of it add nothing."""

from collections.abc import Container, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from app.errors import Refusal

Gradients = tuple[Tensor | None, ...]


def graph_of(outputs: list[Tensor], ends: Container[Any] = ()) -> Iterator[Any]:
    """Yield each node behind the outputs once, but none that is reached only through `ends`."""
    return _graph_from([output.grad_fn for output in outputs], ends)


def _graph_from(nodes: Iterable[Any], ends: Container[Any] = ()) -> Iterator[Any]:
    pending, seen = list(nodes), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if node not in ends:
                pending += _next_nodes(node)
            yield node


def is_reentrant(node: Any) -> bool:
    """Tell whether the node is a reentrant checkpoint, which hides its parameters from the graph.

    They show up only during its backward pass.
    """
    # torch's CheckpointFunction stores this attribute on its context, which is the node.
    return hasattr(node, "preserve_rng_state")


def make_backward_add_zeros(loss: Tensor, sources: Iterable[Any] = ()) -> None:
    """Make this loss's backward pass add zeros. Multiplying it by 0 would leave NaN as NaN.

    The pass itself must run, because the other ranks wait for its communication. `sources` are
    nodes at which the losses of other passes add to the gradient, and what comes from them is kept.
    """
    for node in set(graph_of([loss])).difference(_graph_from(sources)):
        # Skip the AccumulateGrad nodes. They outlive this pass, and so would a hook on them.
        if node.next_functions:
            node.register_hook(partial(_zero_gradients, [False] * len(node.next_functions)))


def make_backward_reach_only(loss: Tensor, ends: list[Any]) -> None:
    """Make this loss's backward pass give zeros to every node that does not lead to `ends`."""
    callers: dict[Any, list[Any]] = {}
    for node in graph_of([loss], ends):
        if node in ends:
            continue
        for following in _next_nodes(node):
            callers.setdefault(following, []).append(node)
    on_the_way, pending = {loss.grad_fn}, list(ends)
    while pending:
        if (node := pending.pop()) not in on_the_way:
            on_the_way.add(node)
            pending += callers.get(node, [])
    for node in on_the_way.difference(ends):
        assert node is not None
        if is_reentrant(node):
            raise Refusal(
                "batch_loss uses a reentrant checkpoint. Call checkpoint() with "
                "use_reentrant=False."
            )
        are_kept = [each in on_the_way for each in _next_nodes(node)]
        node.register_hook(partial(_zero_gradients, are_kept))


def _next_nodes(node: Any) -> list[Any]:
    return [following for following, _ in node.next_functions]


def _zero_gradients(are_kept: list[bool], gradients: Gradients, _: Any) -> Gradients:
    """Replace a node's gradients by zeros, except those that `are_kept` marks."""
    return tuple(
        gradient if is_kept or gradient is None else torch.zeros_like(gradient)
        for gradient, is_kept in zip(gradients, are_kept, strict=True)
    )
