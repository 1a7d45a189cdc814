"""Describes the package versions, the machine and the git commit that a run was made with."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = ("samerun", "torch", "lightning", "numpy", "hydra-core")


def environment(workdir: Path, hardware: dict[str, Any], threads: int | None) -> dict[str, Any]:
    """Return the content of a run's environment.json."""
    commit = _git(workdir, "rev-parse", "HEAD")
    changed = _git(workdir, "status", "--porcelain", "--untracked-files=no")
    return {
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES},
        "hardware": {
            "system": platform.system(),
            "machine": platform.machine(),
            "cores": os.cpu_count(),
            **hardware,
        },
        "threads": threads,
        "git": {"commit": commit, "dirty": bool(changed) if commit else None},
    }


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _git(workdir: Path, *arguments: str) -> str | None:
    """Return the output of a git command, or None if it fails or git is not installed."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments], cwd=workdir, capture_output=True, text=True
        )
    except OSError:
        return None
    return done.stdout.strip() if done.returncode == 0 else None
