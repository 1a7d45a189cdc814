"""The key `script` with flags, sweeps, reports and stored code, and what it refuses."""

import json

import pandas as pd
import pytest

from app.config.scripts import args_of, flags_of
from tests.harness import WITHOUT_TORCH
from tests.scripts.test_loops import LOOPS, NOISY
from tests.scripts.test_rules import write

FLAGS = "import json, sys; open('flags.json', 'w').write(json.dumps(sys.argv[1:]))"


def test_args_reach_the_script_as_flags_and_stay_text(here):
    write(here, {"# before the loop": FLAGS})
    args = "+args.lr=0.01 +args.cuda=true +args.dry=false +args.sizes=[3,4] +args.shift=-1e-3"
    here.run(f"""script=train.py {args} '+args.note="a $(b) c"' +args._args_=[data]""")
    expected = "data|--lr|0.01|--cuda|--sizes|3|4|--shift=-0.001|--note|a $(b) c"
    assert json.loads((here.path / "flags.json").read_text()) == expected.split("|")


@pytest.mark.parametrize(
    "line", ["data --lr 0.01 --cuda", "-b 32 --id 007 --sizes 3 4", "--tag a --tag b --v 1.10"]
)
def test_a_scripts_own_flags_come_back_as_they_were_typed(line):
    assert flags_of(args_of(line.split())) == line.split()


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("optimizer.lr=0.1", "+args.lr=VALUE"),
        ("model=cnn", "builds its model"),
        ("train.epochs=3", "+args.epochs=VALUE"),
        ("dataloader.batch_size=64", "its DataLoader"),
        ("dataloader.num_workers=auto", "Give a count"),
        ("mode=profile", "torch.profiler"),
        ("mode=tune", "cannot work on a script"),
        ("script=missing.py", "missing.py"),
    ],
)
def test_what_a_script_cannot_use_is_refused_before_torch_is_imported(project, override, advice):
    write(project, {})
    project.refused(f"script=train.py {override}", advice, program=WITHOUT_TORCH)


def test_args_without_a_script_and_a_script_without_a_session_are_refused(here):
    here.refused("+args.lr=0.1", "script")
    here.write("plain.py", "print('trained')")
    here.refused("script=plain.py", "without creating a samerun.Session")
    assert "unrecognized arguments: --rate" in here.run(f"{LOOPS} +args.rate=1", status=1)
    assert "write +args.top-rate" in here.run(f"{LOOPS} +args.top_rate=1", status=1)


def test_a_named_run_is_refused_with_other_flags(here):
    here.run(f"{LOOPS} name=a train.stop_at=2")
    here.refused(f"{LOOPS} name=a +args.lr=0.1", "args.lr")
    here.refused("name=a", "script")


@pytest.mark.slow
def test_the_command_line_wins_over_what_the_script_gives_its_session(project):
    write(project, {"Session()": "Session('name=own', 'strategy=ddp', seed=3, exact=True)"})
    project.run("script=train.py")
    project.run("script=train.py strategy=none name=typed")
    project.run("-m script=train.py strategy=none seed=3,4 name=s")
    strategies = [project.result(name)["execution"]["strategy"] for name in ("own", "typed")]
    assert strategies == ["ddp", "none"]
    same, other = (job["weights_sha256"] for job in project.jobs("s").values())
    assert project.sha("own") == project.sha("typed") == same != other


@pytest.mark.slow
def test_a_sweep_has_its_report_and_diff_names_the_flag(project):
    output = project.run(f"-m {LOOPS} +args.lr=0.001,0.05 seed=0,1 name=s")
    jobs = project.jobs("s")
    assert "args.lr" in output and (project.folder("s") / "report.html").exists()
    table = pd.read_csv(project.folder("s") / "report.csv")
    assert sorted(table["args.lr"]) == [0.001, 0.001, 0.05, 0.05]
    first, *_, last = (f"outputs/s/{name}" for name in jobs)
    assert "args.lr: 0.001 -> 0.05" in project.run(f"diff {first} {last}", status=1)
    assert "args.lr" in project.run("report outputs/s")


@pytest.mark.slow
def test_halving_trains_the_winner_to_the_bits_of_a_single_run(project):
    run = f"{NOISY} +args.epochs=9"
    project.run(f"-m {run} +args.lr=0.00001,0.0001,0.05 hydra/sweeper=halving name=s")
    project.run(f"{run} +args.lr=0.05 name=alone")
    *losers, winner = sorted(project.jobs("s").values(), key=lambda job: job["step"])
    assert all(job["status"] == "paused" and job["step"] <= 9 for job in losers)
    assert (winner["step"], winner["weights_sha256"]) == (27, project.sha("alone"))


def test_an_edited_script_is_noticed_and_the_stored_one_can_continue(project):
    write(project, {})
    project.run("script=train.py name=whole")
    for name in ("stored", "edited"):
        project.run(f"script=train.py name={name} train.stop_at=4")
    write(project, {"step.backward(loss)": "step.backward(loss.sqrt())"})
    project.run("script=train.py name=stored code=stored")
    assert project.sha("stored") == project.sha("whole")
    assert "train.py" in project.run("script=train.py name=edited")
    assert project.sha("edited") != project.sha("whole")


def test_a_script_that_was_saved_on_windows_trains_alike(here):
    write(here, {})
    source = (here.path / "train.py").read_text()
    (here.path / "saved.py").write_text(f"# crème{source}", "utf-8-sig", newline="\r\n")
    here.run("script=train.py name=a")
    here.run("script=saved.py name=b")
    assert here.sha("a") == here.sha("b")
