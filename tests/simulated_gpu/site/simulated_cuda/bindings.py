"""Connects `torch.cuda` to the simulator.

It replaces the bindings underneath, so torch's own code still starts CUDA lazily, seeds it, counts
devices through NVML and refuses a forked process.
"""

import logging
import sys
from types import SimpleNamespace

import torch

simulator = torch.ops.simulated_gpu
_PINNED = -1  # in place of a device's number


def install():
    torch.version.cuda = "13.0"
    _install_devices()
    _install_streams()
    _install_memory()
    _install_storages()
    # It would warn in each process that a build for CUDA lacks Triton.
    logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)
    # A CUDA build would call cuDNN, which needs a real driver.
    torch.backends.cudnn.version = lambda: None
    torch.backends.cudnn.is_acceptable = lambda tensor: False


def _bind(**functions):
    vars(torch._C).update({f"_cuda_{name}": function for name, function in functions.items()})


def _replace_in_torch_cuda(**values):
    """The submodules of torch.cuda have imported many of its names already."""
    for module_name, module in list(sys.modules.items()):
        if module_name.split(".")[:2] == ["torch", "cuda"]:
            vars(module).update({name: values[name] for name in values.keys() & vars(module)})


def _do_nothing(*arguments, **keywords):
    pass


def _install_devices():
    properties = SimpleNamespace(
        name="Simulated GPU",
        major=8,
        minor=0,
        multi_processor_count=1,
        total_memory=simulator.total_bytes(),
    )

    def start():
        simulator.start()
        devices = range(simulator.device_count())
        torch.cuda.default_generators = tuple(map(simulator.default_generator, devices))
        torch.cuda._get_device_properties = lambda device: properties

    def set_device(device):
        torch.cuda.init()
        simulator.open_context(device)
        simulator.exchange_device(device)

    def exchange_device(device):
        return simulator.exchange_device(device) if device >= 0 else -1

    _bind(
        init=start,
        getDeviceCount=simulator.device_count,
        getDevice=lambda: simulator.exchange_device(-1),
        setDevice=set_device,
        hasPrimaryContext=simulator.has_context,
        getArchFlags=lambda: "sm_80",
    )
    _replace_in_torch_cuda(
        _is_in_bad_fork=simulator.is_in_bad_fork,
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
    )


def _install_streams():
    """torch.Stream and torch.Event serve any kind of device, through backend.h."""

    def index_of(device):
        return torch.cuda._get_device_index(device, optional=True)

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0):
            return torch.Stream(torch.device("cuda", index_of(device)))

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, blocking=False):
            return torch.Event("cuda")

    def default_stream(device=None):
        current = torch.cuda.current_stream(device)
        return torch.Stream(0, current.device_index, current.device_type)

    _bind(
        synchronize=simulator.synchronize,
        sleep=_do_nothing,
        getCurrentRawStream=lambda device: torch.cuda.current_stream(device).stream_id,
        get_sync_debug_mode=simulator.sync_debug_mode,
        set_sync_debug_mode=simulator.set_sync_debug_mode,
    )
    _replace_in_torch_cuda(
        Stream=Stream,
        Event=Event,
        current_stream=lambda device=None: torch.accelerator.current_stream(index_of(device)),
        default_stream=default_stream,
        set_stream=torch.accelerator.set_stream,
        _cuda_isCurrentStreamCapturing=lambda: False,
    )


def _install_memory():
    """Nothing is cached, so the memory that is reserved is that which is allocated."""
    total = simulator.total_bytes()

    def usage(device):
        return {"current": simulator.used_bytes(device), "peak": simulator.peak_bytes(device)}

    def device_statistics(device):
        used = {"all": usage(device)}
        return {"allocated_bytes": used, "reserved_bytes": used, "num_alloc_retries": 0}

    def free_and_total(device):
        return total - simulator.used_bytes(device), total

    fractions = {}

    def set_fraction(share, device):
        fractions[device] = share
        simulator.set_limit(device, int(share * total))

    history = _History()
    _bind(
        memoryStats=device_statistics,
        resetPeakMemoryStats=simulator.reset_peak,
        hostMemoryStats=lambda: {"allocated_bytes": usage(_PINNED)},
        resetPeakHostMemoryStats=lambda: simulator.reset_peak(_PINNED),
        setMemoryFraction=set_fraction,
        getMemoryFraction=lambda device: fractions.get(device, 1.0),
        record_memory_history=history.switch,
        memorySnapshot=history.snapshot,
        resetAccumulatedMemoryStats=_do_nothing,
        emptyCache=_do_nothing,
    )
    _replace_in_torch_cuda(_cudart=SimpleNamespace(cudaMemGetInfo=free_and_total))


def _install_storages():
    """torch makes and resizes a CUDA storage without the dispatcher."""
    new_on_host, resize_on_host = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def new_storage(cls, *arguments, **keywords):
        if torch.device(keywords.get("device") or "cpu").type != "cuda":
            return new_on_host(cls, *arguments, **keywords)
        (size,) = arguments or [0]
        return torch.empty(size, dtype=torch.uint8, **keywords).untyped_storage()

    def resize_storage(storage, size):
        if not storage.is_cuda:
            return resize_on_host(storage, size)
        simulator.resize_storage(storage, size)
        return storage

    torch.UntypedStorage.__new__ = staticmethod(new_storage)
    torch.UntypedStorage.resize_ = resize_storage


class _History:
    """A snapshot lists the live blocks. While history is on, it also has an entry for each."""

    is_recording = False

    def switch(self, enabled, *settings):
        self.is_recording = enabled is not None

    def snapshot(self, *settings):
        sizes = simulator.block_sizes()
        trace = [{"action": "alloc", "size": size} for size in sizes] if self.is_recording else []
        return {"segments": [{"total_size": size} for size in sizes], "device_traces": [trace]}
