"""Checking that the task's loss is a mean over samples, wherever a batch is cut into parts.

A run weighs each part's loss by its number of samples. That is right if the two parts of a few
samples then give the loss of the whole, which this module tries.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from app.core.fingerprints import digest
from app.core.loading.batches import LocalBatch, MicroBatch, Samples
from app.core.loading.forking import try_in_fork
from app.core.loading.readers.reader import Reader
from app.core.nested import map_tensors, tensors_in, to_device
from app.core.seeding import derive
from app.safeguards.inventory import Fingerprints, Kind
from app.safeguards.policy import has_room_for_a_trial
from app.training.data.data_loaders import DataLoaders
from app.training.model.wrapped import WrappedModel

_TRIED_STEPS = 3  # the samples of one trial may happen to have equally many labels
_FEWEST = 3  # this many samples are tried where a pass holds only one
_DRAWS = 3  # the whole is run with this many seeds, to see how random its loss is
# A loss may be off by these shares of its size.
_ROUNDING, _HALF_PRECISION_ROUNDING, _CHANCE = 3e-5, 2e-2, 0.25
_HALVES = (torch.float16, torch.bfloat16)


class _Cut(NamedTuple):
    """A few samples, collated as a whole and in two parts."""

    samples: Samples
    whole: Any
    parts: list[Any]
    sizes: list[int]  # of the parts


class MeanCheck:
    """Adds a notice if cutting a batch changes its loss. Every rank makes the same calls."""

    def __init__(self, model: WrappedModel, loaders: DataLoaders) -> None:
        self._model, self._loaders, self._runtime = model, loaders, model.runtime
        self._is_settled = bool(model.batch_loss) or not self._runtime.notices.safeguards_are_on
        self._tried_steps, self._tried_sets = 0, set[str]()

    def after_step(self, batch: LocalBatch) -> None:
        """Try the samples of a step's first micro-batch, in the first steps that were cut."""
        if batch.global_micro_batches > 1 and self._tried_steps < _TRIED_STEPS:
            samples, start = batch.micro_batches[0].samples, _FEWEST * self._tried_steps
            self._tried_steps += 1
            self._try("train", samples if len(samples) > 1 else slice(start, start + _FEWEST))

    def before_scoring(self, split: str) -> None:
        """Try each of a split's sets once, if it is scored in parts of the run's batches."""
        config = self._loaders.config
        size = config.eval_batch_size(self._runtime.ranks.size)
        if size == config.dataloader.batch_size or config.debug.overfit:
            return
        for key in self._loaders.dataset_names(split):
            if key not in self._tried_sets:
                self._tried_sets.add(key)
                self._try(key, slice(max(_FEWEST, size)))

    def _try(self, key: str, samples: Samples | slice) -> None:
        """Try these samples of a set, or those at these indices."""
        if self._is_settled:
            return
        ranks, splits = self._runtime.ranks, self._loaders.splits
        reader = splits.readers[key]
        # All ranks run the same inputs, so that under FSDP they run the same blocks.
        if reader in splits.on_device_readers():
            cut = _read(reader, ranks.broadcast(samples), is_on_device=True)
        else:
            # A dataset must not notice these reads, since it may have a generator of its own.
            read = partial(_read, reader, samples, is_on_device=False)
            cut = ranks.broadcast(try_in_fork(read, None) if ranks.is_main else None)
        if cut and has_room_for_a_trial(self._model.inventory):
            self._run_passes(key, cut)

    def _run_passes(self, key: str, cut: _Cut) -> None:
        model, module, seed = self._model, self._model.module, self._loaders.config.seed
        passes = [(cut.whole, draw) for draw in range(_DRAWS)] + [(part, 0) for part in cut.parts]
        progress, precision, losses = module.progress, _HighestPrecision(model), []
        # In eval mode, neither dropout nor batch norm makes a sample's loss depend on its batch.
        with model.eval_mode(averaged=False):
            attributes = model.inventory.snapshot(Kind.LOOSE, [])
            buffers = [model.inventory.fingerprints(Kind.BUFFER)]
            module.progress = replace(progress, split=key)
            for inputs, draw in passes:
                micro_batch = MicroBatch(cut.samples, 0, derive(seed, "mean check", draw), True)
                on_device = to_device(inputs, self._loaders.batch_device)
                returned = model.trial_pass(micro_batch, on_device, precision.applied)
                buffers.append(model.inventory.fingerprints(Kind.BUFFER))
                model.buffers.roll_back()
                returned = returned if isinstance(returned, Mapping) else {"loss": returned}
                self._is_settled |= "weight" in returned
                loss = returned.get("loss")
                if self._is_settled or not isinstance(loss, Tensor) or loss.numel() != 1:
                    break
                losses.append(loss.to("cpu", non_blocking=True))
            module.progress = progress
            model.inventory.restore(attributes)
        if len(losses) == len(passes):
            self._runtime.defer(
                partial(self._compare, losses, cut.sizes, precision.rounding, buffers)
            )

    def _compare(
        self, losses: list[Tensor], sizes: list[int], rounding: float, buffers: list[Fingerprints]
    ) -> None:
        # A layer that adapts to each batch, as in quantization-aware training, has its own notice.
        if any(each != buffers[0] for each in buffers):
            return
        wholes, parts = (
            [each.item() for each in losses[:_DRAWS]],
            [each.item() for each in losses[_DRAWS:]],
        )
        joined = sum(loss * size for loss, size in zip(parts, sizes, strict=True)) / sum(sizes)
        scale, spread = max(map(abs, wholes + parts)), max(wholes) - min(wholes)
        # Of a random loss, only a gross difference counts, such as that between a sum and a mean.
        tolerance = scale * (_CHANCE if spread > rounding * scale else rounding) + 10 * spread
        # A part's loss is NaN if none of its labels counts.
        is_off = abs(joined - wholes[0]) > tolerance or (
            math.isnan(joined) and math.isfinite(sum(wholes))
        )
        if is_off:
            count = "`weight`"
            if self._loaders.config.is_lightning():
                count = "`mean_over`, which is its `weight`"
            self._runtime.notices.warn(
                "the loss is no mean over samples, so it depends on how a batch is cut into "
                f"micro-batches: {sum(sizes)} samples give {wholes[0]:.6g} together, and "
                f"{joined:.6g} in two parts. If it is a mean over tokens or the like, also return "
                f"their count as {count}; if it is a sum, return the mean; if it compares "
                "samples, compute it in `batch_loss`",
                kind=MeanCheck,
            )


def _read(reader: Reader, samples: Samples | slice, is_on_device: bool) -> _Cut | None:
    """Collate the samples as a whole and in two parts. Return None if that cannot be done."""
    if isinstance(samples, slice):
        samples = reader.first_samples(samples.stop)[samples]
    count = len(samples)
    if count < 2:
        return None
    # Parts of different sizes are less likely to have the same share of labels by chance.
    border = max(1, (count - 1) // 2)
    spans = [slice(border), slice(border, None)]
    whole = reader.read_or_raise(samples)
    # To compare two reads on a GPU, the host would have to wait for it.
    if not is_on_device and digest(whole) == digest(reader.read_or_raise(samples, seed=1)):
        parts = [reader.read_or_raise(samples[span]) for span in spans]
    elif all(tensor.shape[:1] == (count,) for tensor in tensors_in(whole)):
        # The collate function may draw random numbers, as one that masks tokens does.
        parts = [map_tensors(itemgetter(span), whole) for span in spans]
    else:
        return None
    return _Cut(replace(samples, items=None), whole, parts, [border, count - border])


class _HighestPrecision(TorchFunctionMode):
    """Runs a pass in fp32 as far as the model allows, and notes how much its loss is rounded."""

    def __init__(self, model: WrappedModel) -> None:
        super().__init__()
        self.rounding, self._runtime = _ROUNDING, model.runtime
        has_half_weights = any(p.dtype in _HALVES for p in model.inventory.parameters.values())
        self._needs_autocast = has_half_weights or model.runtime.options.low_precision

    @contextmanager
    def applied(self) -> Iterator[None]:
        matmul, convolution = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        without_autocast = torch.autocast(self._runtime.device.type, enabled=False)
        try:
            with nullcontext() if self._needs_autocast else without_autocast, self:
                yield
        finally:
            torch.set_float32_matmul_precision(matmul)
            torch.backends.cudnn.allow_tf32 = convolution

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.dtype in _HALVES:
            self.rounding = _HALF_PRECISION_ROUNDING
        return result
