"""report.html in a real browser. What it shows is compared with the run folders."""

import shutil

import numpy as np
import pytest

from tests.browser import Page, chromium
from tests.folds import RATES, copy_job, cross_validate, edit_origin, job, thousand_jobs
from tests.harness import metrics_of, result_of

pytestmark = pytest.mark.slow

HOSTILE = "</script><!--<img src=x onerror=alert(1)><a href='x'>%{y}</a>&lt;$data"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def cv(browser, shared):
    return cross_validate(shared)


@pytest.fixture
def report(browser, here):
    def report(folder, options=""):
        here.run(f"report '{folder}' {options}")
        return Page(browser, folder)

    return report


def scores(folder, metric):
    return {job.name: result_of(job)["metrics"][metric] for job in folder.glob("[!.]*/")}


def ranking(scores):
    return sorted(scores, key=scores.get)


def check_band(page, metric, label, folders):
    """The line and the outline that are drawn, against numpy on the logs."""
    band, line = (trace for trace in page.charts("curves")[metric] if trace["name"] == label)
    logs = [[(r["step"], r[metric]) for r in metrics_of(f) if metric in r] for f in folders]
    assert len(line["x"]) > 1 and line["x"][-1] == min(log[-1][0] for log in logs)
    assert line["x"][0] >= max(log[0][0] for log in logs)
    values = np.array([np.interp(line["x"], *zip(*log, strict=True)) for log in logs])
    mean, std = values.mean(0), values.std(0, ddof=1)
    assert line["y"] == pytest.approx(mean, rel=1e-5)
    assert band["x"] == line["x"] + line["x"][::-1]
    assert band["y"] == pytest.approx([*(mean + std), *(mean - std)[::-1]], abs=1e-4)


def test_sorting_filtering_and_the_choice_of_metric(report, cv):
    page, losses = report(cv), scores(cv, "val/loss")
    assert page.folders() == ranking(losses)
    assert list(page.charts("by-key")) == ["data.fold", "optimizer.lr", "seed", "samples a second"]
    page.sort("val/loss")
    assert page.folders() == ranking(losses)[::-1]
    page.sort("lr")
    assert [row["lr"] for row in page.rows()] == ["0.02"] * 4 + ["0.1"] * 4

    middle = np.median(list(losses.values()))
    for words, expected in {
        "lr=0.1 data.fold!=0": {job(0.1, 1, 0), job(0.1, 1, 1)},
        "lr = 2e-2 seed=1,5 fold<1": {job(0.02, 0, 1)},
        f"val/loss>{middle}": set(ranking(losses)[4:]),
        "BEST": {ranking(losses)[0]},
        "rate=1": set(),
    }.items():
        page.filter(words)
        assert set(page.folders()) == expected
        assert len(page.charts("by-key")["seed"][0]["y"]) == len(expected)
    assert "rate is no key or metric" in page.find("#count").text

    page.filter("")
    page.choose("metric", "val/mae")
    errors = scores(cv, "val/mae")
    shown = dict(zip(page.folders(), (float(row["val/mae"]) for row in page.rows()), strict=True))
    assert shown == pytest.approx(errors, rel=1e-3)
    (points,) = page.charts("by-key")["optimizer.lr"]
    assert {(RATES[round(x)], y) for x, y in zip(points["x"], points["y"], strict=True)} == {
        (lr, error) for name, error in errors.items() for lr in RATES if f"lr-{lr}_" in name
    }
    page.click("#jobs tbody tr")
    assert page.folders()[0] in page.find("#picked").text
    page.check()


def test_bands_over_seeds_and_over_folds_that_validate_at_other_steps(report, cv):
    page = report(cv)
    check_band(page, "val/loss", "fold=1 lr=0.1", [cv / job(0.1, 1, seed) for seed in (0, 1)])

    page = report(cv, "--over data.fold,seed")
    page.choose("metric", "val/mae")
    for lr, row in zip(RATES[::-1], page.rows("means"), strict=True):
        folders = list(cv.glob(f"*lr-{lr}_*"))
        check_band(page, "val/mae", f"lr={lr}", folders)
        errors = [result_of(folder)["metrics"]["val/mae"] for folder in folders]
        mean, std = map(float, row["val/mae"].split("±"))
        assert (mean, std) == (
            float(f"{np.mean(errors):.4g}"),
            float(f"{np.std(errors, ddof=1):.2g}"),
        )
    page.filter("seed=0")
    check_band(page, "val/mae", "lr=0.1", [cv / job(0.1, fold, 0) for fold in (0, 1)])
    page.click("#bands")
    assert len(page.charts("curves")["val/mae"]) == 4
    page.check()


def test_paused_and_stale_jobs_are_marked_and_kept_out_of_the_means(report, cv, tmp_path):
    folder, source = shutil.copytree(cv, tmp_path / "s"), cv / job(0.1, 0, 0)
    paused = {"seed": 2, "train.stop_at": 6}
    copy_job(source, folder / "paused", paused, lambda n, v: (n, v / 100), status="paused", step=6)
    copy_job(source, folder / "stale", {"seed": 3}, lambda n, v: (n, v * 2))
    edit_origin(folder / "stale", lambda origin: origin["code"].update({"folds.py": "0"}))
    page = report(folder)
    rows = dict(zip(page.folders(), page.rows(), strict=True))
    assert page.folders()[0] == ranking(scores(cv, "val/loss"))[0]
    assert page.folders()[-1] == "paused" and "paused" not in page.find("#best").text
    assert (rows["paused"]["status"], rows["paused"]["step"]) == ("paused", "6/12")
    assert [name for name, row in rows.items() if "stale" in row["marks"]] == ["stale"]
    assert "the code has changed since (folds.py)" in page.find("#problems").text
    check_band(page, "val/loss", "fold=0 lr=0.1 version 1", [source, cv / job(0.1, 0, 1)])
    lines = {trace["name"]: trace.get("line") for trace in page.charts("curves")["val/loss"]}
    assert lines["fold=0 lr=0.1 seed=2 (paused)"]["dash"] == "dot"
    symbols = page.charts("by-key")["seed"][0]["marker"]["symbol"]
    assert sorted(symbols) == ["circle"] * 8 + ["circle-open", "x"]
    for status in ("paused", "stale"):
        page.choose("status", status)
        assert page.folders() == [status]
    page.check()


def test_the_highest_comes_first_if_that_is_the_goal(report, cv, tmp_path):
    for source in cv.glob("*/"):
        copy_job(source, tmp_path / "s" / source.name, {"goal": "max"})
    page = report(tmp_path / "s", "--over data.fold,seed")
    assert page.folders() == ranking(scores(cv, "val/loss"))[::-1]
    assert [row["lr"] for row in page.rows("means")] == ["0.02", "0.1"]
    assert "by lr=0.02, of 4 jobs" in page.find("#best").text


def test_what_users_wrote_stays_text(report, cv, tmp_path):
    def renamed(name, value):
        return HOSTILE if name == "val/mae" else name, value

    folder, name, key = tmp_path / "<b>&amp;", "<img src=x onerror=alert(1)>", "data.<i>k"
    source = cv / job(0.1, 0, 0)
    copy_job(source, folder / name, {key: HOSTILE, "name": "a"}, renamed)
    copy_job(source, folder / "b", {key: "<b>x</b>", "seed": 1}, status="failed", error=HOSTILE)
    (folder / "<u>damaged").mkdir()
    (folder / "<u>damaged/result.json").write_text("{")
    page = report(folder)
    page.choose("metric", HOSTILE)
    page.click("#jobs tbody tr")
    assert page.browser.title == page.find("h1").text == "<b>&amp;"
    assert page.rows()[0]["job"] == name and HOSTILE in page.rows()[0]
    for place in ("#problems", "#picked", "#curves h3"):
        assert HOSTILE in page.find(place).text
    assert "<b>x</b>" in page.find("#by-key").text
    assert page.hover("#curves .plot").startswith(name)
    assert page.hover("#by-key .plot").startswith(name)
    assert page.browser.execute_script("return document.querySelector('img, a, i, u')") is None
    page.check()


def test_a_thousand_jobs(report, cv, tmp_path):
    folder = thousand_jobs(cv / job(0.1, 0, 0), tmp_path / "s")
    page = report(folder)
    assert (folder / "report.html").stat().st_size < 8e6
    results = {job.name: result_of(job) for job in folder.glob("*/")}

    def expected(metric, sign=1):
        def place(name):
            return results[name]["status"] != "finished", sign * results[name]["metrics"][metric]

        return sorted(results, key=place)

    assert page.folders() == expected("val/loss")[:100]
    page.choose("metric", "val/mae")
    page.sort("val/mae")
    assert page.folders() == expected("val/mae", -1)[:100]
    page.click("#jobs-more")
    assert page.folders() == expected("val/mae", -1)
    page.filter("lr=0.003 weight_decay=0.02")
    folders = list(folder.glob("lr-0.003_decay-0.02_*"))
    assert len(folders) == 10 and set(page.folders()) == {each.name for each in folders}
    finished = [each for each in folders if results[each.name]["status"] == "finished"]
    assert [(row["jobs"], row["left out"]) for row in page.rows("means")] == [("9", "1 paused")]
    check_band(page, "val/mae", "lr=0.003 weight_decay=0.02", finished)
    page.check()


def test_a_sweep_over_the_batch_size_is_drawn_against_samples(report, here):
    here.run("-m experiment=noisy name=s train.epochs=2 dataloader.batch_size=10,20")
    page, jobs = report(here.folder("s")), here.jobs("s").values()

    def ends():
        return sorted(trace["x"][-1] for trace in page.charts("curves")["val/loss"])

    assert ends() == [120, 120]
    page.choose("axis", "steps")
    assert ends() == [6, 12]
    page.choose("axis", "time")
    assert ends() == pytest.approx(sorted(120 / job["speed"]["samples_per_second"] for job in jobs))
    page.check()
