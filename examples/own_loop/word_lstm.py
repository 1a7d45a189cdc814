"""Train a word-level LSTM with truncated backpropagation: its state runs on from batch to batch."""

import argparse
import re
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import samerun

parser = argparse.ArgumentParser()
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=20)
parser.add_argument("--length", type=int, default=35)
parser.add_argument("--width", type=int, default=200)
parser.add_argument("--dropout", type=float, default=0.2)
args = parser.parse_args()


class WordLSTM(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(words, args.width), nn.Dropout(args.dropout)
        self.lstm = nn.LSTM(args.width, args.width, num_layers=2, batch_first=True)
        self.head = nn.Linear(args.width, words)

    def forward(self, tokens, state):
        """Return the logits and the next state, which has a row for each sample."""
        state = state and tuple(part.transpose(0, 1).contiguous() for part in state)
        outputs, state = self.lstm(self.dropout(self.embedding(tokens)), state)
        return self.head(self.dropout(outputs)), tuple(part.transpose(0, 1) for part in state)


session = samerun.Session()
words = re.findall(r"\w+|\S", args.text.read_text(encoding="utf-8").lower())
vocabulary = {word: number for number, word in enumerate(sorted(set(words)))}
tokens = torch.tensor([vocabulary[word] for word in words])
# Each row of a batch goes on with the text where that row of the batch before has ended.
rows = tokens[: len(tokens) // args.batch_size * args.batch_size].view(args.batch_size, -1)
batches = list(
    zip(rows[:, :-1].split(args.length, 1), rows[:, 1:].split(args.length, 1), strict=True)
)

model = session.setup(WordLSTM(len(vocabulary)))
optimizer = torch.optim.SGD(model.parameters(), lr=10)
session.track(optimizer=optimizer)

for epoch in session.epochs(args.epochs):
    for step in session.steps(batches):
        optimizer.zero_grad()
        for inputs, targets in step:
            logits, state = model(inputs, step.carried("state"))
            step.carry(state=state)
            loss = cross_entropy(logits.flatten(0, 1), targets.flatten())
            step.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
    print(f"epoch {epoch}: last loss {loss.item():.3f}")
