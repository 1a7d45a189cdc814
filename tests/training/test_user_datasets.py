"""Users' datasets and batches: open files, bad samples, helpers, and classes of their own."""

import dataclasses
from collections import Counter, UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from app.core.distributed.ranks import Ranks
from app.core.loading.batches import split_batch, with_sample_seeds
from app.core.loading.loader import Loader
from app.core.loading.readers.reader import Reader
from tests.by_hand import assert_as_by_hand, command
from tests.harness import metrics_of

OPENS_LATE = "experiment=parts data.train._target_=parts.OpensLate name=a"
WORKERS = "dataloader.num_workers=2"
FROM_DATA = (
    "model._target_=app.models.mlp.MLP +model.input_shape=from_data +model.outputs=from_data"
)


@pytest.mark.parametrize(
    "reads_early",
    [
        f"{FROM_DATA} +data.train.kind=hdf5",
        f"{FROM_DATA} +data.train.kind=lmdb",
        "model._target_=parts.Lazy",
        "dataloader.micro_batch_size=auto dataloader.eval_batch_size=auto",
    ],
)
def test_what_is_read_before_the_workers_start_leaves_them_no_handle(here, reads_early):
    """The dataset itself fails on a handle from another process."""
    here.run(f"{OPENS_LATE} {reads_early} {WORKERS}")
    here.run(f"{OPENS_LATE} {reads_early} name=alone")
    assert here.sha("a") == here.sha("alone")


@pytest.mark.slow
def test_nor_does_the_search_for_workers(project):
    project.run(f"{OPENS_LATE} dataloader.num_workers=auto")
    assert project.result("a")["execution"]["num_workers"] > 0
    assert_as_by_hand(project.folder("a"))


def test_a_file_that_the_dataset_has_opened_itself_is_read_apart_by_each_worker(here):
    here.run(f"{OPENS_LATE} +data.train.opens_at_once=true {WORKERS}")
    assert_as_by_hand(here.folder("a"))


FLAWED = "experiment=parts " + " ".join(
    f"++data.{split}._target_=parts.Flawed +data.{split}.split={split}"
    for split in ("train", "val", "test")
)


@pytest.mark.parametrize(
    ("flaw", "layout", "saved"),
    [
        ("train 22", "", 2),
        ("train 22 shape", WORKERS, 2),
        ("val 7", WORKERS, 3),
        ("test 5", "", 6),
        pytest.param(
            "train 22", "strategy=fsdp dataloader.num_workers=1", 2, marks=pytest.mark.slow
        ),
        pytest.param("train 22", "strategy=ddp exact=true", 2, marks=pytest.mark.slow),
        pytest.param("val 7", "strategy=fsdp", 3, marks=pytest.mark.slow),
        pytest.param("test 20", "strategy=ddp", 6, marks=pytest.mark.slow),
    ],
)
def test_a_bad_sample_is_named_and_the_training_so_far_is_saved(here, flaw, layout, saved):
    run = f"{FLAWED} model._target_=parts.Counting train.ema=0.5 {layout}"
    here.run(f"{run} name=whole")
    here.write("flaw", flaw)
    message = here.run(f"{run} name=a", status=1).partition("error: ")[2]
    split, index = flaw.split()[:2]
    assert f" {index} of data.{split} cannot be" in message and len(message.splitlines()) < 8
    assert ("[[6], []] and [[2], []]" if "shape" in flaw else "parts.py") in message
    result = here.result("a")
    assert (result["status"], result["checkpoint"]) == ("failed", f"step-{saved:08}")

    (here.path / "flaw").unlink()
    assert "continuing from" in here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")
    assert metrics_of(here.folder("a")) == metrics_of(here.folder("whole"))


@pytest.mark.slow
def test_the_step_that_meets_one_leaves_a_momentum_copy_as_it_was(project):
    run = f"{command(model='Momentum')} data.train._target_=recipes.Flaky strategy=ddp"
    project.run(f"{run} name=a", status=1, env={"BAD_SAMPLE": "22"})
    project.run(f"{run} name=a")
    assert_as_by_hand(project.folder("a"), model="Momentum")


def read(dataset, collate=None, device="cpu"):
    batch = split_batch(with_sample_seeds(np.arange(3), 0), 3, Ranks(), 0)
    (loaded,) = Loader(Reader(dataset, collate), torch.device(device)).load([batch])
    return next(iter(loaded))[1]


def test_a_whole_batch_that_fails_is_narrowed_down_to_its_sample():
    class Short:
        def get_batch(self, indices, seeds):
            return torch.zeros(2)[indices]

    assert "sample 2 of data.train cannot be read" in str(read(Short()))


@pytest.mark.parametrize(
    ("get_batch", "is_used"),
    [
        (lambda self, split: "whole", False),
        (lambda self, split, batch_size=4: "whole", False),
        (lambda self, indices, seeds: "whole", True),
        (lambda self, idx, sample_seeds: "whole", True),
        (lambda self, indices, _: "whole", True),
    ],
)
def test_a_helper_that_is_called_get_batch_is_left_alone(get_batch, is_used):
    batch = read(type("Helped", (list,), {"get_batch": get_batch})([5, 6, 7]))
    assert batch == "whole" if is_used else batch.tolist() == [5, 6, 7]


class Attributes(dict):
    __getattr__ = dict.get


class Mover:
    def __init__(self, parts):
        self.parts = parts

    def to(self, device):
        return Mover([part.to(device) for part in self.parts])


class MovesInPlace(Mover):
    def to(self, device, non_blocking=False):
        self.parts = [part.to(device, non_blocking=non_blocking) for part in self.parts]


@dataclasses.dataclass
class Fields:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: Attributes(x=x), lambda batch: batch.x),
        (lambda x: Counter(x=x), lambda batch: batch["x"]),
        (lambda x: UserDict(x=x), lambda batch: batch["x"]),
        (lambda x: Mover([x]), lambda batch: batch.parts[0]),
        (lambda x: MovesInPlace([x]), lambda batch: batch.parts[0]),
        (lambda x: [Fields(x), Mover([x])], lambda batch: batch[0].x + batch[1].parts[0]),
        (lambda x: SimpleNamespace(x=x), lambda batch: batch.x),
    ],
)
def test_a_batch_reaches_the_device_and_keeps_its_class(wrap, unwrap):
    batch = read([1.0, 2.0, 3.0], lambda samples: wrap(torch.tensor(samples)), device="meta")
    assert type(batch) is type(wrap(torch.ones(1))) and unwrap(batch).is_meta


@pytest.mark.slow
def test_a_tokenizers_batch_reaches_the_device():
    from transformers import BatchEncoding

    batch = read([1, 2, 3], lambda ids: BatchEncoding({"ids": torch.tensor(ids)}), device="meta")
    assert isinstance(batch, BatchEncoding) and batch.ids.is_meta
