"""The loop's features, and what a run shows and leaves."""

import hashlib
import json
import math
import os
import pty
import subprocess
from contextlib import suppress

import pytest
import torch
import yaml

from app.data.digits import Digits
from app.models.mlp import MLP
from tests.harness import APP, board_of, metrics_of


@pytest.fixture(scope="module")
def output(shared):
    shared.warm = False
    return shared.run("name=first")


def test_the_default_run_reaches_its_accuracy_with_the_weights_that_it_stores(shared, output):
    model = MLP([1, 8, 8], 10)
    model.load_state_dict(torch.load(shared.folder("first") / "weights.pt"))
    val = Digits().val
    images, labels = torch.utils.data.default_collate([val[i] for i in range(len(val))])
    accuracy = (model(images).argmax(1) == labels).float().mean().item()
    assert shared.result("first")["metrics"]["val/accuracy"] == pytest.approx(accuracy)
    assert accuracy >= 0.97


def test_it_says_what_runs_and_nothing_twice(output):
    lines = output.splitlines()
    assert lines[0] == (
        "backend torch | strategy none | cpu | 32-true | cudnn fast | "
        "batch 64 = 1 rank × 64 micro-batch × 1 accumulation"
    )
    assert lines[-1].strip() == "outputs/first"
    assert len(set(lines)) == len(lines) and "arning" not in output


def test_the_run_folder(shared, output):
    folder, result = shared.folder("first"), shared.result("first")
    assert (result["format"], result["status"], result["step"]) == (1, "finished", 400)
    assert result["overrides"] == ["name=first"]
    assert result["speed"]["samples_per_second"] > 0 < result["speed"]["data_wait_fraction"] < 1
    assert result["memory"]["host_peak_bytes"] > 10**7
    digest = hashlib.sha256()
    for name, tensor in sorted(torch.load(folder / "weights.pt").items()):
        digest.update(name.encode() + tensor.numpy().tobytes())
    assert result["weights_sha256"] == digest.hexdigest()
    assert yaml.safe_load((folder / "config.yaml").read_text())["dataloader"]["batch_size"] == 64
    versions = json.loads((folder / "environment.json").read_text())["versions"]
    # PyPI's wheels leave the build, such as +cu130, out of their metadata.
    assert versions["torch"] in (str(torch.__version__), torch.__version__.partition("+")[0])
    assert (folder / "run.log").read_text() == output


def test_tensorboard_has_the_scalars_and_the_hyper_parameters(shared, output):
    events = board_of(shared.folder("first"))
    rows = [row for row in metrics_of(shared.folder("first")) if "val/loss" in row]
    assert [event.step for event in events.Scalars("val/loss")] == list(range(20, 401, 20))
    assert [e.value for e in events.Scalars("val/loss")] == pytest.approx(
        [r["val/loss"] for r in rows]
    )
    gauges = {"speed/samples_per_second", "speed/data_wait_fraction", "memory/host_bytes"}
    assert gauges <= set(events.Tags()["scalars"])
    assert b"optimizer.lr" in b"".join(events.PluginTagToContent("hparams").values())


@pytest.mark.slow
def test_ranks_print_once_and_slow_precision_is_noted_once(project):
    project.warm = False
    lines = project.run("strategy=ddp precision=16-mixed debug=quick").splitlines()
    assert "batch 64 = 2 ranks × 32 micro-batch × 1 accumulation" in lines[0]
    assert sum("slower" in line for line in lines) == 1
    assert "only the first 128 samples" in lines[2]
    assert [line.split()[0] for line in lines[3:5]] == ["step", "finished"] and len(lines) == 8


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(project):
    screen, device = pty.openpty()
    env = project.variables() | {"TERM": "xterm"}
    process = subprocess.Popen(APP, cwd=project.path, env=env, stdout=device, stderr=device)
    os.close(device)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    assert process.wait() == 0
    assert "━" in shown.decode() and "samples/s" in shown.decode() and b" left" not in shown


def test_early_stopping_keeps_the_best_weights(here):
    run = "experiment=plain scheduler=constant train.validate_every=2"
    here.run(f"{run} name=a train.epochs=200 train.patience=3")
    result = here.result("a")
    losses = {r["step"]: r["val/loss"] for r in metrics_of(here.folder("a")) if "val/loss" in r}
    best = min(losses, key=losses.get)
    assert result["stopped_early"] and result["step"] == best + 3 * 2 < 600
    assert (result["best"]["step"], result["best"]["value"]) == (best, losses[best])
    here.run(f"{run} name=b train.max_steps={best}")
    stored, expected = (torch.load(here.folder("") / p) for p in ("a/best.pt", "b/weights.pt"))
    torch.testing.assert_close(stored, expected, atol=0, rtol=0)
    assert "already finished" in here.run(f"{run} name=a train.epochs=300 train.patience=3")


def test_the_last_step_is_judged_once(here):
    here.run(
        "experiment=plain ~data.val name=a objective=train/loss train.patience=1 "
        "dataloader.batch_size=24 train.epochs=4"
    )
    assert not here.result("a")["stopped_early"] and here.result("a")["best"]["step"] == 4


@pytest.mark.slow
def test_how_often_it_logs_validates_and_saves_changes_no_bit(project):
    project.run(
        "-m experiment=noisy task=tempered name=s train.validate_every=1,7 train.log_every=5 "
        "train.checkpoint_every=null,3 dataloader=default,files dataloader.persistent_workers=false"
    )
    jobs = project.jobs("s")
    assert len(jobs) == 8 and len({job["weights_sha256"] for job in jobs.values()}) == 1


@pytest.mark.slow
def test_schedules_objectives_and_built_in_options(project):
    project.run(
        "-m name=s scheduler=constant,cosine task=classification,regression model=mlp,cnn "
        "scheduler.warmup_steps=2 train.max_steps=6 train.log_every=1"
    )
    cosine = [(1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    for name, result in project.jobs("s").items():
        rates = [r["train/lr"] for r in metrics_of(project.folder("s") / name) if "train/lr" in r]
        factors = [0.5, 1, *(cosine if "cosine" in name else [1] * 4)]
        assert rates == pytest.approx([0.003 * factor for factor in factors])
        assert ("val/mae" if "regression" in name else "val/accuracy") in result["metrics"]


def test_a_goal_of_max_and_the_users_own_schedule(here):
    (here.path / "conf/scheduler").mkdir(parents=True)
    # The name of a built-in, saved as Windows does.
    text = "\ufeff_target_: lab.halving\r\n_partial_: true\r\n"
    (here.path / "conf/scheduler/cosine.yaml").write_bytes(text.encode())
    here.run("train.epochs=4 --config-dir conf name=é objective=val/accuracy goal=max")
    rows = metrics_of(here.folder("é"))
    assert here.result("é")["best"]["value"] == max(r.get("val/accuracy", 0) for r in rows)
    assert rows[0]["train/lr"] == pytest.approx(0.003 * 0.5 ** (2 * 19 / 80))


def test_the_debug_options(here):
    here.run("-m name=s debug=quick,overfit,anomaly train.epochs=1")
    jobs = here.jobs("s")
    assert jobs["debug-quick"]["step"] == 5
    assert jobs["debug-overfit"]["metrics"]["val/loss"] < 0.01
    output = here.run("experiment=noisy task.trouble=nan:2:0 debug=anomaly", status=1)
    assert "MulBackward0' returned nan" in output


def test_an_lstm_with_a_lazy_head_runs_in_half_precision(project):
    output = project.run(
        "-m name=s data=points task=fit model=recurrent precision=bf16-mixed strategy=auto,fsdp "
        "train.max_steps=3 ~data.val"
    )
    a, b = (job["metrics"]["train/loss"] for job in project.jobs("s").values())
    assert a == pytest.approx(b, rel=0.02)
    assert "the LSTM runs in fp32" in output and "the objective is train/loss" in output


def test_runs_that_start_together_get_folders_of_their_own(project):
    for process in [project.start("debug=quick") for _ in range(2)]:
        assert process.wait() == 0
    assert len(list(project.path.glob("outputs/*/result.json"))) == 2
