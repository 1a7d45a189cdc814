"""How close `auto` and mode=tune come to a full grid, and whether mode=profile is right."""

import numpy as np
from PIL import Image

from tests.benchmarks.measuring import medians, row
from tests.benchmarks.steady import steps_a_second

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
    entrants = list(dict.fromkeys([*leaders, AUTO, recommended]))
    found = []

    def measure(turn):
        names = {overrides: f"final{number}-{turn}-{n}" for n, overrides in enumerate(entrants)}
        steps = steps_a_second(bench, {names[each]: f"{run} {each}" for each in entrants})
        found.append(bench.result(names[AUTO])["execution"]["num_workers"])
        return {overrides: BATCH * steps[name] for overrides, name in names.items()}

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
