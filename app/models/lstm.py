from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from app.errors import Refusal


class BasinLSTM(nn.Module):
    """One model for all basins, which it tells apart by a one-hot input."""

    def __init__(
        self,
        features: int,
        basins: int,
        hidden: int = 64,
        dropout: float = 0.3,
        forget_bias: float = 3.0,
    ) -> None:
        super().__init__()
        self.basins = basins
        self.lstm = nn.LSTM(features + basins, hidden, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(hidden, 1))
        with torch.no_grad():
            # An open forget gate lets snow and groundwater last for months from the start.
            self.lstm.get_parameter("bias_hh_l0")[hidden : 2 * hidden] = forget_bias

    def forward(self, weather: Tensor, basin: Tensor) -> Tensor:
        """The standardised flow on the last day of each window of [samples, days, features]."""
        identity = functional.one_hot(basin, self.basins).to(weather.dtype)
        inputs = torch.cat([weather, identity.unsqueeze(1).expand(-1, weather.shape[1], -1)], 2)
        _, (last, _) = self.lstm(inputs)
        flow: Tensor = self.head(last[0]).squeeze(1)
        return flow


class BasinEnsemble(nn.Module):
    """LSTMs that each learn by themselves, and are scored by their mean."""

    def __init__(self, members: int = 3, noise: float = 0.0, **of_a_member: Any) -> None:
        super().__init__()
        if members < 1:
            raise Refusal(f"model.members={members} is out of range. Make it 1 or more.")
        self.noise = noise
        self.members = nn.ModuleList(BasinLSTM(**of_a_member) for _ in range(members))

    def forward(self, weather: Tensor, basin: Tensor) -> Tensor:
        """In training it has a row for each member, over which the loss is a mean too."""
        if not self.training:
            return torch.stack([member(weather, basin) for member in self.members]).mean(0)
        noisy = (weather + self.noise * torch.randn_like(weather) for _ in self.members)
        return torch.stack([m(own, basin) for m, own in zip(self.members, noisy, strict=True)])
