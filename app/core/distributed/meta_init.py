"""Building a large model once on each node, and sharing it until each rank has taken its part.

Every rank runs the constructor, but only the node's first rank gives the weights memory and values.
The other ranks create theirs on the meta device, and then memory-map the first rank's.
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

# This many bytes of parameters are real on every rank, so a small model is built in the usual way.
_REAL_BYTES = 2**24


def build_once_per_node(build: Callable[[], Any], runtime: Runtime) -> Any:
    """Return `build()`, with its weights in memory only once on each node. It is a collective.

    `build` must seed the generators itself. If the weights cannot be shared, every rank builds the
    whole model, and a notice says why.
    """
    ranks = runtime.ranks
    shares_node = ranks.size > 1 and runtime.placement.ranks_per_node > 1
    if runtime.keeps_model_on_host or not shares_node or sys.platform != "linux":
        return build()
    model, obstacle = _try_build(build, on_meta_device=ranks.local_rank > 0)
    if not ranks.is_true_on_any(_has_meta_tensors(model) or bool(obstacle)):
        return model
    obstacle = _share(model, obstacle, runtime)
    if not obstacle:
        return model
    runtime.notices.add(f"each rank builds the whole model, since {obstacle}")
    del model
    release_memory()
    return build()  # on all ranks again, as the constructor may wait for the others


def _try_build(build: Callable[[], Any], on_meta_device: bool) -> tuple[Any, str | None]:
    """Return the model and None, or None and the reason why the meta device cannot build it."""
    kept_real: dict[int, nn.Parameter] = {}

    def move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        is_plain = type(parameter) is nn.Parameter and parameter.is_cpu
        if not on_meta_device or not is_plain or id(parameter) in kept_real:
            return None
        # A recurrent layer holds weak references to its weights, which `swap_tensors` refuses.
        if isinstance(module, nn.RNNBase):
            return None
        if sum(p.nbytes for p in [*kept_real.values(), parameter]) <= _REAL_BYTES:
            kept_real[id(parameter)] = parameter
            return None
        meta_tensor = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        vars(meta_tensor).update(vars(parameter))
        return meta_tensor

    # The first rank registers the hook too, so that the model's hooks get the same ids everywhere.
    with nn.modules.module.register_module_parameter_registration_hook(move_to_meta):
        if not on_meta_device:
            return build(), None
        try:
            with warnings.catch_warnings(action="ignore"):  # the first rank shows the real ones
                return build(), None
        except Exception:
            return None, "its constructor needs the values of its weights"


def _share(model: Any, obstacle: str | None, runtime: Runtime) -> str | None:
    """Give all ranks of a node its first rank's tensors. Return None, or why that has failed."""
    ranks, structure, path = runtime.ranks, None, None
    if ranks.local_rank == 0 and _has_meta_tensors(model):
        obstacle = "its constructor leaves tensors on the meta device"
    with ExitStack() as cleanup:
        if not obstacle:
            try:
                structure = _hash_structure(model)
            except Exception:
                obstacle = "it cannot be pickled to compare the ranks' copies"
        if not obstacle and ranks.local_rank == 0:
            file = cleanup.enter_context(file_in_memory())
            _map_weights(model, file, is_source=True)
            path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        gathered = ranks.all_gather((obstacle, structure, path))
        _, first_structure, path = gathered[ranks.rank - ranks.local_rank]
        obstacle = next((each for each, _, _ in gathered if each), None)
        if not obstacle and structure != first_structure:
            obstacle = "one of its attributes depends on the weights' values or on the rank"
        if not obstacle and ranks.local_rank > 0:
            try:
                _map_weights(
                    model, cleanup.enter_context(Path(str(path)).open("rb")), is_source=False
                )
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
def _map_weights(model: nn.Module, file: BinaryIO, is_source: bool) -> None:
    """Back the model's weights by a memory map of `file`, which the source rank writes first.

    The mapping is private, so a page is copied for the rank that writes to it.
    """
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
        # Buffers and scalars are not sharded, and so would keep the mapping alive for good.
        may_be_mapped = isinstance(tensor, nn.Parameter) and tensor.ndim > 0
        if tensor.is_meta:  # a parameter, or a buffer that was computed from one
            _materialize(tensor, values if may_be_mapped else values.clone())
        elif may_be_mapped and tensor.is_cpu:
            tensor.data = values
            trim_heap()
        else:
            tensor.copy_(values)


def _materialize(meta_tensor: Tensor, values: Tensor) -> None:
    """Turn a meta tensor into a real one in place, so that all references to it stay valid."""
    if isinstance(meta_tensor, nn.Parameter):
        values = nn.Parameter(values, meta_tensor.requires_grad)
    vars(values).update(vars(meta_tensor))
    torch.utils.swap_tensors(meta_tensor, values)


def _hash_structure(model: nn.Module) -> str:
    """Return a hash of all that the model holds, except the values of parameters and buffers."""
    numbers = {id(tensor): number for number, tensor in enumerate(_tensors_of(model))}

    class StructurePickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, set | frozenset):  # its order differs between processes
                return sorted(map(repr, value))
            if isinstance(value, type):  # cloudpickle may give a class a random id
                return repr(value).encode()
            if isinstance(value, str):  # pickle would record which equal strings are one object
                return value.encode()
            if not isinstance(value, Tensor):
                return None
            content: object
            if id(value) in numbers:  # a parameter or a buffer
                content = numbers[id(value)]
            elif value.is_meta:
                content = True
            else:
                content = Fingerprint(value, in_full=True)
            return repr([value.shape, value.dtype, value.requires_grad, content]).encode()

    pickled = io.BytesIO()
    StructurePickler(pickled).dump(model)
    return hashlib.sha256(pickled.getvalue()).hexdigest()
