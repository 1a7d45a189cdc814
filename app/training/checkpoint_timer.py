"""Timing checkpoints: when the next is due, and whether a save fits into SLURM's warning time."""

import time

from app.core.distributed.ranks import Ranks
from app.core.notices import Notices
from app.launch import slurm_job

_SECONDS_BETWEEN_CHECKPOINTS = 300
_SHARE_OF_THE_WARNING = 0.8  # the rest is needed to finish the current step


class CheckpointTimer:
    """Says when five minutes have passed since a checkpoint, and warns of a slow save."""

    def __init__(self, ranks: Ranks, notices: Notices) -> None:
        self._notices = notices
        self._warning_seconds = ranks.broadcast(ranks.is_main and slurm_job.warning_seconds()) or 0
        # Under SLURM, a checkpoint is saved after the first step, to learn whether a save fits
        # between SLURM's warning and the end of the job.
        self.should_measure_a_save = self._warning_seconds > 0
        self._overdue_at = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS

    def is_overdue(self) -> bool:
        """Tell whether a checkpoint is due by this rank's clock. `StopSync` makes ranks agree."""
        return time.monotonic() > self._overdue_at

    def note_checkpoint(self, seconds: float) -> None:
        """Restart the clock after a save that took `seconds`. Warn if it is too slow for SLURM."""
        self._overdue_at = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        if self.should_measure_a_save and seconds > _SHARE_OF_THE_WARNING * self._warning_seconds:
            self._notices.add(
                f"a checkpoint takes {seconds:.0f} s, and SLURM may end this job "
                f"{self._warning_seconds} s after its warning, so the steps since the last "
                "checkpoint may be lost. Raise hydra.launcher.signal_delay_s or, if the job may "
                "be pre-empted, set train.checkpoint_every"
            )
        self.should_measure_a_save = False
