"""A stored checkpoint, opened for reading under any strategy. docs/runs.md describes the format."""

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

# A part's state is stored under its name. One that holds sharded tensors is stored entry by entry,
# under "<name>/", so that each rank writes its own rows. The format stores these that way always.
PREFIXES = {
    "model": "module/model.",
    "task": "module/task.",
    "optimizer": "optimizer/",
    "average": "average/",
}
BEST, BEST_WITHOUT_FROZEN = "best.pt", "best-trained.pt"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def prefix_of(name: str) -> str:
    return PREFIXES.get(name, f"{name}/")


class Checkpoint:
    def __init__(self, path: Path, runtime: Runtime | None = None) -> None:
        """With a runtime that shards, this rank reads only its rows of what was stored in rows."""
        self._path, self._runtime = path, runtime
        self._file = functools.cache(lambda name: weights.read(path / f"{name}.pt"))
        self._state = state = self._file("state")
        # Under "shapes", each key of the frozen files, with None unless it is stored in rows.
        self.frozen: dict[str, Any] = state.get("frozen", {"shapes": {}, "shards": 0})
        in_rows = state["shapes"] if "shapes" in state else self._shapes_of_shards()
        self._shapes = dict.fromkeys(state["whole"]) | in_rows | self.frozen["shapes"]

    def state_of(self, name: str) -> Any:
        """None if nothing was stored for that part."""
        prefix = prefix_of(name)
        entries = _Entries(
            self, {k.removeprefix(prefix): k for k in self._shapes if k.startswith(prefix)}
        )
        if entries or name in PREFIXES:
            return entries
        return self._where_it_was(name, self._state.get(name))

    def load(self, parts: Mapping[str, Stateful]) -> None:
        """A part for which nothing was stored stays as it was built."""
        for name, part in parts.items():
            state = self.state_of(name)
            # A GradScaler that is off saves {}, which one that is on would refuse.
            if state is not None and not (isinstance(state, dict) and not state):
                part.load_state_dict(state)

    def entry(self, key: str) -> Any:
        shape, runtime = self._shapes[key], self._runtime
        if shape is None:
            is_frozen = key in self.frozen["shapes"]
            whole = self._file("frozen") if is_frozen else self._state["whole"]
            return self._where_it_was(key, whole[key])
        if runtime is None:
            return self._rows(key, range(shape[0]))
        return runtime.from_own_rows(self._rows(key, runtime.own_rows(shape[0])), shape)

    def on_saved_devices(self, name: str, state: Mapping[str, Any]) -> dict[str, Any]:
        """Move what a weights file holds of a part to where that part had it in this checkpoint."""
        return {key: self._where_it_was(prefix_of(name) + key, state[key]) for key in state}

    def copy_best_to(self, target: Path) -> None:
        """The run's best.pt as it was then. If there was none, there is none afterwards."""
        if (self._path / BEST).exists():
            copy_file(self._path / BEST, target)
        elif (self._path / BEST_WITHOUT_FROZEN).exists():
            trained, frozen = weights.read(self._path / BEST_WITHOUT_FROZEN), self.state_of("model")
            weights.write(target, {n: frozen[n] if v is None else v for n, v in trained.items()})
        else:
            target.unlink(missing_ok=True)

    def _where_it_was(self, key: str, value: Any) -> Any:
        """Put the tensors that were on a GPU when they were saved on this rank's device."""
        if self._runtime is None:
            return value
        return back_to_gpu(value, self._state.get("on_gpu", {}).get(key, []), self._runtime.device)

    def _rows(self, key: str, rows: range) -> Tensor:
        """From those files alone that hold them."""
        is_frozen, length = key in self.frozen["shapes"], self._shapes[key][0]
        stem, count = (
            ("frozen", self.frozen["shards"]) if is_frozen else ("shard", self._state["shards"])
        )
        each = max(1, len(rows_of_shard(length, 0, count)))
        first = min(rows.start // each, count - 1)
        pieces = [
            self._file(f"{stem}-{n}")[key][max(0, rows.start - n * each) : rows.stop - n * each]
            for n in range(first, max(first, (rows.stop - 1) // each) + 1)
        ]
        return torch.cat(pieces)

    def _shapes_of_shards(self) -> dict[str, list[int]]:
        """For a checkpoint that does not list them."""
        shards = [self._file(f"shard-{n}") for n in range(self._state["shards"])]
        return {
            key: [sum(len(shard[key]) for shard in shards), *tensor.shape[1:]]
            for key, tensor in (shards[0] if shards else {}).items()
        }


class _Entries(Mapping[str, Any]):
    """Those of one part. A tensor is read only when it is asked for."""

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
