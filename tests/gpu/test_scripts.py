"""A script's own loop on GPUs."""

import pytest

from tests.gpu.devices import ONE, on
from tests.lab.scripts.loops import SHAPES
from tests.scripts.test_loops import LOOPS, NOISY, assert_plain_shapes

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# Between them, these bring each kind of tensor to the script or into a checkpoint.
SOME_SHAPES = ["without_epochs", "hard_examples", "weighted_and_carried", "accumulating_by_hand"]


@pytest.mark.parametrize("strategy", ["none", "ddp", "fsdp"])
def test_a_plain_loops_weights(project, strategy):
    shapes = SHAPES if strategy == "none" else [*SOME_SHAPES, "mean_teacher", "two_phases"]
    assert_plain_shapes(project, shapes, f"{LOOPS} {on(strategy)} dataloader.micro_batch_size=3")


def test_one_hash_in_half_precision_through_stops_and_strategies(project):
    shapes = ",".join([*SOME_SHAPES, "best_weights_restored"])
    run = f"-m {NOISY} precision=16-mixed +args.shape={shapes}"
    project.run(f"{run} {ONE} name=whole")
    project.run(f"{run} {on('ddp')} name=moved train.stop_at=1")
    project.run(f"{run} {on('fsdp')} name=moved train.stop_at=5")
    project.run(f"{run} {ONE} name=moved")
    whole, moved = (
        [j["weights_sha256"] for j in project.jobs(n).values()] for n in ("whole", "moved")
    )
    assert moved == whole
