"""Keeps copies of the user's code, one folder for each version, in a run's or a sweep's `.code/`.

A copy holds each module under its import path. A run's `code/` is a link to one of the copies.
"""

import hashlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from app.errors import Refusal
from app.runs.provenance.exposure import ignored_by_git, read_only_mode
from app.runs.resume_paths import run_holding

MOST_FILES, MOST_BYTES = 1000, 10 * 2**20
STORE = ".code"
_ORIGINALS = ".originals.json"
# The search is limited, since a folder of data may hold millions of files.
_MOST_ENTRIES_A_FOLDER, _MOST_ENTRIES = 500, 5000
TOO_LARGE = f"the code has over {MOST_FILES:,} files or {MOST_BYTES // 2**20} MB, and is not copied"


@dataclass(frozen=True)
class Source:
    """One file of the user's code or configs: its original path, and its content."""

    original: Path
    content: bytes
    read_from: Path | None = None  # the file that the content is from, if that is not `original`


Sources = dict[str, Source]  # by their path within a copy, such as "models/net.py"


def module_at(path: str) -> str:
    """Return the module name for a path within a copy: "models/net.py" gives "models.net"."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def fits(sources: Sources) -> bool:
    """Return whether the files are few and small enough to be copied."""
    size = sum(len(source.content) for source in sources.values())
    return len(sources) <= MOST_FILES and size <= MOST_BYTES


def snapshot(
    modules: Sources, config_dirs: list[Path], used_configs: Collection[Path] = ()
) -> Sources | None:
    """Return the modules, the user's configs, and the Python files beside the modules.

    The last are included because the code may import them by a computed name. A folder that would
    make the copy too large is left out. So is a file that git ignores, which may hold secrets,
    unless it is among `modules` or `used_configs`. Return None if the modules alone are too large.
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
    walks = [dict(_walk(*start, budget, walked)) for start in [*configs, *sorted(beside)]]
    ignored = ignored_by_git({path for found in walks for path in found.values()} - {*used_configs})
    for found in walks:
        more = {
            name: path for name, path in found.items() if name not in kept and path not in ignored
        }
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


def write_copy(sources: Sources, store: Path) -> Path:
    """Copy the files into the store, unless it has this version already. Return the copy's path.

    Several jobs may write the same version at once.
    """
    originals = json.dumps({name: str(sources[name].original) for name in sorted(sources)})
    digest = hashlib.sha256(originals.encode())
    for name in sorted(sources):
        digest.update(hashlib.sha256(sources[name].content).digest())
    copy = store / digest.hexdigest()[:12]
    if copy.exists():
        return copy
    staging = store / f".partial-{os.getpid()}-{time.time_ns()}"
    try:
        staging.mkdir(parents=True)
        (staging / _ORIGINALS).write_text(originals)
        for name, source in sources.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).touch(0o600)  # nobody else may open it while it is written
            (staging / name).write_bytes(source.content)
            # Read-only, since a traceback points to the copy, and an edit made there is lost.
            (staging / name).chmod(read_only_mode(source.read_from or source.original, staging))
        staging.rename(copy)
    except OSError:
        shutil.rmtree(staging, ignore_errors=True)
        if not copy.exists():
            raise
    return copy


def read_copy(copy: Path) -> Sources:
    files = originals_of(copy).items()
    return {name: Source(path, (copy / name).read_bytes(), copy / name) for name, path in files}


def originals_of(copy: Path) -> dict[str, Path]:
    """Return the original path of each file in a copy. Refuse a copy that lacks a file."""
    try:
        listed = json.loads((copy / _ORIGINALS).read_bytes())
        for name in listed:
            (copy / name).open("rb").close()
    except PermissionError as error:
        raise Refusal(f"you may not read {error.filename}. Ask its owner for access.") from None
    except (OSError, ValueError) as error:
        raise Refusal(f"the code in {copy} is damaged ({error}). Restore it.") from None
    return {name: Path(original) for name, original in listed.items()}


def copy_of(run: Path) -> Path | None:
    """Return the copy that a run's `code/` leads to, or None if there is none."""
    return (run / "code").resolve() if (run / "code" / _ORIGINALS).exists() else None


def link(run: Path, copy: Path) -> None:
    """Make the run's `code/` a relative link to `copy`.

    Raise `FileExistsError` if the folder has a `code` that is not a link to a copy.
    """
    path = run / "code"
    if path.is_symlink() and STORE in path.readlink().parts:
        path.unlink()
    path.symlink_to(os.path.relpath(copy.resolve(), run.resolve()))


def find_stored_copy(run: Path, resume: Path | None, in_sweep: bool) -> Path:
    """Return the copy that `code=stored` stands for.

    That is the run's own copy, or else that of the run in `resume=`, or else the one that the other
    jobs of its sweep share.
    """
    homes = [run, run_holding(resume)] if resume else [run]
    for home in homes:
        if own := copy_of(home):
            return own
    others = {copy_of(each.parent) for each in run.parent.glob("*/code")} if in_sweep else set()
    if len(others) == 1 and (shared := others.pop()):
        return shared
    if others:
        raise Refusal(
            f"code=stored, but {run.name} is a new job, and its sweep has {len(others)} versions "
            "of the code. Leave code=stored out, and the job runs your current files. To run an "
            "earlier version, first copy it back from a job's code/ folder."
        )
    raise Refusal(
        f"code=stored, but {homes[-1]} has no code/. Name a run that has one, by `name` or "
        "`resume`, or leave code=stored out."
    )
