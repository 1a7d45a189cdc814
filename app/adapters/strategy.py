"""The object that a Lightning module finds as `self.trainer.strategy`."""

from pathlib import Path
from typing import Any

from app.errors import Refusal


class Unsupported(Refusal, AttributeError):
    """Raised for a missing trainer attribute. As an `AttributeError`, it lets hasattr() work."""

    def __init__(self, path: str) -> None:
        super().__init__(
            f"self.{path} does not exist under samerun, or not yet at this point. "
            "docs/reference/lightning.md lists the supported attributes."
        )

    def __reduce__(self) -> Any:
        return Refusal, self.args


class Attributes:
    """A part of the Trainer of which some attributes can be read, and none can be set."""

    def __init__(self, path: str, **values: Any) -> None:
        vars(self).update(values, _path=path)

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(f"{vars(self).get('_path')}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise Refusal(f"setting self.{self._path}.{name} has no effect. Use the run's config.")


class StrategyStandIn(Attributes):
    """Acts as the strategy of one device, whose hooks have the results of all ranks already."""

    def __init__(self, trainer: Any, ranks: Any) -> None:
        super().__init__("trainer.strategy", _trainer=trainer, _ranks=ranks, world_size=1)
        vars(self).update(is_global_zero=ranks.is_main, global_rank=ranks.rank)
        vars(self).update(local_rank=ranks.local_rank, node_rank=0)

    @property
    def root_device(self) -> Any:
        return self._trainer.run.device

    def barrier(self, name: str | None = None) -> None:
        self._ranks_outside_step("barrier").barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._ranks_outside_step("broadcast").broadcast(obj, src)

    def reduce_boolean_decision(self, decision: Any, all: bool = True) -> bool:
        decisions = self._ranks_outside_step("reduce_boolean_decision").all_gather(bool(decision))
        return False not in decisions if all else True in decisions

    def reduce(self, tensor: Any, *_: Any, **__: Any) -> Any:
        self._ranks_outside_step("reduce")
        return tensor

    def all_gather(self, data: Any, *_: Any, **__: Any) -> Any:
        if self._trainer.is_in_step:
            raise Refusal(
                "self.all_gather in a step would make the result depend on the number of ranks. "
                "Gather in an epoch-end hook or, for a contrastive loss, write a task with "
                "batch_loss."
            )
        return data

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._ranks.is_main:
            Path(filepath).unlink(missing_ok=True)

    def _ranks_outside_step(self, method: str) -> Any:
        if self._trainer.is_in_step and self._ranks.size > 1:
            raise Refusal(
                f"self.trainer.strategy.{method} is called in a step, which sees one micro-batch. "
                "Call it in a hook, which runs alike on all ranks, or use strategy=none."
            )
        return self._ranks
