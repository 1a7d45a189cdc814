"""A job's objects, built from its config and put in place on this rank."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from app import terminal
from app.config.schema import Config
from app.errors import Refusal
from app.runtime.memory import is_out_of_memory
from app.runtime.numerics import cudnn_mode
from app.runtime.plain import Runtime
from app.runtime.seeding import derive, seed_all
from app.training.average import Average
from app.training.batches import Epochs, MicroBatch, Share, deal
from app.training.buffers import Buffers
from app.training.building import build, build_callable
from app.training.loading import Loader
from app.training.splits import Splits
from app.training.task_module import Outcome, TaskModule


class Session:
    def __init__(self, config: Config, runtime: Runtime, splits: Splits) -> None:
        self.runtime, self.splits, self.sizes = runtime, splits, splits.sizes()
        self.module = module = _build_module(config, splits, runtime.device)
        self.buffers = Buffers(module)
        module.is_sharded = not runtime.is_whole_on_every_rank()
        if config.compile:
            module.use_compiler()
        self.wrapped = runtime.prepare(module)  # the module within its strategy
        self.average = Average(config.train.ema, module.model, runtime)
        # The sizes that were `auto`, and those of them that shrink when memory runs out.
        self.found: list[str] = []
        self.may_shrink: list[str] = []
        self.loaders: dict[str, Loader] = {}
        self.load_as(config)
        self.notices = [
            *splits.notices,
            *runtime.notices,
            *runtime.precision.accommodate(module),
            *_layout_notices(config, runtime, splits),
        ]

    def load_as(self, config: Config) -> None:
        """Take on a config that differs under `dataloader` alone."""
        self.close()
        device, readers = self.runtime.device, self.splits.readers
        self.config = config
        self.epochs = Epochs(config, readers["train"].dataset, self.splits.sampler)
        for reader in self.splits.willing_to_move():
            reader.keep_on(torch.device("cpu") if config.dataloader.workers else device)
        self.loaders = {name: Loader(reader, config, device) for name, reader in readers.items()}

    def close(self) -> None:
        for loader in self.loaders.values():
            loader.close()

    def serve_steps(self, first: int, end: int) -> Iterator[tuple[Share, Iterator[Any]]]:
        """This rank's shares of those steps, with their batches."""
        config, ranks, steps = self.config, self.runtime.ranks, self.epochs.steps
        size = config.micro_batch_size(ranks.size)

        def shares(begin: int) -> Iterator[Share]:
            batches = itertools.islice(self.epochs.rest_of_epoch(begin), end - begin)
            for step, batch in enumerate(batches, begin):
                yield deal(batch, size, ranks, derive(config.seed, "step", step))

        later = range(first - first % steps + steps, end, steps)
        epochs = map(shares, itertools.chain([first], later))
        # Workers that stay read on into the next epoch, so that it does not begin with a wait.
        # Under debug=overfit, validation needs them in between.
        persist = config.dataloader.persistent_workers and not config.debug.overfit
        for stream in [itertools.chain.from_iterable(epochs)] if persist else epochs:
            yield from self.loaders["train"].serve(stream)

    def forward(self, micro_batch: MicroBatch, batch: Any) -> tuple[Outcome, float]:
        """One pass, and how much it counts."""
        seed_all(micro_batch.seed, self.runtime.device)
        with self.runtime.precision.autocast():
            outcome: Outcome = self.wrapped(batch)
        if micro_batch.is_filler:
            return outcome, 0
        return outcome, len(micro_batch.samples) if outcome.weight is None else outcome.weight

    @contextmanager
    def scoring(self) -> Iterator[list[torch.Tensor]]:
        """The model as it is validated and stored. Yields its buffers, which are put back."""
        buffers = self.buffers.copy()
        self.module.eval()
        with torch.no_grad(), self.average.applied():
            yield buffers
        self.buffers.restore(buffers)
        self.module.train()

    def shrinks_after(self, error: Exception, key: str, share: Share) -> bool:
        """Halve a size that was `auto` if memory ran out, and say whether to try again."""
        failed = max(len(micro_batch.samples) for micro_batch in share.micro_batches)
        if not (key in self.may_shrink and is_out_of_memory(error) and failed > 1):
            return False
        self.config = self.config.loading(**{key: -(-failed // 2)})
        self.notices.append(
            f"a pass of {failed} samples ran out of memory, and is done again with "
            f"dataloader.{key}={-(-failed // 2)}"
        )
        terminal.notice(self.notices[-1])
        return True

    def found_sizes(self) -> dict[str, int]:
        return {key: getattr(self.config.dataloader, key) for key in self.found}

    def execution(self) -> dict[str, Any]:
        """What really runs."""
        config, placement = self.config, self.runtime.placement
        pieces = config.micro_batches(placement.world_size)
        return {
            "backend": placement.backend,
            "strategy": placement.strategy,
            "world_size": placement.world_size,
            "nodes": placement.nodes,
            "device": self.runtime.device.type,
            "gpus": placement.gpus,
            "precision": config.precision.name,
            "cudnn": cudnn_mode(config),
            "threads": torch.get_num_threads(),
            "micro_batch_size": -(-config.dataloader.batch_size // pieces),
            "accumulation": -(-pieces // placement.world_size),
            "eval_batch_size": config.eval_batch_size(placement.world_size),
            "num_workers": config.dataloader.workers,
        }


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
        splits.readers["train"].keep_on(torch.device("cpu"))  # where the model still is
        example = splits.example()
        seed_all(derive(config.seed, "lazy modules"), device)
        with torch.no_grad():
            module.eval()(example)
    if config.mode != "eval" and not any(p.requires_grad for p in module.parameters()):
        raise Refusal("the model has no trainable parameters. Leave some unfrozen.")
    if config.channels_last and device.type == "cpu":
        _refuse_narrow_shortcuts(model)
    return module.train()


def _refuse_narrow_shortcuts(model: nn.Module) -> None:
    """oneDNN writes past a buffer in their backward pass: uxlfoundation/oneDNN#6035."""
    for name, layer in model.named_modules():
        is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)
        if is_pointwise and layer.stride != (1, 1) and layer.weight.shape[1] < 16:
            raise Refusal(
                f"with channels_last on a CPU, torch crashes or gives wrong gradients for {name}, "
                "a strided 1×1 convolution of under 16 channels. Set channels_last=false."
            )


def _layout_notices(config: Config, runtime: Runtime, splits: Splits) -> list[str]:
    notices, ranks = [], runtime.ranks.size
    if runtime.device.type != "cpu" and config.dataloader.workers and splits.willing_to_move():
        notices.append("workers cannot read from a GPU, so the data stays on the host")
    if cudnn_mode(config) != config.cudnn.name:
        notices.append("exact=true implies cudnn=deterministic")
    if config.debug.eval_batches and not config.debug.overfit:
        most = config.debug.eval_batches * config.dataloader.batch_size
        if any(size > most for name, size in splits.sizes().items() if name != "train"):
            notices.append(f"debug.eval_batches scores only the first {most} samples of a split")
    if (pieces := config.micro_batches(ranks)) < ranks:
        notices.append(
            f"a batch has {pieces} micro-batches, so {ranks - pieces} of {ranks} ranks add nothing"
        )
    return notices
