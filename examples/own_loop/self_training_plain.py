"""Learn digits from 100 labels: after each epoch, the model labels those that it is sure of."""

import argparse

import torch
from digits import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--threshold", type=float, default=0.9)
args = parser.parse_args()

torch.manual_seed(0)
images, true_labels = load_digits()
labels = true_labels.clone()
labels[100:] = -1  # unknown
dataset = TensorDataset(images, labels)
everything = DataLoader(dataset, 256)

model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)


def probabilities(batch):
    return model(batch[0]).softmax(1)


for epoch in range(args.epochs):
    labelled = Subset(dataset, (labels >= 0).nonzero().flatten().tolist())
    for inputs, targets in DataLoader(labelled, 32, shuffle=True):
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    with torch.no_grad():
        confidence, guesses = torch.cat([probabilities(batch) for batch in everything]).max(1)
    is_new = (labels < 0) & (confidence > args.threshold)
    labels[is_new] = guesses[is_new]
    accuracy = (guesses == true_labels)[100:].float().mean()
    print(f"epoch {epoch}: {is_new.sum()} new labels, accuracy {accuracy:.3f}")
