"""An ordinary Lightning project, which knows nothing of samerun."""

import gzip
from pathlib import Path

import lightning
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, TRAIN, VAL = 9, 20_000, 4_000


class Classifier(lightning.LightningModule):
    def __init__(self, lr, decay, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        settings = self.hparams
        return torch.optim.AdamW(
            self.parameters(), settings.lr, weight_decay=settings.decay, fused=True
        )


class Garments(lightning.LightningDataModule):
    def __init__(self, root):
        super().__init__()
        self.root = Path(root)

    def setup(self, stage):
        images = self._read("train-images-idx3-ubyte.gz", 16, 784).view(-1, 784) / 255
        labels = self._read("train-labels-idx1-ubyte.gz", 8, 1).long()
        self.train = TensorDataset(images[:TRAIN], labels[:TRAIN])
        self.val = TensorDataset(images[TRAIN:], labels[TRAIN:])

    def _read(self, name, header, size):
        with gzip.open(self.root / name) as file:
            content = file.read(header + size * (TRAIN + VAL))
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())

    def train_dataloader(self):
        return DataLoader(self.train, 128, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 1000)


def fit(model, root, callbacks=()):
    """Train with all of the Trainer's output turned off, and return the last validation loss."""
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        callbacks=list(callbacks),
    )
    trainer.fit(model, Garments(root))
    return trainer.callback_metrics["val_loss"].item()
