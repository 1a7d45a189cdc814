"""`status` and `cancel` on this machine. tests/sweeps/test_leaving.py has them on SLURM."""

import json
import signal

import pytest

from tests.harness import WITHOUT_TORCH, finish, wait_until

RUN = "experiment=noisy exact=true"
SLOWLY = {"LAB_PAUSE": "1"}  # in each of 64 passes


def status_of(project, folder=""):
    return json.loads(project.run(f"status --json {folder}", program=WITHOUT_TORCH))


def states_of(project, sweep):
    (row,) = status_of(project, f"outputs/{sweep}")
    return [job["state"] for job in row["jobs"]]


def test_each_state_newest_first_with_a_sweep_as_one_line(here):
    assert "no runs under outputs/" in here.run("status")
    here.run(f"{RUN} name=done")
    here.run(f"{RUN} name=nested/paused train.stop_at=3")
    here.run(f"{RUN} name=bad task.trouble=raise:3:0", status=1)
    here.run(f"-m {RUN} name=s train.epochs=1 optimizer.lr=0,0.01")
    killed, running = (here.start(f"{RUN} name={name}", env=SLOWLY) for name in ("killed", "on"))
    here.wait_for_step("killed", 1, killed)
    killed.kill()
    killed.communicate()
    here.wait_for_step("on", 2, running)

    rows = {row["folder"].removeprefix("outputs/"): row for row in status_of(here)}
    assert list(rows)[2:] == ["s", "bad", "nested/paused", "done"]
    assert {name: row["state"] for name, row in rows.items()} == {
        "on": "running",
        "killed": "killed",
        "s": "finished",
        "bad": "failed",
        "nested/paused": "paused",
        "done": "finished",
    }
    assert rows["on"]["step"] >= 2 and rows["on"]["seconds_left"] > 0
    assert rows["s"]["value"] == here.result("s/optimizer.lr-0.01")["metrics"]["val/loss"]
    shown = here.run("status")
    assert "2 finished" in shown and "optimizer.lr" not in shown and "3/16" in shown
    assert (
        "outputs/bad: ZeroDivisionError: planted in the task\n  log: outputs/bad/run.log" in shown
    )
    assert "optimizer.lr-0.01" in here.run("status outputs/s")
    (here.folder("done") / "result.json").write_text("{")
    assert status_of(here, "outputs/done")[0]["state"] == "damaged"
    here.refused("status outputs/none", "does not exist")


@pytest.mark.slow
def test_cancel_saves_one_run_and_leaves_the_others(project):
    project.run(f"{RUN} name=whole")
    command = f"{RUN} name=a strategy=ddp"
    ours = project.start(command, env=SLOWLY)
    other = project.start(f"{RUN} name=b", env={"LAB_PAUSE": "0.2"})
    project.wait_for_step("a", 1, ours)
    assert "outputs/a has stopped at step" in project.run("cancel outputs/a", program=WITHOUT_TORCH)
    finish(ours, 128 + signal.SIGINT)
    assert status_of(project, "outputs/a")[0]["state"] == "stopped"
    assert "Nothing is running" in project.run("cancel outputs/a outputs/whole")
    assert "continuing from" in project.run(command)
    finish(other)
    assert project.sha("a") == project.sha("b") == project.sha("whole")


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [1, 2])
def test_cancel_a_job_and_then_its_sweep(project, parallel):
    command = f"-m {RUN} name=s seed=0,1,2,3 hydra.launcher.parallel={parallel}"
    sweep = project.start(command, env=SLOWLY)
    project.wait_for_step("s/seed-0", 1, sweep)
    assert states_of(project, "s")[::3] == ["running", "waiting"]
    project.run("cancel outputs/s/seed-0")
    wait_until(lambda: states_of(project, "s")[parallel] == "running")
    project.run("cancel outputs/s")
    finish(sweep, 128 + signal.SIGINT)
    assert states_of(project, "s") == ["stopped"] * 4
    project.run(command)
    assert states_of(project, "s") == ["finished"] * 4


def test_a_run_that_has_stopped_early_says_so(here):
    here.run("name=a optimizer.lr=0 train.patience=1")
    assert "finished (stopped early)" in here.run("status")
