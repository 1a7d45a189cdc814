"""The object that a Lightning module, data module or callback finds as `trainer`."""

import functools
import math
from types import SimpleNamespace
from typing import Any

from app.adapters.overridden import package_of
from app.adapters.strategy import Attributes, StrategyStandIn, Unsupported
from app.core.optional_methods import is_lightning_module
from app.errors import Refusal

# Lightning's names for what the Trainer is doing, by split: its function, and its stage.
_STATES = {
    "train": ("fit", "train"),
    "val": ("fit", "validate"),
    "test": ("test", "test"),
    "predict": ("predict", "predict"),
}


class TrainerStandIn:
    """Offers the supported attributes of Lightning's Trainer, and refuses all others.

    It always reports one device, since batches are global and hooks see the results of all ranks.
    """

    belongs_to_the_run = True  # so fingerprints of the user's objects leave it out
    world_size = num_devices = num_nodes = accumulate_grad_batches = check_val_every_n_epoch = 1
    limit_train_batches = limit_val_batches = limit_test_batches = limit_predict_batches = 1.0
    num_sanity_val_steps = overfit_batches = reload_dataloaders_every_n_epochs = node_rank = 0
    sanity_checking = fast_dev_run = interrupted = barebones = received_sigterm = False
    progress_bar_callback = ckpt_path = min_epochs = min_steps = None
    gradient_clip_algorithm = scaler = None

    def __init__(self, ranks: Any) -> None:
        self.global_rank, self.local_rank = ranks.rank, ranks.local_rank
        self.is_global_zero = ranks.is_main
        self.strategy = StrategyStandIn(self, ranks)
        self.datamodule: Any = None
        self.train_dataloader: Any = None
        self.val_dataloaders = self.test_dataloaders = self.predict_dataloaders = None
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.callbacks: list[Any] = []
        self.callback_metrics: dict[str, Any] = {}
        self.should_stop = False
        self.save_checkpoint: Any = None

        # The rest is samerun's own.
        self.run: Any = None  # a RunSetup, once there is a model
        self.progress: Any = None  # a Progress, once the model trains or is evaluated
        self.last_step = (0, 0, False)  # its number from 1, its epoch, and whether it ends that
        self.optimizer_steps: int | None = None  # the `global_step` of manual optimization
        # A module that reads the run's length may have built a schedule that depends on it.
        self.length_was_read = False
        self.is_in_step = False  # in training_step, validation_step or their like

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(f"trainer.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        found = getattr(type(self), name, self)
        is_setting = found is not self and not isinstance(found, functools.cached_property)
        if is_setting and value != getattr(self, name):
            raise Refusal(f"setting self.trainer.{name} has no effect. Use the run's config.")
        vars(self)[name] = value

    def __deepcopy__(self, memo: Any) -> "TrainerStandIn":
        return self

    # Where the run stands

    @property
    def current_epoch(self) -> int:
        return self.progress.epoch if self.progress else 0

    @property
    def global_step(self) -> int:
        return self._steps_done if self.optimizer_steps is None else self.optimizer_steps

    @property
    def is_last_batch(self) -> bool:
        return bool(self.progress and self.progress.ends_epoch)

    @property
    def state(self) -> Any:
        states = package_of(self.model).trainer.states
        function, stage = _STATES[self._split or "train"]
        if stage == "validate" and not self._is_regular_validation():
            function = "validate"  # so that it counts for no patience, and saves no `.ckpt`
        return states.TrainerState(
            states.TrainerStatus.RUNNING, states.TrainerFn(function), states.RunningStage(stage)
        )

    @property
    def fit_loop(self) -> Attributes:
        def part(path: str, **values: Any) -> Attributes:
            return Attributes(f"trainer.fit_loop{path}", **values)

        def counts(path: str, done: int) -> Attributes:
            return part(path, ready=done + 1, started=done + 1, processed=done, completed=done)

        steps, index = self._steps_done, self.progress.step_in_epoch if self.progress else 0
        batches, epochs = (
            ".epoch_loop.batch_progress",
            counts(".epoch_progress", self.current_epoch),
        )
        epoch_loop = part(
            ".epoch_loop",
            batch_idx=index,
            total_batch_idx=steps,
            global_step=self.global_step,
            _batches_that_stepped=steps,
            batch_progress=part(
                batches,
                current=counts(batches, index),
                total=counts(batches, steps),
                is_last_batch=self.is_last_batch,
            ),
            val_loop=part(
                ".epoch_loop.val_loop",
                _has_run=self.enable_validation,
                _data_source=part(
                    ".epoch_loop.val_loop._data_source", is_defined=lambda: self.enable_validation
                ),
            ),
        )
        return part(
            "",
            epoch_loop=epoch_loop,
            epoch_progress=part(".epoch_progress", current=epochs, total=epochs),
            batch_idx=index,
            total_batch_idx=steps,
            max_epochs=self.run.epochs,
            max_steps=self.run.config.train.max_steps or -1,
        )

    training = property(lambda self: self._split == "train")
    validating = property(lambda self: self._split == "val")
    testing = property(lambda self: self._split == "test")
    evaluating = property(lambda self: self._split in ("val", "test"))
    predicting = property(lambda self: self._split == "predict")
    logged_metrics = progress_bar_metrics = property(lambda self: self.callback_metrics)

    # The run's settings

    lightning_module = property(lambda self: self.model)
    precision = property(lambda self: self.run.config.precision.name)
    gradient_clip_val = property(lambda self: self.run.config.train.clip_norm)
    log_every_n_steps = property(lambda self: self.run.config.train.log_every)
    val_check_interval = property(lambda self: self.run.config.train.validate_every or 1.0)
    enable_validation = property(lambda self: bool(self.run.sets["val"]))
    num_training_batches = property(lambda self: self.run.steps_per_epoch or math.inf)
    num_val_batches = property(lambda self: self._count_batches("val"))
    num_test_batches = property(lambda self: self._count_batches("test"))
    num_predict_batches = property(lambda self: self._count_batches("predict"))
    device_ids = property(lambda self: [self.run.device.index or 0])
    log_dir = default_root_dir = property(lambda self: str(self.run.folder))
    checkpoint_callbacks = property(lambda self: self._callbacks_of("Checkpoint"))
    checkpoint_callback = property(lambda self: next(iter(self.checkpoint_callbacks), None))
    early_stopping_callbacks = property(lambda self: self._callbacks_of("EarlyStopping"))
    early_stopping_callback = property(lambda self: next(iter(self.early_stopping_callbacks), None))
    logger = property(lambda self: self.loggers[0])

    @property
    def max_epochs(self) -> int:
        self.length_was_read = True
        if self.run.epochs is None:
            raise Refusal(
                "trainer.max_epochs is unknown, as the training data has no __len__. Give it one, "
                "or use trainer.max_steps."
            )
        return int(self.run.epochs)

    @property
    def max_steps(self) -> int:
        self.length_was_read = True
        return self.run.config.train.max_steps or -1

    @property
    def estimated_stepping_batches(self) -> int:
        self.length_was_read = True
        return int(self.run.total_steps)

    @functools.cached_property
    def loggers(self) -> list[Any]:
        """Return the loggers of the key `logger`, or else one for the run's TensorBoard.

        They write nothing on ranks other than 0, or for a trial's model, which has no run folder.
        """
        loggers, run = package_of(self.model).loggers, self.run
        if run.folder is None or not self.is_global_zero:
            return [loggers.logger.DummyLogger()]
        if run.trackers and (tracked := run.trackers.loggers()):
            return [each or loggers.logger.DummyLogger() for each in tracked]
        self._board = loggers.TensorBoardLogger(
            run.folder, "tensorboard", "module", default_hp_metric=False
        )
        return [self._board]

    @functools.cached_property
    def accelerator(self) -> Any:
        kinds = package_of(self.model).accelerators
        return kinds.CUDAAccelerator() if self.run.device.type == "cuda" else kinds.CPUAccelerator()

    @functools.cached_property
    def profiler(self) -> Any:
        return package_of(self.model).profilers.PassThroughProfiler()

    @property
    def _logger_connector(self) -> Attributes:
        """`LearningRateMonitor` asks this whether a step is logged."""
        is_due = (self._steps_done + 1) % self.log_every_n_steps == 0
        return Attributes("trainer._logger_connector", should_update_logs=is_due)

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_global_zero:
            print(*values, **options)

    # For samerun's own use

    def begin(self, model: Any, run: Any) -> None:
        """Serve this module from now on. The same data may have served a trial's module before."""
        self.model, self.run, self.progress, model.trainer = model, run, None, self
        self.last_step, self.optimizer_steps, self.should_stop = (0, 0, False), None, False
        self.callback_metrics, self.optimizers, self.lr_scheduler_configs = {}, [], []
        vars(self).pop("loggers", None)

    def replace_methods_of(self, model: Any, **methods: Any) -> None:
        """Replace the methods that need a real Trainer, in every LightningModule within `model`."""
        methods |= {"all_gather": self.strategy.all_gather}
        for module in filter(is_lightning_module, model.modules()):
            vars(module).update(methods)

    def go_to_end_of_last_step(self) -> None:
        step, epoch, ends_epoch = self.last_step
        self.progress = SimpleNamespace(
            step=step, epoch=epoch, step_in_epoch=0, ends_epoch=ends_epoch, split="train"
        )

    def flush_logger(self) -> None:
        if "_board" in vars(self):
            self._board.experiment.flush()

    @property
    def _steps_done(self) -> int:
        return self.progress.step if self.progress else 0

    @property
    def _split(self) -> str | None:
        return self.progress.split.partition("/")[0] if self.progress else None

    def _is_regular_validation(self) -> bool:
        """Tell whether this validation is not that of a pause, the best weights or mode=eval."""
        step, every = self.progress.step, self.run.config.train.validate_every
        is_due = self.should_stop or (step % every == 0 if every else self.last_step[2])
        return bool(self.run.config.trains() and step == self.last_step[0] and is_due)

    def _callbacks_of(self, kind: str) -> list[Any]:
        wanted = getattr(package_of(self.model).callbacks, kind)
        return [each for each in self.callbacks if isinstance(each, wanted)]

    def _count_batches(self, split: str) -> list[int]:
        return [self.run.batches_in(key) for key in self.run.sets[split]]
