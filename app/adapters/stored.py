"""A trained module's `setup`, in which it may build some of its layers, outside a run."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from app.adapters.overridden import is_overridden
from app.adapters.trainer import TrainerStandIn


class _Trainer(TrainerStandIn):
    def __init__(self, build_data: Callable[[], Any]) -> None:
        super().__init__(SimpleNamespace(rank=0, local_rank=0, is_main=True))
        self._build_data = build_data
        del self.datamodule

    @functools.cached_property
    def datamodule(self) -> Any:
        """Only a module that asks for it needs the data."""
        return self._build_data().trainer.datamodule


def set_up(
    module: Any, config: Any, result: dict[str, Any], names: set[str], data: Callable[[], Any]
) -> None:
    """`names` are those of the stored tensors."""
    if is_overridden(module, "train_dataloader") and names == module.state_dict().keys():
        return  # its setup is for the data
    steps, steps_per_epoch = result["total_steps"], result["steps_per_epoch"]
    module.trainer = trainer = _Trainer(data)
    trainer.model, trainer.run = module, SimpleNamespace(config=config, folder=None)
    trainer.run.total_steps, trainer.run.steps_per_epoch = steps, steps_per_epoch
    trainer.run.epochs = steps_per_epoch and math.ceil(steps / steps_per_epoch)
    module.setup("fit")
    module.configure_model()
    module.trainer = None
