"""From the ranks' copies of the state to a whole checkpoint. It may run beside training."""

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
    """Where checkpoints go, and what they hold besides the state."""

    directory: Path
    keep_every: int | None = None  # checkpoints at multiples of this step are never deleted
    best_weights: Path | None = None  # a file of which each checkpoint keeps a copy, if it exists
    texts: Mapping[str, str] = field(default_factory=dict)  # more files to write, by their names
    # It is called before each write, and may raise if the directory is no longer this run's.
    check: Callable[[], object] = lambda: None


@dataclass
class Draft:
    staging: Path
    step: int
    files: dict[str, dict[str, Any]]  # this rank's, by name
    log_sizes: dict[str, int]
    frozen_keys: list[str]
    frozen_source: Path | None  # an earlier checkpoint, unless they are among the files
    fast_exit: bool


class Writer:
    def __init__(self, destination: Destination, notices: Notices) -> None:
        self._destination, self._notices = destination, notices
        # Of the latest best.pt alone, by its inode and time: its checksum, or what is not frozen.
        self._best_version: object = None
        self._best_checksum: str | None = None
        self._trained_best: dict[str, Any] | None = None

    def hold_best(self, staging: Path, frozen_keys: list[str]) -> None:
        """On rank 0, before training goes on and perhaps replaces best.pt."""
        best = self._destination.best_weights
        if best and best.exists():
            _link(best, staging / BEST)
            version = best.stat().st_ino, best.stat().st_mtime_ns, frozen_keys
            if version != self._best_version:
                self._best_version, self._best_checksum, self._trained_best = version, None, None

    def write(self, draft: Draft, ranks: Ranks) -> Path:
        """Every rank must ask, and learns how it has ended."""
        outcomes = ranks.gather(_or_error(self._write_own, draft))
        draft.files.clear()
        outcome = ranks.broadcast(_or_error(self._commit, draft, outcomes) if outcomes else None)
        if isinstance(outcome, Exception):
            raise outcome
        assert isinstance(outcome, Path)
        return outcome

    def _write_own(self, draft: Draft) -> dict[str, str]:
        for name, content in draft.files.items():
            weights.write(draft.staging / name, content)
            weights.refuse_code_in(draft.staging / name, "the model, task, optimizer or a callback")
        return {name: folders.checksum(draft.staging / name) for name in draft.files}

    def _commit(self, draft: Draft, outcomes: list[Any]) -> Path:
        staging, listed = draft.staging, dict[str, str]()
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            listed |= outcome
        for name, text in self._destination.texts.items():
            write_text(staging / name, text)
            listed[name] = folders.checksum(staging / name)
        if draft.frozen_source and draft.frozen_keys:
            listed |= (shared := frozen_files_of(draft.frozen_source))
            if not all([_link(draft.frozen_source / name, staging / name) for name in shared]):  # noqa: C419
                self._notices.add(
                    "this file system has no hard links, so checkpoints copy the frozen weights"
                )
        if (staging / BEST).exists():
            listed |= self._settle_best(draft)
        self._destination.check()
        every = self._destination.keep_every
        for_good = every is not None and draft.step % every == 0
        return folders.commit(staging, draft.step, listed, draft.log_sizes, for_good)

    def _settle_best(self, draft: Draft) -> dict[str, str]:
        """Only haste shares the run's own file, since damage would then reach both."""
        best = draft.staging / BEST
        if draft.fast_exit:
            return {BEST: self._best_checksum or folders.checksum(best)}
        if not draft.frozen_keys:
            if best.stat().st_nlink > 1:
                copy_file(best, best)
            self._best_checksum = folders.checksum(best)
            return {BEST: self._best_checksum}
        if self._trained_best is None:
            self._trained_best = _without_frozen(best, Checkpoint(draft.staging))
        best.unlink()
        weights.write(draft.staging / BEST_WITHOUT_FROZEN, self._trained_best)
        return {BEST_WITHOUT_FROZEN: folders.checksum(draft.staging / BEST_WITHOUT_FROZEN)}


def _without_frozen(best: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    """None stands for a tensor that the frozen files have."""
    frozen, trained = checkpoint.frozen["shapes"], {}
    for name, value in weights.read(best).items():
        key = prefix_of("model") + name
        if key in frozen and torch.equal(value, checkpoint.entry(key)):
            value = None
        trained[name] = value.clone() if isinstance(value, Tensor) else value
    return trained


def _link(source: Path, target: Path) -> bool:
    """Or else copy, and say so."""
    with suppress(OSError):  # not every file system has links
        target.hardlink_to(source)
        return True
    copy_file(source, target)
    return False


def _or_error(work: Any, *arguments: Any) -> Any:
    """As a value, which can be sent to the other ranks."""
    try:
        return work(*arguments)
    except (Refusal, Failure) as error:
        return error
    except Exception as error:
        return Failure(describe(error))
