"""State outside the `state_dict`: it is saved if it matters, and left alone in silence if not."""

import pytest
import torch

from tests.by_hand import assert_as_by_hand, command
from tests.lab import idioms

MICRO_BATCHES = "dataloader.micro_batch_size=4"


def run_of(model):
    return f"experiment=parts model._target_=idioms.{model}"


def stopped_and_continued(project, run, name="a"):
    project.run(f"{run} name={name} train.stop_at=4")
    return project.run(f"{run} name={name}")


@pytest.mark.parametrize("model", idioms.HARMLESS, ids=lambda model: model.__name__)
def test_a_cache_or_a_stored_output_gets_no_notice(here, model):
    stopped_and_continued(here, f"{run_of(model.__name__)} exact=true")
    assert here.notices("a") == []
    assert_as_by_hand(here.folder("a"), model=model)


@pytest.mark.parametrize("model", idioms.CARRYING, ids=lambda model: model.__name__)
def test_state_that_matters_is_trained_as_by_hand_and_continues_to_the_same_bits(here, model):
    run = run_of(model.__name__)
    here.run(f"{run} name=whole")
    stopped_and_continued(here, f"{run} train.validate_every=1")
    assert here.sha("a") == here.sha("whole")
    assert_as_by_hand(here.folder("a"), model=model)


def test_scoring_stored_weights_uses_the_carried_state(here):
    here.run(f"{run_of('HiddenState')} name=a")
    assert here.notices("a") == []
    here.run("mode=eval resume=outputs/a name=b")
    assert here.result("b")["metrics"]["val/loss"] == here.result("a")["metrics"]["val/loss"]


@pytest.mark.parametrize("layout", ["", MICRO_BATCHES])
@pytest.mark.parametrize(
    "model", ["CountsValidationToo", "LargeBankInBothModes", "TakesFromAnIterator"]
)
def test_trials_change_no_bit(here, model, layout):
    here.run(f"{run_of(model)} {layout} name=on train.checkpoint_every=1")
    here.run(f"{run_of(model)} {layout} name=off safeguards=off")
    assert here.sha("on") == here.sha("off")
    assert any(notice.startswith("model.") for notice in here.notices("on"))


def test_state_that_validation_changes_is_named_and_continues_to_the_same_bits(here):
    run = run_of("CountsValidationToo")
    assert "model.calls changes the loss, and scoring changes it" in here.run(f"{run} name=whole")
    stopped_and_continued(here, run)
    assert here.sha("a") == here.sha("whole")


def test_an_iterator_that_the_model_takes_from_stops_a_continuation(here):
    run = f"{run_of('TakesFromAnIterator')} name=a"
    assert "model.sources changes during training" in here.run(f"{run} train.stop_at=4")
    here.refused(run, "model.sources changes the loss")


def test_state_that_no_checkpoint_can_hold_is_named_at_once_and_stops_a_continuation(here):
    run = f"{run_of('OwnGenerator')} name=a"
    output = here.run(f"{run} train.stop_at=4")
    assert output.count("model.generator changes during training, and no checkpoint") == 1
    here.refused(run, "model.generator changes the loss", "safeguards=warn")
    assert "model.generator changes the loss" in here.run(f"{run} safeguards=warn")
    here.run(f"{run_of('OwnGenerator')} name=whole")
    assert_as_by_hand(here.folder("whole"), model=idioms.OwnGenerator)


def test_state_that_each_micro_batch_changes_is_named_and_stops_an_exact_run(here):
    words = "model.mean changes the loss, and each micro-batch changes it"
    assert here.run(f"{run_of('UnsavedMean')} {MICRO_BATCHES}").count(words) == 1
    here.refused(f"{run_of('UnsavedMean')} exact=true", words)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_several_ranks(project, strategy):
    models = ["StoredAttention", "RotaryCache", "GradientReversal", "UnsavedMean"]
    run = f"experiment=parts strategy={strategy} name=s"
    targets = ",".join(f"idioms.{model}" for model in models)
    project.run(f"-m {run} model._target_={targets} train.stop_at=4")
    output = project.run(f"-m {run} model._target_={targets}", status=1)
    assert "model.mean changes the loss, and the checkpoint could not hold it" in output
    for model in models[:3]:
        job = f"s/model._target_-idioms.{model}"
        assert project.notices(job) == []
        assert_as_by_hand(project.folder(job), model=getattr(idioms, model))
    (notice,) = project.notices("s/model._target_-idioms.UnsavedMean")
    assert "model.mean changes the loss, and each rank has its own" in notice


def test_safeguards_can_warn_or_be_off(here):
    run = f"{command('Momentum')} exact=true"
    here.refused(run, "model.teacher.0.0.bias")
    here.run(f"{run} name=warn safeguards=warn")
    here.run(f"{run} name=off safeguards=off")
    (notice,) = here.notices("warn")
    assert "model.teacher.0.0.bias" in notice and here.notices("off") == []
    assert [here.result(name)["safeguards"] for name in ("warn", "off")] == ["warn", "off"]
    assert here.sha("warn") == here.sha("off")


def test_without_safeguards_a_gradient_that_is_not_finite_still_fails_the_run(here):
    run = f"{command(task='faulty')} +task.what=gradient +task.indices=[9] safeguards=off name=a"
    assert "not finite" in here.run(run, status=1)
    assert not (here.folder("a") / "weights.pt").exists()


def test_quantization_aware_training_continues_in_micro_batches_with_one_notice(here):
    run = f"{command('quantized')} exact=true"
    here.run(f"{run} name=whole")
    stopped_and_continued(here, run)
    assert here.sha("a") == here.sha("whole")
    assert len(here.notices("whole")) == 1
    weights = torch.load(here.folder("a") / "weights.pt")
    assert all(tensor.numel() for tensor in weights.values())


def test_diff_says_that_a_run_was_continued_without_its_safeguards(here):
    run = f"{run_of('HiddenState')} safeguards=off"
    here.run(f"{run} name=whole")
    stopped_and_continued(here, run)
    output = here.run("diff outputs/whole outputs/a", status=1)
    assert "run B was continued under safeguards=off" in output
