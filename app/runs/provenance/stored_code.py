"""Importing the user's modules from a copy, as if they still stood where they were written."""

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

# torch writes the last one into a temporary folder.
NOT_THE_USERS = {"app", "samerun", "hydra_plugins", "__main__", "_remote_module_non_scriptable"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"


def top_of(module: str) -> str:
    """Its outermost package. In a clone, people edit and add to the built-in parts as their own."""
    built_in = re.match(r"app\.(models|tasks|data|callbacks)(?=\.|$)", module)
    return built_in[0] if built_in else module.partition(".")[0]


def is_of_a_library(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or bool(re.search("/(site|dist)-packages/", path))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, stored: Path, place: Path) -> None:
        super().__init__(name, str(stored))
        self._place = place

    def get_resource_reader(self, name: str | None = None) -> Any:
        """importlib.resources looks beside the original too."""
        return SourceFileLoader(self.name, str(self._place)).get_resource_reader(self.name)

    def get_code(self, fullname: str) -> CodeType:
        """Without bytecode files, which would be written into the copy."""
        return self.source_to_code(self.get_data(self.path), self.path)


class _Finder:
    def __init__(self, copy: Path) -> None:
        self.copy, self.originals = copy, originals_of(copy)
        self.files = {
            module_at(name): name
            for name in self.originals
            if name.endswith(".py") and top_of(module_at(name)) not in NOT_THE_USERS
        }
        self.displaced: dict[str, ModuleType] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_within_a_library = any(is_of_a_library(f"{folder}/") for folder in path or [])
        if is_within_a_library and not {name.rpartition(".")[0], top_of(name)} & self.files.keys():
            return None  # a plain folder, such as datasets/, gives way to a package of its name
        if name not in self.files:
            is_a_folder = any(module.startswith(f"{name}.") for module in self.files)
            is_gone = is_a_folder and PathFinder.find_spec(name, path) is None
            return ModuleSpec(name, None, is_package=True) if is_gone else None
        stored, original = self.copy / self.files[name], self.originals[self.files[name]]
        # `__file__` is the original's, so that the module finds what it opens beside itself.
        place = original if original.parent.exists() else _todays(name, path, stored)
        folders = [str(place.parent)] if stored.name == "__init__.py" else None
        loader = _Loader(name, stored, place)
        return spec_from_file_location(
            name, place, loader=loader, submodule_search_locations=folders
        )

    def take_out_modules(self) -> dict[str, ModuleType]:
        """With their namespace packages, through which `from models import net` finds the old."""
        tops = set(map(top_of, self.files))
        own = {
            top
            for top in tops & sys.modules.keys()
            if (file := getattr(sys.modules[top], "__file__", None)) is None
            or top.startswith("app.")
            or not is_of_a_library(file)
            or isinstance(getattr(sys.modules[top], "__loader__", None), _Loader)
        } - set(sys.builtin_module_names)
        for top in own:
            parent, _, child = top.rpartition(".")
            if parent:  # Hydra looks for an attribute before it imports
                vars(sys.modules[parent]).pop(child, None)
        return {name: sys.modules.pop(name) for name in list(sys.modules) if top_of(name) in own}

    def put_back_displaced(self) -> None:
        sys.modules.update(self.displaced)
        for top in set(map(top_of, self.displaced)):
            parent, _, child = top.rpartition(".")
            if parent:
                setattr(sys.modules[parent], child, self.displaced[top])


def _todays(name: str, path: Sequence[str] | None, stored: Path) -> Path:
    """Where the module stands on this machine, for a run that was brought from another."""
    spec = PathFinder.find_spec(name, path)
    found = Path(spec.origin) if spec and spec.origin else stored
    return found if found.name == stored.name else stored


_finder: _Finder | None = None


def import_from(copy: Path | None) -> None:
    """From now on. With None, the process has the modules again that it had before."""
    global _finder
    if copy == (_finder and _finder.copy):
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
    """The file that the module is imported from and its original, if the copy in use has it."""
    if _finder is None or module not in _finder.files:
        return None
    return _finder.copy / _finder.files[module], _finder.originals[_finder.files[module]]
