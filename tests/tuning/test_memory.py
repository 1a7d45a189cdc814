"""Batches that find their size, and running out of memory, planted and real."""

import os
import time
from contextlib import nullcontext
from unittest import mock

import psutil
import pytest
import torch

from app.config.schema import Config
from app.core.checkpoint import folders as checkpoint_folders
from app.core.distributed.placement import Placement, RuntimeOptions
from app.core.system import machine
from app.core.system.machine import cores_per_rank, free_bytes
from app.launch.numerics import numerics
from app.runs.monitoring.stopwatch import Timing
from app.tuning import auto, sizes
from app.tuning.timing import StepTimer
from tests.harness import descendants, finish
from tests.reference import assert_matches_reference

RUN = "experiment=plain task=cramped callbacks=steps"
AUTO = "dataloader.micro_batch_size=auto"


@pytest.mark.slow
@pytest.mark.parametrize("room", ["forward:3:any:0", "backward:3:any:0"])
def test_the_probe_finds_what_fits_and_the_weights_are_those_of_a_plain_loop(project, room):
    project.run(f"-m {RUN} {AUTO} name=s strategy=auto,ddp,fsdp", env={"LAB_ROOM": room})
    for name, result in project.jobs("s").items():
        assert result["execution"]["micro_batch_size"] == 3
        assert_matches_reference(project.folder("s") / name, result, weighted=True)


@pytest.mark.slow
@pytest.mark.parametrize("room", ["forward:3:1:0", "backward:3:1:0"])
def test_ranks_agree_when_only_one_runs_out(project, room):
    project.run(f"-m {RUN} {AUTO} name=s strategy=ddp,fsdp", env={"LAB_ROOM": room})
    for name, result in project.jobs("s").items():
        assert result["execution"]["micro_batch_size"] == 3
        assert_matches_reference(project.folder("s") / name, result, weighted=True)


@pytest.mark.slow
def test_probes_and_trials_leave_no_trace_in_weights_buffers_or_the_task(project):
    run = "experiment=noisy task=tempered train.ema=0.9 'dataloader.prefetch_factor=2'"
    auto = f"{AUTO} dataloader.eval_batch_size=auto dataloader.num_workers=auto"
    project.run(f"-m {run} strategy=auto,fsdp name=auto {auto}")
    project.run(f"-m {run} strategy=auto,fsdp name=fixed")
    for job in ("strategy-auto", "strategy-fsdp"):
        assert project.sha(f"auto/{job}") == project.sha(f"fixed/{job}")


@pytest.mark.parametrize(("where", "workers"), [("forward", 0), ("backward", 2)])
def test_one_rank_does_a_step_again_in_smaller_pieces(here, where, workers):
    output = here.run(
        f"{RUN} {AUTO} name=a dataloader.num_workers={workers}",
        env={"LAB_ROOM": f"{where}:4:any:4"},
    )
    result = here.result("a")
    assert "a pass of 11 samples ran out" in output and "a pass of 6 samples ran out" in output
    assert result["execution"]["micro_batch_size"] == 3
    assert_matches_reference(here.folder("a"), result, weighted=True)


def test_a_failed_pass_leaves_batch_norm_alone(here):
    run = f"{RUN} model.norm=true dataloader.batch_size=12 train.max_steps=3"
    here.run(f"{run} {AUTO} name=a", env={"LAB_ROOM": "backward:6:any:1"})
    here.run(f"{run} name=b train.max_steps=1 scheduler=constant")
    here.run(f"{run} name=b dataloader.micro_batch_size=6 scheduler=constant")
    assert here.sha("a") == here.sha("b")


def test_a_continued_run_keeps_its_size_where_it_still_fits(here):
    sizes = []
    for epochs, most in enumerate([4, 99, 2], 1):
        run = f"{RUN} {AUTO} name=a train.epochs={epochs}"
        here.run(run, env={"LAB_ROOM": f"forward:{most}:any:0"})
        sizes.append(here.result("a")["execution"]["micro_batch_size"])
    assert sizes == [4, 4, 2]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_several_ranks_it_ends_the_run_with_its_checkpoint_whole(project, strategy):
    run = f"{RUN} {AUTO} name=a strategy={strategy} train.checkpoint_every=2"
    output = project.run(run, status=1, env={"LAB_ROOM": "backward:3:1:4"})
    assert time.time() - (project.folder("a") / "metrics.jsonl").stat().st_mtime < 20
    assert "rank 1 ran out of memory" in output and "Traceback" not in output
    assert (
        checkpoint_folders.describe_damage(project.folder("a") / "checkpoints/step-00000004")
        is None
    )
    project.run(run, env={"LAB_ROOM": "backward:3:1:0"})
    assert_matches_reference(project.folder("a"), project.result("a"), weighted=True)


@pytest.mark.parametrize(
    ("where", "key"), [("forward", "micro_batch_size"), ("evaluation", "eval_batch_size")]
)
def test_without_auto_the_message_has_figures_and_overrides(here, where, key):
    run = f"{RUN} dataloader.num_workers=auto"
    output = here.run(run, status=1, env={"LAB_ROOM": f"{where}:3:any:0"})
    message = output[output.index("error: out of memory") :]
    assert "GiB" in message and f"dataloader.{key}=auto or dataloader.{key}=6" in message
    assert len(message) < 500 and "Traceback" not in output


def test_the_evaluation_batch_finds_its_size_and_shrinks(here, monkeypatch):
    run = f"{RUN} dataloader.micro_batch_size=2 dataloader.eval_batch_size=auto"
    here.run(f"{run} name=a", env={"LAB_ROOM": "evaluation:5:any:0"})
    here.run(f"{run} name=b", env={"LAB_ROOM": "evaluation:1:any:5"})
    for name, fitting in [("a", (2, 4)), ("b", (1,))]:
        assert here.result(name)["execution"]["eval_batch_size"] in fitting
        assert_matches_reference(here.folder(name), here.result(name), weighted=True)
    monkeypatch.setattr(sizes, "_evaluation_speed", lambda *_: 1e6)  # a busy machine's is noise
    here.run("debug=quick dataloader.batch_size=4 dataloader.eval_batch_size=auto name=c")
    assert here.result("c")["execution"]["eval_batch_size"] > 4


@pytest.mark.slow
def test_on_a_cpu_the_probe_stays_within_the_free_memory(project):
    """Linux grants much more than it has, for as long as nothing is written to it."""
    run = "experiment=noisy model._target_=lab.Greedy data.train.size=64 train.max_steps=1"
    small = "data.train._target_=lab.on_a_small_machine"
    project.run(f"{run} {small} {AUTO} name=a dataloader.batch_size=64")
    assert 8 <= project.result("a")["execution"]["micro_batch_size"] < 32
    project.run(f"{run} {small} name=b mode=tune tune.seconds=9 dataloader.batch_size=8")
    notes = {" ".join(row["overrides"]): row["note"] for row in project.result("b")["trials"]}
    assert notes["dataloader.batch_size=32"] == "out of memory"


@pytest.mark.parametrize("exact", [False, True])
def test_nccl_has_its_buffers_before_a_probe_measures(monkeypatch, exact):
    runtime = mock.Mock(device=torch.device("meta"), options=RuntimeOptions(exact=exact))
    runtime.ranks.size, runtime.ranks.is_true_on_any = 2, bool
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sizes, "release_memory", lambda: None)
    monkeypatch.setattr(sizes, "memory_margin", lambda _: nullcontext(runtime.margin()))
    monkeypatch.setattr(sizes, "dry_run", lambda *_: nullcontext(runtime.probe()))
    monkeypatch.setattr(sizes, "_train_with_optimizer_state", lambda timer: None)
    assert sizes.training_fits(Config(exact=exact), runtime, mock.MagicMock(may_fork=False))
    exchanges = ["ranks.all_reduce_sum_into", *["ranks.scatter_columns"] * exact, "synchronize"]
    assert [call[0] for call in runtime.method_calls] == [*exchanges, "margin", "probe"]
    assert os.environ["NCCL_RUNTIME_CONNECT"] == "0"


def test_host_memory_has_the_workers_and_counts_shared_pages_once(project):
    (project.path / "hold").touch()
    process = project.start(
        "experiment=slow task=troubled name=a dataloader.num_workers=3 +data.train.held=200000000 "
        "train.log_every=1"
    )
    project.wait_for_step("a", 3, process)
    family = [
        member.memory_full_info() for member in (psutil.Process(process.pid), *descendants(process))
    ]
    (project.path / "hold").unlink()
    finish(process)
    peak = project.result("a")["memory"]["host_peak_bytes"]
    assert 3 * 200e6 < peak < 0.85 * sum(member.rss for member in family)


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        (
            "0::/job/step",
            {
                "job/cpu.max": "100000 100000",
                "job/step/cpu.max": "max 100000",
                "job/step/memory.max": "max",
                "job/memory.max": "5000",
                "job/memory.stat": "anon 1000\nfile 3000\nshmem 500",
            },
        ),
        (
            "4:memory:/job\n2:cpu,cpuacct:/job",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "150000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "5000",
                "memory/job/memory.stat": "total_rss 1000\ntotal_cache 3000\ntotal_shmem 500",
            },
        ),
        (
            # Within a container, its own group is mounted as the root.
            "4:memory:/docker/1f\n2:cpuacct,cpu:/docker/1f",
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.stat": "total_rss 1500",
            },
        ),
    ],
)
def test_control_groups_limit_cores_and_memory(project, listing, files):
    project.write("proc/self/cgroup", listing)
    for name, text in files.items():
        project.write(f"sys/fs/cgroup/{name}", text)
    assert (cores_per_rank(1, project.path), free_bytes(project.path)) == (1, 3500)


def test_affinity_slurm_and_other_ranks_limit_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(range(12)))
    assert [cores_per_rank(ranks, tmp_path) for ranks in (1, 4, 16)] == [12, 3, 1]
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    assert cores_per_rank(2, tmp_path) == 3
    step = {"NUM_TASKS": "2", "NUM_NODES": "1", "TASKS_PER_NODE": "2", "NODELIST": "a"}
    for name, value in {f"STEP_{k}": v for k, v in step.items()}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    for name in ("SLURM_PROCID", "SLURM_LOCALID"):
        monkeypatch.setenv(name, "0")
    assert cores_per_rank(2, tmp_path) == 6
    (tmp_path / "cpu.max").write_text("800000 100000")
    monkeypatch.setattr(machine, "_cgroups", lambda root: [tmp_path])
    assert cores_per_rank(2) == 4


@pytest.fixture
def with_one_core(tmp_path, monkeypatch):
    """A container's quota, on a machine of 12."""
    (tmp_path / "cpu.max").write_text("100000 100000")
    monkeypatch.setattr(machine, "_cgroups", lambda root: [tmp_path])
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(range(12)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(12)
    yield
    torch.set_num_threads(threads)


def test_a_quota_limits_a_runs_threads_and_workers(here, with_one_core, monkeypatch):
    tried = []

    def decoding(timer, seconds):
        """All of a step is the CPU's work of reading, and each worker would take its share."""
        tried.append(timer.config.dataloader.workers)
        step = 1 / max(1, tried[-1])
        return Timing(1 / step, step, step, step)

    monkeypatch.setattr(StepTimer, "training", decoding)
    monkeypatch.setattr(auto, "_without_workers", lambda *_: Timing(0.5, 2, 2, 2))
    here.run("experiment=plain name=a train.max_steps=1 dataloader.num_workers=auto")
    ran = here.result("a")["execution"]
    assert (ran["threads"], ran["num_workers"], max(tried)) == (1, 1, 1)


def test_the_quota_holds_for_a_job_that_follows_fabrics_in_one_process(with_one_core):
    for _ in range(2):
        with numerics(Config(), Placement("ddp", 1, 2, [])):
            assert torch.get_num_threads() == 1
            os.environ.setdefault("OMP_NUM_THREADS", "12")  # as Fabric.launch does
