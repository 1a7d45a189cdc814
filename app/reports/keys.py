"""The keys that vary among runs, and those that an average is taken over."""

import re
from collections.abc import Sequence
from typing import Any

from app.errors import Refusal
from app.reports.runs import Run
from app.runs.provenance.origin import listed

# A sweeper sets it for each job that it drops. It says how far a job got, and not what it is.
STOP_AT = "train.stop_at"


def setting(run: Run, key: str) -> Any:
    """A key's value, or the option that was chosen in a group."""
    for name in (key, f"{key}.name"):
        if name in run.settings:
            return run.settings[name]
    return run.overrides.get(key, "")


def text(value: Any) -> str:
    """A value as it is typed in an override."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def texts(run: Run, keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(text(setting(run, key)) for key in keys)


def natural(label: str) -> list[tuple[float, str]]:
    """A sort key under which 32 comes before 128, and 0.003 before 0.01."""
    parts = re.split(r"([0-9]+\.?[0-9]*(?:e-?[0-9]+)?)", label)
    return [(float(part), "") if place % 2 else (0, part) for place, part in enumerate(parts)]


def varying_keys(runs: list[Run]) -> list[str]:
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
        """Choosing another option changes many keys, and the option's name says it all."""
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
    """Without those that only repeat another, as `data.val.fold: ${data.fold}` does."""
    typed = {key for run in runs for key in run.overrides}
    sources = [key for key in varying if key in typed or key in over]

    def repeats(key: str, source: str) -> bool:
        # A stored config is resolved, so a reference can be told only by its value.
        pairs = {(text(setting(run, source)), text(setting(run, key))) for run in runs}
        is_text = all(isinstance(setting(run, key), str) for run in runs)
        is_within = all(a == b or (is_text and a and a in b) for a, b in pairs)
        return is_within and len(pairs) == len(dict(pairs))

    return [
        key
        for key in varying
        if key != STOP_AT and (key in sources or not any(repeats(key, s) for s in sources))
    ]


def check_over(over: Sequence[str], runs: list[Run], swept: list[str]) -> None:
    choice = f"These keys vary: {listed(swept)}." if swept else "No key varies among these runs."
    for key in (key for key in over if key not in swept):
        values = set(_column(runs, key))
        if values <= {""}:
            problem = "no run has this key"
        elif len(values) == 1:
            problem = f"it does not vary, and is {values.pop()} in every run"
        else:
            problem = "it is not one of the swept keys"
        raise Refusal(f"cannot average over {key}: {problem}. {choice}")


def _column(runs: list[Run], key: str) -> list[str]:
    return [text(setting(run, key)) for run in runs]
