"""Text, CAMELS files and images, as people really save them."""

import re
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from app.data.characters import Characters
from app.data.image_folder import ImageFolder
from app.data.runoff import Runoff
from app.errors import Refusal
from tests import samples

SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank last lines": lambda text: text + "\n \n\n",
    "no last line end": str.rstrip,
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
}
TABULATED = {
    "spaces": lambda text: text.replace("\t", "  "),
    "tabs": lambda text: re.sub(" +", "\t", text),
    "upper case": str.upper,
}


def everything(split):
    batch = split.get_batch(torch.arange(len(split)), torch.arange(len(split)))
    return {name: torch.as_tensor(value).tolist() for name, value in batch.items()}


def rewrite(path, change):
    path.write_bytes(change(path.read_text()).encode())


@pytest.mark.parametrize("form", SAVED)
def test_text_as_it_is_saved(tmp_path, form):
    (path := tmp_path / "text").write_text(samples.TEXT)
    clean = Characters(path, context=8)
    rewrite(path, SAVED[form])
    found = Characters(path, context=8)
    assert everything(found.train) == everything(clean.train)
    assert everything(found.val) == everything(clean.val)


def test_training_windows_stay_out_of_the_validation_split(tmp_path):
    (path := tmp_path / "text").write_text("a" * 90 + "b" * 9)
    for context in (1, 7, 9, 45):
        train = Characters(path, context).train
        batch = train.get_batch(torch.full([context], len(train) - 1), torch.arange(context))
        assert batch["targets"].unique().tolist() == [train.alphabet.index("a")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (samples.TEXT.encode("latin-1"), "text is not UTF-8 text .line 1."),
        (samples.TEXT.encode("utf-16"), "text is not UTF-8"),
        (("plain" * 99).encode("utf-16-le"), "text is not UTF-8"),
        (b"", "too few"),
    ],
)
def test_text_that_cannot_be_used(tmp_path, content, words):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(Refusal, match=words):
        Characters(tmp_path / "text")


def runoff(root, **arguments):
    return Runoff(root, **samples.PERIODS | {"window": 10} | arguments)


@pytest.mark.parametrize("form", SAVED | TABULATED)
def test_camels_as_it_is_saved(tmp_path, form):
    samples.write_camels(tmp_path)
    clean = runoff(tmp_path)
    for path in tmp_path.rglob("*.txt"):
        rewrite(path, (SAVED | TABULATED)[form])
    assert everything(runoff(tmp_path).test) == everything(clean.test)


def without_line(number):
    return lambda text: "".join(
        text.splitlines(True)[: number - 1] + text.splitlines(True)[number:]
    )


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        (
            "forcing",
            without_line(40),
            "line 40: a gap in the dates, as 2000-01-06 follows 2000-01-04",
        ),
        ("streamflow", without_line(40), "line 40: a gap in the dates"),
        ("streamflow", lambda text: text + text, "line 151: dates out of order"),
        ("forcing", without_line(2), "no column year in its fourth line"),
        ("forcing", lambda text: text.replace("\t12\t", "\t", 1), "line 5: expected 11 numbers"),
        ("forcing", lambda text: text.replace(".", ","), "line 5: expected 11 numbers"),
        (
            "forcing",
            lambda text: text[: text.index("2000\t4\t1\t")],
            "runs from 1999-12-01 to 2000-03-31",
        ),
        ("streamflow", lambda text: "", "holds no days"),
    ],
)
def test_a_faulty_camels_file_is_named_with_the_cause(tmp_path, file, change, words):
    samples.write_camels(tmp_path)
    (path,) = tmp_path.rglob(f"02064000*{file}*")
    rewrite(path, change)
    with pytest.raises(Refusal, match=f"{path.name}.*{words}"):
        runoff(tmp_path)


def test_basins_and_periods_that_cannot_be_used(tmp_path):
    samples.write_camels(tmp_path)
    for arguments, words in [
        ({"basins": ["01022501"]}, "basin 01022501 has no file in .*maurer_extended"),
        ({"basins": [0o1022500]}, "octal"),
        ({"val_period": ["2000-02-01", "2000-03-20"]}, "overlaps data.train_period"),
        ({"val_period": ["1/3/2000", "20/3/2000"]}, "is not two dates"),
        ({"forcing": "daymet"}, "daymet. Choose from: maurer_extended."),
    ]:
        with pytest.raises(Refusal, match=words):
            runoff(tmp_path, **arguments)
    next(tmp_path.rglob("02064000_streamflow*")).unlink()
    assert "02064000" in runoff(tmp_path).notices[0] and runoff(tmp_path).train.basins == 1


def test_training_sees_nothing_of_the_later_periods(tmp_path):
    samples.write_camels(tmp_path)
    before = runoff(tmp_path)
    for path in tmp_path.rglob("*.txt"):
        rewrite(path, lambda text: re.sub(r"(2000\s0?[34]\s.*)\d\.", r"\g<1>77.", text))
    assert everything(runoff(tmp_path).train) == everything(before.train)
    assert everything(runoff(tmp_path).val) != everything(before.val)


def pixels_of(folder, file):
    """As validation sees the image, from 0 to 255."""
    for split in ("train", "val"):
        (folder / split / "a").mkdir(parents=True)
        shutil.copy(file, folder / split / "a")
    image, _ = ImageFolder(folder, size=16).val.get_sample(0, 0)
    return 255 * (image.permute(1, 2, 0).numpy() * [0.229, 0.224, 0.225] + [0.485, 0.456, 0.406])


def test_images_of_every_kind_look_as_in_a_viewer(tmp_path):
    shown = np.full((16, 16, 3), 255, np.uint8)
    shown[:8, :8], shown[:8, 8:] = 0, 102
    image, turned = Image.fromarray(shown), Image.Exif()
    turned[0x0112] = 6  # to be turned clockwise
    hidden = np.dstack([np.where(shown == 255, 30, shown), 255 * (shown[..., 0] < 255)])
    palette = Image.fromarray(
        np.select([shown[..., 0] == 0, shown[..., 0] == 102], [0, 1], 2).astype(np.uint8)
    )
    palette.putpalette([0, 0, 0, 102, 102, 102, 200, 0, 0])
    for name, saved, options in [
        ("grey.PNG", image.convert("L"), {}),
        ("deep grey.png", Image.fromarray(shown[..., 0].astype(np.uint16) * 257), {}),
        ("transparent.png", Image.fromarray(hidden.astype(np.uint8)), {}),
        ("palette.gif", palette, {"transparency": 2}),
        ("cmyk.JPEG", image.convert("CMYK"), {"quality": 100}),
        ("tourné.Jpg", image.rotate(90), {"quality": 100, "exif": turned}),
    ]:
        saved.save(tmp_path / name, **options)
        assert np.abs(pixels_of(tmp_path / f"of {name}", tmp_path / name) - shown).max() < 3, name


def test_the_seeded_split_ignores_stray_files_and_where_the_folder_is(tmp_path):
    def contents(root, **arguments):
        data = ImageFolder(root, size=8, least_crop=1, **arguments)
        return [
            [split.get_sample(i, 0)[0].sum().item() for i in range(len(split))]
            for split in (data.train, data.val)
        ]

    clean = samples.write_images(tmp_path / "a")
    littered = samples.write_images(
        tmp_path / "b", ["cats", unicodedata.normalize("NFD", "chiens à poil")]
    )
    for name in (".DS_Store", "cats/.DS_Store", "cats/._1.png", "cats/Thumbs.db", "__MACOSX/1.png"):
        (littered / name).parent.mkdir(exist_ok=True)
        (littered / name).write_text("no image")
    assert contents(littered) == contents(clean) != contents(clean, split_seed=1)
    data = ImageFolder(littered)
    assert data.val.labels.tolist() == [0, 1] and len(data.train) == 18 and not data.notices
    (littered / "cats/photo.heic").touch()
    assert "photo.heic" in ImageFolder(littered).notices[0]


def test_a_val_folder_keeps_the_training_classes_numbers(tmp_path):
    samples.write_images(tmp_path / "Train", ["a", "b", "c"], 2)
    samples.write_images(tmp_path / "val", ["c"], 1)
    data = ImageFolder(tmp_path)
    assert (len(data.train), data.val.labels.tolist()) == (6, [2])
    samples.write_images(tmp_path / "val", ["d"], 1)
    with pytest.raises(Refusal, match="has the class 'd'"):
        ImageFolder(tmp_path)
    with pytest.raises(Refusal, match="no subfolder with images"):
        ImageFolder(tmp_path / "val/c")


def test_a_tiff_of_floats_from_0_to_1_is_black_to_white(tmp_path):
    levels = np.linspace(0, 1, 256, dtype=np.float32).reshape(16, 16)
    Image.fromarray(levels).save(tmp_path / "a.tif")
    assert np.abs(pixels_of(tmp_path, tmp_path / "a.tif")[..., 0] - 255 * levels).max() < 1


@pytest.mark.parametrize(
    "values", [np.float32([[0, 200]]), np.float32([[0, np.nan]]), np.int32([[0, 200]])]
)
def test_a_tiff_with_no_level_for_white_is_refused_by_name(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "depth.tif")
    with pytest.raises(Refusal, match=r"depth\.tif holds .* which value is white"):
        pixels_of(tmp_path, tmp_path / "depth.tif")


def test_a_camels_header_without_the_names_of_the_date_columns(tmp_path):
    samples.write_camels(tmp_path)
    clean = runoff(tmp_path)
    for path in tmp_path.rglob("*forcing*.txt"):
        rewrite(path, lambda text: text.replace("Year\tMnth\tDay\tHr", ""))
    assert everything(runoff(tmp_path).test) == everything(clean.test)
