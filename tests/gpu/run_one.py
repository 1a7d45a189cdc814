"""Runs one test function for `in_a_gpu_process`. Its arguments are MODULE FUNCTION PARAMETERS."""

import importlib
import pickle
import sys
from pathlib import Path

module, function, parameters = sys.argv[1:]
test = getattr(importlib.import_module(module), function).__wrapped__
test(**pickle.loads(Path(parameters).read_bytes()))
