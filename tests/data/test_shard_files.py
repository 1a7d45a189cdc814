"""Parquet, tar and token files."""

import io
import json
import os
import pickle
import runpy
import subprocess
import tarfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from app.core.loading.batches import MicroBatch, with_sample_seeds
from app.core.loading.readers.reader import Reader
from app.data import parquet, shards, tar_index, tokens
from app.data.parquet import Parquet
from app.data.tar import Tar
from app.data.tokens import Tokens
from app.errors import Refusal
from tests.by_hand import stopped_after
from tests.harness import commands_in
from tests.samples import write_parquet, write_tar, write_tars


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return (
        [*map(plain, value)]
        if isinstance(value, list)
        else getattr(value, "tolist", lambda: value)()
    )


def test_parquet_gives_what_pyarrow_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "SHARD_BYTES", 2000)
    rows = range(50)
    table = pa.table(
        {
            "label": pa.array(rows, pa.int16()),
            "score": pa.array([n / 4 if n % 3 else None for n in rows], pa.float32()),
            "flag": [n % 2 == 0 for n in rows],
            "text": [f"crème {n}" for n in rows],
            "kind": pa.array([f"k{n % 7}" for n in rows]).dictionary_encode(),
            "ids": [list(range(n % 4)) if n % 9 else None for n in rows],
            "pixels": pa.array([[[n, 1], [2, 3]] for n in rows], pa.list_(pa.list_(pa.uint8(), 2))),
            "ragged": [[[1], [2] * n] for n in rows],
            "words": [["a", "b"][: n % 3] for n in rows],
            "image": [{"bytes": bytes([n]), "path": None} for n in rows],
        }
    )
    pq.write_table(table, "a.parquet", row_group_size=8, compression="zstd")
    pq.write_table(table.slice(0, 0), "b.parquet")
    dataset = Parquet(["a.parquet", "b.parquet", tmp_path / "a.parquet"])
    assert 2 < len(dataset.shard_sizes) < 14 and sum(dataset.shard_sizes) == 100
    dataset.keep_open(2)
    order = np.random.default_rng(0).permutation(100).tolist()
    samples = [dataset[index] for index in order]  # which outlast their shards
    assert plain(samples) == [table.to_pylist()[index % 50] for index in order]
    sample = pickle.loads(pickle.dumps(dataset))[1]
    assert sample["pixels"].dtype == torch.uint8 and sample["score"].dtype == np.float32
    assert list(Parquet("a.parquet", ["text", "label"])[-1]) == ["text", "label"]


def test_parquet_as_pandas_and_spark_leave_it(tmp_path):
    (tmp_path / "set/_temporary").mkdir(parents=True)
    pd.DataFrame({"a": [1, 2, 3]}, index=[7, 3, 5]).to_parquet("set/part-0.snappy.parquet")
    for name in (
        "_SUCCESS",
        ".part-0.snappy.parquet.crc",
        "._part.parquet",
        "_temporary/x.parquet",
    ):
        (tmp_path / "set" / name).write_text("x")
    assert list(Parquet("set")) == [{"a": 1}, {"a": 2}, {"a": 3}]
    with pytest.raises(Refusal, match=r"part-0.snappy.parquet has no column 'b'"):
        Parquet("set", ["b"])


def test_reading_parquet_at_random_warns_once_it_thrashes(tmp_path):
    write_parquet(tmp_path, shards=12, rows=300)
    dataset = Parquet("*.parquet")
    dataset.keep_open(2)
    with pytest.warns(UserWarning, match="shuffle=shards"):
        [dataset[shard * 300] for shard in range(12)]


@pytest.mark.parametrize("form", ["gnu", "pax", "ustar"])
def test_a_tar_that_the_tar_command_has_packed(tmp_path, form, monkeypatch):
    monkeypatch.setattr(tar_index, "SHARD_BYTES", 4000)
    folder = tmp_path / "set" / ("é" * 40)
    folder.mkdir(parents=True)
    for number in range(5):
        Image.new("L", (3, 2), number).save(folder / f"{number}.seg.PNG")
        (folder / f"{number}.cls").write_text(f"{number}\n")
        (folder / f"{number}.json").write_text(json.dumps({"n": number}))
        (folder / f"._{number}.cls").write_text("macOS")
    subprocess.run(["tar", f"--format={form}", "-cf", "a.tar", "-C", "set", "."], check=True)
    dataset = Tar("a.tar", decode=True)
    assert len(dataset) == 5 and len(dataset.shard_sizes) > 1
    for sample in dataset:
        number = sample["cls"]
        assert sample["__key__"] == f"{folder.name}/{number}" and sample["json"] == {"n": number}
        assert torch.equal(sample["seg.png"], torch.full((3, 2, 3), number, dtype=torch.uint8))
    assert {sample["cls"] for sample in Tar("a.tar")} == {b"%d\n" % n for n in range(5)}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar", "cache", "set"]


def test_a_tar_is_indexed_again_once_it_has_changed(tmp_path):
    write_tars(tmp_path, shards=1, rows=3)
    assert len(Tar("*.tar")) == 3
    with tarfile.open("part-000.tar", "a") as archive:
        archive.addfile(tarfile.TarInfo("last.cls"), io.BytesIO())
    assert Tar("*.tar")[3] == {"__key__": "last", "cls": b""}


def test_a_tar_of_the_same_size_and_mtime_is_indexed_again(tmp_path):
    for samples in ([("a", b"1"), ("b", b"22")], [("b", b"22"), ("a", b"13")]):
        write_tar(tmp_path / "0.tar", [(key, {"txt": text}) for key, text in samples])
        os.utime(tmp_path / "0.tar", (0, 0))
        assert [tuple(each.values()) for each in Tar(tmp_path)] == samples


def test_tokens_in_windows(monkeypatch):
    monkeypatch.setattr(tokens, "SHARD_BYTES", 24)
    first, second = np.arange(65_500, 65_521, dtype=np.uint16), np.arange(12, dtype=np.uint16)
    first.tofile("a.bin")
    np.save("b.npy", second)
    dataset = Tokens(".", "uint16", context=4)
    assert dataset.shard_sizes == [3, 2, 2]
    batch = dataset.get_batch(torch.arange(7), None)
    assert batch["inputs"].ravel().tolist() == [*first[:20], *second[:8]] and batch["tokens"] == 28
    assert batch["targets"].ravel().tolist() == [*first[1:], *second[1:9]]
    assert torch.equal(dataset[5]["targets"], batch["targets"][5])
    with pytest.raises(Refusal, match=r"a.bin holds the token 65500"):
        Tokens("a.bin", "uint16", 4, vocabulary=50_304)[0]
    with pytest.raises(Refusal, match=r"b.npy holds uint16"):
        Tokens("b.npy", "int32", 4)
    with pytest.raises(Refusal, match="Lower context=99"):
        Tokens("b.npy", "uint16", 99)
    np.random.default_rng(0).integers(128_000, size=200, dtype=np.uint32).tofile("wide.bin")
    with pytest.raises(Refusal, match="seem wider than dtype=uint16"):
        Tokens("wide.bin", "uint16", 4)
    assert len(Tokens("wide.bin", "uint32", 4)) == 49


def test_parquet_names_a_null_that_cannot_be_collated_and_a_partitions_key(tmp_path):
    pd.DataFrame({"x": [1.0, None], "label": 0}).to_parquet("set", partition_cols=["label"])
    dataset = Parquet("set")
    assert dataset.notices == ["Parquet leaves out 'label', which is only in folder names"]
    batch = Reader(dataset, None)[
        MicroBatch(with_sample_seeds(np.arange(2), 0), 0, 0, is_padding=False)
    ]
    assert "'x' is None" in str(batch)


def write_tokens(folder, shards, rows):
    for shard in range(shards):
        np.arange(4 * rows + 1, dtype=np.uint16).tofile(folder / f"part-{shard:03}.bin")


KINDS = {
    "parquet": (write_parquet, Parquet),
    "tar": (write_tars, Tar),
    "bin": (write_tokens, lambda files: Tokens(files, "uint16", 4)),
}


@pytest.mark.parametrize("suffix", KINDS)
def test_a_missing_truncated_or_changed_shard_is_named(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(shards, "_MAX_OPEN_FILES", 1)
    write, kind = KINDS[suffix]
    write(tmp_path, shards=4, rows=5)
    dataset, path = kind(f"part-{{000..003}}.{suffix}"), tmp_path / f"part-002.{suffix}"
    content = path.read_bytes()
    path.write_bytes(content)
    os.utime(path, ns=(0, 0))
    with pytest.raises(Refusal, match=f"{path.name} has changed"):
        dataset[12]
    # For a tar: within a header, between two samples, and within a file.
    for length in (101, 3072, 2600) if suffix == "tar" else (len(content) - 1,):
        path.write_bytes(content[:length])
        with pytest.raises(Refusal, match=f"{path.name}.*cut short"):
            kind(f"*.{suffix}")
        with pytest.raises(Refusal, match=f"{path.name} has been cut short"):
            dataset[12]
    path.unlink()
    dataset[0]
    with pytest.raises(Refusal, match=f"cannot read {path.name}: No such file"):
        dataset[12]
    with pytest.raises(Refusal, match=f"{path.name} is missing"):
        kind(f"part-{{000..003}}.{suffix}")
    assert kind(f"*.{suffix}").notices == [f"the numbered files of *.{suffix} lack {path.name}"]


RUN = "experiment=large dataloader.shuffle=shards +data.train.files=set"
PARQUET = f"{RUN} data.train._target_=app.data.parquet.Parquet"


def test_a_continued_run_names_the_shards_that_have_changed(here):
    write_parquet(here.path / "set", shards=60, rows=2)
    run = f"{PARQUET} name=a"
    here.run(f"{run} {stopped_after(2)}", status=143)
    files = sorted((here.path / "set").iterdir())
    files[-1].rename("gone")
    here.refused(run, "changed in size", "part-059.parquet (missing)")
    (here.path / "gone").rename(files[-1])
    files[57].write_bytes(files[3].read_bytes())
    os.utime(files[55], ns=(0, 0))
    output = here.run(run)
    assert "the data has changed since this run's last attempt: part-057.parquet" in output
    assert "may have changed: part-055.parquet" in output


def test_the_gpt_learns_from_token_files(here):
    for name in ("train", "val"):
        np.tile(np.arange(10, dtype=np.uint16), 300).tofile(f"{name}.bin")
    here.run(
        "data=tokens paths.data=. data.train.context=8 data.train.vocabulary=10 model=gpt "
        "model.width=16 model.layers=1 task=next_token dataloader.shuffle=shards optimizer.lr=0.03 "
        "train.epochs=8 name=a"
    )
    assert here.result("a")["metrics"]["val/loss"] < 0.1


@pytest.mark.slow
def test_ranks_and_their_workers_decode_each_shard_about_once(project):
    write_parquet(project.path / "set", shards=100, rows=30)
    project.write(
        "counted.py",
        "from app.data.parquet import Parquet\nfrom lab import note\n"
        "class Counted(Parquet):\n"
        "    def _load(self, shard):\n"
        "        note('loads', shard=shard)\n"
        "        return super()._load(shard)\n",
    )
    project.run(
        f"{RUN} data.train._target_=counted.Counted strategy=ddp dataloader.num_workers=2 "
        "dataloader.batch_size=70 train.epochs=1"
    )
    passes = [note["indices"] for note in project.notes("passes") if note["training"]]
    assert sorted(n for indices in passes for n in indices) == [*range(3000)]
    assert len({note["pid"] for note in project.notes("loads")}) >= 4
    assert 100 <= len(project.notes("loads")) < 120


def test_the_example_in_the_docs(here, monkeypatch):
    (command,) = commands_in("reference/large-data.md", here)
    monkeypatch.chdir(here.path)
    runpy.run_path("readings.py", run_name="__main__")
    here.run(command)
    assert here.result("readings")["metrics"]["val/accuracy"] > 0.8


@pytest.mark.parametrize("odd_one", [None, "null", "ragged", "text"])
def test_whole_batches_of_parquet_are_the_collated_rows(tmp_path, monkeypatch, odd_one):
    monkeypatch.setattr(parquet, "_PIECE_BYTES", 200)  # several record batches in a shard
    numbers = np.random.default_rng(0)
    for file in range(3):
        columns = {
            "fixed": pa.FixedSizeListArray.from_arrays(numbers.integers(9, size=40, dtype="u1"), 2),
            "listed": numbers.normal(size=(20, 3)).tolist(),
            "flag": numbers.random(20) < 0.5,
            "half": numbers.random(20).astype("f4"),
        }
        if file == 1 and odd_one:
            columns |= {
                "null": {"half": pa.array([None] + [1.0] * 19, pa.float32())},
                "ragged": {"listed": [[1.0], *columns["listed"][1:]]},
                "text": {"flag": ["yes"] * 20},
            }[odd_one]
        pq.write_table(pa.table(columns), tmp_path / f"{file}.parquet")
    dataset, indices = parquet.Parquet(tmp_path), numbers.integers(60, size=200)
    batch = dataset.collated_by_default(indices)
    if odd_one:
        assert batch is None
    else:
        expected = torch.utils.data.default_collate([dataset[n] for n in indices.tolist()])
        torch.testing.assert_close(batch, expected, atol=0, rtol=0)
