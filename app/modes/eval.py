"""mode=eval: score a stored run's weights on `val` and `test`."""

from functools import partial
from pathlib import Path
from typing import Any

from app.config.job import Job
from app.errors import Refusal
from app.records.folder import RunFolder
from app.records.logs import numbers, storable
from app.records.sources import checkpoint_at, initial_weights, stored_config
from app.runtime.launch import launch
from app.runtime.memory import MemoryGauge
from app.runtime.plain import Runtime
from app.runtime.ranks import Ranks
from app.runtime.signals import Stop
from app.training import weights
from app.training.checkpoint import Stored
from app.training.evaluation import evaluate
from app.training.opening import open_job
from app.training.recorder import begin_run
from app.training.session import Session


def run(job: Job, ranks: Ranks, stop: Stop) -> dict[str, Any]:
    return launch(partial(_score, job), job, stop)


def _score(job: Job, runtime: Runtime, stop: Stop) -> dict[str, Any]:
    config = job.config
    path = Path(config.resume).expanduser() if config.resume else initial_weights(str(config.init))
    if config.resume and config.init and config.init != stored_config(path).init:
        raise Refusal("resume= and init= both name weights to score. Give one of them.")
    with open_job(job, runtime) as session:
        if not session.sizes.keys() & {"val", "test"}:
            raise Refusal("the data has neither `val` nor `test` to score. Give it one of them.")
        memory = MemoryGauge(runtime)
        step, notices = _load(path, session)
        session.notices += notices
        if runtime.ranks.leads:
            begin_run(job, session, objective=config.objective)
        metrics = numbers(evaluate(session, "val") | evaluate(session, "test"))
        with session.average.applied():
            scored = weights.sha256(weights.gather_weights(session.module.model, runtime))
        fields = {"step": step, "weights_sha256": scored, "memory": memory.read()}
    result = {}
    if runtime.ranks.leads:
        folder = RunFolder(job.folder)
        result = folder.update_result(status="finished", metrics=storable(metrics), **fields)
    return runtime.ranks.broadcast(result)


def _load(path: Path, session: Session) -> tuple[int, list[str]]:
    """A weights file, a finished run's last weights, or else a checkpoint's. Returns their step."""
    if RunFolder(path).result().get("status") == "finished" and RunFolder(path).weights.exists():
        path = RunFolder(path).weights
    if not path.is_file():
        checkpoint, notices = checkpoint_at(path)
        stored = Stored(checkpoint)
        stored.load_module(session, "model")
        stored.load_module(session, "task")
        stored.load_average(session)
        return stored.state["standing"]["step"], [*notices, f"scoring {checkpoint}"]

    notices = [f"scoring {path}"]
    weights.load_file(path, session.module.model, session.runtime)
    if session.config.resume and any(
        name.startswith("task.") for name in session.module.state_dict()
    ):
        # A weights file holds the model alone.
        checkpoint, damaged = checkpoint_at(path.parent)
        Stored(checkpoint).load_module(session, "task")
        notices += [*damaged, f"the task's own state comes from {checkpoint}"]
    result = RunFolder(path.parent).result()
    of_file = (result.get("best") or {}) if path.name == "best.pt" else result
    return of_file.get("step", 0), notices
