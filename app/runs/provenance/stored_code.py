"""Imports the user's modules from a stored copy, as if they were still at their original paths."""

import re
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from app.runs.provenance.code_copies import module_at, originals_of

# Top-level names that never count as the user's code. torch generates the last one in a temporary
# folder.
NOT_THE_USERS = {"app", "samerun", "hydra_plugins", "__main__", "_remote_module_non_scriptable"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"


def top_package(module: str) -> str:
    """Return the name of the module's outermost package.

    `app.models`, `app.tasks`, `app.data` and `app.callbacks` count as packages of their own, since
    people who work in a clone edit them and add to them.
    """
    built_in = re.match(r"app\.(models|tasks|data|callbacks)(?=\.|$)", module)
    return built_in[0] if built_in else module.partition(".")[0]


def is_library_path(path: str) -> bool:
    """Return whether a path lies in the standard library or among the installed packages."""
    return path.startswith(_STANDARD_LIBRARY) or bool(re.search("/(site|dist)-packages/", path))


class _Loader(SourceFileLoader):
    """Loads a module's code from the copy, and its resources from beside the original file."""

    def __init__(self, name: str, stored: Path, apparent_path: Path) -> None:
        super().__init__(name, str(stored))
        self._apparent_path = apparent_path

    def get_resource_reader(self, name: str | None = None) -> Any:
        """Make `importlib.resources` look beside the original file, as `__file__` does."""
        return SourceFileLoader(self.name, str(self._apparent_path)).get_resource_reader(self.name)

    def get_code(self, fullname: str) -> CodeType:
        """Compile the source without a bytecode file, which would be written into the copy."""
        return self.source_to_code(self.get_data(self.path), self.path)


class _Finder:
    """A finder for `sys.meta_path` that serves the modules of one copy."""

    def __init__(self, copy: Path) -> None:
        self.copy, self.originals = copy, originals_of(copy)
        self.files = {
            module_at(name): name
            for name in self.originals
            if name.endswith(".py") and top_package(module_at(name)) not in NOT_THE_USERS
        }
        # The modules that were taken out of `sys.modules` to make way for those of the copy.
        self.displaced: dict[str, ModuleType] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_within_a_library = any(is_library_path(f"{folder}/") for folder in path or [])
        if (
            is_within_a_library
            and not {name.rpartition(".")[0], top_package(name)} & self.files.keys()
        ):
            return None  # a plain folder, such as datasets/, gives way to a package of its name
        if name not in self.files:
            # A folder without __init__.py that only the copy still has becomes an empty package.
            is_a_folder = any(module.startswith(f"{name}.") for module in self.files)
            is_gone = is_a_folder and PathFinder.find_spec(name, path) is None
            return ModuleSpec(name, None, is_package=True) if is_gone else None
        stored, original = self.copy / self.files[name], self.originals[self.files[name]]
        # `__file__` is the original's, so that the module finds what it opens beside itself.
        apparent_path = (
            original if original.parent.exists() else _path_on_this_machine(name, path, stored)
        )
        folders = [str(apparent_path.parent)] if stored.name == "__init__.py" else None
        loader = _Loader(name, stored, apparent_path)
        return spec_from_file_location(
            name, apparent_path, loader=loader, submodule_search_locations=folders
        )

    def take_out_modules(self) -> dict[str, ModuleType]:
        """Remove the user's packages that the copy has from `sys.modules`, and return the modules.

        Namespace packages go too, or `from models import net` would still find the old module.
        """
        tops = set(map(top_package, self.files))
        own: set[str] = set()
        for top in tops & sys.modules.keys():
            module = sys.modules[top]
            file = getattr(module, "__file__", None)
            if (
                file is None  # a namespace package
                or top.startswith("app.")
                or not is_library_path(file)
                or isinstance(getattr(module, "__loader__", None), _Loader)
            ):
                own.add(top)
        own -= set(sys.builtin_module_names)
        for top in own:
            parent, _, child = top.rpartition(".")
            if parent:  # Hydra looks for an attribute before it imports
                vars(sys.modules[parent]).pop(child, None)
        return {
            name: sys.modules.pop(name) for name in list(sys.modules) if top_package(name) in own
        }

    def put_back_displaced(self) -> None:
        sys.modules.update(self.displaced)
        for top in set(map(top_package, self.displaced)):
            parent, _, child = top.rpartition(".")
            if parent:
                setattr(sys.modules[parent], child, self.displaced[top])


def _path_on_this_machine(name: str, path: Sequence[str] | None, stored: Path) -> Path:
    """Return the module's path on this machine, for a run that was brought from another.

    If this machine does not have the module, return its path in the copy.
    """
    spec = PathFinder.find_spec(name, path)
    found = Path(spec.origin) if spec and spec.origin else stored
    return found if found.name == stored.name else stored


_finder: _Finder | None = None


def import_from(copy: Path | None) -> None:
    """Import the user's modules from `copy` from now on.

    With None, give the process back the modules that it had before.
    """
    global _finder
    copy_in_use = _finder.copy if _finder else None
    if copy == copy_in_use:
        return
    if _finder:
        _finder.take_out_modules()
        _finder.put_back_displaced()
        sys.meta_path.remove(_finder)
        _finder = None
    if copy:
        _finder = _Finder(copy)
        _finder.displaced = _finder.take_out_modules()
        sys.meta_path.insert(0, _finder)


def stored_file(module: str) -> tuple[Path, Path] | None:
    """Return the module's file in the copy in use and its original, or None if it is not there."""
    if _finder is None or module not in _finder.files:
        return None
    return _finder.copy / _finder.files[module], _finder.originals[_finder.files[module]]
