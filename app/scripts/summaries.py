"""A few numbers for a batch, by which a continued script can tell that it has the same data."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import torch

from app.core.distributed.base import Runtime
from app.core.fingerprints import real_values
from app.core.nested import tensors_in
from app.scripts.rank_checks import DIFFERENT_BATCHES, meet_at

# Another processor may round an augmentation or a decoded image differently.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Summary:
    """A checksum of a batch's indices, and two sums of each of its tensors."""

    order: int
    sums: list[tuple[float, float]]  # the numbers weighted by their position, and their magnitudes

    def matches(self, other: "Summary") -> bool:
        if self.order != other.order or len(self.sums) != len(other.sums):
            return False
        return all(
            math.isclose(own, theirs, abs_tol=_TOLERANCE * magnitude)
            for (own, magnitude), (theirs, _) in zip(self.sums, other.sums, strict=True)
        )


def summary_of(batch: Any) -> Summary:
    sums = []
    for tensor in tensors_in(batch):
        numbers = real_values(tensor).cpu().double().flatten().nan_to_num(0, 0, 0)
        weights = torch.linspace(1, 2, len(numbers), dtype=torch.float64)
        sums.append((float(numbers @ weights), float(numbers.abs().sum())))
    return Summary(0, sums)


class HasCurrentBatch(Protocol):
    def summary(self) -> Summary | None: ...


def refuse_different_data(batches: HasCurrentBatch, runtime: Runtime) -> None:
    """Stop the run unless the current global batch is the same on all ranks. It is a collective."""
    if runtime.ranks.size == 1 or not runtime.notices.safeguards_are_on:
        return
    meet_at("the first step of a loop", runtime.ranks)
    first, *others = runtime.ranks.all_gather(batches.summary())
    if first and any(other and not first.matches(other) for other in others):
        runtime.notices.stop(DIFFERENT_BATCHES, kind=DIFFERENT_BATCHES)


class NextBatch:
    """Saves a summary of the batch that follows a checkpoint, and compares it after a resume."""

    def __init__(self, runtime: Runtime, is_compared: bool) -> None:
        self._runtime, self._is_compared = runtime, is_compared
        self._noted: Summary | None = None
        self._expected: Summary | None = None

    def note(self, batches: HasCurrentBatch | None) -> None:
        is_wanted = self._runtime.ranks.is_main and self._runtime.notices.safeguards_are_on
        self._noted = batches.summary() if batches and is_wanted else None

    def compare(self, batches: HasCurrentBatch | None) -> None:
        """Stop the run unless the first batch after a resume is the one that was noted.

        `batches` is None if the loader has ended before that batch. It is a collective.
        """
        expected, self._expected = self._expected, None
        if expected is None or not self._is_compared:
            return
        self.note(batches)
        differs = batches is None or (self._noted is not None and not expected.matches(self._noted))
        if self._runtime.ranks.broadcast(differs):
            self._runtime.notices.stop(
                "the loader gives another batch than it did where the run stopped. If the script "
                "changes its dataset or sampler while it trains, give what they read to "
                "session.track. If the data itself has changed, safeguards=warn goes on with it."
            )

    def state_dict(self) -> dict[str, Any] | None:
        return asdict(self._noted) if self._noted else None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._expected = Summary(**state)
