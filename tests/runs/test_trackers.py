"""The key `logger`, with W&B's offline mode, MLflow's local store and a tracker that fails."""

import json

import pandas as pd
import pytest
from PIL import Image

from tests.harness import board_of, metrics_of
from tests.scripts.test_loops import LOOPS

PARTS = """
import os, time, torch
from lightning.pytorch.loggers import CSVLogger
from app.runs.monitoring import trackers

trackers.SECONDS_TO_WAIT = float(os.environ.get("PATIENCE", 60))

class Shows:
    def on_validation(self, run):
        run.log({"sample/text": "=SUM(1)", "sample/image": torch.ones(3, 4, 5) / 2})

class Broken(CSVLogger):
    def __init__(self, how, **arguments):
        super().__init__(**arguments)
        self.how = how
        assert how != "at once", "no network"

    def log_metrics(self, metrics, step=None):
        torch.rand(1)
        time.sleep(1000 if self.how == "hangs" else 0)
        raise ConnectionError("no network")
"""
RUN = "experiment=noisy train.log_every=1 +callbacks.shows._target_=tracked.Shows"


@pytest.fixture
def project(project):
    project.write("tracked.py", PARTS)
    homes = {f"WANDB_{kind}_DIR": str(project.path) for kind in ("CACHE", "CONFIG", "DATA")}
    quiet = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    project.environment = homes | quiet
    return project


def losses_of(folder):
    return {row["step"]: row["train/loss"] for row in metrics_of(folder) if "train/loss" in row}


@pytest.mark.parametrize("run", [RUN, f"{LOOPS} train.log_every=1"], ids=["built in", "script"])
def test_csv_has_each_step_once_through_a_stop(here, run):
    here.run(f"{run} name=a logger=csv train.stop_at=4")
    here.run(f"{run} name=a logger=csv")
    table = pd.read_csv(here.folder("a") / "csv/metrics.csv").dropna(subset="train/loss")
    assert dict(zip(table["step"], table["train/loss"], strict=True)) == pytest.approx(
        losses_of(here.folder("a"))
    )
    assert table["step"].is_unique and not here.notices("a")
    assert "log_every: 1" in (here.folder("a") / "csv/hparams.yaml").read_text()
    if run == RUN:
        assert next(here.folder("a").glob("csv/sample-text/*")).read_text() == "=SUM(1)"
        image = Image.open(next(here.folder("a").glob("csv/sample-image/*")))
        assert (image.size, image.getpixel((0, 0))) == ((5, 4), (128, 128, 128))
        assert board_of(here.folder("a")).Tags()["images"] == ["sample/image"]


@pytest.mark.slow
def test_mlflow_has_one_run_for_each_job_of_a_sweep_that_is_continued(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    sweep = f"-m {RUN} seed=0,1 name=s logger=mlflow"
    project.run(f"{sweep} train.stop_at=4")
    project.run(f"{sweep} strategy=ddp")
    client = MlflowClient(f"sqlite:///{project.path}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("samerun").experiment_id])
    assert sorted(run.info.run_name for run in runs) == list(project.jobs("s"))
    for run in runs:
        history = {
            m.step: m.value for m in client.get_metric_history(run.info.run_id, "train/loss")
        }
        assert history == pytest.approx(losses_of(project.folder("s") / run.info.run_name))
        assert (run.data.tags["group"], run.info.status) == ("s", "FINISHED")
        assert f"seed-{run.data.params['seed']}" in run.info.run_name
        shown = {each.path for each in client.list_artifacts(run.info.run_id)}
        assert shown >= {"sample-image", "sample-text"}


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        # The file is a LevelDB log: blocks of 32 KiB, in which each piece has a head of 7 bytes.
        content, at, whole = path.read_bytes(), 7, b""
        while at + 7 <= len(content):
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            whole += content[at + 7 : at + 7 + size]
            at += 7 + size
            at += left if (left := -at % 32768) < 7 else 0
            if kind in (1, 4):  # a whole record, or the last piece of one
                yield Record.FromString(whole)
                whole = b""


@pytest.mark.slow
def test_wandb_continues_its_run_and_is_a_lightning_modules_logger(project):
    project.write(
        "own.py",
        "from lit import Plain\n"
        "class Logs(Plain):\n"
        "    def on_train_start(self):\n"
        "        self.logger.experiment.log({'own': 7})\n",
    )
    run = f"{RUN.replace('noisy', 'lit')} model._target_=own.Logs logger=wandb logger.offline=true"
    project.run(f"-m {run} seed=0,1 name=s train.stop_at=5")
    project.run(f"-m {run} seed=0,1 name=s")
    ids = set()
    for name in project.jobs("s"):
        records = list(wandb_records(project.folder("s") / name))
        runs = {
            (r.run.run_id, r.run.display_name, r.run.run_group) for r in records if r.run.run_id
        }
        ((run_id, *names),) = runs
        assert names == [name, "s"]
        ids.add(run_id)
        rows = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
            for r in records
        ]
        losses = {
            row["trainer/global_step"]: row["train/loss"] for row in rows if "train/loss" in row
        }
        assert losses == pytest.approx(losses_of(project.folder("s") / name))
        assert {"own", "sample/text", "sample/image"} <= {key for row in rows for key in row}
    assert len(ids) == 2


@pytest.mark.parametrize("how", ["at once", "raises", "hangs"])
def test_a_tracker_that_fails_or_hangs_costs_a_notice(project, how):
    project.run(f"{RUN} name=without")
    broken = f"""logger=csv logger._target_=tracked.Broken '+logger.how="{how}"'"""
    project.run(f"{RUN} name=a {broken}", env={"PATIENCE": "3" if how == "hangs" else "60"})
    assert project.sha("a") == project.sha("without")
    assert ("not answered" if how == "hangs" else "no network") in project.notices("a")[0]
    assert len(project.notices("a")) <= 2


def test_runs_that_share_a_folder_for_csv_keep_their_own_files(here):
    run = "experiment=noisy logger=csv +logger.save_dir=tables train.log_every=1"
    here.run(f"{run} name=a train.stop_at=2")
    here.run(f"{run} name=b seed=1")
    here.run(f"{run} name=a")
    for name, path in zip("ab", sorted(here.path.glob("tables/*/*/metrics.csv")), strict=True):
        losses = pd.read_csv(path)["train/loss"].dropna()
        assert list(losses) == pytest.approx(list(losses_of(here.folder(name)).values()))


def test_values_from_the_environment_stay_out_of_the_tracker(here):
    secret = "'+paths.token=${oc.env:TOKEN}'"
    here.run(f"experiment=noisy name=a logger=csv {secret}", env={"TOKEN": "hunter2"})
    assert "hunter2" not in (here.folder("a") / "csv/hparams.yaml").read_text()


def test_a_logger_that_cannot_be_one_is_refused(here):
    here.refused("+logger.project=mine", "logger=wandb")
    here.refused("experiment=noisy +logger._target_=torch.nn.ReLU", "Lightning's loggers")
