"""Optuna's successive halving over the same grid, in two forked processes of one thread each."""

import itertools
import json
import multiprocessing
import random
import sys
from pathlib import Path

import garments
import lightning
import optuna
import torch

SETTINGS = list(itertools.product([0.0003, 0.003, 0.03], [0, 0.1, 1], [16, 64, 256]))
random.Random(0).shuffle(SETTINGS)  # as its GridSampler would


class Pruning(lightning.Callback):
    def __init__(self, trial):
        self.trial = trial

    def on_validation_end(self, trainer, module):
        self.trial.report(trainer.callback_metrics["val_loss"].item(), trainer.current_epoch + 1)
        if trainer.current_epoch + 1 < garments.EPOCHS and self.trial.should_prune():
            raise optuna.TrialPruned


def objective(trial):
    if trial.number >= len(SETTINGS):
        trial.study.stop()
        raise optuna.TrialPruned
    torch.manual_seed(0)
    model = garments.Classifier(*SETTINGS[trial.number])
    return garments.fit(model, sys.argv[1], [Pruning(trial)])


def open_study():
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    return optuna.create_study(
        storage="sqlite:///study.db", pruner=pruner, study_name="s", load_if_exists=True
    )


def work():
    torch.set_num_threads(1)
    open_study().optimize(objective)


open_study()
workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
Path("optuna.jsonl").write_text(json.dumps(SETTINGS[open_study().best_trial.number]))
