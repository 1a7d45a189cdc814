"""The checkpointer: parts that it has never heard of, frozen weights, and writing meanwhile."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from app.core.checkpoint.checkpointer import Checkpointer
from app.core.checkpoint.stored import Checkpoint
from app.core.checkpoint.writing import Destination
from app.core.distributed.base import Runtime, rows_of_shard
from app.core.distributed.placement import Placement, RuntimeOptions
from app.core.distributed.ranks import Ranks
from tests.by_hand import stopped_after


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, state):
        self.value = state


@pytest.mark.parametrize("value", [0, False, [], torch.zeros(3), {"a": (1, "b")}])
def test_a_state_of_any_plain_form_comes_back(tmp_path, value):
    loaded = Holder("as built")
    saved(tmp_path, {"part": Holder(value)}).load({"part": loaded})
    assert repr(loaded.value) == repr(value)


def saved(folder, parts):
    runtime = Runtime(Placement(), Ranks(), RuntimeOptions())
    names = []
    Checkpointer(parts, Destination(folder / "checkpoints"), runtime).save(
        7, on_commit=names.append
    )
    assert names == ["step-00000007"]
    return Checkpoint(folder / "checkpoints/step-00000007")


def test_any_part_with_a_state_dict_is_saved_and_loaded(tmp_path):
    first, loaded, new = (torch.nn.Linear(2, 2) for _ in range(3))
    as_built = new.weight.clone()
    saved(tmp_path, {"novel": first}).load({"novel": loaded, "added since": new})
    assert torch.equal(loaded.weight, first.weight) and torch.equal(new.weight, as_built)


WIDE = "experiment=noisy model=null +model._target_=large.Wide ~model.dropout ~model.norm"
FROZEN = f"{WIDE} +model.frozen=true +model.layers=2 +model.width=256 train.validate_every=1"


@pytest.mark.slow
def test_frozen_weights_are_written_once_a_run(here):
    run = f"{FROZEN} exact=true train.checkpoint_every=1 train.keep_every=1 train.max_steps=6"
    here.run(f"{run} name=whole")
    here.run(f"{run} name=a strategy=fsdp devices=3 {stopped_after(2)}", status=143)
    here.run(f"{run} name=a {stopped_after(4)}", status=143)
    best = torch.load(here.folder("a") / "best.pt")
    (here.folder("a") / "best.pt").unlink()
    here.run(f"{run} name=a train.stop_at=4")
    torch.testing.assert_close(torch.load(here.folder("a") / "best.pt"), best, atol=0, rtol=0)
    here.run(f"{run} name=a strategy=fsdp")
    assert here.sha("a") == here.sha("whole")
    for name in ("a", "whole"):
        files = [path.stat() for path in here.folder(name).glob("checkpoints/*/*")]
        assert 1 < sum({f.st_ino: f.st_size for f in files}.values()) / (2 * 4 * 256**2) < 2


def test_a_frozen_weight_that_a_hook_changes_is_saved_again(here):
    run = f"{FROZEN} task=null +task._target_=large.RollsTheBase train.checkpoint_every=1"
    here.run(f"{run} name=whole train.max_steps=6")
    here.run(f"{run} name=a train.max_steps=6 {stopped_after(4)}", status=143)
    here.run(f"{run} name=a train.max_steps=6")
    assert here.sha("a") == here.sha("whole")


@pytest.mark.parametrize(("stored", "now"), [(4, 4), (3, 2), (2, 5)])
def test_a_rank_reads_only_the_files_with_its_rows(tmp_path, stored, now):
    whole = torch.arange(18.0).view(9, 2)
    torch.save(
        {"whole": {}, "shapes": {"average/a": [9, 2]}, "shards": stored}, tmp_path / "state.pt"
    )
    for rank, expected in enumerate([*whole.chunk(now), whole[:0]][:now]):
        for number, rows in enumerate([*whole.chunk(stored), whole[:0]][:stored]):
            is_needed = torch.isin(rows, expected).any() or not len(expected)
            torch.save({"average/a": rows if is_needed else None}, tmp_path / f"shard-{number}.pt")
        runtime = SimpleNamespace(
            own_rows=partial(rows_of_shard, shard=rank, shards=now),
            from_own_rows=lambda rows, shape: rows,
        )
        assert torch.equal(Checkpoint(tmp_path, runtime).state_of("average")["a"], expected)


@pytest.mark.slow
def test_training_goes_on_beside_the_writing_and_a_kill_then_loses_nothing_whole(project):
    run = f"{WIDE} exact=true optimizer.lr=0.0001 train.max_steps=7 dataloader.batch_size=4"
    project.run(f"{run} name=whole")
    slow = "train.checkpoint_every=2 +callbacks.slow._target_=large.SlowToWrite"
    process = project.start(f"{run} name=a strategy=fsdp {slow}")
    project.wait_for_step("a", 6, process)
    assert project.result("a")["checkpoint"] == "step-00000002"
    assert list(project.folder("a").glob("checkpoints/.partial-*"))
    project.clean_up()
    assert "continuing from checkpoint step-00000002" in project.run(f"{run} name=a")
    assert project.sha("a") == project.sha("whole")
