"""What the ranks of a run say to each other. With one rank, nothing is sent."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class Ranks:
    """One rank alone. `ProcessGroup` is the same for several."""

    rank = 0
    local_rank = 0  # within its node
    size = 1
    started_by: tuple[int, ...] = ()  # ids of the run's own processes that start its ranks

    @property
    def leads(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        return value

    def highest(self, numbers: list[int]) -> list[int]:
        return numbers

    def begin_highest(self, read: Callable[[], list[int]]) -> Callable[[], list[int]]:
        """Returns what waits for the result. One rank alone does not read before then."""
        return read

    def begin_total(self, numbers: list[float]) -> Callable[[], list[float]]:
        return lambda: numbers

    def broadcast_into(self, tensors: list["Tensor"]) -> None:
        """Overwrite the tensors with rank 0's."""

    def scatter_columns(self, rows: "Tensor", rows_of_each_rank: list[int]) -> "Tensor":
        """Of all the ranks' rows in rank order, this rank's equal share of the columns."""
        return rows

    def concatenate(self, part: "Tensor") -> "Tensor":
        """All the ranks' equally long parts, in rank order."""
        return part
