"""What rank 0 writes and shows while a run trains. On the other ranks it writes nothing."""

from typing import Any

import torch

from app import terminal
from app.config.job import Job
from app.records.environment import environment
from app.records.folder import RunFolder
from app.records.logs import Logs, storable
from app.runtime.hardware import hardware, peak_memory
from app.training import weights
from app.training.display import Display, announce
from app.training.session import Session
from app.training.standing import Standing


def begin_run(job: Job, session: Session, notices: list[str], **fields: Any) -> None:
    """The first write to the folder, once nothing more can be refused."""
    terminal.copy_to(RunFolder(job.folder).log)
    announce(session, notices)
    surroundings = environment(job.workdir, hardware(session.runtime), torch.get_num_threads())
    RunFolder(job.folder).begin(
        job,
        surroundings,
        execution=session.execution(),
        data_sizes=session.sizes,
        notices=notices,
        **fields,
    )


class Recorder:
    """Every rank must make the same calls, since some of them gather."""

    def __init__(self, job: Job, session: Session) -> None:
        self._session = session
        self._folder = RunFolder(job.folder)
        self._leads = session.runtime.ranks.leads
        self._logs: Logs | None = None
        self._display: Display | None = None

    def open(self, step: int, total_steps: int, log_sizes: dict[str, int]) -> None:
        self._logs = Logs(self._folder.path, self._session.config, step, log_sizes)
        self._display = Display(step, total_steps)

    def advance(self, step: int) -> None:
        if self._display:
            self._display.advance(step)

    def trained(self, step: int, scalars: dict[str, float], speed: float | None) -> None:
        if self._logs and self._display:
            self._logs.write(step, scalars)
            if "train/loss" in scalars:
                self._display.trained(step, scalars, speed)

    def scored(self, step: int, metrics: dict[str, float], is_best: bool, show: bool) -> None:
        if is_best:
            best = weights.gather_weights(self._session.module.model, self._session.runtime)
            if self._leads:
                weights.write(self._folder.best, best)
        if self._logs and self._display and metrics:
            self._logs.write(step, metrics)
            if show:
                self._display.validated(step, metrics, is_best)

    def log_sizes(self) -> dict[str, int]:
        return self._logs.settle() if self._logs else {}

    def update(self, standing: Standing, **fields: Any) -> dict[str, Any]:
        memory = peak_memory(self._session.runtime)
        if not self._leads:
            return {}
        best = {"step": standing.best_step, "value": standing.best} if standing.best_step else None
        return self._folder.update_result(step=standing.step, best=best, memory=memory, **fields)

    def conclude(self, standing: Standing, **fields: Any) -> dict[str, Any]:
        last = weights.gather_weights(self._session.module.model, self._session.runtime)
        if self._leads:
            weights.write(self._folder.weights, last)
        metrics = storable(standing.metrics)
        result = self.update(
            standing, weights_sha256=weights.sha256(last), metrics=metrics, **fields
        )
        return self._session.runtime.ranks.broadcast(result)

    def close(self) -> None:
        if self._logs and self._display:
            self._display.close()
            self._logs.close()
