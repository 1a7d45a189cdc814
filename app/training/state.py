"""The loop's own state: the step, the current metrics, and the best objective so far."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from app.runs.logs import finite_or_none


@dataclass
class TrainState:
    """The state of the loop. Its fields' names are keys in a checkpoint.

    All fields but `step` are reset if `resume=` changes what validation measures.
    """

    step: int = 0  # optimizer steps done
    # The metrics of the current weights. They are filled in when those are scored or saved.
    metrics: dict[str, float] = field(default_factory=dict)
    # The split of each metric whose name does not begin with it. Training metrics are not listed.
    splits: dict[str, str] = field(default_factory=dict)
    best: float | None = None  # the objective's best value so far
    best_step: int | None = None
    # The best weights' scores on `val` and, once the run has finished, on `test`.
    best_metrics: dict[str, float] = field(default_factory=dict)
    validations_since_best: int = 0
    judged_step: int | None = None  # the last step that `update_best` has counted
    is_validating: bool = False  # true in a checkpoint that cut a validation short

    def add_scores(self, split: str, scores: dict[str, float]) -> None:
        self.metrics |= scores
        self.splits |= {name: split for name in scores if not name.startswith(f"{split}/")}

    def scores(self, split: str, of_best: bool = False) -> dict[str, float]:
        """Return one split's metrics, of the current weights or of the best ones."""

        def split_of(name: str) -> str:
            first = name.partition("/")[0]
            return self.splits.get(name) or (first if first in ("val", "test") else "train")

        metrics = self.best_metrics if of_best else self.metrics
        return {name: value for name, value in metrics.items() if split_of(name) == split}

    def update_best(self, objective: str, goal: str | None) -> bool:
        """Count a validation, and say whether its objective is the best so far."""
        if objective not in self.metrics or self.judged_step == self.step:
            return False
        self.judged_step = self.step
        value = self.metrics[objective]
        sign = -1 if goal == "max" else 1
        if math.isnan(value) or (self.best is not None and sign * value >= sign * self.best):
            self.validations_since_best += 1
            return False
        self.best, self.best_step, self.validations_since_best = value, self.step, 0
        self.best_metrics = self.scores("val")
        return True

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.validations_since_best >= patience

    def best_so_far(self) -> dict[str, Any] | None:
        """Describe the best step for result.json, or return None if there is none yet."""
        best = {
            "step": self.best_step,
            "value": self.best,
            "metrics": finite_or_none(self.best_metrics),
        }
        return best if self.best_step else None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
