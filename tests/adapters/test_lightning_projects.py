"""Callbacks, hooks around the update, manual optimization and odd loaders, against the Trainer."""

# a test's parameters repeat the name of the imported fixture

import importlib

import pytest
import torch

from tests.adapters.test_lightning import RUN, assert_as_by_trainer, by_trainer, lit  # noqa: F401
from tests.by_hand import stopped_after
from tests.harness import board_of

pytestmark = pytest.mark.filterwarnings("ignore")

PROJECTS = {
    "callbacks": ("Tempered", "lit.Points", {}),
    "data module's state": ("CountsEpochs", "lit_projects.Remembering", {}),
    "gradient hooks": ("EditsGradients", "lit.Points", {}),
    "modes and transfer": ("OwnModes", "lit.Points", {}),
    "manual": ("Adversarial", "lit.Points", {}),
    "lists of indices": ("Plain", "lit_projects.Loaders", {"kind": "lists"}),
    "ready batches": ("Plain", "lit_projects.Loaders", {"kind": "ready"}),
    "any iterable": ("Plain", "lit_projects.Loaders", {"kind": "iterable"}),
    "several loaders": ("Pairs", "lit_projects.Loaders", {"kind": "combined"}),
}
CALLBACK = "_target_:lightning.pytorch.callbacks"


def oracle_and_command(project, case):
    module, data, arguments = PROJECTS[case]
    expected = by_trainer(project, {"_target_": f"lit_projects.{module}"}, data, **arguments)
    given = " ".join(f"+data.{name}={value}" for name, value in arguments.items())
    return expected, f"{RUN} model._target_=lit_projects.{module} data._target_={data} {given}"


@pytest.mark.parametrize("case", PROJECTS)
def test_it_agrees_with_the_trainer_and_keeps_its_bits_through_stops(here, case):
    expected, run = oracle_and_command(here, case)
    here.run(f"{run} name=whole train.log_every=1")
    assert_as_by_trainer(here, "whole", expected)
    assert here.notices("whole") == ["the module has no test_step, so `test` is not scored"]
    for step in (3, 4, 9):
        here.run(f"{run} name=a train.stop_at={step}")
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")


@pytest.mark.slow
@pytest.mark.parametrize("case", PROJECTS)
def test_it_agrees_with_the_trainer_on_other_ranks(project, case):
    expected, run = oracle_and_command(project, case)
    run += " name=a train.log_every=1"
    project.run(f"{run} strategy=ddp devices=3 {stopped_after(5)}", status=143)
    cut = "strategy=fsdp dataloader.micro_batch_size=2"
    output = project.run(f"{run} {'strategy=ddp' if case in ('manual', 'gradient hooks') else cut}")
    assert_as_by_trainer(project, "a", expected)
    assert ("one rank does all the work" in output) == (case in list(PROJECTS)[-3:])
    assert "its own" not in output


@pytest.mark.slow
@pytest.mark.parametrize("module", ["Tempered", "EditsGradients"])
def test_hooks_that_see_the_whole_batch_give_one_hash(here, module):
    run = f"{RUN} model._target_=lit_projects.{module} exact=true +data.shuffle=true"
    run += " train.max_steps=5"  # FSDP cannot leave out the next step
    here.run(f"{run} name=one")
    here.run(f"{run} name=two strategy=fsdp")
    assert here.sha("one") == here.sha("two")


@pytest.mark.parametrize(("module", "data"), [("Pairs", "Combined"), ("OfTables", "Tables")])
def test_other_loaders_and_batches_agree_with_the_trainer(here, module, data):
    expected = by_trainer(here, {"_target_": f"lit_projects.{module}"}, f"lit_projects.{data}")
    here.run(f"{RUN} model._target_=lit_projects.{module} data._target_=lit_projects.{data} name=a")
    assert_as_by_trainer(here, "a", expected)


def test_a_step_that_is_skipped_in_part_gets_a_notice(here):
    run = f"{RUN} model._target_=lit_projects.SkipsZeros train.epochs=1"
    assert "returned None" not in here.run(run)
    assert "returned None for some micro" in here.run(f"{run} dataloader.micro_batch_size=2")


def test_weight_averaging_reaches_the_last_weights_through_a_stop(here):
    weights, history = by_trainer(here, {"_target_": "lit_projects.Averaged"})
    run = f"{RUN} model._target_=lit_projects.Averaged name=a"
    here.run(f"{run} train.stop_at=6")
    here.run(run)
    torch.testing.assert_close(torch.load(here.folder("a") / "weights.pt"), weights)
    assert here.result("a")["metrics"]["val_loss"] == pytest.approx(history[-1]["val_loss"])


def test_a_callback_belongs_to_the_experiment_and_more_patience_goes_on(here):
    run = f"{RUN} +callbacks.stop={{{CALLBACK}.EarlyStopping,monitor:val_loss,min_delta:9}} name=a"
    here.run(f"{run} +callbacks.stop.patience=1")
    here.refused(f"{run} +callbacks.stop.patience=5", "callbacks.stop.patience")
    here.run("resume=outputs/a callbacks.stop.patience=5 name=b")
    assert [here.result(name)["step"] for name in "ab"] == [8, 12]


def test_a_replaced_optimizer_is_refused(here):
    here.refused(f"{RUN} model._target_=lit_projects.NewOptimizer", "replaced an optimizer")


def test_should_stop_ends_the_epoch_and_the_run(here):
    weights, _ = by_trainer(here, {"_target_": "lit_projects.StopsItself"})
    here.run(f"{RUN} model._target_=lit_projects.StopsItself name=a")
    assert (here.result("a")["step"], here.result("a")["stopped_early"]) == (6, True)
    torch.testing.assert_close(torch.load(here.folder("a") / "weights.pt"), weights)


@pytest.mark.parametrize("every", [None, 2])
@pytest.mark.parametrize("layout", ["", pytest.param("strategy=fsdp", marks=pytest.mark.slow)])
def test_early_stopping_and_checkpoint_files_as_under_the_trainer(here, layout, every):
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    theirs = ModelCheckpoint(here.path / "theirs", monitor="val_loss", save_top_k=2, save_last=True)
    options = {"callbacks": [theirs, EarlyStopping("val_loss", 0.05, 2)], "max_epochs": 30}
    options |= {"enable_checkpointing": True, "val_check_interval": every}
    weights, _ = by_trainer(here, {"_target_": "lit_projects.Saved", "gain": 2}, options=options)
    run = (
        f"{RUN} model._target_=lit_projects.Saved +model.gain=2 train.epochs=30 name=a {layout} "
        f"+callbacks.stop={{{CALLBACK}.EarlyStopping,monitor:val_loss,min_delta:0.05,patience:2}} "
        f"+callbacks.save={{{CALLBACK}.ModelCheckpoint,monitor:val_loss,save_top_k:2}} "
        "+callbacks.save.save_last=true "
        f"+callbacks.rates={{{CALLBACK}.LearningRateMonitor}} train.log_every=1 "
        f"train.validate_every={every or 'null'}"
    )
    here.run(f"{run} train.stop_at=5")
    here.run(run)
    assert here.result("a")["stopped_early"] and 5 < here.result("a")["step"] < 120
    torch.testing.assert_close(torch.load(here.folder("a") / "weights.pt"), weights)
    names = sorted(path.name for path in (here.path / "theirs").iterdir())
    assert sorted(path.name for path in (here.folder("a") / "lightning").iterdir()) == names
    saved = importlib.import_module("lit_projects").Saved
    for name in names:
        ours = saved.load_from_checkpoint(here.folder("a") / "lightning" / name)
        expected = saved.load_from_checkpoint(here.path / "theirs" / name)
        torch.testing.assert_close(ours(torch.eye(6)), expected(torch.eye(6)))
    assert board_of(here.folder("a"), "module").Scalars("lr-SGD")[-1].value == 0.5


@pytest.mark.slow
def test_verify_and_replay_call_the_callbacks_and_write_no_checkpoint_file(here):
    save = f"+callbacks.save={{{CALLBACK}.ModelCheckpoint,dirpath:kept}}"
    run = f"{RUN} model._target_=lit_projects.Tempered {save}"
    here.run(f"{run} mode=verify name=verify")
    assert not (here.path / "kept").exists()
    here.run(f"{run} name=a train.log_every=1")
    files = {path: path.stat().st_mtime_ns for path in (here.path / "kept").iterdir()}
    assert "equals the logged loss to the bit" in here.run(
        "mode=replay resume=outputs/a replay.step=7"
    )
    assert files == {path: path.stat().st_mtime_ns for path in (here.path / "kept").iterdir()}
    here.run("mode=eval resume=outputs/a name=b")
    assert here.result("b")["metrics"]["val_count"] == 13


def test_a_module_that_inherits_its_steps_from_the_demos_trains(here):
    model = "model=null +model._target_=lightning.pytorch.demos.BoringModel data=from_model"
    here.run(f"task=lightning {model} train.epochs=1 name=a")
    assert here.result("a")["step"] == 64


def test_all_that_cannot_work_is_named_at_once(here):
    run = f"{RUN} model._target_=lit_projects.Hopeless exact=true train.clip_norm=1"
    words = "validation_epoch_end", "StochasticWeightAveraging", "exact=true", "train.clip_norm"
    here.refused(run, "4 things", *words)


def test_a_missing_attribute_is_named_from_inside_a_property(here):
    here.refused(
        f"{RUN} model._target_=lit_projects.AsksForTooMuch",
        "trainer._signal_connector",
        "lit_projects.py",
    )
