"""hydra.launcher.wait=false, `status` and `cancel`, on a real SLURM cluster."""

# ruff: noqa: F811  # a test's parameters repeat the names of the imported fixtures

import json
import shutil
import time

import pytest

from tests.cluster import (  # noqa: F401
    SUBMIT,
    cluster,
    hold,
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
from tests.commands.test_status import states_of, status_of
from tests.harness import follow_page, wait_until

pytestmark = pytest.mark.slow

RUN = "experiment=noisy exact=true"
LEAVE = f"{SUBMIT} {RUN} name=s hydra.launcher.wait=false"
HELD = "+hydra.launcher.additional_parameters.hold=true"


@pytest.fixture(scope="module")
def expected(shared):
    shared.run(f"{RUN} name=whole")
    return shared.sha("whole")


def wait_for_the_end(project):
    wait_until(lambda: (project.folder("s") / "report.html").exists() and not queued(project), 400)


def test_a_job_is_preempted_and_cancelled_with_nobody_waiting(project, expected):
    command = f"{LEAVE} hydra.launcher.partition=spare"
    hold(project)
    output = project.run(command)
    job = job_of(project, "s/job")
    assert f"job {job}: outputs/s/job" in output and "You can log out" in output
    wait_until_held(project, 1)
    assert "already queued or running" in project.run(command)
    assert len(queued(project)) == 2 and job in queued(project)  # and one follow-up job
    assert states_of(project, "s") == ["running"]

    preempt(project)
    wait_until(lambda: shown(project, job, "PreemptTime") != "None")
    release(project)
    hold(project)
    wait_until_held(project, 1)
    assert shown(project, job, "Restarts") == "1"
    assert not (project.folder("s") / "report.html").exists()

    cancelling = project.start("cancel outputs/s")
    wait_until((project.folder("s/job") / ".cancel").exists)
    time.sleep(3)  # the run looks for that file once a second
    release(project)
    assert "outputs/s has stopped" in cancelling.communicate()[0]
    wait_until(lambda: not queued(project))
    assert states_of(project, "s") == ["stopped"]

    project.run(command)
    wait_for_the_end(project)
    assert project.sha("s/job") == expected and states_of(project, "s") == ["finished"]


KILLED_ONCE = """
import os, signal
import lab

def points(lr, **options):
    if lr == 1 or (lr == 0.01 and not os.path.exists("killed")):
        open("killed" if lr < 1 else "hopeless", "a").write("x")
        os.kill(os.getpid(), signal.SIGKILL)
    return lab.Points(**options)
"""


def test_halving_goes_on_by_itself_and_runs_a_killed_job_again(project, expected):
    project.write("mine.py", KILLED_ONCE)
    project.run(
        f"{LEAVE} hydra/sweeper=halving hydra.sweeper.rungs=[0.5] optimizer.lr=0,0.01,1 "
        "data.train._target_=mine.points '+data.train.lr=${optimizer.lr}'"
    )
    project.write("mine.py", "raise SystemExit('edited')")
    wait_for_the_end(project)
    assert project.sha("s/optimizer.lr-0.01") == expected
    assert [(project.path / name).read_text() for name in ("killed", "hopeless")] == ["x", "xxx"]
    assert states_of(project, "s") == ["paused", "finished", "failed"]
    shown = project.run("status outputs/s")
    assert "winner: optimizer.lr=0.01" in shown and "killed 3 times" in shown
    assert "paused (dropped)" in shown and "it has a winner" in project.run("status")
    project.refused("export outputs/s s.pt", "The winner is outputs/s/optimizer.lr-0.01")


def test_status_asks_slurm_once_and_does_without_it(project):
    project.run(f"{LEAVE} seed=0,1,2 {HELD}")
    counting = f'#!/bin/sh\necho >>asked\nexec {shutil.which("squeue")} "$@"'
    for squeue, state, reason in [
        (counting, "queued", "JobHeldUser"),
        ("exit 1", "submitted", None),
    ]:
        project.write("bin/squeue", squeue if "\n" in squeue else f"#!/bin/sh\n{squeue}")
        (project.path / "bin/squeue").chmod(0o755)
        path = {"PATH": f"{project.path}/bin:{project.variables()['PATH']}"}
        (sweep,) = json.loads(project.run("status --json", env=path))
        assert {(job["state"], job["reason"]) for job in sweep["jobs"]} == {(state, reason)}
    assert (project.path / "asked").read_text() == "\n"
    assert "squeue failed" in project.run("status", env=path)

    project.run("cancel outputs/s/seed-1")
    assert states_of(project, "s") == ["queued", "stopped", "queued"]
    assert "submitted 1 job" in project.run(f"{LEAVE} seed=0,1,2 {HELD}")


def test_cancel_spares_a_job_that_has_taken_the_id_and_the_original_of_a_copy(project):
    project.run(f"{LEAVE} {HELD}")
    shutil.copytree(project.folder("s"), project.folder("copy"), symlinks=True)
    stranger = slurm(project, "sbatch --parsable --hold --wrap=true").strip()
    before = set(queued(project))
    assert "Nothing is running" in project.run("cancel outputs/copy")
    note = project.folder("s/job") / "job.json"
    ours = job_of(project, "s/job")
    note.write_text(json.dumps(json.loads(note.read_text()) | {"slurm_job": stranger}))
    project.run("cancel outputs/s/job")
    assert set(queued(project)) == before >= {ours, stranger}
    assert status_of(project, "outputs/s/job")[0]["state"] != "queued"


def test_what_cannot_be_left(project):
    project.refused(f"{LEAVE} hydra/sweeper=optuna 'optimizer.lr=interval(0,1)'", "as it goes")
    assert not queued(project)
    project.refused(
        f"{LEAVE} {HELD} 'hydra.launcher.follow_up={{partition:none}}'", "jobs are under way"
    )
    assert len(queued(project)) == 1


def test_the_guides_page_on_the_cluster(project):
    follow_page("guide/cluster.md", project)
    wait_until(lambda: not queued(project))
    # A job that is cancelled just as it starts may be ended by SLURM before it can save.
    assert set(states_of(project, "big")) in ({"stopped"}, {"killed"}, {"stopped", "killed"})
