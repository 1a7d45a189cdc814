"""dataloader.shuffle=shards."""

import itertools
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.core.loading.batches import split_batch
from app.core.loading.order.shards import ShardEpochs, shuffled
from tests.by_hand import stopped_after


class Sharded:
    def __init__(self, shard_sizes):
        self.shard_sizes = shard_sizes

    def __len__(self):
        return sum(self.shard_sizes)


def epochs_of(dataset, batch_size=64, streams=8, shuffle_window=4, drop_last=False):
    return ShardEpochs(dataset, batch_size, 0, streams, shuffle_window, drop_last)


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=30).filter(any),
    st.integers(1, 50),
    st.integers(1, 12),
    st.integers(1, 5),
    st.integers(1, 5),
)
def test_each_sample_comes_once_whoever_reads_it(sizes, batch_size, streams, window, world):
    epochs = epochs_of(
        Sharded(sizes), batch_size=batch_size, streams=streams, shuffle_window=window
    )
    batches = [batch[:] for batch in epochs.rest_of_epoch(epochs.first_step(3))]
    assert sorted(index for batch in batches for index in batch.indices) == list(range(sum(sizes)))
    assert {len(batch) for batch in batches[:-1]} <= {batch_size}
    for step, whole in list(enumerate(batches, epochs.first_step(3)))[::7]:
        reached = next(epochs.rest_of_epoch(step))
        parts = [
            micro_batch.samples
            for rank in range(world)
            for micro_batch in split_batch(
                reached, 3, SimpleNamespace(rank=rank, size=world), 0
            ).micro_batches
            if not micro_batch.is_padding
        ]
        assert np.array_equal(np.concatenate([part.indices for part in parts]), whole.indices)
        assert np.array_equal(np.concatenate([part.seeds for part in parts]), whole.seeds)


def test_a_stream_stays_within_its_window_and_mixes_it():
    epochs = epochs_of(Sharded([1000] * 40), batch_size=20, streams=4, shuffle_window=2)
    first, second = (
        np.stack([batch[:].indices for batch in epochs.rest_of_epoch(epochs.first_step(epoch))])
        for epoch in (0, 1)
    )
    for stream in np.split(first, 4, axis=1):
        for window in np.split(stream.ravel(), 5):
            assert len(set(window // 1000)) == 2 == len(set(window[:30] // 1000))
            assert abs(np.corrcoef(window % 1000, np.arange(2000))[0, 1]) < 0.1
    assert set(first[0] // 1000) != set(second[0] // 1000)


def test_the_order_is_that_of_stored_runs():
    batch = next(epochs_of(Sharded([100] * 30), batch_size=4, streams=2).rest_of_epoch(800))[:]
    assert (
        batch.indices.tolist() == [1706, 1789, 863, 224] and batch.seeds[0] == 2117013069051207516
    )


def test_each_place_of_a_small_window_is_equally_likely():
    keys = np.arange(6000, dtype=np.uint64)
    found = np.stack([shuffled(np.full(6000, n), np.full(6000, 3), keys) for n in range(3)], axis=1)
    orders, counts = np.unique(found, axis=0, return_counts=True)
    assert orders.tolist() == list(map(list, itertools.permutations(range(3))))
    assert counts.min() > 850


@pytest.mark.parametrize("dataset", [range(10**10), Sharded([10**9] * 10)])
def test_ten_billion_samples_need_no_list(dataset):
    tracemalloc.start()
    batch = next(epochs_of(dataset).rest_of_epoch(10**8))[:]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and len(set(batch.indices)) == 64 and batch.indices.max() > 2**32


RUN = "experiment=large data.train._target_=large.Numbers dataloader.shuffle=shards"


@pytest.mark.slow
def test_the_same_bits_through_a_stop_on_other_ranks_and_workers(here):
    run = f"{RUN} +data.train.size=61 +data.train.shard=7 exact=true dataloader.streams=6"
    here.run(f"{run} name=whole")
    seen = [n for note in here.notes("passes") if note["training"] for n in note["indices"]]
    assert [sorted(seen[n : n + 61]) for n in (0, 61, 122)] == [list(range(61))] * 3
    stopped = f"{run} name=a strategy=fsdp devices=3 {stopped_after(11)}"
    assert "is not a multiple of the 4 micro-batches" in here.run(stopped, status=143)
    here.run(f"{run} name=a dataloader.num_workers=2")
    assert here.sha("a") == here.sha("whole")
    here.refused(f"{run} name=a dataloader.shuffle_window=2", "shuffle_window: 4 -> 2")


def test_what_cannot_work_is_refused(here):
    huge = "+data.train.size=1000000000000 train.max_steps=2"
    here.run(f"{RUN} {huge} +data.train.shard=1000000000")
    here.refused(f"{RUN} {huge} dataloader.shuffle=samples", "dataloader.shuffle=shards")
    here.refused(
        f"{RUN} +data.train.size=9 '+data.sampler={{_target_: lab.rotated, _partial_: true}}'",
        "Leave out dataloader.shuffle=shards",
    )
