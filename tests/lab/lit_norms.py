"""The model of norms.py in LightningModules."""

import lightning
import norms
import parts
import torchmetrics


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = norms.Convolutions(), torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        self.log("first_input", batch[0][:, 0].mean())
        self.seen.update(len(batch[0]))
        loss = self.net.loss(*batch)["loss"]
        self.seen.update(100 * len(batch[0]))
        self.log("own_loss", loss)
        self.log("seen", self.seen, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return parts.sgd(self.parameters(), lr=0.02)


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
