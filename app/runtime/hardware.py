"""What a rank runs on."""

from typing import Any

import torch

from app.runtime.plain import Runtime


def hardware(runtime: Runtime) -> dict[str, Any]:
    on_gpu = runtime.device.type == "cuda"
    return {
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name(runtime.device) if on_gpu else None,
        "cuda": torch.version.cuda if on_gpu else None,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
    }
