"""num_workers=auto, mode=tune and mode=profile, on differences far beyond any noise.

How close they come to the best is a figure of the benchmark.
"""

import json
import os
from types import SimpleNamespace

import pytest

from app import terminal
from app.runs.monitoring import stopwatch
from app.runs.monitoring.stopwatch import Timing
from app.tuning import workers
from tests.harness import board_of

SLOW = "experiment=slow data.train.wait=0.01 data.train.noise=0"


def chosen(monkeypatch, reading, busy, computing, cores=4, room=99, slow_spell=None):
    """On a machine whose timings follow from a formula. Returns the choice and the most tried."""
    monkeypatch.setattr(workers, "cores_per_rank", lambda ranks: cores)
    monkeypatch.setattr(workers, "_room_for_more", lambda runtime: room - tried[-1])
    tried = []

    def measure(count):
        tried.append(count)
        delivery = max(reading / count, busy / cores) if count else reading + computing
        step = max(computing, delivery) * (3 if len(tried) == slow_spell else 1)
        return Timing(1 / step, step, step - computing, 0 if count else busy)

    placement, ranks = SimpleNamespace(ranks_per_node=1), SimpleNamespace(all_gather=lambda n: [n])
    return workers.fewest_workers(measure, SimpleNamespace(placement=placement, ranks=ranks)), max(
        tried
    )


def test_the_fewest_workers_that_come_close(monkeypatch):
    assert chosen(monkeypatch, reading=0.0005, busy=0.0005, computing=0.002) == (0, 0)
    assert chosen(monkeypatch, reading=0.01, busy=0.01, computing=0.02) == (1, 1)
    assert chosen(monkeypatch, reading=0.5, busy=0.5, computing=0.01) == (4, 4)
    assert chosen(monkeypatch, reading=0.12, busy=0.001, computing=0.01) == (12, 16)
    assert chosen(monkeypatch, reading=0.12, busy=0.001, computing=0.01, room=5) == (5, 5)
    assert chosen(monkeypatch, reading=0.12, busy=0.001, computing=0.01, slow_spell=4) == (12, 16)


@pytest.mark.slow
def test_workers_that_wait_pass_the_core_count_and_change_no_bit(project):
    run = "experiment=slow data.train.wait=0.02 dataloader.batch_size=4 data.train.noise=0"
    output = project.run(f"{run} name=none")
    assert "try" not in output  # a run of a second gets no advice
    project.run(f"{run} name=auto dataloader.num_workers=auto")
    assert project.result("auto")["execution"]["num_workers"] > min(4, os.cpu_count())
    assert project.sha("auto") == project.sha("none")


def test_data_in_memory_needs_no_workers_and_no_advice(here):
    output = here.run("train.epochs=1 name=a dataloader.num_workers=auto")
    assert here.result("a")["execution"]["num_workers"] == 0 and "try" not in output


def test_the_speed_leaves_out_validation_saving_and_the_first_step(here, monkeypatch):
    """By a clock that moves only where the user's code says so."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now, thread_time=lambda: 0.0)
    monkeypatch.setattr(stopwatch, "time", clock)
    here.write(
        "timed.py",
        """
import lab
from app.runs.monitoring.stopwatch import time as clock

class Points(lab.Points):
    def __getitem__(self, index):
        clock.now += 1 / 8
        return super().__getitem__(index)

def fit(model, batch, weighted):
    clock.now += 3 if model.training and clock.now > 1 else 1000
    return lab.fit(model, batch)

class Saving:
    def on_start(self, run): pass
    def load_state_dict(self, state): pass
    def state_dict(self):
        clock.now += 1000
        return {}
""",
    )
    here.run(
        "experiment=plain name=a data.train._target_=timed.Points task._target_=timed.fit "
        "+callbacks.c._target_=timed.Saving dataloader.batch_size=8 train.checkpoint_every=2"
    )
    assert here.result("a")["speed"] == {"samples_per_second": 2, "data_wait_fraction": 0.25}


def test_a_speed_below_one_sample_a_second_is_shown():
    assert [terminal.format_speed(v) for v in (0.4321, 12.34, 91994.2)] == [
        "0.432",
        "12.3",
        "91,994",
    ]


def test_overfitting_validates_on_the_workers_that_train(project):
    run = "debug=overfit train.max_steps=6 train.validate_every=2"
    project.run(f"-m {run} name=s dataloader.num_workers=0,1")
    assert len({job["weights_sha256"] for job in project.jobs("s").values()}) == 1


@pytest.mark.slow
def test_tune_gives_batch_norm_no_piece_of_one_sample(project):
    project.run("experiment=noisy mode=tune tune.seconds=4 dataloader.batch_size=5 name=a")
    assert "dataloader.micro_batch_size=2" not in rows_of(project.result("a"))
    assert "dataloader.micro_batch_size=3" in rows_of(project.result("a"))


def test_a_count_from_the_environment_is_a_count(here):
    here.run("debug=quick name=a 'dataloader.num_workers=${oc.env:N}'", env={"N": "1"})
    assert here.result("a")["execution"]["num_workers"] == 1


def rows_of(result):
    return {" ".join(row["overrides"]): row for row in result["trials"]}


@pytest.mark.slow
def test_tune_recommends_overrides_that_run_and_lists_the_other_choices_apart(project):
    output = project.run(f"{SLOW} mode=tune name=a tune.seconds=18")
    result, rows = project.result("a"), rows_of(project.result("a"))
    recommended = " ".join(result["recommended"])
    assert f"Recommended: {recommended}\n" in output
    assert all(
        o.startswith("dataloader.") and ".batch_size" not in o for o in result["recommended"]
    )
    for override in ("channels_last=true", "cudnn=deterministic", "precision=bf16-mixed"):
        assert rows[override]["kind"] == "rounding"
    assert rows["dataloader.batch_size=16"]["kind"] == "experiment"
    assert rows["compile=true"]["note"] == "out of time: it needs 20 s"
    assert all(
        r["gain"] > result["noise"] / 2 for r in result["trials"] if r["note"] == "recommended"
    )
    project.run(f"{SLOW} name=b {recommended}")
    assert project.result("b")["execution"]["num_workers"] > 1


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "rank"), [("none", 0), ("ddp", 1), ("fsdp", 1)])
def test_tune_shows_running_out_of_memory_as_a_row(project, strategy, rank):
    run = f"experiment=plain task=cramped mode=tune tune.seconds=6 name=a strategy={strategy}"
    project.run(run, env={"LAB_ROOM": f"backward:3:{rank}:0"})
    result = project.result("a")
    assert result["trials"][0]["note"] == "out of memory"
    assert {"dataloader.micro_batch_size=3", "dataloader.micro_batch_size=2"} & set(
        result["recommended"]
    )
    assert result["execution"]["strategy"] == strategy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "bound", "advice"),
    [
        (SLOW, "data", "try dataloader.num_workers="),
        ("model.hidden=[1024,1024] dataloader.batch_size=512", "compute", "compile=true"),
        (
            "experiment=plain model._target_=lab.Wordy strategy=ddp",
            "communication",
            "strategy=none",
        ),
        (
            "experiment=plain model._target_=lab.Wordy strategy=fsdp",
            "communication",
            "strategy=ddp",
        ),
    ],
)
def test_profile_names_what_was_planted(project, run, bound, advice):
    output = project.run(f"{run} mode=profile name=a")
    result = project.result("a")
    assert result["bound"] == bound and advice in result["verdict"] and result["verdict"] in output
    assert "aten::" in output and "profiler_start" not in output
    assert "profile/backward_ms" in board_of(project.folder("a")).Tags()["scalars"]
    assert (result["step_seconds"]["communication"] > 0) == ("strategy" in run)
    traces = sorted(project.folder("a").glob("trace-rank*.json"))
    assert len(traces) == result["execution"]["world_size"]
    for trace in traces:
        names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
        assert {"data", "backward", "communication", "optimizer"} <= set(names)
        assert names.count("forward") == 3 and trace.stat().st_size < 5e6
