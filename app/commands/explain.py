"""`diff --explain` runs two runs again, to find the first step and place at which they differ."""

import io
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

from app import terminal
from app.assembly import open_data, open_trainer
from app.config.command import quoted
from app.config.job import Job
from app.config.kinds import KeyKind, changes
from app.core.checkpoint import folders as checkpoint_folders
from app.core.distributed.base import Runtime
from app.diagnostics.explanation import explain
from app.diagnostics.step_trace import StepTracer
from app.diagnostics.trace import Record, first_difference
from app.errors import Refusal
from app.hydra_main import job_of
from app.launch.starting import launch
from app.launch.stopping import Stop, catching_signals
from app.modes.replay import as_training_job
from app.reports.diff import losses_by_step
from app.runs.continuing import Start
from app.runs.folder import RunFolder
from app.runs.provenance import code_copies
from app.runs.provenance.stored_code import import_from
from app.runs.replaying import attempt_at, require_same_size, start_before
from app.scripts.loop import ScriptLoop
from app.scripts.rerunning import FILES_NOTICE, rerun_script
from app.training.model.wrapped import WrappedModel


def explain_difference(a: RunFolder, b: RunFolder, overrides: list[str]) -> None:
    """Print the first step at which the runs differ, and the first thing that differs in it."""
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch, catching_signals(True) as stop:
        reruns = [
            _Rerun(label, run, overrides, Path(scratch), stop)
            for label, run in zip("AB", (a, b), strict=True)
        ]
        earliest, first, last = _steps_to_search(a, b)
        terminal.say(f"Running both again, from step {first} to step {last}.", "bold")
        step, records = _search(reruns, first, last)
        if step == first > earliest:  # they differed already, though their losses did not show it
            terminal.say(f"They differ by then, so both run again from step {earliest}.", "bold")
            step, records = _search(reruns, first := earliest, last)
        for rerun, record in zip(reruns, records, strict=True):
            rerun.compare_with_log(record)
        if step is None:
            terminal.say(f"Run again, they agree to the bit in every step up to {last}.", "bold")
            return
        if step > first + 1:
            records = [rerun.trace(step - 1, step) for rerun in reruns]
    when = "before their first step" if step == 0 else f"at step {step}"
    terminal.say(f"The runs first differ {when}.", "bold")
    precisions = {rerun.job.config.precision.name for rerun in reruns}
    one, other = records
    for line in explain(one.details, other.details, precisions, _other_rounding(reruns, records)):
        terminal.say(f"  {line}")
    if len(sizes := {record.execution["micro_batch_size"] for record in records}) > 1:
        terminal.say(
            f"  The runs cut their batches into micro-batches of {min(sizes)} and of {max(sizes)}. "
            "Beyond rounding, that changes batch norm and dropout."
        )


def _steps_to_search(a: RunFolder, b: RunFolder) -> tuple[int, int, int]:
    """Return three steps: the earliest that both runs have, and the likely bounds of the search."""
    results = a.result(), b.result()
    earliest = max(min(t["first_step"] for t in r.get("attempts") or [_FROM_0]) for r in results)
    one, other = losses_by_step(a), losses_by_step(b)
    agreed, last = earliest, min(result["step"] for result in results)
    for step in sorted(one.keys() & other.keys()):
        if list(one[step].values()) != list(other[step].values()):
            last = step
            break
        agreed = step
    saved = [
        set(map(checkpoint_folders.step_of, checkpoint_folders.newest_first(run.checkpoints)))
        for run in (a, b)
    ]
    # A step's loss comes before its update, so it vouches only for earlier weights.
    first = max([earliest, *(step for step in saved[0] & saved[1] if step < agreed)])
    return earliest, first, max(last, first + 1)


_FROM_0 = {"first_step": 0}  # the attempt of a run from before attempts were recorded


def _search(reruns: list["_Rerun"], first: int, last: int) -> tuple[int | None, list[Record]]:
    """Return the first of these steps after which the runs differ, if any, and their records."""
    records = [rerun.trace(first, last) for rerun in reruns]
    # A batch's hash depends on how it is cut. If the batch differs, the rest will too.
    one, other = (
        {key: mark for key, mark in record.trace.items() if key[0] >= first and key[1] != "batch"}
        for record in records
    )
    found = first_difference(one, other)
    return found and found[0], records


def _other_rounding(reruns: list["_Rerun"], records: list[Record]) -> str:
    """Say why the runs round differently, or return "" if nothing is known to make them."""
    a, b = (rerun.job.config for rerun in reruns)
    one, other = (record.execution for record in records)
    reasons = [
        f"they differ in {change.key.removesuffix('.name')}"
        for change in changes(a, b)
        if change.kind is KeyKind.ROUNDING or change.key in ("exact", "portable", "batch_norm")
    ]
    layout = ("strategy", "world_size", "micro_batch_size")
    if any(one[key] != other[key] for key in layout) and not (a.exact and b.exact):
        reasons.insert(0, "they add up a batch in different parts, which exact=true prevents")
    if one["device"] != other["device"]:
        reasons.append("they run on different devices")
    elif one["device"] == "cuda" and {one["cudnn"], other["cudnn"]} != {"deterministic"}:
        reasons.append("a GPU's kernels add in any order, which cudnn=deterministic prevents")
    return "; ".join(reasons)


class _Rerun:
    """Runs some steps of a stored run again, with its own code and config, in other folders."""

    def __init__(
        self, label: str, run: RunFolder, overrides: list[str], scratch: Path, stop: Stop
    ) -> None:
        self._label, self._run, self._scratch, self._stop = label, run, scratch, stop
        if (mode := run.config().mode) != "train":
            raise Refusal(f"--explain repeats training, and {run.path} holds a mode={mode} run.")
        words = [f"resume={quoted(str(run.path))}", f"hydra.run.dir={quoted(str(scratch / label))}"]
        if code_copies.copy_of(run.path):
            words.append("code=stored")
        else:
            terminal.notice(f"run {label} has stored no code, so it runs the current files")
        self.job = job_of([*words, *overrides])
        if self.job.config.script:
            terminal.notice(f"for run {label}, {FILES_NOTICE}")
        self._has_own_threads = any(word.startswith("threads=") for word in overrides)

    def trace(self, first: int, last: int) -> Record:
        """Trace the steps after `first` up to `last`, and the first of them in detail."""
        import_from(self.job.stored_code)
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        job = as_training_job(self.job, self._run, folder, first + 1)
        threads = attempt_at(first + 1, self._run.result())["layout"].get("threads")
        config = replace(job.config, logger={}, train=replace(job.config.train, stop_at=last))
        if not self._has_own_threads:
            config.threads = threads or config.threads
        job = replace(job, config=config, isolated=True, code_store=folder / code_copies.STORE)
        start = start_before(first + 1, job, self._run.path)
        work = partial(_traced_steps, job, self._run, start, first + 1)
        record = launch(work, job, self._stop)
        if self._stop.signal:
            raise KeyboardInterrupt
        return record

    def compare_with_log(self, record: Record) -> None:
        """Add a notice if the steps have not given the losses that the run logged."""
        for step, logged in losses_by_step(self._run).items():
            mark = record.trace.get((step, "loss"))
            if mark and mark.values is not None and list(mark.values) != list(logged.values()):
                versions = self._run.environment().get("versions", {})
                terminal.notice(
                    f"run {self._label} does not repeat the loss that it logged at step {step}, so "
                    "something else differs too: its data, its code after a stop, its processor, "
                    f"or a library (it had torch {versions.get('torch')}). If none does, "
                    "mode=verify looks for randomness that the seed does not reach"
                )
                return


def _traced_steps(
    job: Job, run: RunFolder, start: Start, detailed_step: int, runtime: Runtime, stop: Stop
) -> Record:
    """Train up to `train.stop_at` on this rank, and return the record of those steps."""
    terminal.console.quiet = True
    # A hook on a module would change what the compiler fuses.
    make_tracer = partial(StepTracer, step=detailed_step, watches_modules=not job.config.compile)
    tracers: list[StepTracer] = []

    def open_loop() -> ScriptLoop:
        loop = ScriptLoop(job, start, runtime, stop)
        tracers.append(make_tracer(loop.modules.by_name, runtime))
        loop.record.observer.add(*tracers)
        return loop

    if job.config.script:
        rerun_script(job, open_loop)
    else:
        without_output = redirect_stdout(io.TextIOWrapper(io.BytesIO()))
        with without_output, open_data(job, runtime, stop, start) as loaders:
            require_same_size(run, loaders.splits.train_size)
            model = WrappedModel(loaders, runtime, job.folder)
            tracers.append(make_tracer(model.module, runtime))
            with open_trainer(job, start, model, loaders, stop, *tracers) as trainer:
                trainer.train(until=job.config.train.stop_at)
    record = tracers[0].record
    record.execution = RunFolder(job.folder).result().get("execution", {})
    return record
