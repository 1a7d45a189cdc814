"""Every strategy against the full-batch loop of reference.py."""

import pytest
import torch

from tests.lab import lab
from tests.reference import assert_matches_reference, reference


def test_the_reference_has_empty_batches_and_learns():
    weights, losses, _ = reference(weighted=True)
    torch.manual_seed(0)
    assert len(losses) < 9
    assert (weights["last.weight"] - lab.Net().last.weight).abs().max() > 0.02


@pytest.mark.parametrize(
    ("layouts", "count"),
    [
        ("strategy=none", 4),
        ("strategy=ddp,fsdp strategy.force=true devices=2", 8),
        pytest.param(
            "strategy=ddp,fsdp strategy.force=true devices=1,3", 16, marks=pytest.mark.slow
        ),
        pytest.param("strategy=ddp devices=1,2 exact=true", 8, marks=pytest.mark.slow),
    ],
)
def test_layouts_with_uneven_empty_and_weightless_slices(project, layouts, count):
    project.run(
        f"-m experiment=plain name=s {layouts} task.weighted=false,true "
        "dataloader.micro_batch_size=null,2"
    )
    jobs = project.jobs("s")
    assert len(jobs) == count
    for name, result in jobs.items():
        asked = dict(override.split("=") for override in result["overrides"])
        assert result["execution"]["world_size"] == int(asked.get("devices", 1))
        if "strategy.force" in asked:
            assert result["execution"]["backend"] == "fabric"
            assert result["execution"]["strategy"] == asked["strategy"]
        assert_matches_reference(project.folder("s") / name, result, "weighted-true" in name)


@pytest.mark.slow
def test_half_precision_with_huge_weights_skips_no_step(project):
    project.run(
        "-m experiment=plain name=s strategy=auto,ddp,fsdp precision=16-mixed,bf16-mixed "
        "task.weighted=true +task.boost=4096 dataloader.micro_batch_size=6 seed=0"
    )
    jobs = project.jobs("s")
    for name, result in jobs.items():
        assert result["execution"]["precision"] in name
    # Loss scaling may skip a step as it would in any loop, but it must do so on every layout.
    for precision, tolerance in [("16-mixed", 2e-3), ("bf16-mixed", 2e-2)]:
        plain, *others = (
            torch.load(project.folder("s") / f"precision-{precision}_strategy-{s}" / "weights.pt")
            for s in ("auto", "ddp", "fsdp")
        )
        for weights in others:
            torch.testing.assert_close(weights, plain, atol=tolerance, rtol=0)
    checkpoint = project.folder("s") / "precision-16-mixed_strategy-fsdp/checkpoints/step-00000009"
    assert torch.load(checkpoint / "state.pt")["scaler"]["scale"] >= 2**13
    name = "precision-bf16-mixed_strategy-fsdp"
    assert_matches_reference(project.folder("s") / name, jobs[name], True, tolerance=2e-2)


def test_a_weightless_slice_of_nan_leaves_the_buffers_alone(here):
    here.run(
        "experiment=plain name=a task.weighted=true model.norm=true dataloader.micro_batch_size=3"
    )
    assert all(t.isfinite().all() for t in torch.load(here.folder("a") / "weights.pt").values())


def test_a_task_may_return_early_from_a_weightless_slice(project):
    project.run(
        "-m experiment=plain name=s strategy=auto,ddp task.weighted=true +task.early_return=true "
        "dataloader.micro_batch_size=2"
    )
    for name, result in project.jobs("s").items():
        assert_matches_reference(project.folder("s") / name, result, weighted=True)


@pytest.mark.slow
def test_a_pinned_micro_batch_pins_dropout_batch_norm_and_a_tasks_state(project):
    project.run(
        "-m experiment=noisy name=s optimizer=sgd task=tempered strategy=ddp,fsdp devices=1,3 "
        "dataloader.micro_batch_size=4"
    )
    jobs = project.jobs("s")
    plain = torch.load(project.folder("s") / "devices-1_strategy-ddp" / "weights.pt")
    assert plain["blocks.0.1.num_batches_tracked"] == 16  # once a step
    for name, result in jobs.items():
        weights = torch.load(project.folder("s") / name / "weights.pt")
        torch.testing.assert_close(weights, plain, atol=1e-4, rtol=1e-4)
        expected = jobs["devices-1_strategy-ddp"]["metrics"]
        assert result["metrics"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "switch"), [("cnn", "channels_last"), ("mlp", "compile")])
def test_channels_last_and_compile_act_and_change_only_rounding(project, model, switch):
    project.run(
        "-m name=s optimizer=sgd train.max_steps=3 dataloader.micro_batch_size=32 task=fit "
        "task._target_=lab.switches ~task.weighted debug.eval_batches=1 strategy=auto,ddp,fsdp "
        f"model={model} {switch}=false,true"
    )
    for name, result in project.jobs("s").items():
        is_on, metrics = "-true" in name, result["metrics"]
        assert metrics[f"train/{switch}"] == metrics[f"val/{switch}"] == is_on
        assert metrics["train/filters_last"] == (is_on and model == "cnn" and "fsdp" not in name)
    expected, *others = map(torch.load, sorted(project.path.glob("outputs/s/*/weights.pt")))
    assert len(others) == 5
    for weights in others:
        torch.testing.assert_close(weights, expected, atol=1e-3, rtol=1e-3)


def test_a_run_whose_result_follows_the_devices_says_so_once(project):
    run = "-m experiment=noisy strategy=ddp train.max_steps=1"
    output = project.run(f"{run} name=s dataloader.micro_batch_size=null,4 exact=false,true")
    assert output.count("so the result depends on the number of devices; batch_norm=global") == 1
    assert output.count("dropout draws other masks on another number of devices") == 1
    assert project.result("s/dataloader.micro_batch_size-null_exact-false")["notices"]
    assert "depends" not in project.run(f"{run} model.norm=false model.dropout=0")
