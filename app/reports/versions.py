"""Sort runs into versions, so that runs made with different code or data are not averaged."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from pathlib import Path

from app.config.kinds import is_under
from app.reports.runs import Run
from app.runs.provenance.origin import differing, join_names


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
    for what, names in found.items():
        mixed = [run.label for run in (a, b) if len(getattr(run, what)) > 1]
        is_same_mix = getattr(a, what) == getattr(b, what) if what in alike else len(mixed) == 2
        if mixed and not is_same_mix:
            names.append(f"it changed during {' and '.join(mixed)}")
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


@dataclass
class _Version:
    """A set of runs between which nothing was edited.

    For each similarity key, the first run that has it stands for all the later ones.
    """

    first: dict[Hashable, _Member] = field(default_factory=dict)

    def add(self, member: _Member) -> None:
        for key in member.similarity_keys():
            self.first.setdefault(key, member)

    def conflicts_with(self, new: _Member) -> list[str]:
        """Return notes on why `new` does not belong to this version, or [] if it does."""
        peers = (self.first[key] for key in new.similarity_keys() if key in self.first)
        for old in {peer.run.label: peer for peer in peers}.values():
            alike = [what for what, recipe in new.recipes.items() if old.recipes[what] == recipe]
            if found := code_and_data_differences(old.run, new.run, alike):
                consequence = (
                    "they are not averaged" if old.group == new.group else "they may not compare"
                )
                both = f"{old.run.label} and {new.run.label}"
                return [
                    f"{both} were made with other {what} ({names}), so {consequence}"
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
            versions.append(_Version())
        index = fitting[0] if fitting else len(versions) - 1
        versions[index].add(member)
        numbers[member.run.label] = index + 1

    for member in members:
        if not member.run.origin:
            continue
        conflicts = [version.conflicts_with(member) for version in versions]
        if conflicts and all(conflicts):
            notes += conflicts[-1]
        place(member, [index for index, found in enumerate(conflicts) if not found])
    # A run that has stored no hashes joins the rest of its group, if that has just one version.
    for member in members:
        if member.run.origin:
            continue
        group_versions = [i for i, version in enumerate(versions) if member.group in version.first]
        if group_versions:
            place(member, group_versions if len(group_versions) == 1 else [])
    return (numbers if len(versions) > 1 else {}), notes
