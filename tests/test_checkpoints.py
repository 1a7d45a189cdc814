"""The checkpointer, with parts that it has never heard of."""

from types import SimpleNamespace

import pytest
import torch

from app.checkpoints.checkpointer import Checkpointer
from app.checkpoints.stored import Checkpoint
from app.config.schema import Config
from app.runtime.placement import Placement
from app.runtime.plain import Runtime
from app.runtime.ranks import Ranks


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
    runtime = Runtime(Config(), Placement("none", 1, 1, []), Ranks())
    job = SimpleNamespace(folder=folder, config=Config(), portable=Config(), lock_inode=None)
    names = []
    Checkpointer(parts, job, runtime).save(7, {}, names.append)
    assert names == ["step-00000007"]
    return Checkpoint(folder / "checkpoints/step-00000007")


def test_any_part_with_a_state_dict_is_saved_and_loaded(tmp_path):
    first, loaded, new = (torch.nn.Linear(2, 2) for _ in range(3))
    as_built = new.weight.clone()
    saved(tmp_path, {"novel": first}).load({"novel": loaded, "added since": new})
    assert torch.equal(loaded.weight, first.weight) and torch.equal(new.weight, as_built)
