"""What a checkpoint holds, in one format for every strategy. docs/runs.md describes it.

It has no generator or loader state, because all randomness follows from the step.
"""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from app.config.job import Job
from app.errors import Refusal
from app.records import checkpoints
from app.records.continuing import Start
from app.records.files import replacing
from app.records.folder import RunFolder, write_config
from app.training import weights
from app.training.session import Session
from app.training.standing import Standing
from app.training.step import Stepper


def save(
    job: Job,
    session: Session,
    stepper: Stepper,
    standing: Standing,
    callbacks: dict[str, Any],
    logs: dict[str, int],
) -> Path | None:
    """Every rank must ask. Rank 0 gets the checkpoint's path once all have written."""
    runtime, ranks, folder = session.runtime, session.runtime.ranks, RunFolder(job.folder)
    values = {f"module/{name}": value for name, value in session.module.state_dict().items()}
    for name, state in stepper.optimizer.state_by_name().items():
        values |= {f"optimizer/{name}/{key}": value for key, value in state.items()}
    values |= {f"average/{name}": value for name, value in session.average.by_name().items()}
    whole, rows = {}, {}
    for key, value in values.items():
        if isinstance(value, Tensor) and (own := runtime.own_rows(value)) is not None:
            rows[key] = own
        else:
            whole[key] = runtime.whole(value) if isinstance(value, Tensor) else value

    staging = ranks.broadcast(checkpoints.stage(folder.checkpoints) if ranks.leads else Path())
    written = []
    if rows:
        written.append(_write(staging / f"shard-{ranks.rank}.pt", rows))
    if ranks.leads:
        state = {
            "whole": whole,
            "shards": ranks.size if rows else 0,
            "optimizer_groups": stepper.optimizer.learned_settings(),
            "scaler": runtime.precision.scaler.state_dict(),
            "weight_unit": stepper.weight_unit,
            "standing": asdict(standing),
            "data_sizes": session.sizes,
            "found_sizes": session.found_sizes(),
            "callbacks": callbacks,
        }
        written.append(_write(staging / "state.pt", state))
        written.append(staging / "portable.yaml")
        write_config(written[-1], job.portable)
        if folder.best.exists():
            written.append(_copy(folder.best, staging / "best.pt"))
    sums = ranks.gather({path.name: checkpoints.checksum(path) for path in written})
    if not ranks.leads:
        return None
    listed = {name: checksum for of_rank in sums for name, checksum in of_rank.items()}
    return checkpoints.commit(staging, standing.step, listed, logs)


class Stored:
    """A checkpoint, opened for reading under any strategy."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state = weights.read(path / "state.pt")
        self._shards = [weights.read(path / f"shard-{n}.pt") for n in range(self.state["shards"])]

    def names(self, prefix: str) -> list[str]:
        keys = [*self.state["whole"], *(self._shards[0] if self._shards else [])]
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

    def __getitem__(self, key: str) -> Any:
        if key in self.state["whole"]:
            return self.state["whole"][key]
        return torch.cat([shard[key] for shard in self._shards])

    def load_module(self, session: Session, part: str) -> None:
        module, prefix = getattr(session.module, part), f"module/{part}."
        if isinstance(module, torch.nn.Module):
            names = self.names(prefix)
            weights.load_into(module, names, lambda name: self[prefix + name], session.runtime)

    def load_average(self, session: Session) -> None:
        session.average.load(self.names("average/"), lambda name: self[f"average/{name}"])


def noted(start: Start, key: str) -> dict[str, Any]:
    """A part of the state that not every checkpoint has."""
    return weights.read(start.checkpoint / "state.pt").get(key, {}) if start.checkpoint else {}


def restore(start: Start, session: Session, stepper: Stepper) -> Standing:
    """Load all that the changes since the checkpoint leave valid. Writes nothing."""
    if start.weights:
        weights.load_file(start.weights, session.module.model, session.runtime)
    if start.checkpoint is None:
        return Standing()
    stored = Stored(start.checkpoint)
    sizes = stored.state["data_sizes"]
    if sizes != session.sizes and not start.changed("data"):
        raise Refusal(
            f"the data has changed in size, from {sizes} to {session.sizes}, so the steps would "
            "see other samples. Restore the data, or start a run under another name."
        )
    stored.load_module(session, "model")
    stored.load_average(session)
    if start.changed("task._target_"):
        session.notices.append("the task is another one, and starts afresh")
    else:
        stored.load_module(session, "task")
        stepper.weight_unit = stored.state["weight_unit"]
    if start.changed("optimizer._target_"):
        session.notices.append("the optimizer is another one, and starts afresh")
    else:
        _load_optimizer(stored, session, stepper)
    if stored.state["scaler"]:
        session.runtime.precision.scaler.load_state_dict(stored.state["scaler"])

    standing = Standing(**stored.state["standing"])
    if start.changed("objective", "goal", "task", "data", "debug", "train.ema"):
        session.notices.append("validation is not comparable, so the best weights start afresh")
        return Standing(standing.step)
    if not start.in_place:
        standing.metrics = {k: v for k, v in standing.metrics.items() if k.startswith("train/")}
    return standing


def rewind_folder(start: Start, standing: Standing, folder: RunFolder) -> dict[str, int]:
    """Undo what was written after the checkpoint, and return the sizes that its logs had."""
    if start.checkpoint and standing.best is not None and (start.checkpoint / "best.pt").exists():
        _copy(start.checkpoint / "best.pt", folder.best)
    else:
        folder.best.unlink(missing_ok=True)
    if not (start.checkpoint and start.in_place):
        return {}
    checkpoints.set_aside_after(start.checkpoint)
    sizes: dict[str, int] = checkpoints.manifest(start.checkpoint)["logs"]
    return sizes


def _load_optimizer(stored: Stored, session: Session, stepper: Stepper) -> None:
    parameters = stepper.optimizer.parameters
    state: dict[str, dict[str, Any]] = {}
    for path in stored.names("optimizer/"):
        name, _, key = path.rpartition("/")
        if name in parameters:
            value = stored[f"optimizer/{path}"]
            if isinstance(value, Tensor):
                value = session.runtime.placed_like(value, parameters[name])
            state.setdefault(name, {})[key] = value
    stepper.optimizer.load(state, stored.state["optimizer_groups"])


def _write(path: Path, content: dict[str, Any]) -> Path:
    weights.write(path, content)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise Refusal(
            f"the state of the model, task, optimizer or a callback holds {unsafe[0]}, which could "
            "not be loaded without running code. Keep to tensors and plain Python values."
        )
    return path


def _copy(source: Path, target: Path) -> Path:
    with source.open("rb") as original, replacing(target) as copy:
        shutil.copyfileobj(original, copy)
    return target
