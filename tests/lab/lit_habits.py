"""Modules and data modules with the habits that are easiest to get wrong."""

import collections

import lightning
import numpy as np
import torch
import torchmetrics
from lit import Plain, Points
from recipes import points
from torch.nn import functional
from torch.utils import data


class Attentive(Plain):
    """Its hooks read what was logged, and fill a buffer for its steps."""

    def __init__(self):
        super().__init__()
        self.hits = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.register_buffer("bank", torch.zeros(()))
        self.threshold, self.by_loader = 0.5, [[]]
        self.by_name = collections.defaultdict(list)

    def training_step(self, batch, batch_idx):
        self.hits(self(batch[0]), batch[1])
        loss = functional.cross_entropy(self(batch[0]), batch[1])
        self.log_dict({"hits": self.hits, "step_loss": loss})
        return loss

    def on_train_epoch_end(self):
        self.log("epoch_hits", self.hits.compute())
        self.log("last_loss", self.trainer.callback_metrics["step_loss"])

    def on_validation_epoch_start(self):
        self.bank.fill_(7)

    def validation_step(self, batch, batch_idx, prefix="val"):
        self.log(f"{prefix}_loss", functional.cross_entropy(self(batch[0]), batch[1]) + self.bank)
        self.by_loader[0].append(batch[1])
        self.by_name["labels"] += batch[1].tolist()

    def on_validation_epoch_end(self):
        self.log("val_seen", self.trainer.callback_metrics["val_loss"])
        self.log("val_count", float(len(torch.cat(self.by_loader[0]))))
        self.log("val_labels", float(len(self.by_name["labels"])))
        self.threshold, self.by_loader = float(self.current_epoch), [[]]
        self.by_name.clear()
        self.bank.zero_()

    def predict_step(self, batch, batch_idx, scale=1.0):
        return {"first": batch[:, 0] * scale}


class Masked(Plain):
    def training_step(self, batch):
        labels = batch[1].masked_fill(batch[0][:, 5] > 0.5, -100)
        loss = functional.cross_entropy(self(batch[0]), labels)
        return {"loss": loss, "mean_over": (labels >= 0).sum()}


class Calibrates(Plain):
    def setup(self, stage):
        self.register_buffer("temperature", torch.ones(self.trainer.datamodule.hparams.sets))

    def on_validation_epoch_end(self):
        self.temperature.fill_(2)


class Metered(Plain):
    def __init__(self):
        super().__init__()
        self.meter, self.confusion = Meter(), np.zeros(3)

    def training_step(self, batch):
        np.add.at(self.confusion, batch[1].numpy(), 1)
        return super().training_step(batch)

    def validation_step(self, batch, batch_idx):
        self.meter.total += functional.cross_entropy(self(batch[0]), batch[1]).item()

    def on_validation_epoch_end(self):
        self.log("val_loss", self.meter.total)
        self.meter.total = 0


class Meter:
    total = 0


class Curriculum(Plain):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.scale = 1.0 + self.current_epoch


class AugmentsItself(Plain):
    def setup(self, stage):
        self.train_set, self.val_set = data.random_split(points(36), [23, 13])
        self.own_indices = self.val_set.indices

    def train_dataloader(self):
        return data.DataLoader(self.train_set, 7)

    def val_dataloader(self):
        return data.DataLoader(self.val_set, 13)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + self.training, batch[1]]

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", (batch[0] - points(36)[self.own_indices][0]).abs().max())


class Scaled(data.Dataset):
    def __init__(self):
        self.scale, self.points = 1.0, points(23)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index][0] * self.scale, self.points[index][1]


class Staged(Points):
    """One dataset for all stages, and loaders with samplers."""

    def setup(self, stage):
        if stage == "fit":
            self.train = Scaled()
        else:
            self.train.scale = 0.0

    def val_dataloader(self):
        return data.DataLoader(points(9, seed=1), batch_sampler=[[0, 5, 7, 8], [1, 2], [3, 4, 6]])

    def test_dataloader(self):
        return data.DataLoader(self.train, 7)

    def predict_dataloader(self):
        return data.DataLoader(torch.arange(10.0)[:, None].repeat(1, 6), 2, sampler=[7, 2, 9])


class OwnOrder(data.Sampler):
    def __init__(self, counts):
        self.chance, self.counts, self.epochs = np.random.RandomState(0), counts, 0

    def __len__(self):
        return 23

    def __iter__(self):
        self.epochs += self.counts
        return iter(np.roll(self.chance.permutation(23), self.epochs).tolist())


class Sampled(lightning.LightningDataModule):
    def __init__(self, counts=False):
        super().__init__()
        self.counts = counts

    def train_dataloader(self):
        return data.DataLoader(points(23), 7, sampler=OwnOrder(self.counts))


class Collecting(Plain):
    """Keeps some lists on the CPU and others on its device, and prepares batches with NumPy."""

    def __init__(self):
        super().__init__()
        self.labels, self.losses, self.predictions = [], [], []

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [torch.from_numpy(np.tanh(batch[0].numpy())), batch[1]]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        assert batch[0].device == self.device
        return batch

    def training_step(self, batch):
        losses = functional.cross_entropy(self(batch[0]), batch[1], reduction="none")
        self.labels.append(batch[1].cpu())
        self.losses.append(losses.detach())
        assert torch.cat(self.losses).device == self.device
        return losses.mean()

    def on_train_epoch_end(self):
        losses = torch.cat(self.losses)
        assert losses.device == self.device
        self.log("label_sum", float(torch.cat(self.labels).numpy().sum()))
        self.log("mean_loss", losses.mean())
        self.labels.clear()
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.predictions.append(self(batch[0]).cpu())

    def on_validation_epoch_end(self):
        self.log("val_largest", float(torch.cat(self.predictions).numpy().max()))
        self.predictions.clear()
