"""Finds out which GPUs this build of torch can drive, and what to install if it cannot."""

import os
import re
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from app.launch.driver import Device, Driver, ask_cuda, ask_nvml

_NO_DEVICE = 100  # an error code from cuda.h
# torch's builds, with the major version of CUDA and the compute capabilities that each is for.
_WHEELS = [("cu130", 13, range(75, 130)), ("cu126", 12, range(50, 100))]
_WHEELS += [("cu129", 12, range(75, 130))]


@dataclass(frozen=True)
class Gpus:
    """The GPUs that are visible to this process, and what is wrong with any of them."""

    count: int  # counted within CUDA_VISIBLE_DEVICES
    has_slices: bool = False  # whether any of the devices is a MIG slice
    faults: dict[int, str] = field(default_factory=dict)  # why a counted GPU would fail, by id
    why_none: str = ""  # why the count is 0 although the machine has GPUs

    @property
    def by_default(self) -> int:
        """Return how many GPUs devices=auto takes. NCCL cannot connect MIG slices."""
        return 1 if self.has_slices else self.count


class Build(NamedTuple):
    """The installed build of torch, with the CUDA version and the GPUs it was compiled for."""

    version: str
    cuda: str | None
    kernels: list[str]  # such as sm_86 and compute_90


def driver_offers_gpus() -> bool:
    """Tell whether a run will probably get a GPU, without the seconds that torch's import takes."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") != "" and bool(ask_nvml().devices)


def find_gpus() -> Gpus:
    """Count the visible GPUs and check that torch can drive them, without starting CUDA."""
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible != "" and not torch.version.hip:
        build, machine = _build(), ask_nvml()
        # torch counts through NVML, so it includes cards that it cannot drive and misses MIG
        # slices. Only in such cases is it worth starting a subprocess to ask CUDA.
        is_in_doubt = any(
            card.is_mig or _why_unusable(build, machine, card) for card in machine.devices
        )
        if (is_in_doubt or machine.error) and (seen := ask_cuda(visible)):
            return _usable_gpus(
                build, seen, may_be_hidden=visible is not None or not machine.devices
            )
    return Gpus(torch.cuda.device_count())


def _build() -> Build:
    import torch

    # This calls a private function, because in torch 2.11 the public cuda.get_arch_list() would
    # start CUDA.
    kernels = torch._C._cuda_getArchFlags() if torch.version.cuda else None
    return Build(torch.__version__, torch.version.cuda, (kernels or "").split())


def _usable_gpus(build: Build, seen: Driver, may_be_hidden: bool) -> Gpus:
    """Check each device that CUDA has `seen` against this build of torch.

    `may_be_hidden` says that the devices may be hidden on purpose, so that none is no fault.
    """
    if not seen.devices:
        if may_be_hidden and seen.error in (0, _NO_DEVICE):
            return Gpus(0)
        return Gpus(
            0,
            why_none=(
                f"NVIDIA's driver finds no usable device (CUDA error {seen.error}). Check "
                "nvidia-smi: an updated driver needs a reboot, and a card in MIG mode needs a "
                "slice."
            ),
        )
    faults = {
        index: f"{fault}. {_install_advice(build, seen, device)}"
        for index, device in enumerate(seen.devices)
        if (fault := _why_unusable(build, seen, device))
    }
    if not build.cuda:
        return Gpus(0, why_none=faults[0])
    return Gpus(len(seen.devices), any(device.is_mig for device in seen.devices), faults)


def _why_unusable(build: Build, driver: Driver, device: Device) -> str:
    """Return the reason why this build of torch cannot drive `device`, or "" if it can."""
    torch = f"torch {build.version}"
    if not build.cuda:
        return f"{torch} is built without CUDA, and cannot use the {device.name}"
    # Only the major versions are compared, since a driver also runs later minor versions of CUDA.
    if driver.cuda // 1000 < int(build.cuda.partition(".")[0]):
        has = f"{driver.cuda // 1000}.{driver.cuda % 1000 // 10}"
        return (
            f"{torch} is built for CUDA {build.cuda}, and the {device.name}'s driver supports only "
            f"CUDA {has}"
        )
    if build.kernels and not any(_runs_on(each, device.capability) for each in build.kernels):
        return f"{torch} has no kernels for the {device.name} (sm_{device.capability})"
    return ""


def _runs_on(kernels: str, capability: int) -> bool:
    """Tell whether kernels such as `sm_86` or `compute_90` run on a card of this capability.

    Machine code runs on later cards of its own generation, and PTX on all later cards. Kernels with
    the suffix `a` run on that one capability only.
    """
    made_for = int(re.sub(r"\D", "", kernels))
    if kernels.endswith("a"):
        return capability == made_for
    is_ptx = kernels.startswith("compute")
    return capability >= made_for and (is_ptx or capability // 10 == made_for // 10)


def _install_advice(build: Build, driver: Driver, device: Device) -> str:
    """Return the pip command for a build of torch that suits this card and driver, if known."""
    for tag, cuda, capabilities in _WHEELS:
        if cuda <= driver.cuda // 1000 and device.capability in capabilities:
            # Without the tag, pip would take the installed build for the one that is asked for.
            return (
                f"Install a build that fits:\n  {sys.executable} -m pip install "
                f"torch=={build.version.partition('+')[0]}+{tag} "
                f"--index-url https://download.pytorch.org/whl/{tag}"
            )
    return "No build is known for this card and driver: see pytorch.org/get-started/locally."
