"""Records a run's code, data and environment, and reports changes to them. It needs no torch."""

import hashlib
import os
import platform
import subprocess
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from app import terminal
from app.config.definitions import Definitions
from app.config.job import Job
from app.core.checkpoint.integrity import fingerprint
from app.core.notices import Notices
from app.errors import join_names
from app.runs.continuing import has_saved
from app.runs.folder import RunFolder
from app.runs.provenance import code_copies
from app.runs.provenance.code_copies import TOO_LARGE, Sources, module_at, snapshot
from app.runs.provenance.data_files import edited_files
from app.runs.provenance.origin import DataOrigin, Origin, differing
from app.runs.provenance.stored_code import stored_file
from app.runs.provenance.user_code import Modules, sources_of
from app.runs.resume_paths import run_holding, weights_file

_PACKAGES = ("samerun", "torch", "lightning", "numpy", "hydra-core")


def record_origin(
    job: Job, data: DataOrigin, continues: bool, notices: Notices
) -> tuple[Origin, Path | None]:
    """Write this attempt's origin.json, copy its code, and add notices about what has changed.

    `continues` says that the folder holds an earlier attempt's work, whose `code/` link is kept.
    Return the origin, and the path of the copy, which is None if the code is too large.
    """
    sources = sources_of(job, has_run=True)
    hashes = {name: _sha256(source.content) for name, source in sources.items()}
    origin = Origin(hashes, {name: str(each.original) for name, each in sources.items()}, data)
    if has_saved(RunFolder(job.folder)):
        origin.init = _recorded_init(job.folder)
        if file := changed_initial_weights(job):
            notices.add(describe_stale_start(file))
    elif job.config.mode == "train" and not job.config.resume:
        origin.init = _current_init(job)
    notices.add(*_change_notices(job, origin, continues), *_unexpected_code_notices(job, sources))
    copy = keep_code(job, sources)
    if copy is None:
        notices.add(TOO_LARGE)
    elif not continues or not (job.folder / "code").exists():
        try:
            code_copies.link(job.folder, copy)
        except OSError as error:
            if code_copies.copy_of(job.folder) is None:
                where = terminal.short_path(copy)
                notices.add(f"cannot make code/ ({error.strerror}); the run's code is in {where}")
    origin.write(job.folder)
    return origin, copy


def keep_code(job: Job, sources: Sources) -> Path | None:
    """Copy the job's code into its store. Return the copy's path, or None if it is too large."""
    if job.stored_code:
        return code_copies.write_copy(code_copies.read_copy(job.stored_code), job.code_store)
    files = snapshot(sources, job.config_dirs, job.config_files)
    return None if files is None else code_copies.write_copy(files, job.code_store)


def edited_code(before: Origin, workdir: Path, definitions: Definitions) -> list[str]:
    """Return the names of the run's modules whose files have been edited or removed since."""
    modules = Modules(workdir)
    now = {"__main__.py": _sha256(definitions.source.encode())} if definitions.source else {}
    for name, path in before.paths.items():
        if name != "__main__.py":
            file, _ = modules.find(module_at(name)) or (Path(path), None)
            now[name] = _sha256(file.read_bytes()) if file.is_file() else ""
    return differing(before.code, now)


def changed_since(job: Job) -> str | None:
    """Describe how the code and data have changed since the run in the job's folder.

    Only files are compared, and no dataset is built. Return None if nothing has changed.
    """
    if (before := Origin.read(job.folder)) is None:
        return None
    code = edited_code(before, job.workdir, job.definitions)
    changes = {"code": code, "data": edited_files(before.data)}
    phrases = [f"other {what} ({join_names(names)})" for what, names in changes.items() if names]
    return " and ".join(phrases) if phrases else None


def changed_initial_weights(job: Job, run: Path | None = None) -> Path | None:
    """Return the file that `init` names if it has changed since a run started from it.

    The run is the one in the job's own folder, unless `run` names another.
    """
    then = _recorded_init(run or job.folder) if job.config.init else None
    if then is None or not has_saved(RunFolder(run or job.folder)):
        return None  # a run without a checkpoint starts again, from the current file
    return None if _current_init(job) in (None, then) else weights_file(str(job.config.init))


def describe_stale_start(file: Path) -> str:
    return (
        f"{file} has changed since this run started from it; to start from the current weights, "
        "choose another name"
    )


def _recorded_init(run: Path) -> str | None:
    origin = Origin.read(run)
    return origin.init if origin else None


def _current_init(job: Job) -> str | None:
    """Return the fingerprint of the file that `init` names, or None if there is none to read."""
    try:
        return fingerprint(weights_file(job.config.init)) if job.config.init else None
    except OSError:
        return None


def _change_notices(job: Job, now: Origin, continues: bool) -> Iterator[str]:
    """Yield notices of changes since the run's last attempt, or since the run in `resume=`."""
    if continues:
        home = job.folder
    elif job.config.resume:
        home = run_holding(Path(job.config.resume).expanduser())
    else:
        return
    if (before := Origin.read(home)) is None:
        return
    since = "this run's last attempt" if continues else terminal.short_path(home.absolute())
    # After `resume=`, only edited modules count. New and unused ones are to be expected from a
    # change of config, which has its own notice.
    code = before.code_changes_to(now) if continues else differing(before.code, now.code)
    if code:
        way_back = "" if job.stored_code else "; code=stored runs the code that it began with"
        yield f"the code has changed since {since}: {join_names(code)}{way_back}"
    if data := before.data.changes_to(now.data, RunFolder(home).config().seed == job.config.seed):
        yield f"the data has changed since {since}: {join_names(data)}"
    if rewritten := before.data.rewritten_shards(now.data):
        yield (
            f"these shards were written again since {since}, and may have changed: "
            f"{join_names(rewritten)}. Their size, start, middle and end are the same, so they may "
            "only have been copied"
        )


def _unexpected_code_notices(job: Job, sources: Sources) -> Iterator[str]:
    """Yield a notice if the code that runs is not what the user expects.

    That happens if a module is missing from the stored code, or was edited after its import.
    """
    files = {name: each for name, each in sources.items() if name != "__main__.py"}
    if job.stored_code:
        if missing := [name for name in files if not stored_file(module_at(name))]:
            yield f"the stored code lacks {join_names(missing)}, so the current file is used"
        return
    on_disk = {name: each for name, each in files.items() if each.original.is_file()}
    if edited := [n for n, each in on_disk.items() if each.original.read_bytes() != each.content]:
        names = join_names(edited)
        yield f"{names} changed after this process imported it; the run uses the old code"


def environment(workdir: Path, hardware: dict[str, Any], threads: int | None) -> dict[str, Any]:
    """Return the content of environment.json: package versions, machine and git commit."""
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


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
