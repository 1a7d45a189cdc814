"""The loops that a researcher would write instead. Each runs until its clock ends it."""

import ctypes
import itertools
import logging
import os
import warnings

import lightning
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from tests.benchmarks.turns import Clock, as_tuple
from tests.benchmarks.workloads import WORKLOADS

RATE = 1e-3


def _device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def _loop(work, model, optimizer, batches, clock, backward=torch.Tensor.backward):
    while True:
        for batch in batches:
            clock.tick()
            backward(work.loss_of(model, as_tuple(batch)))
            if work.clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), work.clip)
            optimizer.step()
            optimizer.zero_grad()


def _plain(work, model, optimizer, loader, clock):
    device = _device()
    batches = (
        [part.to(device, non_blocking=True) for part in as_tuple(batch)]
        for _ in itertools.count()
        for batch in loader
    )
    _loop(work, model, optimizer, batches, clock)


def _fabric(work, model, optimizer, loader, clock):
    runner = lightning.Fabric(accelerator=_device(), devices=1)
    model, optimizer = runner.setup(model, optimizer)
    _loop(work, model, optimizer, runner.setup_dataloaders(loader), clock, runner.backward)


def _accelerate(work, model, optimizer, loader, clock):
    runner = Accelerator(cpu=_device() == "cpu")
    _loop(work, *runner.prepare(model, optimizer, loader), clock, runner.backward)


def _trainer(work, model, optimizer, loader, clock):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            clock.tick()
            return work.loss_of(self.model, as_tuple(batch))

        def configure_optimizers(self):
            return optimizer

    # barebones turns off logging, checkpoints and the progress bar.
    lightning.Trainer(
        accelerator=_device(), devices=1, barebones=True, max_epochs=-1, gradient_clip_val=work.clip
    ).fit(Module(), loader)


PEERS = {
    "plain torch": _plain,
    "Fabric": _fabric,
    "Lightning Trainer": _trainer,
    "Accelerate": _accelerate,
}


def _loader(dataset, batch_size, workers):
    return DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=_device() == "cuda",
        multiprocessing_context="fork" if workers else None,
    )


def per_sample(address, workload, root, peer, workers, build=None, is_fused=False):
    work = begin(workload)
    model = work.model().to(_device())
    loader = _loader((build or work.per_sample)(root), work.batch, workers)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=is_fused or None)
    PEERS[peer](work, model, optimizer, loader, Clock(address))


def accelerate_on_two_ranks(address, workload, root, workers, build, rank):
    work, threads = begin(workload), _join_two_ranks(address, rank)
    os.environ.update(OMP_NUM_THREADS=str(threads), LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    buckets = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    runner = Accelerator(cpu=_device() == "cpu", kwargs_handlers=[buckets])
    torch.set_num_threads(threads)
    model = work.model()
    loader = _loader((build or work.per_sample)(root), work.batch // 2, workers)
    prepared = runner.prepare(model, torch.optim.AdamW(model.parameters(), RATE), loader)
    assert isinstance(prepared[0], torch.nn.parallel.DistributedDataParallel)
    _loop(work, *prepared, Clock(address), runner.backward)


def _join_two_ranks(address, rank):
    """Return the number of threads for this rank."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    backend = "nccl" if _device() == "cuda" else "gloo"
    torch.distributed.init_process_group(
        backend, f"file://{address}.store", world_size=2, rank=rank
    )
    return max(1, torch.get_num_threads() // 2)


def streamed(address, read, folder, workers):
    """A plain loop with the MLP, on the `IterableDataset` that `read` makes."""
    work, stream = begin("MLP"), read(folder)
    model = work.model().to(_device())
    loader = DataLoader(
        stream,
        None if getattr(stream, "is_batched", False) else work.batch,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
    )
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    _plain(work, model, optimizer, loader, Clock(address))


def tuned(address, workload, root):
    """samerun's pipeline by hand: whole batches, channels_last, fused AdamW, a tuned malloc."""
    work = begin(workload)
    model = work.model().to(_device(), memory_format=torch.channels_last)
    batches = _whole_batches(work, root, work.batch, _device())
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    _loop(work, model, optimizer, batches, Clock(address))


def on_two_ranks(address, workload, root, strategy, rank):
    """That pipeline under Fabric, with DDP or FSDP as their manuals set them up."""
    work, threads = begin(workload), _join_two_ranks(address, rank)

    def shard(model, meshes):
        for part in [*getattr(model, "blocks", model), model]:
            if list(part.parameters()):
                fully_shard(part, mesh=meshes["data_parallel"])
        return model

    runner = lightning.Fabric(
        accelerator=_device(),
        devices=2,
        strategy=DDPStrategy(gradient_as_bucket_view=True)
        if strategy == "ddp"
        else ModelParallelStrategy(shard, data_parallel_size=2, tensor_parallel_size=1),
        plugins=TorchElasticEnvironment(),
    )
    runner.launch()
    torch.set_num_threads(threads)
    model = work.model()
    # FSDP refuses weights in that order.
    model = model.to(memory_format=torch.channels_last) if strategy == "ddp" else model
    model = runner.setup_module(model)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    batches = _whole_batches(work, root, work.batch // 2, runner.device)
    _loop(work, model, optimizer, batches, Clock(address), runner.backward)


def begin(workload):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # samerun's 32-true has it off
    return WORKLOADS[workload]


def _whole_batches(work, root, size, device):
    for parameter in (-1, -3):
        ctypes.CDLL(None).mallopt(parameter, 1 << 30)
    data = work.whole_batches(root)
    if hasattr(data, "to"):
        data.to(device)
    while True:
        for indices in torch.randperm(len(data))[: len(data) // size * size].split(size):
            batch = work.as_tuple(data.get_batch(indices, torch.randint(2**62, (size,))))
            batch = [part.to(device, non_blocking=True) for part in batch]
            if batch[0].ndim == 4:
                batch[0] = batch[0].to(memory_format=torch.channels_last)
            yield batch
