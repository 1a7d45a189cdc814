"""Which of the user's modules a job is made of. It needs no torch, and imports none of them.

They are the config's targets and all that those import, by the text of their import statements, so
the answer is the same in a notebook, in a rank and before a job is submitted. What is installed in
site-packages counts as a library.
"""

import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from app.config.job import Job
from app.config.schema import FREE_FORM, Config
from app.runs.provenance.code_copies import Source, Sources, module_at
from app.runs.provenance.stored_code import NOT_THE_USERS, is_of_a_library, stored_file, top_of

# Parsing a large project would take a second.
_IMPORT = re.compile(
    rb"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]*(\([^)]*\)|[ \t](?:.*\\\r?\n)*.*)", re.M
)

_not_of_the_job = set(sys.modules)
# What a job's code has imported by a computed name, for a repeat of it in this process.
_found_by_running: dict[frozenset[str], set[str]] = {}
# A file may be edited while this process still runs what it imported.
_as_imported: dict[str, tuple[Any, bytes]] = {}


def begin_command() -> None:
    """What the process has imported so far is its caller's."""
    global _not_of_the_job
    _not_of_the_job = set(sys.modules)


def named_modules(config: Config) -> set[str]:
    """Dotted names, each of which begins with a module's."""
    unused = [] if config.mode == "train" else ["callbacks"]
    parts = [getattr(config, name) for name in FREE_FORM if name not in unused]
    return {*config.imports, *_targets_in(parts)}


def note_job(job: Job) -> frozenset[str]:
    """Its modules' names, which from now on count for no other job of this process."""
    names = frozenset(named_modules(job.config) | set(job.definitions.modules))
    _found_by_running.setdefault(names, set())
    return names


def sources_of(job: Job, has_run: bool = False) -> Sources:
    """`has_run` adds what this process has imported for the job in ways that no text shows."""
    names = note_job(job)
    found = _found_by_running[names]
    if has_run:
        # One process may run a sweep's jobs in turn.
        others = set().union(*_found_by_running.keys() - {names})
        of_others = set(map(module_at, reachable(others, job.workdir)))
        found |= sys.modules.keys() - _not_of_the_job - of_others
    sources = reachable([*names, *found], job.workdir)
    if job.definitions.source:
        sources["__main__.py"] = Source(Path("__main__.py"), job.definitions.source.encode())
    return sources


def reachable(names: Iterable[str], workdir: Path) -> Sources:
    sources: Sources = {}
    waiting, seen, modules = list(names), set(), Modules(workdir)
    while waiting:
        name = waiting.pop()
        if name in seen or not modules.is_the_users(top_of(name)):
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])  # importing a module runs its packages
        if found := modules.find(name):
            file, original = found
            is_package = file.name == "__init__.py"
            source = Source(original, _content(name, file))
            sources[name.replace(".", "/") + ("/__init__.py" if is_package else ".py")] = source
            waiting += _imports_in(source.content, name if is_package else name.rpartition(".")[0])
    return dict(sorted(sources.items()))


class Modules:
    """Finds modules as an import from the working directory would."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = str(workdir)
        self._tops: dict[str, list[Path]] = {}

    def is_the_users(self, top: str) -> bool:
        if top not in self._tops:
            is_known = not top or top in NOT_THE_USERS
            self._tops[top] = [] if is_known else self._places(top)
        return bool(self._tops[top])

    def find(self, name: str) -> tuple[Path, Path] | None:
        """The file that the module is read from, and the one in which it was written."""
        if stored := stored_file(name):
            return stored
        top = top_of(name)
        rest = name.removeprefix(top).split(".")
        for place in self._tops[top] if self.is_the_users(top) else []:
            path = place.joinpath(*rest)
            for file in (path / "__init__.py", path.with_name(f"{path.name}.py")):
                if file.is_file():
                    return file, file
        return None

    def _places(self, top: str) -> list[Path]:
        """A package's folders, or a module's file without its suffix."""
        spec, before = None, list(sys.path)
        sys.path[:0] = [] if self._workdir in sys.path else [self._workdir]
        try:
            with suppress(ImportError, ValueError, AttributeError):  # a module made up in memory
                spec = importlib.util.find_spec(top)
            if spec is None or spec.name != top:  # an alias, as multiprocessing's __mp_main__ is
                return []
            places = list(spec.submodule_search_locations or [])
        finally:
            sys.path[:] = before
        if not places and (spec.origin or "").endswith(".py"):
            places = [str(spec.origin).removesuffix(".py")]
        elif not places and spec.loader is None:  # a folder that only the stored code still has
            places = [f"{self._workdir}/{top.replace('.', '/')}"]
        return [Path(place).absolute() for place in places if not is_of_a_library(f"{place}/")]


def _content(name: str, file: Path) -> bytes:
    spec = getattr(sys.modules.get(name), "__spec__", None)  # which a reload replaces
    if spec is None:
        return file.read_bytes()
    if _as_imported.get(name, (None,))[0] is not spec:
        _as_imported[name] = spec, file.read_bytes()
    return _as_imported[name][1]


def _imports_in(content: bytes, package: str) -> Iterator[str]:
    for origin, names in _IMPORT.findall(content.removeprefix(b"\xef\xbb\xbf")):
        items = re.findall(r"(?:^|[(,])[\s\\]*([\w.]+)", re.sub("#.*", "", names.decode("latin1")))
        if not origin:
            yield from (item for item in items if not item.startswith("."))
            continue
        with suppress(ImportError):  # more dots than there are packages
            module = importlib.util.resolve_name(origin.decode(), package)
            yield from [module, *(f"{module}.{item}" for item in items)]


def _targets_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("_target_"), str):
        yield value["_target_"]
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _targets_in(part)
