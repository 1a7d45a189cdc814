"""Find the config keys that vary among runs, and check those that are averaged over."""

import re
from collections.abc import Sequence
from typing import Any

from app.errors import Refusal, join_names
from app.reports.runs import Run

# A sweeper sets this key for each job that it drops. It only says how far the job got, and so
# never counts as swept.
STOP_AT = "train.stop_at"


def setting(run: Run, key: str) -> Any:
    """Return a key's value in the run. For a config group, return the option that was chosen."""
    for name in (key, f"{key}.name"):
        if name in run.settings:
            return run.settings[name]
    return run.overrides.get(key, "")


def as_text(value: Any) -> str:
    """Format a value as it would be typed in an override."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def setting_texts(run: Run, keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(as_text(setting(run, key)) for key in keys)


def natural_sort_key(label: str) -> list[tuple[float, str]]:
    """Return a sort key under which 32 comes before 128, and 0.003 before 0.01."""
    parts = re.split(r"([0-9]+\.?[0-9]*(?:e-?[0-9]+)?)", label)
    return [(float(part), "") if place % 2 else (0, part) for place, part in enumerate(parts)]


def varying_keys(runs: list[Run]) -> list[str]:
    """Return the config groups and the keys that differ among the runs.

    A key is left out if its value only follows from the option chosen in a group.
    """
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    typed = dict.fromkeys(key for run in runs for key in run.overrides)
    groups = [
        key
        for key in typed
        if key not in keys
        and len(set(_column(runs, key))) > 1
        # A resumed run has its parent's choices, but not their names.
        and all(setting(run, key) or not run.settings["resume"] for run in runs)
    ]

    def follows_from(group: str, key: str) -> bool:
        """Return whether the option chosen in `group` alone decides the value of `key`."""
        sets_it = key.startswith(f"{group}.") or group in ("experiment", "debug")
        pairs = set(zip(_column(runs, group), _column(runs, key), strict=True))
        return sets_it and key not in typed and len(pairs) == len(set(_column(runs, group)))

    return groups + [
        key
        for key in keys
        if key != "name"
        and len(set(_column(runs, key))) > 1
        and any(setting(run, key) != setting(runs[0], key) for run in runs)  # 1800 is 1800.0
        and not any(follows_from(group, key) for group in groups)
    ]


def swept_keys(runs: list[Run], varying: list[str], over: Sequence[str]) -> list[str]:
    """Return the varying keys, without `train.stop_at` and those that only repeat another.

    For example, `data.val.fold: ${data.fold}` only repeats `data.fold`.
    """
    typed = {key for run in runs for key in run.overrides}
    sources = [key for key in varying if key in typed or key in over]

    def repeats(key: str, source: str) -> bool:
        # A stored config is resolved, so a reference can be recognised only by its value.
        pairs = set(zip(_column(runs, source), _column(runs, key), strict=True))
        is_text = all(isinstance(setting(run, key), str) for run in runs)
        is_within = all(a == b or (is_text and a and a in b) for a, b in pairs)
        return is_within and len(pairs) == len(dict(pairs))

    return [
        key
        for key in varying
        if key != STOP_AT and (key in sources or not any(repeats(key, s) for s in sources))
    ]


def check_over(over: Sequence[str], runs: list[Run], swept: list[str]) -> None:
    """Refuse to average over a key that is not swept, and say why."""
    key = next((key for key in over if key not in swept), None)
    if key is None:
        return
    values = set(_column(runs, key))
    if values <= {""}:
        problem = "no run has this key"
    elif len(values) == 1:
        problem = f"it does not vary, and is {values.pop()} in every run"
    else:
        problem = "it is not one of the swept keys"
    choice = (
        f"These keys vary: {join_names(swept)}." if swept else "No key varies among these runs."
    )
    raise Refusal(f"cannot average over {key}: {problem}. {choice}")


def _column(runs: list[Run], key: str) -> list[str]:
    """Return the key's value in each run, as text."""
    return [as_text(setting(run, key)) for run in runs]
