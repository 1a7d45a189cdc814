"""Modes, freezing, and all that a forward pass may change: as by hand, or stopped by name."""

import pytest
import torch
from torch import nn

from app.training.model.modes import in_eval_mode_on_purpose
from tests.by_hand import assert_as_by_hand, command, stopped_after

HALF_DTYPES = "dataloader.micro_batch_size=4"
ONCE_A_STEP = ["FrozenTrunk", "FrozenForAWhile", "ExtraState"]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        *((model, HALF_DTYPES) for model in [*ONCE_A_STEP, "MaxNorm", "Merging"]),
        *((model, "") for model in ["Momentum", "MomentumAlways", "Centred"]),
    ],
)
def test_it_trains_as_by_hand_through_validations_and_a_stop(here, model, layout):
    run = f"{command(model)} {layout}"
    here.run(f"{run} name=whole")
    here.run(f"{run} name=a train.validate_every=1 {stopped_after(3)}", status=143)
    here.run(f"{run} name=a train.validate_every=1")
    assert here.sha("a") == here.sha("whole")
    assert_as_by_hand(here.folder("a"), model=model)


@pytest.mark.slow
def test_the_same_on_several_ranks(project):
    models = [*ONCE_A_STEP, "Momentum"]
    targets = ",".join(f"parts.{model}" for model in models)
    project.run(f"-m experiment=parts name=s model._target_={targets} strategy=ddp,fsdp")
    for model in models:
        for strategy in ("ddp", "fsdp"):
            job = f"s/model._target_-parts.{model}_strategy-{strategy}"
            assert_as_by_hand(project.folder(job), model=model)


def frozen_in_a_model_in_eval_mode():
    return nn.Sequential(nn.BatchNorm1d(6).requires_grad_(False), nn.Linear(6, 3)).eval()


def test_a_frozen_norm_layer_whose_statistics_will_move_is_named(here):
    target = f"{__name__}.frozen_in_a_model_in_eval_mode"
    output = here.run(f"experiment=recipe/base model._target_={target}")
    assert "model.0 is frozen, but its statistics will move" in output


def test_which_modules_stay_in_eval_mode():
    def frozen():
        return nn.Sequential(nn.Linear(1, 1), nn.Dropout()).requires_grad_(False)

    pretrained = nn.Sequential(nn.Linear(1, 1), frozen(), nn.BatchNorm1d(1)).eval()
    teacher, norm = frozen().eval(), nn.BatchNorm1d(1).eval()
    model = nn.Sequential(pretrained, teacher, norm, frozen())
    assert in_eval_mode_on_purpose(model) == [*teacher.modules(), norm]


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (command("UnfrozenLate"), ["model.head.weight", "trainable in step 5"]),
        (f"{command('UnfrozenLate')} strategy=fsdp", ["model.head.weight", "trainable in step 5"]),
        (f"{command('Momentum')} exact=true", ["model.teacher.0.0.bias", "4 times a step"]),
        (f"{command('Centred')} strategy=ddp", ["model.centre differs between rank 0 and rank 1"]),
        (f"{command('Centred')} strategy=fsdp", ["model.centre", "only a temporary copy"]),
        (f"{command('MaxNorm')} strategy=ddp", ["model.table.weight has max_norm"]),
        (command("StartsAsNone"), ["model.mean has appeared"]),
        (f"{command(task='HidesAnOptimizer')} ~task._partial_", ["task.critic.weight"]),
        (f"{command(task='HidesATeacher')} ~task._partial_", ["task.teacher.head.bias"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_the_run_stops_and_names_the_tensor(here, run, words):
    here.refused(f"{run} name=a", *words)
    assert not (here.folder("a") / "weights.pt").exists()


def test_ranks_that_drift_late_are_caught_before_the_checkpoint(project):
    project.write(
        "late.py",
        "import parts\n"
        "class Drifts(parts.Counting):\n"
        "    def at_step(self, step):\n"
        "        self.head.bias.data += (step == 5) * __import__('lab').rank()\n",
    )
    run = "experiment=parts model._target_=late.Drifts strategy=ddp train.checkpoint_every=1"
    project.refused(f"{run} name=a", "model.head.bias differs", "after step 5")
    assert project.result("a")["checkpoint"] == "step-00000004"


@pytest.mark.parametrize(
    ("layout", "count"),
    [(f"{HALF_DTYPES} ~data.val", 1), ("", 1), (HALF_DTYPES, 1), ("~data.val", 0)],
)
def test_dropped_writes_to_a_buffer_are_said_once(here, layout, count):
    output = here.run(f"{command('Queue')} {layout}")
    assert output.count("model.queue keeps only what the first micro-batch") == count


def test_neither_batch_norm_nor_an_unsaved_buffer_that_nothing_reads_gets_a_notice(here):
    assert "keeps only" not in here.run(f"experiment=noisy {HALF_DTYPES}")
    assert "model.queue" not in here.run(f"{command('Queue')} +model.persistent=false")


def test_a_frozen_trunks_statistics_never_move(here):
    here.run(f"{command('FrozenTrunk')} name=a")
    weights = torch.load(here.folder("a") / "weights.pt")
    assert not weights["trunk.1.running_mean"].any() and not weights["norm.running_mean"].any()


def test_a_constraint_in_the_forward_pass_takes_micro_batches_and_is_scored(here):
    here.run(f"{command(model='Masked')} dataloader.micro_batch_size=3 name=a")
    assert_as_by_hand(here.folder("a"), model="Masked")
    here.run("mode=eval resume=outputs/a name=b")
    assert here.result("b")["metrics"]["val/loss"] == here.result("a")["metrics"]["val/loss"]


def test_one_that_first_acts_in_a_validation_leaves_no_trace(here):
    run = f"{command(model='ClampedLate')} train.epochs=5"
    here.run(f"{run} name=a train.validate_every=1")
    here.run(f"{run} name=b train.validate_every=100")
    assert here.sha("a") == here.sha("b")


def test_torchs_quantization_aware_training_runs_and_resumes(here):
    here.run(f"{command(model='quantized')} name=a {stopped_after(2)}", status=143)
    here.run(f"{command(model='quantized')} name=a")
    assert_as_by_hand(here.folder("a"), model="quantized")


def test_a_layer_that_a_plain_task_holds_is_said_not_to_train(here):
    output = here.run(f"{command(task='StrayHead')} task._partial_=false")
    assert output.count("task.head.weight gets a gradient, but is not trained") == 1
