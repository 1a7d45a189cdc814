"""Small data in the formats that users bring."""

import datetime
import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

BASINS = {"01022500": 5e8, "02064000": 2e8}  # and their areas
FIRST_DAY, DAYS = datetime.date(1999, 12, 1), 150
PERIODS = {
    "train_period": ["2000-01-01", "2000-02-29"],
    "val_period": ["2000-03-01", "2000-03-20"],
    "test_period": ["2000-03-21", "2000-04-20"],
}
TEXT = "".join(f"{n} bottles of crème on the wall,\n\ttake {n % 7} down.\n\n" for n in range(60))


def write_camels(root):
    """Returns each basin's weather, and its flow in mm a day. Every ninth flow is missing."""
    written = {}
    for basin, area in BASINS.items():
        weather = np.random.default_rng(int(basin)).uniform(0, 9, (DAYS, 7)).round(2)
        cubic_feet = (50 + 30 * np.convolve(weather[:, 1], [1, 0.5, 0.2])[:DAYS]).round(2)
        cubic_feet[::9] = -999
        forcing = [" 44.82", " 133.00", f" {area:.0f}"]
        forcing += [
            "Year\tMnth\tDay\tHr\tdayl(s)\tprcp(mm/day)\tsrad(W/m2)\tswe(mm)\ttmax(C)\ttmin(C)\tvp(Pa)"
        ]
        flow = []
        for number in range(DAYS):
            day = FIRST_DAY + datetime.timedelta(number)
            forcing.append(
                "\t".join(map(str, [day.year, day.month, day.day, 12, *weather[number]]))
            )
            flow.append(f"{basin} {day:%Y %m %d} {cubic_feet[number]:8.2f} A")
        for name, lines in [
            (
                f"basin_mean_forcing/maurer_extended/0{len(written)}/{basin}_lump_maurer_forcing_leap.txt",
                forcing,
            ),
            (f"usgs_streamflow/09/{basin}_streamflow_qc.txt", flow),
        ]:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text("\n".join(lines) + "\n")
        millimetres = cubic_feet * 28.316846592 * 86400 / area
        written[basin] = weather[:, [1, 2, 4, 5, 6]], np.where(cubic_feet < 0, np.nan, millimetres)
    return written


def write_images(root, classes=("cats", "chiens à poil"), count=10):
    random = np.random.default_rng(0)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(0, 120, (40, 50, 3), np.uint8)
            pixels[..., label % 3] += 120
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


def write_fashion(root, count):
    root.mkdir(parents=True)
    random = np.random.default_rng(0)
    for part in ("train", "t10k"):
        for kind, shape, most in [
            ("images-idx3", (count, 28, 28), 256),
            ("labels-idx1", (count,), 10),
        ]:
            header = np.array([0x800 + len(shape), *shape], ">u4").tobytes()
            content = random.integers(most, size=shape, dtype=np.uint8).tobytes()
            (root / f"{part}-{kind}-ubyte").write_bytes(header + content)


def write_parquet(root, shards, rows):
    root.mkdir(exist_ok=True)
    for shard in range(shards):
        indices = np.arange(shard * rows, (shard + 1) * rows)
        points = np.random.default_rng(shard).random((rows, 4), np.float32)
        table = pa.table({"index": indices, "x": list(points)})
        pq.write_table(table, root / f"part-{shard:03}.parquet")


def write_tar(path, samples):
    """Each sample is its key, and its bytes by extension."""
    with tarfile.open(path, "w") as archive:
        for key, files in samples:
            for extension, content in files.items():
                member = tarfile.TarInfo(f"{key}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_tars(root, shards, rows):
    for shard in range(shards):
        indices = range(shard * rows, (shard + 1) * rows)
        write_tar(root / f"part-{shard:03}.tar", [(n, {"txt": b"%100d" % n}) for n in indices])


def write_workloads(data):
    """Each experiment, with the overrides that make it small."""
    write_camels(data / "camels_us")
    write_images(data / "images")
    (data / "tinyshakespeare.txt").write_text(TEXT)
    periods = " ".join(f"data.{key}=[{','.join(days)}]" for key, days in PERIODS.items())
    text = "data.context=8 model.width=12 model.layers=2 callbacks.sample.length=5"
    return {
        "runoff": f"{periods} data.window=10 model.hidden=4",
        "runoff_ensemble": f"{periods} data.window=10 model.hidden=4",
        "shakespeare": text,
        "shakespeare_large": text,
        "images": "data.size=40 model.width=16 dataloader.batch_size=6 dataloader.num_workers=1",
    }


def write_tiny_gpt2(folder, dropout=0.1):
    """Save a tiny model of distilgpt2's class with a tokenizer for `TEXT`, and return both."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    encoder = ByteLevelBPETokenizer()
    encoder.train_from_iterator([TEXT], 280, special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=encoder._tokenizer, eos_token="<end>")
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), **sizes, **dropouts))
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return model, tokenizer
