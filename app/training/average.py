"""`train.ema`: an exponential moving average of the model's trainable parameters."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from app.runtime.plain import Runtime


class Average:
    """As torch's `AveragedModel`: it begins at the first step's weights, and has no buffers.

    That class copies the model, which a sharded one refuses. With no decay, this one is empty.
    """

    def __init__(self, decay: float | None, model: nn.Module, runtime: Runtime) -> None:
        self._runtime = runtime
        self._blend = get_ema_multi_avg_fn(decay or 0)
        self._live = {n: p for n, p in model.named_parameters() if decay and p.requires_grad}
        self._averages: dict[str, Tensor] = {}

    def update(self) -> None:
        if not self._live:
            return
        if self._averages:
            self._blend(self._own(self._averages), self._own(self._live), 0)
        else:
            self._averages = {name: p.detach().clone() for name, p in self._live.items()}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within, the model has the averages for its weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def by_name(self) -> dict[str, Tensor]:
        return self._averages

    def load(self, names: Iterable[str], fetch: Callable[[str], Tensor]) -> None:
        """A parameter that was frozen until now begins at its own value."""
        if stored := set(names):
            self._averages = {
                name: self._runtime.placed_like(fetch(name), p)
                if name in stored
                else p.detach().clone()
                for name, p in self._live.items()
            }

    def _swap(self) -> None:
        self._runtime.drop_gathered()
        if self._averages:
            for live, average in zip(self._own(self._live), self._own(self._averages), strict=True):
                held = live.clone()
                live.copy_(average)
                average.copy_(held)

    @torch.no_grad()
    def _own(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        rows = [(tensor, self._runtime.own_rows(tensor)) for tensor in tensors.values()]
        return [(tensor if own is None else own).detach() for tensor, own in rows]
