"""What a run says when cutting a batch into parts changes what it learns."""

import pytest

from tests.by_hand import assert_as_by_hand

RUN = "experiment=parts name=a"
MICRO_BATCHES = "dataloader.micro_batch_size=4"
NO_MEAN = "the loss is no mean over samples"


def notices_of(project, overrides):
    project.run(f"{RUN} {overrides}")
    return project.notices("a")


@pytest.mark.parametrize(
    ("task", "cut"),
    [
        ("masked_labels", MICRO_BATCHES),
        ("masked_labels", "exact=true"),
        ("masked_labels", "dataloader.micro_batch_size=1"),
        ("masked_labels", "dataloader.eval_batch_size=5"),
        ("masked_labels", f"{MICRO_BATCHES} precision=bf16-mixed"),
        ("masked_labels", f"{MICRO_BATCHES} model._target_=idioms.Normed"),
        ("masked_labels", "strategy=ddp"),
        ("masked_labels", "strategy=fsdp"),
        ("class_weights", MICRO_BATCHES),
        ("random_sum", MICRO_BATCHES),
        ("contrastive", MICRO_BATCHES),
        (
            "masked_tokens",
            f"{MICRO_BATCHES} +data.collate={{_target_:idioms.masking_collate,_partial_:true}}",
        ),
    ],
)
def test_a_loss_that_is_no_mean_over_samples_is_named_once(here, task, cut):
    notices = notices_of(here, f"task._target_=idioms.{task} {cut}")
    (notice,) = [each for each in notices if NO_MEAN in each]
    assert "`weight`" in notice and "`batch_loss`" in notice


@pytest.mark.parametrize(
    "overrides",
    [
        "task._target_=idioms.masked_labels dataloader.micro_batch_size=8",
        "task._target_=idioms.masked_labels safeguards=off",
        "task._target_=idioms.counted_labels",
        "task._target_=idioms.noisy_inputs",
        "task._target_=idioms.mixup",
        "task._target_=idioms.own_autocast",
        "task._target_=idioms.of_a_fixed_size ~data.val objective=train/loss",
        "model._target_=idioms.Normed",
    ],
)
def test_nothing_is_said_of_a_mean_or_of_a_batch_that_is_not_cut(here, overrides):
    assert notices_of(here, f"{MICRO_BATCHES} {overrides}") == []


def test_the_trial_leaves_no_trace_even_in_a_models_own_generator(here):
    run = f"experiment=parts model._target_=idioms.OwnGenerator {MICRO_BATCHES} ~data.val"
    here.run(f"{run} name=on")
    here.run(f"{run} name=off safeguards=off")
    assert here.sha("on") == here.sha("off")


def test_a_task_may_return_the_bare_loss(here):
    assert notices_of(here, f"task._target_=idioms.bare_loss {MICRO_BATCHES}") == []
    assert_as_by_hand(here.folder("a"))


def test_an_exact_run_says_how_many_samples_batch_norm_sees(here):
    (notice,) = notices_of(here, "model._target_=idioms.Normed exact=true")
    assert "batch norm sees 2 of a batch's 8 samples" in notice and "batch_norm=global" in notice


def test_a_frozen_part_whose_dropout_stays_off_is_named(here):
    (notice,) = notices_of(here, "model._target_=idioms.Prompted")
    assert notice.startswith("dropout is off in model.body, since")
