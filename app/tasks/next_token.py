from typing import Any

from torch import Tensor, nn
from torch.nn import functional


class NextToken:
    """Takes `inputs`, `targets` with -100 for padding, and `tokens`, the count of the others."""

    def __call__(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        logits = model(batch["inputs"])
        loss = functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
        tokens = batch["tokens"]  # of the batch, or of each sample
        return {"loss": loss, "weight": tokens.sum() if isinstance(tokens, Tensor) else tokens}

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        """The likeliest token after each of the inputs."""
        probabilities, tokens = model(batch["inputs"]).float().softmax(dim=2).max(dim=2)
        return {"tokens": tokens, "probabilities": probabilities}
