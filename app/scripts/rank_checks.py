"""Making sure that all ranks of a script make the same calls, and hold the same weights."""

import zlib
from collections.abc import Mapping
from typing import Any

from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.core.fingerprints import Fingerprint
from app.errors import Refusal

DIFFERENT_BATCHES = (
    "the ranks get different batches, but each must have the same ones, of which the session takes "
    "its share. Do not split the data by rank, draw random numbers only from torch, np.random or "
    "random, and change a sampler only by values that are equal on all ranks, such as those of "
    "session.predict."
)


def meet_at(call: str, ranks: Ranks, checksum: int = 0) -> bool:
    """Stop the run unless all ranks have come to this call. Return whether their checksums agree.

    Every call of a script that communicates begins with this. Ranks that have gone different ways
    then exchange messages of one kind, and so learn of it instead of waiting for each other.
    """
    if ranks.size == 1 or ranks.agree([zlib.crc32(call.encode(), checksum)]):
        return True
    calls = ranks.all_gather(call)
    if len(set(calls)) == 1:
        return False
    other = next(rank for rank, each in enumerate(calls) if each != calls[0])
    raise Refusal(
        f"rank 0 has come to {calls[0]}, but rank {other} to {calls[other]}. Every rank must make "
        "the same calls, even to print a value, so make them before any `if session.is_main`. "
        "Decide only by values that all ranks share, and not by one micro-batch's loss."
    )


def first_that_differs(values: Mapping[str, Any], ranks: Ranks) -> str | None:
    """Return the name of the first value that is not the same on all ranks. It is a collective."""
    if ranks.size == 1:
        return None
    fingerprints = [Fingerprint(value) for value in values.values()]
    checksums = [zlib.crc32(repr(each).encode()) for each in fingerprints]
    if ranks.agree([zlib.crc32(repr(checksums).encode())]):
        return None
    by_value = zip(*ranks.all_gather(checksums), strict=False)
    differing = (name for name, each in zip(values, by_value, strict=False) if len(set(each)) > 1)
    return next(differing, "the number of parameters")


def refuse_drift(values: Mapping[str, Any], runtime: Runtime) -> None:
    """Stop the run if weights or learning rates differ between the ranks. It is a collective."""
    if not runtime.notices.safeguards_are_on:
        return
    whole = {name: each for name, each in values.items() if not runtime.is_sharded_by_rows(each)}
    if name := first_that_differs(whole, runtime.ranks):
        runtime.notices.stop(
            f"the ranks have drifted apart: {name} differs between them. Change the weights and "
            "the learning rate alike on every rank: never under `if session.is_main`, or by a "
            "value from one micro-batch. step.mean_loss() and session.evaluate give shared values.",
            kind="drift",
        )
