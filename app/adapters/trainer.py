"""The object that a Lightning module or data module finds as `self.trainer`."""

import functools
from pathlib import Path
from typing import Any

from app.core.optional_methods import is_lightning_module
from app.errors import Refusal


class Unsupported(Refusal, AttributeError):
    """Raised for a missing trainer attribute. As an `AttributeError`, it lets hasattr() work."""


class TrainerStandIn:
    """Offers the supported attributes of Lightning's Trainer, and refuses all others.

    It always reports one device, since batches are global and hooks see the results of all ranks.
    """

    belongs_to_the_run = True  # so fingerprints of the user's objects leave it out
    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    sanity_checking = fast_dev_run = should_stop = False
    progress_bar_callback = checkpoint_callback = ckpt_path = None

    def __init__(self, ranks: Any) -> None:
        self.global_rank, self.local_rank = ranks.rank, ranks.local_rank
        self.is_global_zero = ranks.is_main
        self.datamodule: Any = None
        self.run: Any = None  # a RunSetup, once there is a model
        self.progress: Any = None  # a Progress, once the model trains or is evaluated
        self.optimizers: list[Any] = []
        self.schedulers: list[Any] = []
        self.callback_metrics: dict[str, Any] = {}
        # A module that reads the run's length may have built a schedule that depends on it.
        self.length_was_read = False
        self.is_in_step = False  # in training_step, validation_step or their like
        self.train_dataloader: Any = None

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(
            f"self.trainer.{name} does not exist under samerun, or not yet at this point. "
            "docs/lightning.md lists the supported attributes."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "should_stop":
            raise Refusal("setting self.trainer.should_stop has no effect. Use train.patience.")
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: Any) -> "TrainerStandIn":
        return self

    @property
    def current_epoch(self) -> int:
        return self.progress.epoch if self.progress else 0

    @property
    def global_step(self) -> int:
        return self.progress.step if self.progress else 0

    @property
    def is_last_batch(self) -> bool:
        return bool(self.progress and self.progress.ends_epoch)

    training = property(lambda self: self._is_in("train"))
    validating = property(lambda self: self._is_in("val"))
    testing = property(lambda self: self._is_in("test"))
    predicting = property(lambda self: self._is_in("predict"))
    logged_metrics = property(lambda self: self.callback_metrics)
    lightning_module = property(lambda self: self.model)
    precision = property(lambda self: self.run.config.precision.name)
    num_training_batches = property(lambda self: self.run.steps_per_epoch or float("inf"))
    log_dir = default_root_dir = property(lambda self: str(self.run.folder))
    loggers = property(lambda self: [self.logger])

    @property
    def max_epochs(self) -> int:
        self.length_was_read = True
        if self.run.epochs is None:
            raise Refusal("trainer.max_epochs is unknown, as the training data has no __len__.")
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
    def logger(self) -> Any:
        """Return a TensorBoard logger for the module's images and text.

        It writes nothing on ranks other than 0, or for a trial's model, which has no run folder.
        """
        from lightning.pytorch.loggers import TensorBoardLogger
        from lightning.pytorch.loggers.logger import DummyLogger

        folder: Path | None = self.run.folder
        if folder is None or not self.is_global_zero:
            return DummyLogger()
        return TensorBoardLogger(folder, "tensorboard", "module", default_hp_metric=False)

    def replace_methods_of(self, model: Any, logged: Any) -> None:
        """Replace the methods that need a real Trainer, in every LightningModule within `model`."""
        for module in filter(is_lightning_module, model.modules()):
            vars(module).update(
                log=logged.log,
                log_dict=logged.log_dict,
                all_gather=self._all_gather,
                optimizers=lambda *_, **__: self.optimizers[0],
                lr_schedulers=self._lr_schedulers,
            )

    def flush_logger(self) -> None:
        if "logger" in vars(self):
            self.logger.experiment.flush()

    def _all_gather(self, data: Any, *_: Any, **__: Any) -> Any:
        if self.is_in_step:
            raise Refusal(
                "self.all_gather in a step would make the result depend on the number of ranks. "
                "Gather in an epoch-end hook or, for a contrastive loss, write a task with "
                "batch_loss."
            )
        return data  # the hook has the results of all ranks already

    def _lr_schedulers(self) -> Any:
        if len(self.schedulers) == 1:
            return self.schedulers[0]
        return self.schedulers or None

    def _is_in(self, split: str) -> bool:
        return bool(self.progress and self.progress.split.partition("/")[0] == split)
