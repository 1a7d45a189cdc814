"""Builds and calls the user's callbacks, and defines the `run` argument that they get."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from app.config.building import build
from app.config.job import Job
from app.core.distributed.base import Runtime
from app.core.optional_methods import CALLBACK_METHODS, is_lightning_class, optional_method
from app.core.seeding import derive, seed_all
from app.errors import Refusal, suggest
from app.runs.logs import loggable
from app.runs.monitoring.metrics import StepMetrics
from app.runs.monitoring.observer import Observer

Log = Callable[[int, dict[str, Any]], None]
WithModel = Callable[[Callable[[nn.Module], Any]], Any]


@dataclass(frozen=True)
class Run:
    """The one argument of a callback's methods. See docs/reference/callbacks.md."""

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
    _with_model: WithModel | None = field(repr=False)  # None unless all ranks make this call

    def log(self, values: Mapping[str, Any]) -> None:
        """Log numbers, text, images or matplotlib figures at the current step."""
        self._log(self.step, loggable(values, "a callback's run.log()"))

    def with_model(self, function: Callable[[nn.Module], Any]) -> Any:
        """Return `function(model)`, run as validation is. Every rank must make this call."""
        # Refused on one rank too, so that what works on a laptop does not hang on a cluster.
        if self._with_model is None:
            raise Refusal(
                "run.with_model() needs all ranks. Give the callback `every_rank = True`, and "
                "do not call with_model() in on_log."
            )
        return self._with_model(function)


class Callbacks(Observer):
    """The observer that passes the events of training on to the user's callbacks.

    A callback exists on rank 0 only, unless it sets `every_rank = True`.
    """

    def __init__(
        self,
        nodes: dict[str, Any],
        job: Job,
        runtime: Runtime,
        log: Log,
        with_model: WithModel,
        **run_fields: Any,
    ) -> None:
        self._seed, self._device, self._with_model = job.config.seed, runtime.device, with_model
        self._nodes = nodes
        ranks = runtime.ranks
        # Rank 0 builds all callbacks, and tells the other ranks which ones they need too.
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
        self._loaded_states: dict[str, Any] = {}
        self._is_in_on_log = False

    def on_start(self, step: int) -> None:
        self._call("on_start", step, {})

    def on_step(self, metrics: StepMetrics) -> None:
        if self.reads_step_values:  # reading them waits for the GPU and for the other ranks
            self._call("on_step", metrics.step, metrics.logged())

    def on_log(self, step: int, values: dict[str, Any]) -> None:
        if not self._is_in_on_log:  # otherwise an on_log that logs would call itself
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
        """Return each callback's state, and keep the loaded states of those not in use now.

        A later attempt may use those callbacks again.
        """
        return self._loaded_states | {
            self._state_key(name): state_dict()
            for name, callback in self._callbacks.items()
            if (state_dict := optional_method(callback, "state_dict"))
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded_states = state
        for name, callback in self._callbacks.items():
            if self._state_key(name) in state and (
                load := optional_method(callback, "load_state_dict")
            ):
                load(state[self._state_key(name)])

    def _call(self, hook: str, step: int, metrics: dict[str, Any], status: str = "running") -> None:
        """Call the method named `hook` on each of this rank's callbacks that has it."""
        for name, callback in self._callbacks.items():
            if not (method := optional_method(callback, hook)):
                continue
            with_model = None
            # on_log gets no seed and no model: only rank 0 calls it, possibly in the middle of
            # another callback's method.
            if hook != "on_log":
                seed_all(derive(self._seed, "callback", name, hook, step), self._device)
                with_model = self._with_model if name in self._on_every_rank else None
            fields: dict[str, Any] = {"step": step, "status": status, "metrics": dict(metrics)}
            method(Run(**self._run_fields | fields, _with_model=with_model))

    def _build(self, name: str) -> Any:
        """Build one callback under a seed of its own, and check the names of its methods."""
        seed_all(derive(self._seed, "callback", name), self._device)
        callback = build(f"callbacks.{name}", self._nodes[name])
        hooks = [m for m in dir(callback) if m.startswith("on_") and callable(getattr(callback, m))]
        if unknown := sorted(set(hooks) - set(CALLBACK_METHODS)):
            hint = suggest(unknown[0], CALLBACK_METHODS)
            if is_lightning_class(type(callback), "Callback"):
                hint = "A Lightning callback needs task=lightning, and its class as the `_target_`."
            raise Refusal(f"callbacks.{name}.{unknown[0]} would never be called. {hint}")
        if not hooks:
            listed = ", ".join(CALLBACK_METHODS)
            raise Refusal(f"callbacks.{name} has none of the methods {listed}.")
        saves, loads = (optional_method(callback, m) for m in ("state_dict", "load_state_dict"))
        if saves and not loads:
            raise Refusal(f"callbacks.{name} has a state_dict. Give it a load_state_dict too.")
        return callback

    def _state_key(self, name: str) -> str:
        """Return the key of a callback's state in a checkpoint.

        It includes the `_target_`, so that another class under the same name starts with no state.
        """
        return f"{name}: {self._nodes[name]['_target_']}"
