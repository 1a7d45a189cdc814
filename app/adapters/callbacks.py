"""Build Lightning's callbacks on every rank, and save their state."""

import copy
from typing import Any

from torch import nn

from app.adapters.overridden import is_overridden, package_of
from app.config.building import build
from app.config.environment_values import digest
from app.core.checkpoint.weights import check_storable
from app.core.fingerprints import Fingerprint, changed
from app.core.nested import is_plain
from app.launch.imports import lightning_callbacks
from app.safeguards.inner_state import fingerprints_within

# samerun shows progress, speed and memory itself, and saves a run that is stopped.
_LEFT_OUT = (
    "DeviceStatsMonitor",
    "ModelSummary",
    "OnExceptionCheckpoint",
    "ProgressBar",
    "ThroughputMonitor",
)
_MODULES_WITHOUT_WEIGHTS = ("early_stopping", "lr_monitor", "model_checkpoint", "timer")
_HOOKS_OF_A_PASS = (
    "on_before_backward",
    *(f"on_{s}_batch_{end}" for s in ("validation", "test", "predict") for end in ("start", "end")),
)


class Callbacks:
    """The Lightning callbacks of the key `callbacks`, and of the module's `configure_callbacks`."""

    def __init__(self, module: Any, run: Any) -> None:
        self._notices, self._kinds = run.notices, package_of(module).callbacks
        nodes = lightning_callbacks(run.config)
        run.reseed()
        named = {f"callbacks.{n}": build(f"callbacks.{n}", node) for n, node in nodes.items()}
        self._settings = {f"callbacks.{name}": digest(node) for name, node in nodes.items()}
        own = module.configure_callbacks() or []
        own = list(own) if isinstance(own, list | tuple) else [own]
        # As under the Trainer, the module's callbacks replace others of their classes.
        named = {n: c for n, c in named.items() if not any(isinstance(o, type(c)) for o in own)}
        named |= {f"{type(each).__name__}[{number}]": each for number, each in enumerate(own)}

        left_out = [getattr(self._kinds, name, ()) for name in _LEFT_OUT]
        self._is_stored = run.is_stored
        if not self._is_stored:  # a trial or a replay must not touch the files of a real run
            left_out.append(self._kinds.Checkpoint)
        kept = [(n, each) for n, each in named.items() if not isinstance(each, tuple(left_out))]
        self._named = dict(sorted(kept, key=lambda p: isinstance(p[1], self._kinds.Checkpoint)))
        self.all = list(self._named.values())
        for name, callback in self._named.items():
            is_checkpoint = isinstance(callback, self._kinds.ModelCheckpoint)
            if is_checkpoint and callback.dirpath is None:
                callback.dirpath = str(run.folder.resolve() / "lightning")
            wants_errors = not is_checkpoint or getattr(callback, "save_on_exception", False)
            if wants_errors and is_overridden(callback, "on_exception"):
                self._notices.add(f"on_exception of {name} is not called; see result.json's error")
        self._module, self._to_local = module, run.runtime.to_local
        self._at_start: dict[str, list[dict[str, object]]] = {name: [] for name in self._named}

    def monitors(self, callback: Any) -> bool:
        return isinstance(callback, self._kinds.EarlyStopping | self._kinds.Checkpoint)

    def called_in_passes(self) -> dict[str, Any]:
        """Return the callbacks that see single micro-batches, and so differ between the ranks."""
        named = self._named.items()
        return {n: c for n, c in named if any(is_overridden(c, hook) for hook in _HOOKS_OF_A_PASS)}

    def acting_on_training(self) -> list[str]:
        """Return the keys of those entries of `callbacks` that may change what the run learns."""
        watchers = self._kinds.Checkpoint, self._kinds.LearningRateMonitor, self._kinds.Timer
        named = self._named.items()
        return [n for n, each in named if n in self._settings and not isinstance(each, watchers)]

    def note_start(self) -> None:
        """Remember the attributes before and after the start hooks, which a resume repeats."""
        for name, callback in self._named.items():
            self._at_start[name].append(self._fingerprints(callback))

    def state_dict(self) -> dict[str, Any]:
        """Return each callback's `state_dict`, or else its plain attributes that have changed."""
        states = {}
        for name, callback in self._named.items():
            if is_overridden(callback, "state_dict"):
                state = {"state": callback.state_dict()}
                check_storable(state, name)
            else:
                state = {"attributes": self._changed_attributes(name, callback)}
            states[name] = state | {"settings": self._settings.get(name)}
        return states

    def load_state_dict(self, states: dict[str, Any]) -> bool:
        """Restore the callbacks whose settings are as they were. Return whether all are."""
        different = sorted(states.keys() ^ self._named.keys())
        for name in states.keys() & self._named.keys():
            callback, state = self._named[name], copy.deepcopy(states[name])
            if state["settings"] != self._settings.get(name):
                different.append(name)
            elif "state" in state:
                callback.load_state_dict(state["state"])
            else:
                vars(callback).update(state["attributes"])
        for name in different if self._is_stored else []:
            self._notices.add(
                f"{name} has been added, removed or changed, and keeps no state from the "
                "checkpoint; if it acts on training, the result differs from an unbroken run's"
            )
        return not different

    def _changed_attributes(self, name: str, callback: Any) -> dict[str, Any]:
        now, attributes, starts = self._fingerprints(callback), vars(callback), self._at_start[name]
        for key in changed(starts[-1], now):
            if not is_plain(attributes.get(key)):
                self._notices.warn(
                    f"`{key}` of {name} changes during training, and no checkpoint holds it; if it "
                    "acts on training, give the callback state_dict and load_state_dict"
                )
        keys = {key for start in starts for key in changed(start, now) if key in attributes}
        return {key: attributes[key] for key in sorted(keys) if is_plain(attributes[key])}

    def _fingerprints(self, callback: Any) -> dict[str, object]:
        found: dict[str, object] = {}
        own_modules = set(self._module.modules())
        for key, value in vars(callback).items():
            if is_plain(value):
                found[key] = Fingerprint(value, in_full=True)
            elif isinstance(value, nn.Module) and value not in own_modules:
                found[key] = Fingerprint(list(map(self._to_local, value.state_dict().values())))
            elif not callable(value):
                found[key] = fingerprints_within({key: value}, own_modules)
        return found


def needs_weights(hook: Any) -> bool:
    """Tell whether a hook may use the weights. Some of Lightning's own are known not to."""
    package, _, module = str(getattr(hook, "__module__", "")).rpartition(".callbacks.")
    is_lightnings = package in ("lightning.pytorch", "pytorch_lightning")
    return not (is_lightnings and module in _MODULES_WITHOUT_WEIGHTS)


def is_idle(callback: Any, hook: str) -> bool:
    """Tell whether this is the hook for each step of a `ModelCheckpoint` that saves by epochs."""
    # The class has no public names for these two settings.
    triggers = [
        getattr(callback, n, True) for n in ("_every_n_train_steps", "_train_time_interval")
    ]
    is_lightnings = not needs_weights(getattr(callback, hook))
    return hook == "on_train_batch_end" and is_lightnings and not any(triggers)
