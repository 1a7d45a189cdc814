"""Each mode, each way to start a job, and running out of memory."""

import json
import pickle

import pandas as pd
import pytest

from tests.cluster import SUBMIT, cluster  # noqa: F401  # `cluster` is a fixture
from tests.cluster import clean_up as cancel_jobs
from tests.gpu.devices import ONE, TWO, give_gpus, needs, needs_real, on
from tests.harness import finish
from tests.launch.test_ranks import start_as_srun_does
from tests.reference import assert_matches_reference

pytestmark = pytest.mark.gpu

HUNGRY = f"experiment=plain {ONE} task._target_=on_gpu.hungry"


def test_eval_predict_and_replay_agree_with_the_run(project):
    project.run(f"{ONE} train.epochs=1 train.log_every=1 cudnn=deterministic name=a")
    project.run(f"mode=eval resume=outputs/a {on('fsdp')} name=scored")
    project.run(f"mode=predict resume=outputs/a {on('ddp')} name=on_gpus")
    project.run("mode=predict resume=outputs/a accelerator=cpu name=on_cpu")
    scored, trained = (project.result(name)["metrics"] for name in ("scored", "a"))
    assert scored["test/loss"] == pytest.approx(trained["test/loss"], rel=1e-4)
    on_gpus, on_cpu = (
        pd.read_parquet(project.folder(name) / "predictions.parquet")
        for name in ("on_gpus", "on_cpu")
    )
    pd.testing.assert_frame_equal(on_gpus, on_cpu, rtol=1e-4)
    output = project.run(f"mode=replay resume=outputs/a replay.step=7 {ONE}")
    assert "equals the logged loss to the bit" in output


@pytest.mark.slow
def test_verify_passes(project):
    project.run(f"mode=verify experiment=noisy exact=true {on('fsdp')} name=a")
    assert project.result("a")["checks"] == dict.fromkeys(
        ["repeat", "workers", "resume", "ranks"], True
    )


@pytest.mark.slow
def test_tune_tries_the_settings_of_a_gpu(project):
    output = project.run(f"mode=tune {ONE} tune.seconds=15 name=a")
    assert "dataloader.pin_memory=false" in output and "precision=tf32" in output
    assert "failed" not in output and "acts only on a GPU" not in output


@pytest.mark.parametrize("strategy", ["none", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_profile_leaves_a_trace_and_a_snapshot(project, strategy):
    project.run(f"mode=profile {on(strategy)} name=a")
    trace = json.loads((project.folder("a") / "trace-rank0.json").read_text())
    assert {"forward", "backward"} <= {event["name"] for event in trace["traceEvents"]}
    assert max(project.result("a")["operator_seconds"].values()) > 0
    snapshot = pickle.loads((project.folder("a") / "memory-rank0.pickle").read_bytes())
    assert snapshot["segments"] and any(snapshot["device_traces"])


def test_the_allocators_figures(project):
    project.run(f"{ONE} model.hidden=[1024,1024] name=a train.max_steps=3")
    memory = project.result("a")["memory"]
    # A million weights, their gradients and AdamW's two moments, at four bytes each.
    assert 16e6 < memory["allocated_peak_bytes"] <= memory["reserved_peak_bytes"]
    assert memory["allocated_bytes"] <= memory["reserved_bytes"]
    assert memory["allocator_retries"] == 0


def test_a_shortage_is_recovered_from_or_leaves_a_snapshot(project):
    run = f"{HUNGRY} +callbacks.c._target_=on_gpu.Crowding"
    output = project.run(f"{run} name=a dataloader.micro_batch_size=auto")
    assert "auto chose dataloader.micro_batch_size=11" in output
    assert "a pass of 11 samples ran out" in output
    assert_matches_reference(project.folder("a"), project.result("a"), weighted=False)

    output = project.run(f"{run} name=b", status=1)
    assert "reserved" in output and "dataloader.micro_batch_size=auto" in output
    assert pickle.loads((project.folder("b") / "memory-rank0.pickle").read_bytes())["segments"]


@needs(2)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_auto_finds_a_size_that_fits_every_gpu(project, strategy):
    """There is room for just under 8 samples, and a rank's share is 11."""
    run = f"{HUNGRY} {TWO} strategy={strategy} model._target_=on_gpu.NetOnACrowdedGpu"
    run += " dataloader.batch_size=22 dataloader.micro_batch_size=auto train.max_steps=2"
    assert "auto chose dataloader.micro_batch_size=6" in project.run(run)


@needs(3)
def test_a_parallel_sweep_gives_each_job_its_own_gpus(project):
    run = "experiment=plain strategy=auto hydra.launcher.parallel=auto"
    output = project.run(f"-m {run} devices=1,2 name=s")
    assert "devices-1, on GPU 0" in output and "devices-2, on GPU 1, 2" in output
    for name, result in project.jobs("s").items():
        assert result["execution"]["device"] == "cuda"
        assert_matches_reference(project.folder("s") / name, result, weighted=False)


@pytest.mark.slow
def test_a_job_trains_on_two_nodes_of_the_gpu_partition(project, cluster):  # noqa: F811
    """The cluster's nodes are all this machine, so its GPUs are simulated even beside real ones."""
    give_gpus(project, simulated=True)
    project.environment = {name: value for name, value in cluster.items() if name != "PYTHONPATH"}
    layout = "hydra.launcher.partition=gpu strategy=fsdp nodes=2 devices=1"
    try:
        project.run(f"{SUBMIT} experiment=plain {layout} name=s")
    finally:
        cancel_jobs(project)
    result = project.result("s/job")
    assert [result["execution"][key] for key in ("device", "nodes", "gpus")] == ["cuda", 2, [0]]
    assert_matches_reference(project.folder("s/job"), result, weighted=False)


@needs(2)
@pytest.mark.slow
def test_an_error_on_one_gpu_ends_both_tasks(project):
    run = f"experiment=noisy {TWO} strategy=ddp name=a"
    tasks = start_as_srun_does(project, run, {"LAB_TROUBLE": "raise:3:1"})
    assert "planted" in "".join(finish(task, status=1, timeout=120) for task in tasks)


OUTSIDE_TORCH = """
import lab, torch
def fit(model, batch, **options):
    free, total = torch.cuda.mem_get_info()
    lab.note("outside", held=total - free - torch.cuda.memory_reserved())
    return lab.fit(model, batch, **options)
"""


@needs(2)
@needs_real("NCCL's own buffers")
def test_nccl_takes_no_more_memory_after_the_probe(project):
    project.write("outside.py", OUTSIDE_TORCH)
    project.run(
        f"experiment=plain {TWO} strategy=ddp task._target_=outside.fit "
        "dataloader.micro_batch_size=auto"
    )
    held = [note["held"] for note in project.notes("outside")]
    # The first passes come before cuBLAS and the kernels are loaded.
    assert held[-1] - held[3] < 2**26


def test_portable_is_refused_on_a_gpu(project):
    project.refused("portable=true", "only for CPUs", "accelerator=cpu")
