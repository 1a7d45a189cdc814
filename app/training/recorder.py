"""What rank 0 writes and shows while a run trains. On the other ranks it writes nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from app import terminal
from app.config.job import Job
from app.records.environment import environment
from app.records.folder import RunFolder
from app.records.logs import Logs, numbers, storable
from app.runtime.hardware import hardware
from app.training import weights
from app.training.display import Display, announce
from app.training.session import Session
from app.training.standing import Standing


def begin_run(job: Job, session: Session, **fields: Any) -> None:
    """The first write to the folder, once nothing more can be refused."""
    terminal.copy_to(RunFolder(job.folder).log)
    announce(session)
    surroundings = environment(job.workdir, hardware(session.runtime), torch.get_num_threads())
    RunFolder(job.folder).begin(
        job,
        surroundings,
        execution=session.execution(),
        data_sizes=session.sizes,
        notices=session.notices,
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
        self.listener: Callable[[int, dict[str, Any]], None] | None = None

    def open(self, step: int, total_steps: int, log_sizes: dict[str, int]) -> None:
        self._logs = Logs(self._folder.path, self._session.config, step, log_sizes)
        self._display = Display(step, total_steps)

    def advance(self, step: int) -> None:
        if self._display:
            self._display.advance(step)

    def write(self, step: int, values: dict[str, Any], repeatable: bool = True) -> None:
        """metrics.jsonl takes only what a repeat of the run would log too."""
        if self._logs and values:
            (self._logs.write if repeatable else self._logs.chart)(step, values)
            if self.listener:
                self.listener(step, values)

    def trained(self, step: int, scalars: dict[str, float], speed: float | None) -> None:
        self.write(step, scalars)
        if self._display and "train/loss" in scalars:
            self._display.trained(step, scalars, speed)

    def scored(self, step: int, values: dict[str, Any], is_best: bool, show: bool) -> None:
        if is_best:
            self._store_weights(self._folder.best)
        self.write(step, values)
        if self._display and values and show:
            self._display.validated(step, numbers(values), is_best)

    def log_sizes(self) -> dict[str, int]:
        return self._logs.settle() if self._logs else {}

    def update(self, standing: Standing, **fields: Any) -> dict[str, Any]:
        if not self._leads:
            return {}
        best = {"step": standing.best_step, "value": standing.best} if standing.best_step else None
        fields |= {"execution": self._session.execution(), "notices": self._session.notices}
        return self._folder.update_result(step=standing.step, best=best, **fields)

    def conclude(self, standing: Standing, **fields: Any) -> dict[str, Any]:
        stored = self._store_weights(self._folder.weights)
        metrics = storable(standing.metrics)
        result = self.update(standing, weights_sha256=stored, metrics=metrics, **fields)
        return self._session.runtime.ranks.broadcast(result)

    def _store_weights(self, path: Path) -> str:
        """Returns their hash."""
        with self._session.average.applied():
            gathered = weights.gather_weights(self._session.module.model, self._session.runtime)
            if self._leads:
                weights.write(path, gathered)
            return weights.sha256(gathered)

    def close(self) -> None:
        if self._logs and self._display:
            self._display.close()
            self._logs.close()
