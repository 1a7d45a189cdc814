"""Pausing, keeping checkpoints, and making a step again, against what the run itself saw."""

import bdb
import json
import shutil
import sys
from unittest import mock

import pytest
import torch

import samerun
from tests.harness import LAB, files_of, metrics_of
from tests.runs.test_resume import assert_same_run

# 16 steps in epochs of 4.
RUN = "experiment=noisy exact=true"


@pytest.fixture(scope="module")
def on_ranks(shared):
    shared.run(f"{RUN} name=a strategy=ddp devices=3 train.keep_every=5 train.checkpoint_every=1")
    return shared.folder("a")


def replayed(project, name="r"):
    return json.loads((project.folder(name) / "replay.json").read_text())


def logged(folder, step, name="train/loss"):
    return next(row[name] for row in metrics_of(folder) if row["step"] == step and name in row)


@pytest.mark.parametrize("run", [f"{RUN} train.patience=3", "experiment=recipe/plateau"])
def test_a_pause_and_its_validation_change_nothing_that_follows(here, run):
    here.run(f"{run} name=whole")
    for step in (1, 4, 5):
        output = here.run(f"{run} name=a train.stop_at={step}")
        result = here.result("a")
        assert (result["status"], result["step"]) == ("paused", step) and "paused at" in output
        assert "stop_at" not in output.partition("To continue")[2]
    here.run("mode=eval resume=outputs/a name=scored")
    assert here.result("scored")["metrics"]["val/loss"] == result["metrics"]["val/loss"]
    assert "already paused" in here.run(f"{run} name=a train.stop_at=5")
    here.run("resume=outputs/a name=b")
    here.run(f"{run} name=a train.stop_at=1000")
    assert_same_run(here.folder("a"), here.folder("whole"))
    assert here.result("a")["best"] == here.result("whole")["best"]
    assert here.sha("b") == here.sha("whole")


def test_kept_checkpoints_stay_even_under_a_later_command(here, on_ranks):
    shutil.copytree(on_ranks, here.folder("a"))
    here.run(f"{RUN} name=a train.epochs=5 train.checkpoint_every=1")
    steps = sorted(int(path.name[5:]) for path in here.folder("a").glob("checkpoints/*"))
    assert steps == [5, 10, 15, 18, 19, 20]


@pytest.mark.parametrize(("step", "start"), [(3, "the start"), (10, "00005"), (11, "00010")])
def test_a_step_of_three_ranks_is_replayed_in_one_process_to_the_bit(here, on_ranks, step, start):
    before = files_of(on_ranks)
    output = here.run(f"mode=replay resume={on_ranks} replay.step={step} name=r")
    found = replayed(here)
    assert start in output and "to the bit" in output and found["loss"] == logged(on_ranks, step)
    norm = torch.tensor(list(found["grad_norms"].values())).norm().item()
    assert norm == pytest.approx(logged(on_ranks, step, "train/grad_norm"), rel=1e-5)
    assert here.result("r")["execution"]["world_size"] == 1 and files_of(on_ranks) == before


@pytest.mark.parametrize("layout", ["", "strategy=fsdp"])
def test_the_findings_are_those_of_plain_torch(here, monkeypatch, layout):
    run = "experiment=noisy model.dropout=0.0 model.norm=false"
    here.run(f"{run} name=before train.stop_at=5")
    here.run(f"{run} name=a train.ema=0.5")
    here.run(f"mode=replay resume=outputs/a replay.step=6 name=r {layout}")
    monkeypatch.syspath_prepend(LAB)
    model, batch = (
        samerun.load(here.folder("before")).model(),
        samerun.load(here.folder("a")).batch(6),
    )
    losses = (model.predict(batch["x"]) - batch["y"][0]).square().mean(1)
    losses.mean().backward()
    norms = {n: p.grad.norm().item() for n, p in model.named_parameters() if p.grad is not None}
    found = replayed(here)
    assert found["indices"] == batch["index"].tolist()
    assert found["sample_losses"] == pytest.approx(losses.tolist(), rel=1e-4)
    assert found["loss"] == pytest.approx(losses.mean().item(), rel=1e-4)
    assert found["grad_norms"] == pytest.approx(norms, rel=1e-4)


def test_a_batch_is_the_one_that_the_ranks_saw_with_its_augmentation(project, monkeypatch):
    project.write(
        "mixing.py",
        "import torch\n"
        "def collate(samples):\n"
        "    batch = torch.utils.data.default_collate(samples)\n"
        "    return batch | {'draw': batch['draw'] + torch.rand(())}\n",
    )
    collate = "'+data.collate={_target_:mixing.collate,_partial_:true}'"
    project.run(f"experiment=noisy task=spy name=a strategy=ddp train.max_steps=5 {collate}")
    passes = [
        [n for n in project.notes("passes") if n["training"] and n["rank"] == r] for r in (0, 1)
    ]
    monkeypatch.syspath_prepend(LAB)
    monkeypatch.chdir(project.path)
    run = samerun.load("outputs/a")
    for step in (4, 5):
        first, second = (of_rank[step - 1] for of_rank in passes)
        assert run.batch(step)["draw"].tolist() == first["draws"] + second["draws"]
    with pytest.raises(samerun.Refusal, match="from 1 to 5"):
        run.batch(0)


def test_the_command_in_a_failed_runs_message_finds_the_bad_sample(here):
    here.write(
        "rooted.py",
        "def task(model, batch):\n"
        "    inside = model.predict(batch['x']).square().sum(1) * (batch['index'] != 7)\n"
        "    if model.training:\n"
        "        breakpoint()\n"
        "    return {'loss': inside.sqrt().mean() + 9 * (batch['index'] == 7).sum()}\n",
    )
    run = "experiment=noisy task=null '+task={_target_:rooted.task,_partial_:true}' name=a"
    output = here.run(run, status=1, env={"PYTHONBREAKPOINT": "0"})
    command = output.partition("To examine that step: python -m app ")[2].strip()
    stops = mock.Mock()
    with mock.patch.object(sys, "breakpointhook", stops):
        assert "highest losses: samples 7 " in here.run(f"{command} name=r")
        assert stops.call_count == 1 and replayed(here)["step"] > 1
        assert replayed(here)["grad_norms"]["last.bias"] is None
        # The root's gradient at 0 is infinite, and the product makes NaN of it.
        assert "MulBackward" in here.run(f"{command} name=s debug=anomaly", status=1)
        stops.side_effect = bdb.BdbQuit
        assert "Traceback" not in here.run(f"{command} name=q", status=130)
    assert 7 in replayed(here, "s")["indices"]


@pytest.mark.parametrize("run", ["recipe/gan", "recipe/lbfgs", "recipe/contrast", "lit"])
def test_recipes_and_lightning_modules_are_replayed(here, run):
    here.run(f"experiment={run} name=a train.max_steps=3 train.log_every=1")
    assert "to the bit" in here.run("mode=replay resume=outputs/a replay.step=3 name=r")
    assert (None in replayed(here)["sample_losses"]) == (run == "recipe/contrast")


def test_a_replay_says_why_it_differs_and_refuses_what_it_cannot_reach(here, on_ranks):
    here.run(f"resume={on_ranks}/checkpoints/step-00000010 name=branch optimizer.lr=0.1")
    assert "to the bit" in here.run("mode=replay resume=outputs/branch replay.step=12")
    here.refused("mode=replay resume=outputs/branch replay.step=9", "began after step 10")
    here.run(f"{RUN} name=a train.epochs=1")
    here.run(f"{RUN} name=a train.epochs=2")
    assert "a different number of steps then" in here.run(
        "mode=replay resume=outputs/a replay.step=4"
    )
    here.refused("mode=replay resume=outputs/a replay.step=9", "has 8 steps")
    here.refused("mode=replay resume=outputs/a", "replay.step")
    here.refused("resume=outputs/a replay.step=1", "mode=replay")
    here.refused("mode=replay resume=outputs/a replay.step=1 name=a", "mode=train")
