"""Prepare a LightningModule for loading its trained weights outside a run."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from app.adapters.overridden import is_overridden
from app.adapters.trainer import TrainerStandIn
from app.core.checkpoint.weights import match_names


class _TrainerWithLazyData(TrainerStandIn):
    """Stands in for the Trainer of a stored module, and builds the data only if it is used."""

    def __init__(self, build_data: Callable[[], Any]) -> None:
        super().__init__(SimpleNamespace(rank=0, local_rank=0, is_main=True))
        self._build_data = build_data
        del self.datamodule  # or it would hide the cached property

    @functools.cached_property
    def datamodule(self) -> Any:
        """Build the data on first use, since only a module that asks for it needs it."""
        return self._build_data().trainer.datamodule


def setup_stored_module(
    module: Any, config: Any, result: dict[str, Any], names: set[str], data: Callable[[], Any]
) -> None:
    """Call the module's `setup` and `configure_model`, in which it may build some of its layers.

    `result` is the stored run's result, `names` are the names of its stored tensors, and `data`
    builds its data.
    """
    own = module.state_dict().keys()
    if is_overridden(module, "train_dataloader") and match_names(names, own).keys() == own:
        return  # no layer is missing, so its setup would only load data
    steps, steps_per_epoch = result["total_steps"], result["steps_per_epoch"]
    module.trainer = trainer = _TrainerWithLazyData(data)
    trainer.model, trainer.run = module, SimpleNamespace(config=config, folder=None)
    trainer.run.device = module.device
    trainer.run.total_steps, trainer.run.steps_per_epoch = steps, steps_per_epoch
    trainer.run.epochs = math.ceil(steps / steps_per_epoch) if steps_per_epoch else steps_per_epoch
    module.setup("fit")
    module.configure_model()
    module.trainer = None
