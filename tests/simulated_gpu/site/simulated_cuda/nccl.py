"""NCCL's place in a process group, filled by a second gloo.

torch registers it for CUDA tensors alone, as it does NCCL. So a group without a backend for the
CPU refuses a CPU tensor. `collective` in kernels.h hands it views on the host.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options, device=None):
        super().__init__(store, rank, size, options._timeout)

    # torch calls these two around an abort.
    def _group_start(self):
        pass

    def _group_end(self):
        pass


def install():
    dist.ProcessGroupNCCL = distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d._NCCL_AVAILABLE = True
    # torch 2.16 makes this class instead, and binds it to a device, from which it would be split.
    distributed_c10d.ProcessGroupNCCL2 = ProcessGroupNCCL
    distributed_c10d._nccl2_device = lambda _: None
    torch.cuda.nccl.version = lambda: (2, 0, 0)  # which torch logs with a collective's error
    distributed_c10d.default_pg_nccl_timeout = dist.default_pg_timeout
