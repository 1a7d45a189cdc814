"""The notice that training samples are also scored."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from app.config.schema import Config
from app.core.loading.readers.reader import Reader
from app.core.notices import Notices
from app.training.data.overlap import warn_of_overlap
from tests.lab.changing import table


def rows(seed=0):
    return TensorDataset(table(40, seed)[0], torch.arange(40) % 2)


class Photos(Dataset):
    def __init__(self, transform, seed=0):
        self.pixels, self.labels, self.transform = table(40, seed)[0], list(range(40)), transform

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.transform(self.pixels[index]), self.labels[index]


class Flipped(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return -self.inner[index][0]


class Noise(Dataset):
    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        return torch.randn(2)


def notices_for(train, sampler=None, **scored):
    readers = {key: Reader(each, None, key) for key, each in ({"train": train} | scored).items()}
    splits = SimpleNamespace(
        readers=readers, is_iterable=False, sampler=sampler, batch_sampler=None
    )
    warn_of_overlap(splits, Config(), notices := Notices())
    return notices.texts


ROWS, NOISE, FIRST, LAST = rows(), Noise(), list(range(29, -1, -1)), torch.arange(23, 40)
OVERLAPPING = {
    "one dataset": (Subset(ROWS, FIRST), Subset(ROWS, LAST)),
    "two copies": (Subset(rows(), FIRST), Subset(rows(), LAST)),
    "two transforms": (Subset(Photos(torch.neg), FIRST), Subset(Photos(torch.abs), LAST)),
    "wrapped": (Flipped(Subset(rows(), FIRST)), Subset(rows(), LAST)),
    "joined": (
        ConcatDataset([rows(1), Subset(Subset(ROWS, range(39, -1, -1)), range(10, 40))]),
        Subset(ConcatDataset([rows(2), ROWS]), LAST + 40),
    ),
}
APART = {
    "disjoint": (Subset(rows(), FIRST), Subset(rows(), range(30, 40))),
    "other datasets": (Subset(rows(1), FIRST), Subset(rows(2), FIRST)),
    "the same labels": (Subset(Photos(torch.abs), FIRST), Subset(Photos(torch.abs, 1), FIRST)),
    "duplicates": (Subset([0, 1] * 20, FIRST), Subset([0, 1] * 20, FIRST)),
    "drawn": (Subset(Noise(), FIRST), Subset(Noise(), FIRST)),
    "huge": (Subset(NOISE, range(10**11)), Subset(NOISE, range(10**11, 10**12))),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_shared_samples_are_counted(name):
    train, test = OVERLAPPING[name]
    (notice,) = notices_for(train, test=test)
    assert "7 of the 17 samples of data.test" in notice


@pytest.mark.parametrize("name", APART)
def test_sets_that_share_no_sample_get_no_notice(name):
    assert not notices_for(APART[name][0], val=APART[name][1])


def test_the_count_for_a_huge_set_is_an_estimate():
    (notice,) = notices_for(NOISE, val=Subset(NOISE, range(10**9)))
    assert "about 1,000,000,000 of" in notice


def test_only_what_the_sampler_draws_is_trained_on():
    assert not notices_for(ROWS, lambda *_: range(23), val=Subset(ROWS, LAST))
    assert "7 of" in notices_for(ROWS, lambda *_: FIRST, val=Subset(ROWS, LAST))[0]


def test_two_random_splits_get_one_notice_unless_the_run_overfits(here):
    parts = " ".join(
        f"'data.{split}={{_target_: changing.part_of_split, part: {part}}}'"
        for split, part in [("train", 0), ("val", 1)]
    )
    run = f"experiment=changing ~data._target_ {parts.replace('data.', '+data.')} train.epochs=1"
    assert here.run(run).count("samples of data.val, so those scores are too good") == 1
    assert "overlaps" not in here.run(f"{run} debug.overfit=true")
