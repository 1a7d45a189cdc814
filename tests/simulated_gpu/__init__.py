"""Simulated CUDA devices: real `cuda:N` tensors that obey CUDA's rules, computed by the CPU.

    python -m tests.simulated_gpu 4 python -m app strategy=ddp precision=16-mixed

csrc/ registers devices, streams, memory and kernels with torch's dispatcher. site/ goes on
PYTHONPATH, from where it connects them to `torch.cuda` in every process that imports torch.
docs/contributing.md says what the devices check and what they lack.
"""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

from filelock import FileLock

_SOURCES, SITE = Path(__file__).parent / "csrc", Path(__file__).parent / "site"
_TORCH = Path(importlib.util.find_spec("torch").origin).parent
# Beside torch, since a build fits no other, and so that it goes when the environment does.
_BUILDS = _TORCH.parent / "simulated-gpu-builds"


def variables(count):
    """Return the environment variables that give a new process this many simulated GPUs."""
    paths = {"PYTHONPATH": SITE, "LD_LIBRARY_PATH": _built_simulator()}
    return {
        "SIMULATED_GPUS": str(count),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
        **{
            name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
            for name, path in paths.items()
        },
    }


@functools.cache
def built_driver():
    """Return the path of the library that stands in for NVIDIA's driver."""
    driver = _compiled("libcuda.so.1", ["gcc", _SOURCES / "driver.c"])
    with FileLock(driver.with_suffix(".lock")):
        if not (nvml := driver.with_name("libnvidia-ml.so.1")).exists():
            nvml.symlink_to(driver.name)
    return driver


@functools.cache
def _built_simulator():
    """Return the folder of all three libraries. Compiling takes about half a minute."""
    command = ["g++", "-std=c++20", _SOURCES / "library.cpp", f"-I{_TORCH}/include", built_driver()]
    command += [f"-L{_TORCH}/lib", f"-Wl,-rpath,{_TORCH}/lib", "-lc10", "-ltorch_cpu"]
    return _compiled("libsimulated_gpu.so", command).parent


def _compiled(name, command):
    """Build a library, unless these sources have been built for this torch before."""
    digest = hashlib.sha256(importlib.metadata.version("torch").encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = _BUILDS / digest.hexdigest()[:12] / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", unfinished]
            subprocess.run([*command, *flags], check=True)
            unfinished.rename(library)
    return library
