"""One LightningModule and one data module, under samerun and under Lightning's Trainer."""

import contextlib
import os
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.benchmarks.peers import RATE, begin
from tests.benchmarks.throughput import WITHOUT_END, WORKERS, compare, peer
from tests.benchmarks.turns import Clock, Contender, race
from tests.benchmarks.workloads import WORKLOADS, Garments

MLP = WORKLOADS["MLP"]
TRAINERS = {
    "the Trainer at its defaults": False,
    "the Trainer, barebones and waiting passively": True,
}


class Module(lightning.LightningModule):
    def __init__(self, address):
        super().__init__()
        self.model, self.clock = MLP.model(), Clock(address)

    def training_step(self, batch):
        self.clock.tick()
        loss = MLP.loss_of(self.model, batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), RATE)


class DataModule(lightning.LightningDataModule):
    def __init__(self, root, augmented, workers=0):
        super().__init__()
        self.dataset, self.workers = Garments(root), workers
        if not augmented:
            images, labels = self.dataset.images[:, None] / 255, self.dataset.labels
            self.dataset = TensorDataset(images, torch.tensor(labels))

    def train_dataloader(self):
        return DataLoader(
            self.dataset,
            MLP.batch,
            shuffle=True,
            drop_last=True,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            multiprocessing_context="fork" if self.workers else None,
        )


def by_trainer(address, root, augmented, workers, barebones):
    begin("MLP")
    os.chdir(Path(address).parent)
    trainer = lightning.Trainer(devices=1, max_epochs=-1, barebones=barebones)
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        trainer.fit(Module(address), DataModule(root, augmented, workers))


def _by_samerun(bench, root, augmented, workers):
    def start(address):
        return bench.start(
            f"--config-dir conf task=lightning {WITHOUT_END} dataloader.num_workers={workers} "
            f"model=null +model._target_={__name__}.Module +model.address={address} data=null "
            f"+data._target_={__name__}.DataModule +data.root={root} +data.augmented={augmented}"
        )

    return Contender(bench.path, "samerun", start, workers)


def lightning_module(bench, data, rounds):
    root = data / MLP.place
    for what, augmented in [("a `TensorDataset`", False), ("augmented samples", True)]:
        contenders = [_by_samerun(bench, root, augmented, n) for n in WORKERS]
        contenders += [
            peer(
                bench,
                name,
                by_trainer,
                root,
                augmented,
                n,
                barebones,
                workers=n,
                is_tuned=barebones,
            )
            for name, barebones in TRAINERS.items()
            for n in WORKERS
        ]
        best = race(contenders, rounds)
        for name in TRAINERS:
            compare("MLP", best, "samerun", name, f"The MLP's module, on {what}")
