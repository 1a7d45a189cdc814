"""What a CPU cannot show. One GPU is enough for all but the last four tests."""

import os
import pickle
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from app.config.schema import Config
from app.loading.transfer import _copying_stream, copied_beside_compute
from app.runtime.driver import ask_cuda, ask_nvml
from app.runtime.gpus import find_gpus
from app.runtime.placement import Placement
from app.runtime.plain import Runtime
from app.runtime.ranks import Ranks
from app.training.gradients import scale_gradients
from tests.by_hand import assert_as_by_hand, command
from tests.harness import app_after, finish
from tests.reference import assert_matches_reference
from tests.test_large_models import DECODER, WIDE
from tests.test_ranks import start_as_srun_does

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")

ONE = "accelerator=gpu devices=1"
FORCED = "strategy=ddp,fsdp strategy.force=true"
CNN = f"{ONE} model=cnn model.dropout=0.1 train.epochs=2"


@pytest.fixture(autouse=True)
def with_the_gpus(project):
    everyone = ",".join(map(str, range(torch.cuda.device_count())))
    project.environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", everyone)
    project.warm = False


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [
        ("32-true", "torch.float32", 2e-5),
        ("tf32", "torch.float32", 1e-2),
        ("bf16-mixed", "torch.bfloat16", 5e-2),
        ("16-mixed", "torch.float16", None),  # loss scaling may skip the first steps
    ],
)
def test_each_precision_on_plain_torch_nccl_and_fsdp(project, precision, dtype, tolerance):
    run = f"experiment=plain task=spy {ONE} precision={precision}"
    project.run(f"-m {run} {FORCED} name=s")
    project.run(f"{run} name=s/without")
    assert {note["dtype"] for note in project.notes("passes")} == {dtype}
    jobs = project.jobs("s")
    assert [job["execution"]["strategy"] for job in jobs.values()] == ["ddp", "fsdp", "none"]
    for name, result in jobs.items():
        assert result["execution"]["device"].startswith("cuda")
        expected = jobs["without"]["metrics"]["val/loss"]
        assert result["metrics"]["val/loss"] == pytest.approx(expected, rel=0.05)
        if tolerance:
            assert_matches_reference(project.folder("s") / name, result, False, tolerance)


def test_cudnns_lstm_learns_the_same_under_fsdp(project):
    run = f"-m experiment=plain model=recurrent ~parameter_groups {ONE} {FORCED} name=s"
    project.run(run)
    ddp, fsdp = (torch.load(project.folder("s") / job / "weights.pt") for job in project.jobs("s"))
    torch.testing.assert_close(fsdp, ddp, atol=1e-4, rtol=1e-4)


def test_each_cudnn_mode_learns_and_deterministic_repeats_its_bits(project):
    project.run(f"-m {CNN} name=s cudnn=fast,default,disabled,deterministic")
    assert all(job["metrics"]["val/accuracy"] > 0.8 for job in project.jobs("s").values())
    project.run(f"{CNN} name=again cudnn=deterministic")
    assert project.sha("again") == project.sha("s/cudnn-deterministic")


def test_one_gpu_falls_back_to_plain_torch_and_keeps_its_precision(project):
    project.environment["CUDA_VISIBLE_DEVICES"] = project.environment["CUDA_VISIBLE_DEVICES"].split(
        ","
    )[0]
    output = project.run("debug=quick strategy=ddp precision=16-mixed name=a")
    ran = project.result("a")["execution"]
    assert (ran["backend"], ran["world_size"], ran["precision"]) == ("torch", 1, "16-mixed")
    assert "strategy.force=true" in output


@pytest.mark.parametrize("strategy", ["none", "ddp", "fsdp"])
def test_a_stop_and_resume_changes_no_bit(project, strategy):
    run = f"experiment=noisy {ONE} strategy={strategy} cudnn=deterministic precision=16-mixed"
    run += " train.ema=0.9" + " strategy.force=true" * (strategy != "none")
    project.run(f"{run} name=whole")
    project.run(f"{run} name=a", status=143, env={"LAB_TROUBLE": "SIGTERM:6:0"})
    project.run(f"{run} name=a")
    assert project.sha("a") == project.sha("whole")


def test_exact_fsdp_and_recompute_have_the_bits_of_plain_torch(project):
    run = f"{DECODER} {ONE} exact=true precision=bf16-mixed train.clip_norm=0.1"
    project.run(f"{run} name=plain")
    project.run(f"{run} name=a strategy=fsdp strategy.force=true strategy.recompute=true")
    assert project.sha("a") == project.sha("plain")


def test_a_checkpoint_that_is_written_behind_training_holds_its_own_step(project):
    run = f"{WIDE} {ONE} cudnn=deterministic train.max_steps=6 train.keep_every=2"
    project.run(f"{run} name=whole")
    project.run("resume=outputs/whole/checkpoints/step-00000002 name=a")
    assert project.sha("a") == project.sha("whole")


def test_a_real_shortage_is_recovered_from_or_leaves_a_snapshot(project):
    run = f"experiment=plain {ONE} task._target_=lab.hungry +callbacks.c._target_=lab.Crowding"
    output = project.run(f"{run} name=a dataloader.micro_batch_size=auto")
    assert "auto chose dataloader.micro_batch_size=11" in output
    assert "a pass of 11 samples ran out" in output
    assert_matches_reference(project.folder("a"), project.result("a"), weighted=False)

    output = project.run(f"{run} name=b", status=1)
    assert "reserved" in output and "dataloader.micro_batch_size=auto" in output
    assert pickle.loads((project.folder("b") / "memory-rank0.pickle").read_bytes())["segments"]


def test_the_allocators_figures_and_the_profiles_snapshot(project):
    run = f"{ONE} model.hidden=[1024,1024]"
    project.run(f"{run} name=a train.epochs=1")
    memory = project.result("a")["memory"]
    # A million weights, their gradients and AdamW's two moments, at four bytes each.
    assert 16e6 < memory["allocated_peak_bytes"] <= memory["reserved_peak_bytes"]
    assert memory["allocated_bytes"] <= memory["reserved_bytes"]
    assert memory["allocator_retries"] == 0
    project.run(f"{run} name=b mode=profile")
    snapshot = pickle.loads((project.folder("b") / "memory-rank0.pickle").read_bytes())
    assert snapshot["segments"] and any(snapshot["device_traces"])


@pytest.mark.parametrize(
    "precision", ["32-true", "bf16-mixed", "16-mixed", "32-true train.max_bad_steps=1"]
)
def test_no_step_waits_for_the_device(project, precision):
    project.run(
        f"{CNN} name=a precision={precision} train.max_steps=15 train.log_every=1 "
        "train.clip_norm=1 task._target_=lab.NeverWaits ~task.label_smoothing"
    )
    assert [note["mode"] for note in project.notes("waiting")] == [2, 0]


@pytest.mark.parametrize("optimizer", ["torch.optim.SGD", "parts.sgd"])  # fused, and not
def test_a_gradient_that_is_not_finite_fails_the_run_or_is_skipped(project, optimizer):
    run = (
        f"{command('Counting', 'faulty')} +task.what=gradient +task.indices=[14] {ONE} name=a "
        f"optimizer._target_={optimizer} +optimizer.lr=0.1 train.checkpoint_every=1"
    ) + " +optimizer.momentum=0.9" * ("torch" in optimizer)
    assert "model.head.bias is not finite at step 2" in project.run(run, status=1)
    output = project.run(f"{run} train.max_bad_steps=1")
    assert ("wait for the GPU" in output) == ("parts" in optimizer)
    assert_as_by_hand(project.folder("a"), model="Counting", skip=(2, 6))


def runtime_with(precision="32-true"):
    config = Config()
    config.precision.name = precision
    return Runtime(config, Placement("none", 1, 1, [0]), Ranks())


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_under_bf16_a_recurrent_layer_keeps_gradients_that_fp16_would_lose(kind):
    runtime, layer = runtime_with("bf16-mixed"), kind(8, 8).cuda()
    runtime.precision.accommodate(layer)
    with runtime.precision.autocast():
        output = layer(torch.randn(5, 2, 8, device="cuda").bfloat16())[0]
    (output.float().sum() * 1e-12).backward()
    assert output.dtype == torch.float32 and layer.weight_ih_l0.grad.any()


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
from app.runtime.gpus import find_gpus
cuda = ctypes.CDLL("libcuda.so.1")
print(find_gpus().count > 0, cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
"""
    not_initialized = 3
    assert f"True {not_initialized}" in project.run("", program=[sys.executable, "-c", script])


def test_a_build_without_cuda_says_what_to_install(project):
    program = app_after("import torch; torch.version.cuda = None")
    project.refused(f"debug=quick {ONE}", "built without CUDA", "pip install", program=program)


def test_a_copy_ends_while_the_gpu_computes_and_spoils_no_batch_in_use():
    device, sums = torch.device("cuda", 0), []
    for _ in range(2):  # allocating for the first time can wait for the device
        batches = [torch.full([2**20], float(n)).pin_memory() for n in range(6)]
        for batch in copied_beside_compute(iter(batches), device, ahead=1):
            torch.cuda._sleep(2**27)
            sums.append(batch.mean())
        torch.cuda.synchronize()
    assert torch.stack(sums).tolist() == [*range(6)] * 2

    torch.cuda._sleep(2**31)
    (batch,) = copied_beside_compute(iter(batches[5:]), device, ahead=0)
    _copying_stream(device).synchronize()
    assert not torch.cuda.current_stream().query()
    assert batch.mean() == 5


def test_copying_ahead_changes_no_bit(project):
    project.run(
        f"-m experiment=noisy {ONE} cudnn=deterministic name=s dataloader.num_workers=0,2 "
        "dataloader.pin_memory=true,false"
    )
    assert len({job["weights_sha256"] for job in project.jobs("s").values()}) == 1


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


OUTSIDE_TORCH = """
import lab, torch
def fit(model, batch, **options):
    free, total = torch.cuda.mem_get_info()
    lab.note("outside", held=total - free - torch.cuda.memory_reserved())
    return lab.fit(model, batch, **options)
"""


@needs_two
def test_nccl_takes_no_more_memory_after_the_probe(project):
    project.write("outside.py", OUTSIDE_TORCH)
    project.run(
        "experiment=plain accelerator=gpu devices=2 strategy=ddp task._target_=outside.fit "
        "dataloader.micro_batch_size=auto"
    )
    held = [note["held"] for note in project.notes("outside")]
    # The first passes come before cuBLAS and the kernels are loaded.
    assert held[-1] - held[3] < 2**26


@needs_two
def test_an_error_on_one_gpu_ends_both_tasks(project):
    run = "experiment=noisy accelerator=gpu devices=2 strategy=ddp name=a"
    tasks = start_as_srun_does(project, run, {"LAB_TROUBLE": "raise:3:1"})
    assert "planted" in "".join(finish(task, status=1, timeout=120) for task in tasks)


@needs_two
def test_two_gpus_against_the_reference(project):
    project.run("-m experiment=plain accelerator=gpu devices=2 strategy=ddp,fsdp name=s")
    for name, result in project.jobs("s").items():
        assert_matches_reference(project.folder("s") / name, result, weighted=False)


@needs_two
def test_two_gpus_have_the_bits_of_one_under_exact_fsdp(project):
    run = f"{WIDE} accelerator=gpu exact=true train.clip_norm=0.1"
    project.run(f"{run} name=one devices=1")
    project.run(f"{run} name=two devices=2 strategy=fsdp")
    assert project.sha("two") == project.sha("one")
