from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from app.errors import Refusal


class BasinLSTM(nn.Module):
    """Predicts streamflow from weather for many river basins, told apart by a one-hot input."""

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
        """Return the standardised flow on the last day of each window of weather.

        `weather` has the shape [samples, days, features], and `basin` has each sample's basin.
        """
        identity = functional.one_hot(basin, self.basins).to(weather.dtype)
        inputs = torch.cat([weather, identity.unsqueeze(1).expand(-1, weather.shape[1], -1)], 2)
        _, (last, _) = self.lstm(inputs)
        flow: Tensor = self.head(last[0]).squeeze(1)
        return flow


class BasinEnsemble(nn.Module):
    """Several `BasinLSTM`s that learn independently, and whose mean prediction is evaluated."""

    def __init__(self, members: int = 3, noise: float = 0.0, **member_arguments: Any) -> None:
        super().__init__()
        if members < 1:
            raise Refusal(f"model.members={members} is out of range. Make it 1 or more.")
        self.noise = noise
        self.members = nn.ModuleList(BasinLSTM(**member_arguments) for _ in range(members))

    def forward(self, weather: Tensor, basin: Tensor) -> Tensor:
        """Return the members' mean flow in eval mode, and [members, samples] in training mode.

        In training, each member gets its own input noise, and the loss is a mean over members too.
        """
        if not self.training:
            return torch.stack([member(weather, basin) for member in self.members]).mean(0)
        flows = []
        for member in self.members:
            noisy = weather + self.noise * torch.randn_like(weather)
            flows.append(member(noisy, basin))
        return torch.stack(flows)
