"""experiment=parts as a researcher would write it: one process, whole batches, no samerun."""

import math

import torch

from tests.lab import parts


def by_hand(model="Plain", task="classify", optimizer="sgd", clip=None, decay=True, skip=()):
    """The last weights, and the gradient's norm by step."""
    torch.manual_seed(0)
    model = getattr(parts, model) if isinstance(model, str) else model
    model, task, data = model(), getattr(parts, task), parts.points()
    optimizer = getattr(parts, optimizer)(model.parameters())
    peaks, norms = [group["lr"] for group in optimizer.param_groups], {}
    getattr(optimizer, "train", list)()
    batches = [each for epoch in (0, 1) for each in torch.arange(24).roll(3 * epoch).split(8)]
    for step, indices in enumerate(batches):
        if step + 1 in skip:
            continue
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            if peak and decay:
                group["lr"] = peak * (1 + math.cos(math.pi * step / 6)) / 2
        model.zero_grad()
        task(model, data[indices])["loss"].backward()
        used = [parameter for parameter in model.parameters() if parameter.grad is not None]
        norms[step + 1] = math.sqrt(sum(p.grad.to_dense().square().sum() for p in used))
        for parameter in used if clip else []:
            parameter.grad = parameter.grad * min(1, clip / norms[step + 1])
        optimizer.step()
    getattr(optimizer, "eval", list)()
    return dict(model.state_dict()), norms


def command(model="Plain", task="classify", optimizer="sgd", clip=None, decay=True):
    """The same, as overrides."""
    return (
        f"experiment=parts model._target_=parts.{model} task._target_=parts.{task} "
        f"optimizer._target_=parts.{optimizer} train.clip_norm={clip or 'null'} "
        f"scheduler={'cosine' if decay else 'constant'}"
    )


def stopped_after(step):
    return f"+callbacks.stop._target_=parts.Stopper +callbacks.stop.after={step}"


def assert_as_by_hand(folder, tolerance=2e-5, **case):
    found = torch.load(folder / "weights.pt")
    torch.testing.assert_close(found, by_hand(**case)[0], atol=tolerance, rtol=tolerance)
