"""What the ranks of a run say to each other. With one rank, nothing is sent."""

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
    """One rank alone. `ProcessGroup` is the same for several."""

    rank = 0
    local_rank = 0  # within its node
    size = 1
    started_by: tuple[int, ...] = ()  # ids of the run's own processes that start its ranks

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and none elsewhere."""
        return [value]

    def broadcast(self, value: T, source: int = 0) -> T:
        """That rank's value, on every rank."""
        return value

    def for_another_thread(self) -> "Ranks":
        """The same ranks, whose `gather` and `broadcast` do not cross what these send meanwhile."""
        return self

    def agree(self, numbers: list[int]) -> bool:
        """Whether all ranks have these numbers. Unlike `all_gather`, it costs no more with many."""
        bounds = self.all_reduce_max([*numbers, *(-number for number in numbers)])
        return bounds[: len(numbers)] == [-bound for bound in bounds[len(numbers) :]]

    def hidden(self) -> AbstractContextManager[object]:
        """Within, torch.distributed and the environment tell the user's code of one rank alone."""
        return nullcontext()

    def raise_first(self, own: Exception | None) -> None:
        """Raise on every rank the error of the first that has one."""
        for error in self.all_gather(own):
            if error:
                raise error

    def note_outcome(self, has_failed: bool) -> None:
        """Of this rank's part in a job."""

    def barrier(self) -> None:
        self.all_reduce_max([0])

    def all_reduce_max(self, numbers: list[int]) -> list[int]:
        return numbers

    def all_reduce_max_async(self, read: Callable[[], list[int]]) -> Callable[[], list[int]]:
        """Returns what waits for the result. One rank alone does not read before then."""
        return read

    def all_reduce_sum_async(self, numbers: "Floats") -> Callable[[], "Floats"]:
        return lambda: numbers

    def all_reduce_sum_into(self, tensor: "Tensor") -> None:
        """Overwrite the tensor with the sum of all ranks' tensors."""

    def broadcast_into(self, tensors: list["Tensor"]) -> None:
        """Overwrite the tensors with rank 0's."""

    def scatter_columns(self, rows: "Tensor", rows_of_each_rank: list[int]) -> "Tensor":
        """Of all the ranks' rows in rank order, this rank's equal share of the columns."""
        return rows

    def concatenate(self, part: "Tensor") -> "Tensor":
        """All the ranks' equally long parts, in rank order."""
        return part
