"""A job's objects, built from its config and put in place on this rank."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from app.config.job import Job
from app.config.schema import Config
from app.errors import Refusal
from app.runtime.numerics import cudnn_mode
from app.runtime.plain import Runtime
from app.runtime.seeding import derive, seed_all
from app.training.batches import Epochs, MicroBatch
from app.training.buffers import Buffers
from app.training.building import build, build_callable, import_targets
from app.training.loading import Loader
from app.training.splits import Splits
from app.training.task_module import Outcome, TaskModule


@dataclass
class Session:
    config: Config
    runtime: Runtime
    sizes: dict[str, int]  # of the splits
    epochs: Epochs
    loaders: dict[str, Loader]
    module: TaskModule
    wrapped: nn.Module  # the module within its strategy
    buffers: Buffers
    notices: list[str]

    @property
    def micro_batch_size(self) -> int:
        return self.config.micro_batch_size(self.runtime.ranks.size)

    def forward(self, micro_batch: MicroBatch, batch: Any) -> tuple[Outcome, float]:
        """One pass, and how much it counts."""
        seed_all(micro_batch.seed, self.runtime.device)
        with self.runtime.precision.autocast():
            outcome: Outcome = self.wrapped(batch)
        if micro_batch.is_filler:
            return outcome, 0
        return outcome, len(micro_batch.samples) if outcome.weight is None else outcome.weight

    def execution(self) -> dict[str, Any]:
        """What really runs."""
        placement = self.runtime.placement
        batch_size = self.config.dataloader.batch_size
        pieces = -(-batch_size // self.micro_batch_size)
        return {
            "backend": placement.backend,
            "strategy": placement.strategy,
            "world_size": placement.world_size,
            "nodes": placement.nodes,
            "device": self.runtime.device.type,
            "gpus": placement.gpus,
            "precision": self.config.precision.name,
            "cudnn": cudnn_mode(self.config),
            "threads": torch.get_num_threads(),
            "micro_batch_size": -(-batch_size // pieces),
            "accumulation": -(-pieces // placement.world_size),
            "num_workers": self.config.dataloader.num_workers,
        }


@contextmanager
def open_session(job: Job, runtime: Runtime) -> Iterator[Session]:
    config, device = job.config, runtime.device
    import_targets(config, job.workdir)
    seed_all(derive(config.seed, "data"), device)
    splits = Splits.build(config.data)
    epochs = Epochs(config, splits.readers["train"].dataset, splits.sampler)
    module = _build_module(config, splits, device)
    buffers = Buffers(module)
    module.tolerates_constant_loss = runtime.is_whole_on_every_rank()
    if config.compile:
        module.use_compiler()
    wrapped = runtime.prepare(module)
    notices = [
        *runtime.notices,
        *runtime.precision.accommodate(module),
        *_keep_data_on_device(splits, config, device),
        *_layout_notices(config, runtime),
    ]
    loaders = {name: Loader(reader, config, device) for name, reader in splits.readers.items()}
    try:
        yield Session(
            config, runtime, splits.sizes(), epochs, loaders, module, wrapped, buffers, notices
        )
    finally:
        for loader in loaders.values():
            loader.close()


def _build_module(config: Config, splits: Splits, device: torch.device) -> TaskModule:
    seed_all(derive(config.seed, "task"), device)
    task = build_callable("task", config.task, "(model, batch) -> dict")
    arguments = splits.with_learned_sizes(config.model, task)
    # The seed itself, so that torch.manual_seed(seed) in a script gives the same weights.
    seed_all(config.seed, device)
    model = build("model", arguments)
    if not isinstance(model, nn.Module):
        raise Refusal(f"the model config built a {type(model).__name__}. Build an nn.Module.")
    module = TaskModule(model, task)
    if any(map(nn.parameter.is_lazy, itertools.chain(module.parameters(), module.buffers()))):
        example = splits.example()
        seed_all(derive(config.seed, "lazy modules"), device)
        with torch.no_grad():
            module.eval()(example)
    if config.mode != "eval" and not any(p.requires_grad for p in module.parameters()):
        raise Refusal("the model has no trainable parameters. Leave some unfrozen.")
    return module.train()


def _keep_data_on_device(splits: Splits, config: Config, device: torch.device) -> list[str]:
    willing = [r for r in splits.readers.values() if getattr(r.dataset, "on_device", False)]
    if device.type == "cpu" or not willing:
        return []
    if config.dataloader.num_workers:
        return ["workers cannot read from a GPU, so the data stays on the host"]
    for reader in willing:
        reader.keep_on(device)
    return []


def _layout_notices(config: Config, runtime: Runtime) -> list[str]:
    notices, ranks = [], runtime.ranks.size
    if cudnn_mode(config) != config.cudnn.name:
        notices.append("exact=true implies cudnn=deterministic")
    pieces = -(-config.dataloader.batch_size // config.micro_batch_size(ranks))
    if pieces < ranks:
        notices.append(
            f"a batch has {pieces} micro-batches, so {ranks - pieces} of {ranks} ranks add nothing"
        )
    return notices
