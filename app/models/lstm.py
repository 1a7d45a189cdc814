import torch
from torch import Tensor, nn
from torch.nn import functional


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
