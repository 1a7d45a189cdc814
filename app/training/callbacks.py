"""The user's callbacks, and the view of a run that they are given."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from app.config.job import Job
from app.errors import Refusal, suggest
from app.records.logs import loggable
from app.runtime.seeding import derive, seed_all
from app.training.building import build
from app.training.recorder import Recorder
from app.training.session import Session

_METHODS = ("on_start", "on_step", "on_validation", "on_log", "on_end")


@dataclass(frozen=True)
class Run:
    """The one argument of each method. docs/callbacks.md describes it."""

    step: int
    total_steps: int
    status: str
    metrics: dict[str, Any]
    config: dict[str, Any]
    folder: Path
    data: dict[str, Any]
    device: torch.device
    rank: int
    _recorder: Recorder = field(repr=False)
    _session: Session | None = field(repr=False)  # only where all ranks make this call

    def log(self, values: Mapping[str, Any]) -> None:
        self._recorder.write(self.step, loggable(values, "a callback's run.log()"))

    def with_model(self, function: Callable[[nn.Module], Any]) -> Any:
        # Refused on one rank too, so that what works on a laptop does not hang on a cluster.
        if self._session is None:
            raise Refusal(
                "run.with_model() needs all ranks. Give the callback `every_rank = True`, and "
                "do not call it in on_log."
            )
        with self._session.scoring(), self._session.runtime.precision.autocast():
            return self._session.wrapped(None, function)


class Callbacks:
    """Every rank must make the same calls. A callback lives on rank 0 unless it asks for all."""

    def __init__(
        self,
        job: Job,
        session: Session,
        recorder: Recorder,
        total_steps: int,
        stored: dict[str, Any],
    ) -> None:
        self._session, self._recorder, self._stored = session, recorder, stored
        self._nodes = nodes = {name: node for name, node in job.config.callbacks.items() if node}
        ranks = session.runtime.ranks
        built = {name: self._build(name) for name in nodes} if ranks.leads else {}
        self._everywhere, self._methods = ranks.broadcast(
            (
                [name for name, callback in built.items() if getattr(callback, "every_rank", None)],
                {m for m in _METHODS for callback in built.values() if hasattr(callback, m)},
            )
        )
        self._own = built or {name: self._build(name) for name in self._everywhere}
        self._constants: dict[str, Any] = {
            "total_steps": total_steps,
            "config": asdict(job.config),
            "folder": job.folder,
            "data": {name: reader.dataset for name, reader in session.splits.readers.items()},
            "device": session.runtime.device,
            "rank": ranks.rank,
            "_recorder": recorder,
        }
        if self.have("on_log"):
            recorder.listener = self._pass_on

    def have(self, method: str) -> bool:
        return method in self._methods

    def call(
        self, method: str, step: int, metrics: dict[str, Any] | None = None, status: str = "running"
    ) -> None:
        for name, callback in self._own.items():
            if not hasattr(callback, method):
                continue
            is_shared = name in self._everywhere and method != "on_log"
            if method != "on_log":  # which may come in the middle of another's call
                seed = derive(self._session.config.seed, "callback", name, method, step)
                seed_all(seed, self._session.runtime.device)
            run = Run(
                step=step,
                status=status,
                metrics=dict(metrics or {}),
                _session=self._session if is_shared else None,
                **self._constants,
            )
            getattr(callback, method)(run)

    def states(self) -> dict[str, Any]:
        """Those of callbacks that this attempt runs without are kept for the next."""
        return self._stored | {
            self._key(name): callback.state_dict()
            for name, callback in self._own.items()
            if hasattr(callback, "state_dict")
        }

    def _pass_on(self, step: int, values: dict[str, Any]) -> None:
        self._recorder.listener = None  # or an on_log that logs would call itself
        self.call("on_log", step, values)
        self._recorder.listener = self._pass_on

    def _build(self, name: str) -> Any:
        seed_all(derive(self._session.config.seed, "callback", name), self._session.runtime.device)
        callback = build(f"callbacks.{name}", self._nodes[name])
        methods = [
            m for m in dir(callback) if m.startswith("on_") and callable(getattr(callback, m))
        ]
        for stranger in sorted(set(methods) - set(_METHODS)):
            hint = suggest(stranger, _METHODS)
            raise Refusal(f"callbacks.{name}.{stranger} would never be called. {hint}")
        if not methods:
            raise Refusal(f"callbacks.{name} has none of the methods {', '.join(_METHODS)}.")
        if hasattr(callback, "state_dict") and not hasattr(callback, "load_state_dict"):
            raise Refusal(f"callbacks.{name} has a state_dict. Give it a load_state_dict too.")
        if self._key(name) in self._stored and hasattr(callback, "load_state_dict"):
            callback.load_state_dict(self._stored[self._key(name)])
        return callback

    def _key(self, name: str) -> str:
        """Another class under the same name starts afresh."""
        return f"{name}: {self._nodes[name]['_target_']}"
