"""Running several passes side by side, so that they can meet in the middle.

Each pass has a thread, but only one runs at a time, and they take their turns in a fixed order. A
thread is needed because a pass must also be able to wait within its backward pass.
"""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from app.core.seeding import generator_states, set_generator_states


class PassState(NamedTuple):
    """State of the process of which each pass needs its own, such as the random generators."""

    leave: Callable[[], Any]  # returns the state of the pass whose turn ends
    enter: Callable[[Any], object]  # puts that back, for the pass's next turn
    begin: Callable[[], object] = lambda: None  # prepares the first turn of a later pass


def attributes_of_each_pass(owner: object, *names: str) -> PassState:
    """Give each pass the values that it has assigned to these attributes."""
    return PassState(lambda: {name: getattr(owner, name) for name in names}, vars(owner).update)


class _Abandoned(BaseException):
    """Unwinds a pass that waits, when another one has failed."""


class _Ended(NamedTuple):
    error: BaseException | None


class SideBySide:
    """Runs passes in turns. A pass's turn lasts until it calls `wait`, or ends."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The threads are kept, since OpenMP and malloc set up much for each new one.
        self._threads: list[ThreadPoolExecutor] = []
        self._waiting: dict[int, SimpleQueue[Any]] = {}  # where each pass expects its answer
        self._messages: SimpleQueue[Any] = SimpleQueue()
        self.is_running = False

    def run(
        self,
        passes: Sequence[Callable[[], object]],
        answer: Callable[[list[Any]], Any],
        states: Sequence[PassState],
    ) -> None:
        """Run the passes to their ends, and leave `states` as the first pass has left them.

        Whenever all have had their turn, `answer` gets their messages, with None for a pass that
        has ended. What it returns is the result of their calls of `wait`.
        """
        states = [*states, *self._states_of_torch()]
        saved: list[list[Any]] = []
        self.is_running = True
        try:
            messages = []
            for number, function in enumerate(passes):
                for state in states if number else ():
                    state.begin()
                messages.append(self._start(number, function))
                saved.append([state.leave() for state in states])
            while self._waiting:
                reply, messages = answer(messages), []
                for number in range(len(passes)):
                    _enter(states, saved[number])
                    messages.append(self._resume(number, reply))
                    saved[number] = [state.leave() for state in states]
        finally:
            for number in list(self._waiting):
                with suppress(_Abandoned, Exception):  # the first error is the one to report
                    self._resume(number, _Abandoned)
            self.is_running = False
            if saved:
                _enter(states, saved[0])

    def wait(self, message: Any) -> Any:
        """End the running pass's turn, and return the answer once all passes have waited."""
        answers: SimpleQueue[Any] = SimpleQueue()
        self._messages.put((message, answers))
        reply = answers.get()
        if reply is _Abandoned:
            raise _Abandoned
        return reply

    def _start(self, number: int, function: Callable[[], object]) -> Any:
        if number == len(self._threads):
            self._threads.append(ThreadPoolExecutor(1, f"micro-batch {number}"))
        # The compiler keeps its settings in context variables, which a thread does not inherit.
        in_context = contextvars.copy_context().run
        self._threads[number].submit(in_context, self._run_pass, function, torch.get_num_threads())
        return self._end_of_turn(number)

    def _resume(self, number: int, reply: Any) -> Any:
        self._waiting.pop(number).put(reply)
        return self._end_of_turn(number)

    def _end_of_turn(self, number: int) -> Any:
        """Wait for the running pass. Return its message, or None if it has ended."""
        try:
            outcome = self._messages.get()
        except BaseException:  # Ctrl-C, which the running pass does not notice
            self._note_outcome(number, self._messages.get())
            raise
        return self._note_outcome(number, outcome)

    def _note_outcome(self, number: int, outcome: Any) -> Any:
        if isinstance(outcome, _Ended):
            if outcome.error:
                raise outcome.error
            return None
        message, self._waiting[number] = outcome
        return message

    def _run_pass(self, function: Callable[[], object], threads: int) -> None:
        try:
            # Each thread has these two settings for itself.
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            function()
        except BaseException as error:
            self._messages.put(_Ended(error))
        else:
            self._messages.put(_Ended(None))

    def _states_of_torch(self) -> list[PassState]:
        states = [PassState(generator_states, set_generator_states)]
        if self._device.type == "cuda":
            states.append(PassState(torch.cuda.get_rng_state, torch.cuda.set_rng_state))
        return states


def _enter(states: Sequence[PassState], saved: list[Any]) -> None:
    for state, own in zip(states, saved, strict=True):
        state.enter(own)
