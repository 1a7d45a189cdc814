"""When a checkpoint is due by the clock, and whether one fits into SLURM's warning."""

import time

from app.core.distributed.ranks import Ranks
from app.core.notices import Notices
from app.launch import slurm_job

_SECONDS_BETWEEN_CHECKPOINTS = 300
_SHARE_OF_THE_WARNING = 0.8  # the rest is for the step under way


class CheckpointTimer:
    def __init__(self, ranks: Ranks, notices: Notices) -> None:
        self._notices = notices
        self._warning_seconds = ranks.broadcast(ranks.is_main and slurm_job.warning_seconds()) or 0
        # Under SLURM, the first step is saved to learn whether a save fits the warning.
        self.wants_a_timed_save = self._warning_seconds > 0
        self._overdue_at = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS

    def is_overdue(self) -> bool:
        """Tell whether one is due by this rank's clock. `StopSync` makes the ranks agree."""
        return time.monotonic() > self._overdue_at

    def note_checkpoint(self, seconds: float) -> None:
        """Start the clock again, after a save that has held up training for so long."""
        self._overdue_at = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        if self.wants_a_timed_save and seconds > _SHARE_OF_THE_WARNING * self._warning_seconds:
            self._notices.add(
                f"a checkpoint takes {seconds:.0f} s, and SLURM may end this job "
                f"{self._warning_seconds} s after its warning, so the steps since the last "
                "checkpoint may be lost. Raise hydra.launcher.signal_delay_s or, against "
                "pre-emption, set train.checkpoint_every"
            )
        self.wants_a_timed_save = False
