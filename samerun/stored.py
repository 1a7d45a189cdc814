"""A run's folder, read from Python."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from app.config.schema import Config, untyped
from app.errors import Refusal, suggest
from app.runs.folder import RunFolder, read_config
from app.runs.logs import read_metrics
from app.runs.provenance.origin import Origin, listed

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, repr=False)
class Run:
    """All is read from `folder` when it is asked for, so a run may still be training."""

    folder: Path

    @property
    def config(self) -> dict[str, Any]:
        """The content of config.yaml."""
        return untyped(read_config(self.folder / "config.yaml"))

    @property
    def result(self) -> dict[str, Any]:
        """The content of result.json. Empty for a job that has yet to start."""
        return RunFolder(self.folder).result()

    def history(self, name: str) -> dict[int, float | None]:
        """A logged metric by step. A value that was not finite is None."""
        rows = list(read_metrics(self.folder))
        names = {key for row in rows for key in row} - {"step"}
        if names and name not in names:
            raise Refusal(f"{self.folder} has logged no '{name}'. {suggest(name, names)}")
        return {row["step"]: row[name] for row in rows if name in row}

    def model(self, weights: Literal["last", "best"] = "last") -> "nn.Module":
        """Built on the CPU, with those weights, in eval mode."""
        from app.training.model.stored_model import stored_model
        from samerun.surroundings import leaving_no_trace

        folder = RunFolder(self.folder)
        files = {"last": folder.weights, "best": folder.best}
        if weights not in files:
            raise Refusal(f"there are no weights '{weights}'. {suggest(str(weights), files)}")
        if not files[weights].exists():
            raise Refusal(f"{self.folder} holds no {files[weights].name}. Name a run that trained.")
        with leaving_no_trace():
            sys.path.insert(0, str(Path.cwd()))
            return stored_model(self._config_for_todays_code(), folder, files[weights])

    def batch(self, step: int) -> Any:
        """The global batch that a step trained on, augmentation included. The first step is 1."""
        from app.training.data.stored_batch import stored_batch
        from samerun.surroundings import leaving_no_trace

        with leaving_no_trace():
            sys.path.insert(0, str(Path.cwd()))
            return stored_batch(self._config_for_todays_code(), RunFolder(self.folder), step)

    def _config_for_todays_code(self) -> Config:
        from app import terminal
        from app.config.definitions import read_definitions
        from app.runs.provenance.recording import edited_code

        config = read_config(self.folder / "config.yaml")
        before, definitions = Origin.of(self.folder), read_definitions(untyped(config))
        if before and (edited := edited_code(before, Path.cwd(), definitions)):
            terminal.notice(
                f"the code has changed since this run: {listed(edited)}; today's is used, and the "
                f"run's is in {terminal.short(self.folder / 'code')}"
            )
        return config

    def __fspath__(self) -> str:
        """So that a run can be given as `resume=` or `init=`."""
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
    """The run in a folder such as outputs/first. It needs no torch until a model is asked for."""
    path = Path(folder).expanduser().absolute()
    if not RunFolder(path).has_begun() or (path / "manifest.json").exists():
        inside = sorted(found.parent for found in path.glob("*/portable.yaml"))
        problem = "is no run's folder" if path.exists() else "does not exist"
        fix = f"Name one, such as {inside[0]}." if inside else "Check the path."
        raise Refusal(f"{folder} {problem}. {fix}")
    return Run(path)
