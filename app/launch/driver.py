"""Asks NVIDIA's driver about the GPUs, without torch and without starting CUDA in this process.

NVML answers at once, but knows only whole cards. Only CUDA knows which devices CUDA_VISIBLE_DEVICES
and MIG leave to a process, so this file also runs as a script that asks CUDA in a subprocess. It
must import only the standard library.
"""

import functools
import json
import subprocess
import sys
from ctypes import CDLL, byref, c_int, c_uint, c_void_p, create_string_buffer
from typing import Any, NamedTuple

_NVML, _CUDA = "libnvidia-ml.so.1", "libcuda.so.1"
_DRIVER_NOT_LOADED = 9  # an error code from nvml.h
_MAJOR, _MINOR = 75, 76  # the compute capability's two values in cuda.h's CUdevice_attribute


class Device(NamedTuple):
    name: str
    capability: int  # 86 for 8.6
    is_mig: bool


class Driver(NamedTuple):
    cuda: int  # the newest CUDA version that the driver supports: 12040 for 12.4
    devices: list[Device]
    error: int = 0  # the error code of NVML or CUDA


def ask_nvml() -> Driver:
    """Return the driver's version and the machine's cards, which are none without a driver."""
    version, count, devices = c_int(), c_uint(), []
    try:
        nvml = CDLL(_NVML)
        if error := nvml.nvmlInit_v2():
            return Driver(0, [], 0 if error == _DRIVER_NOT_LOADED else error)
        nvml.nvmlSystemGetCudaDriverVersion_v2(byref(version))
        nvml.nvmlDeviceGetCount_v2(byref(count))
        for index in range(count.value):
            card, name = c_void_p(), create_string_buffer(96)
            major, minor, mig = c_int(), c_int(), c_uint()
            if nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(card)):
                continue  # the card belongs to another job
            nvml.nvmlDeviceGetName(card, name, len(name))
            nvml.nvmlDeviceGetCudaComputeCapability(card, byref(major), byref(minor))
            nvml.nvmlDeviceGetMigMode(card, byref(mig), byref(c_uint()))  # most cards lack MIG
            devices.append(Device(name.value.decode(), 10 * major.value + minor.value, bool(mig)))
    except (OSError, AttributeError):  # there is no driver, or an ancient one
        return Driver(0, [])
    return Driver(version.value, devices)


@functools.cache
def ask_cuda(visible: str | None) -> Driver | None:
    """Return the devices as torch would number them, or None if the subprocess fails.

    `visible` is the value of CUDA_VISIBLE_DEVICES. It serves only as the key of the cache.
    """
    script = [sys.executable, "-I", "-S", __file__, _CUDA]
    try:
        answer = subprocess.run(script, capture_output=True, check=True, timeout=60)
        version, devices, error = json.loads(answer.stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return Driver(version, [Device(*device) for device in devices], error)


def _query_cuda(cuda: Any) -> Driver:
    """Initialise the CUDA driver library and list its devices. Only the subprocess runs this."""
    version, count, devices = c_int(), c_int(), []
    cuda.cuDriverGetVersion(byref(version))
    error = cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count))
    for index in range(count.value):
        device, name, major, minor = c_int(), create_string_buffer(256), c_int(), c_int()
        cuda.cuDeviceGet(byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        cuda.cuDeviceGetAttribute(byref(major), _MAJOR, device)
        cuda.cuDeviceGetAttribute(byref(minor), _MINOR, device)
        text = name.value.decode()  # such as "NVIDIA A100-SXM4-40GB MIG 1g.5gb"
        devices.append(Device(text, 10 * major.value + minor.value, " MIG " in text))
    return Driver(version.value, devices, error)


if __name__ == "__main__":
    print(json.dumps(_query_cuda(CDLL(sys.argv[1]))))
