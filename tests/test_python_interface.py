"""samerun.run, sweep and load: in this process, in scripts and in a Jupyter kernel."""

import logging
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch

import samerun
from tests.harness import FABRIC_ALONE, LAB, ROOT, metrics_of, wait_until, write_files_of
from tests.lab import recipes

BASE = ["experiment=recipe/base"]
SCRIPT = f"""
import samerun, threading, torch

class Net(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(6, width)

def fit(model, batch):
    return {{"loss": torch.nn.functional.cross_entropy(model(batch[0]), batch[1])}}

def train(*overrides, call=samerun.run):
    model = {{"_target_": Net, "width": 3}}
    return call(*{BASE}, *overrides, config_dir="{LAB}/conf", model=model, task=fit, exact=True)
"""


@pytest.fixture
def run(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.syspath_prepend(LAB)
    return lambda *overrides, **keys: samerun.run(
        *BASE, *overrides, config_dir=LAB / "conf", **keys
    )


def test_it_gives_the_bits_and_the_folder_of_the_command_line(here, run):
    here.run("experiment=recipe/base name=a seed=1 train.epochs=3 +optimizer.lr=1e-2")
    first = run("+optimizer.lr=1e-2", name="b", seed=1, train={"epochs": 3})
    assert first.folder == here.folder("b") and first.result["weights_sha256"] == here.sha("a")
    assert first.config == samerun.load("outputs/a").config | {"name": "b"}
    rows = [row for row in metrics_of(here.folder("a")) if "val/loss" in row]
    assert first.history("val/loss") == {row["step"]: row["val/loss"] for row in rows}
    assert (
        repr(first) == f"<Run outputs/b: finished at step 9, val/loss {rows[-1]['val/loss']:.4g}>"
    )
    scored = samerun.run(mode="eval", resume=first)
    assert scored.result["metrics"]["val/loss"] == rows[-1]["val/loss"]


def test_the_callers_state_is_as_before(run):
    def state():
        return [
            *(signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)),
            *(random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
            *(torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()),
            *(torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32),
            *(os.getcwd(), dict(os.environ), list(sys.path), list(sys.argv)),  # noqa: PTH109
            *(list(logging.root.handlers), logging.root.level, torch.is_grad_enabled()),
        ]

    with torch.no_grad():
        before = state()
        run("hydra.job.chdir=true", exact=True).model()
        with pytest.raises(samerun.Refusal, match=r"Did you mean 'train\.epochs'"):
            run("train.epoch=2")
        with pytest.raises(samerun.Refusal, match="matches none"):
            run("experiment=recipe/gan", "optimizers.critic.parameters=[x]")
        with pytest.raises(samerun.Failure, match="ZeroDivisionError"):
            run(task=dividing)
        assert state() == before


def dividing(model, batch):
    return 1 / 0


def test_a_model_needs_no_data_also_where_its_sizes_came_from_it(run, project):
    source = "from recipes import points\ndef load(): open('present'); return points()"
    project.write("vanishing.py", source)
    project.write("present", "")
    model = {"_target_": "app.models.mlp.MLP", "input_shape": "from_data", "outputs": "from_data"}
    trained = run("data.train._target_=vanishing.load", model=model, goal="max")
    (project.path / "present").unlink()
    inputs, labels = recipes.points(10, seed=1)[:]
    for weights, scores in [("last", trained.result), ("best", trained.result["best"])]:
        built = samerun.load(trained.folder).model(weights)
        loss = torch.nn.functional.cross_entropy(built(inputs), labels).item()
        assert loss == pytest.approx(scores["metrics"]["val/loss"]) and not built.training


def test_bad_input_is_refused(run, project):
    for call, words in [
        (lambda: samerun.load("outputs/none"), "does not exist"),
        (lambda: run(model=torch.nn.Linear(6, 3)), "built already"),
        (lambda: run(task=lambda model, batch: 0), "lambda"),
        (lambda: run("-m", "seed=0,1"), "samerun.sweep"),
        (lambda: run(name="a").history("val/los"), "'val/loss'"),
        (lambda: samerun.load("outputs/a").model("first"), "best, last"),
        (lambda: samerun.load("outputs"), "outputs/a"),
    ]:
        with pytest.raises(samerun.Refusal, match=words):
            call()
    assert run(name="1 (é, x)").folder.name == "1 (é, x)"


def test_loading_needs_neither_torch_nor_hydra(here):
    here.run("experiment=recipe/base name=a")
    source = (
        "import sys, samerun; run = samerun.load('outputs/a'); run.config, run.history('val/loss')"
        "; print(run, {'torch', 'hydra'} & set(sys.modules))"
    )
    assert here.run("", program=[sys.executable, "-c", source]).endswith("> set()\n")


@pytest.mark.slow
def test_a_script_without_a_main_guard_inside_a_hydra_application(project):
    project.environment = FABRIC_ALONE
    body = """
import hydra
from hydra.core.hydra_config import HydraConfig

@hydra.main(version_base="1.3")
def main(config):
    one, two = train("name=one"), train("name=two", "strategy=ddp")
    runs = train("name=s", "seed=0,1", call=samerun.sweep)
    print("hashes", *(each.result["weights_sha256"] for each in [one, two, *runs]))
    print("own", HydraConfig.get().job.name, hydra.compose(overrides=["+a=1"]), one.model())
    Net.lock = threading.Lock()
    try:
        train("strategy=ddp")
    except samerun.Refusal as refusal:
        print(refusal)

main()
"""
    project.write("script.py", SCRIPT + body)
    output = project.run("", program=[sys.executable, "script.py"])
    (hashes,) = [line.split()[1:] for line in output.splitlines() if line.startswith("hashes")]
    assert hashes[0] == hashes[1] == hashes[2] != hashes[3]
    assert "own script {'a': 1} Net(" in output and "Move it into a file" in output
    project.refused("resume=outputs/one", "Net", "Move it into a file")


@pytest.mark.slow
def test_in_a_jupyter_kernel_ctrl_c_saves_the_run_and_returns_control(project):
    from jupyter_client.manager import start_new_kernel

    def cell(source):
        shown = []
        reply = client.execute_interactive(source, timeout=200, output_hook=shown.append)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(message["content"].get("text", "") for message in shown)

    kernel, client = start_new_kernel(cwd=str(project.path), env=project.variables())
    try:
        assert "finished at step 6" in cell(SCRIPT + "one = train('name=one')")
        cell("two = train('name=two', 'strategy=ddp'); two.model()")
        assert project.sha("one") == project.sha("two")
        # By default, the kernel would drop a cell that comes just after this one has failed.
        asked = client.execute("train('name=long', 'train.max_steps=1000000')", stop_on_error=False)
        wait_until(lambda: metrics_of(project.folder("long")))
        kernel.interrupt_kernel()
        reply = client.get_shell_msg(timeout=60)
        assert reply["parent_header"]["msg_id"] == asked
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert "interrupted at step" in cell("print(samerun.load('outputs/long'))")
        assert project.result("long")["checkpoint"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.mark.slow
def test_the_scripts_on_its_page(project):
    project.environment = FABRIC_ALONE
    write_files_of("reference/python.md", project)
    assert "<Run outputs/first: finished" in project.run("", program=[sys.executable, "explore.py"])
    assert "prediction" in project.run("", program=[sys.executable, "fit.py"])
    assert project.result("line")["metrics"]["test/loss"] < 0.02  # the noise alone gives 0.01


@pytest.mark.slow
def test_both_ways_in_on_the_readmes_first_screen(project):
    shown = (ROOT / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    names = (
        "from torch.nn.functional import cross_entropy\n"
        "from recipes import net, points\nfrom lit import Plain as LitNet, Points as LitPhotos\n"
        "Net, Photos = {'_target_': net}, {'_target_': points}\n"
    )
    assert project.run("", program=[sys.executable, "-c", names + shown]).count("finished at") == 2
