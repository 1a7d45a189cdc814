"""A whole training loop on the engine alone, with no Hydra, no config and no run folder.

python -m tests.core.plain_loop FOLDER LAST_STEP STRATEGY RANK RANKS
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from app.core.checkpoint import folders, weights
from app.core.checkpoint.checkpointer import Checkpointer
from app.core.checkpoint.optimizer_state import optimizer_parts
from app.core.checkpoint.stored import Checkpoint
from app.core.checkpoint.writing import Destination
from app.core.distributed.allocation import Allocation
from app.core.distributed.base import create_runtime
from app.core.distributed.placement import Placement, RuntimeOptions
from app.core.distributed.process_group import ProcessGroup
from app.core.gradients.accumulation import GradientAccumulator
from app.core.gradients.buffers import BufferSync
from app.core.gradients.loss_weights import LossWeights
from app.core.loading.loader import Loader
from app.core.loading.order.epochs import ListedEpochs
from app.core.loading.readers.reader import Reader
from app.core.loading.train_loader import TrainLoader

BATCH_SIZE, STEPS = 14, 7


class Points(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        if str(index) == os.environ.get("UNREADABLE"):
            raise OSError("this file is damaged")
        return super().__getitem__(index)


def build_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def build(is_noisy):
    """Return a model, and 40 samples, so that an epoch ends with a short batch."""
    torch.manual_seed(0)
    noise = [nn.BatchNorm1d(8), nn.Dropout(0.2)] if is_noisy else []
    model = nn.Sequential(nn.Linear(4, 8), *noise, nn.Tanh(), nn.Linear(8, 3))
    return model, Points(torch.randn(40, 4), torch.randint(3, (40,)))


def train(folder, runtime, last_step=STEPS, is_noisy=True):
    """Continue from the folder's newest checkpoint, if it has one, and save at `last_step`."""
    module, dataset = build(is_noisy)
    buffers = BufferSync(module, runtime.ranks)
    model = runtime.setup(module)
    optimizer, scheduler = build_optimizer(module)
    loss_weights = LossWeights(runtime.ranks)
    accumulator = GradientAccumulator(runtime, module.parameters(), buffers, loss_weights)
    epochs = ListedEpochs(dataset, BATCH_SIZE, seed=0, notices=runtime.notices, shuffle=is_noisy)
    loader = Loader(Reader(dataset, collate=None), runtime.device)
    batches = TrainLoader(epochs, loader, runtime, 0, STEPS, micro_batch_size=lambda _: 5)

    parts = {
        "model": weights.ModuleState(module, runtime),
        **optimizer_parts(optimizer, dict(module.named_parameters()), runtime),
        "scheduler": scheduler,
        "loss_weights": loss_weights,
    }
    first_step = 0
    for newest in folders.newest_first(folder)[:1]:
        Checkpoint(newest, runtime).load(parts)
        first_step = folders.step_of(newest)

    for step in range(first_step, last_step):
        optimizer.zero_grad()
        accumulator.begin(batches.batch(step))
        for micro_batch, (inputs, labels) in accumulator.micro_batches():
            with runtime.seeded_autocast(micro_batch.seed):
                loss = cross_entropy(model(inputs), labels)
            accumulator.backward(loss)
        if accumulator.reduce():
            runtime.step_optimizer(optimizer)
        scheduler.step()
    Checkpointer(parts, Destination(folder), runtime).save(last_step)


def main(folder, last_step, strategy, rank, size):
    torch.set_num_threads(1)
    placement = Placement(strategy, ranks_per_node=int(size))
    own = Allocation("test", int(size), nodes=1, rank=int(rank), local_rank=int(rank))
    ranks = ProcessGroup(placement, own, meeting=f"{folder}/meeting-{last_step}")
    runtime = create_runtime(placement, ranks, RuntimeOptions(exact=True))
    train(Path(folder), runtime, int(last_step))
    ranks.barrier()
    print(*sorted({".".join(name.split(".")[:2]) for name in sys.modules}))


if __name__ == "__main__":
    main(*sys.argv[1:])
