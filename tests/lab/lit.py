"""LightningModules and a data module as people write them. The Trainer trains the same."""

import copy
import itertools
import os
from pathlib import Path

import lightning
import torch
import torchmetrics
from recipes import net, points
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils import data


class Points(lightning.LightningDataModule):
    """23 samples to train on, in batches of 7, 7, 7 and 2."""

    def __init__(self, sets=1, shuffle=False, sampler=None, drop_last=False):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def prepare_data(self):
        with Path("prepared").open("a") as file:
            print(os.getpid(), file=file)
        torch.rand(3)

    def setup(self, stage):
        assert Path("prepared").exists() and self.trainer.world_size == 1
        self.stage, self.train = stage, points(23)
        if self.hparams.shuffle:
            self.train, _ = data.random_split(points(40), [23, 17])

    def train_dataloader(self):
        sampler = None
        if self.hparams.sampler == "endless":
            sampler = itertools.cycle(range(23))
        elif self.hparams.sampler:
            sampler = data.WeightedRandomSampler(torch.ones(23), 14, generator=torch.Generator())
        shuffle, drop_last = self.hparams.shuffle, self.hparams.drop_last
        return data.DataLoader(self.train, 7, shuffle, sampler, drop_last=drop_last)

    def val_dataloader(self):
        loaders = [data.DataLoader(points(13, seed=1), 4), data.DataLoader(points(5, seed=2), 3)]
        return loaders[: self.hparams.sets]

    def test_dataloader(self):
        assert self.stage == "test"
        return data.DataLoader(points(9, seed=3), 5, collate_fn=lambda s: data.default_collate(s))

    def predict_dataloader(self):
        return data.DataLoader(points(11, seed=4).tensors[0], 4)

    def teardown(self, stage):
        pass

    def state_dict(self):
        return {}


class Plain(lightning.LightningModule):
    def __init__(self, form="bare"):
        super().__init__()
        self.save_hyperparameters()
        self.net = net()

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        loss = functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self(batch[0])
        self.log("val_loss", functional.cross_entropy(logits, batch[1]))
        self.log("val_hits", (logits.argmax(1) == batch[1]).sum().float(), reduce_fx="sum")
        self.log("val_index", float(batch_idx + 10 * dataloader_idx), batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.trainer.model.parameters(), 0.05, eps=0.01)
        form, steps = self.hparams.form, self.trainer.estimated_stepping_batches
        if form == "bare":
            return optimizer
        if form == "list":
            return [optimizer]
        if form == "two lists":
            cosine = lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
            decay = lr_scheduler.ExponentialLR(optimizer, 0.8)
            return [optimizer], [cosine, {"scheduler": decay, "interval": "step", "frequency": 3}]
        if form == "dict":
            scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
            settings = {"scheduler": scheduler, "interval": "step"}
            return {"optimizer": optimizer, "lr_scheduler": settings}
        if form == "lambda":
            scheduler = lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch))
            return ({"optimizer": optimizer, "lr_scheduler": scheduler},)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.2, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": form}


class Template(lightning.LightningModule):
    """With the arguments and the habits of a lightning-hydra-template module."""

    def __init__(self, net, optimizer, scheduler, compile):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net
        for split in ("train", "val", "test"):
            setattr(self, f"{split}_hits", torchmetrics.Accuracy("multiclass", num_classes=3))
            setattr(self, f"{split}_mean", torchmetrics.MeanMetric())
        self.record = torchmetrics.MaxMetric()

    def setup(self, stage):
        assert not self.hparams.compile

    def on_train_start(self):
        self.record.reset()

    def shared(self, split, batch):
        logits = self.net(batch[0])
        hits, mean = getattr(self, f"{split}_hits"), getattr(self, f"{split}_mean")
        losses = functional.cross_entropy(logits, batch[1], reduction="none")
        hits(logits.argmax(1), batch[1])
        mean(losses)
        self.log_dict({f"{split}/acc": hits, f"{split}/loss": mean}, on_step=False, on_epoch=True)
        return {"loss": losses.mean(), "logits": logits}

    def training_step(self, batch, batch_idx):
        return self.shared("train", batch)

    def validation_step(self, batch, batch_idx):
        self.shared("val", batch)

    def test_step(self, batch, batch_idx):
        self.shared("test", batch)

    def on_train_epoch_end(self):
        """Nothing."""

    def on_validation_epoch_end(self):
        self.record(self.val_hits.compute())
        self.log("val/acc_best", self.record.compute(), sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        settings = {"scheduler": self.hparams.scheduler(optimizer=optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": settings | {"interval": "epoch"}}


class Busy(Plain):
    """A moving teacher, late unfreezing, lists of outputs and metrics that it computes itself."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.seen, self.outputs = [], []
        kinds = [torchmetrics.AUROC, torchmetrics.F1Score, torchmetrics.Precision]
        self.scores = torchmetrics.MetricCollection(
            [kind("multiclass", num_classes=3, average="macro") for kind in kinds], prefix="val_"
        )
        self.agreement = torchmetrics.PearsonCorrCoef()
        self.train_hits = torchmetrics.Accuracy("multiclass", num_classes=3)

    def setup(self, stage):
        if stage == "fit":
            self.gain = nn.Parameter(torch.ones(3))
            assert self.trainer.datamodule.stage in ("fit", "test", "predict")

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)

    def training_step(self, batch, batch_idx):
        logits, ramp = self(batch[0]) * self.gain, self.global_step / 10 + batch_idx / 5
        closeness = functional.mse_loss(logits, self.teacher(batch[0]))
        assert logits.device == self.device and self.trainer.training
        self.seen.append(batch[1])
        self.train_hits(logits, batch[1])
        self.log("train_acc", self.train_hits, on_step=True, on_epoch=True)
        return functional.cross_entropy(logits, batch[1]) + ramp * closeness

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for mean, now in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            mean.data.lerp_(now.data, 1 / (1 + self.global_step))

    def on_train_epoch_end(self):
        self.log("train_seen", float(len(torch.cat(self.seen))))
        self.log("train_rate", self.optimizers().param_groups[0]["lr"])
        self.seen.clear()

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.outputs.append({"loss": functional.cross_entropy(logits, batch[1])})
        self.scores.update(logits, batch[1])
        self.agreement.update(logits[:, 0], batch[0][:, 0])
        self.log_dict(self.scores)

    def on_validation_epoch_end(self):
        losses = self.all_gather(torch.stack([each["loss"] for each in self.outputs]))
        self.log_dict({"val_loss": losses.mean(), "val_first": losses[0]})
        self.log("val_agreement", self.agreement.compute())
        self.log("val_epoch", float(self.current_epoch))
        self.log("val_sample", self(torch.ones(1, 6, device=self.device)).sum())
        self.agreement.reset()
        self.outputs.clear()
        if self.logger:
            self.logger.experiment.add_text("note", "validated", self.global_step)


class OwnLoaders(Plain):
    def train_dataloader(self):
        return data.DataLoader(points(23), 7)

    def validation_step(self, batch, batch_idx):
        self.log("score", self(batch[0]).mean())

    def val_dataloader(self):
        return data.DataLoader(points(13, seed=1), 4)


class Odd(Plain):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.automatic_optimization, self.count = fault, fault != "manual", 0
        if fault.startswith(("on_", "backward")):
            setattr(self, fault, lambda *arguments: print(arguments[0][0].add_(1)))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch)
        self.count += 1
        if self.fault == "gather":
            self.all_gather(loss)
        if self.fault == "strategy":
            self.trainer.strategy.launcher.launch()
        if self.fault == "setting":
            self.trainer.limit_val_batches = 0
        return {"error": loss} if self.fault == "no_loss" else loss
