"""Single parts of samerun on a GPU: the driver, copies, precision and scaling."""

import os
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from app.core.distributed.base import Runtime
from app.core.distributed.placement import Placement, RuntimeOptions
from app.core.distributed.ranks import Ranks
from app.core.gradients.clipping import scale_gradients
from app.core.loading.transfer import _copying_stream, prefetch_to_device
from app.launch.driver import ask_cuda, ask_nvml
from app.launch.gpus import find_gpus
from tests.gpu.devices import ONE, in_a_gpu_process, needs_real
from tests.harness import app_after

pytestmark = pytest.mark.gpu


def runtime_with(precision="32-true"):
    return Runtime(Placement(gpus=[0]), Ranks(), RuntimeOptions(precision))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
@in_a_gpu_process
def test_under_bf16_a_recurrent_layer_keeps_gradients_that_fp16_would_lose(kind):
    runtime, layer = runtime_with("bf16-mixed"), kind(8, 8).cuda()
    runtime.precision.work_around_autocast(layer)
    with runtime.precision.autocast():
        output = layer(torch.randn(5, 2, 8, device="cuda").bfloat16())[0]
    (output.float().sum() * 1e-12).backward()
    assert output.dtype == torch.float32 and layer.weight_ih_l0.grad.any()


@in_a_gpu_process
def test_the_driver_reports_the_devices_and_slices_that_torch_gets():
    torch.cuda.init()  # from here on torch counts as CUDA does
    found = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    seen = ask_cuda(os.environ.get("CUDA_VISIBLE_DEVICES")).devices
    assert [each[:2] for each in seen] == [(p.name, 10 * p.major + p.minor) for p in found]
    assert {each[1:] for each in seen} <= {card[1:] for card in ask_nvml().devices}
    assert (find_gpus().count, find_gpus().faults) == (len(found), {})


def test_counting_gpus_does_not_start_cuda(project):
    script = """
import ctypes
from app.launch.gpus import find_gpus
cuda = ctypes.CDLL("libcuda.so.1")
print(find_gpus().count > 0, cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
"""
    not_initialized = 3
    assert f"True {not_initialized}" in project.run("", program=[sys.executable, "-c", script])


def test_a_build_without_cuda_says_what_to_install(project):
    program = app_after("import torch; torch.version.cuda = None")
    project.refused(f"debug=quick {ONE}", "built without CUDA", "pip install", program=program)


@in_a_gpu_process
def test_a_copy_spoils_no_batch_in_use():
    """The simulator raises at a race. A real GPU is kept busy, so that one would show."""
    device, sums = torch.device("cuda", 0), []
    batches = [torch.full([2**20], float(n)).pin_memory() for n in range(6)]
    for batch in prefetch_to_device(iter(batches), device, ahead=1):
        torch.cuda._sleep(2**27)
        sums.append(batch.mean())
    assert torch.stack(sums).tolist() == [*range(6)]


@needs_real("its speed")
@in_a_gpu_process
def test_a_copy_ends_while_the_gpu_computes():
    device, batch = torch.device("cuda", 0), torch.full([2**20], 5.0).pin_memory()
    # Allocating for the first time can wait for the device.
    list(prefetch_to_device(iter([batch]), device, ahead=0))
    torch.cuda.synchronize()
    torch.cuda._sleep(2**31)
    (copy,) = prefetch_to_device(iter([batch]), device, ahead=0)
    _copying_stream(device).synchronize()
    assert not torch.cuda.current_stream().query()
    assert copy.mean() == 5


@needs_real("its speed")
@in_a_gpu_process
def test_all_gradients_are_scaled_in_one_launch():
    parameters = [torch.nn.Parameter(torch.ones(n, device="cuda")) for n in range(1, 41)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    runtime = runtime_with()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as seen:
        scale_gradients(parameters, 0.5, runtime)
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in seen.events()) == 1
    assert all((parameter.grad == 0.5).all() for parameter in parameters)
