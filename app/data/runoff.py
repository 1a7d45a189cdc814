"""Serve CAMELS-US as windows of daily weather, each with the streamflow of its last day."""

import datetime
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.data.camels import DAY, WEATHER, Basin, Camels
from app.errors import Refusal

Period = tuple[np.datetime64, np.datetime64]  # its first and last day


class Runoff:
    """Holds one dataset for each given period. `predict_period` defaults to `test_period`."""

    def __init__(
        self,
        root: str,
        train_period: Sequence[str],
        val_period: Sequence[str] | None = None,
        test_period: Sequence[str] | None = None,
        basins: Sequence[str | int] | None = None,
        forcing: str = "maurer_extended",
        window: int = 365,
        sampler: Callable[..., Any] | None = None,
        predict_period: Sequence[str] | None = None,
    ) -> None:
        if window < 1:
            raise Refusal(f"data.window={window} is out of range. Make it 1 or more.")
        periods = _parse_periods({"train": train_period, "val": val_period, "test": test_period})
        if predict_period or test_period:  # parsed apart, since it may overlap the others
            periods |= _parse_periods({"predict": predict_period or test_period})
        camels = Camels(Path(root).expanduser(), forcing)
        names = _basin_ids(basins) if basins else camels.basins()
        self.notices = []
        if not basins and (left_out := camels.incomplete()):
            shown = ", ".join(left_out[:5])
            if len(left_out) > 5:
                shown += ", ..."
            self.notices.append(f"basins that lack a weather or flow file are left out: {shown}")
        if not names:
            raise Refusal(f"no basin in {root} has both weather and flow. Check data.root.")
        series = Series(camels, names, periods, window)
        self.train, self.val, self.test = (
            Windows(series, periods[name]) if name in periods else None
            for name in ("train", "val", "test")
        )
        self.predict = None
        if "predict" in periods:
            self.predict = Windows(series, periods["predict"], only_observed=False)
        self.sampler = sampler


class Series:
    """The weather and flow of all basins over one range of days, shared by all splits.

    The weather is standardised with the statistics of the training period.
    """

    def __init__(
        self, camels: Camels, names: list[str], periods: dict[str, Period], window: int
    ) -> None:
        self.names, self.window = names, window
        self.first_day = min(first for first, _ in periods.values()) - (window - 1) * DAY
        last_day = max(last for _, last in periods.values())
        days = int((last_day - self.first_day).astype(int)) + 1
        self.weather = np.empty((len(names), days, len(WEATHER)), np.float32)
        self.flow = np.empty((len(names), days), np.float32)
        for number, name in enumerate(names):
            self.weather[number], self.flow[number] = _select_days(
                camels.read(name), self.first_day, days
            )

        training = self.span(periods["train"])
        weather, flow = self.weather[:, training], self.flow[:, training]
        for name, of_basin in zip(names, flow, strict=True):
            if len(np.unique(of_basin[~np.isnan(of_basin)])) < 2:
                raise Refusal(
                    f"basin {name} has no observed flow that varies within data.train_period. "
                    "Choose another period, or list the other basins in data.basins."
                )
        mean, spread = weather.mean((0, 1), np.float64), weather.std((0, 1), np.float64)
        self.weather -= mean
        self.weather /= np.where(spread > 0, spread, 1)
        # Scaled for each basin, the squared error weighs all basins alike, as their mean NSE does.
        self.flow_mean, self.flow_spread = np.nanmean(flow, axis=1), np.nanstd(flow, axis=1)

    def span(self, period: Period) -> slice:
        """Return the slice of the day axis that the period covers."""
        first, last = (int((day - self.first_day).astype(int)) for day in period)
        return slice(first, last + 1)


class Windows:
    """A dataset with one sample for each basin and day of a period.

    With `only_observed`, days without an observed flow are left out, so they carry no weight.
    """

    def __init__(self, series: Series, period: Period, only_observed: bool = True) -> None:
        self.basins, self.features = len(series.names), len(WEATHER)
        self._series, self._span = series, series.span(period)
        self._observed = np.flatnonzero(~np.isnan(series.flow[:, self._span]) | (not only_observed))
        self._views = np.lib.stride_tricks.sliding_window_view(series.weather, series.window, 1)
        self._gauges = np.array([int(name) for name in series.names])

    def __len__(self) -> int:
        return len(self._observed)

    def get_batch(self, indices: Tensor, seeds: Tensor) -> dict[str, Tensor]:
        series, span = self._series, self._span
        basin, day = np.divmod(self._observed[indices.numpy()], span.stop - span.start)
        day += span.start
        batch = {
            "weather": self._views[basin, day - (series.window - 1)].transpose(0, 2, 1),
            "basin": basin,
            "flow": series.flow[basin, day],
            "flow_mean": series.flow_mean[basin],
            "flow_spread": series.flow_spread[basin],
            "gauge": self._gauges[basin],
            "day": (series.first_day + day * DAY).astype(np.int64),  # days since 1970
        }
        return {name: torch.from_numpy(np.ascontiguousarray(a)) for name, a in batch.items()}


def _select_days(
    basin: Basin, first_day: np.datetime64, days: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the basin's weather and flow for `days` days from `first_day`."""
    start = int((first_day - basin.first_day).astype(int))
    if start < 0 or start + days > len(basin.weather):
        raise Refusal(
            f"{basin.source} runs from {basin.first_day} to "
            f"{basin.first_day + (len(basin.weather) - 1) * DAY}, but the periods and their "
            f"windows need {first_day} to {first_day + (days - 1) * DAY}. Change "
            "data.train_period, data.val_period, data.test_period or data.predict_period."
        )
    return basin.weather[start : start + days], basin.flow[start : start + days]


def _basin_ids(basins: Sequence[str | int]) -> list[str]:
    listed = [basins] if isinstance(basins, str | int) else basins
    names = [str(basin) for basin in listed]
    for name in names:
        if len(name) < 8:
            raise Refusal(
                f"data.basins has {name}, and a basin's id has 8 digits. In YAML put ids in "
                "quotes, as a leading 0 makes them octal numbers."
            )
    return sorted(set(names))


def _parse_periods(given: dict[str, Sequence[str] | None]) -> dict[str, Period]:
    """Parse each split's first and last day, and refuse periods that overlap."""
    periods: dict[str, Period] = {}
    for name, days in given.items():
        if days is None and name != "train":
            continue
        try:
            first, last = (np.datetime64(datetime.date.fromisoformat(str(d))) for d in days or ())
        except (ValueError, TypeError):
            raise Refusal(
                f"data.{name}_period={days} is not two dates. Give them as [1999-10-01,2006-09-30]."
            ) from None
        if last < first:
            raise Refusal(f"data.{name}_period ends before it begins. Swap its dates.")
        for other, (begins, ends) in periods.items():
            if first <= ends and begins <= last:
                raise Refusal(f"data.{name}_period overlaps data.{other}_period. Keep them apart.")
        periods[name] = first, last
    return periods
