"""Loops of many shapes: a plain loop's weights, and the same bits however they run."""

import signal

import pytest
import torch

from tests.harness import LAB, metrics_of
from tests.lab.scripts.loops import SHAPES, Script
from tests.lab.scripts.plain_session import PlainSession

LOOPS = f"script={LAB}/scripts/loops.py"
NOISY = f"{LOOPS} +args.noisy=true exact=true dataloader.micro_batch_size=3"


def plain_weights(shape):
    session = PlainSession()
    getattr(Script(session), shape)()
    return dict(session.state_dict())


def assert_plain_weights(folder, shape, tolerance=1e-5):
    found = torch.load(folder / "weights.pt")
    torch.testing.assert_close(found, plain_weights(shape), atol=tolerance, rtol=tolerance)


def assert_plain_shapes(project, shapes, run):
    project.run(f"-m {run} +args.shape={','.join(shapes)} name=s")
    for shape in shapes:
        (folder,) = project.folder("s").glob(f"args.shape-{shape}_*")
        assert_plain_weights(folder, shape)


def losses_of(folder):
    rows = metrics_of(folder)
    return [(row["step"], n, row[n]) for row in rows for n in row if n.endswith("/loss")]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_plain_loops_weights_in_any_micro_batches(here, shape):
    for name, size in {"whole": 8, "cut": 3}.items():
        here.run(f"{LOOPS} +args.shape={shape} dataloader.micro_batch_size={size} name={name}")
        assert_plain_weights(here.folder(name), shape)
        assert not here.notices(name)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["strategy=ddp dataloader.micro_batch_size=3", "strategy=fsdp"])
def test_a_plain_loops_weights_on_several_ranks(project, layout):
    assert_plain_shapes(project, SHAPES, f"{LOOPS} {layout}")


@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_bits_and_logs_through_a_stop_at_every_step(here, shape):
    run = f"{NOISY} +args.shape={shape} train.log_every=1"
    here.run(f"{run} name=whole")
    for step in range(1, here.result("whole")["step"]):
        here.run(f"{run} name=stopped train.stop_at={step}")
        assert (here.result("stopped")["status"], here.result("stopped")["step"]) == (
            "paused",
            step,
        )
    here.run(f"{run} name=stopped")
    assert here.sha("stopped") == here.sha("whole")
    assert len(here.notices("stopped")) == (shape == "accumulating_by_hand")  # it has no `epochs`
    assert losses_of(here.folder("stopped")) == losses_of(here.folder("whole"))
    assert here.result("stopped")["best"] == here.result("whole")["best"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_one_hash_through_other_ranks_and_workers(here, shape):
    run = f"{NOISY} +args.shape={shape}"
    here.run(f"{run} name=whole")
    here.run(f"{run} name=moved strategy=ddp devices=3 train.stop_at=2")
    here.run(f"{run} name=moved strategy=fsdp train.stop_at=5")
    here.run(f"{run} name=moved dataloader.num_workers=2")
    assert here.sha("moved") == here.sha("whole")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["none", "ddp", "fsdp"])
def test_the_same_bits_through_a_kill_and_a_signal_without_exact(project, strategy):
    run = f"{LOOPS} +args.noisy=true strategy={strategy} train.checkpoint_every=2"
    project.run(f"{run} name=whole")
    killed = project.start(f"{run} name=a", env={"SIGNAL_AT": "SIGKILL:6"})
    assert killed.wait() != 0 and project.result("a")["status"] != "finished"
    stopped = project.start(f"{run} name=a", env={"SIGNAL_AT": "SIGTERM:7"})
    assert stopped.wait() in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert project.result("a")["status"] == "interrupted"
    assert "continuing from" in project.run(f"{run} name=a")
    assert project.sha("a") == project.sha("whole")


@pytest.mark.parametrize("strategy", ["none", "ddp", "fsdp"])
def test_mixed_precision_needs_no_change_to_the_script(here, strategy):
    here.run(f"{LOOPS} strategy={strategy} precision=bf16-mixed name=a")
    assert_plain_weights(here.folder("a"), SHAPES[0], tolerance=0.02)
    with pytest.raises(AssertionError):
        assert_plain_weights(here.folder("a"), SHAPES[0])


@pytest.mark.slow
def test_compiling_and_recomputing_change_nothing_but_rounding(project):
    run = f"{LOOPS} +args.shape=late_unfreezing"
    project.run(f"{run} compile=true name=compiled")
    project.run(f"{run} strategy=ddp strategy.recompute=true strategy.blocks=[Linear] name=again")
    for name in ("compiled", "again"):
        assert_plain_weights(project.folder(name), "late_unfreezing")


def test_a_finished_run_goes_on_for_more_epochs(here):
    here.run(f"{NOISY} +args.epochs=4 name=long")
    here.run(f"{NOISY} +args.epochs=2 name=short")
    here.run("resume=outputs/short ++args.epochs=4 name=longer")
    assert here.sha("longer") == here.sha("long")
