from typing import Any

from torch import Tensor, nn
from torch.nn import functional


class NextToken:
    """Trains a language model with the mean cross-entropy over tokens.

    A batch has `inputs`, `targets` with -100 for padding, and `tokens`, the number of targets that
    are not padding.
    """

    def __call__(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        logits = model(batch["inputs"])
        loss = functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
        tokens = batch["tokens"]  # one count for the batch, or a tensor with each sample's
        return {"loss": loss, "weight": tokens.sum() if isinstance(tokens, Tensor) else tokens}

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        """Return the likeliest next token at each position, and its probability."""
        probabilities, tokens = model(batch["inputs"]).float().softmax(dim=2).max(dim=2)
        return {"tokens": tokens, "probabilities": probabilities}
