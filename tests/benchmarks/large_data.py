"""dataloader.shuffle=shards, and the datasets that read shards."""

import gc
import itertools
import statistics
import time

import numpy as np
import psutil
import torch
from hydra.utils import instantiate

from app.training.state import TrainState
from tests.benchmarks import peers, shard_data
from tests.benchmarks.measuring import medians, row
from tests.benchmarks.throughput import compare, peer, samerun
from tests.benchmarks.turns import race
from tests.lab.lab import note

FORMATS = {
    "Parquet": ("parquet", "_target_: app.data.parquet.Parquet"),
    "tar": ("tar", "_target_: app.data.tar.Tar"),
    "token": ("bin", "_target_: app.data.tokens.Tokens, dtype: uint8, context: 4096"),
}


class SkipsAhead:
    """A callback that makes a checkpoint of a step which no benchmark could wait for."""

    def __init__(self, step):
        self._step = step

    def on_start(self, run):
        (state,) = (each for each in gc.get_objects() if type(each) is TrainState)
        state.step = self._step


def ten_billion(bench, data, rounds):
    """The whole command that takes one step. The order's shards are blocks of 16,384 samples."""
    sizes = {"small": 10**4, "huge": 10**10}
    run = "experiment=large data.train._target_=large.Numbers dataloader.shuffle=shards"

    def measure(number):
        figures = {}
        for name, size in sizes.items():
            own, late = f"{run} +data.train.size={size} train.epochs=9", size // 8 * 5 // 3
            skips = f"+callbacks.skip={{_target_:{__name__}.SkipsAhead,step:{late}}}"
            bench.run(f"{own} name=late-{name}{number} train.stop_at={late + 1} '{skips}'")
            for what, command in [
                ("first", f"{own} name=first-{name}{number} train.stop_at=1"),
                ("late", f"{own} name=late-{name}{number} train.stop_at={late + 2}"),
            ]:
                figures[what, name], peak = bench.seconds_and_peak(command)
                figures[what, name, "MB"] = peak / 1e6
        return figures

    took = medians(rounds, measure)
    for what, label in [("first", "The first step"), ("late", "A resume in the second epoch")]:
        row(f"{label}, of 10¹⁰ samples", took[what, "huge"], "of 10⁴", took[what, "small"])
        row("Its memory", took[what, "huge", "MB"], "of 10⁴", took[what, "small", "MB"], "MB")


def _bytes_read():
    """Without what the rank has read from its workers' pipes."""
    workers = [child.io_counters() for child in psutil.Process().children(recursive=True)]
    of_workers = sum(each.read_chars - each.write_chars for each in workers)
    return psutil.Process().io_counters().read_chars + of_workers


class Metered:
    """Data, and a callback, that note what a rank and its workers have read since it was built."""

    every_rank, before = True, 0

    def __init__(self, train=None):
        if train:
            # Reading modules is no reading of data. pyarrow imports pandas where it finds it.
            import pandas  # noqa: F401
            import torch._dynamo  # noqa: F401

            Metered.before, self.train = _bytes_read(), instantiate(train)

    def on_end(self, run):
        note("read", bytes=_bytes_read() - self.before)


def any_rows(model, batch):
    return {"loss": model.predict(torch.ones(2, 4)).square().mean()}


def _write_noise(bench, name, shards, rows):
    pixels = np.random.default_rng(0).integers(256, size=(shards * rows, 4096), dtype=np.uint8)
    shard_data.write_shards(bench.path / name, pixels, np.zeros(len(pixels), int), shards)


def _epoch_over(bench, kind, folder):
    extension, dataset = FORMATS[kind]
    train = f"{{{dataset}, files: {folder}/*.{extension}}}"
    bench.write(
        "conf/data/metered.yaml",
        f"{{_target_: {__name__}.Metered, _recursive_: false, train: {train}}}",
    )
    bench.write("conf/model/net.yaml", "_target_: lab.Net")
    bench.write("conf/task/any.yaml", f"{{_target_: {__name__}.any_rows, _partial_: true}}")
    bench.environment["XDG_CACHE_HOME"] = str(bench.path / "cache")
    return (
        "--config-dir conf data=metered model=net task=any objective=train/loss train.epochs=1 "
        "dataloader.shuffle=shards dataloader.batch_size=256"
    )


def bytes_read(bench, data, rounds):
    """What read calls return, which counts twice what two processes read. Tars are indexed."""
    _write_noise(bench, "noise", shards=200, rows=400)
    for kind, (extension, _) in FORMATS.items():
        run = f"{_epoch_over(bench, kind, 'noise')} +callbacks.meter._target_={__name__}.Metered"
        size = sum(path.stat().st_size for path in bench.path.glob(f"noise/*.{extension}"))
        bench.run(f"{run} train.max_steps=1")
        for ranks, workers in itertools.product((1, 2, 4), (0, 2)):
            (bench.path / "read.jsonl").unlink()
            bench.run(f"{run} strategy=auto devices={ranks} dataloader.num_workers={workers}")
            read = sum(each["bytes"] for each in bench.notes("read"))
            what = f"Read of {kind} files, by {ranks} × (1 + {workers} workers)"
            row(what, read / 1e6, "their size", size / 1e6, "MB")


def more_shards(bench, data, rounds):
    _write_noise(bench, "few", shards=60, rows=200)
    _write_noise(bench, "many", shards=600, rows=200)
    for kind in FORMATS:
        few, many = (
            bench.seconds_and_peak(_epoch_over(bench, kind, name))[1] for name in ("few", "many")
        )
        row(f"Memory in an epoch of 600 {kind} files", many / 1e6, "of 60", few / 1e6, "MB")


def streaming(bench, data, rounds):
    """The MLP on Fashion-MNIST in 60 files. Peers shuffle through a buffer of 10,000 samples."""
    pixels, labels = shard_data.garments(data / "fashion_mnist")
    folder = bench.path / "shards"
    shard_data.write_shards(folder, pixels.flatten(1).numpy(), labels.numpy(), 60)
    bench.environment["XDG_CACHE_HOME"] = str(bench.path / "cache")
    of_parquet = {"batches": "`datasets` streaming, by batches"}
    transform = f"transform: {{_target_: {shard_data.__name__}.transform_of_files}}"
    for kind, within, readers in [
        ("Parquet", "", of_parquet),
        ("tar", transform, {"webdataset": "`webdataset`"}),
    ]:
        extension, dataset = FORMATS[kind]
        train = f"train: {{{dataset}, files: {folder}/*.{extension}, {within}}}"
        bench.write("conf/data/own.yaml", train)
        own = "data=own dataloader.shuffle=shards model.outputs=10 model.input_shape=[784]"
        contenders = [samerun(bench, "samerun", "MLP", own, n) for n in (0, 1, 2)]
        contenders += [
            peer(
                bench,
                name,
                peers.streamed,
                shard_data.READERS[reader],
                folder,
                n,
                workers=n,
                is_tuned=True,
            )
            for reader, name in readers.items()
            for n in (0, 1, 2)
        ]
        best = race(contenders, rounds)
        for name in readers.values():
            compare("MLP", best, "samerun", name, f"MLP on {kind} files")


def sorted_shards(bench, data, rounds):
    """Test accuracy of the MLP after three epochs, as the mean over `rounds` seeds."""
    bench.write(
        "conf/data/sorted.yaml",
        f"{{_target_: {shard_data.__name__}.SortedGarments, root: {data}/fashion_mnist}}",
    )
    run = (
        f"--config-dir conf -m data=sorted dataloader.batch_size=128 train.epochs=3 "
        f"seed=range({rounds}) hydra.launcher.parallel=auto"
    )

    def accuracy(overrides):
        name = str(time.monotonic_ns())
        bench.run(f"{run} {overrides} name={name}")
        scores = [job["metrics"]["val/accuracy"] for job in bench.jobs(name).values()]
        return 100 * statistics.mean(scores)

    full = accuracy("")
    for streams, window in [(1, 1), (8, 1), (8, 2), (8, 4), (8, 8), (16, 4), (32, 1)]:
        order = f"dataloader.streams={streams} dataloader.shuffle_window={window}"
        found = accuracy(f"dataloader.shuffle=shards {order}")
        row(f"Sorted by class, {streams} streams × {window}", found, "a full shuffle", full, "%")
