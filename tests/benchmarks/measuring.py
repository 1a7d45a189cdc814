import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

from tests.harness import Project


@dataclass
class Bench(Project):
    warm: bool = False

    def variables(self):
        variables = super().variables()
        del variables["OMP_WAIT_POLICY"]  # nothing else is running
        return variables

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
    form = "{:,.0f}" if max(ours, theirs) > 99 else "{:.2f}"
    figures = [f"{form.format(value)} {unit}" for value in (ours, theirs)]
    print(f"| {what} | {figures[0]} | {against} | {figures[1]} | {ours / theirs:.2f} |", flush=True)
