"""mode=eval scores a stored run's weights on `val` and `test`."""

from functools import partial
from typing import Any

from app.assembly import open_data, open_stored_model
from app.config.job import Job
from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.errors import Refusal
from app.launch.hangs.watchdog import watched
from app.launch.starting import launch
from app.launch.stopping import Stop
from app.runs.logs import only_numbers
from app.runs.monitoring.gauges import MemoryGauge
from app.runs.results import begin_run, update_result
from app.training.evaluation import evaluate
from app.training.mean_check import MeanCheck


def run(job: Job, ranks: Ranks, stop: Stop) -> dict[str, Any]:
    return launch(partial(_score, job), job, stop)


def _score(job: Job, runtime: Runtime, stop: Stop) -> dict[str, Any]:
    config = job.config
    with open_data(job, runtime, stop) as loaders:
        if not loaders.splits.largest_scored():
            raise Refusal("the data has neither `val` nor `test` to score. Give it one of them.")
        memory = MemoryGauge(runtime)
        model, step = open_stored_model(job, loaders, runtime)
        begin_run(job, runtime, loaders.config, loaders.splits.origin, objective=config.objective)
        with watched(job, runtime.ranks):
            mean_check = MeanCheck(model, loaders)
            scores: dict[str, float] = {}
            for split in ("val", "test"):
                mean_check.before_scoring(split)
                scores |= evaluate(model, loaders, split, step)
        return update_result(
            job,
            runtime,
            status="finished",
            step=step,
            metrics=only_numbers(scores),
            weights_sha256=model.save_weights(None),
            memory=memory.read(),
        )
