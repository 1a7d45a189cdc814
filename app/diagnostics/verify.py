"""Compares short runs of an experiment that should agree, and names the usual cause if not."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from app import terminal
from app.config.job import Job
from app.config.schema import AUTO_KEYS, FREE_FORM, Config
from app.core.loading.order.epochs import BatchSamplerEpochs
from app.diagnostics.trace import Record, Trace, first_difference
from app.errors import Failure, Refusal
from app.launch.devices import choose_placement, usable_gpu_count
from app.launch.imports import import_targets, lightning_callbacks
from app.launch.starting import launch
from app.launch.stopping import Stop
from app.runs.continuing import Start, find_start
from app.training.data.data_loaders import DataLoaders

STEPS = 6
_STEPS_PER_EPOCH = 4  # at most, so that the last steps read samples a second time
TracedRun = Callable[..., Record]  # called on each rank with (job, start, runtime, stop)

_UNSEEDED_DATA = (
    "an unseeded generator in a dataset, collate or sampler, such as np.random.default_rng(); "
    "draw from torch, np.random or random instead"
)
_STATEFUL_DATA = (
    "a dataset that keeps state between samples, such as a generator of its own or a cache of "
    "augmented samples; draw from torch, np.random or random, and cache only unaugmented samples"
)
_SHARED_FILE = "workers that share a file or a connection; open it in each worker, on first use"
_OPTIMIZER = "state that the optimizer keeps outside its state_dict"
_VALIDATION = "state that validation changes; change it only while model.training is true"
_UNSEEDED_MODEL = "an unseeded generator where the model is built; draw from torch instead"
_KERNEL = (
    "a non-deterministic kernel (try cudnn=deterministic), or a generator of its own in the "
    "model, task or optimizer"
)
_HIDDEN_STATE = "state kept outside the state_dict; make it a buffer with register_buffer()"
_RANK_STATE = f"code that depends on the rank, or {_HIDDEN_STATE}"
_SCRIPT_STATE = (
    "state that the script does not track, such as a counter; keep it in a dict and give that to "
    "session.track, or use step.number and step.index"
)
_SCRIPT_RANK_STATE = (
    "a value from within `for batch in step`, which covers only this rank's micro-batches, that "
    "changes what the script does later; use step.mean_loss(), step.carry or session.predict"
)


@dataclass(frozen=True)
class Difference:
    """The first point at which a check failed, and the usual cause of that."""

    step: int  # -1 if a run stopped with an error
    what: str
    cause: str

    def where(self) -> str:
        return f"the {self.what}, at step {self.step}" if self.step >= 0 else "a run has failed"


def shorten_epochs(loaders: DataLoaders) -> None:
    """Cut an epoch down to its first few batches, unless the data is iterable.

    However large the data is, a short run then crosses the end of an epoch and reads samples again.
    """
    if loaders.splits.is_iterable or loaders.epochs.first_step(1) <= _STEPS_PER_EPOCH:
        return
    first = itertools.islice(loaders.epochs.rest_of_epoch(0), _STEPS_PER_EPOCH)
    batches = [torch.from_numpy(batch[:].indices) for batch in first]
    splits, few = loaders.splits, torch.cat(batches)

    def sampler(dataset: object, epoch: int, generator: torch.Generator) -> Tensor:
        return few[torch.randperm(len(few), generator=generator)] if epoch else few

    if splits.batch_sampler_epochs:
        dataset = splits.readers["train"].dataset
        splits.batch_sampler_epochs = BatchSamplerEpochs(
            dataset, lambda *_: batches, loaders.config.seed
        )
    splits.sampler = sampler
    loaders.configure(loaders.config)


class ShortRuns:
    """Runs the checks of mode=verify, with each short run in a new process under `scratch`."""

    def __init__(self, job: Job, scratch: Path, stop: Stop, traced_run: TracedRun) -> None:
        self._job, self._scratch, self._stop, self._traced_run = job, scratch, stop, traced_run
        self._records: list[Record] = []  # of all runs so far
        self._one_rank: Trace = {}
        self._base = base = copy.deepcopy(job.config)
        base.mode, base.resume, base.debug.eval_batches = "train", None, 1
        if base.is_lightning():
            import_targets(job.config, job.workdir)
        # An experiment tracker should not log these runs.
        base.callbacks, base.logger = lightning_callbacks(base), {}
        if job.config.resume:
            base.init, base.init_skip, base.init_rename = None, [], None
        base.train = replace(base.train, max_steps=STEPS, patience=None, validate_every=None)
        self._rounding_tolerance = 5e-2 if base.precision.name != "32-true" else 1e-3
        self._two_gpus = base.accelerator != "cpu" and usable_gpu_count() > 1

    @property
    def execution(self) -> dict[str, Any]:
        """How the first run was executed, with a number for each `auto`."""
        return self._records[0].execution

    def check_all(self) -> dict[str, Difference | None]:
        """Run every check, and return its first difference by name, or None if it passed."""
        base = self._base
        first = self._run("first", base)
        # The other runs reuse the numbers that `auto` chose in the first.
        for key in AUTO_KEYS:
            if getattr(base.dataloader, key) == "auto":
                setattr(base.dataloader, key, self.execution[key])
        if base.dataloader.num_workers is None:  # a script's loader has decided
            base.dataloader.num_workers = self.execution["num_workers"]
        last_step = max(step for step, _ in first)
        stop_after = max(1, min(STEPS // 2, last_step - 1))  # a script may have only a few steps
        workers = base.with_dataloader(num_workers=0 if base.dataloader.workers else 2)
        if not self._records[0].follows_validation:
            workers.train = replace(base.train, validate_every=1)
        comparisons: dict[str, Callable[[], tuple[int, str] | None]] = {
            "repeat": lambda: first_difference(first, self._run("second", base)),
            "workers": lambda: first_difference(first, self._run("workers", workers)),
            "resume": lambda: first_difference(
                first, self._run("resume", base, stop_after) | self._run("resume", base)
            ),
            "ranks": self._compare_ranks,
        }
        if base.script and base.batch_norm == "global":
            del comparisons["ranks"]
            terminal.notice(
                "one rank and two are not compared: with batch_norm=global, a script cannot run "
                "the same micro-batches on both. Verify it without that key too"
            )
        found: dict[str, Difference | None] = {}
        for check, compare in comparisons.items():
            try:
                where = compare()
            except (Refusal, Failure) as error:  # the run's own checks found a problem first
                cause = str(error).removeprefix("error: ").rstrip(".")
                found[check] = Difference(-1, "run", cause)
                continue
            found[check] = Difference(*where, self._cause(check, where, found)) if where else None
        faults = [fault for record in self._records for fault in record.faults]
        if faults and not found["repeat"]:
            found["repeat"] = Difference(*faults[0])
        if self._records[0].lost_by_a_stop:
            found["resume"] = Difference(*self._records[0].lost_by_a_stop[0])
        return found

    def _cause(
        self, check: str, where: tuple[int, str], found: dict[str, Difference | None]
    ) -> str:
        """Return the usual cause of a difference, given what the earlier checks have `found`."""
        step, what = where
        # Once two identical runs differ, every other check differs too, for the same reason.
        repeat = found.get("repeat")
        is_random = check == "repeat" or (repeat is not None and 0 <= repeat.step <= step)
        if what == "initial weights":
            return _UNSEEDED_MODEL
        if what == "batch":
            uses_workers = check == "workers" or self._base.dataloader.workers
            cause = _UNSEEDED_DATA if is_random else _STATEFUL_DATA
            return f"{cause}. Or {_SHARED_FILE}" if uses_workers else cause
        if is_random:
            return _KERNEL
        if written := [name for record in self._records for name in record.written]:
            return f"the forward pass changes {written[0]}, once for each pass that a rank runs"
        if check == "workers":
            return _VALIDATION
        if self._base.script:
            return _SCRIPT_STATE if check == "resume" else _SCRIPT_RANK_STATE
        if check == "resume":
            return _OPTIMIZER if what == "weights" else _HIDDEN_STATE
        return _RANK_STATE

    @property
    def _pinned_micro_batch(self) -> int:
        """The micro-batch size for comparing one rank with two.

        Two ranks need at least two micro-batches, and one rank must split the batch in the same
        way.
        """
        # A batch sampler's batches may be smaller than `batch_size`.
        ran = math.prod(
            self.execution[k] for k in ("world_size", "micro_batch_size", "accumulation")
        )
        base = self._base.with_dataloader(batch_size=ran) if self._base.script else self._base
        half = math.ceil(min(ran, base.dataloader.batch_size) / 2)
        return min(half, base.micro_batch_size(self.execution["world_size"]))

    def depends_on_micro_batch(self) -> bool | None:
        """Return whether another micro-batch size changes the first step beyond rounding.

        Call this after `check_all`. It returns None if the run on one rank failed there.
        """
        if not self._one_rank:
            return None
        pinned = self._pinned_micro_batch
        other = pinned // 2 if pinned > 3 else 2 * pinned
        a, b = self._one_rank, self._run("micro-batch", self._config_for(1, other), stop_after=1)
        first_step = {key: b[key] for key in [(1, "loss"), (1, "gradient")]}
        return first_difference(a, first_step, self._rounding_tolerance / 10) is not None

    def _compare_ranks(self) -> tuple[int, str] | None:
        if not self._two_gpus and choose_placement(self._base).gpus:
            terminal.notice("two ranks need two GPUs, so that check runs on the CPU")
        self._one_rank = self._run("one rank", self._config_for(1, self._pinned_micro_batch))
        two_ranks = self._run("two ranks", self._config_for(2, self._pinned_micro_batch))
        tolerance = 0 if self._base.exact else self._rounding_tolerance
        return first_difference(self._one_rank, two_ranks, tolerance)

    def _config_for(self, ranks: int, micro_batch_size: int) -> Config:
        """Return the config for a run on this many ranks, on the CPU unless there are two GPUs."""
        base = self._base
        several = "fsdp" if base.strategy.name == "fsdp" else "ddp"
        listed = self._two_gpus and isinstance(base.devices, list) and len(base.devices) > 1
        return replace(
            base,
            strategy=replace(base.strategy, name=several if ranks > 1 else "none", force=False),
            accelerator=base.accelerator if self._two_gpus else "cpu",
            devices=base.devices[:ranks] if listed else ranks,
            dataloader=replace(base.dataloader, micro_batch_size=micro_batch_size),
        )

    def _run(self, name: str, config: Config, stop_after: int | None = None) -> Trace:
        """Start or resume the short run of this name, and return the trace of the steps it made."""
        config = replace(config, train=replace(config.train, stop_at=stop_after))
        job = replace(self._job, config=config, folder=self._scratch / name, lock_inode=None)
        # Like any run folder, this one must not store values from the environment.
        sections: dict[str, Any] = {
            key: getattr(job.portable, key) for key in (*FREE_FORM, "env_digests")
        }
        sections["callbacks"] = {name: job.portable.callbacks[name] for name in config.callbacks}
        stored = replace(config, **sections)
        job = replace(job, portable=stored, shown=stored)
        job.folder.mkdir(exist_ok=True)
        work = partial(self._traced_run, job, find_start(job) or Start())
        # Use a new process, so that no state in the user's modules survives from an earlier run.
        record = launch(work, replace(job, isolated=True), self._stop)
        if self._stop.signal:
            raise KeyboardInterrupt
        self._records.append(record)
        return record.trace
