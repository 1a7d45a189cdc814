"""What real Lightning projects use, on GPUs."""

import pytest

from tests.adapters.test_lightning import assert_as_by_trainer, lit  # noqa: F401
from tests.adapters.test_lightning_projects import oracle_and_command
from tests.gpu.devices import on

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(
    ("case", "strategy"),
    [
        ("callbacks", "fsdp"),
        ("gradient hooks", "ddp"),
        ("modes and transfer", "none"),
        ("manual", "ddp"),
    ],
)
def test_it_agrees_with_the_trainer_through_a_stop(project, case, strategy):
    expected, run = oracle_and_command(project, case)
    run += f" {on(strategy)} name=a train.log_every=1"
    project.run(f"{run} train.stop_at=5")
    project.run(run)
    assert_as_by_trainer(project, "a", expected)


def test_manual_optimization_in_half_precision_keeps_its_bits_through_a_stop(project):
    run = f"{oracle_and_command(project, 'manual')[1]} {on('ddp')} precision=16-mixed"
    project.run(f"{run} name=whole")
    project.run(f"{run} name=a train.stop_at=5")
    project.run(f"{run} name=a")
    assert project.sha("a") == project.sha("whole")
    scores = project.result("a")["metrics"]
    assert scores["val_loss"] < 1.1
