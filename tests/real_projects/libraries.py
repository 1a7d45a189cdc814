"""A tiny model of each library with its data, built as the library's own `fit` builds them.

Each function returns the pair. Nothing shuffles or drops out, so that the Trainer can agree.
"""

import functools
from unittest import mock

import lightning
import numpy as np
import pandas as pd
import pytorch_lightning
import torch


def model(library):
    return _pair(library)[0]


def data(library):
    return _pair(library)[1]


def _pair(library):
    torch.manual_seed(0)
    return globals()[library]()


class Loaders(lightning.LightningDataModule):
    def __init__(self, train, val):
        super().__init__()
        self.train_dataloader = functools.partial(_itself, train)
        self.val_dataloader = functools.partial(_itself, val)


def _itself(loader):
    return loader


def _given_to_the_trainer(fit):
    """Call a library's `fit`, and return what it would have given to `Trainer.fit`."""

    class Reached(BaseException):
        pass

    def catch(trainer, model, train_dataloaders=None, val_dataloaders=None, datamodule=None, **_):
        if hasattr(train_dataloaders, "train_dataloader"):
            datamodule = train_dataloaders
        raise Reached(model, datamodule or Loaders(train_dataloaders, val_dataloaders))

    with (
        mock.patch.object(lightning.Trainer, "fit", catch),
        mock.patch.object(pytorch_lightning.Trainer, "fit", catch),
    ):
        try:
            fit()
        except Reached as reached:
            return reached.args
    raise AssertionError("the library has not called the Trainer")


def _series(count, length):
    times, noise = np.arange(length), np.random.default_rng(0).normal(size=(count, length))
    return (np.sin(times / 3 + np.arange(count)[:, None]) + noise / 9 + 3).astype("float32")


def _table(count, length):
    ids, times = np.divmod(np.arange(count * length), length)
    return pd.DataFrame(
        {"unique_id": ids.astype(str), "ds": times, "y": _series(count, length).ravel()}
    )


def chemprop():
    from chemprop import data, models, nn

    molecules = ["C" * size + end for size in range(1, 9) for end in ("O", "N", "Cl")]
    points = [data.MoleculeDatapoint.from_smi(s, np.array([len(s) / 5])) for s in molecules]
    train, val = (
        data.build_dataloader(data.MoleculeDataset(part), 6, shuffle=False)
        for part in (points[:18], points[18:])
    )
    passing, head = nn.BondMessagePassing(d_h=8), nn.RegressionFFN(input_dim=8, hidden_dim=8)
    return models.MPNN(passing, nn.MeanAggregation(), head), Loaders(train, val)


def darts():
    from darts import TimeSeries
    from darts.models import NBEATSModel

    train, val = map(TimeSeries.from_values, _series(2, 40))
    forecaster = NBEATSModel(
        8, 2, num_stacks=2, num_layers=1, layer_widths=8, batch_size=8, random_state=0
    )
    options = {"shuffle": False}
    return _given_to_the_trainer(
        lambda: forecaster.fit(train, val_series=val, dataloader_kwargs=options)
    )


def neuralforecast():
    from neuralforecast import NeuralForecast
    from neuralforecast.models import MLP

    network = MLP(2, 6, hidden_size=8, batch_size=4, windows_batch_size=None, max_steps=12)
    fit = functools.partial(NeuralForecast([network], freq=1).fit, _table(12, 20), val_size=2)
    module, datamodule = _given_to_the_trainer(fit)
    datamodule.shuffle_train = False
    return module, datamodule


def pytorch_forecasting():
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    table = _table(2, 20)
    lengths = {"max_encoder_length": 6, "max_prediction_length": 2}
    train = TimeSeriesDataSet(
        table, "ds", "y", ["unique_id"], time_varying_unknown_reals=["y"], **lengths
    )
    val = TimeSeriesDataSet.from_dataset(train, table, predict=True)
    module = TemporalFusionTransformer.from_dataset(
        train, hidden_size=8, attention_head_size=1, dropout=0.0, learning_rate=0.01
    )
    return module, Loaders(*(each.to_dataloader(False, batch_size=8) for each in (train, val)))


def scvi():
    import anndata
    from scvi.model import SCVI

    counts = anndata.AnnData(np.random.default_rng(0).poisson(3, (40, 12)).astype("float32"))
    SCVI.setup_anndata(counts)
    options = {"use_batch_norm": "none", "dropout_rate": 0.0}
    cells = SCVI(counts, n_hidden=8, n_latent=2, **options)
    splitting = {"batch_size": 10, "train_size": 0.75, "shuffle_set_split": False}
    return _given_to_the_trainer(lambda: cells.train(3, check_val_every_n_epoch=1, **splitting))
