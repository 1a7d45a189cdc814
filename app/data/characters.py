"""Serve any text file as windows of characters for a language model."""

import math
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.data.text_files import read_text
from app.errors import Refusal

IGNORED = -100  # the default ignore_index of torch's cross-entropy


class Characters:
    """Holds the splits of one text, whose last `val_fraction` is for validation."""

    def __init__(
        self,
        root: str,
        context: int = 64,
        val_fraction: float = 0.1,
        sampler: Callable[..., Any] | None = None,
    ) -> None:
        if not 0 <= val_fraction < 1:
            raise Refusal(f"data.val_fraction={val_fraction} must be at least 0 and below 1.")
        if context < 1:
            raise Refusal(f"data.context={context} is out of range. Make it 1 or more.")
        # macOS may store é as e and an accent.
        text = unicodedata.normalize("NFC", read_text(Path(root).expanduser()))
        alphabet = "".join(sorted(set(text)))
        numbered = text.translate({ord(letter): token for token, letter in enumerate(alphabet)})
        tokens = np.frombuffer(numbered.encode("utf-32-le", "surrogatepass"), np.int32)
        kept = int((1 - val_fraction) * len(tokens))
        if kept < 2 * context or (val_fraction and len(tokens) - kept < 2):
            raise Refusal(
                f"{root} has {len(tokens)} characters, too few for data.context={context} and "
                f"data.val_fraction={val_fraction}. Use a longer text or a shorter context."
            )
        self.train = Windows(tokens[:kept], alphabet, context, shifts=True)
        self.val = Windows(tokens[kept:], alphabet, context, shifts=False) if val_fraction else None
        self.predict = self.val  # there is no `test`
        self.sampler = sampler


class Windows:
    """A dataset of consecutive windows of a text, so that an epoch is one pass over it.

    With `shifts`, which is for training, each window moves at random by less than its length.
    Otherwise the last window is padded, so that every character after the first is predicted
    exactly once.
    """

    def __init__(self, tokens: NDArray[Any], alphabet: str, context: int, shifts: bool) -> None:
        self.alphabet, self.vocabulary, self.context = alphabet, len(alphabet), context
        self._tokens, self._shifts = tokens, shifts

    def __len__(self) -> int:
        if self._shifts:
            return len(self._tokens) // self.context - 1
        return math.ceil((len(self._tokens) - 1) / self.context)

    def get_batch(self, indices: Tensor, seeds: Tensor) -> dict[str, Any]:
        starts = indices.numpy() * self.context
        if self._shifts:
            starts = starts + seeds.numpy() % self.context
        positions = starts[:, None] + np.arange(self.context + 1)
        rows = self._tokens.take(positions, mode="clip").astype(np.int64)
        is_real = positions[:, 1:] < len(self._tokens)
        return {
            "inputs": torch.from_numpy(rows[:, :-1].copy()),
            "targets": torch.from_numpy(np.where(is_real, rows[:, 1:], IGNORED)),
            # A plain number stays on the host, where reading it does not wait for a GPU.
            "tokens": int(is_real.sum()),
        }
