"""Batch samplers, several validation and test sets, and the best weights' scores."""

import csv

import pytest
import torch

from tests.harness import metrics_of
from tests.lab import recipes

SAMPLED = "experiment=recipe/sampled"
CORPUS = "experiment=recipe/base ~data.train ~data.val ~data.sampler +data._target_=recipes.Corpus"


def loss_of(file, dataset):
    model = recipes.net()
    model.load_state_dict(torch.load(file))
    return pytest.approx(recipes.classify(model, dataset[:])["loss"].item(), rel=1e-5)


def test_a_samplers_epochs_have_their_own_lengths_also_when_a_run_is_extended(here):
    run = f"{SAMPLED} scheduler._target_=app.schedules.Constant"
    here.run(f"{run} name=a")
    assert "already finished" in here.run(f"{run} name=a")
    here.run(f"{run} name=a train.epochs=3")
    here.run(f"{run} name=whole train.epochs=3 dataloader.num_workers=2")
    assert here.sha("a") == here.sha("whole")
    assert [row["step"] for row in metrics_of(here.folder("a")) if "val/loss" in row] == [4, 6, 10]
    assert here.result("a")["execution"]["micro_batch_size"] == 11


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (
            f"{SAMPLED} data.batch_sampler._target_=recipes.no_batch",
            ["batch 1 of epoch 1", "empty"],
        ),
        (f"{SAMPLED} data.batch_sampler._target_=parts.in_turn", ["must be a list"]),
        (f"{SAMPLED} dataloader.drop_last=true", ["batch_sampler", "drop_last"]),
        (f"{SAMPLED} dataloader.micro_batch_size=auto", ["batch_sampler", "auto"]),
        (f"{CORPUS} objective=val/neer/loss", ["'val/near/loss'"]),
        ("experiment=recipe/base +data.val_ood._target_=recipes.points", ["val_ood", "mapping"]),
    ],
    ids=lambda text: text[-30:] if isinstance(text, str) else "",
)
def test_bad_input_is_refused_before_training(here, run, words):
    here.refused(f"{run} name=a", *words)
    assert not metrics_of(here.folder("a"))


@pytest.mark.parametrize("layout", ["", pytest.param("strategy=fsdp", marks=pytest.mark.slow)])
def test_each_set_is_scored_under_its_name(here, layout):
    output = here.run(f"{CORPUS} name=a {layout}")
    data, weights = recipes.Corpus(), here.folder("a") / "weights.pt"
    expected = {f"val/{name}/loss": loss_of(weights, each) for name, each in data.val.items()}
    expected["test/only/loss"] = loss_of(weights, data.test["only"])
    here.run("mode=eval resume=outputs/a name=b strategy=none")
    for name in "ab":
        assert {key: here.result(name)["metrics"][key] for key in expected} == expected
    assert here.result("a")["objective"] == "val/near/loss" and "objective is val/near" in output
    assert "data.val_ood is never scored" in output and "val_indices" not in output
    assert "data.batch_sampler is not used" in output


@pytest.mark.parametrize(
    "layout", ["", "train.ema=0.5", pytest.param("strategy=fsdp", marks=pytest.mark.slow)]
)
def test_the_best_weights_are_scored_beside_the_last(here, layout):
    run = f"{CORPUS} objective=val/far/loss goal=max train.validate_every=1 train.patience=2"
    output = here.run(f"{run} name=s/a {layout}")
    result, data, folder = here.result("s/a"), recipes.Corpus(), here.folder("s/a")
    assert result["stopped_early"] and result["best"]["step"] == result["step"] - 2
    for scores, file in [(result["best"]["metrics"], "best.pt"), (result["metrics"], "weights.pt")]:
        assert scores["test/only/loss"] == loss_of(folder / file, data.test["only"])
        assert scores["val/near/loss"] == loss_of(folder / file, data.val["near"])
    tested = result["best"]["metrics"]["test/only/loss"]
    assert f"test/only/loss {tested:.4g}" in output.partition("best.pt:")[2]

    assert f"{result['best']['value']:.4g} at {result['best']['step']}" in here.run(
        "report outputs/s"
    )
    with (here.folder("s") / "report.csv").open() as file:
        assert float(next(csv.DictReader(file))["best/test/only/loss"]) == tested


@pytest.mark.parametrize("layout", ["", pytest.param("strategy=fsdp", marks=pytest.mark.slow)])
def test_the_best_weights_are_scored_with_the_task_as_it_was_then(here, layout):
    run = f"{CORPUS} task._target_=recipes.Tempering task._partial_=false goal=max {layout}"
    here.run(f"{run} name=a train.validate_every=1 train.max_steps=6")
    best = here.result("a")["best"]
    here.run(f"{run} name=short train.max_steps={best['step']}")
    here.run("mode=eval resume=outputs/a/best.pt name=b")
    assert best["step"] < 4 and here.result("a")["metrics"]["test/only/shift"] == 2
    for name in ("short", "b"):
        assert best["metrics"].items() <= here.result(name)["metrics"].items()


GENERATING = """
import parts

class Task:
    def __call__(self, model, batch):
        labels = batch[1]
        outputs = {
            "text": ["word " * label for label in labels.tolist()],
            "tokens": [labels.new_ones(label) for label in labels.tolist()],
            "labels": labels,
        }
        return parts.classify(model, batch) | {"outputs": outputs}

    def score_split(self, outputs):
        lengths = [len(text.split()) for text in outputs["text"]]
        assert lengths == [len(row) for row in outputs["tokens"]] == outputs["labels"].tolist()
        assert lengths == parts.points(10, seed=1)[:][1].tolist()
        return {"words": sum(lengths)}
"""


@pytest.mark.parametrize("layout", ["", pytest.param("strategy=ddp", marks=pytest.mark.slow)])
def test_outputs_may_be_text_and_rows_of_unequal_length(here, layout):
    here.write("mine.py", GENERATING)
    task = "task._target_=mine.Task task._partial_=false dataloader.eval_batch_size=3"
    here.run(f"experiment=parts name=a {task} {layout}")
    assert here.result("a")["metrics"]["val/words"] > 0
