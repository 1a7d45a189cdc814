"""A run shows the user's files to nobody new, and no text of theirs becomes a shell command."""

import os
import subprocess

import pytest

from app.errors import Refusal
from app.runs.provenance.code_copies import Source, read_copy, snapshot, write_copy
from app.sweeps.batch_script import check_script_text
from tests.harness import files_of

EXPERIMENT = """# @package _global_
defaults: [{override /model: local}]
train: {max_steps: 1}
"""


def modes_in(copy):
    return {name: (copy / name).stat().st_mode & 0o777 for name in read_copy(copy)}


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


def test_ignored_files_are_copied_only_if_the_run_uses_them(here):
    here.write(".gitignore", "secrets.*\nlocal*\ntracked.py\n")
    here.write("my_conf/experiment/mine.yaml", EXPERIMENT)
    here.write("my_conf/model/local.yaml", "{_target_: local_net.net}")
    here.write(
        "local_net.py",
        "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))",
    )
    for name in ("my_conf/secrets.yaml", "secrets.py", "tracked.py", "plot.py"):
        here.write(name, "")
    for command in (["init"], ["add", "--force", "tracked.py"]):
        subprocess.run(["git", *command], cwd=here.path, check=True, capture_output=True)
    here.run("--config-dir my_conf experiment=mine name=a", env={"PYTHONPATH": str(here.path)})
    code = here.folder("a") / "code"
    copied = {str(path.relative_to(code)) for path in files_of(code)}
    assert {name for name in copied if not name.startswith(("app/", "."))} == {
        *("local_net.py", "tracked.py", "plot.py"),
        *("my_conf/experiment/mine.yaml", "my_conf/model/local.yaml"),
    }


def test_without_git_a_repository_gives_only_what_the_run_uses(project, monkeypatch):
    for name in (".git/HEAD", "net.py", "secrets.py"):
        project.write(name, "")
    monkeypatch.setenv("PATH", "")
    assert set(snapshot({"net.py": Source(project.path / "net.py", b"")}, [])) == {"net.py"}


def test_a_copy_is_never_more_open_than_its_source(project, umask):
    modes = {"open.py": 0o664, "group.py": 0o640, "own.py": 0o600, "closed/open.py": 0o644}
    for name, mode in modes.items():
        project.write(name, name)
        (project.path / name).chmod(mode)
    (project.path / "closed").chmod(0o700)
    (project.path / "link.py").symlink_to("own.py")
    sources = {name: Source(project.path / name, b"") for name in [*modes, "link.py", "gone.py"]}
    expected = dict.fromkeys(sources, 0o400) | {"open.py": 0o444, "group.py": 0o440}
    copy = write_copy(sources, project.path / "a")
    assert modes_in(copy) == expected
    (project.path / "own.py").chmod(0o644)  # a copy of the copy does not hold today's file
    assert modes_in(write_copy(read_copy(copy), project.path / "b")) == expected
    umask(0o077)
    assert set(modes_in(write_copy(sources, project.path / "c")).values()) == {0o400}


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "a\ntrue"},
        {"comment": "a\rb"},
        {"submitit_folder": "outputs/a\ntrue/slurm"},
        {"srun_args": ["--label", "\x1b[2J"]},
        {"additional_parameters": {"mail-user": "a\nb"}},
        {"additional_parameters": {"a\nb": True}},
        {"setup": ["echo \x00"]},
    ],
)
def test_control_characters_are_kept_out_of_a_batch_script(settings):
    with pytest.raises(Refusal, match="control character") as refusal:
        check_script_text(settings)
    assert str(refusal.value).isprintable()


def test_they_may_also_come_from_the_working_directory_or_the_environment(tmp_path, monkeypatch):
    settings = {"submitit_folder": "outputs/é a/slurm", "setup": ["if true; then\n\ttrue\nfi"]}
    check_script_text(settings)
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="gres"):
        patch.setenv("SBATCH_GRES", "gpu\ntrue")
        check_script_text(settings)
    (tmp_path / "a\nb").mkdir()
    monkeypatch.chdir(tmp_path / "a\nb")
    with pytest.raises(Refusal, match="folder"):
        check_script_text(settings)


@pytest.mark.parametrize("launcher", ["slurm", "submitit_slurm"])
def test_a_line_break_in_the_name_is_refused_before_slurm_is_asked(project, monkeypatch, launcher):
    import samerun

    monkeypatch.chdir(project.path)
    monkeypatch.setenv("PATH", "")  # so that nothing could be submitted
    with pytest.raises(Refusal, match="control character"):
        samerun.sweep(f"hydra/launcher={launcher}", name="a\ntrue")
    assert not list(project.path.rglob("*.sh"))
