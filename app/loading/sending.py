"""How a worker sends a batch's tensors to its rank."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

_MOST_BYTES_BY_VALUE = 2**19


def send_small_tensors_by_value() -> None:
    """Call it in a worker. torch shares each tensor's memory, which takes a connection of its own.

    Whole storages are sent, so that views keep their strides, on which a kernel's bits depend.
    """
    ForkingPickler.register(torch.UntypedStorage, _reduce)


def _reduce(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "cpu" or not 0 < storage.nbytes() <= _MOST_BYTES_BY_VALUE:
        return reduce_storage(storage)
    return _storage, (torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes(),)


def _storage(content: bytes) -> torch.UntypedStorage:
    tensor = torch.empty(len(content), dtype=torch.uint8)
    tensor.numpy().data[:] = content
    return tensor.untyped_storage()
