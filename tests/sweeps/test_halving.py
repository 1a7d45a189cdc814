"""hydra/sweeper=halving on this machine. tests/sweeps/test_slurm.py has it on a cluster."""

import json
import os
import signal

import pytest

from tests.harness import files_of, finish, metrics_of

HALVING = "-m hydra/sweeper=halving experiment=noisy threads=1"

pytestmark = pytest.mark.slow


def outcome(project, name):
    return json.loads((project.folder(name) / "halving.json").read_text())


def ends(project, name):
    return {job: (each["status"], each["step"]) for job, each in project.jobs(name).items()}


def test_a_killed_sweep_reaches_the_winner_that_whole_runs_foretell_with_their_bits(here):
    rates, run = [0.001, 0.1, 0.01, 0.03], "train.epochs=9 train.validate_every=4"
    losses = {}
    for rate in rates:
        here.run(f"experiment=noisy threads=1 {run} optimizer.lr={rate} name={rate}")
        rows = metrics_of(here.folder(str(rate)))
        losses[rate] = {row["step"]: row["val/loss"] for row in rows if "val/loss" in row}
    second = sorted(rates, key=lambda rate: losses[rate][4])[:2]
    winner = min(second, key=lambda rate: losses[rate][12])

    sweep = f"{HALVING} {run} name=s optimizer.lr={','.join(map(str, rates))}"
    process = here.start(sweep, env={"LAB_PAUSE": "0.03"})
    here.wait_for_step(f"s/optimizer.lr-{second[0]}", 6, process)  # so its result has moved on
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    assert outcome(here, "s")["winner"] is None

    output = here.run(f"{sweep} hydra.launcher.parallel=2")
    assert f"winner: optimizer.lr={winner}, with val/loss {losses[winner][36]:.4g}" in output
    assert "has changed" not in output  # a job's code is the same in turn and side by side
    expected = dict.fromkeys(rates, ("paused", 4)) | dict.fromkeys(second, ("paused", 12))
    expected[winner] = ("finished", 36)
    assert ends(here, "s") == {f"optimizer.lr-{rate}": end for rate, end in expected.items()}
    assert here.sha(f"s/optimizer.lr-{winner}") == here.sha(str(winner))
    assert metrics_of(here.folder(f"s/optimizer.lr-{winner}")) == metrics_of(
        here.folder(str(winner))
    )
    first = outcome(here, "s")["rounds"][0]["settings"]
    assert [each["value"] for each in first] == sorted(losses[rate][4] for rate in rates)

    before = files_of(here.folder("s"))
    assert f"winner: optimizer.lr={winner}" in here.run(sweep)
    here.refused(f"{sweep} hydra.sweeper.rungs=[2]", "was not scored at step 2")
    here.refused(sweep.replace("epochs=9", "epochs=12"), "different train.epochs")
    assert files_of(here.folder("s")) == before


SCRIPTED = """import lab, torch

class Task:
    \"\"\"Its `score` is planted: one for each seed. The loss never improves.\"\"\"

    def __init__(self, name, seed):
        self.score = SCORES[name][seed]

    def __call__(self, model, batch):
        if self.score is None:
            raise ZeroDivisionError
        return {"loss": lab.fit(model, batch)["loss"], "score": torch.tensor(self.score)}

SCORES = {
    "lucky": [9.0, 0.0],
    "nan": [99.0, float("nan")],
    "broken": [None, 99.0],
    "steady": [5.0, 5.0],
    "tied": [4.0, 6.0],
}
"""
PLANTED = (
    f"{HALVING} name=s objective=val/score goal=max task=null "
    "'+task={_target_:scripted.Task,name:none,seed:${seed}}'"
)


def test_seeds_go_on_together_by_their_mean_and_failures_and_nan_never_do(project):
    project.write("scripted.py", SCRIPTED)
    output = project.run(
        f"{PLANTED} \"task.name='nan',broken,lucky,steady,tied\" seed=0,1 hydra.sweeper.rungs=[2] "
        "train.patience=1 hydra.launcher.parallel=2",
        status=1,
    )
    assert "winner: task.name=steady" in output and "1 of 10 jobs did not finish" in output
    first, _ = outcome(project, "s")["rounds"]
    assert [(each["value"], each["goes_on"]) for each in first["settings"]] == [
        (5, True),
        (5, True),
        (4.5, False),
        (None, False),
        (None, False),
    ]
    for name, end in ends(project, "s").items():
        if "steady" in name or "tied" in name:
            assert end == ("finished", 8)  # early, at its second validation
        else:
            assert end == (("failed", 0) if name == "seed-0_task.name-broken" else ("paused", 2))


def test_a_rung_follows_each_jobs_own_length_and_a_sweep_may_have_no_winner(project):
    project.write("scripted.py", SCRIPTED)
    output = project.run(
        f"{PLANTED} \"task.name='nan'\" seed=1 dataloader.batch_size=6,30 train.epochs=3 "
        "hydra.sweeper.rungs=[0.1]",
        status=1,
    )
    assert "no setting has a finite val/score at 1/10 of the length" in output
    assert ends(project, "s") == {
        "dataloader.batch_size-6": ("paused", 3),  # of 30
        "dataloader.batch_size-30": ("paused", 1),  # of 6
    }


def test_folds_go_on_together_if_asked(project):
    project.write("scripted.py", SCRIPTED)
    sweep = f"{PLANTED} task.name=lucky,steady task.seed=0,1 hydra.sweeper.rungs=[2]"
    output = project.run(f"{sweep} train.epochs=1 hydra.sweeper.over=[task.seed]")
    assert "winner: task.name=steady, with val/score 5" in output
    assert "over task.seed" in output and "over task.seed" in project.run("report outputs/s")
    assert "The winner is task.name=steady" in (project.folder("s") / "report.html").read_text()


def test_refusals(project):
    for overrides, words in [
        ("hydra.sweeper.rungs=[5,3]", "rising steps"),
        ("hydra.sweeper.over=[data.fold]", "which is not swept"),
        ("train.stop_at=3", "hydra.sweeper.rungs"),
        ("goal=min,max", "one `objective`"),
        ("hydra/launcher=basic", "hydra/launcher=local"),
    ]:
        project.refused(f"{HALVING} {overrides}", words)
    project.refused("hydra/sweeper=halving", "Add -m")
    assert not list(project.path.glob("outputs/*"))
