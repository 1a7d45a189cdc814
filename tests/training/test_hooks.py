"""`progress`, `before_step`, `after_step` and `batch_loss`, beyond the weights that they give."""

import pytest
import torch

from tests.by_hand import stopped_after
from tests.harness import metrics_of
from tests.lab import recipes

BASE = "experiment=recipe/base task._partial_=false"


def logged(folder, name):
    return [row[name] for row in metrics_of(folder) if name in row]


def test_what_the_task_and_its_hooks_are_told(here):
    output = here.run(f"{BASE} task._target_=recipes.Watching dataloader.micro_batch_size=4 name=a")
    told = {
        "train/told_step": [0, 1, 2, 3, 4, 5],
        "train/told_epoch": [0, 0, 0, 1, 1, 1],
        "train/told_total": [6] * 6,
        "train/told_named": [0] * 6,
        "train/told_before": [0, 1, 2, 3, 4, 5],
        "train/told_after": [-1, 0, 1, 2, 3, 4],
        "val/told_step": [3, 6],
        "val/told_epoch": [0, 1],
    }
    assert {name: logged(here.folder("a"), name) for name in told} == told
    assert output.count("task.history changes during training, and no checkpoint holds it") == 1


@pytest.mark.parametrize("layout", ["", pytest.param("strategy=ddp", marks=pytest.mark.slow)])
@pytest.mark.parametrize("recipe", ["teacher", "gan"])
def test_a_step_that_meets_a_bad_sample_is_not_begun_twice(here, recipe, layout):
    run = f"experiment=recipe/{recipe} data.train._target_=recipes.Flaky {layout}"
    here.run(f"{run} name=whole")
    assert "sample 22" in here.run(f"{run} name=a", status=1, env={"BAD_SAMPLE": "22"})
    assert "continuing from checkpoint step-00000002" in here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")


def test_helpers_of_the_same_names_are_left_alone(here):
    output = here.run(f"{BASE} task._target_=recipes.Helpers name=a")
    here.run("experiment=recipe/base name=plain")
    assert here.sha("a") == here.sha("plain")
    assert "before_step is not called by the run" in output and "gets no `progress`" in output


@pytest.mark.parametrize(("size", "calls"), [("null", 1), (4, 3), (2, 7)])
def test_all_micro_batches_but_one_get_a_second_forward_pass(here, size, calls):
    run = f"{BASE} task._target_=recipes.Counted dataloader.micro_batch_size={size}"
    output = here.run(f"{run} name=a train.max_steps=2")
    assert logged(here.folder("a"), "val/calls") == [2 * calls]
    assert logged(here.folder("a"), "train/rows") == [8, 8] and "dropped" not in output


@pytest.mark.parametrize("layout", ["", pytest.param("strategy=fsdp", marks=pytest.mark.slow)])
def test_validation_scores_one_global_batch_at_a_time(here, layout):
    run = "experiment=recipe/contrast optimizer.lr=0 train.max_steps=1 dataloader.eval_batch_size=3"
    here.run(f"{run} name=a {layout}")
    torch.manual_seed(0)
    model, task, val = recipes.net(), recipes.Contrast(), recipes.points(10, seed=1)
    task.batch_loss(task(model, recipes.batches()[0])["outputs"])  # which fills the queue
    task.eval()
    losses = [task.batch_loss(task(model, part)["outputs"])["loss"] for part in (val[:8], val[8:])]
    expected = (8 * losses[0].item() + 2 * losses[1].item()) / 10
    assert here.result("a")["metrics"]["val/loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("layout", ["", pytest.param("strategy=ddp", marks=pytest.mark.slow)])
def test_a_queue_in_a_plain_attribute_is_saved_and_validation_leaves_it(here, layout):
    run = f"{BASE} task._target_=recipes.PlainQueue dataloader.micro_batch_size=2 {layout}"
    here.run(f"{run} name=whole train.validate_every=1")
    here.run(f"{run} name=a {stopped_after(3)}", status=143)
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")
    assert logged(here.folder("a"), "train/calls") == [1, 2, 3, 4, 5, 6]
    assert logged(here.folder("a"), "train/steps") == [0, 1, 2, 3, 4, 5]
    assert here.result("a")["metrics"]["val/in_order"] == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("rows", ["outputs['first'] has 6 rows for 3 samples"]),
        ("shapes", ["outputs['square'] cannot be joined"]),
        ("draws", ["outputs['first'] differ", "second time"]),
        ("loss", ["`loss` of its call would not be used"]),
    ],
)
def test_outputs_that_would_train_wrongly_are_refused(here, fault, words):
    run = f"{BASE} task._target_=recipes.Misshapen +task.fault={fault}"
    here.refused(f"{run} dataloader.micro_batch_size=3 name=a", *words)
    assert not metrics_of(here.folder("a"))


@pytest.mark.parametrize("task", ["UnfreezesOnce", "LooksAhead", "ShiftsAMask"])
def test_what_hooks_keep_survives_a_stop(here, task):
    run = f"{BASE} task._target_=stateful.{task}"
    assert "no checkpoint holds" not in here.run(f"{run} name=whole")
    here.run(f"{run} name=a {stopped_after(4)}", status=143)
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")


def test_what_no_checkpoint_can_hold_is_named(here):
    output = here.run(f"{BASE} task._target_=stateful.Counts")
    (notice,) = [line for line in output.splitlines() if "changes during training" in line]
    assert "task.counts" in notice and "task.chance" in notice


def test_an_epoch_that_ends_twice_is_told_of(here):
    run = f"{BASE} task._target_=stateful.Decays name=a"
    here.run(f"{run} train.max_steps=3")
    assert "second time" not in here.run(f"{run} train.max_steps=4")
    assert "second time" in here.run(f"{run} train.max_steps=6")


def test_a_frozen_part_that_lbfgs_would_move_stops_the_run(here):
    run = "experiment=recipe/lbfgs task._partial_=false task._target_=stateful.Freezes"
    here.refused(run, "model.0.weight is frozen")


def test_the_best_weights_are_scored_with_the_tasks_state_of_their_step(here):
    here.run(f"{BASE} task._target_=stateful.AddsLate '+data.test=${{data.val}}' name=a")
    result = here.result("a")
    assert (result["best"]["metrics"]["test/offset"], result["metrics"]["test/offset"]) == (0, 5)


@pytest.mark.slow
def test_a_hook_that_moves_a_buffer_by_one_ranks_share_stops_the_run(project):
    project.refused(f"{BASE} task._target_=stateful.Centres strategy=ddp", "task.centre differs")


def test_a_sampler_with_a_history_is_found_out(here):
    run = "experiment=recipe/base ++data.sampler=null '++data.{}={{{}}}'"
    sampler = "_target_:stateful.ShufflesInPlace,_partial_:false,in_batches:"
    assert "gives a different order" in here.run(run.format("sampler", f"{sampler}false"))
    here.refused(run.format("batch_sampler", f"{sampler}true"), "asked again for epoch 0")
