"""The search of mode=tune: which settings to time, and which of them to recommend."""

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

_LEAST_NOISE = 0.05
_REPEATS = 3

Settings = dict[str, Any]  # by the key that would be typed


@dataclass
class Row:
    kind: str
    overrides: list[str]
    samples_per_second: float | None = None
    data_wait_fraction: float | None = None
    gain: float | None = None  # over the settings that were the best so far
    note: str = ""


class Search:
    """One setting at a time, each on top of those chosen before it. Alike on every rank."""

    def __init__(self, config: Config, trials: Trials, runtime: Runtime) -> None:
        self._given, self._trials, self._runtime = config, trials, runtime
        self._ranks = runtime.ranks.size
        self.chosen: Settings = {}
        self.rows: list[Row] = []
        self.noise = _LEAST_NOISE
        self._speeds: dict[bool, float] = {}  # with `chosen`, by whether it is of evaluation

    @property
    def config(self) -> Config:
        return _changed(self._given, self.chosen)

    def begin(self) -> None:
        """Make sure that the given settings run, in smaller micro-batches if need be."""
        try:
            self._trials.time(self._given, needed=True)
        except NotTimed as reason:
            self.rows.append(Row("execution", [], note=str(reason)))
            self._fit()

    def execution(self) -> None:
        self._settle("execution")
        self._workers()
        loading = self.config.dataloader
        if loading.workers:
            self._choose("dataloader.prefetch_factor", {1, 2, 4, 8} - {loading.prefetch_factor})
        if self._runtime.device.type == "cuda":
            self._choose("dataloader.pin_memory", {not loading.pin_memory})
        else:
            self.rows.append(Row("execution", ["dataloader.pin_memory"], note="acts only on a GPU"))
        if not (self.config.exact or self._trials.splits.sampled_epochs):
            now, batch = self.config.micro_batch_size(self._ranks), loading.batch_size
            share = math.ceil(batch / self._ranks)
            sizes = {math.ceil(share / passes) for passes in (1, 2, 4)} | {min(share, 2 * now)}
            # Batch norm needs two samples in every piece.
            sizes = {size for size in sizes if batch // math.ceil(batch / size) > 1}
            self._choose("dataloader.micro_batch_size", sizes - {now})
        if self.chosen:
            self._settle("execution")

    def evaluation(self) -> None:
        count = self._trials.splits.largest_scored()
        if count and self._settle("evaluation"):
            now, most = self.config.eval_batch_size(self._ranks), math.ceil(count / self._ranks)
            sizes = {min(most, size) for size in (math.ceil(now / 2), 2 * now, 4 * now, 16 * now)}
            self._choose("dataloader.eval_batch_size", sizes - {min(most, now)}, "evaluation")

    def other_choices(self) -> None:
        config, on_gpu = self.config, self._runtime.device.type == "cuda"
        size, most = config.dataloader.batch_size, self._trials.splits.train_size or math.inf
        for other in (size // 2, 2 * size, 4 * size):
            if 2 * self._ranks <= other <= most and not self._trials.splits.sampled_epochs:
                self._try({"dataloader.batch_size": other}, "experiment")
        self._try({"channels_last": not config.channels_last}, "rounding")
        if not config.exact:
            is_fast = config.cudnn_mode() == "fast"
            self._try({"cudnn": "deterministic" if is_fast else "fast"}, "rounding")
        for name in ["32-true", *["tf32"] * on_gpu, "bf16-mixed", "16-mixed"]:
            if name != config.precision.name:
                self._try({"precision": name}, "rounding")
        self._try({"compile": not config.compile}, "rounding")

    def _fit(self) -> None:
        """The given settings ran out of memory."""
        self._trials.discard_model()
        size = self._given.micro_batch_size(self._ranks)
        fitting = largest_micro_batch(
            self._given, self._runtime, self._trials.splits, size - 1 or 1
        )
        self.chosen["dataloader.micro_batch_size"] = fitting
        try:
            self._trials.time(self.config, needed=True)
        except NotTimed:
            raise Failure(
                f"error: {OUT_OF_MEMORY} even at dataloader.micro_batch_size={fitting}. Try "
                "precision=bf16-mixed, strategy=fsdp on several GPUs, or a smaller model."
            ) from None

    def _settle(self, kind: str) -> bool:
        """Time the chosen settings a few times, which also shows how noisy this machine is."""
        row = Row(kind, as_overrides(self.chosen) if kind == "execution" else [])
        self.rows.append(row)
        timings: list[Timing] = []
        try:
            while len(timings) < _REPEATS:
                is_first = not self._speeds
                timings.append(
                    self._trials.time(self.config, kind == "evaluation", is_first and not timings)
                )
        except NotTimed as reason:
            row.note = "" if timings else str(reason)
        if speeds := [timing.samples_per_second for timing in timings]:
            row.samples_per_second = middle = statistics.median(speeds)
            row.data_wait_fraction = statistics.median(t.wait_fraction for t in timings)
            self._speeds[kind == "evaluation"] = middle
            self.noise = max(self.noise, (max(speeds) - min(speeds)) / middle / 2)
        return bool(timings)

    def _workers(self) -> None:
        key = "dataloader.num_workers"
        rows: dict[int, Row] = {}

        def measure(count: int) -> Timing:
            if count in rows:
                self.rows.remove(rows[count])  # the table shows its later timing
            rows[count], timing = self._try({key: count}, "execution")
            if timing is None:
                raise NotTimed
            return timing

        try:
            count = fewest_workers(measure, self._runtime)
        except NotTimed:
            count = max(rows, key=lambda count: rows[count].samples_per_second or 0)
        if count == 0 and len(rows) == 1:
            self._try({key: 1}, "execution")  # to show that they do not help
        if count != self.config.dataloader.workers:
            self._confirm(rows[count], {key: count})

    def _choose(self, key: str, values: set[Any], kind: str = "execution") -> None:
        tried = [(self._try({key: value}, kind)[0], {key: value}) for value in sorted(values)]
        if tried:
            self._confirm(*max(tried, key=lambda pair: pair[0].samples_per_second or 0))

    def _confirm(self, row: Row, settings: Settings) -> None:
        """Adopt a setting only if it gains more than the noise each time that the two alternate."""
        if (row.gain or 0) <= self.noise:
            return
        evaluating, challenger = row.kind == "evaluation", _changed(self.config, settings)
        speeds = []
        try:
            # A gain far beyond the noise needs no second opinion.
            for _ in range(0 if (row.gain or 0) > max(1, 5 * self.noise) else _REPEATS):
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
        row, evaluating = Row(kind, as_overrides(settings)), kind == "evaluation"
        self.rows.append(row)
        try:
            timing = self._trials.time(_changed(self.config, settings), evaluating)
        except NotTimed as reason:
            row.note = str(reason)
            return row, None
        row.samples_per_second = timing.samples_per_second
        row.data_wait_fraction = timing.wait_fraction
        row.gain = timing.samples_per_second / self._speeds[evaluating] - 1
        row.note = "within the noise" * (abs(row.gain) <= self.noise)
        return row, timing


def _changed(config: Config, settings: Settings) -> Config:
    for key, value in settings.items():
        if key.startswith("dataloader."):
            config = config.with_dataloader(**{key.removeprefix("dataloader."): value})
        elif key in ("precision", "cudnn"):
            config = replace(config, **{key: replace(getattr(config, key), name=value)})
        else:
            config = replace(config, **{key: value})
    return config


def as_overrides(settings: Settings) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in settings.items()]
