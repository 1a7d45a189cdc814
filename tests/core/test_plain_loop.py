"""The engine trains a model by itself, in a loop that a user could have written."""

import sys

import pytest
import torch
from torch.nn.functional import cross_entropy

from app.core.checkpoint.stored import Checkpoint
from app.core.distributed.base import Runtime
from app.core.distributed.placement import Placement, RuntimeOptions
from app.core.distributed.ranks import Ranks
from app.core.loading.readers.reader import one_thread
from tests.core import plain_loop
from tests.harness import finish

PLAIN_LOOP = [sys.executable, "-m", plain_loop.__name__]


def last_weights(folder):
    return dict(Checkpoint(folder / f"step-{plain_loop.STEPS:08d}").state_of("model"))


@pytest.mark.parametrize("exact", [False, True])
def test_micro_batches_train_as_whole_batches_do(tmp_path, exact):
    runtime = Runtime(Placement(), Ranks(), RuntimeOptions(exact=exact))
    plain_loop.train(tmp_path, runtime, is_noisy=False)

    model, dataset = plain_loop.build(is_noisy=False)
    optimizer, scheduler = plain_loop.build_optimizer(model)
    batches = list(torch.utils.data.DataLoader(dataset, plain_loop.BATCH_SIZE)) * 3
    for inputs, labels in batches[: plain_loop.STEPS]:
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(last_weights(tmp_path), dict(model.state_dict()))


@pytest.mark.slow
def test_two_ranks_stop_under_ddp_and_continue_under_fsdp_with_the_bits_of_one(project):
    with one_thread():
        runtime = Runtime(Placement(), Ranks(), RuntimeOptions(exact=True))
        plain_loop.train(project.path / "one", runtime)

    (project.path / "two").mkdir()
    for last_step, strategy in [(4, "ddp"), (plain_loop.STEPS, "fsdp")]:
        ranks = [
            project.start(f"two {last_step} {strategy} {rank} 2", PLAIN_LOOP) for rank in (0, 1)
        ]
        for process in ranks:
            imported = finish(process).split()
            assert "hydra" not in imported
            assert {name for name in imported if name.startswith("app.")} == {
                "app.core",
                "app.errors",
            }
    assert (project.path / "two/step-00000007/shard-1.pt").exists()
    one, two = (last_weights(project.path / name) for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=0, rtol=0)


@pytest.mark.slow
def test_a_sample_that_one_rank_cannot_read_stops_both(project):
    ranks = [
        project.start(f"{project.path} 3 ddp {rank} 2", PLAIN_LOOP, env={"UNREADABLE": "20"})
        for rank in (0, 1)
    ]
    for process in ranks:
        output = finish(process, status=1)
        assert "sample 20 of data.train cannot be read" in output
        assert "this file is damaged" in output
