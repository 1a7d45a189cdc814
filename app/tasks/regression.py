from torch import Tensor, nn

from app.errors import Refusal


class Regression:
    """Trains on batches of (inputs, targets) with the mean squared error, and reports the MAE."""

    # Tells `outputs: from_data` that whole-numbered targets are values too, and not classes.
    continuous_targets = True

    def __call__(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        inputs, targets = batch
        predictions = model(inputs).float()
        if predictions.numel() != targets.numel():
            raise Refusal(
                f"the model predicts {list(predictions.shape)} for targets of "
                f"{list(targets.shape)}. Give it one output for each value of a target."
            )
        # Outputs of [n, 1] against targets of [n] would broadcast to [n, n].
        errors = predictions - targets.reshape(predictions.shape).float()
        return {"loss": errors.square().mean(), "mae": errors.detach().abs().mean()}

    def predict(self, model: nn.Module, batch: Tensor | tuple[Tensor, ...]) -> dict[str, Tensor]:
        predictions = model(batch if isinstance(batch, Tensor) else batch[0])
        return {"prediction": predictions.squeeze(1) if predictions.ndim == 2 else predictions}
