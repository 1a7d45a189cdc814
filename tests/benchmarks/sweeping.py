"""Sweeps: jobs side by side, successive halving, and planning."""

import json
import os
import resource
import shutil
import signal
import time

import psutil

from tests.benchmarks.measuring import medians, row
from tests.harness import finish

EIGHT = "seed=0,1,2,3,4,5,6,7"
SETTINGS = (
    "optimizer.lr=0.0003,0.003,0.03 optimizer.weight_decay=0,0.1,1 model.hidden=[16],[64],[256]"
)
THOUSAND = "seed=range(10) optimizer.weight_decay=range(100) train.max_steps=1"


def parallel(bench, data, rounds):
    """Jobs of JOB_SECONDS alone, by default 10. Both ways, threads are left to samerun."""
    bench.run("name=pace train.max_steps=1000 train.validate_every=1000")
    pace = bench.result("pace")["speed"]["samples_per_second"] / 64
    steps = round(pace * float(os.environ.get("JOB_SECONDS", 10)))
    sweep = f"-m {EIGHT} train.max_steps={steps} train.validate_every=1000"

    def measure(number):
        return {n: bench.seconds(f"{sweep} hydra.launcher.parallel={n}") for n in (1, 2)}

    took = medians(rounds, measure)
    row(f"8 jobs of {steps:,} steps, one at a time", took[1], "`parallel=2`", took[2])


def halving(bench, data, rounds):
    """On the digits. Nothing here is timed, so one round is enough."""
    for name in ("grid", "halving"):
        bench.run(f"-m {SETTINGS} threads=1 name={name} hydra/sweeper={name}")
    grid, halved = bench.jobs("grid"), bench.jobs("halving")
    steps = [sum(job["step"] for job in jobs.values()) for jobs in (halved, grid)]
    row("Steps of 27 settings, by halving", steps[0], "the whole grid", steps[1], "")
    (winner,) = json.loads((bench.folder("halving") / "halving.json").read_text())["winner"]["jobs"]
    assert halved[winner]["weights_sha256"] == grid[winner]["weights_sha256"]
    losses = {name: job["metrics"]["val/loss"] for name, job in grid.items()}
    place = sorted(losses, key=losses.get).index(winner) + 1
    what = f"The winner's validation loss ×100, place {place} in the grid"
    row(what, 100 * losses[winner], "the grid's best", 100 * min(losses.values()), "")


def planning(bench, data, rounds):
    """CPU seconds of the command's own process, its import of torch included."""
    bench.run("name=one train.max_steps=1")

    def measure(number):
        sweep = f"-m {THOUSAND} name={number}"
        process = bench.start(sweep)
        for line in process.stdout:
            if line.startswith("job 1 of 1000"):
                break
        fresh = sum(psutil.Process(process.pid).cpu_times()[:2])
        os.killpg(process.pid, signal.SIGKILL)
        finish(process, -signal.SIGKILL)
        time.sleep(1)  # until the first job's process has gone too

        # Training them all would take minutes, so each gets the result of one real run.
        for ticket in bench.folder(str(number)).glob("*/job.json"):
            for name in ("result.json", "origin.json", "metrics.jsonl"):
                shutil.copy(bench.folder("one") / name, ticket.parent)
        bench.run(f"report outputs/{number}")  # as the end of the sweep would have
        before = _cpu_seconds_of_children()
        assert "1000 of 1000 jobs have already finished" in bench.run(sweep)
        return {"fresh": fresh, "again": _cpu_seconds_of_children() - before}

    took = medians(rounds, measure)
    row("Planning 1,000 jobs, until the first starts", took["fresh"], "the target", 10, "CPU s")
    row("Repeating them, finished, with the report", took["again"], "the target", 10, "CPU s")


def _cpu_seconds_of_children():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
