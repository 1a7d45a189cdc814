"""Sends a run's config and logs to the trackers of the key `logger`."""

import importlib.util
import json
import math
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from app.config.building import build, import_target
from app.config.job import Job
from app.config.schema import config_to_dict
from app.core.distributed.base import Runtime
from app.core.notices import Notices
from app.core.seeding import generator_states, set_generator_states
from app.core.system.files import replacing
from app.errors import Refusal
from app.runs.logs import only_numbers
from app.runs.monitoring.observer import Observer
from app.runs.monitoring.tracker_kinds import RunNames, as_text_or_picture, kind_of

SECONDS_TO_WAIT = 60  # for one call of a tracker
_MOST_FAILURES = 3  # in a row, after which a tracker is given up
_IDS = "trackers.json"


class Trackers(Observer):
    """All trackers of one attempt. Only rank 0 has any, and it opens them on first use."""

    def __init__(self, job: Job, runtime: Runtime) -> None:
        trackers = [
            _Tracker(key, node, job, runtime.notices) for key, node in job.config.loggers().items()
        ]
        self._trackers = trackers if runtime.ranks.is_main else []

    def loggers(self) -> list[Any]:
        """Return each tracker's logger, or None for one that could not be opened."""
        return [tracker.open() for tracker in self._trackers]

    def on_start(self, step: int) -> None:
        for tracker in self._trackers:
            tracker.begin()

    def on_log(self, step: int, values: dict[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.log(step, values)

    def on_end(self, step: int, metrics: dict[str, float], status: str) -> None:
        for tracker in self._trackers:
            tracker.status = status

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.end()


class _Tracker:
    """One logger, whose errors and hangs become notices."""

    def __init__(self, key: str, node: dict[str, Any], job: Job, notices: Notices) -> None:
        self._key, self._node, self._job, self._notices = key, node, job, notices
        self._make = import_target(key, node["_target_"])
        if not (isinstance(self._make, type) and hasattr(self._make, "log_metrics")):
            raise Refusal(f"{key}._target_ must be the class of one of Lightning's loggers.")
        self._kind = kind_of(self._make)
        if (client := self._kind.client) and not importlib.util.find_spec(client):
            raise Refusal(f"{key} needs the package {client}. Run pip install {client}.")
        self._logger: Any = None
        self._is_tried = self._is_new = False
        self._failures, self._thread = 0, threading.Thread()
        # The watch for hangs must not take the wait for one.
        self._seconds = min(SECONDS_TO_WAIT, (job.config.train.stall_seconds or math.inf) / 4)
        self.status = "failed"  # until the run ends in another way

    def open(self) -> Any:
        if not self._is_tried:
            self._is_tried = True
            self._logger = self._call(self._build)
            if self._logger is None:
                self._notices.add(
                    f"{self._key} is left out of this attempt: it could not start, and is tried "
                    "again if the run is continued"
                )
            else:  # a Lightning module or callback may call these itself
                for name in ("log_metrics", "log_hyperparams", "log_image", "log_text"):
                    if method := getattr(self._logger, name, None):
                        vars(self._logger)[name] = partial(self._call, method)
        return self._logger

    def begin(self) -> None:
        if self.open():
            # The shown config has references in place of values from the environment.
            config = config_to_dict(self._job.shown)
            self._call(self._kind.begin, self._logger, self._job.folder, config, self._is_new)

    def log(self, step: int, values: dict[str, Any]) -> None:
        if self._logger is None:
            return
        if numbers := only_numbers(values):
            self._call(self._kind.log_numbers, self._logger, numbers, step)
        for name in values.keys() - numbers.keys():
            media = as_text_or_picture(values[name])
            if self._call(self._kind.log_media, self._logger, name, media, step) is False:
                self._notices.add(
                    f"{self._key} gets only numbers; text and images go to TensorBoard"
                )

    def end(self) -> None:
        if self._logger is not None:
            self._failures = min(self._failures, _MOST_FAILURES - 1)  # its run must be closed
            self._call(self._kind.end, self._logger, self.status)
            self._logger = None

    def _build(self) -> Any:
        """Build the logger for the tracker's run of earlier attempts, or else for a new one."""
        folder, ids = self._job.folder, {}
        with suppress(FileNotFoundError):
            ids = json.loads((folder / _IDS).read_text())
        entry = f"{self._key}: {self._make.__name__}"
        self._is_new, group = entry not in ids, folder.parent.name if self._job.in_sweep else None
        has_save_dir = self._node.get("save_dir") is not None
        run = RunNames(folder.resolve(), folder.name, group, ids.get(entry), has_save_dir)
        supplied = self._kind.arguments(self._make, run).items()
        missing = {
            name: v for name, v in supplied if v is not None and self._node.get(name) is None
        }
        logger = build(self._key, self._node | missing)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Experiment logs directory")
            logger.experiment  # noqa: B018  # this makes the tracker's run
        with replacing(folder / _IDS) as file:
            file.write(json.dumps(ids | {entry: logger.version}).encode())
        if group:
            self._kind.join_group(logger, group)
        return logger

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Return the function's result, or None if it fails or hangs.

        It runs in a thread only so that it can be left behind. Training waits meanwhile, since a
        client that drew random numbers beside it would change what it learns.
        """
        if threading.current_thread() is self._thread:
            return function(*arguments, **options)
        if self._failures >= _MOST_FAILURES or self._thread.is_alive():
            return None
        outcome: dict[str, Any] = {}

        def run() -> None:
            try:
                outcome["result"] = function(*arguments, **options)
            except Exception as error:
                outcome["problem"] = f"has failed ({type(error).__name__}: {str(error)[:200]})"

        states, self._thread = generator_states(), threading.Thread(target=run, daemon=True)
        self._thread.start()
        self._thread.join(self._seconds)
        set_generator_states(states)
        if "result" in outcome:
            self._failures = 0
            return outcome["result"]
        self._failures += 1
        problem = outcome.get("problem", f"has not answered for {self._seconds:g} s")
        if self._failures == 1:
            self._notices.add(f"{self._key} {problem}; the run goes on, and keeps all its own logs")
        elif self._failures == _MOST_FAILURES:
            self._notices.add(
                f"{self._key} gets nothing more from this attempt, since it has failed several "
                "times in a row"
            )
        return None
