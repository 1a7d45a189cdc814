"""From a job to its objects, on each rank. The modes begin here."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from app.autotune.auto import resolve_auto
from app.autotune.oom import explain_oom
from app.checkpoints.checkpointer import Checkpointer
from app.checkpoints.initial import load_initial
from app.checkpoints.stored import Checkpoint, Stateful
from app.config.job import Job
from app.errors import Failure, Refusal
from app.loading.data_loaders import DataLoaders
from app.loading.probe import probe
from app.loading.reading_notices import reading_notices
from app.loading.shortcuts import cache_samples, try_getitems
from app.loading.splits import Splits
from app.monitoring.alarms import Alarms
from app.monitoring.callbacks import Callbacks
from app.monitoring.gauges import Gauges
from app.monitoring.observer import Observer, Observers
from app.monitoring.progress import ProgressBar
from app.monitoring.recorder import Recorder
from app.monitoring.results import begin_run
from app.monitoring.stopwatch import Stopwatch
from app.monitoring.watchdog import watched
from app.records import checkpoints
from app.records.continuing import Start
from app.records.files import is_json
from app.records.origin import Origin
from app.records.sources import initial_weights, stored_config
from app.runtime.imports import import_targets
from app.runtime.memory import is_out_of_memory, release_memory
from app.runtime.plain import Runtime
from app.runtime.seeding import derive, seed_all
from app.runtime.signals import Stop, raise_if_stopped
from app.runtime.user_code import sources_of
from app.training.audit import Audit
from app.training.best_task import TaskAtBest
from app.training.loop import Trainer
from app.training.mean_loss import MeanLoss
from app.training.model import WrappedModel
from app.training.objective import choose_objective
from app.training.progress import progress_at
from app.training.restoring import check_schedules, note_epoch_ended_early, restore
from app.training.state import TrainState
from app.training.step import TrainStep
from app.training.stored_weights import load_stored
from app.training.updates import Optimizers


@contextmanager
def open_data(job: Job, runtime: Runtime, start: Start | None = None) -> Iterator[DataLoaders]:
    """The job's data, with each `auto` measured. Within, running out of memory is explained."""
    loaders = None
    try:
        import_targets(job.config, job.workdir)
        if runtime.ranks.is_main:
            sources_of(job)  # reads them now: they may be edited while the data is built
        seed_all(derive(job.config.seed, "data"), runtime.device)
        splits, runtime.folder = Splits(job.config, runtime.ranks), job.folder
        if runtime.ranks.is_main:
            splits.origin = probe(splits, job.config, runtime.notices)
        if start and start.in_place:
            before = Origin.of(job.folder) if runtime.ranks.is_main else None
            changed = before.data.changed_files(splits.origin) if before else []
            splits.changed_files = runtime.ranks.broadcast(changed)
        runtime.notices.add(*try_getitems(splits.readers))
        release_memory()  # what loading it has freed would otherwise be kept

        checkpoint = start and start.checkpoint
        earlier = Checkpoint(checkpoint).state_of("found_sizes") if checkpoint else None
        config, auto_sizes = resolve_auto(
            splits.with_loader_settings(job.config), runtime, splits, earlier or {}
        )
        runtime.notices.add(*cache_samples(splits.readers, config, runtime.ranks))
        with closing(DataLoaders(config, splits, runtime, auto_sizes)) as loaders:
            runtime.notices.add(*reading_notices(loaders, runtime))
            yield loaders
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise Failure(explain_oom(error, job, runtime, loaders)) from None


def open_stored_model(job: Job, loaders: DataLoaders, runtime: Runtime) -> tuple[WrappedModel, int]:
    """The model with the weights that `resume=` or `init=` names, and their step."""
    config = job.config
    path = Path(config.resume).expanduser() if config.resume else initial_weights(str(config.init))
    if config.resume and config.init and job.portable.init != stored_config(path).init:
        raise Refusal("resume= and init= both name weights to use. Give one of them.")
    model = WrappedModel(loaders, runtime)
    return model, load_stored(path, model, loaders)


def train(
    job: Job, start: Start, model: WrappedModel, loaders: DataLoaders, stop: Stop, *extra: Observer
) -> dict[str, Any]:
    """Build the trainer's parts, restore them, open the run's folder and train."""
    config, runtime, splits = job.config, model.runtime, loaders.splits
    total_steps, notices = loaders.total_steps, runtime.notices
    objective = choose_objective(
        config, loaders.sets_of("val"), model.module.names_its_scores, notices
    )

    observers, stopwatch = Observers(), Stopwatch()
    alarms = Alarms(runtime, lambda: loaders.failure)
    optimizers = Optimizers(config, loaders.length(config.train), model.module, runtime)
    model.optimizer_eval_mode = optimizers.eval_mode
    audit = Audit(model, optimizers)
    train_step = TrainStep(config, loaders, model, optimizers, observers)
    recorder = Recorder(job, runtime, total_steps, Gauges(runtime, stopwatch), observers)
    datasets = {name: reader.dataset for name, reader in splits.readers.items()}
    callbacks = Callbacks(
        job, runtime, recorder.log, model.call_in_eval_mode, total_steps=total_steps, data=datasets
    )

    # All that a checkpoint holds, under the names that the stored format gives it.
    state, task_at_best = TrainState(), TaskAtBest(model)
    parts: dict[str, Stateful] = {
        **loaders.stateful_parts(),
        **model.stateful_parts(),  # the model, the task and the EMA
        **optimizers.stateful_parts(),
        "bad_steps": train_step.bad_steps,
        "scaler": train_step.scaler,
        "hooks": train_step.hooks,
        **({"weight_unit": train_step.loss} if isinstance(train_step.loss, MeanLoss) else {}),
        "standing": state,
        "task_at_best": task_at_best,
        "callbacks": callbacks,
    }
    if start.weights:
        load_initial(start.weights, config.init_skip, model.module.model, runtime)
    train_step.hooks.call("before_training", progress_at(0, loaders))
    model.note_changes_at_start()
    restore(start, parts, state, optimizers, runtime)
    check_schedules(start, loaders, optimizers)
    note_epoch_ended_early(start, state.step, loaders, model.module.task, notices)

    trainer = Trainer(
        config=config,
        objective=objective,
        state=state,
        task_at_best=task_at_best,
        loaders=loaders,
        model=model,
        optimizers=optimizers,
        train_step=train_step,
        checkpointer=Checkpointer(
            parts, job, runtime, start.checkpoint if start.in_place else None
        ),
        recorder=recorder,
        alarms=alarms,
        observer=observers,
    )
    observers.add(stopwatch, alarms, audit, *extra)
    raise_if_stopped(stop, runtime.ranks)
    stop.is_immediate = False  # from here on, a signal waits for the run to be saved
    with ExitStack() as cleanup:
        if runtime.ranks.is_main:
            _open_folder(job, start, trainer, runtime)
            cleanup.callback(recorder.close)
            observers.add(cleanup.enter_context(closing(ProgressBar(total_steps, stopwatch))))
        observers.add(callbacks, recorder)
        with watched(job, runtime):
            return trainer.fit()


def _open_folder(job: Job, start: Start, trainer: Trainer, runtime: Runtime) -> None:
    state, loaders, recorder = trainer.state, trainer.loaders, trainer.recorder
    runtime.notices.add(*start.notices)
    threads = recorder.folder.result().get("execution", {}).get("threads")
    if start.in_place and not job.config.threads and threads not in (None, torch.get_num_threads()):
        runtime.notices.add(
            f"other rounding from here on: {torch.get_num_threads()} threads a rank, not {threads}"
        )
    if trainer.is_done() and not start.in_place:
        cause = f"this run has {loaders.total_steps} steps; raise train.epochs or train.max_steps"
        if state.is_out_of_patience(job.config.train.patience):
            cause = "its patience is used up; raise train.patience"
        runtime.notices.add(
            f"nothing is left to train: the checkpoint is at step {state.step}, and {cause}"
        )
    if trainer.is_paused() and not trainer.is_done():
        runtime.notices.add(f"the run is at step {state.step}, so train.stop_at pauses it at once")
    begin_run(
        job,
        runtime,
        loaders.as_it_runs(),
        loaders.splits.origin,
        step=state.step,
        total_steps=loaders.total_steps,
        steps_per_epoch=loaders.steps_per_epoch,
        objective=trainer.objective,
        model_sizes={k: v for k, v in trainer.model.learned_sizes.items() if is_json(v)},
        classes=loaders.splits.class_names(),
        follows_validation=trainer.optimizers.follow_validation(),
    )
    if start.checkpoint and state.best is not None:
        Checkpoint(start.checkpoint).copy_best_to(recorder.folder.best)
    else:
        recorder.folder.best.unlink(missing_ok=True)
    recorder.open(state.step, checkpoints.rewind(start.checkpoint, start.in_place))
