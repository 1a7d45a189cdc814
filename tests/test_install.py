"""Installed, and used from an empty folder; and the commands that the docs show."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT, commands_in, result_of

pytestmark = pytest.mark.slow


def call(*command, **options):
    subprocess.run(command, check=True, capture_output=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_samerun_trains(project, tmp_path_factory, source):
    scratch = tmp_path_factory.mktemp("install")
    tree, site = scratch / "tree", scratch / "site"
    for name in ("app", "conf", "hydra_plugins", "samerun"):
        shutil.copytree(ROOT / name, tree / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tree)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", tree)
        (package,) = tree.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            call("git", *command, cwd=tree)
        package = f"git+file://{tree}"
    offline = ["--no-deps", "--no-build-isolation"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, package)
    for name in ("app/conf/samerun.yaml", "hydra_plugins/samerun.py", "samerun/py.typed"):
        assert (site / name).exists()

    project.environment, project.warm = {"PYTHONPATH": str(site)}, False
    project.run("debug=quick name=module")
    if source == "git":
        return  # pip has built the same wheel
    script = "import samerun; samerun.run('debug=quick', name='python'); print(samerun.__file__)"
    assert str(site) in project.run("", program=[sys.executable, "-c", script])
    assert project.sha("python") == project.sha("module")
    # The console script finds the user's modules, and is not confused by one called app.
    (project.path / "app.py").write_text("raise SystemExit('the wrong app')")
    (project.path / "mine.py").write_text("from torch.optim import AdamW")
    project.run(
        "-m debug=quick name=script optimizer._target_=mine.AdamW strategy=auto devices=1,2",
        program=[str(site / "bin/samerun")],
    )
    assert project.sha("script/devices-1") == project.sha("module")


def test_the_worked_example(project):
    for command in commands_in("reference/your-own-code.md", project):
        project.run(command)
    # Noise of 0.1 puts the best possible mean squared error at 0.01.
    for name in ("waves", "waves-ddp"):
        assert result_of(project.folder(name))["metrics"]["val/loss"] < 0.03
    # Between these two clouds, the best border finds 92% of the rare class if both count alike,
    # and 74% if they count by their numbers.
    assert project.result("rare")["metrics"]["val/recall"] > 0.85


def test_the_readmes_first_screen(project):
    shown = (ROOT / "README.md").read_text().partition("```console\n")[2].partition("```")[0]
    commands = re.findall(r"^\$ python -m app (.*)", shown, re.M)
    first, _, last = (project.run(command) for command in commands)
    assert first.splitlines()[0] in shown and last.startswith("The weights are the same.")
    assert project.result("three")["execution"]["world_size"] == 3


def test_the_ported_script_learns_what_the_script_does(project):
    outputs = [project.run(command) for command in commands_in("guide/config.md", project)]
    printed = project.run("", program=[sys.executable, "train.py"])
    accuracy = project.result("one")["metrics"]["val/accuracy"]
    assert 0.95 < accuracy == pytest.approx(float(printed.split()[-1]), abs=0.03)
    assert project.result("rings")["step"] == 320 and "weights are the same" in outputs[-1]


def test_the_commands_of_the_page_on_sweeps(project):
    outputs = [project.run(command) for command in commands_in("reference/sweeps.md", project)]
    assert "4 of 6 jobs have already finished" in outputs[1] and "mean ± std" in outputs[2]
