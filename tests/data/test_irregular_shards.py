"""Shards as other tools leave them: odd names, headers, and types that differ."""

import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from app.data import parquet
from app.data.parquet import Parquet
from app.data.tar import Tar
from app.data.tokens import Tokens
from app.errors import Refusal
from tests.data.test_shard_files import KINDS, PARQUET, own_cache, plain  # noqa: F401
from tests.samples import write_parquet, write_tar


def test_a_folders_parquet_files_are_found_by_content_and_the_others_are_named(here):
    folder = here.path / "set"
    write_parquet(folder, shards=4, rows=20)
    for number, name in enumerate(["a.parquet.gzip", "b.parq", "c"], 1):
        (folder / f"part-00{number}.parquet").rename(folder / name)
    for name in ("part-000.parquet.bak", "_val.parquet", "_common_metadata", ".hidden.parquet"):
        shutil.copy(folder / "c", folder / name)
    for name in ("README.md", "_SUCCESS"):
        (folder / name).write_text("x")
    here.run(f"{PARQUET} train.epochs=1 name=a")
    assert here.result("a")["data_sizes"]["train"] == 80
    (notice,) = [text for text in here.result("a")["notices"] if "leaves out" in text]
    assert "leaves out README.md, _val.parquet, part-000.parquet.bak. " in notice


@pytest.mark.parametrize("suffix", KINDS)
def test_folders_and_patterns_skip_markers_and_name_what_they_leave_out(suffix):
    write, kind = KINDS[suffix]
    (folder := Path("set")).mkdir()
    write(folder, shards=2, rows=5)
    (folder / f"part-001.{suffix}").rename(folder / f"last.{suffix.upper()}")
    for name in ("_SUCCESS", f".part-000.{suffix}.crc"):
        (folder / name).write_text("xx")
    for files in ("set", "set/*", "set/**"):
        assert (len(kind(files)), kind(files).notices) == (10, [])
    (folder / "more").mkdir()
    packed = gzip.compress((folder / f"part-000.{suffix}").read_bytes())
    (folder / f"more/a.{suffix}.gz").write_bytes(packed)
    assert "leaves out set/more. " in kind("set/*").notices[0]
    with pytest.raises(Refusal, match=f"holds no shard, only a.{suffix}.gz"):
        kind("set/more")
    for number in range(20):
        (folder / f"{number:02}.json").touch()
    assert f"leaves out 00.json, more/a.{suffix}.gz and 19 more" in kind("set").notices[0]


def test_a_tar_is_compressed_by_its_content_and_not_by_its_name():
    write_tar("plain.tar.gz", [("a", {"txt": b"1"})])
    Path("packed.tar").write_bytes(gzip.compress(Path("plain.tar.gz").read_bytes()))
    assert len(Tar("plain.tar.gz")) == 1
    with pytest.raises(Refusal, match=r"packed.tar is compressed"):
        Tar("packed.tar")


@pytest.mark.parametrize("extensions", [["jpg"], ["jpg", "cls"], ["png", "seg.png", "cls"]])
def test_a_tar_in_which_a_few_names_have_dots(extensions):
    keys = [f"set.1/{n}" for n in range(200)] + [f"set.1/Scan.{n}" for n in range(70)]
    keys += ["Dr.No", "a.b.C", "wait...", "Dr.No.2"]
    samples = [(key, {name: f"{key} {name}".encode() for name in extensions}) for key in keys]
    samples[5][1]["mask.jpg"] = b"only this sample has one"
    write_tar("a.tar", samples)
    assert list(Tar("a.tar")) == [{"__key__": key} | files for key, files in samples]


def write_with_header(name, magic, version, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    Path(name).write_bytes(header.tobytes() + tokens.tobytes())


@pytest.mark.parametrize(
    ("magic", "version", "dtype", "wrong"),
    [
        (20240520, 1, "uint16", "uint32"),
        (20240801, 7, "uint32", "uint16"),
        (20240520, 1, "uint32", "uint16"),
        (278895051, 2, "uint16", "uint8"),
    ],
)
def test_llm_cs_header_is_not_read_as_tokens(magic, version, dtype, wrong):
    tokens = np.arange(7, 608, dtype=dtype)
    write_with_header("a.bin", magic, version, tokens)
    batch = Tokens("a.bin", dtype, 100).get_batch(torch.arange(6), None)
    assert batch["inputs"].ravel().tolist() == tokens[:-1].tolist()
    assert batch["targets"].ravel().tolist() == tokens[1:].tolist()
    with pytest.raises(Refusal, match=f"a.bin holds {dtype} tokens .* Set dtype={dtype}"):
        Tokens("a.bin", wrong, 100)


def test_llm_cs_files_that_are_cut_short_or_hold_no_tokens_are_refused():
    write_with_header("train.dat", 20240520, 1, np.arange(100, dtype="uint16"))
    assert len(Tokens(".", "uint16", 9)) == 11
    os.truncate("train.dat", 1200)
    with pytest.raises(Refusal, match=r"train.dat.*counts 100 tokens.*cut short"):
        Tokens(".", "uint16", 9)
    write_with_header("hellaswag.bin", 20240522, 1, np.arange(100, dtype="uint16"))
    with pytest.raises(Refusal, match="multiple-choice"):
        Tokens("hellaswag.bin", "uint16", 9)


@pytest.mark.parametrize("in_pieces", [False, True])
def test_maps_views_and_nulls_are_what_pyarrow_reads(monkeypatch, in_pieces):
    if in_pieces:
        monkeypatch.setattr(parquet, "_PIECE_BYTES", 700)
        monkeypatch.setattr(parquet, "_LARGE_SHARD_BYTES", 0)
    words = [f"a text that is too long to be inlined {n}" for n in range(30)]
    counts, pairs = pa.map_(pa.string(), pa.int32()), [[("a", n), ("b", None)] for n in range(30)]
    columns = {
        "map": (pairs, counts),
        "maps": ([[each, []] for each in pairs], pa.list_(counts)),
        "view": (words, pa.string_view()),
        "views": ([[word, None] for word in words], pa.list_(pa.string_view())),
        "bytes": ([word.encode() for word in words], pa.binary_view()),
        "category": (words, pa.dictionary(pa.int8(), pa.string())),
        "flag": ([n % 2 == 0 for n in range(30)], pa.bool_()),
        "ids": ([[n, n if n % 5 else None] for n in range(30)], pa.large_list(pa.int64())),
        "nested": ([[[n], None] for n in range(30)], pa.list_(pa.list_(pa.int8()))),
        "nothing": ([None] * 30, pa.null()),
    }
    table = pa.table(
        {
            name: pa.array([value if n % 4 else None for n, value in enumerate(values)], kind)
            for name, (values, kind) in columns.items()
        }
    )
    pq.write_table(table, "a.parquet", row_group_size=11)
    assert plain(list(Parquet("a.parquet"))) == pq.read_table("a.parquet").to_pylist()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_null_within_a_list_of_floats_is_nan(dtype):
    values = np.arange(24, dtype=dtype).reshape(4, 2, 3)
    values[2, 1, 0] = np.nan
    rows = pa.array(values.ravel(), mask=np.isnan(values.ravel()))
    fixed = pa.FixedSizeListArray.from_arrays(rows, 6)
    table = pa.Table.from_pandas(pd.DataFrame({"pandas": list(values.reshape(4, 6))}))
    nested = pa.FixedSizeListArray.from_arrays(pa.FixedSizeListArray.from_arrays(rows, 3), 2)
    tensor = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(rows.type, [2, 3]), fixed)
    pq.write_table(
        pa.table({"pandas": table[0], "fixed": fixed, "nested": nested, "tensor": tensor}), "a.pq"
    )
    (batch,) = DataLoader(Parquet("a.pq"), 4)
    for column in batch.values():
        np.testing.assert_array_equal(column.reshape(4, 2, 3).numpy(), values, strict=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_files_whose_types_and_order_differ_give_pyarrows_values(workers):
    first = {
        "x": pa.array([[1, 2]], pa.list_(pa.int32(), 2)),
        "y": [1],
        "z": pa.array([0.5], pa.float32()),
        "box": [{"w": 1, "name": "a"}],
        "text": pa.array(["a"]).dictionary_encode(),
    }
    second = {
        "text": pa.array(["b"], pa.string_view()),
        "box": [{"name": "b", "w": 0.1}],
        "z": [0.1],
        "y": [0.1],
        "x": [[0.1, 0.2]],
    }
    pq.write_table(pa.table(first), "a.parquet")
    pq.write_table(pa.table(second), "b.parquet")
    dataset = Parquet("*.parquet")
    assert list(dataset[1]) == list(first) and dataset[0]["y"].dtype == np.float64
    (batch,) = DataLoader(dataset, 2, num_workers=workers)
    assert plain(batch) == {
        "x": [[1, 2], [0.1, 0.2]],
        "y": [1, 0.1],
        "z": [0.5, 0.1],
        "box": {"w": [1, 0.1], "name": ["a", "b"]},
        "text": ["a", "b"],
    }
    (notice,) = dataset.notices
    assert "'x' is fixed_size_list" in notice and "in b.parquet" in notice


def test_types_that_cannot_be_reconciled_are_named_by_column_and_file():
    for name, value in {"a": 2**60 + 1, "b": "text", "c": 0.5, "d": None}.items():
        pq.write_table(pa.table({"id": [value], "y": [1]}), f"{name}.pq")
    assert "'id' is int64 in a.pq and string in b.pq" in Parquet("{a,b}.pq").notices[0]
    with pytest.raises(Refusal, match=r"column 'id' of a.pq as double"):
        Parquet("{a,c}.pq")[0]
    assert len(Parquet("*.pq", ["y"])) == 4
    assert list(Parquet("{a,b}.pq", transform=lambda row: row["id"])) == [2**60 + 1, "text"]
    assert [row["id"] for row in Parquet("{d,b}.pq")] == [None, "text"]


MEASURE = """
import re
from pathlib import Path
from app.data.parquet import Parquet

def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

dataset, before = Parquet("large.parquet"), kilobytes("VmRSS")
assert dataset[-1]["x"][-1] == 49_999
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_row_group_of_200_mb_takes_at_most_500_mb_to_read():
    values = np.repeat(np.arange(50_000, dtype=np.float32), 1000)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values, 1000)})
    pq.write_table(table, "large.parquet", row_group_size=len(table))
    growth = int(subprocess.check_output([sys.executable, "-c", MEASURE]))
    assert growth <= 2.5 * values.nbytes
