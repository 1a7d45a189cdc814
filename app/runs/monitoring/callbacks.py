"""The user's callbacks, and the view of a run that they are given."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from app.config.building import build
from app.config.job import Job
from app.core.distributed.base import Runtime
from app.core.optional_methods import CALLBACK_METHODS, optional_method
from app.core.seeding import derive, seed_all
from app.errors import Refusal, suggest
from app.runs.logs import loggable
from app.runs.monitoring.metrics import StepMetrics
from app.runs.monitoring.observer import Observer

Log = Callable[[int, dict[str, Any]], None]
WithModel = Callable[[Callable[[nn.Module], Any]], Any]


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
    _log: Log = field(repr=False)
    _with_model: WithModel | None = field(repr=False)  # only where all ranks make this call

    def log(self, values: Mapping[str, Any]) -> None:
        self._log(self.step, loggable(values, "a callback's run.log()"))

    def with_model(self, function: Callable[[nn.Module], Any]) -> Any:
        # Refused on one rank too, so that what works on a laptop does not hang on a cluster.
        if self._with_model is None:
            raise Refusal(
                "run.with_model() needs all ranks. Give the callback `every_rank = True`, and "
                "do not call it in on_log."
            )
        return self._with_model(function)


class Callbacks(Observer):
    """A callback lives on rank 0, unless it asks for all with `every_rank`."""

    def __init__(
        self, job: Job, runtime: Runtime, log: Log, with_model: WithModel, **run_fields: Any
    ) -> None:
        self._seed, self._device, self._with_model = job.config.seed, runtime.device, with_model
        self._nodes = {name: node for name, node in job.config.callbacks.items() if node}
        ranks = runtime.ranks
        built = {name: self._build(name) for name in self._nodes} if ranks.is_main else {}
        self._on_every_rank, self.reads_step_values = ranks.broadcast(
            (
                [name for name, callback in built.items() if getattr(callback, "every_rank", None)],
                any(optional_method(callback, "on_step") for callback in built.values()),
            )
        )
        self._callbacks = built or {name: self._build(name) for name in self._on_every_rank}
        self._run_fields: dict[str, Any] = run_fields | {
            "config": asdict(job.config),
            "folder": job.folder,
            "device": runtime.device,
            "rank": ranks.rank,
            "_log": log,
        }
        self._stored: dict[str, Any] = {}
        self._is_in_on_log = False

    def on_start(self, step: int) -> None:
        self._call("on_start", step, {})

    def on_step(self, metrics: StepMetrics) -> None:
        if self.reads_step_values:  # the means wait for the device and for the other ranks
            self._call("on_step", metrics.step, metrics.logged())

    def on_log(self, step: int, values: dict[str, Any]) -> None:
        if not self._is_in_on_log:  # or an on_log that logs would call itself
            self._is_in_on_log = True
            self._call("on_log", step, values)
            self._is_in_on_log = False

    def on_validation(
        self, step: int, metrics: dict[str, float], is_best: bool, is_last: bool
    ) -> None:
        self._call("on_validation", step, metrics)

    def on_end(self, step: int, metrics: dict[str, float], status: str) -> None:
        self._call("on_end", step, metrics, status)

    def state_dict(self) -> dict[str, Any]:
        """The states of callbacks that this attempt runs without are kept for the next."""
        return self._stored | {
            self._key(name): state_dict()
            for name, callback in self._callbacks.items()
            if (state_dict := optional_method(callback, "state_dict"))
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored = state
        for name, callback in self._callbacks.items():
            if self._key(name) in state and (load := optional_method(callback, "load_state_dict")):
                load(state[self._key(name)])

    def _call(self, hook: str, step: int, metrics: dict[str, Any], status: str = "running") -> None:
        for name, callback in self._callbacks.items():
            if not (method := optional_method(callback, hook)):
                continue
            with_model = None
            if hook != "on_log":  # which only rank 0 calls, maybe in the middle of another's call
                seed_all(derive(self._seed, "callback", name, hook, step), self._device)
                with_model = self._with_model if name in self._on_every_rank else None
            fields: dict[str, Any] = {"step": step, "status": status, "metrics": dict(metrics)}
            method(Run(**self._run_fields | fields, _with_model=with_model))

    def _build(self, name: str) -> Any:
        seed_all(derive(self._seed, "callback", name), self._device)
        callback = build(f"callbacks.{name}", self._nodes[name])
        hooks = [m for m in dir(callback) if m.startswith("on_") and callable(getattr(callback, m))]
        for stranger in sorted(set(hooks) - set(CALLBACK_METHODS)):
            hint = suggest(stranger, CALLBACK_METHODS)
            raise Refusal(f"callbacks.{name}.{stranger} would never be called. {hint}")
        if not hooks:
            listed = ", ".join(CALLBACK_METHODS)
            raise Refusal(f"callbacks.{name} has none of the methods {listed}.")
        saves, loads = (optional_method(callback, m) for m in ("state_dict", "load_state_dict"))
        if saves and not loads:
            raise Refusal(f"callbacks.{name} has a state_dict. Give it a load_state_dict too.")
        return callback

    def _key(self, name: str) -> str:
        """Another class under the same name starts afresh."""
        return f"{name}: {self._nodes[name]['_target_']}"
