"""The GPUs of these tests: this machine's own, or else four simulated ones."""

import functools
import os
import pickle
import tempfile
from pathlib import Path

import pytest
import torch

from tests import simulated_gpu
from tests.harness import ONE_TEST, Project

ARE_REAL = torch.cuda.is_available()
COUNT = torch.cuda.device_count() if ARE_REAL else 4

ONE = "accelerator=gpu devices=1"
TWO = "accelerator=gpu devices=2"
# One real GPU can still run a strategy's code, as a group of one rank.
SOME = TWO if COUNT > 1 else f"{ONE} strategy.force=true"


def needs(count):
    return pytest.mark.skipif(count > COUNT, reason=f"needs {count} GPUs")


def needs_real(what):
    return pytest.mark.skipif(not ARE_REAL, reason=f"needs a real GPU, for {what}")


def on(strategy):
    """Return the overrides that run a strategy on GPUs."""
    return f"strategy={strategy} {ONE if strategy == 'none' else SOME}"


def give_gpus(project, simulated=not ARE_REAL):
    if simulated:
        project.gpu_variables = simulated_gpu.variables(4)
    else:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(COUNT))))
        project.gpu_variables = {"CUDA_VISIBLE_DEVICES": visible}
        project.warm = False  # a fork may not be able to start CUDA
    return project


def in_a_gpu_process(test, simulated=not ARE_REAL):
    """Run a test function in a process of its own, since pytest's has a torch without GPUs."""

    @functools.wraps(test)
    def run(**parameters):
        with tempfile.TemporaryDirectory() as folder:
            project = give_gpus(Project(Path(folder)), simulated)
            (project.path / "parameters").write_bytes(pickle.dumps(parameters))
            try:
                project.run(f"{test.__module__} {test.__name__} parameters", program=ONE_TEST)
            finally:
                project.clean_up()

    return run


in_a_simulated_gpu_process = functools.partial(in_a_gpu_process, simulated=True)
