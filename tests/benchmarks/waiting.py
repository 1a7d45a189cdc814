"""What a person waits for."""

import shutil
import subprocess
import sys

from tests.benchmarks.measuring import medians, row

TINY = "train.max_steps=3"
EIGHT = "seed=0,1,2,3,4,5,6,7"


def commands(bench, data, rounds):
    bench.run("name=stored")
    load = "import samerun; samerun.load('outputs/stored').history('val/loss')"

    def measure(number):
        return {
            "torch": bench.import_torch(),
            "load": bench.seconds("", program=[sys.executable, "-c", load]),
            "help": bench.seconds("--help"),
            "typo": bench.seconds("train.epocs=3", status=2),
            "one none": bench.seconds(TINY),
            "eight none": bench.seconds(f"-m {TINY} {EIGHT} name=none-{number}"),
            "again": bench.seconds(f"-m {TINY} {EIGHT} name=none-{number}"),
            "one ddp": bench.seconds(f"{TINY} strategy=ddp"),
            "eight ddp": bench.seconds(f"-m {TINY} {EIGHT} strategy=ddp"),
        }

    took = medians(rounds, measure)
    row("`--help`", took["help"], "`import torch`", took["torch"])
    row("Refusing a misspelt key", took["typo"], "`import torch`", took["torch"])
    row("`import samerun`, `load` and `history`", took["load"], "`import torch`", took["torch"])
    row("A sweep of 8 tiny jobs, plain", took["eight none"], "one such job", took["one none"])
    row("A sweep of 8 tiny jobs, DDP", took["eight ddp"], "one such job", took["one ddp"])
    row("Repeating that sweep, finished", took["again"], "`import torch`", took["torch"])


def report(bench, data, rounds):
    """On copies of a real run of 40,000 steps, each with a seed of its own. Also `status`."""
    bench.run("name=original model.hidden=[8] train.max_steps=40000 train.validate_every=400")
    original = bench.folder("original")
    for seed in range(1000):
        copy = bench.folder(f"many/seed-{seed}")
        large = shutil.ignore_patterns("*.pt", "tensorboard", "portable.yaml")
        shutil.copytree(original, copy, symlinks=True, ignore=large)
        config = (original / "portable.yaml").read_text()
        (copy / "portable.yaml").write_text(config.replace("seed: 0", f"seed: {seed}"))

    def measure(number):
        took = {name: bench.seconds(f"{name} outputs/many") for name in ("report", "status")}
        return took | {"torch": bench.import_torch()}

    took = medians(rounds, measure)
    row("`report` on 1,000 runs of 40,000 steps", took["report"], "`import torch`", took["torch"])
    row("`status` on them", took["status"], "`import torch`", took["torch"])


def busy_machine(bench, data, rounds):
    """The GPT beside a program that takes a core, which leaves it two thirds of two cores."""
    run = f"experiment=shakespeare paths.data={data} callbacks=none debug.eval_batches=1"

    def speed(steps, variables):
        shutil.rmtree(bench.folder("a"), ignore_errors=True)
        bench.run(f"{run} name=a train.max_steps={steps}", env=variables)
        return bench.result("a")["speed"]["samples_per_second"]

    def measure(number):
        speeds = {"alone": speed(40, {})}
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                speeds["beside"] = speed(30, {})
                speeds["spinning"] = speed(10, {"OMP_WAIT_POLICY": "", "GOMP_SPINCOUNT": "300000"})
            finally:
                other.kill()
        return speeds

    speeds = medians(rounds, measure)
    row("The GPT beside a busy program", speeds["beside"], "alone", speeds["alone"], "/s")
    row("The same with OpenMP's own spinning", speeds["spinning"], "alone", speeds["alone"], "/s")


def resume(bench, data, rounds):
    """The whole command that takes a run one step further."""
    run = "scheduler=constant model.hidden=[8] train.validate_every=1000"
    for steps in (100, 100_000):
        bench.run(f"{run} name=at-{steps} train.max_steps={steps}")

    def measure(number):
        return {
            steps: bench.seconds(f"{run} name=at-{steps} train.max_steps={steps + number + 1}")
            for steps in (100, 100_000)
        }

    took = medians(rounds, measure)
    row("Resuming at step 100,000", took[100_000], "at step 100", took[100])
