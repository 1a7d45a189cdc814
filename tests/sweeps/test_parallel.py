"""Local jobs side by side, and the planning of many."""

import os
import re
import shlex
import signal
import sys

import pytest

from app.config.schema import Config
from app.core.distributed.placement import Placement
from app.sweeps.sharing import Machine
from tests.harness import LAB, app_after, descendants, finish, is_gone, wait_until

RUN = "experiment=noisy"
TWO = "hydra.launcher.parallel=2"


def held(project, command, ranks, **options):
    """Once that many ranks wait in their fourth pass, which they can only do side by side."""
    project.write("ranks.jsonl", "")
    project.write("hold", "")
    process = project.start(command, **options)
    wait_until(lambda: len(project.notes("ranks")) >= ranks or process.poll() is not None)
    assert process.poll() is None, finish(process)
    return process


@pytest.mark.slow
def test_jobs_overlap_and_come_through_ctrl_c_and_a_kill_with_the_bits_they_have_alone(project):
    sweep = f"-m {RUN} name=s seed=0,1,2 {TWO}"
    process = held(project, sweep, 2)
    os.killpg(process.pid, signal.SIGINT)
    (project.path / "hold").unlink()
    assert f"To continue: python -m app {sweep}" in finish(process, 130)
    stopped = {name: (job["status"], job["signal"]) for name, job in project.jobs("s").items()}
    assert stopped == dict.fromkeys(["seed-0", "seed-1"], ("interrupted", signal.SIGINT))

    process = held(project, sweep, 2)
    family = descendants(process)
    process.kill()
    wait_until(lambda: all(map(is_gone, family)))
    (project.path / "hold").unlink()

    output = project.run(sweep)
    assert output.count("continuing from") == 2 and "seed-2 | finished at step 16" in output
    project.in_process = True
    for name, job in project.jobs("s").items():
        threads = job["execution"]["threads"]
        assert threads <= max(1, os.cpu_count() // 2)
        project.run(f"{RUN} name={name} {name.replace('-', '=')} threads={threads}")
        assert job["weights_sha256"] == project.sha(name)


@pytest.mark.slow
def test_a_job_that_fails_or_crashes_is_recorded_and_hydras_callbacks_hear_of_each_end(project):
    project.write(
        "ends.py",
        """import lab
from hydra.experimental.callback import Callback

class Ends(Callback):
    def on_job_end(self, config, job_return, **_):
        value = job_return.status.name == "COMPLETED" and job_return.return_value
        lab.note("ends", trouble=config.task.trouble, value=value)
""",
    )
    output = project.run(
        f"-m {RUN} name=s task.trouble=raise:2:0,SIGSEGV:2:0,null hydra.launcher.parallel=auto "
        "+hydra.callbacks.ends._target_=ends.Ends strategy=auto devices=1",
        status=1,
    )
    assert "2 of 3 jobs did not finish" in output
    jobs = project.jobs("s")
    good = jobs.pop("task.trouble-null")
    for (name, job), cause in zip(jobs.items(), ["by SIGSEGV", "planted in the"], strict=True):
        assert job["status"] == "failed" and cause in job["error"]
        assert f"job {name} failed:\n{job['error']}" in output
        assert job["error"] in (project.folder("s") / name / "run.log").read_text()
    ends = {note["trouble"]: note["value"] for note in project.notes("ends")}
    assert ends == {"raise:2:0": False, "SIGSEGV:2:0": False, None: good["metrics"]["val/loss"]}


@pytest.mark.slow
def test_from_a_script_on_a_terminal_each_running_job_has_a_live_row(project):
    project.write(
        "script.py",
        f"""import lab, samerun

class Net(lab.Net):
    pass

runs = samerun.sweep("{RUN}", "seed=0,1", "{TWO}", model=Net, config_dir="{LAB}/conf")
print([run.result["status"] for run in runs])
""",
    )
    on_a_terminal = ["script", "-qec", shlex.join([sys.executable, "script.py"]), "/dev/null"]
    process = held(project, "", 2, program=on_a_terminal, env={"TERM": "xterm"})
    seen = ""
    while not re.search(r"seed-0 +step +[1-3]/16 .*\n+seed-1 +step +[1-3]/16", seen):
        line = process.stdout.readline()
        assert line, seen
        seen += line
    (project.path / "hold").unlink()
    assert "['finished', 'finished']" in finish(process)


@pytest.mark.slow
def test_each_job_sees_only_its_own_gpu(project):
    """The sweep counts two dummy GPUs. Its jobs find none behind their names, and use the CPU."""
    project.write(
        "seen.py",
        """import lab, os

def points(**keys):
    lab.note("gpus", visible=os.environ["CUDA_VISIBLE_DEVICES"])
    return lab.Points(**keys)
""",
    )
    output = project.run(
        f"-m {RUN} seed=0,1 data.train._target_=seen.points hydra.launcher.parallel=auto",
        program=app_after("import torch; torch.cuda.device_count = lambda: 2"),
        env={"CUDA_VISIBLE_DEVICES": "GPU-b,GPU-a"},
    )
    assert "seed-0, on GPU 0" in output and "seed-1, on GPU 1" in output
    assert sorted(note["visible"] for note in project.notes("gpus")) == ["GPU-a", "GPU-b"]


def test_a_job_takes_as_many_gpus_or_cores_as_its_devices(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3")
    machine = Machine(gpus=[0, 1, 2, 4], cores=16, physical_cores=8)  # torch cannot drive GPU 3

    def grants(at_once, *jobs, **keys):
        given = []
        for ranks, gpus in jobs:
            config = Config(devices=gpus if gpus and gpus[0] else ranks, **keys)
            alone = Placement("ddp", ranks, 1, gpus)
            given.append(machine.grant(config, alone, at_once, list(filter(None, given))))
        return given

    one, two, listed = (1, [0]), (2, [0, 1]), (1, [2])
    given = grants(None, one, listed, two, one)
    assert [grant and grant.gpus for grant in given] == [[0], [2], [1, 4], None]
    visible = [grant.environment.get("CUDA_VISIBLE_DEVICES") for grant in given[:3]]
    assert visible == ["7", None, "6,3"]  # ids that a job lists count among all
    assert [bool(grant) for grant in grants(9, two, one, listed, two, one)] == [1, 1, 0, 0, 1]
    assert [bool(grant) for grant in grants(2, one, one, one)] == [1, 1, 0]

    on_cores = [(1, []), (2, []), (2, []), (1, [])]
    assert [grant and grant.threads for grant in grants(2, *on_cores)] == [4, 2, None, None]
    assert [grant and grant.cores for grant in grants(None, *on_cores, threads=4)] == [
        4,
        8,
        None,
        4,
    ]


def test_refusals(project):
    project.refused(f"{RUN} {TWO}", "Add -m")
    project.refused(f"-m {RUN} hydra.launcher.parallel=0", "Give auto, or a count")
    project.refused(f"-m {RUN} mode=profile {TWO}", "timings")
    # Jobs after the first are not resolved by OmegaConf, and are checked all the same.
    project.refused(f"-m {RUN} train.epochs=1,0", "train.epochs=0 is out of range")
    project.refused(f"-m {RUN} seed=0,1.5", "seed is not valid")
    assert not list(project.path.glob("outputs/*"))


def test_a_job_runs_in_the_folder_that_was_planned_for_it(project):
    project.run(f"-m {RUN} name=s seed=0,1 train.epochs=1 'hydra.sweep.subdir=${{now:%f}}'")
    assert len(project.jobs("s")) == len(list(project.folder("s").glob("*/job.json"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("note", ["${paths.data}/${oc.env:HOME}", "${seed}"])
def test_a_planned_job_has_the_config_that_it_has_alone(project, note):
    fixed = f"{RUN} \"+data.note='{note}'\" name=s"
    process = held(project, f"-m {fixed} seed=0,1 train.clip_norm=1,2 model.width=3,5", 1)
    process.kill()
    finish(process, -signal.SIGKILL)
    (project.path / "hold").unlink()
    project.in_process = True
    project.run(f"{fixed} seed=1 train.clip_norm=2 model.width=5 hydra.run.dir=alone")
    planned = project.folder("s/model.width-5_seed-1_train.clip_norm-2")
    for name in ("config.yaml", "portable.yaml"):
        assert (planned / name).read_text() == (project.path / "alone" / name).read_text()
