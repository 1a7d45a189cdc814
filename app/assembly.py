"""Building a job's data, model and trainer on each rank. Each mode starts from these functions."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from app.config.job import Job
from app.config.optimizers import check_lightning_keys
from app.core.checkpoint.checkpointer import Checkpointer
from app.core.checkpoint.initial import load_initial
from app.core.checkpoint.stored import Checkpoint, Stateful
from app.core.distributed.base import Runtime
from app.core.seeding import derive, seed_all
from app.core.stop_sync import StopSync
from app.core.system.files import is_json
from app.core.system.memory import is_out_of_memory, release_memory
from app.errors import Failure, Refusal
from app.launch.hangs.watchdog import Heartbeats, watched
from app.launch.imports import import_targets, lightning_callbacks
from app.launch.stopping import Stop, raise_if_stopped
from app.runs.continuing import Start
from app.runs.monitoring.callbacks import Callbacks
from app.runs.monitoring.gauges import Gauges
from app.runs.monitoring.observer import Observer, Observers
from app.runs.monitoring.progress import ProgressBar
from app.runs.monitoring.recorder import Recorder
from app.runs.monitoring.stopwatch import Stopwatch
from app.runs.provenance.origin import Origin
from app.runs.provenance.user_code import sources_of
from app.runs.results import begin_run
from app.runs.resume_paths import initial_weights, stored_config
from app.training.base_loop import checkpoint_destination
from app.training.checkpoint_timer import CheckpointTimer
from app.training.data.data_loaders import DataLoaders
from app.training.data.notices import reading_notices
from app.training.data.overlap import warn_of_overlap
from app.training.data.probe import probe
from app.training.data.shortcuts import cache_samples, try_getitems
from app.training.data.splits import Splits
from app.training.loop import Trainer
from app.training.model.stored_weights import load_stored
from app.training.model.wrapped import WrappedModel
from app.training.objective import choose_objective
from app.training.optim.updates import Optimizers
from app.training.progress import progress_at
from app.training.restoring import check_schedules, note_epoch_ended_early, restore
from app.training.state import TrainState
from app.training.step import TrainStep
from app.tuning.auto import resolve_auto
from app.tuning.oom import explain_oom


@contextmanager
def open_data(
    job: Job, runtime: Runtime, stop: Stop, start: Start | None = None
) -> Iterator[DataLoaders]:
    """Build the job's data loaders, and measure each size that is `auto`.

    An out-of-memory error, here or within the block, becomes a `Failure` that explains it.
    """
    loaders = None
    try:
        import_targets(job.config, job.workdir)
        check_lightning_keys(job.config, list(job.optimizer_overrides))
        if runtime.ranks.is_main:
            # Read the source files now, since they may be edited while the data is built.
            sources_of(job)
        seed_all(derive(job.config.seed, "data"), runtime.device)
        splits = Splits(job.config, runtime.ranks)
        if runtime.ranks.is_main:
            splits.origin = probe(splits, job.config, runtime.notices)
            warn_of_overlap(splits, job.config, runtime.notices)
        if start and start.in_place:
            before = Origin.read(job.folder) if runtime.ranks.is_main else None
            changed = before.data.changed_files(splits.origin) if before else []
            splits.changed_files = runtime.ranks.broadcast(changed)
        runtime.notices.add(*try_getitems(splits.readers))
        release_memory()  # or the process would keep the memory that loading has freed

        checkpoint = start and start.checkpoint
        earlier = Checkpoint(checkpoint).state_of("found_sizes") if checkpoint else None
        config, auto_sizes = resolve_auto(
            splits.with_loader_settings(job.config), runtime, splits, earlier or {}
        )
        runtime.notices.add(*cache_samples(splits, config, runtime.ranks))
        with closing(DataLoaders(config, splits, runtime, auto_sizes, stop)) as loaders:
            runtime.notices.add(*reading_notices(loaders, runtime))
            yield loaders
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise Failure(explain_oom(error, job, runtime, loaders)) from None


def open_stored_model(job: Job, loaders: DataLoaders, runtime: Runtime) -> tuple[WrappedModel, int]:
    """Return the model with the weights that `resume=` or `init=` names, and their step."""
    config = job.config
    path = Path(config.resume).expanduser() if config.resume else initial_weights(str(config.init))
    if config.resume and config.init and job.portable.init != stored_config(path).init:
        raise Refusal("resume= and init= both name weights to use. Give one of them.")
    model = WrappedModel(loaders, runtime, job.folder)
    step = load_stored(path, model, loaders)
    if config.resume and config.mode == "eval":
        loaders.set_epoch_of(max(0, step - 1))  # `val` may be a part of the training dataset
    return model, step


@contextmanager
def open_trainer(
    job: Job, start: Start, model: WrappedModel, loaders: DataLoaders, stop: Stop, *extra: Observer
) -> Iterator[Trainer]:
    """Build the trainer's parts, restore them, and open the run's folder for writing."""
    config, runtime, splits = job.config, model.runtime, loaders.splits
    total_steps, notices = loaders.total_steps, runtime.notices
    objective = choose_objective(
        config, loaders.dataset_names("val"), model.module.has_after_split, notices
    )

    observers, stopwatch = Observers(), Stopwatch()
    checkpoint_timer = CheckpointTimer(runtime.ranks, notices)
    stop_sync = StopSync(runtime.ranks, lambda: stop.signal, checkpoint_timer.is_overdue)
    optimizers = Optimizers(config, loaders.length(config.train), model.module, runtime)
    model.optimizer_eval_mode = optimizers.eval_mode
    train_step = TrainStep(loaders, model, optimizers, stop_sync, observers)
    recorder = Recorder(job, runtime, total_steps, Gauges(runtime, stopwatch), observers)
    datasets = {name: reader.dataset for name, reader in splits.readers.items()}
    of_task = lightning_callbacks(config)
    own = {name: node for name, node in config.callbacks.items() if node and name not in of_task}
    callbacks = Callbacks(
        own,
        job,
        runtime,
        recorder.log,
        model.call_in_eval_mode,
        total_steps=total_steps,
        data=datasets,
    )

    # These are all the parts that a checkpoint holds. Their names belong to its format.
    state = TrainState()
    parts: dict[str, Stateful] = {
        **loaders.stateful_parts(),
        **model.stateful_parts(),  # the model, the task and the EMA
        **optimizers.stateful_parts(),
        "bad_steps": train_step.bad_steps,
        "scaler": train_step.scaler,
        "hooks": train_step.hooks,
        **({"weight_unit": train_step.loss_weights} if train_step.loss_weights else {}),
        **({"gradients": train_step.manual} if train_step.manual else {}),
        "standing": state,
        "task_at_best": model.task_at_best,
        "callbacks": callbacks,
    }
    if start.weights:
        renamed = config.renamed_prefixes()
        load_initial(start.weights, config.init_skip, model.module.model, runtime, renamed)
    train_step.hooks.call("before_training", progress_at(0, loaders))
    model.note_changes_at_start()
    restore(start, parts, state, optimizers, runtime)
    model.carried.refuse_lost_state()
    loaders.begin_training(state.step, model.module.task)
    check_schedules(start, loaders, optimizers)
    note_epoch_ended_early(start, state.step, loaders, model.module.task, notices)

    loaded = start.checkpoint if start.in_place else None
    trainer = Trainer(
        config=config,
        objective=objective,
        state=state,
        runtime=runtime,
        bad_steps=train_step.bad_steps,
        loaders=loaders,
        model=model,
        optimizers=optimizers,
        train_step=train_step,
        checkpointer=Checkpointer(parts, checkpoint_destination(job), runtime, loaded),
        recorder=recorder,
        checkpoint_timer=checkpoint_timer,
        stop_sync=stop_sync,
        observer=observers,
    )
    observers.add(stopwatch, Heartbeats(), *extra)
    raise_if_stopped(stop, runtime.ranks)
    stop.is_immediate = False  # from here on, a signal waits for the run to be saved
    with ExitStack() as cleanup:
        if runtime.ranks.is_main:
            _open_folder(job, start, trainer, runtime)
            cleanup.callback(recorder.close)
            observers.add(cleanup.enter_context(closing(ProgressBar(total_steps, stopwatch))))
        observers.add(*([model.trackers] if model.trackers else []), callbacks)
        with watched(job, runtime.ranks):
            yield trainer


def _open_folder(job: Job, start: Start, trainer: Trainer, runtime: Runtime) -> None:
    """Add the notices of a run's start, and prepare result.json, best.pt and the logs.

    Only rank 0 calls this.
    """
    state, loaders = trainer.state, trainer.loaders
    trainer.note_start(start)
    if trainer.is_done() and not start.in_place:
        cause = f"this run has {loaders.total_steps} steps; raise train.epochs or train.max_steps"
        if state.is_out_of_patience(job.config.train.patience):
            cause = "the run has stopped early; raise train.patience"
        elif trainer.has_stopped_early():
            cause = "a hook has stopped the run early; change the settings of its callback"
        runtime.notices.add(
            f"nothing is left to train: the checkpoint is at step {state.step}, and {cause}"
        )
    if trainer.is_paused() and not trainer.is_done():
        runtime.notices.add(f"the run is at step {state.step}, so train.stop_at pauses it at once")
    begin_run(
        job,
        runtime,
        loaders.effective_config(),
        loaders.splits.origin,
        step=state.step,
        total_steps=loaders.total_steps,
        steps_per_epoch=loaders.steps_per_epoch,
        objective=trainer.objective,
        model_sizes={k: v for k, v in trainer.model.learned_sizes.items() if is_json(v)},
        classes=loaders.splits.class_names(),
        follows_validation=trainer.optimizers.has_plateau_scheduler,
        acting_callbacks=getattr(trainer.model.module.task, "acting_callbacks", []),
    )
    trainer.open_logs(start)
