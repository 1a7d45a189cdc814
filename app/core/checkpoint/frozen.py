"""Writing frozen weights only once in a run. Each later checkpoint hard-links the same files."""

import copy
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from app.core.checkpoint import folders
from app.core.checkpoint.stored import Checkpoint
from app.core.distributed.base import Runtime
from app.core.fingerprints import digest

# If the frozen weights are smaller than this, they are written with the other weights, since damage
# to a shared file reaches every checkpoint.
_MIN_SHARED_BYTES = 2**18


class FrozenWeights:
    """Tracks which frozen weights are still the same as in the shared files.

    A hook may change a frozen parameter, which is from then on saved like any other.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.source: Path | None = None  # the newest checkpoint, which has the files
        self._stored: dict[str, Any] = {}
        self._hashes: dict[str, str] = {}  # of this rank's rows, as they are in the files

    def adopt(self, checkpoint: Path, entries: Mapping[str, Any]) -> None:
        """Keep using the frozen files of the checkpoint that `entries` were just loaded from."""
        self._stored = Checkpoint(checkpoint).frozen
        self._hashes = {key: self._hash(entries[key]) for key in self._stored["shapes"]}
        self.source = checkpoint if self._hashes else None

    def choose(self, entries: Mapping[str, Any], frozen: list[str]) -> dict[str, Any]:
        """Decide which entries the frozen files hold, and return the record of that for state.pt.

        It is a collective. If `source` is None afterwards, the files have yet to be written.
        """
        runtime, ranks = self._runtime, self._runtime.ranks
        if self.source and ranks.broadcast(ranks.is_main and self._files_are_there(self.source)):
            before = self._hashes
            changes = [self._hash(entries[key]) != old for key, old in before.items()]
            # An entry that has changed on any rank is no longer taken from the frozen files.
            for key in itertools.compress(list(before), ranks.all_reduce_max([*changes, False])):
                del before[key], self._stored["shapes"][key]
            return copy.deepcopy(self._stored)
        tensors = {key: entries[key] for key in frozen if isinstance(entries.get(key), Tensor)}
        if sum(each.numel() * each.itemsize for each in tensors.values()) < _MIN_SHARED_BYTES:
            tensors = {}
        shapes = {
            k: list(t.shape) if runtime.is_sharded_by_rows(t) else None for k, t in tensors.items()
        }
        self.source, self._stored = None, {"shapes": shapes, "shards": runtime.shard_count}
        self._hashes = {key: self._hash(each) for key, each in tensors.items()}
        return copy.deepcopy(self._stored)

    def _files_are_there(self, source: Path) -> bool:
        return (source / folders.MANIFEST).exists() and all(
            (source / name).exists() for name in frozen_files_of(source)
        )

    def _hash(self, tensor: Tensor) -> str:
        return digest(self._runtime.to_local(tensor.detach()))


def frozen_files_of(checkpoint: Path) -> dict[str, str]:
    """Return the checksum of each of a checkpoint's frozen files, by file name."""
    files = folders.manifest(checkpoint)["files"]
    return {name: checksum for name, checksum in files.items() if name.startswith("frozen")}
