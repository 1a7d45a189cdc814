"""Chooses the files for a copy of the user's code: a job's modules, and the files around them."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from app.runs.provenance.code_copies import MOST_BYTES, MOST_FILES, Source, Sources, fits

# The search is limited, since a folder of data may hold millions of files.
_MOST_ENTRIES_A_FOLDER, _MOST_ENTRIES = 500, 5000
TOO_LARGE = f"the code has over {MOST_FILES:,} files or {MOST_BYTES // 2**20} MB, and is not copied"


def snapshot(modules: Sources, config_dirs: list[Path]) -> Sources | None:
    """Return the modules, the user's configs, and the Python files beside the modules.

    The last are included because the code may import them by a computed name. A folder that would
    make the copy too large is left out. Return None if the modules alone are too large.
    """
    if not fits(modules):
        return None
    budget = iter(range(_MOST_ENTRIES))  # shared by all walks; each entry listed uses up one item
    configs = [(f"{folder.name}/", folder, ".yaml") for folder in config_dirs]
    beside = {
        (name[: name.rfind("/") + 1], source.original.parent, ".py")
        for name, source in modules.items()
        if source.original.is_absolute()
    }
    kept = modules
    walked: set[tuple[str, Path]] = set()
    for prefix, folder, suffix in [*configs, *sorted(beside)]:
        found = dict(_walk(prefix, folder, suffix, budget, walked))
        more = {name: path for name, path in found.items() if name not in kept}
        with suppress(OSError):
            if (
                len(more) <= MOST_FILES
                and sum(p.stat().st_size for p in more.values()) < MOST_BYTES
            ):
                larger = kept | {name: Source(p, p.read_bytes()) for name, p in more.items()}
                kept = larger if fits(larger) else kept
    return kept


def _walk(
    prefix: str, folder: Path, suffix: str, budget: Iterator[int], walked: set[tuple[str, Path]]
) -> Iterator[tuple[str, Path]]:
    """Yield the name within the copy and the path of each file under `folder` with this suffix.

    The search for Python files stops at a folder that holds none. The search for configs stops at a
    run's folder. Neither enters `outputs` or a hidden folder.
    """
    if (suffix, folder) in walked or not os.access(folder, os.R_OK | os.X_OK):
        return
    walked.add((suffix, folder))
    with os.scandir(folder) as listing:
        first = itertools.islice(listing, _MOST_ENTRIES_A_FOLDER)
        entries = {entry.name: entry for entry, _ in zip(first, budget, strict=False)}
    files = [name for name, entry in entries.items() if name.endswith(suffix) and entry.is_file()]
    is_a_run = suffix == ".yaml" and "portable.yaml" in entries
    if is_a_run or (suffix == ".py" and not files):
        return
    yield from ((prefix + name, folder / name) for name in files if not name.startswith("."))
    for name, entry in sorted(entries.items()):
        is_wanted = name.isidentifier() if suffix == ".py" else not name.startswith(".")
        if is_wanted and name != "outputs" and entry.is_dir(follow_symlinks=False):
            yield from _walk(f"{prefix}{name}/", folder / name, suffix, budget, walked)
