"""Keeps the config's relative paths working when `hydra.job.chdir=true` changes the directory."""

import glob
import os
import re
from pathlib import Path
from typing import Any

_ALWAYS_PATHS = ("resume", "init", "paths.data", "data.root")
_NAME_OF_A_PATH = re.compile(r"path|root|dir|folder|file", re.IGNORECASE)


def with_absolute_paths(value: Any, workdir: Path, key: str = "") -> Any:
    """Return a copy of the config `value` with its relative paths joined to `workdir`.

    A string counts as a path if its key always holds one, or if it looks like a path and exists.
    Other strings, such as a split's name, are left alone.
    """
    if isinstance(value, dict):
        return {
            k: with_absolute_paths(part, workdir, f"{key}.{k}".lstrip("."))
            for k, part in value.items()
        }
    if isinstance(value, list):
        return [with_absolute_paths(part, workdir, key) for part in value]
    if not isinstance(value, str) or not value or value.startswith(("/", "~")) or "://" in value:
        return value
    if key in ("name", "objective") or key.endswith("_target_"):
        return value
    looks_like_path = bool(_NAME_OF_A_PATH.search(key) or re.search(r"\w[./]|[./]\w", value))
    # This uses os.path, because pathlib raises on a string that is too long to be a path.
    path_exists = os.path.exists(workdir / value)  # noqa: PTH110
    if looks_like_path and "/" in value and not path_exists:  # a pattern, such as shards/*.npy
        path_exists = any(glob.iglob(value, root_dir=workdir))  # noqa: PTH207
    return (
        str(workdir / value) if key in _ALWAYS_PATHS or (looks_like_path and path_exists) else value
    )
