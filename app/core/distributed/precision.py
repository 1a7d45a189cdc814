"""Autocast and loss scaling, alike on every runtime and device."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from app.core.nested import map_tensors
from app.core.notices import Notices

HALF_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class Precision:
    """Holds the autocast context and the GradScaler for a precision such as bf16-mixed."""

    def __init__(self, name: str, device: torch.device, notices: Notices) -> None:
        self.name = name
        self._device, self._notices = device, notices
        self.scaler = torch.amp.GradScaler(device.type, enabled=name == "16-mixed")
        notices.add(*self._caveats())

    def autocast(self) -> AbstractContextManager[object]:
        if self.name not in HALF_DTYPES:
            return nullcontext()
        return torch.autocast(self._device.type, HALF_DTYPES[self.name])

    def _caveats(self) -> list[str]:
        """Return a notice if this device gains nothing from the precision."""
        on_cpu = self._device.type == "cpu"
        if on_cpu and self.name in HALF_DTYPES:
            return [f"{self.name} runs as asked, but on most CPUs it is slower than 32-true"]
        before_ampere = on_cpu or torch.cuda.get_device_capability(self._device) < (8, 0)
        if before_ampere and self.name == "tf32":
            return ["this device has no TF32, so tf32 computes as 32-true does"]
        if before_ampere and self.name == "bf16-mixed":
            return ["this GPU only emulates bf16, which is slower than 32-true; try 16-mixed"]
        return []

    def widen_float16_weights(self, model: nn.Module, trains: bool) -> None:
        """Convert trainable float16 weights to fp32 under 16-mixed, whose loss scaling needs that.

        Any other precision trains them as they are, like a plain loop, and adds a notice.
        """
        halves = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and parameter.dtype == torch.float16
        }
        if not halves or not (trains or self.scaler.is_enabled()):
            return
        found = f"{len(halves)} trainable weights, such as {next(iter(halves))}, are float16"
        if not self.scaler.is_enabled():
            self._notices.warn(
                f"{found}, in which small gradients and updates are lost; call .float() on the "
                "model, or use precision=16-mixed, which keeps them in float32"
            )
            return
        widened = set(halves.values())
        for layer in model.modules():
            own = list(layer.parameters(recurse=False))
            if not widened.isdisjoint(own):
                # A kernel such as batch norm's wants one type for all of the layer's tensors.
                for tensor in [*own, *layer.buffers(recurse=False)]:
                    if tensor.dtype == torch.float16:
                        tensor.data = tensor.data.float()
        self._notices.add(f"{found}; 16-mixed needs float32 ones, so they have been converted")

    def work_around_autocast(self, model: nn.Module) -> None:
        """Work around the layers of this model that autocast cannot run, and add a notice."""
        has_lstm = any(isinstance(module, nn.LSTM) for module in model.modules())
        if has_lstm and self._device.type == "cpu" and self.name in HALF_DTYPES:
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            self._notices.add(
                "oneDNN crashes on an LSTM under autocast, so oneDNN is turned off and the LSTM "
                "runs in fp32"
            )
        uses_cudnn = self._device.type == "cuda" and torch.backends.cudnn.enabled
        if uses_cudnn and self.name == "bf16-mixed":
            recurrent = [layer for layer in model.modules() if isinstance(layer, nn.RNNBase)]
            for layer in recurrent:
                # Not a closure, which in a deep copy of the model would run the original layer.
                layer.forward = partial(_forward_without_autocast, layer)
                self._notices.add(
                    "autocast would run cuDNN's recurrent layers in fp16 with no loss scaling, so "
                    "under bf16-mixed they run in fp32; 16-mixed runs them in half precision"
                )


def _forward_without_autocast(layer: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    """Run the layer with autocast off, on inputs that are cast to the dtype of its weights."""
    weight = next(layer.parameters())

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(weight.dtype) if tensor.is_floating_point() else tensor

    arguments = map_tensors(cast, arguments)
    keywords = {name: map_tensors(cast, value) for name, value in keywords.items()}
    with torch.autocast(weight.device.type, enabled=False):
        return type(layer).forward(layer, *arguments, **keywords)
