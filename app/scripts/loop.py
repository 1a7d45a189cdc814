"""The loops and the scoring that a `Session` offers, on one rank."""

import math
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import asdict
from typing import Any, NoReturn

from torch import nn

from app.config.job import Job
from app.core.checkpoint.stored import Checkpoint
from app.core.distributed.base import Runtime
from app.core.fingerprints import is_audited
from app.core.loading.batches import LocalBatch
from app.core.seeding import derive, seed_all
from app.errors import Refusal
from app.launch.hangs.watchdog import Heartbeats, watched
from app.launch.stopping import Stop, catching_signals
from app.runs.continuing import Start
from app.runs.logs import loggable
from app.runs.monitoring.metrics import StepMetrics
from app.scripts.carrying import CarriedRows
from app.scripts.checkpoints import Batches, ScriptCheckpoints
from app.scripts.cursor import OUTSIDE, CallSite, Cursor, first_seed
from app.scripts.gradients import HeldGradients
from app.scripts.loaders import IndexedBatches, is_indexed
from app.scripts.modules import Modules
from app.scripts.rank_checks import meet_at
from app.scripts.ready_batches import ReadyBatches
from app.scripts.record import ScriptRecord
from app.scripts.rules import Rules
from app.scripts.running import ScriptStopped
from app.scripts.scoring import Function, Results, means_of, rows_of, run_on_batches
from app.scripts.sharded_draws import ShardedDraws
from app.scripts.step import Step, StepParts
from app.scripts.summaries import refuse_different_data
from app.scripts.tracked import Tracked
from app.training.model.layers import note_batch_dependent_layers


class ScriptLoop:
    """Hands a script its epochs and steps, and saves, stops and restores the run between steps."""

    def __init__(self, job: Job, start: Start, runtime: Runtime, stop: Stop) -> None:
        self.job, self.runtime, self._start, self._stop = job, runtime, start, stop
        checkpoint = Checkpoint(start.checkpoint, runtime) if start.checkpoint else None
        stored = checkpoint.state_of("cursor") if checkpoint else None
        if checkpoint and stored is None:
            raise Refusal(
                f"resume={job.config.resume} is a run of the built-in loop, which a script cannot "
                "continue. Load its weights.pt in the script."
            )
        self._cursor = Cursor(job.config.seed, runtime, stored)
        self.modules = Modules(job.config, runtime)
        self.tracked = Tracked(self.modules, runtime)
        self.record = record = ScriptRecord(job, start, runtime, stop, self.modules)
        gradients = HeldGradients(self.modules, runtime)
        self._rules = Rules(self.modules, self.tracked, gradients, runtime)
        self._step_parts = StepParts(
            runtime,
            self._cursor,
            self.modules,
            self.tracked,
            gradients,
            self._rules,
            CarriedRows(runtime.ranks),
            record.bad_steps,
            record.stop_sync,
            record.observer,
        )
        self._step_parts.begin_loop()
        self._checkpoints = ScriptCheckpoints(self._step_parts, record, checkpoint, start)
        self._step: Step | None = None  # the one that the script has been given
        self._compared_loop = 0  # the last outermost loop whose data the ranks have compared
        self._epoch_count = 0  # of the `epochs` loop that is under way
        self._rest_watchdog: Callable[[], None] = lambda: None
        self.result: dict[str, Any] | None = None  # once the run has ended

        # The owner of this loop may change these.
        self.end_script: Callable[[], NoReturn] = _raise_stopped  # called once a stop is saved
        self.catches_signals = False  # a notebook replaces the handlers for each cell
        self.steps_to_verify: int | None = None  # epochs are cut short, so that these span several

        self._undo, self._is_closed = ExitStack(), False
        self._undo.enter_context(self._rules.in_force())
        self._sharded_draws = ShardedDraws(runtime)
        self._undo.callback(self._sharded_draws.turn_off)
        if checkpoint:  # torch cannot know that the optimizer has stepped before the stop
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
        # A later session of this process must not take this one's seed for its script's.
        self._undo.callback(seed_all, derive(job.config.seed, "after the script"), runtime.device)
        seed_all(first_seed(job.config.seed, runtime), runtime.device)

    def setup(self, name: str, module: nn.Module) -> None:
        self._begin(f"session.setup of '{name}'")
        self.modules.add(name, module)
        self.record.forget_frozen_weights()
        self._sharded_draws.turn_on()

    def epochs(self, numbers: range, site: CallSite) -> Iterator[int]:
        self._begin("session.epochs")
        cursor = self._cursor
        self._epoch_count = count = len(numbers)
        in_epochs = cursor.in_epochs(site)
        if self.catches_signals:
            self._stop.forget()
        with self._rewound_at_end(with_weights=True), in_epochs as first, self._signals_caught():
            if first is None:
                return
            if cursor.target and cursor.target.batch == OUTSIDE:  # saved at the end of this loop
                self._checkpoints.restore()
                self._open()
            for epoch in range(first, count):
                cursor.begin_epoch(epoch)
                self._at_edge()
                self._sharded_draws.turn_on()
                yield numbers[epoch]
            self._begin("the end of session.epochs")
            if cursor.is_catching_up:
                raise cursor.missed_target()
            if self.record.is_open and first < count:
                # From here, a longer run can go on, and an error in later code loses no step.
                cursor.begin_epoch(count)
                if self.catches_signals and self._stop.signal:  # no step is left to obey it
                    self.result = self._checkpoints.end_early(None, self._stop.signal)
                else:
                    self._checkpoints.save(None)
                    self._stop.is_immediate = True
                    self._rest()
        if self.result is not None:
            self.end_script()

    def steps(self, loader: Any, site: CallSite) -> Iterator[Step]:
        self._begin("session.steps")
        record, signal = self.record, 0
        in_steps, signals = self._cursor.in_steps(site), self._signals_caught()
        with self._rewound_at_end(), in_steps as first, signals, ExitStack() as undo:
            if first is None:
                self._note_skipped_loop()
                return
            undo.callback(self._rest)
            self._step_parts.begin_loop()
            # The order is drawn from the tracked values as they were at this loop's start.
            self._at_edge()
            place = self._cursor.place
            source = self._batches_of(loader, "train")
            seed = derive(self._cursor.seed, "steps", *place[:3])
            batches = undo.enter_context(closing(source.for_training(seed, first)))
            if self._cursor.is_catching_up:
                self._checkpoints.restore()
            self.modules.refresh()
            self._stop.is_immediate = False  # from here on, a signal waits for the run to be saved
            record.stop_sync.send([])
            record.observer.on_phase("data")
            for index, batch in enumerate(batches, first):
                if self._is_cut_short(index):
                    return
                self._cursor.place = place._replace(batch=index)
                if not record.is_open:
                    self._open_at_first_step(loader, source, batch)
                if index == first and place.loop > self._compared_loop:
                    self._compared_loop = place.loop
                    refuse_different_data(source, self.runtime)
                flags = record.stop_sync.flags()
                if (signal := flags.signal) or record.is_paused():
                    self.result = self._checkpoints.end_early(source, signal)
                    break
                self._checkpoints.save_if_due(source, bool(flags.is_checkpoint_overdue))
                yield self._begin_step(batch, index, source.order_checksum())
                self._end_step()
                record.observer.on_phase("data")
            else:
                self._checkpoints.next_batch.compare(None)
                return
        self.end_script()

    def evaluate(self, loader: Any, function: Function, name: str) -> dict[str, float]:
        def score(_: int) -> dict[str, float]:
            # Each evaluation of one name gets the same random numbers, so that scores compare.
            seed = derive(self._cursor.seed, "evaluate", name)
            means: dict[str, float] = self._score(
                means_of, loader, function, name, seed, whole_dataset=False
            )
            if not self._cursor.is_catching_up:
                self.record.note_scores(name, {f"{name}/{n}": mean for n, mean in means.items()})
            return means

        self._begin("session.evaluate")
        means: dict[str, float] = self._cursor.remembered(score)
        return means

    def predict(self, loader: Any, function: Function) -> Any:
        self._begin("session.predict")
        return self._cursor.remembered(
            lambda seed: self._score(rows_of, loader, function, "predict", seed, whole_dataset=True)
        )

    def log(self, values: dict[str, Any]) -> None:
        self._require_running()
        if self._step and self._rules.is_in_pass:
            self._step.log_mean(values)
        elif not self._cursor.is_catching_up:  # the logs have those values already
            self.record.log(loggable(values, "session.log"))

    def finish(self) -> dict[str, Any]:
        """Write the weights and the result, unless the run has ended already. Return the result."""
        if self.result is None:
            if self._step:  # `finish` is called within the loop
                self._end_step()
            self._begin("the end of the script")
            if self._cursor.is_catching_up:
                raise self._cursor.missed_target()
            if not self.modules.by_name:
                raise Refusal(
                    "the script has set up no module. Write model = session.setup(model)."
                )
            if not self.record.is_open:
                self._open()
            self._checkpoints.refuse_drift()
            self.record.settle(logs_last_step=True)
            self.result = self.record.end("finished")
        return self.result

    def close(self) -> None:
        self._is_closed = True
        self._undo.close()

    def _begin(self, call: str) -> None:
        """Begin a call that all ranks must make."""
        self._sharded_draws.turn_off()
        self._require_running()
        self._rules.require_between_passes(call)
        if self._step and self._cursor.place.batch == OUTSIDE:  # the script has left by `break`
            self._end_step()
        meet_at(call, self.runtime.ranks)

    def _signals_caught(self) -> AbstractContextManager[object]:
        return catching_signals(True, self._stop) if self.catches_signals else nullcontext()

    def _at_edge(self, with_weights: bool = False) -> None:
        """At a loop's start or end, copy the tracked state, or put back that copy after a stop."""
        self._sharded_draws.turn_off()
        self._checkpoints.keep_or_rewind(with_weights)

    @contextmanager
    def _rewound_at_end(self, with_weights: bool = False) -> Iterator[None]:
        """Call `_at_edge` after a loop, also if the script has left that by `break`."""
        try:
            yield
        except GeneratorExit:
            self._after_loop(with_weights)
            raise
        self._after_loop(with_weights)

    def _after_loop(self, with_weights: bool) -> None:
        if self.result is None and not (self._rules.is_in_pass or self._is_closed):
            self._at_edge(with_weights)
            self._sharded_draws.turn_on()

    def _note_skipped_loop(self) -> None:
        if self._cursor.place.epoch == OUTSIDE:
            self.runtime.notices.add(
                "a session.steps loop outside session.epochs is skipped, and the code after it "
                "runs on weights that are not restored yet; if that code reads or saves them, "
                "put the loop within session.epochs"
            )

    def _require_running(self) -> None:
        if self.result is not None:
            raise Refusal(
                f"this session has ended, as its run is {self.result['status']}. Create a new one."
            )

    def _begin_step(self, batch: LocalBatch, index: int, order: int) -> Step:
        self.record.state.step += 1
        self._step = Step(self._step_parts, batch, self.record.state.step, index, order)
        self._cursor.move_to(self._cursor.place)
        self.record.observer.on_phase("other")
        return self._step

    def _end_step(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self._rules.require_between_passes("the next step")
        step.is_over = True
        self._step_parts.carried.end_step()
        rates = self.tracked.learning_rates()
        lrs: dict[Any, Any] = {None: rates.popitem()[1]} if len(rates) == 1 else rates
        metrics = StepMetrics(step.number, step.size, lrs, step.updates, {}, False, self.runtime)
        self.record.report_step(metrics)
        if is_audited(step.number):
            meet_at(f"the end of step {step.number}", self.runtime.ranks)
            self._checkpoints.refuse_drift()

    def _is_cut_short(self, index: int) -> bool:
        if self.steps_to_verify is None or self._cursor.place.epoch == OUTSIDE:
            return False
        return index >= max(2, math.ceil(self.steps_to_verify / self._epoch_count))

    def _open_at_first_step(self, loader: Any, source: Batches, batch: LocalBatch) -> None:
        plan, config = self.record.plan, self.job.config
        plan.batch_size, plan.workers = source.batch_size or batch.global_size, source.workers
        if self._start.checkpoint is None:
            plan.data = asdict(source.origin())
            if self._cursor.place.epoch != OUTSIDE and isinstance(loader, Sized):
                with suppress(TypeError):  # the loader of an IterableDataset may have no length
                    plan.steps = self._epoch_count * len(loader)
        self._checkpoints.next_batch.compare(source)
        self._rules.refuse_own_ddp()
        effective = self.record.effective_config()
        note_batch_dependent_layers(self.modules.by_name, effective, self.runtime)
        if config.exact and (count := effective.micro_batches(1)) < self.runtime.ranks.size:
            self.runtime.notices.add(
                f"exact=true cuts the batch into {count} micro-batches, so some ranks have no "
                "work; lower dataloader.micro_batch_size"
            )
        self._open()

    def _open(self) -> None:
        self.record.open(self._undo)
        self.record.observer.add(Heartbeats())
        self._rest_watchdog = self._undo.enter_context(watched(self.job, self.runtime.ranks))

    def _rest(self) -> None:
        """Note that the script's own code follows, which may take any time."""
        self.record.observer.on_phase("evaluation")  # so it does not count for the speed
        self._rest_watchdog()

    def _batches_of(self, loader: Any, name: str) -> Batches:
        if is_indexed(loader):
            return IndexedBatches(loader, name, self.job.config, self.runtime)
        return ReadyBatches(loader, self.job.config, self.runtime)

    def _score(
        self,
        combine: Callable[[Results, Runtime], Any],
        loader: Any,
        function: Function,
        name: str,
        seed: int,
        whole_dataset: bool,
    ) -> Any:
        """Run the function on a loader's batches in eval mode, and combine what it returns."""
        self.record.observer.on_phase("evaluation")
        self.record.settle()
        self.modules.refresh()
        batches = self._batches_of(loader, name).for_scoring(seed, whole_dataset)
        with closing(batches), self.modules.scoring():
            combined = combine(
                run_on_batches(function, batches, self.modules, self.runtime), self.runtime
            )
        if self._step:
            self.record.observer.on_phase("other")
        else:
            self._rest()
            self._sharded_draws.turn_on()
        return combined


def _raise_stopped() -> NoReturn:
    raise ScriptStopped
