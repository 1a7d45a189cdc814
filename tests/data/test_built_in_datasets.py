"""The built-in data, on small files that the tests make."""

import functools
import gzip
import hashlib
import http.server
import socket
import struct
import threading

import numpy as np
import pytest
import torch

from app.data import fashion_mnist
from app.data.fashion_mnist import FashionMNIST
from app.errors import Refusal


def write_fashion(folder, packed=True):
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for part, count in [("train", 200), ("t10k", 40)]:
        images, labels = random.integers(1, 256, (count, 28, 28)), np.arange(count) % 10
        for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
            header = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape)
            content = header + array.astype(np.uint8).tobytes()
            path = folder / f"{part}-{name}-ubyte{'.gz' * packed}"
            path.write_bytes(gzip.compress(content) if packed else content)
    return folder


@pytest.fixture
def nobody():
    """A loopback address that refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def server(tmp_path):
    served = write_fashion(tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", served
        httpd.shutdown()


def test_augmentation_is_a_crop_and_flip_that_follows_the_samples_seed(tmp_path, nobody):
    root = write_fashion(tmp_path / "d")
    train = FashionMNIST(root, nobody).train
    plain = FashionMNIST(root, nobody, pad=0, flip=False).train[7][0][0]
    padded = np.pad(plain.numpy(), 2, constant_values=(0 - 72.9) / 90)
    crops = [padded[y : y + 28, x : x + 28] for y in range(5) for x in range(5)]
    options = np.stack(crops + [crop[:, ::-1] for crop in crops])

    seeds = torch.randint(2**62, (600,), generator=torch.Generator().manual_seed(0))
    images, labels = train.get_batch(torch.full((600,), 7), seeds)
    assert images.shape == (600, 1, 28, 28) and set(labels.tolist()) == {7}
    distances = np.abs(images.numpy() - options).max(axis=(2, 3))
    assert distances.min(axis=1).max() < 1e-5 and len(set(distances.argmin(axis=1))) == 50
    assert torch.equal(train.get_batch(torch.tensor([3, 7]), seeds[4:6])[0][1], images[5])


def test_unpacked_files_give_the_same_data(tmp_path, nobody):
    a = FashionMNIST(write_fashion(tmp_path / "a"), nobody)
    b = FashionMNIST(write_fashion(tmp_path / "b", packed=False), nobody)
    assert (len(a.train), len(a.val), len(a.test)) == (180, 20, 40)
    assert torch.equal(a.val[3][0], b.val[3][0])


def test_missing_files_are_downloaded_and_checked(tmp_path, server, monkeypatch):
    url, served = server
    with pytest.raises(Refusal, match="wrong checksum"):
        FashionMNIST(tmp_path / "d", url)
    assert not list((tmp_path / "d").glob("*.gz"))
    sums = {path.stem: hashlib.md5(path.read_bytes()).hexdigest() for path in served.iterdir()}
    monkeypatch.setattr(fashion_mnist, "MD5", sums)
    assert len(FashionMNIST(tmp_path / "d", url).test) == 40
    assert len(list((tmp_path / "d").glob("*.gz"))) == 4


def test_data_that_cannot_be_downloaded(here, nobody):
    here.refused(f"data=fashion_mnist data.url={nobody}", "is missing", "data.root")


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("kept", [0, 9, 5000])
def test_a_truncated_file_is_named(tmp_path, nobody, packed, kept):
    (path,) = write_fashion(tmp_path / "d", packed).glob("train-images*")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(Refusal, match=f"{path.name} is truncated"):
        FashionMNIST(path.parent, nobody)


@pytest.mark.slow
def test_the_fashion_experiment_runs(project, nobody):
    write_fashion(project.path / "data/fashion_mnist")
    project.run(
        f"-m experiment=fashion name=s data.url={nobody} train.max_steps=3 "
        "dataloader.num_workers=0,2"
    )
    a, b = project.jobs("s").values()
    assert a["weights_sha256"] == b["weights_sha256"] and "test/accuracy" in a["metrics"]
