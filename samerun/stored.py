"""Reads a run's config, result, metrics, model and batches from its folder."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from app.config.schema import config_to_dict
from app.errors import Refusal, suggest
from app.runs.folder import RunFolder, read_config
from app.runs.logs import read_metrics

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, repr=False)
class Run:
    """A run's folder, as `run`, `sweep` and `load` return it.

    Everything is read from `folder` each time that it is asked for, so the run may still be
    training.

    Example:
        run = samerun.run("train.epochs=2", "name=first")
        print(run.folder, run.result["status"])
    """

    folder: Path

    @property
    def config(self) -> dict[str, Any]:
        """Return the content of config.yaml as nested dicts.

        Example:
            epochs = run.config["train"]["epochs"]
        """
        return config_to_dict(read_config(self.folder / "config.yaml"))

    @property
    def result(self) -> dict[str, Any]:
        """Return the content of result.json, or an empty dict if the job has not started yet.

        Example:
            loss = run.result["metrics"]["val/loss"]
        """
        return RunFolder(self.folder).result()

    def history(self, name: str) -> dict[int, float | None]:
        """Return a logged metric as `{step: value}`. A value that was not finite is None.

        An unknown name raises `Refusal`, unless the run has logged nothing yet.

        Example:
            for step, loss in run.history("val/loss").items():
                print(step, loss)
        """
        rows = list(read_metrics(self.folder))
        names = {key for row in rows for key in row} - {"step"}
        if names and name not in names:
            raise Refusal(f"{self.folder} has logged no '{name}'. {suggest(name, names)}")
        return {row["step"]: row[name] for row in rows if name in row}

    def model(self, weights: Literal["last", "best"] = "last") -> "nn.Module":
        """Build the run's model on the CPU, with its last or its best weights, in eval mode.

        The model is built by the current code. A notice says so if that has changed since the run.

        Example:
            model = run.model("best")
            print(sum(parameter.numel() for parameter in model.parameters()))
        """
        from app.training.model.stored_model import config_for_current_code, stored_model
        from samerun.surroundings import leaving_no_trace

        folder = RunFolder(self.folder)
        files = {"last": folder.weights, "best": folder.best}
        if weights not in files:
            raise Refusal(f"there are no weights '{weights}'. {suggest(str(weights), files)}")
        if not files[weights].exists():
            raise Refusal(f"{self.folder} holds no {files[weights].name}. Name a run that trained.")
        with leaving_no_trace():
            sys.path.insert(0, str(Path.cwd()))
            return stored_model(config_for_current_code(self.folder), folder, files[weights])

    def batch(self, step: int) -> Any:
        """Return the global batch that a step trained on, augmentation included.

        Steps count from 1, as in the logs. The batch is read again, so the data must be there.

        Example:
            first_batch = run.batch(1)
        """
        from app.training.data.stored_batch import stored_batch
        from app.training.model.stored_model import config_for_current_code
        from samerun.surroundings import leaving_no_trace

        with leaving_no_trace():
            sys.path.insert(0, str(Path.cwd()))
            return stored_batch(config_for_current_code(self.folder), RunFolder(self.folder), step)

    def __fspath__(self) -> str:
        """Return the folder's path, so that a run can be given as `resume=` or `init=`."""
        return str(self.folder)

    def __repr__(self) -> str:
        result, cwd = self.result, Path.cwd()
        place = self.folder.relative_to(cwd) if self.folder.is_relative_to(cwd) else self.folder
        if not result:
            return f"<Run {place}: not started>"
        objective = result.get("objective")
        value = result["metrics"].get(objective)
        score = "" if value is None else f", {objective} {value:.4g}"
        return f"<Run {place}: {result['status']} at step {result['step']}{score}>"


def load(folder: str | os.PathLike[str]) -> Run:
    """Open the run in a folder. torch is not imported until a model or a batch is asked for.

    Example:
        run = samerun.load("outputs/first")
        losses = run.history("val/loss")
    """
    path = Path(folder).expanduser().absolute()
    # A checkpoint holds the run's config too, and differs from a run by its manifest.
    if not RunFolder(path).has_begun() or (path / "manifest.json").exists():
        inside = sorted(found.parent for found in path.glob("*/portable.yaml"))
        problem = "is not a run's folder" if path.exists() else "does not exist"
        fix = f"Name one, such as {inside[0]}." if inside else "Check the path."
        raise Refusal(f"{folder} {problem}. {fix}")
    return Run(path)
