"""Samples a second on Fashion-MNIST."""

import json
import sys

from tests.benchmarks.measuring import medians, row
from tests.benchmarks.peers import BATCH, MODELS, PEERS, STEPS, WORKERS, tuned_steps

QUIET = f"dataloader.batch_size={BATCH} debug.eval_batches=1 scheduler=constant"


def peers(bench, root, rounds):
    per_sample = bench.path / "conf/data/per_sample.yaml"
    per_sample.parent.mkdir(parents=True)
    per_sample.write_text(f"train: {{_target_: tests.benchmarks.peers.PerSample, root: {root}}}")

    def measure(number):
        figures = {}
        for peer in PEERS:
            program = [sys.executable, "-m", "tests.benchmarks.peers", peer, root]
            speeds = json.loads(bench.run("", program=program).splitlines()[-1])
            figures |= {f"{peer} {case}": speed for case, speed in speeds.items()}
        for model in MODELS:
            name = f"{model}-{number}"
            data = f"data=fashion_mnist data.root={root}"
            bench.run(
                f"name={name} {QUIET} {data} model={model} train.max_steps={tuned_steps(model)}"
            )
            figures[f"samerun {model} 0"] = speed_of(bench.result(name))
            bench.run(
                f"-m --config-dir conf name=own-{name} {QUIET} data=per_sample model={model} "
                f"channels_last=false train.max_steps={STEPS[model]} dataloader.num_workers=0,1,2"
            )
            for workers, result in zip(WORKERS, bench.jobs(f"own-{name}").values(), strict=True):
                figures[f"own {model} {workers}"] = speed_of(result)
        return figures

    figures = medians(rounds, measure)

    def best(who, model):
        return max((figures.get(f"{who} {model} {workers}", 0), workers) for workers in WORKERS)

    for model in MODELS:
        for peer in PEERS:
            speed, workers = best(peer, model)
            against = peer if peer.startswith("tuned") else f"{peer}, {workers} workers"
            row(model.upper(), best("samerun", model)[0], against, speed, "/s")
        (own, own_workers), (plain, workers) = best("own", model), best("plain torch", model)
        what = f"{model.upper()}, per-sample `Dataset`, {own_workers} workers"
        row(what, own, f"plain torch, {workers} workers", plain, "/s")


def exact(bench, root, rounds):
    def measure(number):
        bench.run(
            f"-m name=exact-{number} {QUIET} data=fashion_mnist data.root={root} model=cnn "
            "strategy=ddp dataloader.micro_batch_size=16 train.max_steps=80 exact=false,true"
        )
        return {name: speed_of(result) for name, result in bench.jobs(f"exact-{number}").items()}

    figures = medians(rounds, measure)
    what = "CNN on 2 ranks, `exact=true`"
    row(what, figures["exact-true"], "the same micro-batches without", figures["exact-false"], "/s")


def speed_of(result):
    return result["speed"]["samples_per_second"]
