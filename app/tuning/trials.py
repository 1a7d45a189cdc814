"""Times one config after another on all ranks, within the time budget of mode=tune."""

import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace

import torch

from app.config.schema import Config, Loading
from app.core.distributed.base import Runtime, create_runtime
from app.core.system.memory import is_out_of_memory, release_memory
from app.errors import Refusal
from app.launch.numerics import numerics
from app.launch.stopping import Stop, raise_if_stopped
from app.runs.monitoring.progress import TrialProgress
from app.runs.monitoring.stopwatch import Timing
from app.training.data.splits import Splits
from app.tuning.sizes import evaluation_fits, memory_margin, training_fits
from app.tuning.timing import StepTimer

OUT_OF_MEMORY = "out of memory"
_TRIALS_PER_BUDGET = 240
# A step cannot be interrupted, so a trial that may be slow starts only with this much time left.
# Mixed precision on a CPU may be very slow, and its allowance is counted in ordinary steps.
_SECONDS_TO_COMPILE = 20
_STEPS_FOR_MIXED_PRECISION_ON_CPU = 100


class NotTimed(Exception):
    """Raised when a trial gives no timing. Its message says why, in a few words."""


class Trials:
    """Times configs, and reuses the model between them where it can.

    Every rank must make the same calls, and gets the same answers.
    """

    def __init__(self, given: Config, runtime: Runtime, splits: Splits, stop: Stop) -> None:
        self._given, self._runtime, self.splits, self._stop = given, runtime, splits, stop
        self._budget = given.tune.seconds
        self._began, self._step_seconds = time.monotonic(), 0.0
        self._exit_stack = ExitStack()
        self._timer: StepTimer | None = None
        # Each entry is (model settings, whether evaluating, batch size of one pass).
        self._known_to_fit: set[tuple[str, bool, int]] = set()
        self._countdown: TrialProgress | None = None

    def notices(self) -> list[str]:
        """Return the notices of the latest trial's runtime."""
        return self._timer.model.runtime.notices.texts if self._timer else []

    def show_progress(self) -> None:
        self._countdown = TrialProgress(self._budget) if self._runtime.ranks.is_main else None

    def time(self, config: Config, evaluating: bool = False, needed: bool = False) -> Timing:
        """Time training or evaluation with a config, or raise `NotTimed`.

        A trial that is `needed` runs even if the time budget is used up.
        """
        spent = time.monotonic() - self._began
        ranks = self._runtime.ranks
        raise_if_stopped(self._stop, ranks)
        (is_late,) = ranks.all_reduce_max([spent + self._seconds_needed(config) > self._budget])
        if is_late and not needed:
            if config.compile and not self._given.compile:
                raise NotTimed(f"out of time: it needs {_SECONDS_TO_COMPILE} s")
            raise NotTimed("out of time")
        if self._countdown:
            self._countdown.advance(spent)
        try:
            # If the runtime cannot survive running out of memory, `_timer_for` probes the size
            # first, and the timing itself needs no margin.
            survives = self._runtime.survives_a_failed_pass
            with memory_margin(self._runtime) if survives else nullcontext():
                timer = self._timer_for(config, evaluating)
                seconds = max(0.1, self._budget / _TRIALS_PER_BUDGET)
                timing = timer.evaluation(seconds) if evaluating else timer.training(seconds)
        except NotTimed:
            raise
        except Exception as error:
            reason = self._reason_or_raise(error, config)
        else:
            self._step_seconds = self._step_seconds or timing.step_seconds - timing.wait_seconds
            return timing
        self.discard_model()
        raise NotTimed(reason)

    def discard_model(self) -> None:
        self._timer = None
        self._exit_stack.close()
        release_memory()

    def close(self) -> None:
        self.discard_model()
        if self._countdown:
            self._countdown.close()

    def _seconds_needed(self, config: Config) -> float:
        """Return how much of the budget must be left to start a trial of this config."""
        if config.compile and not self._given.compile:
            return _SECONDS_TO_COMPILE
        is_new_precision = config.precision != self._given.precision
        on_cpu = self._runtime.device.type == "cpu"
        if is_new_precision and "mixed" in config.precision.name and on_cpu:
            return self._step_seconds * _STEPS_FOR_MIXED_PRECISION_ON_CPU
        return self._step_seconds * 2

    def _reason_or_raise(self, error: Exception, config: Config) -> str:
        """Return why a trial failed, if all ranks can go on after the error. Else raise it."""
        survives = self._runtime.survives_a_failed_pass
        is_caused_by_trial = config != self._given and not isinstance(error, Refusal)
        # All ranks run the same model, so an operation that it does not support fails on them all.
        is_other_model = _model_settings(config) != _model_settings(self._given)
        if is_out_of_memory(error):
            if survives:
                return OUT_OF_MEMORY
        elif (survives and is_caused_by_trial) or is_other_model:
            lines = str(error).strip().splitlines() or [repr(error)]
            return f"failed: {lines[0][:70]}"
        raise error

    def _timer_for(self, config: Config, evaluating: bool) -> StepTimer:
        """Return a timer for the config, and reuse the model if only `dataloader` has changed."""
        ranks = self._runtime.ranks
        if evaluating:
            size, fits = config.eval_batch_size(ranks.size), evaluation_fits
        else:
            size, fits = config.micro_batch_size(ranks.size), training_fits
        settings = _model_settings(config)
        workload = settings, evaluating, size
        needs_probe = (
            not self._runtime.survives_a_failed_pass and workload not in self._known_to_fit
        )
        if self._timer and not needs_probe and _model_settings(self._timer.config) == settings:
            self._timer.configure(config)
            return self._timer

        self.discard_model()
        placement = self._runtime.placement
        self._exit_stack.enter_context(
            numerics(replace(config, threads=torch.get_num_threads()), placement)
        )
        runtime = create_runtime(placement, ranks, config.runtime_options())
        if needs_probe:
            if not fits(config, runtime, self.splits):
                raise NotTimed(OUT_OF_MEMORY)
            self._known_to_fit.add(workload)
        self._timer = self._exit_stack.enter_context(
            closing(StepTimer(config, runtime, self.splits, ranks))
        )
        return self._timer


def _model_settings(config: Config) -> str:
    """Return the config without `dataloader`, as text. If this changes, the model is rebuilt."""
    return repr(replace(config, dataloader=Loading()))
