"""Timing one config after another on all ranks, within a budget of time."""

import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace

import torch

from app.config.schema import Config, Loading
from app.core.distributed.base import Runtime
from app.core.distributed.create import create_runtime
from app.core.system.memory import is_out_of_memory, release_memory
from app.errors import Refusal
from app.launch.numerics import numerics
from app.launch.stopping import Stop, raise_if_stopped
from app.runs.monitoring.progress import Countdown
from app.runs.monitoring.stopwatch import Timing
from app.training.data.splits import Splits
from app.tuning.memory import with_margin
from app.tuning.sizes import evaluation_fits, training_fits
from app.tuning.timing import Timer

OUT_OF_MEMORY = "out of memory"
_TRIALS_IN_A_BUDGET = 240
# A step cannot be interrupted, so what may be slow starts only with this much time left.
_SECONDS_TO_COMPILE = 20
_STEPS_FOR_HALVES_ON_A_CPU = 100


class NotTimed(Exception):
    """Says why, in a few words."""


class Trials:
    """Every rank must make the same calls, and gets the same answers."""

    def __init__(self, runtime: Runtime, splits: Splits, stop: Stop, seconds: float) -> None:
        self._runtime, self.splits, self._stop, self._budget = runtime, splits, stop, seconds
        self._began, self._step_seconds = time.monotonic(), 0.0
        self._open = ExitStack()
        self._timer: Timer | None = None
        self._first: Config | None = None
        self._fitted: set[tuple[str, bool, int]] = set()
        self._countdown: Countdown | None = None

    def notices(self) -> list[str]:
        """Those of the last trial."""
        return self._timer.model.runtime.notices.texts if self._timer else []

    def show_progress(self) -> None:
        self._countdown = Countdown(self._budget) if self._runtime.ranks.is_main else None

    def time(self, config: Config, evaluating: bool = False, needed: bool = False) -> Timing:
        """A trial that is `needed` runs even past the budget."""
        self._first = self._first or config
        spent = time.monotonic() - self._began
        ranks = self._runtime.ranks
        raise_if_stopped(self._stop, ranks)
        (is_late,) = ranks.all_reduce_max([spent + self._may_take(config) > self._budget])
        if is_late and not needed:
            compiles = config.compile and not self._first.compile
            raise NotTimed("out of time" + f": it needs {_SECONDS_TO_COMPILE} s" * compiles)
        if self._countdown:
            self._countdown.advance(spent)
        try:
            # Sizes that a runtime would not survive are probed before they are timed.
            survives = self._runtime.survives_a_failed_pass
            with with_margin(self._runtime) if survives else nullcontext():
                timer = self._timer_for(config, evaluating)
                seconds = max(0.1, self._budget / _TRIALS_IN_A_BUDGET)
                timing = (timer.evaluation if evaluating else timer.training)(seconds)
        except NotTimed:
            raise
        except Exception as error:
            reason = self._excuse(error, config)
        else:
            self._step_seconds = self._step_seconds or timing.step_seconds - timing.wait_seconds
            return timing
        self.discard_model()
        raise NotTimed(reason)

    def discard_model(self) -> None:
        self._timer = None
        self._open.close()
        release_memory()

    def close(self) -> None:
        self.discard_model()
        if self._countdown:
            self._countdown.close()

    def _may_take(self, config: Config) -> float:
        assert self._first is not None
        if config.compile and not self._first.compile:
            return _SECONDS_TO_COMPILE
        is_new_half = config.precision != self._first.precision and "mixed" in config.precision.name
        on_cpu = self._runtime.device.type == "cpu"
        return self._step_seconds * (_STEPS_FOR_HALVES_ON_A_CPU if is_new_half and on_cpu else 2)

    def _excuse(self, error: Exception, config: Config) -> str:
        """Why a trial has no timing, for an error that the ranks can go on from."""
        assert self._first is not None
        survives = self._runtime.survives_a_failed_pass
        is_own_fault = survives and config != self._first and not isinstance(error, Refusal)
        if is_out_of_memory(error):
            if survives:
                return OUT_OF_MEMORY
        # All ranks run the same model, so all meet an operation that it cannot do.
        elif is_own_fault or _rounding(config) != _rounding(self._first):
            return f"failed: {(str(error).strip().splitlines() or [repr(error)])[0][:70]}"
        raise error

    def _timer_for(self, config: Config, evaluating: bool) -> Timer:
        """A model serves for as long as only its loading changes."""
        ranks = self._runtime.ranks
        size = (config.eval_batch_size if evaluating else config.micro_batch_size)(ranks.size)
        needs = _rounding(config), evaluating, size
        is_unproven = not self._runtime.survives_a_failed_pass and needs not in self._fitted
        if self._timer and not is_unproven and _rounding(self._timer.config) == needs[0]:
            self._timer.configure(config)
            return self._timer

        self.discard_model()
        placement = self._runtime.placement
        self._open.enter_context(
            numerics(replace(config, threads=torch.get_num_threads()), placement)
        )
        runtime = create_runtime(placement, ranks, config.runtime_options())
        if is_unproven:
            if not (evaluation_fits if evaluating else training_fits)(config, runtime, self.splits):
                raise NotTimed(OUT_OF_MEMORY)
            self._fitted.add(needs)
        self._timer = self._open.enter_context(closing(Timer(config, runtime, self.splits, ranks)))
        return self._timer


def _rounding(config: Config) -> str:
    """All that a trial may change outside `dataloader`."""
    return repr(replace(config, dataloader=Loading()))
