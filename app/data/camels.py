"""Read the files of CAMELS-US (Newman et al. 2015, doi:10.5194/hess-19-209-2015)."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.data.text_files import read_text
from app.errors import Refusal, suggest

WEATHER = ("prcp", "srad", "tmax", "tmin", "vp")
DAY = np.timedelta64(1, "D")
_DATE = ("year", "mnth", "day")
# One cubic foot a second, spread over one square metre, in mm a day.
_MILLIMETRES_A_DAY = 0.3048**3 * 86_400 * 1000


@dataclass(frozen=True)
class Basin:
    source: Path  # the weather file
    first_day: np.datetime64
    weather: NDArray[np.float32]  # a row a day
    flow: NDArray[np.float32]  # on the same days, in mm a day; NaN where it is missing


class Camels:
    """Reads basins from a folder in the data set's own layout, with a subfolder for each region."""

    def __init__(self, root: Path, forcing: str) -> None:
        self._folders = root / "basin_mean_forcing" / forcing, root / "usgs_streamflow"
        forcings = [path.name for path in root.glob("basin_mean_forcing/[!.]*/")]
        if forcings and not self._folders[0].exists():
            raise Refusal(
                f"data.forcing: there is no {self._folders[0]}. {suggest(forcing, forcings)}"
            )
        self._weather = _files_by_basin(self._folders[0], "_forcing_leap.txt")
        self._flow = _files_by_basin(self._folders[1], "_streamflow_qc.txt")

    def basins(self) -> list[str]:
        """Return the ids of the basins that have both a weather file and a flow file."""
        return sorted(self._weather.keys() & self._flow.keys())

    def incomplete(self) -> list[str]:
        """Return the ids of the basins that have only one of the two files."""
        return sorted(self._weather.keys() ^ self._flow.keys())

    def read(self, basin: str) -> Basin:
        for files, folder in zip((self._weather, self._flow), self._folders, strict=True):
            if basin not in files:
                hint = suggest(basin, files) if len(files) < 20 else "Check data.basins."
                raise Refusal(f"basin {basin} has no file in {folder}. {hint}")
        area, days, weather = _read_weather(self._weather[basin])
        gauged, cubic_feet = _read_flow(self._flow[basin])
        flow = np.full(len(days), np.nan, np.float32)
        is_used = (gauged >= days[0]) & (gauged <= days[-1]) & (cubic_feet >= 0)
        flow[(gauged - days[0]).astype(int)[is_used]] = (
            cubic_feet[is_used] * _MILLIMETRES_A_DAY / area
        )
        return Basin(self._weather[basin], days[0], weather.astype(np.float32), flow)


def _files_by_basin(folder: Path, ending: str) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in sorted(folder.rglob(f"[0-9]*{ending}")):
        if (first := found.setdefault(path.name.partition("_")[0], path)) != path:
            raise Refusal(f"{first} and {path} belong to the same basin. Remove one of them.")
    if not found:
        raise Refusal(
            f"{folder} holds no file *{ending}. Set data.root to the folder of CAMELS-US that has "
            "basin_mean_forcing/ and usgs_streamflow/, and data.forcing to a subfolder of "
            "basin_mean_forcing/."
        )
    return found


def _read_weather(path: Path) -> tuple[float, NDArray[Any], NDArray[np.float64]]:
    """Return the basin's area in square metres, the days, and the weather on each day."""
    lines = _numbered_lines(path)
    header = lines[3][1] if len(lines) > 3 else ""
    names = [word.partition("(")[0].lower() for word in header.split()]
    if names[:1] == ["dayl"]:  # three of the data set's Maurer files do not name the date columns
        names[:0] = [*_DATE, "hr"]
    if missing := [name for name in (*_DATE, *WEATHER) if name not in names]:
        raise Refusal(
            f"{path} has no column {missing[0]} in its fourth line. It must begin with the "
            "latitude, the height, the area and the names of the columns, a line each."
        )
    (area,) = _parse_columns(path, lines[2:3], [0], width=1)[0]
    if not area > 0:
        raise Refusal(f"{path}, line {lines[2][0]}: the area is {area}. Give it in square metres.")
    rows = _parse_columns(path, lines[4:], [names.index(n) for n in (*_DATE, *WEATHER)], len(names))
    return area, _consecutive_days(path, lines[4:], rows[:, :3]), rows[:, 3:]


def _read_flow(path: Path) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Return the days, and the flow on each in cubic feet a second."""
    lines = _numbered_lines(path)
    rows = _parse_columns(path, lines, [1, 2, 3, 4], width=None)  # a flag may follow
    return _consecutive_days(path, lines, rows[:, :3]), rows[:, 3]


def _numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Return the file's lines that are not blank, each with its line number."""
    return [(n, line) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]


def _parse_columns(
    path: Path, lines: list[tuple[int, str]], columns: list[int], width: int | None
) -> NDArray[np.float64]:
    """Return these columns of the lines as floats. With `width`, a line must have so many words."""
    rows = []
    for number, line in lines:
        words = line.split()
        try:
            rows.append([float(words[column]) for column in columns])
            # With a value left out, the others would move into its column.
            is_valid = width in (None, len(words)) and math.isfinite(sum(rows[-1]))
        except (ValueError, IndexError):
            is_valid = False
        if not is_valid:
            wanted = f"{width} numbers" if width else "a basin, year, month, day and flow"
            raise Refusal(
                f"{path}, line {number}: expected {wanted} separated by spaces or tabs, but found "
                f"{line.strip()[:80]!r}. Fix that line."
            )
    if not rows:
        raise Refusal(f"{path} holds no days. Restore it.")
    return np.array(rows)


def _consecutive_days(
    path: Path, lines: list[tuple[int, str]], dates: NDArray[np.float64]
) -> NDArray[Any]:
    """Convert rows of (year, month, day) to dates, and refuse gaps and dates out of order."""
    year, month, day = dates.astype(int).T
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days: NDArray[Any] = months.astype("datetime64[D]") + (day - 1) * DAY
    breaks = np.flatnonzero(np.diff(days).astype(int) != 1)
    if len(breaks):
        position = breaks[0]
        fault = (
            "a gap in the dates" if days[position + 1] > days[position] else "dates out of order"
        )
        raise Refusal(
            f"{path}, line {lines[position + 1][0]}: {fault}, as {days[position + 1]} follows "
            f"{days[position]}. Give each day one line; a missing flow is written as -999."
        )
    return days
