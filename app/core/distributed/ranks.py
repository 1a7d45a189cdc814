"""The collectives by which the ranks of a run communicate. With one rank, nothing is sent."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    Floats = NDArray[np.float64]

T = TypeVar("T")


class Ranks:
    """Implements the collectives for a single rank. `ProcessGroup` does so for several."""

    rank = 0
    local_rank = 0  # within its node
    size = 1
    started_by: tuple[int, ...] = ()  # pids of samerun's processes that have started this rank

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Return the list of all ranks' values, on every rank."""
        return [value]

    def gather(self, value: T) -> list[T]:
        """Return the list of all ranks' values on rank 0, and an empty list on the others."""
        return [value]

    def broadcast(self, value: T, source: int = 0) -> T:
        """Return the value of rank `source`, on every rank."""
        return value

    def for_another_thread(self) -> "Ranks":
        """Return a copy whose `gather` and `broadcast` are safe to call from a second thread.

        They use a process group of their own, so they cannot mix with this thread's collectives.
        """
        return self

    def agree(self, numbers: list[int]) -> bool:
        """Tell whether all ranks have the same numbers.

        It is one all-reduce, so unlike `all_gather` its messages do not grow with the ranks.
        """
        bounds = self.all_reduce_max([*numbers, *(-number for number in numbers)])
        return bounds[: len(numbers)] == [-bound for bound in bounds[len(numbers) :]]

    def as_single_rank(self) -> AbstractContextManager[object]:
        """Make torch.distributed and the environment report a single rank, within the block."""
        return nullcontext()

    def raise_first(self, own: Exception | None) -> None:
        """Raise, on every rank, the error of the lowest rank that has one."""
        for error in self.all_gather(own):
            if error:
                raise error

    def note_outcome(self, has_failed: bool) -> None:
        """Record whether this rank's part of the current job has failed."""

    def barrier(self) -> None:
        self.all_reduce_max([0])

    def is_true_on_any(self, is_true: bool) -> bool:
        """Tell whether any rank passes True."""
        return bool(self.all_reduce_max([is_true])[0])

    def all_reduce_max(self, numbers: list[int]) -> list[int]:
        """Return the elementwise maximum of all ranks' numbers."""
        return numbers

    def all_reduce_max_async(self, read: Callable[[], list[int]]) -> Callable[[], list[int]]:
        """Start `all_reduce_max(read())`, and return a function that waits for the result.

        A single rank does not call `read` until the result is asked for.
        """
        return read

    def all_reduce_sum_async(self, numbers: "Floats") -> Callable[[], "Floats"]:
        """Start to sum all ranks' arrays, and return a function that waits for the result."""
        return lambda: numbers

    def all_reduce_sum_into(self, tensor: "Tensor") -> None:
        """Overwrite the tensor with the sum of all ranks' tensors."""

    def broadcast_into(self, tensors: list["Tensor"]) -> None:
        """Overwrite the tensors with rank 0's."""

    def scatter_columns(self, rows: "Tensor", rows_of_each_rank: list[int]) -> "Tensor":
        """Stack all ranks' rows in rank order, and return this rank's share of the columns.

        The number of columns must be a multiple of the number of ranks.
        """
        return rows

    def all_gather_tensor(self, part: "Tensor") -> "Tensor":
        """Concatenate all ranks' vectors, which must be equally long, in rank order."""
        return part
