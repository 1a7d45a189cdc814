"""mode=verify names each fault that is planted, and diff each difference."""

import json
import shutil

import pytest

from tests.harness import WITHOUT_TORCH

VERIFY = "mode=verify name=a"
ALL = ["repeat", "workers", "resume", "ranks"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "depends"),
    [
        ("experiment=plain", False),
        ("experiment=noisy strategy=fsdp", True),
        ("experiment=noisy strategy=fsdp exact=true dataloader.micro_batch_size=2", True),
    ],
)
def test_a_sound_experiment_passes(project, run, depends):
    output = project.run(f"{VERIFY} {run}")
    assert project.result("a")["checks"] == dict.fromkeys(ALL, True)
    assert ("depends on the micro-batch size" in output) == depends


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "failed", "first", "cause"),
    [
        ("data.train.generator=unseeded", ALL, "the batch, at step 1", "in a dataset"),
        ("data.train.generator=own", ALL[1:], "the batch, at step 4", "a generator of its own"),
        ("'model.fault=unseeded weights'", ALL, "the initial weights", "where the model is built"),
        (
            "'model.fault=hidden state' safeguards=off",
            ALL[2:],
            "the loss, at step 4",
            "outside the state_dict",
        ),
        ("model.fault=kernel", ALL[:3], "the gradient, at step 1", "non-deterministic kernel"),
    ],
)
def test_a_planted_fault_is_named(project, fault, failed, first, cause):
    output = project.run(f"{VERIFY} experiment=noisy optimizer=sgd {fault}", status=1)
    assert project.result("a")["checks"] == {check: check not in failed for check in ALL}
    assert first in output and cause in output.partition("Usual cause")[2]


@pytest.fixture(scope="module")
def runs(shared):
    shared.run("-m experiment=noisy name=a dataloader.num_workers=0,1")
    shared.run("-m experiment=noisy name=b scheduler.floor=0.5")
    shared.run("-m experiment=noisy name=c strategy=ddp,none precision=32-true,bf16-mixed")
    return shared


BASE = "outputs/a/dataloader.num_workers-0"


@pytest.mark.parametrize(
    ("other", "status", "shown", "cause"),
    [
        ("a/dataloader.num_workers-1", 0, "agree at all 16 steps", "Nothing that differs"),
        ("b/job", 1, "differ at step 3", "different experiments (scheduler.floor)"),
        (
            "c/precision-32-true_strategy-ddp",
            1,
            "strategy.name: none -> ddp",
            "size differs (16 and 8)",
        ),
        ("c/precision-bf16-mixed_strategy-none", 1, "differ at step 1", "rounding, from precision"),
    ],
)
def test_diff(runs, other, status, shown, cause):
    output = runs.run(f"diff {BASE} outputs/{other}", status, program=WITHOUT_TORCH)
    assert shown in output and cause in output.splitlines()[-1]


def test_diff_says_which_run_was_resumed_from_the_other(runs):
    runs.run(f"resume={BASE} train.epochs=5 name=later")
    assert "B was resumed from A" in runs.run(f"diff {BASE} outputs/later", status=1)
    assert "resumed" not in runs.run("diff outputs/b/job outputs/later", status=1)


def test_diff_blames_the_environment_when_nothing_else_differs(runs):
    other = shutil.copytree(runs.path / BASE, runs.folder("elsewhere"))
    for name, change in [
        ("result.json", lambda content: content.update(weights_sha256="0" * 64)),
        ("environment.json", lambda content: content["versions"].update(torch="9.9")),
    ]:
        content = json.loads((other / name).read_text())
        change(content)
        (other / name).write_text(json.dumps(content))
    output = runs.run(f"diff {BASE} {other}", status=1)
    assert "-> 9.9" in output and "versions.torch" in output.splitlines()[-1]


# Imported first by every process of a run, each of which it robs of one of samerun's safeguards.
SWITCHES = """
import os
from app.core.gradients import buffers
from app.core.loading import workers
from app.safeguards import audit, inventory
from app.training import bad_steps
from app.training.data import splits
from app.training.model import building
from app.core.checkpoint import optimizer_state

off = os.environ["OFF"]
if off == "optimizer state":
    optimizer_state.ExtraOptimizerState.state_dict = lambda self: {}
if off == "own handles":
    splits.call_in_fork = lambda read: read()
    workers.reopen_inherited_files = list
if off == "modes":
    building.enter_train_mode = lambda root, kept: root.train()
if off == "undoing validation":
    inventory.Inventory.restore = lambda self, snapshot: None
if off == "extra state":
    buffers.has_extra_state = lambda module: False
if off in ("audit", "finite"):
    for method in ("after_last_backward", "after_step", "check_state"):
        setattr(audit.Audit, method, lambda *_: None)
if off == "finite":
    bad_steps.BadSteps.should_skip = lambda *_: False
    bad_steps.BadSteps.check = lambda *_: None
"""
FROM_DATA = "model._target_=app.models.mlp.MLP +model.input_shape=from_data +model.outputs=3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("off", "run", "check", "cause"),
    [
        ("", "data.train._target_=parts.Caching +data.train.size=5000", "resume", "a cache of"),
        ("", "model._target_=parts.Momentum", "ranks", "changes the parameter model.teacher"),
        ("audit", "model._target_=parts.Momentum", "ranks", "forward pass changes model.teacher"),
        ("audit", "model._target_=parts.UnfrozenLate", "repeat", "no optimizer has it"),
        ("optimizer state", "optimizer._target_=parts.Pair", "resume", "the optimizer keeps"),
        (
            "own handles",
            f"data.train._target_=parts.OpensLate +data.train.kind=careless {FROM_DATA}",
            "workers",
            "share a file",
        ),
        ("modes", "model._target_=parts.FrozenTrunk", "repeat", "model.trunk is frozen"),
        ("undoing validation", "model._target_=parts.MomentumAlways", "workers", "model.teacher"),
        ("extra state", "model._target_=parts.ExtraState", "workers", "validation changes"),
        (
            "finite",
            "task._target_=parts.faulty +task.what=gradient +task.indices=[14] ~data.val",
            "repeat",
            "model.head.bias is not finite",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_it_catches_each_silent_fault_whose_safeguard_is_off(project, off, run, check, cause):
    project.write("switches.py", SWITCHES)
    command = f"{VERIFY} experiment=parts imports=[switches] {run}"
    output = project.run(command, status=1, env={"OFF": off})
    assert cause in project.result("a")["differences"][check]["cause"] and cause in output


def test_diff_names_what_the_forward_pass_changes(here):
    run = "experiment=parts model._target_=parts.MaxNorm"
    here.run(f"{run} name=a")
    here.run(f"{run} name=b dataloader.micro_batch_size=2")
    assert "forward pass changes model.table.weight" in here.run("diff outputs/a outputs/b", 1)
