"""LightningModules with plateau schedulers or gradients in validation, and a task's subclass."""

import torch
from lit import Plain
from torch.nn import functional

from app.adapters.lightning import LightningTask


class Waiting(Plain):
    """No value is ever good enough, so the rate falls each time that the scheduler acts again."""

    def __init__(self, threshold=0.9, **settings):
        super().__init__()
        self.threshold, self.settings = threshold, settings

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.7, patience=0, threshold=self.threshold
        )
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss", **self.settings}]


class Salient(Plain):
    def on_validation_start(self):
        torch.set_grad_enabled(True)

    def validation_step(self, batch, batch_idx):
        inputs = batch[0].clone().requires_grad_()
        loss = functional.cross_entropy(self(inputs), batch[1], reduction="sum")
        loss.backward()
        self.log_dict({"val_loss": loss / len(inputs), "val_saliency": inputs.grad.abs().mean()})


class Announcing(LightningTask):
    def after_epoch(self, model, progress):
        return {"announced": progress.epoch}
