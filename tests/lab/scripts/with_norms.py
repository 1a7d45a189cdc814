import norms
import parts
import torch

import samerun

session = samerun.Session()
model = session.setup(norms.Convolutions())
optimizer = parts.sgd(model.parameters(), lr=0.02)
session.track(optimizer=optimizer)
for _ in session.epochs(2):
    for step in session.steps(torch.utils.data.DataLoader(parts.points(), 11)):
        optimizer.zero_grad()
        for batch in step:
            step.backward(model.loss(*batch)["loss"])
        optimizer.step()
