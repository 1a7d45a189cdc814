"""A script that samerun has not started: under python, under torchrun and in a notebook."""

import signal
import sys

import pytest

from tests.harness import FABRIC_ALONE, commands_in, finish, wait_until
from tests.scripts.test_rules import SCRIPT, write

pytestmark = pytest.mark.slow

PYTHON = [sys.executable]
NAMED = "Session('name=a', 'dataloader.micro_batch_size=2', exact=True)"
STOP = "if step.number == 4 and os.environ.get('STOP'): os.kill(os.getpid(), 15)"

WAIT_FOR_A_SIGNAL = """
import pathlib, signal, socket

def wait_at(here):
    if here == place:
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno())
        pathlib.Path("waiting").touch()
        reader.recv(1)
        signal.set_wakeup_fd(before)
"""


@pytest.fixture(scope="module")
def expected(shared):
    write(shared, {})
    shared.run("script=train.py exact=true dataloader.micro_batch_size=2 name=a")
    return shared.sha("a")


def test_python_and_torchrun_continue_each_others_runs(project, expected):
    project.environment = FABRIC_ALONE
    changes = {"Session()": NAMED, "# before the loop": "import os", "# after the update": STOP}
    write(project, changes)
    stopped = project.start("train.py --lr 1", PYTHON, {"STOP": "1"})
    assert stopped.wait() in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert project.result("a")["status"] == "interrupted"
    project.refused("train.py --lr 2", "args.lr", program=PYTHON)
    torchrun = [*PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    assert "2 ranks" in project.run("train.py --lr 1", program=torchrun)
    assert project.sha("a") == expected
    assert "already finished" in project.run("script=train.py +args.lr=1")


@pytest.mark.parametrize(
    ("ending", "status", "shown"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("import sys; sys.exit(3)", 3, "exited with 3"),
        ("step.backward(loss)", 2, "outside `for batch in step`"),
    ],
)
def test_a_script_that_ends_badly_leaves_a_failed_run(project, ending, status, shown):
    write(project, {"Session()": NAMED, "# end of an epoch": ending})
    output = finish(project.start("train.py", PYTHON), status)
    assert project.result("a")["status"] == "failed" and shown in project.result("a")["error"]
    assert ("Traceback" in output) == (status == 1)


def test_in_a_jupyter_kernel_cells_are_interrupted_and_repeated(project, expected):
    from jupyter_client.manager import start_new_kernel

    def cell(source):
        shown = []
        reply = client.execute_interactive(source, timeout=200, output_hook=shown.append)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(message["content"].get("text", "") for message in shown)

    def interrupt_at(place):
        cell(f"place = {place!r}")
        client.execute(source, stop_on_error=False)
        wait_until((project.path / "waiting").exists)
        kernel.interrupt_kernel()
        assert client.get_shell_msg(timeout=200)["content"]["ename"] == "KeyboardInterrupt"
        (project.path / "waiting").unlink()
        return project.result("a")["status"], project.result("a")["step"]

    source = SCRIPT.replace("Session()", NAMED)
    source = source.replace("# after the update", "wait_at(f'step {step.number}')")
    source = source.replace("# end of an epoch", "wait_at(f'end of epoch {epoch}')")
    kernel, client = start_new_kernel(cwd=str(project.path), env=project.variables())
    try:
        cell(WAIT_FOR_A_SIGNAL)
        assert interrupt_at("end of epoch 0") == ("interrupted", 3)
        assert interrupt_at("step 5") == ("interrupted", 5)
        assert interrupt_at("end of epoch 2") == ("interrupted", 9)
        assert "continuing from" in cell(f"place = None{source}")
        assert "finished at step 9" in cell("run = session.finish(); print(run)")
        assert project.sha("a") == expected
        assert "finished at step 9" in cell(source.replace("name=a", "name=b") + "session.finish()")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_the_script_on_its_page(project):
    commands = commands_in("guide/own-loop.md", project)
    assert "finished at step" in project.run("train.py", program=PYTHON)
    for command in commands:
        if "slurm" not in command:
            project.run(command)
    assert project.sha("one") == project.sha("two")
