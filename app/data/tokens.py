"""Read flat files of token ids, as nanoGPT writes them, in windows for a language model."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.data.shards import SHARD_BYTES, Files, ShardedDataset, unreadable
from app.errors import Refusal

_SAMPLE_SIZE = 256  # how many of the first tokens are checked for a dtype that is too narrow
_MAX_HIGH_HALF = 3  # the most that the upper 16 bits hold, for a vocabulary of up to 2**18


class Tokens(ShardedDataset):
    """A dataset of consecutive windows of `context` tokens, with the next tokens as targets.

    No window crosses the end of a file, so the last few tokens of each file are left out.
    """

    def __init__(
        self, files: Files, dtype: str, context: int, vocabulary: int | None = None
    ) -> None:
        super().__init__(files, (".bin", ".npy"))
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
                self.notices.append(f"{path} is too short for one window")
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
        if not path.endswith(".npy"):
            if size % self._dtype.itemsize:
                reason = f"its {size:,} bytes are not a whole number of {self._dtype} tokens"
                raise unreadable(path, (f"{reason}, so it is cut short or has a different dtype"))
            if number == 0:
                self._refuse_halves_of_wider_tokens()
            return 0, size // self._dtype.itemsize
        try:
            array = np.lib.format.open_memmap(path, "r")
        except (ValueError, OSError) as error:
            raise unreadable(path, (f"it is cut short, or not a NumPy file ({error})")) from None
        if array.dtype != self._dtype or array.ndim != 1:
            raise Refusal(
                f"{path} holds {array.dtype} of shape {list(array.shape)}, not a flat array of "
                f"{self._dtype}. Set dtype to match, or save the tokens as a flat array."
            )
        return array.offset, len(array)


def _integer_dtype(name: str) -> np.dtype[Any]:
    try:
        dtype = np.dtype(name)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "iu":
        raise Refusal(f"dtype={name} is not an integer type. Give one such as uint16 or int32.")
    return dtype
