"""Reading a stored checkpoint under any strategy. docs/reference/runs.md describes the format."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from app.core.checkpoint import weights
from app.core.distributed.base import Runtime, rows_of_shard
from app.core.nested import back_to_gpu
from app.core.system.files import copy_file

# A part's state is stored under its name. A part with sharded tensors is stored entry by entry,
# under "<name>/", so that each rank writes its own rows. The parts below are always stored entry by
# entry, under these prefixes.
PREFIXES = {
    "model": "module/model.",
    "task": "module/task.",
    "optimizer": "optimizer/",
    "average": "average/",
}
BEST, BEST_WITHOUT_FROZEN = "best.pt", "best-trained.pt"


class Stateful(Protocol):
    """Anything whose state a checkpoint can hold."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def prefix_of(name: str) -> str:
    return PREFIXES.get(name, f"{name}/")


class Checkpoint:
    """One stored checkpoint, from which the parts of a run can be loaded."""

    def __init__(self, path: Path, runtime: Runtime | None = None) -> None:
        """Open a checkpoint. With a runtime that shards, each rank reads only its own rows."""
        self._path, self._runtime = path, runtime
        # A checkpoint is verified once, by its manifest, so that no rank has to read all of it.
        self._file = functools.cache(lambda name: weights.read(path / f"{name}.pt", verify=False))
        self._state = state = self._file("state")
        # "shapes" maps each key in the frozen files to its shape, or to None if it is not sharded.
        self.frozen: dict[str, Any] = state.get("frozen", {"shapes": {}, "shards": 0})
        sharded = state["shapes"] if "shapes" in state else self._shapes_of_shards()
        self._shapes = dict.fromkeys(state["whole"]) | sharded | self.frozen["shapes"]

    def state_of(self, name: str) -> Any:
        """Return the stored state of one part.

        If nothing was stored for it, return None, or an empty mapping for a part in `PREFIXES`.
        """
        prefix = prefix_of(name)
        entries = _Entries(
            self, {k.removeprefix(prefix): k for k in self._shapes if k.startswith(prefix)}
        )
        if entries or name in PREFIXES:
            return entries
        return self._restore_devices(name, self._state.get(name))

    def load(self, parts: Mapping[str, Stateful]) -> None:
        """Load each part's state. A part for which nothing was stored stays as it was built."""
        for name, part in parts.items():
            state = self.state_of(name)
            # A GradScaler that is off saves {}, which one that is on would refuse.
            if state is not None and not (isinstance(state, dict) and not state):
                part.load_state_dict(state)

    def entry(self, key: str) -> Any:
        """Read one entry by its full key. A sharded tensor is sharded anew for this runtime."""
        shape, runtime = self._shapes[key], self._runtime
        if shape is None:
            is_frozen = key in self.frozen["shapes"]
            whole = self._file("frozen") if is_frozen else self._state["whole"]
            return self._restore_devices(key, whole[key])
        if runtime is None:
            return self._rows(key, range(shape[0]))
        return runtime.from_own_rows(self._rows(key, runtime.own_rows(shape[0])), shape)

    def on_saved_devices(self, name: str, state: Mapping[str, Any]) -> dict[str, Any]:
        """Move a part's `state` from a weights file to the devices it had in this checkpoint."""
        return {key: self._restore_devices(prefix_of(name) + key, state[key]) for key in state}

    def copy_best_to(self, target: Path) -> None:
        """Restore best.pt as it was at this checkpoint. If there was none, delete `target`."""
        if (self._path / BEST).exists():
            copy_file(self._path / BEST, target)
        elif (self._path / BEST_WITHOUT_FROZEN).exists():
            trained, frozen = weights.read(self._path / BEST_WITHOUT_FROZEN), self.state_of("model")
            weights.write(target, {n: frozen[n] if v is None else v for n, v in trained.items()})
        else:
            target.unlink(missing_ok=True)

    def _restore_devices(self, key: str, value: Any) -> Any:
        """Put the tensors that were on a GPU when they were saved on this rank's device."""
        if self._runtime is None:
            return value
        return back_to_gpu(value, self._state.get("on_gpu", {}).get(key, []), self._runtime.device)

    def _rows(self, key: str, rows: range) -> Tensor:
        """Read these rows of a sharded tensor, opening only the files that hold them."""
        is_frozen, length = key in self.frozen["shapes"], self._shapes[key][0]
        if is_frozen:
            stem, count = "frozen", self.frozen["shards"]
        else:
            stem, count = "shard", self._state["shards"]
        rows_per_shard = max(1, len(rows_of_shard(length, 0, count)))
        first = min(rows.start // rows_per_shard, count - 1)
        last = max(first, (rows.stop - 1) // rows_per_shard)
        pieces = []
        for number in range(first, last + 1):
            shard, offset = self._file(f"{stem}-{number}")[key], number * rows_per_shard
            pieces.append(shard[max(0, rows.start - offset) : rows.stop - offset])
        return torch.cat(pieces)

    def _shapes_of_shards(self) -> dict[str, list[int]]:
        """Work out the sharded tensors' full shapes, for a checkpoint that does not list them."""
        shards = [self._file(f"shard-{n}") for n in range(self._state["shards"])]
        if not shards:
            return {}
        return {
            key: [sum(len(shard[key]) for shard in shards), *tensor.shape[1:]]
            for key, tensor in shards[0].items()
        }


class _Entries(Mapping[str, Any]):
    """The stored entries of one part. A tensor is read only when it is asked for."""

    def __init__(self, checkpoint: Checkpoint, keys: dict[str, str]) -> None:
        self._checkpoint, self._keys = checkpoint, keys

    def __getitem__(self, name: str) -> Any:
        return self._checkpoint.entry(self._keys[name])

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
