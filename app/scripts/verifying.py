"""The short runs that mode=verify makes of a script."""

import gc
from dataclasses import replace

from torch.optim.lr_scheduler import LRScheduler

from app.config.job import Job
from app.core.distributed.base import Runtime
from app.core.nested import attributes_of
from app.diagnostics.trace import Record, Tracer
from app.diagnostics.verify import STEPS
from app.launch.stopping import Stop
from app.runs.continuing import Start
from app.runs.monitoring.metrics import StepMetrics
from app.scripts.loop import ScriptLoop
from app.scripts.rerunning import rerun_script


def traced_script(job: Job, start: Start, runtime: Runtime, stop: Stop) -> Record:
    """Run the script's first steps on this rank, and return their record."""
    train = replace(job.config.train, stop_at=job.config.train.stop_at or STEPS)
    job, record = replace(job, config=replace(job.config, train=train)), Record()

    def open_loop() -> ScriptLoop:
        loop = ScriptLoop(job, start, runtime, stop)
        loop.steps_to_verify = STEPS
        loop.record.observer.add(_ScriptTracer(loop, record))
        return loop

    record.execution = rerun_script(job, open_loop)["execution"]
    return record


class _ScriptTracer(Tracer):
    """Also finds a scheduler that is not tracked, which may act only long after the first steps."""

    def __init__(self, loop: ScriptLoop, record: Record) -> None:
        super().__init__(loop.modules.by_name, loop.runtime, record)
        self._tracked = loop.tracked

    def on_step(self, metrics: StepMetrics) -> None:
        super().on_step(metrics)
        if metrics.step > 1:
            return
        saved = list(self._tracked.objects.values())
        for owner in saved:  # the list grows, by the schedulers that others hold
            saved += [each for _, each in attributes_of(owner) if _is_new_scheduler(each, saved)]
        for each in gc.get_objects():
            if _is_new_scheduler(each, saved) and each.optimizer in self._tracked.optimizers:
                cause = f"{type(each).__name__} is not tracked; give it to session.track"
                self.record.lost_by_a_stop.append((metrics.step, "scheduler", cause))


def _is_new_scheduler(candidate: object, known: list[object]) -> bool:
    # Not `isinstance`, which would wake up every lazy module among the garbage collector's objects.
    return issubclass(type(candidate), LRScheduler) and all(candidate is not each for each in known)
