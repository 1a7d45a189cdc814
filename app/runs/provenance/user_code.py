"""Finds the user's modules that a job is made of, without importing them or torch.

They are the modules of the config's targets, and all that those import. Imports are found in the
source text, so the answer is the same in a notebook, in a rank and before a job is submitted.
Whatever is installed in site-packages counts as a library, and is left out.
"""

import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from app.config.job import Job
from app.config.schema import FREE_FORM, Config, targets_in
from app.config.scripts import NOTEBOOK
from app.errors import Refusal
from app.runs.provenance.code_copies import Source, Sources, module_at
from app.runs.provenance.stored_code import NOT_THE_USERS, is_library_path, stored_file, top_package

# A regular expression, because parsing a large project with `ast` would take a second.
_IMPORT = re.compile(
    rb"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]*(\([^)]*\)|[ \t](?:.*\\\r?\n)*.*)", re.M
)

# The modules that were imported before the command began.
_imported_before_command = set(sys.modules)
# The modules that each job has imported while it ran, as by a computed name. They are remembered
# because a repeat of the job in this process would not import them again.
_found_by_running: dict[frozenset[str], set[str]] = {}
# Each imported module's spec and source, since its file may be edited while the old code runs on.
_as_imported: dict[str, tuple[Any, bytes]] = {}


def begin_command() -> None:
    """Mark all modules imported so far as the caller's, so that they do not count as a job's."""
    global _imported_before_command
    _imported_before_command = set(sys.modules)


def named_modules(config: Config) -> set[str]:
    """Return the config's `imports` and `_target_`s, each of which begins with a module's name."""
    unused = [] if config.mode == "train" else ["callbacks", "logger"]
    parts = [getattr(config, name) for name in FREE_FORM if name not in unused]
    return {*config.imports, *targets_in(parts)}


def note_job(job: Job) -> frozenset[str]:
    """Return the names of the modules that a job's config refers to, and remember them.

    One process may run several jobs of a sweep. `sources_of` uses the remembered names to keep one
    job's modules out of the code that is stored with another.
    """
    names = frozenset(named_modules(job.config) | set(job.definitions.modules))
    _found_by_running.setdefault(names, set())
    return names


def sources_of(job: Job, has_run: bool = False) -> Sources:
    """Return the source files of the user's modules that the job is made of.

    With `has_run`, add the modules that this process has imported for the job in ways that no
    import statement shows.
    """
    names = note_job(job)
    found = _found_by_running[names]
    if has_run:
        # One process may run a sweep's jobs in turn, so leave out the modules of the others.
        others = set().union(*_found_by_running.keys() - {names})
        of_others = set(map(module_at, reachable(others, job.workdir)))
        found |= sys.modules.keys() - _imported_before_command - of_others
    if script := script_source(job.config.script, job.workdir):
        # As under `python`, a script's imports are found beside it.
        imported = [*names, *found, *_imports_in(script.content, "")]
        return reachable(imported, script.original.parent) | {script.original.name: script}
    sources = reachable([*names, *found], job.workdir)
    if job.definitions.source:
        content = job.definitions.source.encode()
        sources["__main__.py"] = Source(Path("__main__.py"), content, job.definitions.script)
    return sources


def script_source(script: str | None, workdir: Path) -> Source | None:
    """Read the file of the key `script`, or its stored copy if that is in use.

    Return None if there is no such file, as for a notebook.
    """
    if script in (None, NOTEBOOK):
        return None
    original = workdir / str(script)
    stored = stored_file(module_at(original.name))
    # A sweep's copy may hold another script of this name.
    if stored and (stored[1] == original or not stored[1].exists()):
        return Source(original, stored[0].read_bytes(), stored[0])
    try:
        return Source(original, original.read_bytes(), original)
    except OSError as error:
        raise Refusal(f"cannot read script={script}: {error.strerror}. Check the path.") from None


def reachable(names: Iterable[str], workdir: Path) -> Sources:
    """Return the sources of the user's modules among `names`, and of those that they import."""
    sources: Sources = {}
    waiting, seen, modules = list(names), set(), Modules(workdir)
    while waiting:
        name = waiting.pop()
        if name in seen or not modules.is_the_users(top_package(name)):
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])  # importing a module runs its packages
        if found := modules.find(name):
            file, original = found
            is_package = file.name == "__init__.py"
            source = Source(original, _content(name, file), file)
            sources[name.replace(".", "/") + ("/__init__.py" if is_package else ".py")] = source
            waiting += _imports_in(source.content, name if is_package else name.rpartition(".")[0])
    return dict(sorted(sources.items()))


class Modules:
    """Finds the user's modules as an import from the working directory would."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = str(workdir)
        self._locations: dict[str, list[Path]] = {}

    def is_the_users(self, top: str) -> bool:
        """Return whether a top-level module or package exists and is the user's own code."""
        if top not in self._locations:
            is_excluded = not top or top in NOT_THE_USERS
            self._locations[top] = [] if is_excluded else self._locate(top)
        return bool(self._locations[top])

    def find(self, name: str) -> tuple[Path, Path] | None:
        """Return the file that a module is read from and its original, or None if there is none.

        The two differ only if the module comes from stored code.
        """
        if stored := stored_file(name):
            return stored
        top = top_package(name)
        if not self.is_the_users(top):
            return None
        rest = name.removeprefix(top).split(".")
        for location in self._locations[top]:
            path = location.joinpath(*rest)
            for file in (path / "__init__.py", path.with_name(f"{path.name}.py")):
                if file.is_file():
                    return file, file
        return None

    def _locate(self, top: str) -> list[Path]:
        """Return a package's folders, or a module's file without its suffix. Skip libraries."""
        spec, before = None, list(sys.path)
        if self._workdir not in sys.path:
            sys.path.insert(0, self._workdir)
        try:
            with suppress(ImportError, ValueError, AttributeError):  # a module made up in memory
                spec = importlib.util.find_spec(top)
            if spec is None or spec.name != top:  # an alias, as multiprocessing's __mp_main__ is
                return []
            locations = list(spec.submodule_search_locations or [])
        finally:
            sys.path[:] = before
        if not locations and (spec.origin or "").endswith(".py"):
            locations = [str(spec.origin).removesuffix(".py")]
        elif not locations and spec.loader is None:  # a folder that only the stored code still has
            locations = [f"{self._workdir}/{top.replace('.', '/')}"]
        return [
            Path(location).absolute()
            for location in locations
            if not is_library_path(f"{location}/")
        ]


def _content(name: str, file: Path) -> bytes:
    """Return a module's source. For an imported module, keep returning what was read first."""
    spec = getattr(sys.modules.get(name), "__spec__", None)  # a reload makes a new spec
    if spec is None:
        return file.read_bytes()
    if name not in _as_imported or _as_imported[name][0] is not spec:
        _as_imported[name] = spec, file.read_bytes()
    return _as_imported[name][1]


def _imports_in(content: bytes, package: str) -> Iterator[str]:
    """Yield the absolute names that the import statements in a source file may refer to.

    `from a import b` yields both `a` and `a.b`, since `b` may be a module.
    """
    for origin, names in _IMPORT.findall(content.removeprefix(b"\xef\xbb\xbf")):
        items = re.findall(r"(?:^|[(,])[\s\\]*([\w.]+)", re.sub("#.*", "", names.decode("latin1")))
        if not origin:
            yield from (item for item in items if not item.startswith("."))
            continue
        with suppress(ImportError):  # more dots than there are packages
            module = importlib.util.resolve_name(origin.decode(), package)
            yield from [module, *(f"{module}.{item}" for item in items)]
