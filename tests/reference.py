"""One full-batch loop in plain torch, which shares no code with samerun."""

import math

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.harness import metrics_of
from tests.lab import lab


def reference(weighted, ema=None, init=None):
    """experiment=plain: batches of 11, 11 and 2. Returns the weights, losses and validation."""
    torch.manual_seed(0)
    model, train, val = lab.Net(), lab.Points(23), lab.Points(13, offset=1)
    if init:
        model.load_state_dict(torch.load(init))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(ema or 0))
    optimizer = torch.optim.SGD(lab.matrices_decay(model), lr=0.05, momentum=0.9, weight_decay=0.01)

    def loss_on(data, indices):
        squares = (model.predict(data.inputs[indices]) - data.targets[indices]).square()
        return squares[data.observed[indices].bool()].mean() if weighted else squares.mean()

    orders = [(torch.arange(24) + 3 * epoch) % 23 for epoch in range(3)]
    losses = {}
    for step, indices in enumerate(batch for order in orders for batch in order.split(11)):
        factor = (step + 1) / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 7)) / 2
        for group, peak in zip(optimizer.param_groups, [0.05, 0.02], strict=True):
            group["lr"] = peak * factor
        loss = loss_on(train, indices)
        if loss.isfinite():  # a batch with nothing observed makes no update
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.5)
            optimizer.step()
            losses[step + 1] = loss.item()
        average.update_parameters(model)
    model = average.module if ema else model
    return model.state_dict(), losses, loss_on(val, torch.arange(13)).item()


def assert_matches_reference(folder, result, weighted, tolerance=2e-5, **options):
    weights, losses, val_loss = reference(weighted, **options)
    stored = torch.load(folder / "weights.pt")
    torch.testing.assert_close(stored, dict(weights), atol=tolerance, rtol=tolerance)
    logged = {row["step"]: row["train/loss"] for row in metrics_of(folder) if "train/loss" in row}
    assert logged == pytest.approx(losses, rel=5 * tolerance)
    assert result["metrics"]["val/loss"] == pytest.approx(val_loss, rel=5 * tolerance)
