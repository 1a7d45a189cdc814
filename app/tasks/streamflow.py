import math
import statistics
from typing import Any

from torch import Tensor, nn

_MAX_PLOTTED_BASINS = 8


class Streamflow:
    """Trains on the squared error of each basin's standardised flow.

    A split is scored by the Nash-Sutcliffe efficiency (NSE) of each basin.
    """

    def __call__(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
        simulated, spread = _simulate_flow(model, batch), batch["flow_spread"]
        outputs = {name: batch[name] for name in ("gauge", "day", "flow")}
        return {
            "loss": ((simulated - batch["flow"]) / spread).square().mean(),
            "outputs": outputs | {"simulated": simulated},
        }

    def predict(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
        """Return each sample's basin, date and simulated flow in mm a day."""
        return {
            "basin": [f"{gauge:08d}" for gauge in batch["gauge"].tolist()],
            "date": batch["day"].cpu().numpy().astype("datetime64[D]"),
            "flow": _simulate_flow(model, batch).clamp(min=0),
        }

    def score_split(self, outputs: dict[str, Tensor]) -> dict[str, Any]:
        """Return each basin's NSE, their mean and median, and a plot of the flows."""
        gauges, counts = outputs["gauge"].unique(return_counts=True)
        rows = outputs["gauge"].argsort(stable=True).split(counts.tolist())
        basins = {
            f"{gauge:08d}": {name: values[own] for name, values in outputs.items()}
            for gauge, own in zip(gauges.tolist(), rows, strict=True)
        }
        scores = {
            name: _nash_sutcliffe(days["flow"], days["simulated"]) for name, days in basins.items()
        }
        defined = [score for score in scores.values() if not math.isnan(score)] or [math.nan]
        return {
            "nse_mean": statistics.fmean(defined),
            "nse_median": statistics.median(defined),
            **{f"nse_{name}": score for name, score in scores.items()},
            "hydrograph": _hydrograph(basins, scores),
        }


def _simulate_flow(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    standardised: Tensor = model(batch["weather"], batch["basin"]).float()
    return batch["flow_mean"] + batch["flow_spread"] * standardised


def _nash_sutcliffe(observed: Tensor, simulated: Tensor) -> float:
    """Return the NSE, with negative simulated flows as 0, or NaN if `observed` is constant."""
    variance = observed.double().var(correction=0).item()
    error = (simulated.clamp(min=0).double() - observed).square().mean().item()
    return 1 - error / variance if variance else math.nan


def _hydrograph(basins: dict[str, dict[str, Tensor]], scores: dict[str, float]) -> object:
    """Plot the observed and the simulated flow of the first few basins."""
    # This import takes most of a second, which a refused run should not have to wait for.
    from matplotlib.figure import Figure

    drawn = list(basins)[:_MAX_PLOTTED_BASINS]
    figure = Figure(figsize=(12, 2 * len(drawn) + 0.5), layout="constrained")
    for axes, name in zip(figure.subplots(len(drawn), squeeze=False)[:, 0], drawn, strict=True):
        days = basins[name]["day"].numpy().astype("datetime64[D]")
        axes.plot(days, basins[name]["flow"], color="black", linewidth=0.7, label="observed")
        axes.plot(days, basins[name]["simulated"].clamp(min=0), linewidth=0.7, label="simulated")
        axes.set(title=f"{name}: NSE {scores[name]:.3f}", ylabel="mm a day")
    figure.axes[0].legend(loc="upper right")
    return figure
