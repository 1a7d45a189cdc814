"""Writing each rank's files and committing them as a checkpoint, possibly in the background."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from app.core.checkpoint import folders, weights
from app.core.checkpoint.frozen import frozen_files_of
from app.core.checkpoint.stored import BEST, BEST_WITHOUT_FROZEN, Checkpoint, prefix_of
from app.core.distributed.ranks import Ranks
from app.core.notices import Notices
from app.core.system.files import copy_file, write_text
from app.errors import Failure, Refusal, describe


@dataclass(frozen=True)
class Destination:
    """Says where checkpoints go, and what they hold besides the state."""

    directory: Path
    keep_every: int | None = None  # checkpoints at multiples of this step are never deleted
    best_weights: Path | None = None  # a file of which each checkpoint keeps a copy, if it exists
    texts: Mapping[str, str] = field(default_factory=dict)  # more files to write, by their names
    # It is called before each write, and may raise if the directory is no longer this run's.
    check: Callable[[], object] = lambda: None


@dataclass
class Draft:
    """A checkpoint whose state has been collected, but not yet written."""

    staging: Path  # the hidden folder that becomes the checkpoint
    step: int
    files: dict[str, dict[str, Any]]  # the contents of this rank's files, by file name
    log_sizes: dict[str, int]
    frozen_keys: list[str]
    # An earlier checkpoint whose frozen files are linked. If None, frozen weights are in `files`.
    frozen_source: Path | None
    fast_exit: bool  # whether the process must end soon, so that best.pt is linked and not copied


class Writer:
    """Writes the files of a checkpoint, and commits it once all ranks have written theirs."""

    def __init__(self, destination: Destination, notices: Notices) -> None:
        self._destination, self._notices = destination, notices
        # The latest best.pt is known by its inode and modification time. Its checksum, or its
        # weights that are not frozen, are cached until it changes.
        self._best_version: object = None
        self._best_checksum: str | None = None
        self._trained_best: dict[str, Any] | None = None

    def link_best(self, staging: Path, frozen_keys: list[str]) -> None:
        """Link best.pt into the staging folder, before training goes on and may replace it.

        Only rank 0 calls this.
        """
        best = self._destination.best_weights
        if best and best.exists():
            _link_or_copy(best, staging / BEST)
            version = best.stat().st_ino, best.stat().st_mtime_ns, frozen_keys
            if version != self._best_version:
                self._best_version, self._best_checksum, self._trained_best = version, None, None

    def write(self, draft: Draft, ranks: Ranks) -> Path:
        """Write the checkpoint and return its folder.

        It is a collective, and an error on any rank is raised on all of them.
        """
        outcomes = ranks.gather(_result_or_error(self._write_own, draft))
        draft.files.clear()
        # Only rank 0 has the outcomes, so only rank 0 commits.
        outcome = ranks.broadcast(
            _result_or_error(self._commit, draft, outcomes) if outcomes else None
        )
        if isinstance(outcome, Exception):
            raise outcome
        assert isinstance(outcome, Path)
        return outcome

    def _write_own(self, draft: Draft) -> dict[str, str]:
        """Write this rank's files, and return their checksums."""
        for name, content in draft.files.items():
            weights.write(draft.staging / name, content)
            weights.refuse_code_in(draft.staging / name, "the model, task, optimizer or a callback")
        return {name: folders.checksum(draft.staging / name) for name in draft.files}

    def _commit(self, draft: Draft, outcomes: list[Any]) -> Path:
        """Add the texts, frozen files and best weights, and commit. Each outcome is one rank's."""
        staging, checksums = draft.staging, dict[str, str]()
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            checksums |= outcome
        for name, text in self._destination.texts.items():
            write_text(staging / name, text)
            checksums[name] = folders.checksum(staging / name)
        if draft.frozen_source and draft.frozen_keys:
            shared = frozen_files_of(draft.frozen_source)
            checksums |= shared
            were_linked = [
                _link_or_copy(draft.frozen_source / name, staging / name) for name in shared
            ]
            if not all(were_linked):
                self._notices.add(
                    "this file system has no hard links, so checkpoints copy the frozen weights"
                )
        if (staging / BEST).exists():
            checksums |= self._store_best(draft)
        self._destination.check()
        every = self._destination.keep_every
        keep_forever = every is not None and draft.step % every == 0
        return folders.commit(staging, draft.step, checksums, draft.log_sizes, keep_forever)

    def _store_best(self, draft: Draft) -> dict[str, str]:
        """Give the checkpoint its own copy of the best weights, and return that file's checksum.

        Only a fast exit keeps the hard link to the run's best.pt, since damage to a shared file
        would reach both. If there are frozen files, the copy leaves out what they hold.
        """
        best = draft.staging / BEST
        if draft.fast_exit:
            return {BEST: self._best_checksum or folders.checksum(best)}
        if not draft.frozen_keys:
            if best.stat().st_nlink > 1:
                copy_file(best, best)  # replaces the hard link with a file of its own
            self._best_checksum = folders.checksum(best)
            return {BEST: self._best_checksum}
        if self._trained_best is None:
            self._trained_best = _without_frozen(best, Checkpoint(draft.staging))
        best.unlink()
        weights.write(draft.staging / BEST_WITHOUT_FROZEN, self._trained_best)
        return {BEST_WITHOUT_FROZEN: folders.checksum(draft.staging / BEST_WITHOUT_FROZEN)}


def _without_frozen(best: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the best weights, with None for each tensor that the frozen files already hold."""
    frozen, trained = checkpoint.frozen["shapes"], {}
    for name, value in weights.read(best).items():
        key = prefix_of("model") + name
        if key in frozen and torch.equal(value, checkpoint.entry(key)):
            value = None
        trained[name] = value.clone() if isinstance(value, Tensor) else value
    return trained


def _link_or_copy(source: Path, target: Path) -> bool:
    """Hard-link the file and return True. If the file system cannot, copy it and return False."""
    with suppress(OSError):  # not every file system has links
        target.hardlink_to(source)
        return True
    copy_file(source, target)
    return False


def _result_or_error(work: Any, *arguments: Any) -> Any:
    """Call `work` and return its result or its error, so that either can be sent to other ranks."""
    try:
        return work(*arguments)
    except (Refusal, Failure) as error:
        return error
    except Exception as error:
        return Failure(describe(error))
