"""Decides which settings mode=tune times, and which of them it recommends."""

import math
import statistics
from dataclasses import dataclass, replace
from typing import Any

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.errors import Failure
from app.runs.monitoring.stopwatch import Timing
from app.tuning.sizes import largest_micro_batch
from app.tuning.trials import OUT_OF_MEMORY, NotTimed, Trials
from app.tuning.workers import fewest_workers

_MIN_NOISE = 0.05
_REPEATS = 3

Settings = dict[str, Any]  # by dotted config key, such as "dataloader.num_workers"


@dataclass
class Row:
    """One row of the table that mode=tune prints, and stores under `trials` in its result."""

    kind: str  # "execution", "evaluation", "rounding" or "experiment"
    overrides: list[str]
    samples_per_second: float | None = None
    data_wait_fraction: float | None = None
    gain: float | None = None  # the relative speed-up over the best settings before this trial
    note: str = ""


class Search:
    """Tunes one setting at a time, each on top of the settings chosen before it.

    Every rank must make the same calls, and all ranks choose the same settings.
    """

    def __init__(self, config: Config, trials: Trials, runtime: Runtime) -> None:
        self._given, self._trials, self._runtime = config, trials, runtime
        self._ranks = runtime.ranks.size
        self.chosen: Settings = {}
        self.rows: list[Row] = []
        self.noise = _MIN_NOISE  # a relative gain up to this may be chance
        # Samples per second with the chosen settings: in evaluation (True) and in training (False).
        self._speeds: dict[bool, float] = {}

    @property
    def config(self) -> Config:
        """The given config with the settings chosen so far."""
        return _with_settings(self._given, self.chosen)

    def ensure_it_runs(self) -> None:
        """Make sure that the given settings run, in smaller micro-batches if need be."""
        try:
            self._trials.time(self._given, needed=True)
            return
        except NotTimed as reason:
            self.rows.append(Row("execution", [], note=str(reason)))
        # Not in the `except` block, where the traceback still holds the failed model's memory.
        self._trials.discard_model()
        limit = max(1, self._given.micro_batch_size(self._ranks) - 1)
        fitting = largest_micro_batch(self._given, self._runtime, self._trials.splits, limit)
        self.chosen["dataloader.micro_batch_size"] = fitting
        try:
            self._trials.time(self.config, needed=True)
        except NotTimed:
            raise Failure(
                f"error: {OUT_OF_MEMORY} even at dataloader.micro_batch_size={fitting}. Try "
                "precision=bf16-mixed, strategy=fsdp on several GPUs, or a smaller model."
            ) from None

    def tune_training(self) -> None:
        """Choose the `dataloader` settings that train fastest and keep each step's samples."""
        self._time_baseline("execution")
        self._choose_workers()
        loading = self.config.dataloader
        if loading.workers:
            self._choose("dataloader.prefetch_factor", {1, 2, 4, 8} - {loading.prefetch_factor})
        if self._runtime.device.type == "cuda":
            self._choose("dataloader.pin_memory", {not loading.pin_memory})
        else:
            self.rows.append(Row("execution", ["dataloader.pin_memory"], note="acts only on a GPU"))
        is_global = self._runtime.batch_norm.is_global  # smaller micro-batches gain nothing then
        if not (self.config.exact or is_global or self._trials.splits.batch_sampler_epochs):
            now, batch = self.config.micro_batch_size(self._ranks), loading.batch_size
            share = math.ceil(batch / self._ranks)
            sizes = {math.ceil(share / passes) for passes in (1, 2, 4)} | {min(share, 2 * now)}
            # Batch norm needs two samples in every micro-batch.
            sizes = {size for size in sizes if batch // math.ceil(batch / size) > 1}
            self._choose("dataloader.micro_batch_size", sizes - {now})
        if self.chosen:
            self._time_baseline("execution")

    def tune_evaluation(self) -> None:
        """Choose the fastest evaluation batch size, if the data has a split to score."""
        count = self._trials.splits.largest_scored()
        if count and self._time_baseline("evaluation"):
            now, most = self.config.eval_batch_size(self._ranks), math.ceil(count / self._ranks)
            sizes = {min(most, size) for size in (math.ceil(now / 2), 2 * now, 4 * now, 16 * now)}
            self._choose("dataloader.eval_batch_size", sizes - {min(most, now)}, "evaluation")

    def time_other_choices(self) -> None:
        """Time settings that change the rounding or the experiment, but never recommend them."""
        config, on_gpu = self.config, self._runtime.device.type == "cuda"
        size, most = config.dataloader.batch_size, self._trials.splits.train_size or math.inf
        for other in (size // 2, 2 * size, 4 * size):
            if 2 * self._ranks <= other <= most and not self._trials.splits.batch_sampler_epochs:
                self._try({"dataloader.batch_size": other}, "experiment")
        self._try({"channels_last": not config.channels_last}, "rounding")
        if not config.exact:
            is_fast = config.cudnn_mode() == "fast"
            self._try({"cudnn": "deterministic" if is_fast else "fast"}, "rounding")
        precisions = ["32-true", "tf32", "bf16-mixed", "16-mixed"]
        if not on_gpu:
            precisions.remove("tf32")
        for name in precisions:
            if name != config.precision.name:
                self._try({"precision": name}, "rounding")
        self._try({"compile": not config.compile}, "rounding")

    def _time_baseline(self, kind: str) -> bool:
        """Time the chosen settings a few times, and return whether any timing succeeded.

        The spread of these timings shows how noisy this machine is.
        """
        row = Row(kind, as_overrides(self.chosen) if kind == "execution" else [])
        self.rows.append(row)
        timings: list[Timing] = []
        try:
            while len(timings) < _REPEATS:
                # Every gain is relative to the very first timing, so that one ignores the budget.
                needed = not self._speeds and not timings
                timings.append(self._trials.time(self.config, kind == "evaluation", needed))
        except NotTimed as reason:
            row.note = "" if timings else str(reason)
        if speeds := [timing.samples_per_second for timing in timings]:
            row.samples_per_second = median_speed = statistics.median(speeds)
            row.data_wait_fraction = statistics.median(t.wait_fraction for t in timings)
            self._speeds[kind == "evaluation"] = median_speed
            self.noise = max(self.noise, (max(speeds) - min(speeds)) / median_speed / 2)
        return bool(timings)

    def _choose_workers(self) -> None:
        key = "dataloader.num_workers"
        rows: dict[int, Row] = {}

        def measure(count: int) -> Timing:
            if count in rows:
                self.rows.remove(rows[count])  # the table shows only the latest timing of a count
            rows[count], timing = self._try({key: count}, "execution")
            if timing is None:
                raise NotTimed
            return timing

        try:
            count = fewest_workers(measure, self._runtime)
        except NotTimed:
            count = max(rows, key=lambda count: rows[count].samples_per_second or 0)
        if count == 0 and len(rows) == 1:
            self._try({key: 1}, "execution")  # to show that workers do not help
        if count != self.config.dataloader.workers:
            self._adopt_if_faster(rows[count], {key: count})

    def _choose(self, key: str, values: set[Any], kind: str = "execution") -> None:
        """Time each value of a key, and adopt the fastest if it gains more than the noise."""
        tried = [(self._try({key: value}, kind)[0], {key: value}) for value in sorted(values)]
        if tried:
            self._adopt_if_faster(*max(tried, key=lambda pair: pair[0].samples_per_second or 0))

    def _adopt_if_faster(self, row: Row, settings: Settings) -> None:
        """Add the settings to `chosen` if their gain is more than noise.

        Unless the gain is very large, the old and the new settings are timed in turn a few more
        times, and the new ones must win every time.
        """
        if (row.gain or 0) <= self.noise:
            return
        evaluating, challenger = row.kind == "evaluation", _with_settings(self.config, settings)
        is_far_beyond_noise = (row.gain or 0) > max(1, 5 * self.noise)
        repeats = 0 if is_far_beyond_noise else _REPEATS
        speeds = []
        try:
            for _ in range(repeats):
                before = self._trials.time(self.config, evaluating).samples_per_second
                speeds.append(self._trials.time(challenger, evaluating).samples_per_second)
                if speeds[-1] <= before * (1 + self.noise):
                    row.note = "its gain did not repeat"
                    return
        except NotTimed as reason:
            row.note = f"unconfirmed: {reason}"
            return
        row.note = "recommended"
        self.chosen |= settings
        self._speeds[evaluating] = statistics.median([row.samples_per_second or 0, *speeds])

    def _try(self, settings: Settings, kind: str) -> tuple[Row, Timing | None]:
        """Time the settings on top of the chosen ones, and add a row to the table."""
        row, evaluating = Row(kind, as_overrides(settings)), kind == "evaluation"
        self.rows.append(row)
        try:
            timing = self._trials.time(_with_settings(self.config, settings), evaluating)
        except NotTimed as reason:
            row.note = str(reason)
            return row, None
        row.samples_per_second = timing.samples_per_second
        row.data_wait_fraction = timing.wait_fraction
        row.gain = timing.samples_per_second / self._speeds[evaluating] - 1
        if abs(row.gain) <= self.noise:
            row.note = "within the noise"
        return row, timing


def _with_settings(config: Config, settings: Settings) -> Config:
    for key, value in settings.items():
        if key.startswith("dataloader."):
            config = config.with_dataloader(**{key.removeprefix("dataloader."): value})
        elif key in ("precision", "cudnn"):
            config = replace(config, **{key: replace(getattr(config, key), name=value)})
        else:
            config = replace(config, **{key: value})
    return config


def as_overrides(settings: Settings) -> list[str]:
    """Return the settings as `key=value` overrides for the command line."""
    return [f"{key}={str(value).lower()}" for key, value in settings.items()]
