"""Finding a script's loss that is no mean over its samples, from what its graph has saved.

The built-in loop runs a few samples again in two parts. A script's pass cannot be repeated, since
it may do anything, so only the two common cases are found.
"""

from typing import Any

from torch import Tensor

from app.core.distributed.base import Runtime
from app.core.gradients.autograd import graph_of

_MEAN, _SUM = 1, 2  # as a loss's node stores its `reduction`


def check_reduction(loss: Tensor, samples: int, runtime: Runtime) -> None:
    """Add a notice if cutting the batch changes this loss, which has come without a `weight`."""
    if _sums_rows(loss.grad_fn, samples):
        runtime.notices.warn(
            "the loss is a sum over the samples, so its gradient depends on how the batch is cut; "
            "give step.backward a mean, such as loss / len(inputs)",
            kind="summed loss",
        )
    for node in graph_of([loss]):
        if hasattr(node, "_saved_total_weight") and node._saved_reduction == _MEAN:
            _check_labels(node, runtime)


def _sums_rows(node: Any, samples: int) -> bool:
    """Tell whether the loss is a sum over the samples, or a few such sums added up."""
    if node is None:
        return False
    if node.name() in ("AddBackward0", "SubBackward0"):
        return all(_sums_rows(term, samples) for term, _ in node.next_functions if term)
    if node.name() == "SumBackward0":
        return samples > 1 and node._saved_self_sym_sizes[:1] == (samples,)
    return getattr(node, "_saved_reduction", None) == _SUM


def _check_labels(node: Any, runtime: Runtime) -> None:
    """Look at a cross-entropy, which is a mean over the labels that count, by their weights."""
    counted, labels = node._saved_total_weight.clone(), node._saved_target.numel()

    def compare() -> None:
        if counted.item() != labels:
            runtime.notices.warn(
                "the loss ignores some labels or weighs its classes, so it depends on how the "
                "batch is cut; give step.backward the count of its labels, or their total weight, "
                "as `weight`",
                kind="weighted loss",
            )

    runtime.defer(compare)
