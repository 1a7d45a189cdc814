"""What a rank runs on, and how much memory it has used."""

import resource
import sys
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


def peak_memory(runtime: Runtime) -> dict[str, int | None]:
    """The largest peak of any rank. Every rank must ask."""
    on_gpu = runtime.device.type == "cuda"
    unit = 1 if sys.platform == "darwin" else 1024
    host, allocated, reserved = runtime.ranks.highest(
        [
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
            torch.cuda.max_memory_allocated() if on_gpu else 0,
            torch.cuda.max_memory_reserved() if on_gpu else 0,
        ]
    )
    return {
        "host_peak_bytes": host,
        "allocated_peak_bytes": allocated if on_gpu else None,
        "reserved_peak_bytes": reserved if on_gpu else None,
    }
