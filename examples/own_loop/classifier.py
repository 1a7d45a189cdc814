"""Train a small convolutional network on digits, with a learning rate that falls each epoch."""

import argparse

import torch
from digits import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import samerun

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--batch-size", type=int, default=64)
args = parser.parse_args()

session = samerun.Session()
images, labels = load_digits()
train_loader = DataLoader(
    TensorDataset(images[:1500], labels[:1500]), args.batch_size, shuffle=True
)
val_loader = DataLoader(TensorDataset(images[1500:], labels[1500:]), 99)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3),
    nn.GELU(),
    nn.Conv2d(16, 32, 3),
    nn.GELU(),
    nn.Flatten(),
    nn.Linear(512, 10),
)
session.setup(model)
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.8)
session.track(optimizer=optimizer, scheduler=scheduler)


def score(batch):
    logits = model(batch[0])
    accuracy = (logits.argmax(1) == batch[1]).float().mean()
    return {"loss": cross_entropy(logits, batch[1]), "accuracy": accuracy}


for epoch in session.epochs(args.epochs):
    for step in session.steps(train_loader):
        optimizer.zero_grad()
        for inputs, targets in step:
            step.backward(cross_entropy(model(inputs), targets))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    accuracy = session.evaluate(val_loader, score)["accuracy"]
    print(f"epoch {epoch}: accuracy {accuracy:.3f}")
    scheduler.step()
