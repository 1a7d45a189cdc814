"""Sort runs into versions of their code and data, and find the runs that are stale.

Runs of different versions are not averaged. A run is stale if its code or data differs from what a
new run would get.
"""

import functools
import hashlib
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from pathlib import Path

from app.config.kinds import is_under
from app.errors import join_names
from app.reports.runs import Run
from app.runs.provenance.data_files import edited_files
from app.runs.provenance.origin import differing


def code_and_data_differences(
    a: Run, b: Run, alike: Collection[str] = ("code", "data")
) -> dict[str, str]:
    """Return the names of what differs between two runs, under the keys "code" and "data".

    `alike` says which of the two should be the same. The other may well use different modules or
    samples, as another model or another fold does, so only the files that both runs use are
    compared there. A run that has stored no hashes differs from no other run.
    """
    if a.origin is None or b.origin is None:
        return {}
    found = {
        "code": [name for name in differing(a.origin.code, b.origin.code) if name != "__main__.py"],
        "data": [Path(path).name for path in differing(a.origin.data.files, b.origin.data.files)],
    }
    if "code" in alike:
        found["code"] = a.origin.code_changes_to(b.origin)
    if "data" in alike:
        has_same_seed = a.settings["seed"] == b.settings["seed"]
        found["data"] = a.origin.data.changes_to(b.origin.data, has_same_seed)
    init, starts = a.settings.get("init"), {a.origin.init, b.origin.init} - {None}
    if init == b.settings.get("init") and len(starts) > 1:
        found["data"].append(f"the weights in init={init}")
    for what, names in found.items():
        mixed = [run.label for run in (a, b) if len(getattr(run, what)) > 1]
        is_same_mix = getattr(a, what) == getattr(b, what) if what in alike else len(mixed) == 2
        if mixed and not is_same_mix:
            names.append(f"it changed during the training of {' and '.join(mixed)}")
    return {what: join_names(names) for what, names in found.items() if names}


@dataclass
class _Member:
    """A run and the number of its group, whose runs are averaged unless code or data was edited."""

    run: Run
    group: int
    # The settings that choose its code and its data. Runs that agree in these must be alike.
    recipes: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        settings = sorted(self.run.settings.items())
        code = [(k, v) for k, v in settings if k.endswith("_target_") or k == "imports"]
        data = [(k, v) for k, v in settings if is_under(k, ("data", "paths"))]
        self.recipes = {"code": repr((self.group, code)), "data": repr((self.group, data))}

    def similarity_keys(self) -> list[Hashable]:
        """Return the keys that this run may share with others, the closest match first."""
        origin = self.run.origin
        files = [*origin.code, *origin.data.files] if origin else []
        # A random split of the data depends on the seed.
        split = (self.recipes["data"], self.run.settings["seed"])
        return [split, *self.recipes.items(), self.group, *files]


# A version is a set of runs between which nothing was edited. For each similarity key, it holds
# the first run that has the key, which stands for all the later ones.
_Version = dict[Hashable, _Member]


def _conflicts(version: _Version, new: _Member) -> list[str]:
    """Return notes on why `new` does not belong to the version, or [] if it does."""
    peers = (version[key] for key in new.similarity_keys() if key in version)
    for old in {peer.run.label: peer for peer in peers}.values():
        alike = [what for what, recipe in new.recipes.items() if old.recipes[what] == recipe]
        if found := code_and_data_differences(old.run, new.run, alike):
            both = f"{old.run.label} and {new.run.label}"
            consequence = "are not averaged" if old.group == new.group else "may not be comparable"
            return [
                f"{both} were made with other {what} ({names}), so they {consequence}"
                for what, names in found.items()
            ]
    return []


def assign_versions(groups: list[list[Run]]) -> tuple[dict[str, int], list[str]]:
    """Return each run's version number by its label, and notes on how the versions differ.

    The runs of a group differ only in the keys that are averaged over. The oldest version is number
    1. If there is only one version, no run gets a number.
    """
    members = [_Member(run, number) for number, group in enumerate(groups) for run in group]
    members.sort(key=lambda member: member.run.started)
    versions: list[_Version] = []
    numbers, notes = {}, []

    def place(member: _Member, fitting: list[int]) -> None:
        """Add the run to the first version in `fitting`, or to a new one if that is empty."""
        if not fitting:
            versions.append({})
        index = fitting[0] if fitting else len(versions) - 1
        for key in member.similarity_keys():
            versions[index].setdefault(key, member)
        numbers[member.run.label] = index + 1

    for member in members:
        if not member.run.origin:
            continue
        conflicts = [_conflicts(version, member) for version in versions]
        if conflicts and all(conflicts):
            notes += conflicts[-1]
        place(member, [index for index, found in enumerate(conflicts) if not found])
    # A run that has stored no hashes joins the rest of its group, if that has just one version.
    for member in members:
        if member.run.origin:
            continue
        group_versions = [i for i, version in enumerate(versions) if member.group in version]
        if group_versions:
            place(member, group_versions if len(group_versions) == 1 else [])
    return (numbers if len(versions) > 1 else {}), notes


def stale_runs(runs: list[Run], versions: dict[str, int]) -> dict[str, str]:
    """Return the reason why each stale run is stale, by its label.

    `versions` gives each run's version of the code and data, as `assign_versions` numbers them.
    """
    current_sha256 = functools.cache(_current_sha256)  # the jobs of a sweep use the same files
    reasons = {
        run.label: reason for run in runs if (reason := _reason_from_files(run, current_sha256))
    }
    # Files do not tell everything: the samples may differ, or the runs come from another machine.
    others = [run for run in runs if run.label in versions and run.label not in reasons]
    if others:
        newest = versions[max(others, key=lambda run: run.started).label]
        for run in others:
            if versions[run.label] != newest:
                reasons[run.label] = f"made with other code or data than version {newest}"
    return reasons


def _reason_from_files(run: Run, current_sha256: Callable[[str], str | None]) -> str:
    """Say how the run's code or data changed during training or since, or "" if neither did."""
    if run.origin is None:
        return ""
    modules = [
        name
        for name, sha256 in run.origin.code.items()
        # The hash of a script or notebook covers only its definitions, so the file's cannot match.
        if name != "__main__.py" and current_sha256(run.origin.paths[name]) not in (None, sha256)
    ]
    edited = {"code": modules, "data": edited_files(run.origin.data)}
    reasons = []
    for what, names in edited.items():
        if names:
            reasons.append(f"the {what} has changed since ({join_names(names)})")
        elif len(getattr(run, what)) > 1:
            reasons.append(f"the {what} changed during training")
    return " and ".join(reasons)


def _current_sha256(path: str) -> str | None:
    """Hash a module's file as origin.json does. Return None if this machine cannot read it."""
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None
