"""Frozen weights, which a run writes once. Each later checkpoint has links to the same files."""

import copy
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from app.core.checkpoint import folders
from app.core.checkpoint.stored import Checkpoint
from app.core.distributed.base import Runtime
from app.core.fingerprints import fingerprint_by_place

# Less is written with the rest, since damage to a shared file reaches every checkpoint.
_WORTH_SHARING_BYTES = 2**18


class FrozenWeights:
    """A hook may change a frozen parameter, which is from then on saved like any other."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.source: Path | None = None  # the newest checkpoint, which has the files
        self._stored: dict[str, Any] = {}
        self._fingerprints: dict[str, int] = {}  # of this rank's rows, as they are in the files

    def adopt(self, checkpoint: Path, entries: Mapping[str, Any]) -> None:
        """Go on with the files of the checkpoint that `entries` were just loaded from."""
        self._stored = Checkpoint(checkpoint).frozen
        self._fingerprints = {
            key: self._fingerprint(entries[key]) for key in self._stored["shapes"]
        }
        self.source = checkpoint if self._fingerprints else None

    def choose(self, entries: Mapping[str, Any], frozen: list[str]) -> dict[str, Any]:
        """What state.pt says of them. Unless there is a `source`, they are yet to be written."""
        runtime, ranks = self._runtime, self._runtime.ranks
        if self.source and ranks.broadcast(ranks.is_main and self._files_are_there(self.source)):
            before = self._fingerprints
            changes = [self._fingerprint(entries[key]) != old for key, old in before.items()]
            for key in itertools.compress(list(before), ranks.all_reduce_max([*changes, False])):
                del before[key], self._stored["shapes"][key]
            return copy.deepcopy(self._stored)
        tensors = {key: entries[key] for key in frozen if isinstance(entries.get(key), Tensor)}
        if sum(each.numel() * each.itemsize for each in tensors.values()) < _WORTH_SHARING_BYTES:
            tensors = {}
        shapes = {
            k: list(t.shape) if runtime.is_sharded_by_rows(t) else None for k, t in tensors.items()
        }
        self.source, self._stored = None, {"shapes": shapes, "shards": runtime.shard_count}
        self._fingerprints = {key: self._fingerprint(each) for key, each in tensors.items()}
        return copy.deepcopy(self._stored)

    def _files_are_there(self, source: Path) -> bool:
        return (source / folders.MANIFEST).exists() and all(
            (source / name).exists() for name in frozen_files_of(source)
        )

    def _fingerprint(self, tensor: Tensor) -> int:
        return fingerprint_by_place(self._runtime.to_local(tensor.detach()))


def frozen_files_of(checkpoint: Path) -> dict[str, str]:
    """With their checksums."""
    files = folders.manifest(checkpoint)["files"]
    return {name: checksum for name, checksum in files.items() if name.startswith("frozen")}
