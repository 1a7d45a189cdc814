"""Keeps a copy of the code from showing files to people who could not read them before."""

import os
import stat
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path


def ignored_by_git(paths: Iterable[Path]) -> set[Path]:
    """Return those of the files that git ignores. Where git cannot tell, all count as ignored."""
    by_repository: dict[Path, dict[bytes, Path]] = defaultdict(dict)
    for path in paths:
        real = path.parent.resolve() / path.name  # git refuses a path through a linked folder
        if root := next((folder for folder in real.parents if _is_repository(folder)), None):
            by_repository[root][b"./" + bytes(real.relative_to(root))] = path
    return {
        files[name]
        for root, files in by_repository.items()
        for name in _ignored_in(root, list(files))
    }


def _is_repository(folder: Path) -> bool:
    git = folder / ".git"  # a file in a worktree or a submodule
    return os.path.isfile(git) or os.path.exists(git / "HEAD")  # noqa: PTH110, PTH113 (never raise)


def _ignored_in(root: Path, names: list[bytes]) -> list[bytes]:
    command = ["git", "check-ignore", "-z", "--stdin"]
    try:
        done = subprocess.run(command, cwd=root, input=b"\0".join(names), capture_output=True)
    except OSError:
        return names
    has_answered = done.returncode in (0, 1)  # 1 says that none is ignored
    return done.stdout.split(b"\0")[:-1] if has_answered else names


def read_only_mode(source: Path, folder: Path) -> int:
    """Return the mode for a copy of `source` in the newly made `folder`.

    The group and others may read the copy only if they can read the source, and can enter each
    folder that lies above the source but not above the copy.
    """
    made, above_copy = folder.stat(), folder.resolve().parents
    allowed = made.st_mode & (stat.S_IRGRP | stat.S_IROTH)  # the folder's mode shows the umask
    source = source.resolve()
    for place in [source, *(each for each in source.parents if each not in above_copy)]:
        try:
            found = place.stat()
        except OSError:
            return stat.S_IRUSR
        # For a folder, the right to enter it counts, which lies two bits below the right to read.
        rights = found.st_mode if place == source else found.st_mode << 2
        is_open_to_all = rights & stat.S_IRGRP and rights & stat.S_IROTH
        if not is_open_to_all:
            allowed &= rights & stat.S_IRGRP if found.st_gid == made.st_gid else 0
    return stat.S_IRUSR | allowed
