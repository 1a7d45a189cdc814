"""Built-in learning rate schedules, reached only through `_target_`.

A schedule is called with (step, total_steps), and returns a factor for the learning rate.
"""

import math
from dataclasses import dataclass


@dataclass
class Constant:
    """Rises linearly to 1 during the warm-up, and stays there."""

    warmup_steps: int = 0

    def __call__(self, step: int, total_steps: int) -> float:
        return (step + 1) / self.warmup_steps if step < self.warmup_steps else 1.0


@dataclass
class Cosine:
    """Rises linearly to 1 during the warm-up, then falls to `floor` along half a cosine."""

    warmup_steps: int = 0
    floor: float = 0.0

    def __call__(self, step: int, total_steps: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / (total_steps - self.warmup_steps)
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2
