"""Local sweeps and their report."""

import csv
import json
import os
import shutil
import signal
import statistics
from html.parser import HTMLParser

import pytest

from app.reports.comparison import Comparison
from app.reports.runs import Run
from tests.harness import FABRIC_ALONE, WITHOUT_TORCH, files_of, finish, wait_until

RUN = "experiment=noisy"


@pytest.mark.slow
def test_each_job_runs_once_and_gives_the_weights_that_it_gives_alone(project):
    # The first jobs leave torch's default dtype changed, and every job imports the user's module.
    output = project.run(
        f"-m {RUN} name=s task.trouble=leak:16:0,null strategy=auto devices=1,2 threads=1"
    )
    assert output.count("finished at step") == 4
    assert len((project.path / "ranks.jsonl").read_text().splitlines()) == 6
    for devices in (1, 2):
        project.run(f"{RUN} name={devices} strategy=auto devices={devices} threads=1")
        assert project.sha(f"s/devices-{devices}_task.trouble-null") == project.sha(str(devices))


@pytest.mark.slow
def test_failures_are_reported_and_the_others_go_on_and_a_repeat_retries(project):
    troubles = "raise:2:0,memory:2:0,nan:2:0,SIGKILL:2:0,SIGSEGV:2:0,null"
    output = project.run(f"-m {RUN} name=s task.trouble={troubles}", status=1)
    assert output.index("planted in the task") < output.index("job 2 of 6")
    assert "5 of 6 jobs did not finish" in output
    statuses = [result["status"] for result in project.jobs("s").values()]
    assert sorted(statuses) == ["failed"] * 5 + ["finished"]
    for name, result in project.jobs("s").items():
        assert (result["error"] or "") in (project.folder("s") / name / "run.log").read_text()

    project.run(f"-m {RUN} name=t seed=0,1", status=1, env={"LAB_TROUBLE": "raise:2:0"})
    project.run(f"-m {RUN} name=t seed=0,1")
    assert project.sha("t/seed-0") == project.sha("s/task.trouble-null")


def test_ctrl_c_saves_and_stops_and_the_printed_command_finishes_the_sweep(project):
    (project.path / "hold").touch()
    process = project.start(f"-m {RUN} seed=0,1")
    (sweep,) = wait_until(lambda: list(project.path.glob("outputs/*")))
    project.wait_for_step(f"{sweep.name}/seed-0", 3, process)
    os.killpg(process.pid, signal.SIGINT)
    (project.path / "hold").unlink()
    output = finish(process, 130)
    assert [result["status"] for result in project.jobs(sweep.name).values()] == ["interrupted"]
    assert "waiting" in project.run(f"report {sweep}")
    output = project.run(output.partition("To continue: python -m app ")[2])
    assert "continuing from" in output and output.count("finished at step") == 2


@pytest.mark.slow
def test_a_repeated_sweep_finds_its_jobs_by_their_config(project):
    project.run(f"-m {RUN} name=s seed=0,1 optimizer.lr=0.01")
    before = files_of(project.folder("s/seed-0"))
    output = project.run(
        f"-m optimizer.lr=0.02,0.01 name=s seed=1,0 {RUN} dataloader.num_workers=1"
    )
    assert "2 of 4 jobs have already finished" in output and output.count("finished at") == 2
    output = project.run(f"-m {RUN} name=s seed=0 dataloader.num_workers=2,0")
    assert "1 of 2 jobs have already finished" in output and "same weights #1" in output
    assert files_of(project.folder("s/seed-0")) == before and len(project.jobs("s")) == 5
    project.refused(f"-m {RUN} name=s seed=0,1 optimizer.lr=0.5", "optimizer.lr: 0.01 -> 0.5")


@pytest.mark.slow
def test_a_job_does_not_take_a_folder_that_was_swept_for_another_value(project):
    project.run(f"-m {RUN} name=s threads=1,2")
    for threads, skipped in [(3, False), (3, True), (1, True)]:
        assert ("already finished" in project.run(f"-m {RUN} name=s threads={threads}")) == skipped
    assert sorted(job["execution"]["threads"] for job in project.jobs("s").values()) == [1, 2, 3]

    project.refused(f"{RUN} name=s", "is not a run's folder")
    # An extension that fails before it begins is not mistaken for the finished shorter run.
    output = project.run(f"-m {RUN} name=s threads=1 train.epochs=5", 1, env={"LAB_SIZE": "61"})
    assert (
        "1 of 1 jobs did not finish" in output and "size" in project.result("s/threads-1")["error"]
    )
    assert project.result("s/threads-1")["status"] == "failed"
    weights = project.sha("s/threads-1")
    project.run(f"-m {RUN} name=s threads=1")
    assert (project.result("s/threads-1")["status"], project.sha("s/threads-1")) == (
        "finished",
        weights,
    )


@pytest.mark.slow
def test_optuna_steers_by_the_objective(project):
    project.run(
        "-m experiment=plain name=s hydra/sweeper=optuna hydra.sweeper.n_trials=4 "
        "hydra.sweeper.n_jobs=2 hydra.sweeper.sampler.seed=0 'optimizer.lr=interval(0.001,0.1)'"
    )
    losses = [job["metrics"]["val/loss"] for job in project.jobs("s").values()]
    assert len(losses) == 4
    assert (
        f"best_value: {min(losses)}"
        in (project.folder("s") / "optimization_results.yaml").read_text()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "hydra/launcher=joblib hydra.launcher.n_jobs=2 devices=1,2",
        "hydra/launcher=submitit_local hydra.launcher.tasks_per_node=2 dataloader.num_workers=0,1",
        "hydra/launcher=basic hydra/sweeper=basic devices=1,2",
    ],
)
def test_hydras_other_launchers(project, launcher):
    project.warm, project.environment = False, FABRIC_ALONE
    project.run(f"-m {RUN} exact=true strategy=auto name=s {launcher}")
    a, b = project.jobs("s").values()
    assert a["weights_sha256"] == b["weights_sha256"] and b["execution"]["world_size"] == 2


HOSTILE = ["=1+1", "</script><img src=x onerror=alert(1)>[red]\x1b[31m"]


@pytest.fixture(scope="module")
def swept(shared):
    values = ",".join(f"'{text}'" for text in HOSTILE)
    shared.run(f'-m experiment=plain name=s seed=0,1,2 "+data.note={values}"')
    return shared


def table_of(folder):
    with (folder / "report.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_report_has_only_what_varies_and_marks_what_stands_out(swept):
    output = swept.run("report outputs/s", program=WITHOUT_TORCH)
    assert output.split()[:3] == ["note", "seed", "status"]  # data.note, shortened to fit
    jobs, rows = swept.jobs("s"), table_of(swept.folder("s"))
    losses = {name: job["metrics"]["val/loss"] for name, job in jobs.items()}
    assert {row["job"]: float(row["value"]) for row in rows} == losses
    assert {losses[row["job"]] for row in rows if "best" in row["marks"]} == {min(losses.values())}
    fastest = max(jobs, key=lambda name: jobs[name]["speed"]["samples_per_second"])
    assert [row["job"] for row in rows if "fastest" in row["marks"]] == [fastest]
    assert len({(row["seed"], row["marks"].rpartition("#")[2]) for row in rows}) == 3
    distinct = set(losses.values())
    assert output.count(f"{statistics.mean(distinct):.4g} ± {statistics.stdev(distinct):.2g}") == 2


def test_what_users_typed_stays_text(swept):
    output = swept.run("report outputs/s")
    assert "[red]" in output and "\x1b" not in output
    assert {row["data.note"] for row in table_of(swept.folder("s"))} == {"'=1+1", HOSTILE[1]}
    assert all(
        set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789._-") for name in swept.jobs("s")
    )

    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    page = (swept.folder("s") / "report.html").read_text()
    parser.feed(page)
    assert "img" not in dict(tags) and not any({"src", "href"} & a.keys() for _, a in tags)


def test_a_group_stands_for_its_own_keys_only():
    def run(option, lr, batch_size):
        settings = {"resume": None, "optimizer.lr": lr, "dataloader.batch_size": batch_size}
        return Run(None, option, "failed", settings=settings, overrides={"optimizer": option})

    comparison = Comparison([run("sgd", 0.05, 32), run("adamw", 0.003, 64)])
    assert comparison.keys == ["optimizer", "dataloader.batch_size"]


def test_damaged_folders_are_listed(swept, project):
    folder = shutil.copytree(swept.folder("s"), project.folder("s"))
    jobs = sorted(path.parent for path in folder.glob("*/result.json"))
    (jobs[0] / "result.json").write_text('{"format": 1, "sta')
    (jobs[1] / "result.json").write_text(json.dumps({"status": "finished", "metrics": 3}))
    (jobs[2] / "portable.yaml").unlink()
    (jobs[3] / "metrics.jsonl").write_bytes(b"\xff\n[1]\n")
    project.run("report outputs/s")
    assert [row["status"] for row in table_of(folder)] == ["damaged"] * 3 + ["finished"] * 3


def test_zip_pairs_values_beside_a_grid_and_the_table_fits_a_terminal(project):
    pairs = "dataloader.batch_size=8,16 optimizer.lr=0.001,0.002 optimizer.weight_decay=0.0001,0.1"
    sweep = f"-m experiment=noisy name=s train.epochs=1 {pairs}"
    output = project.run(f"{sweep} hydra.sweeper.zip=[optimizer.lr,dataloader.batch_size]")
    assert set(project.jobs("s")) == {
        f"dataloader.batch_size-{size}_optimizer.lr-{lr}_optimizer.weight_decay-{decay}"
        for size, lr in [(8, 0.001), (16, 0.002)]
        for decay in (0.0001, 0.1)
    }
    table = output.rpartition("\n\n")[2].splitlines()
    assert len(table) == 6 and max(map(len, table)) <= 120 and "samples/s" in table[0]
    zipped = "hydra.sweeper.zip=[optimizer.lr,seed]"
    project.refused(f"{sweep} seed=0,1,2 {zipped}", "optimizer.lr has 2, seed has 3")
    project.refused(f"{sweep} {zipped}", "seed, which is not swept")
    project.refused(f"{sweep} hydra.sweeper.zip=seed", "two swept keys")


def test_a_module_within_a_list_that_draws_when_imported_changes_no_job(project):
    project.write("draws.py", "import torch\ntorch.rand(5)\nLayer = torch.nn.Linear")
    project.write(
        "my_conf/model/listed.yaml",
        "_target_: torch.nn.Sequential\n"
        "_args_: [{_target_: draws.Layer, in_features: 64, out_features: 10}]",
    )
    project.write("flat.py", "def loss(model, batch):\n    return model(batch[0].flatten(1)).var()")
    project.run(
        "--config-dir my_conf -m model=listed task=null +task._target_=flat.loss "
        "+task._partial_=true train.max_steps=2 train.log_every=1,2 name=s"
    )
    assert len({job["weights_sha256"] for job in project.jobs("s").values()}) == 1
