"""The simulator's Python half. It is installed as soon as torch is imported.

Importing torch here would hide whether samerun does, and would take seconds in every process.
"""

import ctypes
import os
import sys
from importlib.machinery import PathFinder


class InstallWithTorch:
    """A finder for `sys.meta_path`."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        import_torch = spec.loader.exec_module

        def import_torch_with_the_simulator(module):
            # The dispatcher would warn of each kernel that the simulator replaces.
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
            ctypes.CDLL("libsimulated_gpu.so")
            import_torch(module)
            module.ops.simulated_gpu.install()
            from simulated_cuda import bindings, kernels, nccl

            bindings.install()
            kernels.install()
            nccl.install()
            # samerun would take modules that are imported during a run for the user's code.
            for part in (bindings, kernels, nccl):
                del sys.modules[part.__name__]

        spec.loader.exec_module = import_torch_with_the_simulator
        return spec
