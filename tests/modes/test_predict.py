"""mode=predict."""

import importlib
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from app.data.digits import Digits
from tests import samples
from tests.harness import LAB, commands_in
from tests.lab import recipes

BASE = "experiment=recipe/base task._target_=recipes.Predicting task._partial_=false"
NEW = "+data.predict._target_=recipes.unlabelled"


def predictions(project, name):
    return pd.read_parquet(project.folder(name) / "predictions.parquet")


def logits_of(file, inputs):
    model = recipes.net()
    model.load_state_dict(torch.load(file))
    return model(inputs).detach().numpy()


@pytest.mark.parametrize(
    "layout",
    [
        "",
        pytest.param("strategy=ddp devices=3 dataloader.num_workers=2", marks=pytest.mark.slow),
        pytest.param("strategy=fsdp", marks=pytest.mark.slow),
    ],
)
def test_each_sample_once_and_in_order_from_the_last_or_the_best_weights(here, layout):
    here.run(f"{BASE} name=a goal=max")
    for name, file in [("", "weights.pt"), ("/best.pt", "best.pt")]:
        command = f"mode=predict resume=outputs/a{name} {NEW} dataloader.eval_batch_size=4"
        here.run(f"{command} name=p {layout}")
        table, inputs = predictions(here, "p"), recipes.unlabelled()
        assert list(table) == ["index", "logits", "text"] and list(table["index"]) == [*range(29)]
        expected = logits_of(here.folder("a") / file, inputs)
        np.testing.assert_allclose(np.stack(table["logits"]), expected, atol=1e-6)
        assert list(table["text"]) == [f"{row[0]:.3f}" for row in inputs]
        shutil.rmtree(here.folder("p"))


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ("", 2, "neither `predict` nor `test`"),
        (f"{NEW} +task.fault=rows", 2, "gave 1 rows of `text` for 8 samples"),
        (f"{NEW} +task.fault=types", 2, "cannot be stored"),
        (f"{NEW} task._target_=recipes.Helpers", 2, "no predict(model, batch)"),
        ("+data.predict._target_=recipes.Flaky", 1, "sample 22 of data.predict"),
    ],
)
def test_a_failure_leaves_no_file(here, change, status, words):
    here.run(f"{BASE} name=a train.max_steps=1")
    command = f"mode=predict resume=outputs/a name=p {change}"
    assert words in here.run(command, status, env={"BAD_SAMPLE": "22"})
    assert not list(here.path.glob("outputs/p/*parquet*"))


@pytest.mark.slow
def test_memory_is_flat_on_ten_times_the_rows(project):
    project.run(f"{BASE} name=a train.max_steps=1")
    peaks = []
    for count in (10_000, 100_000):  # of 4 kB each
        project.run(
            f"mode=predict resume=outputs/a name=p{count} +task.fault=wide "
            f"+data.predict._target_=recipes.Endless +data.predict.count={count} "
            "dataloader.eval_batch_size=500"
        )
        peaks.append(int(project.notes("peaks")[-1]))
        assert project.result(f"p{count}")["predictions"] == count
    assert peaks[1] < peaks[0] + 80e6


@pytest.mark.slow
def test_the_commands_on_its_page_predict_the_test_split(here):
    for command in commands_in("reference/predictions.md", here):
        here.run(command)
    test, result = Digits().test, here.result("digits")
    labels = [int(test[number][1]) for number in range(len(test))]
    for name, scores in [("last", result), ("best", result["best"])]:
        accuracy = (predictions(here, name)["class"] == labels).mean()
        assert accuracy == pytest.approx(scores["metrics"]["test/accuracy"])


def test_a_flat_folder_of_images(here):
    samples.write_images(here.path / "data/images")
    (here.path / "new").mkdir()
    for number, name in enumerate(["cats", "chiens à poil"] * 2):
        shutil.copy(
            here.path / f"data/images/{name}/{number}.png", here.path / f"new/é {number}.PNG"
        )
    here.write("new/notes.txt", "")
    here.run("data=image_folder data.size=4 train.epochs=30 name=a")
    assert "files that are not images: 1" in here.run(
        "mode=predict resume=outputs/a data.predict=new name=p"
    )
    table = predictions(here, "p")
    assert list(table["file"]) == [f"é {number}.PNG" for number in range(4)]
    assert (
        list(table["class_name"]) == ["cats", "chiens à poil"] * 2
        and table["probability"].min() > 0.5
    )
    (here.path / "data/images/cats").rename(here.path / "data/images/tabbies")
    run = here.folder("a")
    for source in (run, run / "best.pt", max(run.glob("checkpoints/step-*"))):
        here.refused(f"mode=predict resume={source} data.predict=new", "class 0 was 'cats'")


def test_runoff_gives_each_day_observed_or_not(here):
    written = samples.write_camels(here.path / "data/camels_us")
    periods = " ".join(f"data.{key}=[{','.join(days)}]" for key, days in samples.PERIODS.items())
    here.run(f"experiment=runoff {periods} data.window=10 model.hidden=4 train.max_steps=2 name=a")
    here.run("mode=predict resume=outputs/a name=p")
    table = predictions(here, "p")
    assert list(table) == ["index", "basin", "date", "flow"] and len(table) == 2 * 31
    assert [str(day) for day in table["date"][[0, 30]]] == samples.PERIODS["test_period"]
    for basin, (_, flow) in written.items():
        observed, found = flow[111:142], table[table["basin"] == basin]["flow"].to_numpy()
        efficiency = 1 - np.nanmean((found - observed) ** 2) / np.nanvar(observed)
        assert efficiency == pytest.approx(
            here.result("a")["metrics"][f"test/nse_{basin}"], abs=1e-4
        )


def test_the_other_built_in_tasks(here):
    here.write("data/tinyshakespeare.txt", samples.TEXT)
    here.run(
        "experiment=shakespeare data.context=8 model.width=8 callbacks=none debug=quick name=a"
    )
    here.run("task=regression debug=quick name=b")
    here.run("mode=predict resume=outputs/b name=p")
    assert predictions(here, "p")["prediction"].dtype == np.float32
    assert "predicting" in here.run("mode=predict resume=outputs/a name=q")
    assert len(predictions(here, "q")["tokens"][0]) == 8


@pytest.mark.slow
def test_a_lightning_modules_predict_step(project, monkeypatch):
    assert "gathers the whole model" not in project.run("experiment=lit name=a strategy=fsdp")
    project.run("mode=predict resume=outputs/a name=p strategy=ddp")
    monkeypatch.syspath_prepend(LAB)
    module = importlib.import_module("lit").Plain()
    module.load_state_dict(torch.load(project.folder("a") / "weights.pt"))
    expected = module(recipes.points(11, seed=4).tensors[0]).detach()
    np.testing.assert_allclose(
        np.stack(predictions(project, "p")["prediction"]), expected, atol=1e-6
    )


GROUPED = """
import lightning, recipes
from torch.utils.data import DataLoader

class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(recipes.points(8), 4)

    def test_dataloader(self):
        return DataLoader(recipes.points(5, seed=1), batch_sampler=[[0, 1], [2, 3, 4]])
"""


def test_a_test_loader_with_a_batch_sampler(here, monkeypatch):
    here.write("grouped.py", GROUPED)
    here.run("experiment=lit data._target_=grouped.Data name=a")
    here.run("mode=predict resume=outputs/a name=p")
    monkeypatch.syspath_prepend(LAB)
    module = importlib.import_module("lit").Plain()
    module.load_state_dict(torch.load(here.folder("a") / "weights.pt"))
    expected = module(recipes.points(5, seed=1).tensors[0]).detach()
    np.testing.assert_allclose(np.stack(predictions(here, "p")["prediction"]), expected, atol=1e-6)
