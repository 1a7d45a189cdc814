from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass
class Classification:
    """Trains on batches of (inputs, labels) with cross-entropy, and reports the accuracy."""

    label_smoothing: float = 0.0

    def __call__(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        inputs, labels = batch
        logits = model(inputs)
        return {
            "loss": functional.cross_entropy(logits, labels, label_smoothing=self.label_smoothing),
            "accuracy": (logits.argmax(dim=1) == labels).mean(dtype=torch.float32),
        }

    def predict(self, model: nn.Module, batch: Tensor | tuple[Tensor, ...]) -> dict[str, Tensor]:
        logits = model(batch if isinstance(batch, Tensor) else batch[0])
        probability, predicted = logits.float().softmax(dim=1).max(dim=1)
        return {"class": predicted, "probability": probability}
