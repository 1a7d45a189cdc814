"""The simulator's Python half."""

import torch

from simulated_cuda import bindings, kernels, nccl


def install():
    torch.ops.simulated_gpu.install()
    bindings.install()
    kernels.install()
    nccl.install()
