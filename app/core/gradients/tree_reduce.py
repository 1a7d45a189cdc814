"""The one binary tree along which exact=true adds up the micro-batches of a step.

The leaves are the micro-batches, by their index. A span, (first index, number of indices), names a
complete subtree.
"""

import torch
from torch import Tensor


class TreeSum:
    """Adds up rows along the tree, as they are pushed from left to right.

    `stack` holds the complete subtrees so far, each as (first index, number of indices, sum).
    """

    def __init__(self) -> None:
        self.stack: list[tuple[int, int, Tensor]] = []

    def push(self, first: int, count: int, row: Tensor) -> None:
        """Add the sum of the next subtree. The tensor is kept, and may be changed in place."""
        # A right child joins its left sibling, if that one is here and complete.
        while self.stack and self.stack[-1][1] == count and first // count % 2:
            first, _, left = self.stack.pop()
            count, row = 2 * count, left.add_(row)
        self.stack.append((first, count, row))

    def total(self) -> Tensor:
        """Return the sum of all rows. It adds in place, so call it only once."""
        *others, (_, _, row) = self.stack
        for _, _, left in reversed(others):
            row = left.add_(row)
        return row


def spans_of(indices: range) -> list[tuple[int, int]]:
    """Return the spans of the largest complete subtrees that cover these consecutive indices."""
    spans, first = [], indices.start
    while first < indices.stop:
        # A subtree's size is the largest power of two that fits, and that divides its first index.
        count = 1 << ((indices.stop - first).bit_length() - 1)
        if first:
            count = min(count, first & -first)
        spans.append((first, count))
        first += count
    return spans


def sum_spans(rows: Tensor, indices: range) -> Tensor:
    """Add up `rows`, one for each index, into a new row for each of `spans_of(indices)`."""
    sums = []
    for first, count in spans_of(indices):
        level = rows[first - indices.start :][:count]
        while len(level) > 1:
            level = level[0::2] + level[1::2]
        sums.append(level)
    return torch.cat([*sums, rows[:0]])  # the empty part lets `indices` be empty
