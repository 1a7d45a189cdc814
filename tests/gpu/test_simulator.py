"""The simulator has CUDA's rules. Where a real GPU has the same, the test runs on that too."""

import multiprocessing
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.gpu.devices import in_a_gpu_process, in_a_simulated_gpu_process, needs

pytestmark = pytest.mark.gpu


@needs(2)
@in_a_gpu_process
def test_tensors_of_two_devices_do_not_mix():
    ones = torch.ones(3, device="cuda:0")
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            ones + torch.ones(3, device=other)
    assert (ones + torch.tensor(1.0))[torch.tensor([0])].to("cuda:1").tolist() == [2]
    with pytest.raises(TypeError, match="numpy"):
        ones.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        ones.uniform_(generator=torch.Generator())


@in_a_gpu_process
def test_a_fork_cannot_use_a_gpu_that_its_parent_has_used():
    ones = torch.ones(3, device="cuda")

    def use_it():
        with pytest.raises(RuntimeError, match="re-initialize CUDA"):
            torch.cuda.init()
        with pytest.raises(RuntimeError, match="initialization error"):
            ones + 1

    child = multiprocessing.get_context("fork").Process(target=use_it)
    child.start()
    child.join()
    assert child.exitcode == 0


@in_a_gpu_process
def test_the_hosts_waits_are_counted():
    values = torch.ones(3, device="cuda")

    def waits(function):
        with warnings.catch_warnings(record=True, action="always") as seen:
            function()
        return sum("synchronizing CUDA operation" in str(each.message) for each in seen)

    torch.cuda.set_sync_debug_mode("warn")
    assert waits(lambda: values.sum().item()) == waits(values.cpu) == waits(values.nonzero) == 1
    assert waits(lambda: values[values > 0]) == waits(lambda: torch.ones(3).cuda()) == 1
    assert waits(lambda: (values * 2).to("cpu", non_blocking=True)) == 0
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        values.tolist()


@in_a_simulated_gpu_process
def test_a_non_blocking_copy_arrives_only_when_the_host_waits_for_it():
    first = torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    second = torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    assert first.is_pinned() and first.isnan().all()
    event.synchronize()
    assert first.tolist() == [1, 1, 1] and second.isnan().all()


@pytest.mark.parametrize("is_careful", [False, True])
@in_a_simulated_gpu_process
def test_races_between_streams_are_found(is_careful):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()

    def read_what_another_stream_writes():
        values = torch.ones(3, device="cuda")
        if is_careful:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            values.sum()
        torch.cuda.synchronize()

    def free_what_another_stream_reads():
        torch.cuda.synchronize()
        values = torch.ones(3, device="cuda")
        side.wait_stream(main)
        with torch.cuda.stream(side):
            values.sum()
        if is_careful:
            values.record_stream(side)
        del values
        torch.empty(3, device="cuda")

    for race in (read_what_another_stream_writes, free_what_another_stream_reads):
        if is_careful:
            race()
        else:
            with pytest.raises(RuntimeError, match="Race between streams"):
                race()


@in_a_gpu_process
def test_memory_is_counted_and_runs_out():
    torch.cuda.set_per_process_memory_fraction(2**27 / torch.cuda.mem_get_info()[1])
    half = torch.ones(2**24, device="cuda")
    assert torch.cuda.memory_allocated() == 2**26
    with pytest.raises(torch.OutOfMemoryError):
        torch.cat([half, half])
    del half
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 2**26)


@in_a_gpu_process
def test_nccl_refuses_a_cpu_tensor():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(3, device="cuda"))
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(3))
    dist.destroy_process_group()


@in_a_gpu_process
def test_a_gpu_has_a_generator_of_its_own():
    torch.manual_seed(0)
    state, on_gpu = torch.get_rng_state(), torch.rand(9, device="cuda")
    assert torch.equal(torch.get_rng_state(), state) and not torch.equal(
        on_gpu.cpu(), torch.rand(9)
    )
    torch.cuda.manual_seed(0)
    assert torch.equal(torch.rand(9, device="cuda"), on_gpu)


@in_a_gpu_process
def test_atomic_kernels_vary_unless_they_are_told_not_to():
    values, index = torch.randn(10_000, device="cuda"), torch.arange(10_000, device="cuda") % 7

    def results():
        sums = (values.new_zeros(7).index_add(0, index, values) for _ in range(5))
        return {tuple(each.tolist()) for each in sums}

    assert len(results()) > 1
    torch.use_deterministic_algorithms(True)
    assert len(results()) == 1
    pooled = nn.AdaptiveAvgPool2d(2)(torch.ones(1, 5, 5, device="cuda", requires_grad=True))
    with pytest.raises(RuntimeError, match="deterministic"):
        pooled.sum().backward()


@in_a_gpu_process
def test_kernels_that_only_cuda_has_agree_with_the_cpu():
    torch.backends.cudnn.allow_tf32 = False
    for layer in (nn.LSTM(3, 4, 2), nn.LSTM(3, 4, bias=False), nn.GRU(3, 4, 2)):
        inputs, found = torch.randn(5, 2, 3), []
        for device in ("cpu", "cuda"):
            output = layer.to(device)(inputs.to(device))[0]
            gradients = torch.autograd.grad(output.square().sum(), list(layer.parameters()))
            found.append([each.cpu() for each in (output, *gradients)])
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    halves = torch.randn(2, 5, device="cuda").half().requires_grad_()
    widened = halves.softmax(1, dtype=torch.float32)
    torch.testing.assert_close(widened, halves.float().softmax(1))
    (expected,) = torch.autograd.grad(halves.float().softmax(1)[0, 0], halves)
    torch.testing.assert_close(torch.autograd.grad(widened[0, 0], halves)[0], expected)
