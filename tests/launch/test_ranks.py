"""What each pass on each rank really sees, as noted by the user's own task."""

import json
import os
import signal
import socket
import sys
from collections import Counter
from unittest import mock

import psutil
import pytest
import torch

from app.core.distributed import process_group
from app.core.distributed.allocation import Allocation
from app.core.distributed.placement import Placement
from app.core.system.memory import release_memory
from tests.harness import FABRIC_ALONE, LAB, descendants, finish, torchrun, wait_until


def passes_in(project):
    lines = (project.path / "passes.jsonl").read_text().splitlines()
    by_job = {}
    for seen in map(json.loads, lines):
        by_job.setdefault(seen["tag"], []).append(seen)
    return by_job


@pytest.fixture(scope="module")
def seen(shared):
    shared.run(
        "-m experiment=noisy task=spy name=s strategy=auto,ddp,fsdp dataloader.num_workers=0,2 "
        "train.epochs=2"
    )
    return {
        (strategy, workers): passes_in(shared)[
            f"dataloader.num_workers={workers},strategy={strategy}"
        ]
        for strategy in ("auto", "ddp", "fsdp")
        for workers in (0, 2)
    }


def training(passes, rank=None):
    return [p for p in passes if p["training"] and rank in (None, p["rank"])]


def test_every_layout_sees_the_same_samples_with_the_same_augmentation(seen):
    def samples(passes):
        return Counter(pair for p in passes for pair in zip(p["indices"], p["draws"], strict=True))

    expected = samples(training(seen["auto", 0]))
    assert Counter(index for index, _ in expected) == dict.fromkeys(range(60), 2)
    assert len({draw for _, draw in expected}) == 120  # new for each sample in each epoch
    for passes in seen.values():
        assert samples(training(passes)) == expected


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_start_alike_and_draw_differently(seen, strategy):
    zero, one = (training(seen[strategy, 0], rank) for rank in (0, 1))
    assert zero[0]["pid"] != one[0]["pid"]
    assert zero[0]["first_weight"] == one[0]["first_weight"] == seen["auto", 0][0]["first_weight"]
    assert zero[0]["indices"] + one[0]["indices"] == seen["auto", 0][0]["indices"]
    assert len({tuple(p["dropout"]) for p in zero + one}) == len(zero + one)


def test_under_fsdp_a_rank_holds_only_its_shard_of_a_block_that_is_not_running(seen):
    whole = seen["ddp", 0][0]["block_size"]
    shards = [training(seen["fsdp", 0], rank)[-1]["block_size"] for rank in (0, 1)]
    assert sum(shards) == whole and max(shards) < 0.6 * whole


def test_workers_change_no_bit(shared, seen):
    jobs = shared.jobs("s")
    for strategy in ("auto", "ddp", "fsdp"):
        a, b = (jobs[f"dataloader.num_workers-{n}_strategy-{strategy}"] for n in (0, 2))
        assert a["weights_sha256"] == b["weights_sha256"]
        assert (a["execution"]["num_workers"], b["execution"]["num_workers"]) == (0, 2)


@pytest.mark.slow
def test_precision_and_cudnn_modes_reach_every_rank(project):
    common = "-m experiment=plain task=spy strategy=ddp train.max_steps=1"
    common += " safeguards=off"  # whose trial of the loss runs in fp32
    project.run(f"{common} precision=16-mixed,bf16-mixed,tf32 threads=3")
    project.run(f"{common} cudnn=deterministic,fast,disabled,default")
    expected = {
        "precision=16-mixed": {"dtype": "torch.float16", "threads": 3},
        "precision=bf16-mixed": {"dtype": "torch.bfloat16"},
        "precision=tf32": {"dtype": "torch.float32"},
        "cudnn=deterministic": {"cudnn": [True, False, True], "deterministic": True},
        "cudnn=fast": {"cudnn": [True, True, False], "deterministic": False},
        "cudnn=disabled": {"cudnn": [False, False, False]},
        "cudnn=default": {"cudnn": [True, False, False]},
    }
    for tag, passes in passes_in(project).items():
        assert {p["rank"] for p in passes} == {0, 1}
        assert all(expected[tag].items() <= p.items() for p in passes), tag
    assert passes_in(project).keys() == expected.keys()


@pytest.mark.slow
def test_a_plain_run_stays_in_its_process_without_lightning_and_undoes_its_settings(project):
    script = """
import os, signal, sys, torch
from app.cli import main
def state():
    cudnn = torch.backends.cudnn
    return (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32,
            torch.backends.mkldnn.enabled, torch.are_deterministic_algorithms_enabled(),
            torch.get_num_threads(), torch.is_anomaly_enabled(), signal.getsignal(signal.SIGTERM))
before = state()
main()
assert state() == before
assert not any(name.startswith("lightning") for name in sys.modules)
print("pid", os.getpid())
"""
    output = project.run(
        f"--config-dir {LAB}/conf experiment=plain task=spy strategy=ddp devices=1 exact=true "
        "threads=3 debug=anomaly",
        program=[sys.executable, "-c", script],
    )
    assert f"pid {passes_in(project)[''][0]['pid']}" in output
    assert "strategy=ddp has only one rank here, so this run is plain torch" in output


def test_a_one_node_run_listens_on_loopback_only(project):
    (project.path / "hold").touch()
    process = project.start("experiment=noisy strategy=ddp name=a")
    project.wait_for_step("a", 2, process)
    listening = [
        connection.laddr.ip
        for member in [psutil.Process(process.pid), *descendants(process)]
        for connection in member.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    (project.path / "hold").unlink()
    finish(process)
    assert listening and set(listening) <= {"127.0.0.1", "::1"}


@pytest.mark.slow
def test_torchrun_on_one_node_and_on_two_gives_the_bits_of_plain_torch(project):
    project.environment = FABRIC_ALONE
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    run = "experiment=noisy exact=true"
    project.run(f"{run} name=plain")

    output = project.run(f"{run} strategy=ddp", program=torchrun("--nproc-per-node=2", *meeting))
    assert output.count("backend fabric") == output.count("finished at step") == 1
    (dated,) = {path.name for path in project.folder("").iterdir()} - {"plain"}
    assert project.sha(dated) == project.sha("plain")

    nodes = [
        project.start(
            f"-m {run} strategy=ddp nodes=2 name=nodes seed=0,1",
            program=torchrun("--nnodes=2", f"--node-rank={node}", *meeting),
            env={"GLOO_SOCKET_IFNAME": "lo"},
        )
        for node in (0, 1)
    ]
    wait_until(lambda: all(node.poll() is not None for node in nodes))
    assert "finished" in finish(nodes[0]) and "finished" not in finish(nodes[1])
    assert project.result("nodes/seed-0")["execution"]["nodes"] == 2
    assert project.sha("nodes/seed-0") == project.sha("plain") != project.sha("nodes/seed-1")

    failing = torchrun("--nproc-per-node=2", *meeting)
    env = {"LAB_TROUBLE": "raise:3:1"}
    output = project.run(f"{run} strategy=ddp name=bad", status=1, program=failing, env=env)
    assert output.count("ZeroDivisionError: planted") == 1 and "Connection" not in output
    assert "planted" in project.result("bad")["error"]


def start_as_srun_does(project, command, env):
    """Two tasks, of which neither is killed when the other fails."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = env | {"MASTER_PORT": str(free.getsockname()[1])}
    step = {"NUM_TASKS": "2", "NUM_NODES": "1", "TASKS_PER_NODE": "2", "NODELIST": "localhost"}
    env |= {f"SLURM_STEP_{name}": value for name, value in step.items()}
    return [
        project.start(command, env=env | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank})
        for rank in "01"
    ]


STUCK = """
import time, lab
from app.core.distributed import peer_failure
peer_failure._SECONDS_OF_GRACE = 0.1
def fit(model, batch, **options):
    time.sleep(1000 * lab.rank())  # as in a collective of NCCL's, which never ends
    raise ZeroDivisionError("planted")
"""


def test_an_error_on_one_task_ends_another_that_is_stuck(project):
    project.write("stuck.py", STUCK)
    run = "experiment=plain task._target_=stuck.fit strategy=ddp name=a"
    tasks = start_as_srun_does(project, run, {})
    failed, other = (finish(task, status=1, timeout=100) for task in tasks)
    assert "ZeroDivisionError: planted" in failed and "Traceback" not in other


def test_a_module_of_imports_is_loaded_at_the_same_point_in_every_kind_of_process(project):
    """Its change to torch's settings would otherwise hold on several ranks and not on one."""
    project.write("settings.py", "import torch\ntorch.backends.cudnn.benchmark = True")
    run = "experiment=plain task=spy imports=[settings] cudnn=deterministic train.max_steps=1"
    project.run(run)
    project.run(f"-m {run} strategy=none,ddp hydra.launcher.parallel=2")
    passes = project.notes("passes")
    assert len({seen["pid"] for seen in passes}) == 4
    assert {tuple(seen["cudnn"]) for seen in passes} == {(True, False, True)}


def test_at_exit_nccl_is_aborted_and_even_that_has_a_deadline(monkeypatch):
    dist, at_exit, deadlines = mock.Mock(), mock.Mock(), []
    dist.is_initialized.side_effect = [False, True]
    abort = dist.distributed_c10d._abort_process_group
    abort.side_effect = lambda: deadlines.append(signal.getitimer(signal.ITIMER_REAL)[0])
    monkeypatch.setattr(process_group, "dist", dist)
    monkeypatch.setattr(process_group, "atexit", at_exit)
    monkeypatch.setattr(process_group, "link_ranks", lambda ranks: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: None)
    with mock.patch.dict(os.environ):
        process_group.ProcessGroup(Placement("ddp", 2, 1, [0, 1]), Allocation("torchrun", 2, 1))
    (leave, *arguments), keywords = at_exit.register.call_args
    leave(*arguments, **keywords)
    assert 0 < deadlines[0] <= 20 and signal.alarm(0) == 0
    assert not dist.destroy_process_group.called
    assert callable(torch.distributed.distributed_c10d._abort_process_group)


def test_a_rank_with_an_error_does_not_wait_for_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", mock.Mock())
    with pytest.raises(KeyError):
        try:
            raise KeyError
        finally:
            release_memory()
    assert not torch.cuda.empty_cache.called
    release_memory()
    assert torch.cuda.empty_cache.called
