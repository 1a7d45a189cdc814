"""A decoder in the form of GPT-2 (Radford et al. 2019), without biases."""

import math

from torch import Tensor, nn
from torch.nn import functional

from app.errors import Refusal


class GPT(nn.Module):
    """A decoder-only transformer that predicts the next token."""

    def __init__(
        self,
        vocabulary: int,
        context: int,
        layers: int = 4,
        heads: int = 4,
        width: int = 128,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise Refusal(f"model.heads={heads} must divide model.width={width}. Change one.")
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                # Layers that add to the residual stream start smaller, so that the variance of
                # their sum does not grow with the depth.
                residual_layers = 2 * layers if name.endswith("_out.weight") else 1
                nn.init.normal_(parameter, std=0.02 / math.sqrt(residual_layers))

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the next token's logits at each position. The output layer is the embedding."""
        stream = self.dropout(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])
        return functional.linear(self.norm(self.blocks(stream)), self.tokens.weight)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, stream: Tensor) -> Tensor:
        projected = self.attention_in(self.attention_norm(stream))
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in projected.chunk(3, 2)
        )
        dropout_p = self.dropout.p if self.training else 0.0
        attended = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout_p, is_causal=True
        )
        stream = stream + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        widened = functional.gelu(self.mlp_in(self.mlp_norm(stream)))
        result: Tensor = stream + self.dropout(self.mlp_out(widened))
        return result
