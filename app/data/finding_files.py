"""Find the data files that a path, a folder or a pattern names, and say which are left out."""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from braceexpand import braceexpand

from app.errors import Refusal

_START_BYTES = 1024
_MAX_NAMED = 10


@dataclass(frozen=True)
class FileFormat:
    """How to tell a format's files from the others in a folder.

    A file with one of the `suffixes` counts whatever it holds, so that a damaged shard stops the
    run. Any other counts if `begins_file` accepts its first bytes.
    """

    name: str
    suffixes: tuple[str, ...]
    begins_file: Callable[[bytes], bool]

    def includes(self, path: str) -> bool:
        if path.lower().endswith(self.suffixes):
            return True
        if not Path(path).is_file():
            return False
        try:
            with Path(path).open("rb", buffering=0) as file:
                return self.begins_file(file.read(_START_BYTES))
        except OSError:
            return False


def find_files(pattern: str, file_format: FileFormat) -> tuple[list[str], list[str]]:
    """Return the files of a path, a folder, a glob or a pattern such as {0..9}.tar, and notices."""
    if "://" in pattern:
        raise Refusal(f"{pattern} is not on a file system. Download or mount it, and give a path.")
    try:
        names = [pattern] if Path(pattern).exists() else list(braceexpand(pattern, escape=False))
    except ValueError:  # an unbalanced brace
        names = [pattern]
    files, left_out, notices = [], [], []
    for name in names:
        if Path(name).is_file():
            files.append(name)
            continue
        found, others = _in_folder(name, file_format) if Path(name).is_dir() else _matching(name)
        files += found
        left_out += others
    for path in files:
        if not Path(path).exists():
            raise unreadable(path, "it is a broken link")
    if left_out:
        notices.append(
            f"files={pattern} leaves out {_listed(left_out)}. If that is data, add it to `files`; "
            f"each must be {file_format.name}"
        )
    if missing := _gaps_in(files):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        notices.append(f"the numbered files of {pattern} lack {missing[0]}{more}")
    return files, notices


def unreadable(path: str, reason: object) -> Refusal:
    return Refusal(f"cannot read {path}: {reason}. Restore it from a copy, or leave it out.")


def _in_folder(folder: str, file_format: FileFormat) -> tuple[list[str], list[str]]:
    """Return the paths of the format's files in a folder, and the names of its other files."""
    files: dict[str, str] = {}
    others = []
    for name in sorted(glob.glob("**", root_dir=folder, recursive=True)):  # noqa: PTH207
        path = f"{folder}/{name}"
        if _is_marker(path) or Path(path).is_dir():
            continue
        # Spark keeps unfinished files and its own tables under names with a leading underscore.
        is_private = "/_" in f"/{name}"
        # A backup such as a.tar.bak or a.tar~ beside a.tar would give its samples twice.
        original = re.sub(r"(\.[^./]*|~)$", "", name)
        is_backup = original in files and not name.lower().endswith(file_format.suffixes)
        if not is_private and not is_backup and file_format.includes(path):
            files[name] = path
        else:
            others.append(name)
    if not files:
        only = f", only {_listed(others)}" if others else ""
        raise Refusal(f"{folder} holds no shard{only}. A shard must be {file_format.name}.")
    return list(files.values()), others


def _matching(pattern: str) -> tuple[list[str], list[str]]:
    """Return the files that a glob matches, and the folders that it matches but does not enter."""
    paths = sorted(p for p in glob.glob(pattern, recursive=True) if not _is_marker(p))  # noqa: PTH207
    folders = {path for path in paths if Path(path).is_dir()}
    if not (files := [path for path in paths if path not in folders]):
        problem = "matches no file" if re.search(r"[*?\[]", pattern) else "is missing"
        raise Refusal(f"{pattern} {problem}. Check the path.")
    entered = {Path(path).parent for path in paths} if folders else set()
    return files, sorted(folder for folder in folders if Path(folder) not in entered)


def _is_marker(path: str) -> bool:
    """Tell whether this is a writer's bookkeeping, such as _SUCCESS. glob skips hidden files."""
    return re.fullmatch(r"_[^.]*", Path(path).name) is not None


def _listed(names: list[str]) -> str:
    """Name the files. Of many, name one for each suffix, so that no kind hides behind another."""
    shown = names
    if len(names) > _MAX_NAMED:
        shown = sorted({Path(name).suffix: name for name in reversed(names)}.values())[:_MAX_NAMED]
    more = f" and {len(names) - len(shown):,} more" if len(shown) < len(names) else ""
    return ", ".join(shown) + more


def _gaps_in(paths: list[str]) -> list[str]:
    """Return the files that a series such as part-00.tar or part-00-of-12.parquet seems to lack."""
    series: dict[tuple[str, int, str], set[int]] = {}
    for path in paths:
        if parts := re.fullmatch(r"(.*?)(\d+)((?:-of-\d+)?\.[^\d/]+)", path):
            series.setdefault((parts[1], len(parts[2]), parts[3]), set()).add(int(parts[2]))
    return [name for key, numbers in series.items() for name in _missing_in_series(*key, numbers)]


def _missing_in_series(prefix: str, digits: int, suffix: str, numbers: set[int]) -> Iterator[str]:
    total = re.match(r"-of-(\d+)", suffix)
    last = max(numbers)
    if total and 0 in numbers:
        last = max(last, int(total[1]) - 1)
    expected = range(min(numbers), last + 1)
    if len(expected) <= 2 * len(numbers):  # or else they are dates, or a chosen few
        names = (f"{prefix}{n:0{digits}}{suffix}" for n in expected if n not in numbers)
        yield from (Path(name).name for name in names if not Path(name).exists())
