import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

from tests.harness import QUIET, Project


@dataclass
class Bench(Project):
    warm: bool = False
    timeout: float = 3600  # a full grid is one command

    def variables(self):
        variables = super().variables()
        # Nothing else is running, and a GPU is welcome.
        return {name: value for name, value in variables.items() if name not in QUIET} | {
            name: os.environ[name] for name in QUIET if name in os.environ
        }

    def seconds(self, command, **options):
        began = time.perf_counter()
        self.run(command, **options)
        return time.perf_counter() - began

    def import_torch(self):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        return time.perf_counter() - began


def medians(rounds, measure):
    """`measure(round)` takes every figure once, so that a slow spell touches them all alike."""
    taken = [measure(number) for number in range(rounds)]
    return {name: statistics.median(figures[name] for figures in taken) for name in taken[0]}


def row(what, ours, against, theirs, unit="s"):
    form = "{:,.0f}" if isinstance(ours, int) or max(ours, theirs) > 99 else "{:.2f}"
    figures = [f"{form.format(value)} {unit}".strip() for value in (ours, theirs)]
    print(f"| {what} | {figures[0]} | {against} | {figures[1]} | {ours / theirs:.2f} |", flush=True)
