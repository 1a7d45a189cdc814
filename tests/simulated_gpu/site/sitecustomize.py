"""Python runs this file at its start. It installs the simulator as soon as torch is imported.

Importing torch here would hide whether samerun does, and would take seconds in every process.
"""

import ctypes
import importlib.util
import os
import sys


class InstallWithTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec("torch")
        sys.meta_path.insert(0, self)  # a caller may only be looking, and import torch later
        import_torch = spec.loader.exec_module

        def import_torch_with_the_simulator(module):
            # The dispatcher would warn of each kernel that the simulator replaces.
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
            ctypes.CDLL("libsimulated_gpu.so")
            import_torch(module)
            importlib.import_module("simulated_cuda").install()

        spec.loader.exec_module = import_torch_with_the_simulator
        return spec


sys.meta_path.insert(0, InstallWithTorch())
