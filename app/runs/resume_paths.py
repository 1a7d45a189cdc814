"""Resolves the path in `resume=` or `init=`: a run folder, a checkpoint or a weights file."""

from pathlib import Path

from app.config.schema import Config
from app.core.checkpoint import folders as checkpoint_folders
from app.errors import Refusal
from app.runs.folder import RunFolder, read_config


def stored_config(path: Path) -> Config:
    """Return the config stored with a run folder, a checkpoint or a run's weights file."""
    home = path.parent if path.suffix == ".pt" and path.is_file() else path
    if not RunFolder(home).has_begun():
        inside = sorted(found.parent for found in path.glob("*/weights.pt"))
        problem = "is not a run folder or a checkpoint" if path.exists() else "does not exist"
        fix = f"Name one, such as {inside[-1]}." if inside else "Check the path."
        raise Refusal(f"resume={path} {problem}. {fix}")
    return read_config(home / "portable.yaml")


def checkpoint_at(
    path: Path, checksums: checkpoint_folders.Checksums = checkpoint_folders.checksums
) -> tuple[Path, list[str]]:
    """Return the checkpoint that a path stands for, and notices about damaged ones.

    A run folder stands for its newest checkpoint that is not damaged.
    """
    stored_config(path)  # refuses a path that belongs to no run
    if path.is_file():
        raise Refusal(
            f"resume={path} holds only weights, which are enough for mode=eval and mode=predict. "
            f"To continue training, name the run: resume={path.parent}. To start from these "
            f"weights at step 0, use init={path}"
        )
    if (path / "result.json").exists():
        return checkpoint_folders.newest_intact(RunFolder(path).checkpoints, checksums)
    if fault := checkpoint_folders.describe_damage(path, checksums):
        raise Refusal(
            f"checkpoint {path} is damaged ({fault}). Set resume= to the run's folder to use an "
            "older checkpoint."
        )
    return path, []


def run_holding(path: Path) -> Path:
    """Return the run folder of a weights file or a checkpoint, or else the path itself."""
    if (path / checkpoint_folders.MANIFEST).exists():
        return path.absolute().parent.parent
    return path.parent if path.is_file() else path


def weights_file(init: str) -> Path:
    """Return the path of the file that `init=` names, either directly or by its run folder."""
    path = Path(init).expanduser()
    return RunFolder(path).weights if path.is_dir() else path


def initial_weights(init: str) -> Path:
    """Return the file that `init=` names. Refuse one that is missing, or not as its run left it."""
    path, file = Path(init).expanduser(), weights_file(init)
    if not file.is_file():
        problem = "holds no weights.pt" if path.is_dir() else "does not exist"
        raise Refusal(f"init={path} {problem}. Name a weights file, or a run that has stored one.")
    RunFolder(file.parent).check_weights(file)
    return file
