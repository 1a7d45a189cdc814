"""A check of exact FSDP's gradients, which does not rely on FSDP.

exact.py depends on how FSDP lays out, scales and hands over its buffers. FSDP's docs do not
promise any of that, so another version of torch could give a wrong gradient with no error. This
check takes a few numbers of every parameter's gradient as autograd leaves them, adds them as plain
torch would, and compares the sums with the sharded gradient, to the bit.
"""

from functools import partial

import torch
from torch import Tensor, nn

from app.core.distributed.base import Runtime
from app.core.fingerprints import is_audited
from app.core.gradients.tree_reduce import TreeSum
from app.errors import Refusal

_SAMPLES_PER_PARAMETER = 32
# This many gradients are checked at the start, since the first may prove nothing. It is 0 behind a
# layer that starts at zero, it may overflow in fp16, and it may cover only one of several updates.
_FIRST_GRADIENTS = 16


class GradientCheck:
    """Compares a sample of each sharded gradient with a sum that is computed without FSDP."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, runtime: Runtime) -> None:
        """Prepare to check a sharded module, whose gradients are added in `dtype`."""
        self._runtime, self._dtype = runtime, dtype
        self._parameters = {
            name: parameter
            for name, parameter in module.named_parameters()
            if runtime.is_sharded_by_rows(parameter) and parameter.requires_grad
        }
        self._samples: dict[str, Tensor] = {}
        self._gradient_count, self._is_active = 0, False

    def begin_gradient(self) -> None:
        """Decide whether the gradient of the coming passes is checked."""
        self._gradient_count += 1
        is_due = self._gradient_count <= _FIRST_GRADIENTS or is_audited(self._gradient_count)
        self._is_active = is_due and bool(self._parameters)
        self._tree = TreeSum()

    def note_gradient(self, name: str, whole: Tensor) -> None:
        """Take the sample of a gathered parameter's gradient, before FSDP reduces it."""
        if self._is_active and whole.grad is not None:
            sample = whole.grad.flatten()[:: _stride(whole)]
            self._samples[name] = sample.to(self._dtype, copy=True)

    def end_pass(self, indices: range) -> None:
        """Add the samples of all ranks, which have run these micro-batches. It is a collective."""
        if not self._is_active:
            return
        samples, self._samples, ranks = self._samples, {}, self._runtime.ranks
        own = [samples.get(name, self._zeros(p)) for name, p in self._parameters.items()]
        rows = ranks.all_gather_tensor(torch.cat(own)).view(ranks.size, -1)
        for index, row in zip(indices, rows, strict=False):
            self._tree.push(index, 1, row.clone())

    @torch.no_grad()
    def compare(self) -> None:
        """Stop the run unless this rank's rows of each `.grad` have the expected numbers."""
        if not self._is_active:
            return
        parameters = self._parameters.values()
        sums = self._tree.total().split([_sample_size(parameter) for parameter in parameters])
        verdicts = torch.stack(list(map(self._matches, parameters, sums)))
        self._runtime.defer(partial(self._refuse_mismatch, verdicts.to("cpu", non_blocking=True)))

    def _matches(self, parameter: Tensor, sums: Tensor) -> Tensor:
        """Return a flag on the device for whether this rank's rows agree with the sampled sums."""
        if parameter.grad is None:
            return (sums == 0).all()
        start = self._runtime.own_rows(parameter.shape[0]).start * parameter.shape[1:].numel()
        stride = _stride(parameter)
        found = self._runtime.to_local(parameter.grad).flatten()[-start % stride :: stride]
        in_earlier_rows = len(range(0, start, stride))
        expected = sums[in_earlier_rows:][: len(found)].to(found.dtype)
        return ((found == expected) | (found.isnan() & expected.isnan())).all()

    def _refuse_mismatch(self, verdicts: Tensor) -> None:
        for name, matches in zip(self._parameters, verdicts.tolist(), strict=True):
            if not matches:
                raise Refusal(
                    f"under torch {torch.__version__}, FSDP's gradient for {name} differs from "
                    "plain torch's, which exact=true does not allow. Use strategy=ddp, or a "
                    "version of torch that docs/contributing.md lists as tested."
                )

    def _zeros(self, parameter: Tensor) -> Tensor:
        return torch.zeros(_sample_size(parameter), dtype=self._dtype, device=self._runtime.device)


def _stride(parameter: Tensor) -> int:
    """Return the distance between sampled numbers. An even one would often stay in one column."""
    return (parameter.numel() // _SAMPLES_PER_PARAMETER) | 1


def _sample_size(parameter: Tensor) -> int:
    return len(range(0, parameter.numel(), _stride(parameter)))
