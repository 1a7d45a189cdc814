"""Points at which a mode can look into the loop, on every rank."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from app.training.batches import MicroBatch
from app.training.metrics import Reading
from app.training.session import Session

_NOTHING = nullcontext()


class Watcher:
    def before_training(self, session: Session, step: int) -> None:
        pass

    def phase(self, name: str) -> AbstractContextManager[object]:
        """Around each forward and backward pass, the communication, and the optimizer."""
        return _NOTHING

    def before_pass(self, micro_batch: MicroBatch, batch: Any) -> None:
        pass

    def before_update(self, session: Session) -> None:
        """`.grad` holds the step's gradient, times the loss scale."""

    def after_step(self, session: Session, step: int, readings: list[Reading]) -> None:
        pass
