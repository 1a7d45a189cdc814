"""The user's tensors stay on the kind of device that the user put them on."""

import pytest
import torch

from tests.adapters.test_lightning import (  # noqa: F401  # `lit` is a fixture
    MODULES,
    as_overrides,
    assert_as_by_trainer,
    by_trainer,
    lit,
)
from tests.by_hand import stopped_after
from tests.gpu.devices import ONE, TWO, needs, on
from tests.harness import metrics_of
from tests.reference import assert_matches_reference

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]

FOOTPRINT = "+callbacks.footprint._target_=on_gpu.Footprint"
COLLECTING = {"_target_": "lit_habits.Collecting"}


@pytest.mark.parametrize("strategy", ["none", "ddp", "fsdp"])
def test_a_lightning_modules_lists_and_batches_are_where_the_trainer_has_them(project, strategy):
    run = f"experiment=lit {as_overrides(COLLECTING)} {on(strategy)} name=a"
    project.run(f"{run} {stopped_after(6)}", status=143)
    project.run(run)
    assert_as_by_trainer(project, "a", by_trainer(project, COLLECTING))


@pytest.mark.parametrize("module", [COLLECTING, *MODULES.values()], ids=["lists", *MODULES])
def test_a_lightning_module_goes_from_cpu_to_gpus_and_back_in_mid_epoch(project, module):
    run = f"experiment=lit {as_overrides(module)} name=a"
    project.run(f"{run} accelerator=cpu {stopped_after(2)}", status=143)
    output = project.run(f"{run} {on('fsdp')} {stopped_after(10)}", status=143)
    assert "the code has changed" not in output  # the simulator's files are not the user's
    project.run(f"{run} accelerator=cpu")
    assert_as_by_trainer(project, "a", by_trainer(project, module))


def test_a_task_may_hold_a_torchmetrics_metric_under_fsdp(project):
    task = "task=tempered task._target_=on_gpu.WithMetric"
    project.run(f"experiment=plain {task} {on('fsdp')} name=a")
    assert_matches_reference(project.folder("a"), project.result("a"), weighted=False)


@needs(2)
def test_extra_state_reaches_each_ranks_own_gpu_and_survives_a_stop(project):
    run = "experiment=plain model._target_=on_gpu.Centred exact=true dataloader.micro_batch_size=6"
    project.run(f"{run} {ONE} name=whole")
    project.run(f"{run} {TWO} strategy=ddp name=a {stopped_after(4)}", status=143)
    project.run(f"{run} {TWO} strategy=ddp name=a {FOOTPRINT}")
    assert project.sha("a") == project.sha("whole")
    assert {n["rank"]: n["contexts"] for n in project.notes("footprint")} == {0: [0], 1: [1]}
    project.run(f"mode=eval resume=outputs/whole {ONE} name=scored")
    scored, trained = (project.result(name)["metrics"] for name in ("scored", "whole"))
    assert scored["val/loss"] == trained["val/loss"]

    locations = set()
    torch.load(project.folder("a") / "weights.pt", lambda s, where: locations.add(where) or s)
    assert locations == {"cpu"}


def test_a_tasks_attributes_come_back_each_to_its_own_device(project):
    task = "task=tempered task._target_=on_gpu.Remembering"
    run = f"experiment=plain {task} {ONE} cudnn=deterministic goal=max"  # the best step is early
    project.run(f"{run} name=whole")
    project.run(f"{run} name=a {stopped_after(4)}", status=143)
    project.run(f"{run} name=a")
    assert project.sha("a") == project.sha("whole")
    assert metrics_of(project.folder("a")) == metrics_of(project.folder("whole"))
    project.run(f"mode=eval resume=outputs/a {ONE} name=scored")
    scored, trained = (project.result(name)["metrics"] for name in ("scored", "a"))
    assert scored["val/loss"] == trained["val/loss"]


def test_a_splits_outputs_and_metrics_do_not_pile_up_in_pinned_memory(project):
    run = f"experiment=plain task=tempered {ONE} train.max_steps=1 dataloader.eval_batch_size=1"
    run += f" task._target_=on_gpu.ManyOutputs {FOOTPRINT}"
    project.run(f"{run} data.val.size=80 name=small")
    project.run(f"{run} data.val.size=400 name=large")
    small, large = (note["pinned_peak"] for note in project.notes("footprint"))
    assert project.result("large")["metrics"]["val/rows"] == 400
    assert large <= small < 80 * 2**18
