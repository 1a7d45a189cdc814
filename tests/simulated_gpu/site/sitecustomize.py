"""Python runs this file at its start, so every process that imports torch gets the simulator."""

import sys

from simulated_cuda import InstallWithTorch

sys.meta_path.insert(0, InstallWithTorch())
