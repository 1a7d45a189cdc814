"""Plateau schedulers, gradients in validation and a subclass of the task, against the Trainer."""

import contextlib
import importlib

import pytest
import torch

from tests.by_hand import stopped_after
from tests.harness import LAB, metrics_of

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def fitted(here, monkeypatch):
    """A function that fits a module of lit_unusual.py with the Trainer, in epochs of four steps."""
    import lightning

    monkeypatch.syspath_prepend(LAB)

    def fit(name, settings, epochs, **arguments):
        torch.manual_seed(0)
        module = getattr(importlib.import_module("lit_unusual"), name)(**settings)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            num_sanity_val_steps=0,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            logger=False,
            **arguments,
        )
        with contextlib.chdir(here.path):
            trainer.fit(module, importlib.import_module("lit").Points())
        return trainer

    return fit


def assert_same_weights(folder, trainer):
    expected = dict(trainer.model.state_dict())
    torch.testing.assert_close(torch.load(folder / "weights.pt"), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(
    ("settings", "every"),
    [
        ({"frequency": 2}, 8),
        ({}, 2),
        ({"strict": False}, 8),
        ({"monitor": "train_loss", "threshold": 0.15}, 12),
        ({"interval": "step", "frequency": 2}, 2),
        ({"interval": "step", "frequency": 3, "monitor": "train_loss", "threshold": 0.4}, 4),
    ],
    ids=str,
)
def test_a_plateau_acts_when_the_trainers_does(here, fitted, settings, every):
    when = {"check_val_every_n_epoch": every // 4} if every > 4 else {"val_check_interval": every}
    trainer = fitted("Waiting", settings, 6, **when)
    run = "experiment=lit model._target_=lit_unusual.Waiting train.epochs=6 name=a "
    run += " ".join(f"+model.{key}={value}" for key, value in settings.items())
    here.run(f"{run} train.validate_every={every} {stopped_after(16)}", status=143)
    here.run(f"{run} train.validate_every={every}")
    assert_same_weights(here.folder("a"), trainer)
    assert len({row["train/lr"] for row in metrics_of(here.folder("a")) if "train/lr" in row}) > 1


def test_the_last_validation_of_a_short_run_does_not_reach_the_plateau(here):
    run = "experiment=lit model._target_=lit_unusual.Waiting +model.threshold=0.1 train.epochs=4"
    here.run(f"{run} name=whole train.validate_every=3")
    here.run(f"{run} name=a train.validate_every=3 train.max_steps=8")
    here.run(f"{run} name=a train.validate_every=3")
    assert here.sha("a") == here.sha("whole")


def test_gradients_in_validation_under_a_subclass_of_the_task(here, fitted):
    trainer = fitted("Salient", {}, 3)
    run = "experiment=lit model._target_=lit_unusual.Salient task._target_=lit_unusual.Announcing"
    here.refused(f"{run} optimizer.lr=0.1", "optimizer.lr=0.1", "configure_optimizers")
    here.run(f"{run} name=a objective=val_saliency goal=max")
    assert_same_weights(here.folder("a"), trainer)
    metrics = here.result("a")["metrics"]
    assert metrics["val_saliency"] == pytest.approx(float(trainer.callback_metrics["val_saliency"]))
    assert metrics["announced"] == 2 and "train_loss_epoch" in metrics
    assert torch.is_grad_enabled()
