"""Properties of how batches are cut, and of the order in which exact mode adds."""

import multiprocessing
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from app.core.distributed.ranks import Ranks
from app.core.gradients.tree_reduce import TreeSum, spans_of, sum_spans
from app.core.loading.batches import micro_batch_indices, split_batch, with_sample_seeds
from app.core.loading.loader import Loader
from app.core.loading.order.epochs import ListedEpochs
from app.core.loading.readers.reader import Reader
from app.core.seeding import seed_host
from tests.lab import lab

counts = st.integers(1, 70)
worlds = st.integers(1, 9)


def shares_of(size, most, world):
    batch = with_sample_seeds(np.arange(size), 0)
    return [split_batch(batch, most, SimpleNamespace(rank=r, size=world), 7) for r in range(world)]


def counted(shares):
    return [m for share in shares for m in share.micro_batches if not m.is_padding]


@given(counts, counts, worlds)
def test_every_sample_counts_once_in_even_pieces(size, most, world):
    pieces = counted(shares_of(size, most, world))
    assert [index for m in pieces for index in m.samples.indices] == list(range(size))
    lengths = [len(m.samples) for m in pieces]
    assert max(lengths) <= most and max(lengths) - min(lengths) <= 1
    assert min(lengths) > 1 or size == 1 or most <= 2


@given(counts, counts, worlds)
def test_ranks_run_equally_many_passes_and_no_more_than_needed(size, most, world):
    shares = shares_of(size, most, world)
    (passes,) = {len(share.micro_batches) for share in shares}
    assert (passes - 1) * world < len(counted(shares)) <= passes * world
    assert not any(m.is_padding for m in shares[0].micro_batches)


@given(counts, counts, worlds)
def test_pieces_and_their_seeds_do_not_depend_on_the_ranks(size, most, world):
    def described(pieces):
        return [(m.index, m.seed, m.samples.seeds.tolist()) for m in pieces]

    pieces = counted(shares_of(size, most, world))
    assert described(pieces) == described(counted(shares_of(size, most, 1)))
    assert len({m.seed for m in pieces}) == len(pieces)


@given(counts, counts, st.booleans(), st.integers(0, 10**9))
def test_any_step_is_reached_without_those_before(length, size, drop_last, step):
    size = min(size, length) if drop_last else size
    epochs = ListedEpochs(range(length), size, 0, None, drop_last)
    epoch = [b.indices.tolist() for b in epochs.rest_of_epoch(step - step % epochs.first_step(1))]
    rest = [b.indices.tolist() for b in epochs.rest_of_epoch(step)]
    assert rest == epoch[step % epochs.first_step(1) :]
    seen = [index for batch in epoch for index in batch]
    assert len(set(seen)) == len(seen) == (length - length % size if drop_last else length)


@given(counts, counts)
def test_order_and_augmentation_do_not_depend_on_the_batch_size(a, b):
    def epoch(size, number):
        epochs = ListedEpochs(range(50), size, 0, None)
        batches = list(epochs.rest_of_epoch(number * epochs.first_step(1)))
        return [pair for b in batches for pair in zip(b.indices, b.seeds, strict=True)]

    assert epoch(a, 1) == epoch(b, 1) != epoch(b, 2)


@given(counts, worlds)
def test_exact_mode_adds_along_one_pairwise_tree_on_any_number_of_ranks(pieces, world):
    rows = torch.randn(pieces, 32, generator=torch.Generator().manual_seed(pieces))
    level = list(rows)
    while len(level) > 1:
        level = [sum(level[i + 1 : i + 2], level[i]) for i in range(0, len(level), 2)]

    whole = TreeSum()
    for rank in range(world):
        own = TreeSum()
        for place in micro_batch_indices(rank, world, pieces):
            own.push(place, 1, rows[place].clone())
        for subtree in own.stack:
            whole.push(*subtree)
        places = micro_batch_indices(rank, world, pieces)
        assert spans_of(places) == [(first, count) for first, count, _ in own.stack]
        sums = sum_spans(rows[places.start : places.stop], places)
        assert len(sums) == len(own.stack)
    assert torch.equal(whole.total(), level[0])


def test_a_dataset_that_seldom_draws_from_numpy_gets_each_samples_own_draws():
    dataset, samples = lab.Rarely(200, noise=1), with_sample_seeds(np.arange(200), 0)
    expected = []
    for index, seed in zip(samples.indices, samples.seeds.tolist(), strict=True):
        seed_host(seed)
        expected.append(dataset[index]["draw"])
    assert expected[3] == 0 and 3 < np.count_nonzero(expected) < 30
    reader = Reader(dataset, lambda read: [sample["draw"] for sample in read])
    assert [
        draw for m in split_batch(samples, 4, Ranks(), 0).micro_batches for draw in reader[m]
    ] == expected


def test_torch_and_numpy_draw_different_streams_from_one_seed():
    for seed in (0, 1, 2**40):
        seed_host(seed)
        low_bits = set((torch.randint(2**16, (50,))).tolist())
        assert len(low_bits & set(np.random.randint(2**16, size=50).tolist())) < 5


def test_closing_stops_the_workers_while_a_batch_is_still_held():
    reader = Reader(torch.utils.data.TensorDataset(torch.arange(8)), None, "train")
    loader = Loader(reader, torch.device("cpu"), num_workers=2)
    others = set(multiprocessing.active_children())
    held = next(loader.load([split_batch(with_sample_seeds(np.arange(8), 0), 1, Ranks(), 0)]))
    assert next(iter(held.inputs))[0] == 0 and len(multiprocessing.active_children()) > len(others)
    loader.close()
    assert set(multiprocessing.active_children()) <= others
