"""Sets torch's process-wide switches in each rank for one job, and restores them afterwards."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.compiler.config

from app.config.schema import Config
from app.core.distributed.placement import Placement
from app.core.system.machine import cores_per_rank, is_slurm_task
from app.core.system.memory import keep_freed_memory
from app.core.system.spinning import yielding_to_other_programs
from app.errors import Refusal
from app.launch import portable

_RECOMPILE_LIMIT = 128


@contextmanager
def numerics(config: Config, placement: Placement) -> Iterator[None]:
    """Apply the config's settings for cuDNN, TF32, determinism, threads and torch.compile."""
    mode = config.cudnn_mode()
    deterministic = config.exact or mode == "deterministic"
    tf32 = config.precision.name == "tf32" and bool(placement.gpus)
    cudnn = torch.backends.cudnn
    portable.check_process(config.portable)
    keep_freed_memory()
    with ExitStack() as undo:

        def assign(owner: Any, name: str, value: int) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        assign(cudnn, "enabled", mode != "disabled")
        assign(cudnn, "benchmark", mode == "fast")
        assign(cudnn, "deterministic", deterministic)
        # These are the older TF32 switches. Fabric raises if the `fp32_precision` ones are set.
        assign(cudnn, "allow_tf32", tf32)
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        undo.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        if config.portable:
            _require_mkl()
            # These two cut their sums to fit the processor's caches. Convolutions then use MKL.
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            undo.enter_context(torch.backends.nnpack.flags(enabled=False))
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        # Only set it if it changes, since setting it imports the compiler, which takes a second.
        if deterministic != was_deterministic:
            undo.callback(torch.use_deterministic_algorithms, was_deterministic)
            torch.use_deterministic_algorithms(deterministic)
        if deterministic:
            # Filling writes every new tensor, and only helps code that reads uninitialised memory.
            assign(torch.utils.deterministic, "fill_uninitialized_memory", False)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(_threads(config, placement))
        undo.enter_context(yielding_to_other_programs())
        if "OMP_NUM_THREADS" not in os.environ:
            # Fabric sets it, and the next job in this process would think that the user had.
            undo.callback(os.environ.pop, "OMP_NUM_THREADS", None)
        undo.enter_context(torch.autograd.set_detect_anomaly(config.debug.anomaly))
        if config.compile:
            undo.callback(torch.compiler.reset)
            # Past its limit torch would run new shapes uncompiled, so the bits of a step would
            # depend on the shapes that came before it.
            assign(torch.compiler.config, "recompile_limit", _RECOMPILE_LIMIT)
            assign(torch.compiler.config, "fail_on_recompile_limit_hit", True)
        yield


def _require_mkl() -> None:
    if not torch.backends.mkl.is_available():
        raise Refusal(
            "portable=true needs a build of torch with MKL, such as those on PyPI for x86-64. "
            "Install one, or use exact=true instead."
        )


def _threads(config: Config, placement: Placement) -> int:
    """Return the number of CPU threads for each rank."""
    if config.threads or config.exact:
        return config.threads or 1
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    cores = cores_per_rank(placement.ranks_per_node)
    if is_slurm_task():
        return cores
    # torch's own count leaves out hyperthreads, which do not speed up its kernels.
    return max(1, min(cores, torch.get_num_threads() // placement.ranks_per_node))
