"""python -m tests.compare_release COMMIT: does this tree keep the promises to that release?

Each case runs under both, and once more is stopped under the release and continued under this
tree. All three must end with the same bits and the same logged metrics. The user's code is the
release's own tests/lab/.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.harness import ROOT, Project, metrics_of, result_of
from tests.samples import write_parquet

NOISY = "experiment=noisy"  # batch norm, dropout and augmentation
PARQUET = "experiment=large data.train._target_=app.data.parquet.Parquet +data.train.files=set"
FROZEN = (
    f"{NOISY} model=null +model._target_=large.Wide ~model.dropout ~model.norm "
    "+model.frozen=true +model.layers=2 +model.width=256"
)
LIGHTNING = "experiment=lit model=template model._target_=lit.Template"
HALVING = f"-m hydra/sweeper=halving {NOISY} threads=1 train.epochs=9 train.validate_every=4"

# Each case stands under the first release that can run it.
CASES = {
    "279bc5d": {
        "default": "",
        "cnn": "model=cnn model.dropout=0.1 train.epochs=1",
        "plain": NOISY,
        "ddp": f"{NOISY} strategy=ddp",
        "ddp-3": f"{NOISY} strategy=ddp devices=3 dataloader.micro_batch_size=4 task.weighted=true",
        "fsdp": f"{NOISY} strategy=fsdp",
        "fsdp-3": f"{NOISY} strategy=fsdp devices=3 dataloader.micro_batch_size=4 optimizer=sgd",
        "exact": f"{NOISY} exact=true",
        "exact-ddp": f"{NOISY} exact=true strategy=ddp devices=3 task.weighted=true",
        "fp16": f"{NOISY} precision=16-mixed task.weighted=true model.width=64",
        "fp16-unclipped": f"{NOISY} precision=16-mixed train.clip_norm=null optimizer=sgd",
        "fp16-fsdp": f"{NOISY} precision=16-mixed strategy=fsdp",
        "bf16-ddp": f"{NOISY} precision=bf16-mixed strategy=ddp",
        "ema": f"{NOISY} train.ema=0.9 callbacks=mine dataloader.num_workers=1",
        "ema-fsdp": f"{NOISY} train.ema=0.9 callbacks=mine strategy=fsdp",
        "stateful-task": f"{NOISY} task=tempered dataloader.micro_batch_size=6",
    },
    "239e0d9": {
        "gan": "experiment=recipe/gan",
        "gan-ddp": "experiment=recipe/gan strategy=ddp precision=16-mixed",
        "optimizers-fsdp": "experiment=recipe/pair strategy=fsdp",
        "batch-loss": "experiment=recipe/contrast dataloader.micro_batch_size=2",
        "batch-loss-ddp": "experiment=recipe/contrast strategy=ddp",
        "hooks": "experiment=recipe/teacher",
        "closure": "experiment=recipe/sam",
        "plateau": "experiment=recipe/plateau",
        "lightning": LIGHTNING,
        "lightning-ddp": f"{LIGHTNING} strategy=ddp",
        "shards": f"{PARQUET} dataloader.shuffle=shards dataloader.num_workers=1",
        "iterable": "experiment=large strategy=ddp",
        "iterable-state": "experiment=large data.train._target_=large.Bookmarked",
        "exact-fsdp": f"{NOISY} exact=true strategy=fsdp devices=3",
        "frozen": FROZEN,
        "frozen-fsdp": f"{FROZEN} strategy=fsdp",
        "paused": f"{NOISY} train.ema=0.9",
        "halving": f"{HALVING} optimizer.lr=0.001,0.1,0.01,0.03",
    },
}

# A callback is no part of the experiment, so the run that continues can leave it out.
INTERRUPTED = "+callbacks.stop._target_=stopping.AtStep +callbacks.stop.step="
STOPPING = """
import os, signal
import app.cli
class AtStep:
    def __init__(self, step):
        self.step = step
    def on_step(self, run):
        if run.step == self.step:
            print("run by", app.cli.__file__)
            os.kill(os.getpid(), signal.SIGTERM)
"""


def cases_of(commit):
    found = {}
    for release, cases in CASES.items():
        is_ancestor = ["git", "merge-base", "--is-ancestor", release, commit]
        if subprocess.run(is_ancestor, cwd=ROOT, check=False).returncode == 0:
            found |= cases
    return found


def faults_of(name, command, release, tree):
    release.run(f"{command} name={name}/release")
    tree.run(f"{command} name={name}/tree")
    continued = f"{command} name={name}/continued"
    # Several ranks stop a step after the signal, and the shortest cases have six steps.
    stopped = f"{continued} {INTERRUPTED}{5 if NOISY in command else 4}"
    if name == "paused":
        release.run(f"{continued} train.stop_at=5")
    elif f"run by {release.source}" not in release.run(stopped, 128 + 15):
        yield "the release's own code did not run"
    if "continuing from checkpoint" not in tree.run(continued):
        yield "the stopped run started again"

    expected = tree.folder(f"{name}/release")
    for run in ("tree", "continued"):
        folder = tree.folder(f"{name}/{run}")
        # A sweep has a result for each job, and a single run has one.
        for result in expected.glob("**/result.json"):
            job = result.parent.relative_to(expected)
            for fault in differences(folder / job, expected / job):
                yield f"{run / job}: {fault}"
        if name == "halving" and rounds_of(folder) != rounds_of(expected):
            yield f"{run}: other rounds"


def differences(folder, expected):
    result, old_result = result_of(folder), result_of(expected)
    for field in ("status", "step", "weights_sha256"):
        if result[field] != old_result[field]:
            yield f"other {field}"
    found, best = (torch.load(each / "best.pt") for each in (folder, expected))
    if not all(torch.equal(found[key], best[key]) for key in best):
        yield "other best weights"
    # A later release may log more, and store more in its result.
    rows, old_rows = metrics_of(folder), metrics_of(expected)
    pairs = zip(old_rows, rows, strict=False)
    if len(rows) != len(old_rows) or not all(old.items() <= new.items() for old, new in pairs):
        yield "other metrics"
    if lost := old_result.keys() - result.keys():
        yield f"result.json lacks {sorted(lost)}"


def rounds_of(sweep):
    rounds = json.loads((sweep / "halving.json").read_text())["rounds"]
    return [[setting["value"] for setting in each["settings"]] for each in rounds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("cases", nargs="*", help="default: all that the release can run")
    options = parser.parse_args()
    cases = cases_of(options.commit)
    if unknown := set(options.cases) - set(cases):
        parser.error(f"no case {', '.join(unknown)}; the release has {', '.join(cases)}")
    has_failed = False
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as work:
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "--extract", "--directory", code], input=archive, check=True)
        lab = Path(code) / "tests/lab"
        release, tree = (Project(Path(work), source=each, lab=lab) for each in (Path(code), ROOT))
        tree.write("stopping.py", STOPPING)
        write_parquet(tree.path / "set", shards=6, rows=5)
        for name in options.cases or cases:
            faults = list(faults_of(name, cases[name], release, tree))
            has_failed |= bool(faults)
            print(f"{name:16}{'; '.join(faults) or 'the same'}", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
