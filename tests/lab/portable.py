"""Data and tasks for four kinds of model, with augmentation by NumPy and Pillow."""

import json
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.nn import functional

from app.models.cnn import CNN
from app.models.gpt import GPT
from app.models.lstm import BasinLSTM
from app.models.mlp import MLP

MODELS = {
    "mlp": lambda: MLP([1, 12, 12], 5, [67], dropout=0.1),
    "cnn": lambda: CNN([1, 12, 12], 5, [8, 20]),
    "lstm": lambda: BasinLSTM(12, 5, hidden=24),
    "gpt": lambda: GPT(vocabulary=37, context=12, layers=1, heads=2, width=40, dropout=0.1),
}


def model(kind):
    return MODELS[kind]()


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        pixels = np.random.RandomState(index).randint(256, size=(20, 20), dtype=np.uint8)
        image = Image.fromarray(pixels).rotate(np.random.uniform(-20, 20), Image.BILINEAR)
        image = image.filter(ImageFilter.GaussianBlur(0.6)).resize((12, 12), Image.BICUBIC)
        values = np.asarray(image, np.float32) / 255 + 0.01
        # NumPy has other code for each of these on a processor with AVX-512.
        values = np.exp(np.log(values) * np.float32(np.random.uniform(0.8, 1.2))) ** 1.1
        values = np.tanh(values @ np.sin(values)) + np.random.normal(0, 0.1, (12, 12))
        return torch.from_numpy((values - values.mean()).astype(np.float32))[None], index % 5


def task(model, batch):
    images, labels = batch
    if isinstance(model, BasinLSTM):
        return functional.mse_loss(model(images[:, 0], labels), images[:, 0, 0, 0])
    if isinstance(model, GPT):
        tokens = (images[:, 0, 0] * 100).long() % 37
        return functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())
    return functional.cross_entropy(model(images), labels)


class NoteProcess:
    """Shows which process trains, and on which processor."""

    def on_start(self, run):
        with Path("processes.jsonl").open("a") as file:
            note = {"pid": os.getpid(), "processor": torch.cpu.get_capabilities()["cpu_name"]}
            print(json.dumps(note), file=file)
