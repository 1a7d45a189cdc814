"""Writes a training run's logs and its result.json."""

from typing import Any

from app.config.job import Job
from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.runs.attempt import checked_folder
from app.runs.folder import RunFolder
from app.runs.logs import Logs
from app.runs.monitoring.gauges import Gauges
from app.runs.monitoring.metrics import StepMetrics
from app.runs.monitoring.observer import Observer
from app.runs.results import execution, update_result


class Recorder:
    """Logs training's metrics, speed and memory, and updates result.json.

    Only rank 0 writes. Every rank must still make the same calls, since some of them are
    collective. `listener` is told of everything that is logged.
    """

    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        total_steps: int | None,
        gauges: Gauges,
        listener: Observer,
    ) -> None:
        self._job, self._runtime, self._total_steps = job, runtime, total_steps
        self._gauges, self._listener = gauges, listener
        self._gauged_step: int | None = None
        self._logs: Logs | None = None

    @property
    def folder(self) -> RunFolder:
        """Return the run's folder. On rank 0, fail if it has been deleted or moved."""
        is_main = self._runtime.ranks.is_main
        return checked_folder(self._job) if is_main else RunFolder(self._job.folder)

    def open(self, step: int, log_sizes: dict[str, int]) -> None:
        """Open the logs, cut back to a checkpoint's `log_sizes`. Call this on rank 0 only."""
        self._logs = Logs(self.folder.path, self._job.shown, step, log_sizes)

    def log_step(self, metrics: StepMetrics) -> None:
        """Log a training step, if it is due."""
        if metrics.step >= self._gauges.next_step:
            self.log_speed_and_memory(metrics.step)
        if self._is_logged(metrics):
            self.log(metrics.step, metrics.logged())

    def is_due(self, metrics: StepMetrics) -> bool:
        """Tell whether `log_step` has anything to do for this step, and so is a collective."""
        return metrics.step >= self._gauges.next_step or self._is_logged(metrics)

    def _is_logged(self, metrics: StepMetrics) -> bool:
        # An update that is not made at every step is logged the last time that it is made before
        # logging is due.
        until_due = -metrics.step % self._job.config.train.log_every
        if self._total_steps is not None:
            until_due = min(until_due, self._total_steps - metrics.step)
        has_epochs_metrics = bool(metrics.ends_epoch and metrics.hook_metrics)
        return has_epochs_metrics or any(until_due < update.every for update in metrics.updates)

    def log(self, step: int, values: dict[str, Any]) -> None:
        """Write values to the logs, and pass them on to the listener. Only rank 0 does anything."""
        if self._logs and values:
            checked_folder(self._job)  # raises if the folder has been deleted or moved
            self._logs.write(step, values)
            self._listener.on_log(step, values)

    def log_speed_and_memory(self, step: int) -> dict[str, Any]:
        """Log the speed and the memory, and return their fields for result.json.

        They go to TensorBoard only: metrics.jsonl has only what a repeat of the run would log too.
        """
        values, result_fields = self._gauges.read(step)
        if self._logs and step != self._gauged_step:
            checked_folder(self._job)
            self._logs.write_to_tensorboard(step, values)
            self._listener.on_log(step, values)
        self._gauged_step = step
        return result_fields

    def flush_logs(self) -> dict[str, int]:
        """Flush the logs and return their sizes, to which a continued run cuts them back."""
        return self._logs.flush() if self._logs else {}

    def update_result(self, config: Config, **fields: Any) -> dict[str, Any]:
        """Update result.json and return it. `config` must have the batch sizes now in use."""
        settings = execution(config, self._runtime)
        if "weights_sha256" in fields and self._runtime.ranks.is_main:  # the attempt is ending
            fields["weights_files"] = self.folder.weights_fingerprints()
        return update_result(self._job, self._runtime, execution=settings, **fields)

    def note_checkpoint(self, config: Config, fields: dict[str, Any], name: str) -> None:
        """Record a checkpoint in result.json. Call it on rank 0 only, once it is committed."""
        settings, notices = execution(config, self._runtime), self._runtime.notices.texts
        self.folder.update_result(execution=settings, notices=notices, checkpoint=name, **fields)

    def close(self) -> None:
        if self._logs:
            self._logs.close()
