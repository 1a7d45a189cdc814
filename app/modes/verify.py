"""mode=verify checks that the user's own experiment is reproducible, in runs of a few steps.

The result must not change when the run is repeated, has other workers, is stopped and resumed, or
has two ranks in place of one.
"""

import tempfile
from pathlib import Path
from typing import Any

from app import terminal
from app.assembly import open_data, open_trainer
from app.config.job import Job
from app.core.distributed.allocation import allocation
from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.diagnostics.trace import Record, TaskTracer
from app.diagnostics.verify import STEPS, Difference, ShortRuns, shorten_epochs
from app.errors import Refusal
from app.launch.stopping import Stop
from app.runs.continuing import Start
from app.runs.folder import RunFolder
from app.runs.provenance.recording import environment
from app.scripts.rerunning import FILES_NOTICE
from app.scripts.verifying import traced_script
from app.training.model.wrapped import WrappedModel

_TITLES = {
    "repeat": "twice with the same settings",
    "workers": "with other workers and validations",
    "resume": "with a stop and resume",
    "ranks": "on one rank and on two",
}


def run(job: Job, ranks: Ranks, stop: Stop) -> dict[str, Any]:
    if allocation():
        raise Refusal("mode=verify starts ranks of its own. Run it as one process.")
    terminal.say(f"verifying {STEPS} steps of this experiment, each trial in a new process", "bold")
    if job.config.script:
        terminal.notice(FILES_NOTICE)
    with tempfile.TemporaryDirectory(dir=job.folder, prefix=".trials-") as scratch:
        trials = ShortRuns(job, Path(scratch), stop, _traced_run)
        differences = trials.check_all()
        depends = None if differences["repeat"] else trials.depends_on_micro_batch()
    _show(differences, depends, job.config.pins_micro_batch())

    failed = [name for name, difference in differences.items() if difference]
    folder = RunFolder(job.folder)
    folder.begin(job, environment(job.workdir, {}, None), step=STEPS, execution=trials.execution)
    return folder.update_result(
        status="failed" if failed else "finished",
        error=f"error: these checks failed: {', '.join(failed)}" if failed else None,
        checks={name: not difference for name, difference in differences.items()},
        differences={name: vars(found) for name, found in differences.items() if found},
        depends_on_micro_batch=depends,
    )


def _traced_run(job: Job, start: Start, runtime: Runtime, stop: Stop) -> Record:
    """Train one short run on this rank, and return the record of its steps."""
    terminal.console.quiet = True
    if job.config.script:
        return traced_script(job, start, runtime, stop)
    with open_data(job, runtime, stop, start) as loaders:
        model = WrappedModel(loaders, runtime, job.folder)
        shorten_epochs(loaders)
        tracer = TaskTracer(model)
        with open_trainer(job, start, model, loaders, stop, tracer) as trainer:
            result = trainer.fit()
        tracer.record.execution = result["execution"]
        tracer.record.follows_validation = result["follows_validation"]
        return tracer.record


def _show(differences: dict[str, Difference | None], depends: bool | None, is_pinned: bool) -> None:
    """Print each check's result, and whether the result `depends` on the micro-batch size."""
    rows = [
        [name, _TITLES[name], "FAILED" if found else "passed", found.where() if found else ""]
        for name, found in differences.items()
    ]
    terminal.table(["check", "", "result", "first difference"], rows)
    for cause in dict.fromkeys(found.cause for found in differences.values() if found):
        terminal.say(f"Usual cause: {cause}.")
    if depends:
        advice = (
            "this run pins the size" if is_pinned else "set dataloader.micro_batch_size to pin it"
        )
        terminal.say(
            "The result depends on the micro-batch size, as with batch norm or dropout. That is "
            f"not a failure: {advice}."
        )
    elif depends is not None:
        terminal.say("The result does not depend on the micro-batch size, beyond rounding.")
    elif any(differences.values()):
        terminal.say("Fix these failures first, to learn whether the micro-batch size matters.")
