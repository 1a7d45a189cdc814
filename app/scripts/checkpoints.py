"""Saves the state of a script between two steps, and puts it back when the run continues."""

from typing import Any

from app.core.checkpoint.stored import Checkpoint, Stateful
from app.runs.continuing import Start
from app.scripts.loaders import IndexedBatches
from app.scripts.rank_checks import meet_at, refuse_drift
from app.scripts.ready_batches import ReadyBatches
from app.scripts.record import ScriptRecord
from app.scripts.rewinding import Rewinding
from app.scripts.step import StepParts
from app.scripts.summaries import NextBatch

Batches = IndexedBatches | ReadyBatches


class ScriptCheckpoints:
    """Knows what a script's checkpoint holds, and when to write one."""

    def __init__(
        self, parts: StepParts, record: ScriptRecord, checkpoint: Checkpoint | None, start: Start
    ) -> None:
        """`checkpoint` is the one from which the run continues, if there is any."""
        self._parts, self._record, self._checkpoint = parts, record, checkpoint
        self._rewinding = Rewinding(parts.runtime)
        if checkpoint:
            checkpoint.load({"rewinding": self._rewinding})
        is_compared = not start.changed("args", "seed", "script")
        self.next_batch = NextBatch(parts.runtime, is_compared=is_compared)

    def save(self, source: Batches | None, **how: bool) -> None:
        """Save a checkpoint, before the current batch of `source` or at the end of `epochs`."""
        meet_at("a checkpoint", self._parts.runtime.ranks)
        self._record.settle()
        self.refuse_drift()
        self.next_batch.note(source)
        self._record.save(self._stateful_parts(), **how)

    def save_if_due(self, source: Batches, is_overdue: bool) -> None:
        record = self._record
        record.checkpointer.raise_if_failed()
        if record.state.step > record.saved_step and record.is_checkpoint_due(is_overdue):
            # The save that is measured must block, as the save after SLURM's warning will.
            self.save(source, in_background=not record.checkpoint_timer.should_measure_a_save)

    def end_early(self, source: Batches | None, signal: int) -> dict[str, Any]:
        """Save the run for a signal or a pause, and write and return its result."""
        meet_at("a stop", self._parts.runtime.ranks)
        fast_exit = self._record.is_slurm_waiting(signal or None)
        self.save(source, fast_exit=fast_exit)
        return self._record.end("interrupted" if signal else "paused", signal or None, fast_exit)

    def restore(self) -> None:
        assert self._checkpoint is not None
        self._parts.modules.refresh()
        self._checkpoint.load(self._stateful_parts())

    def keep_or_rewind(self, with_weights: bool) -> None:
        """Copy the state at this edge of a loop or, after a stop, put back that copy."""
        cursor, modules = self._parts.cursor, self._parts.modules
        values = self._parts.tracked.values_by_name(with_weights)
        if with_weights and modules.by_name:
            values |= modules.stateful_parts()
        if cursor.is_catching_up:
            self._rewinding.put_back(cursor.place, values)
        else:
            self._rewinding.keep(cursor.place, values)

    def refuse_drift(self) -> None:
        """Stop if the ranks' weights or learning rates differ, since only one rank's are saved."""
        rates = self._parts.tracked.learning_rates().items()
        named = {f"the learning rate of {name}": rate for name, rate in rates}
        refuse_drift(named | self._parts.modules.parameters, self._parts.runtime)

    def _stateful_parts(self) -> dict[str, Stateful]:
        """Return all that a checkpoint holds, in the order in which it must be loaded."""
        parts = self._parts
        return {
            **parts.modules.stateful_parts(),
            **parts.tracked.stateful_parts(),
            "gradients": parts.gradients,
            "carried": parts.carried,
            "weight_units": parts,
            "scaler": parts.runtime.precision.scaler,
            "bad_steps": parts.bad_steps,
            "standing": self._record.state,
            "plan": self._record.plan,
            "next_batch": self.next_batch,
            "rewinding": self._rewinding,
            "cursor": parts.cursor,
        }
