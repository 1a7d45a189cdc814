"""Against a real SLURM cluster on loopback.

A job spends its time on importing torch and on waiting. So each job meets several events, and
those that need no attention are submitted ahead, and run while the first tests wait.
"""

# ruff: noqa: F811  # a test's parameters repeat the names of the imported fixtures

import os
import signal
import sys

import pandas as pd
import pytest

from app.sweeps import cluster as asking
from app.sweeps.cluster import Node
from app.sweeps.slurm_resources import PerGpuShare, share_of
from tests.cluster import (  # noqa: F401
    SUBMIT,
    clean_up,
    cluster,
    hold,
    in_a_pty_shell,
    job_of,
    new_project,
    preempt,
    project,
    queued,
    release,
    shown,
    slurm,
    wait_until_held,
)
from tests.harness import LAB, Project, commands_in, files_of, finish, metrics_of, wait_until
from tests.scripts.test_loops import NOISY as SCRIPT

pytestmark = pytest.mark.slow

RUN = "experiment=noisy exact=true"
SGD = "experiment=noisy optimizer=sgd dataloader.micro_batch_size=4"
PREDICT = "mode=predict resume=outputs/a dataloader.eval_batch_size=16"
ON_GPUS = f"{SUBMIT} {RUN} hydra.launcher.partition=gpu"
APP = f"{sys.executable} -m app --config-dir {LAB}/conf"


def submitted_by(submit):
    """`submit(project)` runs before any test. The fixture `ahead` has the project and its value."""

    def mark(test):
        test.submit = submit
        return test

    return mark


@pytest.fixture(scope="module", autouse=True)
def submissions(request, cluster, tmp_path_factory):
    tests = [item.function for item in request.session.items if item.module is request.module]
    projects, values = {}, {}
    try:
        for test in [test for test in tests if hasattr(test, "submit")]:
            # One job on a node at a time, which leaves this machine's cores to other tests too.
            variables = cluster | {"SBATCH_EXCLUSIVE": "exclusive"}
            projects[test] = Project(tmp_path_factory.mktemp("project"), variables)
            values[test] = projects[test], test.submit(projects[test])
        yield values
    finally:
        for each in projects.values():
            clean_up(each)


@pytest.fixture
def ahead(request, submissions):
    return submissions[request.function]


@pytest.fixture(scope="module")
def expected(shared):
    shared.run(f"{RUN} name=whole")
    return shared.sha("whole")


def log_of(project, name):
    return (project.folder(name) / "run.log").read_text()


def test_preempted_jobs_come_back_once_however_they_were_submitted(new_project, expected):
    """All from a shell in another allocation, whose variables sbatch hands on."""
    ours, hydras, own = projects = [new_project() for _ in range(3)]
    shell = in_a_pty_shell("--partition=gpu", "--ntasks=2", "--mem=1G")
    spare = f"{RUN} name=s strategy=ddp hydra.launcher.partition=spare"
    script = f"{APP} {RUN} name=a strategy=ddp nodes=2"
    own.write(
        "job.sh",
        f"""#!/bin/sh
#SBATCH --partition=spare --nodes=2 --ntasks-per-node=1 --output=log --open-mode=append
if [ -z "$SLURM_RESTART_COUNT" ]; then
  srun --kill-on-bad-exit {script} devices=2
  LAB_TROUBLE=SIGTERM:1:1 srun {script}
  : >ranks.jsonl
  touch hold
fi
srun --kill-on-bad-exit {script}
""",
    )
    hold(ours)
    hold(hydras)
    typed = [
        # srun would refuse this step, if it were told of the shell's GPUs.
        f"SLURM_GPUS_PER_NODE=1 {APP} {SUBMIT} {spare} nodes=2",
        f"{APP} -m hydra/launcher=submitit_slurm hydra.launcher.tasks_per_node=2 {spare}",
        "sbatch --wait job.sh",
    ]
    shells = [p.start(f"'{line}'", shell) for p, line in zip(projects, typed, strict=True)]
    wait_until(lambda: (own.path / "hold").exists() or shells[2].poll() is not None, 300)
    for each, process in zip(projects, shells, strict=True):
        wait_until_held(each, 2, process)
    spares = slurm(own, "squeue --noheader --partition=spare --format=%i").split()
    preempt(own)
    wait_until(lambda: all(shown(own, job, "PreemptTime") != "None" for job in spares))
    release(*projects)

    (hydras_job,) = set(spares) & set(queued(hydras))
    hold(hydras)
    wait_until_held(hydras, 2, shells[1])
    slurm(hydras, f"scancel --signal=USR2 {hydras_job}")
    release(hydras)

    for process in shells:
        finish(process)
    assert {job: shown(own, job, "Restarts") for job in spares} == {
        job: "2" if job == hydras_job else "1" for job in spares
    }
    assert [ours.sha("s/job"), hydras.sha("s/job"), own.sha("a")] == [expected] * 3
    assert log_of(ours, "s/job").count("continuing from checkpoint") == 1
    assert log_of(hydras, "s/job").count("continuing from checkpoint") == 2
    log = (own.path / "log").read_text()
    assert "error: devices=2, but SLURM started 1 per node" in log
    assert log.count("interrupted by SIGTERM") == log.count("continuing from") == 2
    assert log.count("pre-empted this job, and it is requeued") == 1
    assert len(list(own.folder("").iterdir())) == 1


def test_a_preempted_script_comes_back_to_the_same_bits(project):
    project.run(f"{SCRIPT} name=whole")
    hold(project)
    spare = "strategy=ddp nodes=2 hydra.launcher.partition=spare"
    submitted = project.start(f"{SUBMIT} {SCRIPT} {spare} name=s")
    wait_until_held(project, 2, submitted)
    job = job_of(project, "s/job")
    preempt(project)
    wait_until(lambda: shown(project, job, "PreemptTime") != "None")
    release(project)
    finish(submitted)
    assert log_of(project, "s/job").count("continuing from checkpoint") == 1
    assert project.sha("s/job") == project.sha("whole")


def test_a_job_outlives_its_terminal_and_requeues_and_ends_when_cancelled(project, expected):
    command = f"{SUBMIT} {RUN} name=s strategy=ddp nodes=2 hydra.launcher.partition=spare"
    hold(project)
    terminal = project.start(command)
    wait_until_held(project, 2, terminal)
    job = job_of(project, "s/job")
    os.killpg(terminal.pid, signal.SIGHUP)
    finish(terminal, -signal.SIGHUP)
    assert "running" in project.run("report outputs/s")
    again = project.start(command)
    assert "already queued or running: 1 of 1 job" in again.stdout.readline()
    assert queued(project) == [job]

    for restarts, event in enumerate(["scancel --signal=USR2", "scontrol requeue"], 1):
        slurm(project, f"{event} {job}")
        release(project)
        if restarts == 1:  # only the checkpoint is on the way to a requeue
            assert project.result("s/job")["checkpoint"]
            assert not (project.folder("s/job") / "weights.pt").exists()
        hold(project)
        wait_until_held(project, 2, again)
        assert shown(project, job, "Restarts") == str(restarts)
        assert log_of(project, "s/job").count("continuing from checkpoint") == restarts

    # Even a job that is in its grace time.
    preempt(project)
    wait_until(lambda: shown(project, job, "PreemptTime") != "None")
    slurm(project, f"scancel {job}")
    release(project)
    assert "was stopped, and saved" in finish(again, status=1)
    assert [shown(project, job, key) for key in ("JobState", "Restarts")] == ["CANCELLED", "2"]
    assert project.result("s/job")["status"] == "interrupted"

    project.run(command)
    assert project.sha("s/job") == expected


def test_a_job_knows_its_warning_and_requeues_only_itself_and_only_if_it_may(project):
    project.write(
        "ask.py",
        """import os, signal, sys
from concurrent.futures import ThreadPoolExecutor
from app.launch import slurm_job
from app.core.distributed.allocation import allocation

signal.signal(signal.SIGTERM, lambda *_: None)
name = sys.argv[1] + os.environ.get("SLURM_ARRAY_TASK_ID", "")
if "SLURM_RESTART_COUNT" not in os.environ:
    if name == "cancelled":
        os.system("trap '' TERM; scancel $SLURM_JOB_ID")
    seconds = slurm_job.warning_seconds()
    is_back = name != "array0" and ThreadPoolExecutor().submit(slurm_job.requeue).result()
    with open("answers", "a") as file:
        print(name, seconds, is_back, bool(allocation()), "torch" in sys.modules, file=file)
""",
    )
    ask, spare = f"{sys.executable} ask.py", "--partition=spare"
    for name, flags in [("array", "--array=0-1 --signal=USR2@45"), ("kept", "--no-requeue")]:
        project.write(f"{name}.sh", f"#!/bin/sh\n#SBATCH {spare} {flags}\nsrun {ask} {name}\n")
    array = slurm(project, "sbatch --parsable array.sh").strip()
    slurm(project, "sbatch kept.sh")
    slurm(project, f"sbatch {spare} --wrap='exec {ask} cancelled'")
    slurm(project, f"{ask} outside")
    # Neither a shell nor a script is a rank, whatever it inherits. A step that they start is.
    typed = f"{ask} shell; srun --overlap {ask} step; "
    typed += f'sbatch --wait --no-requeue {spare} --wrap="{ask} script"'
    project.run(f"'{typed}'", program=in_a_pty_shell("--partition=gpu", "--ntasks=2"))
    wait_until(lambda: (project.path / "answers").read_text().count("\n") == 9)
    assert sorted((project.path / "answers").read_text().splitlines()) == [
        "array0 45 False False False",
        "array1 45 True False False",
        "cancelled 100 False False False",
        "kept 100 False False False",
        "outside None False False False",
        "script 100 False False False",
        "shell None False False False",
        *["step None False True False"] * 2,
    ]
    assert [shown(project, f"{array}_{task}", "Restarts") for task in (0, 1)] == ["0", "1"]


@pytest.mark.parametrize(
    ("overrides", "tasks", "flags"),
    [
        ("devices=2", 2, "cpus-per-task=8 gpus-per-node=2 mem=32000MB"),
        ("@gres=scratch:5", 4, "cpus-per-task=8 gpus-per-node=4 gres=scratch:5 mem=64000MB"),
        ("@gres=gpu:2 @mem_gb=3", 2, "cpus-per-task=8 gres=gpu:2 mem=3GB"),
        (
            "devices=3 \"@gres='gpu:a100,scratch:5'\" @cpus_per_task=2",
            3,
            "cpus-per-task=2 gres=gpu:a100:3,scratch:5 mem=48000MB",
        ),
        (
            "@gres=gpu:a100:1 @gpus_per_node=1 @mem_per_cpu=4G",
            1,
            "cpus-per-task=3 gres=gpu:a100:1 mem-per-cpu=4G",
        ),
        (
            "devices=1 @cpus_per_gpu=2 @mem_per_gpu=1G",
            1,
            "cpus-per-gpu=2 gpus-per-node=1 mem-per-gpu=1G",
        ),
        (
            "'+@additional_parameters={gres:gpu:2,cpus-per-task:3,mem:1G}'",
            2,
            "cpus-per-task=3 gres=gpu:2 mem=1G",
        ),
        ("accelerator=cpu @gres=scratch:5", 2, "cpus-per-task=1 gres=scratch:5"),
    ],
)
def test_gpus_are_asked_for_once_with_their_share_of_the_node(project, overrides, tasks, flags):
    overrides += " @timeout_min=1 +@additional_parameters.hold=true"
    process = project.start(
        f"{ON_GPUS} name=s strategy=ddp {overrides.replace('@', 'hydra.launcher.')}"
    )
    lines = []
    while not lines or "asked for" not in lines[-1]:
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)
    always = f"nodes=1 ntasks-per-node={tasks} partition=gpu time=1"
    assert set(lines[-1].split()[2:]) == {f"--{flag}" for flag in f"{flags} {always}".split()}
    (script,) = project.folder("s/slurm").glob("*_submission.sh")
    assert "--signal=USR2@20\n" in script.read_text()  # a third of the limit
    granted = shown(project, job_of(project, "s/job"), "TresPerNode")
    assert granted.count("gpu") == flags.count("gres=gpu") + flags.count("gpus-per-node")


def test_a_share_fits_every_node_and_the_sites_limits(project, monkeypatch):
    nodes = [Node({"a100": 8}, 124, 800_000, threads_per_core=2), Node({"t4": 2}, 64, 64_000)]
    assert share_of(nodes, {}) == PerGpuShare(2, 14, 32_000)
    assert share_of(nodes, {"gres": "gpu:a100"}) == PerGpuShare(8, 14, 100_000)
    monkeypatch.setenv("SLURM_CONF", project.environment["SLURM_CONF"])
    slurm(project, "scontrol create Partition=few Nodes=127.0.0.5 MaxCPUsPerNode=8 MaxMemPerCPU=9")
    assert share_of(asking.gpu_nodes("few"), {}) == PerGpuShare(4, 2, 18)


def test_refusals_cost_no_queue_time(project):
    project.refused(f"{SUBMIT} hydra.launcher.partition=debgu", "Did you mean 'debug'?")
    project.refused(f"{SUBMIT} accelerator=gpu", "no GPUs")
    project.refused(f"{SUBMIT} strategy=ddp devices=3 hydra.launcher.tasks_per_node=2", "=2", "3")
    project.refused(f"{SUBMIT} strategy=ddp exact=true nodes=2 devices=1,4", "8 ranks")
    project.refused(f"{SUBMIT} hydra.launcher.mem_gb=9999", "SLURM did not take", "emory")
    project.refused(f"{SUBMIT}", "sbatch", env={"PATH": ""})
    project.refused(f"{ON_GPUS} hydra.launcher.gres=gpu:a10:1", "Did you mean 'a100'?")
    project.refused(f"{ON_GPUS} strategy=ddp devices=2 hydra.launcher.gres=gpu:1", "asks for 1")
    project.refused(f"{ON_GPUS} hydra.launcher.gres=gpu:1 hydra.launcher.gpus_per_node=2", "two")
    assert not queued(project)


def _with_a_minute(project):
    del project.environment["SBATCH_EXCLUSIVE"]  # it runs beside the shells of other tests
    hold(project)
    (project.path / "hold").unlink()
    # With these pauses its 64 passes need longer than the minute that it has.
    # SLURM looks every 30 s and warns early. A longer delay would also stop a slow second start.
    limit = "hydra.launcher.timeout_min=1 hydra.launcher.signal_delay_s=1"
    process = project.start(f"{ON_GPUS} accelerator=cpu name=s {limit}", env={"LAB_PAUSE": "1.5"})
    wait_until_held(project, 1, process)  # among other jobs, its start might take the minute
    return process


@submitted_by(_with_a_minute)
def test_a_job_saves_before_its_time_limit_and_continues(ahead, expected):
    project, process = ahead
    finish(process)
    assert int(shown(project, job_of(project, "s/job"), "Restarts")) >= 1
    assert project.sha("s/job") == expected
    assert "interrupted by SIGUSR2" in log_of(project, "s/job")
    steps = [row["step"] for row in metrics_of(project.folder("s/job")) if "train/loss" in row]
    assert steps == list(range(1, 17))


@submitted_by(
    lambda project: project.start(
        f"{SUBMIT} {RUN} name=s train.stall_seconds=3 train.checkpoint_every=1",
        env={"LAB_TROUBLE": "hang:9:0"},
    )
)
def test_a_job_that_hangs_comes_back_three_times(ahead, expected):
    project, process = ahead
    assert "no progress" in finish(process, status=1)
    assert shown(project, job_of(project, "s/job"), "Restarts") == "3"
    attempts = project.result("s/job")["attempts"]
    assert [(each["last_step"], each["stalled"]) for each in attempts] == [
        (step, True) for step in (2, 4, 6, 8)
    ]
    project.run(f"-m {RUN} name=s")
    assert project.sha("s/job") == expected


def _never_ready(project):
    project.write(
        "late.py",
        """import os, signal, time

def data(**_):
    os.kill(os.getpid(), signal.SIGUSR2)
    time.sleep(100)
""",
    )
    return project.start(f"{SUBMIT} {RUN} name=s data.train._target_=late.data")


@submitted_by(_never_ready)
def test_a_job_that_times_out_before_it_trains_comes_back_three_times(ahead):
    project, process = ahead
    assert "timed out before" in finish(process, status=1)
    (script,) = project.folder("s/slurm").glob("*_submission.sh")
    assert shown(project, script.name.split("_")[0], "Restarts") == "3"


def _edited_while_queued(project):
    project.write("width.txt", "4")
    project.write(
        "mine.py",
        """import lab, pathlib, time

class Net(lab.Net):
    def __init__(self, **_):
        super().__init__(int(pathlib.Path(__file__).with_name("width.txt").read_text()))

    def state_dict(self, *arguments, **options):
        time.sleep(1)
        return super().state_dict(*arguments, **options)
""",
    )
    run = (
        f"{RUN} model._target_=mine.Net train.epochs=1 hydra.launcher.signal_delay_s=1 "
        "+hydra.launcher.additional_parameters.hold=true"
    )
    processes = [
        project.start(f"-m hydra/launcher={launcher} name={launcher} {run}")
        for launcher in ("slurm", "submitit_slurm")
    ]
    wait_until(lambda: len(queued(project)) == 2)
    project.write("mine.py", "raise SystemExit('edited')")
    slurm(project, f"scontrol release {','.join(queued(project))}")
    return processes


@submitted_by(_edited_while_queued)
def test_a_queued_job_runs_the_submitted_code_and_tells_of_a_slow_save(ahead):
    project, processes = ahead
    for process, name in zip(processes, ("slurm", "submitit_slurm"), strict=True):
        finish(process)
        assert project.result(f"{name}/job")["status"] == "finished"
        assert "class Net" in (project.folder(f"{name}/job") / "code/mine.py").read_text()
        assert "SLURM may end this job 1 s after its warning" in log_of(project, f"{name}/job")


def test_a_job_that_finds_none_of_its_gpus_fails(project):
    process = project.start(f"{ON_GPUS} name=s devices=1 hydra.launcher.gres=scratch:5")
    output = project.run(
        f"--partition=gpu --gpus=2 {APP} {RUN} name=a", status=2, program=["srun", "--quiet"]
    )
    assert "asked for 2 of the GPUs" in output and not project.folder("a").exists()
    assert "asked for 1 of the GPUs" in finish(process, status=1)
    assert not metrics_of(project.folder("s/job"))
    assert "accelerator: auto" in (project.folder("s/job") / "config.yaml").read_text()


@submitted_by(
    lambda project: project.start(
        f"{SUBMIT} {RUN} name=s strategy=ddp task.trouble=raise:3:1,null dataloader.num_workers=1 "
        "'+paths.key=${oc.env:KEY}'",
        env={"KEY": "hush-hush"},
    )
)
def test_a_sweep_is_one_array_and_a_failure_reaches_the_terminal(ahead, expected):
    project, process = ahead
    output = finish(process, status=1)
    assert not any(b"hush-hush" in content for content in files_of(project.path).values())
    (bad,) = set(project.jobs("s")) - {"task.trouble-null"}
    good = "s/task.trouble-null"
    assert [job_of(project, name).split("_")[1] for name in (f"s/{bad}", good)] == ["0", "1"]
    job = job_of(project, good)
    assert f"job {job}: outputs/{good}" in output and "outputs/s/slurm" in output
    assert 'raise ZeroDivisionError("planted in the task")' in output
    assert project.result(f"s/{bad}")["status"] == "failed" and project.sha(good) == expected
    layout = [shown(project, job, key) for key in ("NumNodes", "NumTasks", "CPUs/Task")]
    assert layout == ["1", "2", "2"]


HALVING = (
    f"{SUBMIT} hydra/sweeper=halving {RUN} name=s optimizer.lr=0,0.01 hydra.sweeper.rungs=[0.5]"
)


@submitted_by(lambda project: project.start(HALVING))
def test_halving_submits_each_rung_and_a_paused_job_holds_no_allocation(ahead, expected):
    project, process = ahead
    output = finish(process)
    assert output.count("paused at step 8") == 2 and "winner: optimizer.lr=0.01" in output
    assert project.sha("s/optimizer.lr-0.01") == expected
    assert project.result("s/optimizer.lr-0")["status"] == "paused" and not queued(project)
    first, second = project.result("s/optimizer.lr-0.01")["attempts"]
    assert (first["last_step"], second["first_step"]) == (8, 8)
    assert first["slurm_job"] != second["slurm_job"] and first["code"] == second["code"]


@submitted_by(
    lambda project: [
        project.start(f"{SUBMIT} {SGD} name=s strategy=ddp nodes=2 devices=1,2"),
        project.start(f"{SUBMIT} {SGD} name=t strategy=fsdp nodes=2"),
    ]
)
def test_ddp_and_fsdp_across_both_nodes_each_with_its_own_allocation(ahead):
    project, processes = ahead
    project.run(f"{SGD} name=plain")
    for process in processes:
        finish(process)
    for name, layout in [
        ("s/devices-1", ["ddp", 2, 2]),
        ("s/devices-2", ["ddp", 2, 4]),
        ("t/job", ["fsdp", 2, 2]),
    ]:
        result = project.result(name)
        assert [result["execution"][key] for key in ("strategy", "nodes", "world_size")] == layout
        assert shown(project, job_of(project, name), "NumTasks") == str(layout[2])
        assert result["metrics"] == pytest.approx(project.result("plain")["metrics"], rel=1e-4)


@submitted_by(
    lambda project: {
        command: project.start(command) if "-m " in command else None
        for command in commands_in("reference/slurm.md", project)
    }
)
def test_the_commands_in_the_docs(ahead):
    project, started = ahead
    outputs = [finish(process or project.start(command)) for command, process in started.items()]
    assert "submitted 2 jobs to SLURM" in outputs[0] and "finished" in outputs[-1]


def _predicting(project):
    del project.environment["PYTHONPATH"]  # these ranks import all that a user's would
    project.run("name=a debug=quick")
    return project.start(f"{SUBMIT} {PREDICT} name=there strategy=fsdp nodes=2")


@submitted_by(_predicting)
def test_predictions_from_both_nodes_are_those_of_one_process(ahead):
    project, process = ahead
    project.run(f"{PREDICT} name=here")
    finish(process)
    (here,), (there,) = (project.folder(name).rglob("*.parquet") for name in ("here", "there"))
    pd.testing.assert_frame_equal(pd.read_parquet(there), pd.read_parquet(here))
