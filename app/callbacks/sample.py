from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass
class SampleText:
    """Logs text sampled from a character-level model after each validation."""

    length: int = 300
    temperature: float = 0.8
    every_rank = True  # run.with_model() needs all ranks

    def on_validation(self, run: Any) -> None:
        alphabet, context = run.data["train"].alphabet, run.data["train"].context

        def write(model: nn.Module) -> list[int]:
            tokens = torch.tensor([[alphabet.index("\n")]], device=run.device)
            for _ in range(self.length):
                logits = model(tokens[:, -context:])[:, -1].float() / self.temperature
                tokens = torch.cat([tokens, logits.softmax(1).multinomial(1)], dim=1)
            return tokens[0, 1:].tolist()

        run.log({"sample": "".join(alphabet[token] for token in run.with_model(write))})
