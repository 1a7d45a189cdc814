"""Runs that were made with other code or data."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from pathlib import Path

from app.config.kinds import is_under
from app.reports.runs import Run
from app.runs.provenance.origin import differing, listed


def differences(a: Run, b: Run, alike: Collection[str] = ("code", "data")) -> dict[str, str]:
    """What differs, under "code" and "data". A run that has stored no hashes differs from none.

    What is not meant to be `alike` may well use other modules or other samples, as another model
    or another fold does. Of that, only the files that both runs use are compared.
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
        mixed = [run.label for run in (a, b) if getattr(run, what)[1:]]
        is_same_mix = getattr(a, what) == getattr(b, what) if what in alike else len(mixed) == 2
        if mixed and not is_same_mix:
            names.append(f"it changed during {' and '.join(mixed)}")
    return {what: listed(names) for what, names in found.items() if names}


@dataclass
class _Member:
    """A run in its group: the runs that would be averaged, if nothing was edited among them."""

    run: Run
    group: int
    # The settings that choose its code and its data. Runs that agree in these must be alike.
    recipes: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        settings = sorted(self.run.settings.items())
        code = [(k, v) for k, v in settings if k.endswith("_target_") or k == "imports"]
        data = [(k, v) for k, v in settings if is_under(k, ("data", "paths"))]
        self.recipes = {"code": repr((self.group, code)), "data": repr((self.group, data))}

    def ties(self) -> list[Hashable]:
        """What it may have in common with another, from the closest tie to the loosest."""
        origin = self.run.origin
        files = [*origin.code, *origin.data.files] if origin else []
        split = (self.recipes["data"], self.run.settings["seed"])  # a random one follows the seed
        return [split, *self.recipes.items(), self.group, *files]


@dataclass
class _Version:
    """Runs between which nothing was edited. The first with each tie stands for the later ones."""

    first: dict[Hashable, _Member] = field(default_factory=dict)

    def add(self, member: _Member) -> None:
        for tie in member.ties():
            self.first.setdefault(tie, member)

    def objections_to(self, new: _Member) -> list[str]:
        peers = (self.first[tie] for tie in new.ties() if tie in self.first)
        for old in {peer.run.label: peer for peer in peers}.values():
            alike = [what for what, recipe in new.recipes.items() if old.recipes[what] == recipe]
            if found := differences(old.run, new.run, alike):
                so = "they are not averaged" if old.group == new.group else "they may not compare"
                both = f"{old.run.label} and {new.run.label}"
                return [f"{both} were made with other {w} ({n}), so {so}" for w, n in found.items()]
        return []


def tell_apart(groups: list[list[Run]]) -> tuple[dict[str, int], list[str]]:
    """If there are several versions, each run's by its label, and a note on each version.

    The runs of a group differ only in what is averaged over. The oldest version is number 1.
    """
    members = [_Member(run, number) for number, group in enumerate(groups) for run in group]
    members.sort(key=lambda member: member.run.started)
    versions: list[_Version] = []
    numbers, notes = {}, []

    def place(member: _Member, fitting: list[int]) -> None:
        if not fitting:
            versions.append(_Version())
        index = fitting[0] if fitting else len(versions) - 1
        versions[index].add(member)
        numbers[member.run.label] = index + 1

    for member in (member for member in members if member.run.origin):
        objections = [version.objections_to(member) for version in versions]
        if objections and all(objections):
            notes += objections[-1]
        place(member, [index for index, found in enumerate(objections) if not found])
    # A run that has stored no hashes joins the rest of its group, if that has just one version.
    for member in (member for member in members if not member.run.origin):
        if homes := [index for index, each in enumerate(versions) if member.group in each.first]:
            place(member, homes if len(homes) == 1 else [])
    return (numbers if len(versions) > 1 else {}), notes
