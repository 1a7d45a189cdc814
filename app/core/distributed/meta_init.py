"""A large model that a node's ranks build once, and share until each has taken its part.

Every rank runs the constructor, but only the node's first gives the weights memory and values. The
others' are on the meta device, until they are mapped from the first rank's.
"""

import hashlib
import io
import itertools
import mmap
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import torch
from torch import Tensor, nn

from app.core.distributed.base import Runtime
from app.core.fingerprints import Fingerprint
from app.core.seeding import generator_states, set_generator_states
from app.core.system.machine import file_in_memory
from app.core.system.memory import release_memory, trim_heap

# A model's first weights are real on every rank, so a small one is built as if by each alone.
_REAL_BYTES = 2**24


def build_once_a_node(build: Callable[[], Any], runtime: Runtime) -> Any:
    """Every rank must ask. `build` seeds the generators itself."""
    ranks = runtime.ranks
    has_company = ranks.size > 1 and runtime.placement.ranks_a_node > 1
    if runtime.keeps_model_on_host or not has_company or sys.platform != "linux":
        return build()
    model, obstacle = _built(build, on_meta_device=ranks.local_rank > 0)
    if not ranks.all_reduce_max([_has_meta_tensors(model) or bool(obstacle)])[0]:
        return model
    if not (obstacle := _share(model, obstacle, runtime)):
        return model
    runtime.notices.add(f"each rank builds the whole model, since {obstacle}")
    del model
    release_memory()
    return build()  # on all ranks again, as the constructor may wait for the others


def _built(build: Callable[[], Any], on_meta_device: bool) -> tuple[Any, str | None]:
    seen: dict[int, nn.Parameter] = {}  # the real ones

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        is_plain = type(parameter) is nn.Parameter and parameter.is_cpu
        # A recurrent layer has weak references to its own, which then could not be swapped.
        if (
            not (on_meta_device and is_plain)
            or id(parameter) in seen
            or isinstance(module, nn.RNNBase)
        ):
            return None
        if sum(p.nbytes for p in [*seen.values(), parameter]) <= _REAL_BYTES:
            seen[id(parameter)] = parameter
            return None
        meta_tensor = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        vars(meta_tensor).update(vars(parameter))
        return meta_tensor

    # On the first rank too, so that the model's own hooks get the same numbers on all.
    with nn.modules.module.register_module_parameter_registration_hook(emptied):
        if not on_meta_device:
            return build(), None
        try:
            with warnings.catch_warnings(action="ignore"):  # the first rank gives any real ones
                return build(), None
        except Exception:
            return None, "its constructor needs the values of its weights"


def _share(model: Any, obstacle: str | None, runtime: Runtime) -> str | None:
    """Give each node's ranks the tensors of its first. Returns what has kept any rank from that."""
    ranks, outline, path = runtime.ranks, None, None
    if not ranks.local_rank and _has_meta_tensors(model):
        obstacle = "its constructor leaves tensors on the meta device"
    with ExitStack() as cleanup:
        if not obstacle:
            try:
                outline = _outline(model)
            except Exception:
                obstacle = "it cannot be pickled to compare the ranks' copies"
        if not obstacle and not ranks.local_rank:
            file = cleanup.enter_context(file_in_memory())
            _map(model, file, is_source=True)
            path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        told = ranks.all_gather((obstacle, outline, path))
        _, first_outline, path = told[ranks.rank - ranks.local_rank]
        obstacle = next((each for each, _, _ in told if each), None)
        if not obstacle and outline != first_outline:
            obstacle = "more than its parameters and buffers follows from the weights or the rank"
        if not obstacle and ranks.local_rank:
            try:
                _map(model, cleanup.enter_context(Path(str(path)).open("rb")), is_source=False)
            except (OSError, RuntimeError) as error:
                obstacle = f"the first rank's weights cannot be mapped ({error})"
            if not obstacle and _has_meta_tensors(model):  # Fabric would reset all its weights
                obstacle = "some of its tensors cannot be mapped from the first rank's"
        set_generator_states(ranks.broadcast(generator_states()))
        return next(filter(None, ranks.all_gather(obstacle)), None)


def _tensors_of(model: nn.Module) -> list[Tensor]:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]


def _has_meta_tensors(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(tensor.is_meta for tensor in _tensors_of(model))


@torch.no_grad()
def _map(model: nn.Module, file: BinaryIO, is_source: bool) -> None:
    """The mapping is private, so a page is copied for the rank that writes to it."""
    tensors = [tensor for tensor in _tensors_of(model) if tensor.numel()]
    pages = [(tensor.nbytes + mmap.PAGESIZE - 1) // mmap.PAGESIZE for tensor in tensors]
    *offsets, size = (n * mmap.PAGESIZE for n in itertools.accumulate(pages, initial=0))
    if is_source:
        file.truncate(size)
    memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
    for tensor, offset in zip(tensors, offsets, strict=True):
        strides = torch.empty_like(tensor, device="meta").stride()
        if is_source:
            laid_out = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)
            file.seek(offset)
            file.write(laid_out.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
            file.flush()
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
        values = flat.as_strided(tensor.shape, strides)
        # The others outlast sharding, and would keep the mapping alive.
        may_be_mapped = isinstance(tensor, nn.Parameter) and tensor.ndim > 0
        if tensor.is_meta:  # also a buffer that was computed from a weight
            _fill(tensor, values if may_be_mapped else values.clone())
        elif may_be_mapped and tensor.is_cpu:
            tensor.data = values
            trim_heap()
        else:
            tensor.copy_(values)


def _fill(meta_tensor: Tensor, values: Tensor) -> None:
    if isinstance(meta_tensor, nn.Parameter):
        values = nn.Parameter(values, meta_tensor.requires_grad)
    vars(values).update(vars(meta_tensor))
    torch.utils.swap_tensors(meta_tensor, values)


def _outline(model: nn.Module) -> str:
    """A hash of all that the model holds, but for the values of its parameters and buffers."""
    numbers = {id(tensor): number for number, tensor in enumerate(_tensors_of(model))}

    class Outliner(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, set | frozenset):  # whose order follows the process
                return sorted(map(repr, value))
            if isinstance(value, type):  # which cloudpickle may give a random name
                return repr(value).encode()
            if isinstance(value, str):  # of which pickle would note whether they are one object
                return value.encode()
            if not isinstance(value, Tensor):
                return None
            is_weight = id(value) in numbers
            content = (
                numbers[id(value)]
                if is_weight
                else value.is_meta or Fingerprint(value, in_full=True)
            )
            return repr([value.shape, value.dtype, value.requires_grad, content]).encode()

    pickled = io.BytesIO()
    Outliner(pickled).dump(model)
    return hashlib.sha256(pickled.getvalue()).hexdigest()
