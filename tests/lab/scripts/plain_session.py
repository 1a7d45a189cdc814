"""What each call of a `Session` means in plain torch, on whole batches and without samerun."""

import torch


class PlainStep:
    def __init__(self, batch, number, index, carried):
        self.batch, self.number, self.index, self.rows = batch, number, index, carried

    def __iter__(self):
        yield self.batch

    def backward(self, loss, weight=None):
        self.loss = loss
        loss.backward()

    def carry(self, **tensors):
        self.rows.update({name: tensor.detach() for name, tensor in tensors.items()})

    def carried(self, name):
        return self.rows[name][: len(self.batch[0])] if name in self.rows else None

    def mean_loss(self):
        return self.loss.item()


class PlainSession:
    def __init__(self):
        torch.manual_seed(0)
        self.modules, self.count = torch.nn.ModuleDict(), 0

    def setup(self, module, name="model"):
        self.modules[name] = module
        return module

    def track(self, **parts):
        pass

    log = track

    def epochs(self, count, start=0):
        return range(start, start + count)

    def steps(self, loader):
        carried = {}
        for index, batch in enumerate(loader):
            self.count += 1
            yield PlainStep(batch, self.count, index, carried)

    @torch.no_grad()
    def predict(self, loader, function):
        return function(torch.utils.data.default_collate(list(loader.dataset)))

    def evaluate(self, loader, function):
        return {name: float(mean) for name, mean in self.predict(loader, function).items()}

    def state_dict(self):
        return (self.modules if len(self.modules) > 1 else self.modules["model"]).state_dict()
