"""The one binary tree along which exact=true adds up the micro-batches of a step."""

import torch
from torch import Tensor


class TreeSum:
    """The sums of complete subtrees, as (first index, number of indices, sum), left to right."""

    def __init__(self) -> None:
        self.stack: list[tuple[int, int, Tensor]] = []

    def push(self, first: int, count: int, row: Tensor) -> None:
        # A right child joins its left sibling, if that one is here and complete.
        while self.stack and self.stack[-1][1] == count and first // count % 2:
            first, _, left = self.stack.pop()
            count, row = 2 * count, left.add_(row)
        self.stack.append((first, count, row))

    def total(self) -> Tensor:
        *others, (_, _, row) = self.stack
        for _, _, left in reversed(others):
            row = left.add_(row)
        return row


def spans_of(indices: range) -> list[tuple[int, int]]:
    """The subtrees that these consecutive indices end up as, without their sums."""
    spans, first = [], indices.start
    while first < indices.stop:
        count = 1 << (indices.stop - first).bit_length() - 1
        spans.append((first, min(count, first & -first or count)))
        first += spans[-1][1]
    return spans


def summed(rows: Tensor, indices: range) -> Tensor:
    """A row for each of `spans_of(indices)`, from one for each index. It shares no memory."""
    sums = []
    for first, count in spans_of(indices):
        level = rows[first - indices.start :][:count]
        while len(level) > 1:
            level = level[0::2] + level[1::2]
        sums.append(level)
    return torch.cat([*sums, rows[:0]])
