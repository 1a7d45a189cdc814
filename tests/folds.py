"""A small cross-validation that has really run, and edited copies of its jobs."""

import csv
import itertools
import json
import random
import shutil

import yaml

from tests.harness import metrics_of, result_of

# The folds differ in size, and so validate at other steps.
FOLDS = """
import torch

def rows(fold, held_out):
    table = torch.tensor([[float(v) for v in line.split(",")] for line in open("rows.csv")])
    is_held = torch.arange(len(table)) < 8
    table = table[(is_held if fold == 0 else ~is_held) == held_out]
    return torch.utils.data.TensorDataset(table[:, :2], table[:, 2:])

def fit(model, batch):
    error = model(batch[0]) - batch[1]
    return {"loss": error.square().mean(), "mae": error.abs().mean()}
"""
EXPERIMENT = """# @package _global_
defaults:
  - override /model: null
  - override /data: null
  - override /task: null
model: {_target_: torch.nn.Linear, in_features: 2, out_features: 1}
task: {_target_: folds.fit, _partial_: true}
data:
  fold: 0
  train: {_target_: folds.rows, fold: "${data.fold}", held_out: false}
  val: {_target_: folds.rows, fold: "${data.fold}", held_out: true}
dataloader: {batch_size: 4}
train: {epochs: 4, log_every: 1}
threads: 1
"""
RUN = "--config-dir my_conf experiment=folds"
RATES = (0.02, 0.1)
EIGHT = tuple(itertools.product(RATES, (0, 1), (0, 1)))  # each a rate, a fold and a seed


def cross_validate(project, jobs=EIGHT):
    project.write("folds.py", FOLDS)
    project.write("my_conf/experiment/folds.yaml", EXPERIMENT)
    points = [(n % 5 / 2 - 1, n % 3 - 1) for n in range(20)]
    project.write("rows.csv", "".join(f"{a},{b},{2 * a - b + a * b}\n" for a, b in points))
    project.in_process = True  # a sweep would take a process for each
    for lr, fold, seed in jobs:
        run_job(project, lr, fold, seed)
    return project.folder("cv")


def run_job(project, lr, fold, seed, more=""):
    settings = f"optimizer.lr={lr} data.fold={fold} seed={seed} {more}"
    project.run(f"{RUN} {settings} hydra.run.dir=outputs/cv/{job(lr, fold, seed)}")


def job(lr, fold, seed):
    return f"data.fold-{fold}_optimizer.lr-{lr}_seed-{seed}"


def copy_job(source, target, settings=None, metric=lambda name, value: (name, value), **fields):
    """With other `settings`, each metric passed through `metric`, and other `fields` as result."""
    target.mkdir(parents=True)
    shutil.copy(source / "origin.json", target)
    config = yaml.load((source / "portable.yaml").read_text(), yaml.CSafeLoader)
    result = result_of(source)
    for key, value in (settings or {}).items():
        group, _, name = key.rpartition(".")
        (config[group] if group else config)[name] = value
        result["overrides"].append(f"{key}={value}")
    (target / "portable.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))

    def edited(row):
        return dict(pair if pair[0] == "step" else metric(*pair) for pair in row.items())

    result |= {"metrics": edited(result["metrics"]), "weights_sha256": target.name} | fields
    result["best"]["metrics"] = edited(result["best"]["metrics"])
    result["best"]["value"] = result["best"]["metrics"]["val/loss"]
    (target / "result.json").write_text(json.dumps(result))
    rows = [edited(row) for row in metrics_of(source) if row["step"] <= result["step"]]
    (target / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def thousand_jobs(source, folder):
    """Ten rates, ten decays and ten seeds, of which the last is paused."""
    noise = random.Random(0)
    for lr, decay, seed in itertools.product(range(1, 11), range(10), range(10)):
        settings = {"optimizer.lr": lr / 1000, "optimizer.weight_decay": decay / 100, "seed": seed}
        factors = {name: noise.uniform(1, 1.3) + abs(lr - 4) / 5 for name in ("loss", "other")}
        copy_job(
            source,
            folder / f"lr-{lr / 1000}_decay-{decay / 100}_seed-{seed}",
            settings,
            lambda name, value, f=factors: (name, value * f["loss" if "loss" in name else "other"]),
            status="paused" if seed == 9 else "finished",
        )
    return folder


def table_of(folder):
    """report.csv, by job."""
    with (folder / "report.csv").open(newline="") as file:
        return {row["job"]: row for row in csv.DictReader(file)}


def edit_origin(folder, edit):
    origin = json.loads((folder / "origin.json").read_text())
    edit(origin)
    (folder / "origin.json").write_text(json.dumps(origin))
