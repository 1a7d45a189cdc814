"""How far a run has come, and how its objective has fared."""

import math
from dataclasses import dataclass, field

from app.config.schema import Config


@dataclass
class Standing:
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # of this step's weights
    best: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0
    judged_step: int | None = None

    def judge(self, value: float, config: Config) -> bool:
        """Take note of a validation, and say whether it is the best so far."""
        if self.judged_step == self.step:
            return False
        self.judged_step = self.step
        sign = -1 if config.goal == "max" else 1
        if math.isnan(value) or (self.best is not None and sign * value >= sign * self.best):
            self.validations_since_best += 1
            return False
        self.best, self.best_step, self.validations_since_best = value, self.step, 0
        return True

    def is_out_of_patience(self, config: Config) -> bool:
        patience = config.train.patience
        return patience is not None and self.validations_since_best >= patience
