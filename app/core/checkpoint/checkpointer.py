"""Saving a mapping of stateful parts as a checkpoint.

To checkpoint something new, give it `state_dict` and `load_state_dict`, and a name in the mapping
that the `Checkpointer` is given. For state that is not sharded, rank 0's copy is saved, and all
ranks load it. No generator state is saved, since all random numbers are derived from the step.
"""

import copy
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from app.core.checkpoint import folders
from app.core.checkpoint.frozen import FrozenWeights
from app.core.checkpoint.stored import PREFIXES, Stateful, prefix_of
from app.core.checkpoint.weights import ModuleState, is_extra_state
from app.core.checkpoint.writing import Destination, Draft, Writer
from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.core.nested import tensors_in, which_are_on_gpu
from app.core.system.machine import free_bytes

# A smaller state is written without a background thread, which takes about a tenth of a second.
_MIN_BACKGROUND_BYTES = 2**25
_SHARE_OF_FREE_MEMORY = 0.5
Files = dict[str, dict[str, Any]]


class Checkpointer:
    """Saves the state of named parts, such as a model and its optimizer, as one checkpoint."""

    def __init__(
        self,
        parts: Mapping[str, Stateful],
        destination: Destination,
        runtime: Runtime,
        loaded: Path | None = None,
    ) -> None:
        """Prepare to save `parts` into the destination's folder.

        If the parts were just restored from a checkpoint in that folder, give its path as `loaded`.
        Later checkpoints then link to its file of frozen weights, instead of writing them again.
        """
        self._parts, self._destination, self._runtime = parts, destination, runtime
        self._writer, self._frozen = Writer(destination, runtime.notices), FrozenWeights(runtime)
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        if loaded:
            self._frozen.adopt(loaded, self._collect()[1])

    def save(
        self,
        step: int,
        log_sizes: dict[str, int] | None = None,
        on_commit: Callable[[str], object] | None = None,
        fast_exit: bool = False,
        in_background: bool = False,
    ) -> None:
        """Save a checkpoint. It is a collective.

        Once the checkpoint is complete, rank 0 calls `on_commit` with its name. `in_background`
        allows this call to return as soon as the state is copied. `fast_exit` saves time by linking
        best.pt instead of copying it.
        """
        self.wait()
        ranks, (state, entries) = self._runtime.ranks, self._collect()
        if self._runtime.device.type == "cuda":
            state["on_gpu"] = _tensors_on_gpu(state, entries)
        state["frozen"] = self._frozen.choose(entries, self._frozen_keys())
        frozen = list(state["frozen"]["shapes"])
        files = self._own_files(state, entries, set(frozen))
        staging = Path()
        if ranks.is_main:
            self._destination.check()
            staging = folders.stage(self._destination.directory)
            self._writer.link_best(staging, frozen)
        staging, source = ranks.broadcast(staging), self._frozen.source
        draft = Draft(staging, step, files, log_sizes or {}, frozen, source, fast_exit)

        def write(ranks: Ranks) -> None:
            self._frozen.source = path = self._writer.write(draft, ranks)
            if ranks.is_main and on_commit:
                on_commit(path.name)

        if in_background and self._should_write_in_background(files):
            draft.files = _copied_to_host(files)
            self._start_thread(write, ranks.for_another_thread())
        else:
            write(ranks)

    def wait(self) -> None:
        """Wait until the last checkpoint is written, and raise the error if writing it failed."""
        if self._thread:
            self._thread.join()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def _start_thread(self, write: Callable[[Ranks], None], ranks: Ranks) -> None:
        def work() -> None:
            try:
                write(ranks)
            except Exception as error:
                self._error = error

        # The thread is a daemon, so that a second Ctrl-C ends the process at once.
        self._thread = threading.Thread(target=work, name="checkpoint", daemon=True)
        self._thread.start()

    def _collect(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the states that are stored as one value, by part, and the other parts' entries.

        A part is stored entry by entry if it has sharded tensors or is listed in `PREFIXES`.
        """
        runtime, state, entries = self._runtime, {}, dict[str, Any]()
        for name, part in self._parts.items():
            own = part.state_dict()
            values = own.values() if isinstance(own, Mapping) else []
            if name in PREFIXES or any(map(runtime.is_sharded_by_rows, values)):
                entries |= {prefix_of(name) + key: value for key, value in own.items()}
            else:
                state[name] = runtime.full_tensors(own)
        return state, entries

    def _frozen_keys(self) -> list[str]:
        modules = {n: part for n, part in self._parts.items() if isinstance(part, ModuleState)}
        return [prefix_of(n) + key for n, part in modules.items() for key in part.frozen_names()]

    def _own_files(self, state: dict[str, Any], entries: dict[str, Any], frozen: set[str]) -> Files:
        """Return the contents of the files that this rank writes, by file name."""
        runtime, rank = self._runtime, self._runtime.ranks.rank
        whole, shapes = dict[str, Any](), dict[str, list[int]]()
        shard_files: Files = {}
        main_files: Files = {}
        for key, value in entries.items():
            if key in frozen and self._frozen.source:
                continue  # an earlier checkpoint's frozen files already hold it
            value = value.detach() if isinstance(value, Tensor) else value
            if not runtime.is_sharded_by_rows(value):
                holder = main_files.setdefault("frozen.pt", {}) if key in frozen else whole
                holder[key] = runtime.full_tensors(value)
            elif key in frozen:
                shard_files.setdefault(f"frozen-{rank}.pt", {})[key] = runtime.to_local(value)
            else:
                shard_files.setdefault(f"shard-{rank}.pt", {})[key] = runtime.to_local(value)
                shapes[key] = list(value.shape)
        count = runtime.shard_count if shapes else 0
        main_files["state.pt"] = state | {"whole": whole, "shapes": shapes, "shards": count}
        if runtime.ranks.is_main:
            return shard_files | main_files
        # Only the ranks of the first replica write, since the others hold the same shards.
        return shard_files if rank < runtime.shard_count else {}

    def _should_write_in_background(self, files: Files) -> bool:
        """Tell whether the state is large, yet a copy fits in host memory. It is a collective."""
        runtime = self._runtime
        size = sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(files))
        writers = min(runtime.shard_count, runtime.placement.ranks_per_node)
        is_large = size > _MIN_BACKGROUND_BYTES
        is_too_large = is_large and size * writers > _SHARE_OF_FREE_MEMORY * free_bytes()
        is_large, is_too_large = map(bool, runtime.ranks.all_reduce_max([is_large, is_too_large]))
        if is_too_large:
            runtime.notices.add(
                "the host has too little free memory for a copy of the state, so training waits "
                "while a checkpoint is written"
            )
        return is_large and not is_too_large


def _tensors_on_gpu(state: dict[str, Any], entries: dict[str, Any]) -> dict[str, list[bool]]:
    """Note where the user's own state is, so that a continued run can put it there again.

    Weights and optimizer state need no note, since they are loaded to their parameter's device.
    """
    own = state | {key: value for key, value in entries.items() if is_extra_state(key)}
    flags = {key: which_are_on_gpu(value) for key, value in own.items()}
    for key in own:
        if key.endswith("optimizer_own"):  # under FSDP, all of it would not fit on one GPU
            flags[key] = [tensor.is_cuda and tensor.ndim == 0 for tensor in tensors_in(own[key])]
    return {key: of_tensors for key, of_tensors in flags.items() if any(of_tensors)}


def _copied_to_host(files: Files) -> Files:
    """Copy all that is about to be saved into CPU memory, so that training can go on meanwhile.

    A tensor that appears under several names, such as a tied weight, is copied only once.
    """
    copies: dict[object, Tensor] = {}
    memo = {}
    for tensor in tensors_in(files):
        view: object = id(tensor)
        if tensor.layout == torch.strided:
            view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if view not in copies:
            copies[view] = _copy_on_host(tensor.detach())
        memo[id(tensor)] = copies[view]
    return copy.deepcopy(files, memo)


def _copy_on_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the host, if possible into memory that NumPy allocates.

    Page faults take most of the copy's time. NumPy asks Linux for huge pages, and torch does not.
    """
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    if not (is_plain and tensor.numel()):
        return tensor.to("cpu", copy=True)
    memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype)
    strides = torch.empty_like(tensor, device="meta").stride()
    return memory.as_strided(tensor.shape, strides).copy_(tensor)
