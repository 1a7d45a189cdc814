"""`report --over`, the CSV file, and which runs are stale."""

import json
import shutil

import numpy as np
import pytest

from app.reports.curves import read_curves
from app.reports.labels import short_keys, short_values
from app.reports.runs import find_runs
from tests.folds import RATES, copy_job, cross_validate, edit_origin, job, run_job, table_of
from tests.harness import WITHOUT_TORCH, metrics_of, result_of


@pytest.fixture(scope="module")
def original(shared):
    return cross_validate(shared)


@pytest.fixture
def cv(original, here):
    return shutil.copytree(original, here.folder("cv"))


def means_in(output):
    """The words of each row of the second table."""
    return [line.split() for line in output.partition("mean ± std")[2].splitlines() if "±" in line]


def mean_of(cv, *names):
    losses = [result_of(cv / name)["metrics"]["val/loss"] for name in names]
    return [str(len(names)), f"{np.mean(losses):.4g}", "±", f"{np.std(losses, ddof=1):.2g}"]


def test_folds_are_averaged_although_their_samples_differ(here, cv):
    assert len({result_of(cv / job(0.1, fold, 0))["data_sha256"] for fold in (0, 1)}) == 2
    output = here.run("report --over data.fold outputs/cv", program=WITHOUT_TORCH)
    assert means_in(output) == [
        [str(seed), str(lr), *mean_of(cv, job(lr, 0, seed), job(lr, 1, seed))]
        for lr in RATES
        for seed in (0, 1)
    ]
    assert "version" not in output and "stale" not in output
    for over in ("--over data.fold,seed", "--over seed --over data.fold"):
        assert means_in(here.run(f"report outputs/cv {over}")) == [
            [str(lr), *mean_of(cv, *(job(lr, fold, seed) for fold in (0, 1) for seed in (0, 1)))]
            for lr in RATES
        ]


def test_a_key_that_cannot_be_averaged_over_is_refused(here, cv):
    here.refused("report outputs/cv --over data.flod", "data.flod: no run has", "data.fold")
    here.refused("report outputs/cv --over seed,train.epochs", "does not vary, and is 4")
    assert "name a key" in here.run("report outputs/cv --over seed,", status=2)
    assert not (cv / "report.html").exists()
    two = f"outputs/cv/{job(0.1, 0, 0)} outputs/cv/{job(0.1, 1, 1)}"
    assert "nothing is averaged" in here.run(f"report {two} --over data.fold")


@pytest.mark.parametrize(
    ("over", "edit", "named"),
    [
        ("data.fold", lambda o: o["code"].update({"folds.py": "0"}), "code (folds.py)"),
        ("data.fold", lambda o: o["code"].update({"__main__.py": "0"}), "code (__main__.py"),
        (
            "data.fold",
            lambda o: o["data"].update(files=dict.fromkeys(o["data"]["files"], "0")),
            "data (rows.csv)",
        ),
        # Another rate, unlike another fold, is no reason for other samples.
        ("optimizer.lr", lambda o: o["data"]["samples"].update(val="0"), "data (data.val)"),
    ],
)
def test_other_code_or_data_is_never_averaged(here, cv, over, edit, named):
    edit_origin(cv / job(0.1, 1, 1), edit)
    output = here.run(f"report outputs/cv --over {over}")
    assert f"were made with other {named}" in output and "so they are not averaged" in output
    assert len(means_in(output)) == 3
    assert [name for name, row in table_of(cv).items() if "version 2" in row["marks"]] == [
        job(0.1, 1, 1)
    ]


def test_a_key_that_was_edited_in_a_file_keeps_jobs_apart(here, cv):
    config = cv / job(0.1, 1, 1) / "portable.yaml"
    config.write_text(config.read_text().replace("weight_decay: 0.01", "weight_decay: 0.5"))
    assert len(means_in(here.run("report outputs/cv --over data.fold"))) == 3


def test_the_csv_keeps_its_columns_and_has_every_metric(here, cv):
    def renamed(name, value):
        return {"val/mae": "status", "train/mae": "=2+2"}.get(name, name), value

    copy_job(cv / job(0.1, 0, 0), cv / "odd", {"seed": 7}, renamed)
    here.run("report outputs/cv")
    rows = table_of(cv)
    odd = rows.pop("odd")
    assert " ".join(odd).startswith(
        "job seed data.fold data.train.fold data.val.fold optimizer.lr status step metric value "
        "samples_per_second data_wait_fraction peak_bytes weights_sha256 marks problem best_step "
        "best_value best/val/loss best/val/mae"
    )
    for name, row in rows.items():
        last = {key: value for line in metrics_of(cv / name) for key, value in line.items()}
        assert {"val/mae", "train/grad_norm"} < last.keys()
        assert {key: float(row[key]) for key in last} == last
    source = rows[job(0.1, 0, 0)]
    assert (odd["status"], odd["last/status"]) == ("finished", source["val/mae"])
    assert odd["'=2+2"] == source["train/mae"]


def test_a_paused_job_is_neither_best_nor_averaged(here, cv):
    before = means_in(here.run("report outputs/cv"))
    paused = {"seed": 2, "train.stop_at": 3}
    copy_job(cv / job(0.1, 0, 0), cv / "a", paused, lambda n, v: (n, v / 100), status="paused")
    # A job that a sweeper let through may keep a `stop_at` that it never reached.
    config = cv / job(0.1, 0, 1) / "portable.yaml"
    config.write_text(config.read_text().replace("stop_at: null", "stop_at: 99"))
    assert sorted(means_in(here.run("report outputs/cv"))) == sorted(before)
    assert (table_of(cv)["a"]["status"], table_of(cv)["a"]["marks"]) == ("paused", "")


def test_jobs_are_stale_while_their_files_differ_from_todays(here):
    def stale():
        here.run("report outputs/cv")
        return [row["stale"] for row in table_of(here.folder("cv")).values()]

    cross_validate(here, jobs=[(0.1, 0, 0)])
    code, data = here.path / "folds.py", here.path / "rows.csv"
    was = code.read_text()
    code.write_text(was + "EDITED = True\n")
    assert stale() == ["the code has changed since (folds.py)"]
    run_job(here, 0.1, 0, 1, "train.stop_at=2")
    assert stale() == ["the code has changed since (folds.py)", ""]
    code.write_text(was)
    assert stale() == ["", "the code has changed since (folds.py)"]
    data.write_text(data.read_text().replace("1.0", "2.0", 1))
    assert stale()[0] == "the data has changed since (rows.csv)"
    # As on another machine, where the jobs can be compared only with each other.
    code.unlink()
    data.unlink()
    assert stale() == ["made with other code or data than version 2", ""]


def test_a_long_curve_keeps_its_ends_and_invents_no_point(tmp_path):
    lines = [f'{{"step": {step}, "loss": {1 / step}}}\n' for step in range(1, 1235)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    curve = read_curves(tmp_path)["loss"]
    assert (curve.steps[0], curve.steps[-1]) == (1, 1234) and 150 <= len(curve.steps) <= 300
    assert list(curve.values) == [1 / step for step in curve.steps]


def test_short_labels_stay_distinct():
    keys = ["optimizer.lr", "data.train.size", "data.val.size", "model._target_", "seed", "a.seed"]
    expected = ["lr", "train.size", "val.size", "model._target_", "seed", "a.seed"]
    assert short_keys(keys) == expected
    assert short_values([0.012345678912, 0.1]) == ["0.0123", "0.1"]
    assert short_values([0.012345678912, 0.012311111111]) == ["0.012346", "0.012311"]
    assert short_values([f"/mnt/archive/of/the/lab/{n}.csv" for n in "ab"]) == ["…a.csv", "…b.csv"]
    alike = short_values([f"{'x' * 30}{n}{'x' * 30}" for n in "ab"])
    assert len(set(alike)) == 2 and max(map(len, alike)) < 30


@pytest.mark.parametrize("names", [("near", "far"), ("set1", "set2")])
def test_a_long_log_is_thinned_to_logged_points_and_keeps_each_metrics_last(tmp_path, names):
    rows = []
    for step in range(1, 3001):
        rows.append({"step": step, "train/loss": None if step == 777 else 1e-3 / step})
        rows += [
            {"step": step, f"val/{name}": -step * n} for n, name in enumerate(names) if step % 2
        ]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    (tmp_path / "metrics.jsonl").write_text(lines + '{"step": 3001, "tra')
    for name in ["train/loss", *(f"val/{name}" for name in names)]:
        logged = {row["step"]: row[name] for row in rows if row.get(name) is not None}
        curve = read_curves(tmp_path, 100)[name]
        assert 25 < len(curve.steps) <= 100 and curve.steps[-1] == max(logged)
        assert all(
            logged.get(step, 0) == value
            for step, value in zip(curve.steps, curve.values, strict=True)
            if step != 777
        )


def test_many_runs_are_read_on_several_cores_as_on_one(here, cv):
    for copy in range(25):
        shutil.copytree(
            cv, here.folder(f"many/{copy}"), ignore=shutil.ignore_patterns("checkpoints")
        )
    many = here.folder("many")
    runs = find_runs(many, many)
    assert len(runs) == 200 and {run.status for run in runs} == {"finished"}
    assert find_runs(many, many, may_fork=True) == runs


def test_the_config_that_wandb_keeps_in_a_run_is_no_run(here, cv):
    here.write(f"outputs/cv/{job(0.1, 0, 0)}/wandb/run-1/files/config.yaml", "lr: {value: 0.1}")
    assert [run.status for run in find_runs(cv, cv)] == ["finished"] * 8
