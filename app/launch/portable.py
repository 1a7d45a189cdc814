"""Makes a process compute the same bits on every x86-64 processor with AVX2, for portable=true.

Each library picks its kernels by the processor, and reads the variables that forbid that only once,
when it is loaded. So a portable run gets new processes, unless its own has had them from the start.
"""

import os
import platform
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from app.errors import Refusal

# NumPy's names for what goes beyond AVX2, before and after its version 2.4.
_BEYOND_AVX2 = (
    "AVX512F AVX512CD AVX512_KNL AVX512_KNM AVX512_SKX AVX512_CLX AVX512_CNL AVX512_ICL AVX512_SPR "
    "X86_V4"
)
VARIABLES = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_CBWR": "COMPATIBLE",  # the only one of its choices that MKL also honours on an AMD
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": _BEYOND_AVX2,
    "OPENBLAS_CORETYPE": "Haswell",  # NumPy's matrix products
    "OPENBLAS_NUM_THREADS": "1",
}
_was_set_in_time = False


def is_in_effect() -> bool:
    """Tell whether this process has had the variables since before it loaded torch and NumPy."""
    at_start = psutil.Process().environ()
    had_them = _was_set_in_time or VARIABLES.items() <= at_start.items()
    return had_them and VARIABLES.items() <= os.environ.items()


def set_up_this_process() -> None:
    """Set the variables for good in a rank of srun or torchrun, if it is not too late."""
    global _was_set_in_time
    if not {"torch", "numpy"} & sys.modules.keys():
        os.environ.update(VARIABLES)
        _was_set_in_time = True


@contextmanager
def for_new_processes() -> Iterator[None]:
    """Give the variables to the processes that the block spawns."""
    before = {name: os.environ.get(name) for name in VARIABLES}
    os.environ.update(VARIABLES)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def check_processor() -> None:
    """Refuse a machine that cannot run the kernels."""
    listing = Path("/proc/cpuinfo")
    words = set(listing.read_text().split()) if listing.exists() else set()
    if not {"avx2", "fma"} <= words:
        raise Refusal(
            "portable=true needs Linux on an x86-64 processor with AVX2, and this machine is "
            f"{platform.system()} on {platform.machine()} without it. Use exact=true, which gives "
            "the same bits on any number of ranks of one kind of machine."
        )


def check_process(is_portable: bool) -> None:
    """Refuse a job whose process has loaded other kernels than it asks for."""
    if is_portable and not is_in_effect():
        settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in VARIABLES.items())
        raise Refusal(
            "portable=true must choose its kernels before torch and NumPy are imported, and this "
            "process has them already. Let samerun start it, as with python -m app script=FILE or "
            f"samerun.run. Or set these variables before Python starts: {settings}"
        )
    if _was_set_in_time and not is_portable:
        raise Refusal(
            "an earlier job has set these ranks up for portable=true, which cannot be undone. Run "
            "the jobs without it in a sweep of their own."
        )
