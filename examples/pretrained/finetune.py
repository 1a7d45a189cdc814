"""Fine-tuning a Hugging Face language model on a text file. Nothing here imports samerun."""

from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

IGNORED = -100  # by torch's cross-entropy


def pretrained(name: str, frozen: list[str]) -> nn.Module:
    """The stock class, so that weights.pt loads back into it. samerun puts it in train mode."""
    logging.disable_progress_bar()  # each rank would draw one
    # On a GPU, transformers would otherwise download kernels in mid-run, which few nodes can do.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    for pattern in frozen:
        matches = [p for key, p in model.named_parameters() if fnmatch(key, pattern)]
        if not matches:
            raise ValueError(f"model.frozen: no parameter of {name} is called {pattern}")
        for parameter in matches:
            parameter.requires_grad_(False)
    return model


class Paragraphs:
    """A sample is a paragraph, or a piece of a long one. The last of them are held out."""

    def __init__(self, root: str, tokenizer: str, length: int, val_fraction: float) -> None:
        encoder = AutoTokenizer.from_pretrained(tokenizer)
        try:
            text = Path(root).expanduser().read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{root} is not UTF-8 text. Save it as UTF-8.") from None
        paragraphs = [part.strip() for part in text.split("\n\n") if part.strip()]
        pieces = []
        for tokens in encoder(paragraphs, verbose=False)["input_ids"]:
            marked = torch.tensor([encoder.eos_token_id, *tokens, encoder.eos_token_id])
            pieces += [marked[at : at + length + 1] for at in range(0, len(marked) - 1, length)]
        kept = int((1 - val_fraction) * len(pieces))
        self.train, self.val = pieces[:kept], pieces[kept:] or None

    @staticmethod
    def collate(pieces: list[Tensor]) -> dict[str, Any]:
        rows = pad_sequence(pieces, batch_first=True, padding_value=IGNORED)
        return {
            "input_ids": rows[:, :-1].clamp(min=0),
            "attention_mask": rows[:, :-1] != IGNORED,
            "targets": rows[:, 1:],
            # A plain number stays on the host, where reading it does not wait for a GPU.
            "tokens": sum(len(piece) - 1 for piece in pieces),
        }


def next_token(model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
    """With `weight`, each token counts alike, whichever rank or micro-batch holds it."""
    logits = model(
        batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False
    ).logits
    loss = functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
    return {"loss": loss, "weight": batch["tokens"]}
