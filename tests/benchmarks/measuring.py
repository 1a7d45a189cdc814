import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tests.harness import QUIET, Project, descendants, finish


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

    def seconds_and_peak(self, command):
        """The most bytes that all its processes held together, with shared pages counted once."""
        began, highest = time.perf_counter(), 0
        process = self.start(command)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [psutil.Process(process.pid), *descendants(process)]
                highest = max(highest, sum(p.memory_full_info().pss for p in family))
            time.sleep(0.05)
        finish(process)
        return time.perf_counter() - began, highest

    def import_torch(self):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        return time.perf_counter() - began


def medians(rounds, measure):
    """`measure(round)` takes every figure once, so that a slow spell touches them all alike."""
    taken = [measure(number) for number in range(rounds)]
    return {name: statistics.median(figures[name] for figures in taken) for name in taken[0]}


def row(what, ours, against, theirs, unit="s", ratios=()):
    """`ratios` are those of the single rounds, whose range is shown."""
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    form = "{:,.0f}" if isinstance(ours, int) or max(ours, theirs) > 99 else "{:.2f}"
    figures = [f"{form.format(value)} {unit}".strip() for value in (ours, theirs)]
    ratio = f"{ours / theirs:.2f}{spread}"
    print(f"| {what} | {figures[0]} | {against} | {figures[1]} | {ratio} |", flush=True)
