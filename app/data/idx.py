"""Read the IDX format of the MNIST family: a header of sizes, then unsigned bytes."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import torch

from app.errors import Refusal

_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(path: Path, dimensions: int) -> torch.Tensor:
    def damaged(reason: str) -> Refusal:
        return Refusal(f"{path} {reason}. Delete it, and it will be downloaded again.")

    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise damaged(f"is truncated or damaged ({error})") from None
    header = 4 + 4 * dimensions
    if len(content) < header:
        raise damaged("is truncated within its header")
    if not content.startswith(_UNSIGNED_BYTES + bytes([dimensions])):
        raise damaged(f"is not an IDX file of bytes in {dimensions} dimensions")
    shape = struct.unpack_from(f">{dimensions}I", content, 4)
    found, promised = len(content) - header, math.prod(shape)
    if found != promised:
        fault = "truncated" if found < promised else "too long"
        raise damaged(f"is {fault}: it has {found} values, and its header promises {promised}")
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).reshape(shape).copy())
