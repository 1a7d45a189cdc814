"""Read flat files of token ids, as nanoGPT and llm.c write them, in windows."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.data.finding_files import FileFormat, unreadable
from app.data.shards import SHARD_BYTES, Files, ShardedDataset
from app.errors import Refusal

_SAMPLE_SIZE = 256  # how many of the first tokens are checked for a dtype that is too narrow
_MAX_HIGH_HALF = 3  # the most that the upper 16 bits hold, for a vocabulary of up to 2**18
# llm.c's header is 256 int32: a magic number, a version, the number of tokens, and then zeros.
_HEADER_BYTES = 1024
_TOKENS_MAGIC = (20240520, 20240801)  # for GPT-2's uint16 and Llama 3's uint32
_QUESTIONS_MAGIC = 20240522  # for multiple-choice questions, such as HellaSwag's
_FORMAT = FileFormat(
    "a flat .bin file of tokens, a NumPy file or one with llm.c's header",
    (".bin", ".npy"),
    lambda start: start.startswith(np.lib.format.MAGIC_PREFIX) or _magic(start) in _TOKENS_MAGIC,
)


class Tokens(ShardedDataset):
    """A dataset of consecutive windows of `context` tokens, with the next tokens as targets.

    No window crosses the end of a file, so the last few tokens of each file are left out.
    """

    def __init__(
        self, files: Files, dtype: str, context: int, vocabulary: int | None = None
    ) -> None:
        super().__init__(files, _FORMAT)
        self._dtype = _integer_dtype(dtype)
        if type(context) is not int or context < 1:
            raise Refusal(f"context={context} is out of range. Make it a count of 1 or more.")
        self.context, self._vocabulary = context, vocabulary
        if vocabulary is not None:
            self.vocabulary = vocabulary  # for `from_data`
        self._stride = context * self._dtype.itemsize
        windows_per_shard = max(1, SHARD_BYTES // self._stride)
        sizes, shards = [], []
        for number, path in enumerate(self.shard_files):
            start, tokens = self._extent(number)
            if not (windows := max(0, tokens - 1) // context):
                self.notices.append(
                    f"{path} is too short for one window of context={context}, and is left out"
                )
            for first in range(0, windows, windows_per_shard):
                sizes.append(min(windows_per_shard, windows - first))
                shards.append((number, start + first * self._stride))
        if not sizes:
            raise Refusal(
                f"{self.shard_files[0]} is too short for one window. Lower context={context}."
            )
        self._set_shard_sizes(sizes)
        self._shards = np.array(shards)  # each shard's file number, and byte offset in that file

    def __getitem__(self, index: int) -> dict[str, Any]:
        window = torch.from_numpy(self._read_windows([index])[0])
        return {"inputs": window[:-1], "targets": window[1:].clone(), "tokens": self.context}

    def get_batch(self, indices: Tensor, seeds: Tensor) -> dict[str, Any]:
        windows = self._read_windows(indices.tolist())
        return {
            "inputs": torch.from_numpy(windows[:, :-1].copy()),
            "targets": torch.from_numpy(windows[:, 1:].copy()),
            "tokens": len(windows) * self.context,
        }

    def _read_windows(self, indices: list[int]) -> NDArray[np.int64]:
        """Return one row of `context + 1` tokens for each index."""
        contents, numbers = [], []
        for shard, row in map(self._locate, indices):
            number, start = self._shards[shard].tolist()
            self._prefetch(shard, number, start, start + self.shard_sizes[shard] * self._stride)
            length = self._stride + self._dtype.itemsize
            contents.append(self._read(number, start + row * self._stride, length))
            numbers.append(number)
        windows = np.frombuffer(b"".join(contents), self._dtype).astype(np.int64)
        windows = windows.reshape(len(indices), self.context + 1)
        if self._vocabulary is not None:
            out_of_range = np.argwhere((windows < 0) | (windows >= self._vocabulary))
            if len(out_of_range):
                row, column = out_of_range[0]
                raise Refusal(
                    f"{self.shard_files[numbers[row]]} holds the token {windows[row, column]}, "
                    f"which is outside vocabulary={self._vocabulary}. Check the vocabulary, and "
                    f"that dtype={self._dtype} is right."
                )
        return windows

    def _refuse_halves_of_wider_tokens(self) -> None:
        """Refuse the first file if its tokens seem to be twice as wide as `dtype`.

        The halves of such tokens are within any vocabulary, and a model would reach a low loss on
        them, so nothing else would show the mistake.
        """
        first = np.frombuffer(self._read(0, 0, _SAMPLE_SIZE * self._dtype.itemsize), self._dtype)
        if len(first) == _SAMPLE_SIZE and first[1::2].max() <= _MAX_HIGH_HALF < first[::2].max():
            raise Refusal(
                f"every second token of {self.shard_files[0]} is about 0, so the tokens seem wider "
                f"than dtype={self._dtype}. Set the dtype they were saved with or, if this one is "
                "right, save them as .npy."
            )

    def _extent(self, number: int) -> tuple[int, int]:
        """Check a file, and return the byte offset of its first token and its number of tokens."""
        path, size = self.shard_files[number], self.file_sizes[number]
        start = self._read(number, 0, _HEADER_BYTES)
        if start.startswith(np.lib.format.MAGIC_PREFIX) or path.lower().endswith(".npy"):
            return self._extent_of_array(path)
        if _has_header(start, size):
            return _HEADER_BYTES, self._count_in_header(path, start, size)
        if size % self._dtype.itemsize:
            reason = f"its {size:,} bytes are not a whole number of {self._dtype} tokens"
            raise unreadable(path, f"{reason}, so it is cut short or has a different dtype")
        if number == 0:
            self._refuse_halves_of_wider_tokens()
        return 0, size // self._dtype.itemsize

    def _count_in_header(self, path: str, header: bytes, size: int) -> int:
        """Return the number of tokens in llm.c's header, if the file's size and `dtype` fit it."""
        if _magic(header) == _QUESTIONS_MAGIC:
            raise Refusal(f"{path} holds llm.c's multiple-choice questions. Leave it out.")
        count, widths = _count(header), _widths_that_fit(header, size)
        if not widths:
            reason = (
                f"its llm.c header counts {count:,} tokens, which do not fit its {size:,} bytes"
            )
            raise unreadable(path, f"{reason}, so it is cut short or damaged")
        if self._dtype.itemsize not in widths:
            right = f"uint{8 * widths[0]}"
            raise Refusal(
                f"{path} holds {right} tokens by its llm.c header, not {self._dtype}. "
                f"Set dtype={right}."
            )
        return count

    def _extent_of_array(self, path: str) -> tuple[int, int]:
        try:
            array = np.lib.format.open_memmap(path, "r")
        except (ValueError, OSError) as error:
            raise unreadable(path, f"it is cut short, or not a NumPy file ({error})") from None
        if array.dtype != self._dtype or array.ndim != 1:
            raise Refusal(
                f"{path} holds {array.dtype} of shape {list(array.shape)}, not a flat array of "
                f"{self._dtype}. Set dtype to match, or save the tokens as a flat array."
            )
        return array.offset, len(array)


def _has_header(start: bytes, size: int) -> bool:
    """Recognize llm.c's header by its magic number or, since forks change that, by its layout."""
    if _magic(start) in (*_TOKENS_MAGIC, _QUESTIONS_MAGIC):
        return True
    return size > _HEADER_BYTES and not any(start[64:]) and bool(_widths_that_fit(start, size))


def _widths_that_fit(header: bytes, size: int) -> list[int]:
    """Return the bytes a token may take, for the header's count to give the file's size."""
    return [width for width in (2, 4) if _HEADER_BYTES + _count(header) * width == size]


def _magic(header: bytes) -> int:
    return int.from_bytes(header[:4], "little")


def _count(header: bytes) -> int:
    return int.from_bytes(header[8:12], "little")


def _integer_dtype(name: str) -> np.dtype[Any]:
    try:
        dtype = np.dtype(name)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "iu":
        raise Refusal(f"dtype={name} is not an integer type. Give one such as uint16 or int32.")
    return dtype
