"""How close `auto` and mode=tune come to a full grid, and whether mode=profile is right."""

import signal
import time

import numpy as np
from PIL import Image

from tests.benchmarks.measuring import medians, row
from tests.lab.lab import note

# The values that mode=tune chooses from, and the steps of one job of the grid.
WORKERS, PREFETCH, PASSES = "0,1,2,4,8,16,32", "1,2,4,8", (1, 2, 4)
BATCH = 32
AUTO = "dataloader.num_workers=auto"
IN_MEMORY = "data=fashion_mnist"
SLOW = "experiment=slow data.train.wait=0.002 data.train.noise=0"
COSTLY = "data=image_folder data.root=photos data.size=32 data.val_fraction=0.01 model=cnn"
WORKLOADS = {
    "in memory": (IN_MEMORY, 300),
    "slow to read": (SLOW, 64),
    "costly to decode": (COSTLY, 32),
}
FINALISTS = 3
LEAD_IN_SECONDS, FINAL_SECONDS = 1.5, 3


class SteadySpeed:
    """A callback that times the middle of an endless run, and then stops it.

    Workers get ahead during the slow first step, which flatters deep queues in a short run.
    """

    def __init__(self):
        self._first = self._mark = self._speed = None

    def on_step(self, run):
        now = time.perf_counter()
        self._first = self._first or now
        if now < self._first + LEAD_IN_SECONDS:
            self._mark = now, run.step
        elif not self._speed and now > self._mark[0] + FINAL_SECONDS:
            self._speed = (run.step - self._mark[1]) * BATCH / (now - self._mark[0])
            note("steady", speed=self._speed)
            signal.raise_signal(signal.SIGINT)


def tuning(bench, data, rounds):
    _write_photos(bench.path / "photos")
    for number, (workload, (overrides, steps)) in enumerate(WORKLOADS.items()):
        run = f"{overrides} paths.data={data} dataloader.batch_size={BATCH}"
        run += " train.validate_every=1000000 debug.eval_batches=1"
        _against_the_grid(bench, f"Data {workload}", run, steps, number, rounds)


def _against_the_grid(bench, what, run, steps, number, rounds):
    sizes = ",".join(str(BATCH // passes) for passes in PASSES)
    grid_seconds = bench.seconds(
        f"-m {run} name=grid{number} train.max_steps={steps} dataloader.num_workers={WORKERS} "
        f"dataloader.prefetch_factor={PREFETCH} dataloader.micro_batch_size={sizes}"
    )
    tune_seconds = bench.seconds(f"{run} mode=tune name=tune{number}")
    recommended = " ".join(bench.result(f"tune{number}")["recommended"])

    # The fastest of many short jobs is partly the luckiest, so the leaders run again, for longer.
    jobs = sorted(bench.jobs(f"grid{number}").values(), key=_speed, reverse=True)
    leaders = [" ".join(job["overrides"][-3:]) for job in jobs[:FINALISTS]]
    endless = f"{run} train.max_steps=100000000 +callbacks.steady._target_={__name__}.SteadySpeed"
    entrants = list(dict.fromkeys([*leaders, AUTO, recommended]))
    found = []

    def measure(turn):
        speeds = {}
        for place, overrides in enumerate(entrants):
            name = f"final{number}-{turn}-{place}"
            bench.run(f"{endless} {overrides} name={name}", status=128 + signal.SIGINT)
            speeds[overrides] = bench.notes("steady")[-1]["speed"]
            if overrides == AUTO:
                found.append(bench.result(name)["execution"]["num_workers"])
        return speeds

    speeds = medians(rounds, measure)
    best = max(leaders, key=speeds.get)
    for ours, overrides in [
        (f"{_short(AUTO)} (took {', '.join(map(str, sorted(set(found))))})", AUTO),
        (f"recommended: {_short(recommended)}", recommended),
    ]:
        row(f"{what}, {ours}", speeds[overrides], _short(best), speeds[best], "/s")
    row(f"{what}, `mode=tune`", tune_seconds, f"the grid of {len(jobs)} jobs", grid_seconds)


def verdicts(bench, data, rounds):
    planted = {
        "data": SLOW,
        "compute": f"data=fashion_mnist paths.data={data} model=cnn strategy=ddp devices=2",
        "communication": "model.hidden=[2048,2048] dataloader.batch_size=4 strategy=ddp devices=2",
    }
    for bound, run in planted.items():
        bench.run(f"-m {run} mode=profile name={bound} 'seed=range({rounds})'")
        right = sum(job["bound"] == bound for job in bench.jobs(bound).values())
        row(f"The verdict `{bound}`, where that is planted", right, "profiles", rounds, "")


def _speed(result):
    return result["speed"]["samples_per_second"]


def _short(overrides):
    return f"`{overrides.replace('dataloader.', '')}`" if overrides else "no change"


def _write_photos(root):
    random = np.random.default_rng(0)
    for number in range(400):
        (root / f"{number % 2}").mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (96, 128, 3), np.uint8))
        coarse.resize((512, 384)).save(root / f"{number % 2}/{number}.jpg", quality=90)
