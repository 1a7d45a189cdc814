"""mode=tune times real steps under other settings, and recommends those that are faster."""

from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

from app import terminal
from app.assembly import open_data
from app.config.job import Job
from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.launch.starting import launch
from app.launch.stopping import Stop
from app.runs.results import begin_run, update_result
from app.tuning.search import Row, Search, as_overrides
from app.tuning.trials import Trials

_TITLES = {
    "execution": "These do not change any step's samples",
    "evaluation": "Evaluation",
    "rounding": "These change rounding, and are yours to choose",
    "experiment": "The global batch changes the experiment",
}


def run(job: Job, ranks: Ranks, stop: Stop) -> dict[str, Any]:
    return launch(partial(_tune, job), job, stop)


def _tune(job: Job, runtime: Runtime, stop: Stop) -> dict[str, Any]:
    with open_data(job, runtime, stop) as loaders:
        config, splits = loaders.config, loaders.splits
    with closing(Trials(config, runtime, splits, stop)) as trials:
        search = Search(config, trials, runtime)
        search.ensure_it_runs()
        runtime.notices.add(*trials.notices())
        begin_run(job, runtime, search.config, splits.origin)
        trials.show_progress()
        search.tune_training()
        search.tune_evaluation()
        search.time_other_choices()
    if runtime.ranks.is_main:
        _show(search, job.config)
    return update_result(
        job,
        runtime,
        status="finished",
        recommended=as_overrides(search.chosen),
        noise=search.noise,
        trials=[asdict(row) for row in search.rows],
    )


def _show(search: Search, given: Config) -> None:
    def cells(row: Row) -> list[str]:
        return [
            "  " + (" ".join(row.overrides) or "as given"),
            "" if row.samples_per_second is None else terminal.format_speed(row.samples_per_second),
            "" if row.data_wait_fraction is None else f"{row.data_wait_fraction:.0%}",
            "" if row.gain is None else f"{row.gain:+z.0%}",
            row.note,
        ]

    for kind, title in _TITLES.items():
        if rows := [cells(row) for row in search.rows if row.kind == kind]:
            terminal.say("")
            terminal.table([title, "samples/s", "data wait", "gain", ""], rows)
    terminal.say(
        "\nEach gain is relative to the best settings before that trial. Gains up to "
        f"{search.noise:.0%} may be noise."
    )
    if any("out of time" in row.note for row in search.rows):
        terminal.say(
            f"tune.seconds={given.tune.seconds:g} was too short for some trials. Raise it for them."
        )
    if "dataloader.micro_batch_size" in search.chosen:
        terminal.say("Batch norm and dropout depend on the micro-batch size.")
    if search.chosen:
        terminal.say(f"Recommended: {' '.join(as_overrides(search.chosen))}", "bold green")
    else:
        terminal.say("Recommended: no change.", "bold green")
