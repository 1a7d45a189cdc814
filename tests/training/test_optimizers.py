"""Optimizers from outside torch: as in a hand-written loop, and resumed to the bit."""

import pytest
import torch

from tests.by_hand import assert_as_by_hand, by_hand, command, stopped_after
from tests.harness import metrics_of

OWN = ["Pair", "PairWithOwnState", "MuonBesideAdam", "Decaying", "schedule_free"]
SLOW_TO_IMPORT = ["lookahead", "madgrad", "adafactor"]


@pytest.mark.parametrize(
    "optimizer", [*OWN, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_TO_IMPORT)]
)
def test_it_trains_as_by_hand_and_resumes_to_the_bit(here, optimizer):
    run = command(optimizer=optimizer)
    here.run(f"{run} name=whole train.validate_every=1")
    here.run(f"{run} name=a {stopped_after(2)}", status=143)
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")
    assert_as_by_hand(here.folder("a"), optimizer=optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["Pair", "PairWithOwnState", "Decaying", "schedule_free"])
def test_it_resumes_under_fsdp_and_from_one_strategy_to_another(project, optimizer):
    run = command(optimizer=optimizer)
    project.run(f"{run} name=whole strategy=fsdp")
    project.run(f"{run} name=a strategy=fsdp {stopped_after(1)}", status=143)
    project.run(f"{run} name=a strategy=fsdp")
    assert project.sha("a") == project.sha("whole")
    project.run(f"{run} name=b strategy=ddp {stopped_after(1)}", status=143)
    project.run(f"{run} name=b strategy=fsdp devices=3")
    assert_as_by_hand(project.folder("b"), optimizer=optimizer)


@pytest.mark.slow
def test_one_that_cannot_take_shards_is_refused(project):
    project.refused(f"{command(optimizer='adafactor')} strategy=fsdp", "Adafactor", "strategy=ddp")


def test_one_without_a_rate_logs_none_and_says_that_the_schedule_is_idle(here):
    output = here.run(f"{command(optimizer='Decaying')} name=a")
    assert output.count("the scheduler does not act") == 1
    assert not any("train/lr" in row for row in metrics_of(here.folder("a")))


def test_one_that_adapts_its_rate_keeps_it(here):
    run = command(optimizer="adapting", decay=False)
    here.run(f"{run} name=a {stopped_after(3)}", status=143)
    here.run(f"{run} name=a")
    assert_as_by_hand(here.folder("a"), optimizer="adapting", decay=False)


def test_overrides_win_over_a_wrappers_stored_groups(here):
    here.run(f"{command(optimizer='PairWithOwnState')} name=a {stopped_after(2)}", status=143)
    here.run("resume=outputs/a name=b +optimizer.lr=0 callbacks=none")
    assert here.sha("b") == here.sha("a")


def test_a_schedule_free_one_is_scored_and_stored_in_its_eval_mode(here):
    here.run(f"{command(optimizer='schedule_free')} name=a")
    here.run("mode=eval resume=outputs/a/checkpoints/step-00000006 name=of-checkpoint")
    here.run("mode=eval resume=outputs/a name=of-weights")
    assert here.sha("of-checkpoint") == here.sha("a")
    scores = [here.result(name)["metrics"]["val/loss"] for name in ("a", "of-weights")]
    assert scores[0] == scores[1]
    training = torch.load(here.folder("a") / "checkpoints/step-00000006/state.pt")["whole"]
    scored, _ = by_hand(optimizer="schedule_free")
    assert not torch.allclose(training["module/model.head.bias"], scored["head.bias"], atol=1e-4)


def test_a_wrappers_checkpoint_without_its_own_state_opens_with_a_notice(here):
    """As the first release of format 1 wrote them."""
    from app.core.checkpoint import folders as checkpoint_folders

    run = f"{command(optimizer='PairWithOwnState')} name=a"
    here.run(f"{run} {stopped_after(2)}", status=143)
    folder = here.folder("a") / "checkpoints/step-00000002"
    state, manifest = torch.load(folder / "state.pt"), (folder / "manifest.json").read_text()
    old_sum = checkpoint_folders.checksum(folder / "state.pt")
    del state["optimizer_own"]
    torch.save(state, folder / "state.pt")
    new_sum = checkpoint_folders.checksum(folder / "state.pt")
    (folder / "manifest.json").write_text(manifest.replace(old_sum, new_sum))
    assert "the rest of its state starts over" in here.run(run)


@pytest.mark.slow
def test_its_own_loading_wins_over_its_attributes(project):
    """Magma keeps its state under each parameter's id(), which its load_state_dict renews."""
    run = f"{command(optimizer='of_library')} +optimizer.name=magma"
    project.run(f"{run} name=whole")
    project.run(f"{run} name=a {stopped_after(2)}", status=143)
    project.run(f"{run} name=a")
    assert project.sha("a") == project.sha("whole")


@pytest.mark.slow
def test_one_whose_state_cannot_be_stored_is_refused_at_once(here):
    run = f"{command(optimizer='of_library')} +optimizer.name=adashift name=a"
    here.refused(run, "AdaShift", "collections.deque")
    assert len(metrics_of(here.folder("a"))) < 3
