"""Closed terminals, signals at awkward moments, and hangs."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import time

import pytest

from app.launch.hangs.stuck_rank import StuckRank
from tests.faults import KINDS, Ordeal
from tests.harness import APP, LAB, ROOT, descendants, finish, is_gone, wait_until
from tests.runs.test_resume import assert_same_run

RUN = "experiment=noisy exact=true"
WATCHED = f"{RUN} name=a train.stall_seconds=3 train.checkpoint_every=1"

WAITING = """
import os, pathlib, pdb, signal, sys, time, torch

class Typist:
    def readline(self):
        time.sleep(4.5)
        return "continue"

def in_every_way():
    pdb.Pdb(stdin=Typist(), stdout=sys.stdout, nosigint=True).set_trace()
    torch.compile(lambda x: x + 1, backend=lambda graph, _: time.sleep(4.5) or graph)(torch.ones(1))
    pathlib.Path("stopping").touch()
    os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.fixture(scope="module")
def undisturbed(shared):
    shared.run(f"{RUN} name=whole")
    return shared.folder("whole")


def assert_continues(project, undisturbed):
    project.in_process = True
    project.run(f"{RUN} name=a")
    assert_same_run(project.folder("a"), undisturbed)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, None])
def test_a_run_outlives_the_reader_of_its_output(project, undisturbed, number):
    (project.path / "hold").touch()
    layout = "strategy=ddp dataloader.num_workers=1" if number else ""
    process = project.start(f"{RUN} name=a {layout}")
    wait_until((project.path / "ranks.jsonl").exists)
    process.stdout.close()
    if number:
        os.killpg(process.pid, number)
    (project.path / "hold").unlink()
    wait_until(lambda: process.poll() is not None)
    result = project.result("a")
    assert (process.returncode, result["signal"]) == (128 + number if number else 0, number)
    assert result["status"] == ("interrupted" if number else "finished") and result["checkpoint"]
    assert_continues(project, undisturbed)


@pytest.mark.slow
def test_a_real_terminal_that_hangs_up_and_nohup(project, undisturbed):
    (project.path / "hold").touch()
    ours, theirs = pty.openpty()
    words = [*APP, *shlex.split(f"{RUN} name=a --config-dir {LAB}/conf")]

    def log_in():
        os.login_tty(theirs)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup

    process = subprocess.Popen(words, cwd=project.path, env=project.variables(), preexec_fn=log_in)
    project.started.append(process)
    os.close(theirs)
    wait_until((project.path / "ranks.jsonl").exists)
    os.close(ours)
    (project.path / "hold").unlink()
    assert process.wait(100) == 129 and project.result("a")["status"] == "interrupted"

    project.in_process, before = True, signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        project.run(f"{RUN} name=a", env={"LAB_TROUBLE": "SIGHUP:2:0"})
    finally:
        signal.signal(signal.SIGHUP, before)
    assert_same_run(project.folder("a"), undisturbed)


@pytest.mark.parametrize("layout", ["", "strategy=ddp"])
def test_a_signal_does_not_wait_for_the_data_to_be_built(project, layout):
    process = project.start(f"{RUN} name=a {layout}", env={"LAB_SLOW": "building:1000"})
    wait_until((project.path / "building.jsonl").exists)
    os.kill(process.pid, signal.SIGTERM)
    assert "Traceback" not in finish(process, 143) and not project.folder("a").exists()


@pytest.mark.parametrize("strategy", ["none", "fsdp"])
def test_a_signal_cuts_a_long_validation_short(project, strategy):
    run = (
        f"experiment=noisy strategy={strategy} train.epochs=2 train.ema=0.9 data.val.size=40 "
        "dataloader.eval_batch_size=1"
    )
    # The passes of a safeguard's trial would be taken for the start of the validation.
    process = project.start(f"{run} name=a safeguards=off", env={"LAB_SLOW": "validating:0.7"})
    project.run(f"{run} name=whole")
    wait_until((project.path / "validating.jsonl").exists)
    os.kill(process.pid, signal.SIGTERM)
    finish(process, 143)
    assert len(project.notes("validating")) < 40 and project.result("a")["step"] == 4
    project.run(f"{run} name=a")
    assert_same_run(project.folder("a"), project.folder("whole"))


@pytest.mark.parametrize(
    ("layout", "trouble", "behind", "where"),
    [
        ("", {"LAB_TROUBLE": "hang:9:0"}, 0, "make_trouble"),
        ("strategy=ddp devices=3", {"LAB_TROUBLE": "hang:3:2"}, 2, "make_trouble"),
        ("dataloader.num_workers=2", {"LAB_HANGS_AT": "41"}, 0, "__getitem__"),
        pytest.param(
            "strategy=ddp", {"LAB_TROUBLE": "freeze:5:1"}, 1, "make_trouble", marks=pytest.mark.slow
        ),
    ],
)
def test_a_hang_fails_the_run_and_names_the_rank(
    project, undisturbed, layout, trouble, behind, where
):
    process = project.start(f"{WATCHED} {layout}", env=trouble)
    wait_until(lambda: list(project.folder("a").glob(".stuck*")))
    members = descendants(process)
    output = finish(process, status=1)
    assert output.count("error:") == 1 and f"rank {behind} on " in output, output
    assert project.result("a")["status"] == "failed" and "progress" in project.result("a")["error"]
    stacks = (project.folder("a") / "stacks.txt").read_text().split("=== rank ")[1:]
    assert not any("\0" in stack for stack in stacks)
    assert [where in stack for stack in stacks] == [n == behind for n in range(len(stacks))]
    wait_until(lambda: all(map(is_gone, members)))
    assert_continues(project, undisturbed)


@pytest.mark.slow
def test_building_suspending_debugging_and_compiling_are_no_stall(project, undisturbed):
    """Each outlasts the limit, and but for the first, one rank waits for the other."""
    project.write("waiting.py", WAITING)
    troubles = {
        "LAB_SLOW": "building:2",
        "LAB_TROUBLE": "breakpoint:3:1",
        "PYTHONBREAKPOINT": "waiting.in_every_way",
    }
    process = project.start(f"{WATCHED} strategy=ddp", env=troubles)
    wait_until(lambda: (project.path / "stopping").exists() or process.poll() is not None)
    time.sleep(4.5)
    os.killpg(process.pid, signal.SIGCONT)
    finish(process)
    assert_same_run(project.folder("a"), undisturbed)


def watcher_of(rank, stack, board, monkeypatch, ranks=2):
    settings = {"board": board, "seconds": 1800, "pid": os.getpid(), "rank": rank, "ranks": ranks}
    watcher = StuckRank(settings, beats=0, looks=4)
    monkeypatch.setattr(watcher, "_stacks_of", lambda _: stack)
    monkeypatch.setattr(watcher, "_end", lambda: None)
    return watcher


@pytest.mark.parametrize(("hours", "is_a_stall"), [(1, False), (13, True)])
def test_ranks_wait_for_one_that_compiles_but_not_for_ever(
    tmp_path, monkeypatch, hours, is_a_stall
):
    board = tmp_path / ".stuck-1"
    compiling = watcher_of(0, 'File "/torch/_inductor/compile_fx.py"', board, monkeypatch)
    waiting = watcher_of(1, 'File "/torch/distributed/x.py"', board, monkeypatch)
    for _ in range(8 * hours):
        compiling.look()
        waiting.look()
        waiting.end_if_stalled()
    compiling.note_progress()
    waiting.end_if_stalled()
    assert (board / "verdict").exists() == is_a_stall


def test_a_rank_is_ended_even_if_its_file_system_hangs(tmp_path):
    (tmp_path / "board").mkdir()
    os.mkfifo(tmp_path / "board/verdict")  # to read it takes for ever
    (tmp_path / "beats").write_bytes(bytes(8))
    settings = {"seconds": 1, "rank": 0, "ranks": 1, "board": "board", "stacks": "stacks"}
    rank = f"""
import os, time
from app.launch.hangs import watcher
watcher._SECONDS_TO_LOOK = 1
settings = {json.dumps(settings)} | dict(pid=os.getpid(), beats=os.open("beats", os.O_RDWR))
time.sleep(100) if os.fork() else watcher.watch(settings)
"""
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-c", rank], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.returncode == -9 and "so does its file system" in done.stderr


@pytest.mark.parametrize("number", ["SIGUSR2", "SIGTERM"])
def test_a_stop_under_slurm_leaves_no_old_weights_and_tells_of_a_silent_controller(here, number):
    here.run(f"{RUN} name=a train.stop_at=1")
    paused = here.sha("a")
    here.write("bin/scontrol", "#!/bin/sh\nexit 1\n")
    (here.path / "bin/scontrol").chmod(0o755)
    job = {"SLURM_JOB_ID": "1", "PATH": f"{here.path}/bin:{os.environ['PATH']}"}
    status = 128 + getattr(signal, number)
    output = here.run(f"{RUN} name=a", status=status, env=job | {"LAB_TROUBLE": f"{number}:9:0"})
    is_hasty = number == "SIGUSR2"
    sha = here.result("a")["weights_sha256"]
    assert sha != paused and (sha is None) == is_hasty
    assert (here.folder("a") / "weights.pt").exists() != is_hasty
    assert ("scontrol does not say" in output) != is_hasty


@pytest.mark.slow
def test_a_run_comes_through_each_kind_of_fault(project):
    """`python -m tests.faults` is the long form."""
    ordeal = Ordeal(project, faults=6)
    for kind in ["kill -9", *KINDS]:
        ordeal.local_fault(kind)
    project.in_process = True
    ordeal.assert_ends_undisturbed()
