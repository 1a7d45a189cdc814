import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss


def points(size, seed):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


class Taught(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)


class Teaching:
    def __init__(self):
        self.count = 0

    def __call__(self, model, batch):
        logits = model.student(batch[0])
        return {"loss": cross_entropy(logits, batch[1]) + mse_loss(logits, model.teacher(batch[0]))}

    def after_step(self, model, progress):
        self.count += 1
        for mean, now in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            mean.lerp_(now, 1 / (1 + self.count))
