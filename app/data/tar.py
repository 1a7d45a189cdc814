"""Read tar files in WebDataset's layout, without unpacking them."""

import io
import json
import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from app.data.finding_files import FileFormat
from app.data.shards import Files, ShardedDataset
from app.data.tar_index import indexes_of
from app.errors import Refusal

_MAX_OPEN_INDEXES = 128
_FORMAT = FileFormat(
    "an uncompressed tar file", (".tar",), lambda start: start[257:262] == b"ustar"
)


def _decode_image(content: bytes) -> torch.Tensor:
    with Image.open(io.BytesIO(content)) as image:
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("cls", "cls2", "index", "id"), int),
    **dict.fromkeys(("txt", "text"), lambda content: content.decode("utf-8-sig")),
    **dict.fromkeys(("jpg", "jpeg", "png", "webp", "ppm", "pgm", "bmp"), _decode_image),
    "json": json.loads,
    "npy": lambda content: torch.from_numpy(np.load(io.BytesIO(content))),
}


class Tar(ShardedDataset):
    """A map-style dataset of the samples in uncompressed tar files.

    A sample is a dict with its name under `__key__`, and each file's bytes under its extension.
    With `decode`, files of known types are decoded.
    """

    def __init__(
        self,
        files: Files,
        decode: bool = False,
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        super().__init__(files, _FORMAT)
        self._decode, self._transform = decode, transform
        self._indexes = indexes_of(self.shard_files)
        self._extensions: list[list[str]] = []
        # For each shard: its file's number, its first sample in that file, and its byte range.
        self._shards: list[tuple[int, int, int, int]] = []
        sizes = []
        for number, index in enumerate(self._indexes):
            summary, first = index.summary(), 0
            self._extensions.append(summary["extensions"])
            for count, start, stop in summary["shards"]:
                self._shards.append((number, first, start, stop))
                sizes.append(count)
                first += count
        self._set_shard_sizes(sizes)
        self._rows: OrderedDict[int, NDArray[Any]] = OrderedDict()

    def __getitem__(self, index: int) -> Any:
        shard, row = self._locate(index)
        number, first, start, stop = self._shards[shard]
        self._prefetch(shard, number, start, stop)
        key, spans = self._rows_of(number)[first + row].item()
        sample: dict[str, Any] = {"__key__": os.fsdecode(key)}
        for extension, (offset, size) in zip(self._extensions[number], spans.tolist(), strict=True):
            if offset >= 0:
                sample[extension] = self._read(number, offset, size)
                if self._decode:
                    self._decode_in_place(sample, extension, number)
        return self._transform(sample) if self._transform else sample

    def _decode_in_place(self, sample: dict[str, Any], extension: str, number: int) -> None:
        decode = _DECODERS.get(extension.rpartition(".")[2], bytes)
        try:
            sample[extension] = decode(sample[extension])
        except (ValueError, OSError, EOFError, TypeError) as error:
            raise Refusal(
                f"cannot decode {sample['__key__']}.{extension} in {self.shard_files[number]}: "
                f"{error}. Repair it, or decode it in a `transform`."
            ) from None

    def _rows_of(self, number: int) -> NDArray[Any]:
        """Return the index rows of a file. Those of the most recently used files stay mapped."""
        if number not in self._rows:
            self._require_unchanged(number, self._file(number).fileno())
            self._rows[number] = self._indexes[number].rows()
            if len(self._rows) > _MAX_OPEN_INDEXES:
                self._rows.popitem(last=False)
        self._rows.move_to_end(number)
        return self._rows[number]
