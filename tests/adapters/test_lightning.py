"""task=lightning, with Lightning's own Trainer as the oracle."""

import contextlib
import importlib
import shlex

import pandas as pd
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf

import samerun
from tests.by_hand import stopped_after
from tests.harness import LAB, commands_in, metrics_of

pytestmark = pytest.mark.filterwarnings("ignore")
RUN = "experiment=lit"
TEMPLATE = OmegaConf.to_container(OmegaConf.load(LAB / "conf/model/template.yaml"))
MODULES = {"template": TEMPLATE, "busy": {"_target_": "lit.Busy"}}


@pytest.fixture(autouse=True)
def lit(monkeypatch):
    monkeypatch.syspath_prepend(LAB)
    return importlib.import_module("lit")


def as_overrides(model):
    def text(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{text(part)}" for key, part in value.items()) + "}"
        return f"'{value}'" if isinstance(value, str) else str(value)

    return shlex.quote(f"++model={text(model)}")


def by_trainer(project, model, data="lit.Points", options=None, **arguments):
    """The weights, and the metrics at each epoch's end and of the test."""
    import lightning

    history = []

    class Keeper(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            history.append(dict(trainer.callback_metrics))

    torch.manual_seed(0)
    module, datamodule = instantiate(model), instantiate({"_target_": data}, **arguments)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    settings = {"max_epochs": 3, "enable_checkpointing": False, "callbacks": [Keeper()]}
    settings |= quiet | (options or {})
    trainer = lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **settings)
    with contextlib.chdir(project.path):
        trainer.fit(module, datamodule)
        history = [*history[1:], dict(trainer.callback_metrics)]
        if "test_step" in vars(type(module)):
            history[-1] |= trainer.test(module, datamodule, verbose=False)[0]
    (project.path / "prepared").unlink()
    return dict(module.state_dict()), [{k: float(v) for k, v in row.items()} for row in history]


def assert_as_by_trainer(project, name, expected):
    weights, history = expected
    found = torch.load(project.folder(name) / "weights.pt")
    torch.testing.assert_close(found, weights, atol=2e-5, rtol=2e-5)
    for step, metrics in zip((4, 8, 12), history, strict=True):
        rows = [row for row in metrics_of(project.folder(name)) if row["step"] == step]
        logged = {key: value for row in rows for key, value in row.items()}
        assert {key: logged.get(key) for key in metrics} == pytest.approx(metrics, abs=1e-4)


@pytest.mark.parametrize("form", ["bare", "list", "two lists", "dict", "lambda", "val_loss"])
def test_each_form_of_configure_optimizers_through_a_stop(here, form):
    model = {"_target_": "lit.Plain", "form": form}
    expected, run = by_trainer(here, model), f"{RUN} {as_overrides(model)}"
    here.run(f"{run} name=a {stopped_after(6)}", status=143)
    here.run(f"{run} name=a")
    assert_as_by_trainer(here, "a", expected)
    assert here.result("a")["metrics"]["val/loss"] == here.result("a")["metrics"]["val_loss"]


@pytest.mark.parametrize("module", MODULES)
def test_metrics_and_hooks_in_micro_batches_and_through_a_stop_in_mid_epoch(here, module):
    expected = by_trainer(here, MODULES[module])
    run = f"{RUN} {as_overrides(MODULES[module])} dataloader.micro_batch_size=3"
    here.run(f"{run} name=whole")
    here.run(f"{run} name=a {stopped_after(6)}", status=143)
    here.run(f"{run} name=a")
    assert_as_by_trainer(here, "a", expected)
    assert here.sha("a") == here.sha("whole")
    assert metrics_of(here.folder("a")) == metrics_of(here.folder("whole"))


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES)
def test_on_ranks_with_filler_passes_and_from_one_layout_to_another(project, module):
    expected = by_trainer(project, MODULES[module])
    run = f"{RUN} {as_overrides(MODULES[module])} name=a dataloader.micro_batch_size=2"
    project.run(f"{run} strategy=ddp devices=3 {stopped_after(5)}", status=143)
    assert len((project.path / "prepared").read_text().split()) == 1
    output = project.run(f"{run} strategy=fsdp")
    assert_as_by_trainer(project, "a", expected)
    assert "each rank has its own" not in output and "gathers the whole model" in output


@pytest.mark.slow
def test_a_shuffled_run_has_the_same_bits_on_one_rank_and_on_three(project):
    run = f"{RUN} model._target_=lit.Busy +data.shuffle=true exact=true"
    project.run(f"{run} name=one")
    project.run(f"{run} name=three strategy=ddp devices=3")
    assert project.sha("one") == project.sha("three")
    scores = [project.result(name)["metrics"] for name in ("one", "three")]
    assert scores[0] == pytest.approx(scores[1], abs=1e-6)


def test_several_validation_loaders_and_a_logged_name_as_the_objective(here):
    expected = by_trainer(here, {"_target_": "lit.Plain"}, sets=2)
    here.run(f"{RUN} +data.sets=2 name=a objective=val_hits/dataloader_idx_1 goal=max")
    assert_as_by_trainer(here, "a", expected)
    hits = [metrics["val_hits/dataloader_idx_1"] for metrics in expected[1]]
    best = here.result("a")["best"]
    assert (best["value"], best["step"]) == (max(hits), 4 * (hits.index(max(hits)) + 1))
    assert "val_loss/dataloader_idx_0" in best["metrics"] and "train_loss" not in best["metrics"]


def test_the_loader_decides_the_batch_unless_it_is_given(here):
    for name, change, steps in [
        ("a", "", 4),
        ("b", "dataloader.batch_size=64", 1),
        ("c", "+data.drop_last=true", 3),
        ("d", "+data.sampler=true", 2),
    ]:
        here.run(f"{RUN} name={name} train.epochs=1 {change}")
        assert here.result(name)["steps_per_epoch"] == steps
    here.refused(f"{RUN} name=a dataloader.batch_size=64", "another experiment")
    here.run("resume=outputs/a name=e train.epochs=2")
    here.run("resume=outputs/a name=f train.epochs=4 dataloader.batch_size=12")
    assert [here.result(name)["steps_per_epoch"] for name in "ef"] == [4, 2]


def test_a_module_with_its_own_loaders_and_no_validation_loss(here, lit):
    run = "task=lightning model=null +model._target_=lit.OwnLoaders train.epochs=3"
    assert "there is no best.pt" in here.run(f"{run} data=from_model name=a")
    module = lit.OwnLoaders()
    module.load_state_dict(torch.load(here.folder("a") / "weights.pt"))
    torch.testing.assert_close(
        dict(module.state_dict()), by_trainer(here, {"_target_": "lit.Plain"})[0]
    )


def test_under_another_task_it_is_told_that_its_steps_are_not_used(here):
    output = here.run("experiment=recipe/base model._target_=lit.Plain")
    assert "steps and optimizers are not used; add task=lightning" in output


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("+model.fault=manual dataloader.micro_batch_size=2", ["one micro-batch a rank"]),
        ("+model.fault=backward", ["Odd.backward would never be called"]),
        ("+model.fault=on_train_batch_start dataloader.micro_batch_size=2", ["only a copy"]),
        ("+model.fault=gather", ["self.all_gather", "batch_loss"]),
        ("+model.fault=strategy", ["self.trainer.strategy.launcher"]),
        ("+model.fault=setting", ["setting self.trainer.limit_val_batches"]),
        ("+model.fault=no_loss", ["training_step must return the loss"]),
        ("+model.fault=no optimizer.lr=0.1", ["optimizer.lr=0.1", "configure_optimizers"]),
        ("+model.fault=no scheduler=constant", ["scheduler=constant", "configure_optimizers"]),
        ("+model.fault=no objective=val_los goal=min", ["'val_loss'"]),
        ("model._target_=lit.Plain +model.form=val_los", ["monitors val_los", "'val_loss'"]),
        ("+model.fault=no +data.sampler=endless", ["sampler cycle", "no __len__"]),
        ("model._target_=recipes.net", ["LightningModule", "Sequential"]),
    ],
    ids=lambda text: text[-25:] if isinstance(text, str) else "",
)
def test_what_cannot_work_is_refused_by_name(here, change, words):
    here.refused(f"{RUN} model._target_=lit.Odd {change}", *words)


@pytest.mark.slow
def test_a_sum_in_a_plain_attribute_is_said_to_be_each_ranks_own(project):
    output = project.run(f"{RUN} model._target_=lit.Odd +model.fault=no strategy=ddp")
    assert output.count("the module's steps change self.count") == 1


@pytest.mark.slow
def test_the_other_modes(here):
    run = f"{RUN} {as_overrides(TEMPLATE)}"
    here.run(f"{run} mode=verify name=verify")
    here.run(f"{RUN} model._target_=lit.Busy mode=profile name=profile")
    auto = "dataloader.micro_batch_size=auto dataloader.eval_batch_size=auto"
    here.run(f"{run} name=a {auto}")
    here.run("mode=eval resume=outputs/a name=b")
    scores = [here.result(name)["metrics"] for name in "ab"]
    assert scores[1]["test/acc"] == scores[0]["test/acc"] and all(
        here.result("verify")["checks"].values()
    )


@pytest.mark.slow
def test_the_commands_on_its_page(project):
    for command in commands_in("guide/lightning.md", project):
        project.run(command)
    assert project.result("lit")["metrics"]["val_acc"] > 0.8


@pytest.mark.parametrize(
    "layout", ["", pytest.param("strategy=ddp devices=3", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("module", "data"), [("Attentive", "Staged"), ("Masked", "Points")])
def test_habits_that_are_easy_to_get_wrong(here, module, data, layout):
    expected = by_trainer(here, {"_target_": f"lit_habits.{module}"}, f"lit_habits.{data}")
    run = f"{RUN} model._target_=lit_habits.{module} data._target_=lit_habits.{data}"
    output = here.run(f"{run} dataloader.micro_batch_size=3 name=a {layout}")
    assert_as_by_trainer(here, "a", expected)
    assert "its own" not in output and "undone" not in output


def test_predictions_and_the_model_of_a_module_with_those_habits(here):
    here.run(f"{RUN} model._target_=lit_habits.Attentive data._target_=lit_habits.Staged name=a")
    here.run("mode=predict resume=outputs/a name=p")
    table = pd.read_parquet(here.folder("p") / "predictions.parquet")
    assert list(table["index"]) == list(table["first"]) == [2, 7, 9]
    assert samerun.load(here.folder("a")).model().threshold == 2


def test_a_setup_that_asks_the_data_module_and_a_write_that_is_undone(here, monkeypatch):
    output = here.run(f"{RUN} model._target_=lit_habits.Calibrates +data.sets=2 name=a")
    assert "writes to model.temperature is undone" in output
    monkeypatch.chdir(here.path)
    assert samerun.load(here.folder("a")).model().temperature.tolist() == [1, 1]


def test_a_module_with_its_own_loaders_sees_its_own_split_and_mode(here):
    model = "model=null +model._target_=lit_habits.AugmentsItself"
    here.run(f"task=lightning {model} data=from_model train.epochs=1 name=a")
    assert here.result("a")["metrics"]["val_loss"] == 0


def test_a_samplers_own_generator_follows_the_epoch(here):
    run = f"{RUN} data._target_=lit_habits.Sampled"
    here.run(f"{run} name=whole")
    here.run(f"{run} name=a {stopped_after(9)}", status=143)
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")
    here.refused(f"{run} +data.counts=true", "OwnOrder keeps state", "set_epoch")


def test_a_hook_that_changes_the_dataset_is_refused(here):
    run = f"{RUN} model._target_=lit_habits.Curriculum data._target_=lit_habits.Staged"
    here.refused(run, "data.train.scale has changed")


@pytest.mark.slow
def test_sums_in_objects_of_its_own_are_never_taken_for_the_whole(here):
    run = f"{RUN} model._target_=lit_habits.Metered"
    assert "self.confusion holds more than" in here.run(f"{run} {stopped_after(2)}", status=143)
    here.refused(f"{run} strategy=ddp", "a different val_loss on each rank", "self.meter")
