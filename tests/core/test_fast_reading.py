"""Whole batches of a TensorDataset, `__getitems__` and dataloader.cache change no bit."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate, random_split

from app.core.distributed.ranks import Ranks
from app.core.loading.batches import MicroBatch, with_sample_seeds
from app.core.loading.readers.cache import Arena, SampleCache
from app.core.loading.readers.reader import Reader
from app.core.loading.readers.samples import SampleReader
from app.core.loading.readers.tensor_rows import collated_rows
from app.core.loading.workers import send_small_tensors_by_value
from app.errors import Refusal
from tests.by_hand import stopped_after
from tests.harness import metrics_of


def table(*shape, dtype=torch.float32):
    return (100 * torch.rand(20, *shape, generator=torch.Generator().manual_seed(0))).to(dtype)


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * each for each in super().__getitem__(index))


PLAIN = TensorDataset(table(1, 3, 3), table(dtype=torch.int64), table(2, 5).transpose(1, 2))
IN_ONE_GO = {
    "plain": PLAIN,
    "split": random_split(PLAIN, [15, 5])[0],
    "by a tensor": Subset(Subset(PLAIN, torch.arange(19, 0, -1)), range(2, 17)),
    "joined": ConcatDataset([Subset(PLAIN, np.arange(3, 8)), PLAIN, Subset(PLAIN, [1, 1])]),
}
ONE_BY_ONE = {
    "channels last": TensorDataset(table(4, 4, 3).permute(0, 3, 1, 2)),
    "one channel last": TensorDataset(table(4, 4, 1).permute(0, 3, 1, 2)),
    "frames channels last": TensorDataset(table(2, 4, 4, 3).permute(0, 1, 4, 2, 3)),
    "uint16": TensorDataset(table(2, dtype=torch.uint16), table(dtype=torch.uint16)),
    "with gradients": TensorDataset(table(2).requires_grad_()),
    "from the end": Subset(PLAIN, list(range(-15, 0))),
    "a subclass": Subset(Doubled(table(2)), range(20)),
    "two types": ConcatDataset([TensorDataset(table(dtype=torch.half)), TensorDataset(table())]),
}


@pytest.mark.parametrize("name", IN_ONE_GO | ONE_BY_ONE)
def test_rows_of_tensors_are_what_torch_collates(name):
    dataset = (IN_ONE_GO | ONE_BY_ONE)[name]
    for count in (1, 9):
        indices = np.random.default_rng(count).integers(len(dataset), size=count)
        found = Reader(dataset, None)[
            MicroBatch(with_sample_seeds(indices, 0), 0, 0, is_padding=False)
        ]
        expected = default_collate([dataset[index] for index in indices.tolist()])
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
        assert type(found) is list and found[0].requires_grad == expected[0].requires_grad
        assert name in ONE_BY_ONE or collated_rows(dataset, indices) is not None


def test_a_worker_sends_small_tensors_by_value_with_their_strides():
    rows = table(6)
    small = [rows[:, 1:], rows[:, :-1].T, table(dtype=torch.bfloat16), rows > 50, rows[0, 0]]
    batch = [*small, torch.empty(0), torch.rand(2**18)]
    loader = torch.utils.data.DataLoader(
        [batch], None, num_workers=1, worker_init_fn=lambda _: send_small_tensors_by_value()
    )
    (received,) = loader
    torch.testing.assert_close(received, batch, rtol=0, atol=0, check_stride=True)
    assert not any(t.is_shared() for t in received[: len(small)]) and received[-1].is_shared()
    assert received[0].untyped_storage().data_ptr() == received[1].untyped_storage().data_ptr()


def run_on(project, kind, name, more="", status=0):
    """The output, and how often `__getitem__` was called."""
    (project.path / "read.jsonl").write_text("")
    command = f"experiment=large data.train._target_=reading.{kind} name={name} {more}"
    return project.run(command, status), len(project.notes("read"))


@pytest.mark.parametrize(
    ("kind", "reference", "more", "words"),
    [
        ("Batched", "Plain", "", None),
        ("Batched", "Plain", "+data.train.noisy=0", "draw random numbers"),
        ("Batched", "Plain", "+data.train.noisy=1 dataloader.num_workers=1", ""),  # not tried
        ("Relabelled", "RelabelledPlain", "", "overrides only __getitem__"),
        ("Sorting", "Plain", "", "different samples than __getitem__"),
        ("Centred", "Plain", "", "different samples than __getitem__"),
        ("BatchedOwnGenerator", "OwnGenerator", "", "different samples than __getitem__"),
    ],
)
def test_getitems_is_used_where_it_gives_the_same(here, kind, reference, more, words):
    _, alone = run_on(here, reference, "alone", more)
    output, together = run_on(here, kind, "together", more)
    assert here.sha("together") == here.sha("alone")
    assert words in output if words is not None else together < alone / 2


def test_getitems_that_goes_wrong_later_stops_the_run(here):
    here.refused("experiment=large data.train._target_=reading.WrongInFullBatches", "disagree")


VAL = "'+data.val={_target_: reading.Plain, split: val}' objective=val/loss train.epochs=6"


@pytest.mark.parametrize(
    "layout", ["", pytest.param("strategy=ddp dataloader.num_workers=2", marks=pytest.mark.slow)]
)
def test_the_cache_reads_a_sample_once_for_all_ranks_and_workers(here, layout):
    run_on(here, "Plain", "plain", f"{VAL} exact=true")
    _, reads = run_on(here, "Plain", "cached", f"{VAL} exact=true dataloader.cache=true {layout}")
    assert 80 <= reads < 160  # of 480, with the checks and the fingerprint's
    assert here.sha("cached") == here.sha("plain")
    assert metrics_of(here.folder("cached")) == metrics_of(here.folder("plain"))


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("+data.train.noisy=7", "they draw random numbers"),
        ("+data.train.size=99 dataloader.cache_gigabytes=0.000001", "cache is full"),
    ],
)
def test_the_cache_says_where_it_ends(here, more, words):
    run_on(here, "Plain", "plain", more)
    output, _ = run_on(here, "Plain", "a", f"{more} dataloader.cache=true {stopped_after(9)}", 143)
    run_on(here, "Plain", "a", more)
    assert words in output and here.sha("a") == here.sha("plain")


@pytest.mark.parametrize("kind", ["OwnGenerator", "Drifting"])
def test_the_cache_refuses_samples_that_change(here, kind):
    run = f"experiment=large data.train._target_=reading.{kind} dataloader.cache=true"
    here.refused(run, "differs from its copy in the cache")


def cache_of(samples):
    arena = Arena({"train": len(samples)}, 0.001, Ranks())
    cache = SampleCache(SampleReader(samples), arena, 0, 0)
    return cache, lambda: cache.read(with_sample_seeds(np.arange(len(samples)), 0))


@dataclass(slots=True)
class Frames:
    tensors: list
    crop: np.ndarray


class Films:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return Frames([torch.ones(2) * index], np.ones((9, 9, 3))[2:6, 2:6].transpose(2, 0, 1))


def test_the_cache_keeps_objects_and_the_order_of_an_arrays_strides():
    cache, read = cache_of(Films())
    fresh, kept = (np.stack([each.crop for each in read()]) for _ in range(2))
    assert kept.strides == fresh.strides and not cache.why_caching_stopped()


def test_the_cache_leaves_alone_what_pickling_changes_and_checks_every_place():
    marked = torch.ones(2)
    marked.source = "a.png"
    cache, read = cache_of([marked])
    assert [read()[0].source for _ in range(2)] == ["a.png"] * 2
    assert "pickling changes" in cache.why_caching_stopped()
    samples = list(range(64))
    _, read = cache_of(samples)
    read()
    samples[40] = -1
    with pytest.raises(Refusal, match="differs from its copy"):
        for _ in range(32):
            read()


def test_the_cache_keeps_types_and_layouts_and_not_a_views_storage():
    pixels = torch.rand(1000, 4, 4, 3)
    picture = Image.new("RGB", (2, 2), "red")
    samples = [
        (pixels[n].permute(2, 0, 1), pixels[n].bfloat16(), np.float32(n), picture, torch.empty(0))
        for n in range(40)
    ]
    cache = SampleCache(SampleReader(samples), Arena({"train": 40}, 0.00005, Ranks()), 0, 0)
    for _ in range(2):
        found = cache.read(with_sample_seeds(np.arange(40), 0))
    assert not cache.why_caching_stopped() and found[5][0] is not samples[5][0]
    torch.testing.assert_close(found[5][:3], samples[5][:3], rtol=0, atol=0, check_stride=True)
    assert type(found[5][2]) is np.float32 and found[5][3] == picture
