"""`train.ema`: an exponential moving average of the model's trainable parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from app.core.distributed.base import Runtime


class EMA:
    """Averages like torch's `AveragedModel`: from the first step's weights, and without buffers.

    That class is not used because it copies the model, which a sharded model refuses. If `decay` is
    None, this one holds nothing and changes no weights.
    """

    def __init__(self, decay: float | None, model: nn.Module, runtime: Runtime) -> None:
        self._runtime = runtime
        self._blend = get_ema_multi_avg_fn(decay or 0)
        self._live = {n: p for n, p in model.named_parameters() if decay and p.requires_grad}
        self._averages: dict[str, Tensor] = {}

    def update(self) -> None:
        if self._averages:
            self._blend(self._local(self._averages), self._local(self._live), 0)
        else:
            self._averages = {name: p.detach().clone() for name, p in self._live.items()}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averages as its weights, within the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Tensor]:
        return self._averages

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load the averages. That of a parameter that was frozen until now starts at its value."""
        if state:
            self._averages = {
                name: self._runtime.placed_like(state[name], parameter)
                if name in state
                else parameter.detach().clone()
                for name, parameter in self._live.items()
            }

    def _swap(self) -> None:
        self._runtime.reshard()
        if self._averages:
            pairs = zip(self._local(self._live), self._local(self._averages), strict=True)
            for live, average in pairs:
                held = live.clone()
                live.copy_(average)
                average.copy_(held)

    @torch.no_grad()
    def _local(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return [self._runtime.to_local(tensor).detach() for tensor in tensors.values()]
