"""Where a script is among its loops, which decides its random numbers and what a resume skips.

A script that continues runs again from its top. Its loops then yield nothing until it has reached
the place of the checkpoint, and its evaluations give the results that they gave before.
"""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch

from app.core.distributed.base import Runtime
from app.core.seeding import derive, seed_all
from app.errors import Refusal

OUTSIDE = -1  # the epoch outside `session.epochs`, and the index outside `session.steps`


class Place(NamedTuple):
    """A place in a script. Later places compare as greater, within their outermost loop."""

    loop: int = 0  # outermost loops begun: each `epochs`, and each `steps` that is not within one
    epoch: int = OUTSIDE
    steps_calls: int = 0  # `steps` loops begun in this epoch
    batch: int = OUTSIDE  # the index of the current step's batch in its loader


class CallSite(NamedTuple):
    """The call in the user's code that has made a loop."""

    function: str
    code_checksum: int
    instruction: int

    @classmethod
    def of(cls, frame: FrameType) -> "CallSite":
        return cls(frame.f_code.co_name, zlib.crc32(frame.f_code.co_code), frame.f_lasti)

    def is_surely_not(self, other: "CallSite") -> bool:
        """Tell whether the calls differ. In a function that has been edited, that is unknown."""
        if self.code_checksum == other.code_checksum:
            return self.instruction != other.instruction
        return self.function != other.function


class Cursor:
    """Follows a script through its loops, and seeds the code between them by its place."""

    def __init__(self, seed: int, runtime: Runtime, stored: dict[str, Any] | None) -> None:
        """`stored` is the `state_dict` in the checkpoint from which the run continues, if any."""
        self._config_seed, self._runtime = seed, runtime
        self._seed: int | None = None
        self.place, self._site = Place(), CallSite("", 0, 0)
        self._events = 0  # seedings and scorings at this place so far
        self.target = Place(*stored["place"]) if stored else None  # None once it has been reached
        self._target_site = CallSite(*stored["site"]) if stored else None
        # The results of `evaluate` and `predict` that a continued run would ask for again.
        self._results: dict[tuple[int, ...], Any] = dict(stored["results"]) if stored else {}

    @property
    def is_catching_up(self) -> bool:
        return self.target is not None

    @property
    def seed(self) -> int:
        """The seed that all others follow from. Reading it for the first time is a collective.

        It takes in torch's seed at that time, so a script's own `torch.manual_seed` counts.
        """
        if self._seed is None:
            own = derive(self._config_seed, "script", torch.initial_seed())
            self._seed = self._runtime.ranks.broadcast(own)
        return self._seed

    def reseed(self) -> None:
        """Give the code that follows the same random numbers on every rank and in every attempt."""
        self._events += 1
        seed_all(derive(self.seed, "between", *self.place, self._events), self._runtime.device)

    def move_to(self, place: Place) -> None:
        self.place, self._events = place, 0
        self.reseed()

    @contextmanager
    def in_epochs(self, site: CallSite) -> Iterator[int | None]:
        """Enter an `epochs` loop, and yield its first epoch, or None if it has ended before."""
        if self.place.epoch != OUTSIDE or self.place.batch != OUTSIDE:
            raise Refusal(
                "session.epochs is called within another loop of the session. Make it the "
                "outermost one, or use range()."
            )
        loop = self._begin_outermost(site)
        try:
            if self.target is None:
                yield 0
            else:
                yield self.target.epoch if self.target.loop == loop else None
        finally:
            self._forget_epochs_results()
            self.move_to(Place(loop))

    def begin_epoch(self, epoch: int) -> None:
        if self.target is None:
            self._forget_epochs_results()
        elif self.place.epoch != OUTSIDE:  # the epoch of the checkpoint has gone by
            raise self.missed_target()
        self.move_to(Place(self.place.loop, epoch))

    @contextmanager
    def in_steps(self, site: CallSite) -> Iterator[int | None]:
        """Enter a `steps` loop, and yield its first batch, or None if it has ended before."""
        if self.place.batch != OUTSIDE:
            raise Refusal(
                "session.steps is called while another of its loops is under way. For two "
                "datasets in one step, give one loader whose samples are pairs."
            )
        if self.place.epoch == OUTSIDE:
            self._begin_outermost(site)
        outside = self.place._replace(steps_calls=self.place.steps_calls + 1)
        self.place = outside._replace(batch=0)
        try:
            if self.target is None:
                yield 0
            else:
                yield self.target.batch if self.target[:3] == outside[:3] else None
        finally:
            self.move_to(outside)

    def remembered(self, score: Callable[[int], Any]) -> Any:
        """Return what `score` gives for a seed, or what it gave at this place before a stop."""
        self._events += 1
        key = (*self.place, self._events)
        if self.is_catching_up and key in self._results:
            result = copy.deepcopy(self._results[key])
        else:
            result = score(derive(self.seed, "scoring", *key))
            if self.place.batch == OUTSIDE:  # the steps before a checkpoint are never run again
                self._results[key] = copy.deepcopy(result)
        self.reseed()
        return result

    def missed_target(self) -> Refusal:
        return Refusal(
            "the script does not come back to the loop in which its run stopped. Loops that had "
            "ended yield nothing now, so a `while` or an `if` around them may go another way. Use "
            "session.epochs for each outer loop, and give the values that such conditions read to "
            "session.track."
        )

    def state_dict(self) -> dict[str, Any]:
        results = list(self._results.items())
        return {"place": tuple(self.place), "site": tuple(self._site), "results": results}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Note that the place of the checkpoint has been reached."""
        self.target = None

    def _begin_outermost(self, site: CallSite) -> int:
        self.place, self._site = Place(self.place.loop + 1), site
        if self.target and self._target_site:
            is_another = self.place.loop == self.target.loop and site.is_surely_not(
                self._target_site
            )
            if is_another or self.place.loop > self.target.loop:
                raise self.missed_target()
        return self.place.loop

    def _forget_epochs_results(self) -> None:
        if not self.is_catching_up:
            kept = self._results.items()
            self._results = {key: value for key, value in kept if key[1] == OUTSIDE}


def first_seed(seed: int, runtime: Runtime) -> int:
    """Return the run's seed, mixed with any that the script has given to torch before `Session`."""
    own = runtime.ranks.broadcast(torch.initial_seed())
    if not 0 < own < 2**32:  # torch starts with a random seed of 64 bits, and samerun gives it 0
        return seed
    return derive(seed, "script's own", own) if seed else own
