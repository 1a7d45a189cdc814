"""Lets a script initialize weights that FSDP has sharded, with the draws of one device."""

from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from app.core.distributed.base import Runtime


class ShardedDraws(TorchDispatchMode):
    """Fills a sharded tensor with random numbers as a whole, of which each rank keeps its rows.

    torch would give each shard the same numbers. The mode slows every operation, so it is on only
    for the script's own code outside `session.steps`.
    """

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._runtime, self._undo = runtime, ExitStack()

    def turn_on(self) -> None:
        self.turn_off()
        if self._runtime.shards_weights:
            self._undo.enter_context(self)

    def turn_off(self) -> None:
        self._undo.close()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        runtime, is_random = self._runtime, torch.Tag.nondeterministic_seeded in function.tags
        if not (is_random and args and runtime.is_sharded_by_rows(args[0])):
            return function(*args, **(kwargs or {}))
        sharded, *others = args
        result = function(runtime.full_tensor(sharded.detach()).clone(), *others, **(kwargs or {}))
        rows = runtime.placed_like(result, sharded)
        return sharded.copy_(rows) if function.overloadpacket.__name__.endswith("_") else rows
