"""Rank 0 of many, whose collectives are torch's fake ones and return at once.

Run as a module, this is that rank: python -m tests.benchmarks.many_ranks OVERRIDES.
"""

import os
import statistics
import sys
import time
import tracemalloc

from tests.benchmarks.measuring import row
from tests.lab.lab import note

PARTS = {
    "train_batch": "Planning and reading a step",
    "weighted_means": "Its metrics",
    "save": "A checkpoint",
}


def many_ranks(bench, data, rounds):
    """The model, and each rank's 8 samples a step, are the same at every size."""
    costs = {}
    for ranks in (8, 256, 1024):
        run = (
            "experiment=large data.train._target_=large.Numbers +data.train.size=1000000000 "
            "model=null +model._target_=large.Wide +model.width=2048 optimizer.lr=0 strategy=fsdp "
            f"dataloader.shuffle=shards dataloader.streams={ranks} train.checkpoint_every=2 "
            f"dataloader.batch_size={8 * ranks} train.max_steps={10 * rounds} "
            f"--config-dir {bench.lab}/conf"
        )
        started = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(ranks)}
        for measure in ("ms", "kB"):  # tracing the memory slows Python down
            variables = started | {"LOCAL_WORLD_SIZE": "8", "MEASURE": measure}
            bench.run(run, program=[sys.executable, "-m", __name__], env=variables)
            for part in PARTS:
                found = [each["cost"] for each in bench.notes(part)]
                costs[part, measure, ranks] = statistics.median(found)
                (bench.path / f"{part}.jsonl").unlink()
    for part, measure, ranks in costs:
        if ranks > 8:
            ours, theirs = costs[part, measure, ranks], costs[part, measure, 8]
            row(f"{PARTS[part]}, on one rank of {ranks:,}", ours, "of 8", theirs, measure)


def _measure(owner, name):
    method = getattr(owner, name)

    def measured(*arguments):
        if os.environ["MEASURE"] == "kB":
            tracemalloc.start()
        began = time.perf_counter()
        result = method(*arguments)
        if name == "save":
            arguments[0].wait()
        cost = 1000 * (time.perf_counter() - began)
        if tracemalloc.is_tracing():
            cost = tracemalloc.get_traced_memory()[1] / 1000
            tracemalloc.stop()
        note(name, cost=cost)
        return result

    setattr(owner, name, measured)


def _run_as_rank_0():
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from app import cli
    from app.core.checkpoint.checkpointer import Checkpointer
    from app.runs.monitoring import metrics
    from app.training.data.data_loaders import DataLoaders

    def gather(own, received, *_):  # as if every rank had sent the same
        for each in received:
            each.copy_(own)

    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    dist.gather, new_group = gather, dist.new_group
    dist.new_group = lambda *ranks, **_: new_group(*ranks)
    _measure(DataLoaders, "train_batch")
    _measure(metrics, "weighted_means")
    _measure(Checkpointer, "save")
    sys.exit(cli.main())


if __name__ == "__main__":
    _run_as_rank_0()
