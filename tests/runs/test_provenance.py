"""A run knows the code and the data that it was made from."""

import json
import re
import shutil
import socket
import sys
import time
import types

import pytest
import torch

from app.config.definitions import read_definitions
from app.core.loading.forking import call_in_fork
from app.runs.provenance.code_copies import Source, snapshot, write_copy
from app.runs.provenance.user_code import reachable
from tests.harness import APP, ROOT, WITHOUT_TORCH, files_of

NET = """
import importlib.resources, json
from pathlib import Path
from torch import nn

class Net(nn.Linear):
    def __init__(self):
        super().__init__(json.loads((Path(__file__).parent / "width.json").read_text()), 3)
        assert (importlib.resources.files("mine") / "width.json").is_file()

    def forward(self, x):
        from .parts import squash
        return squash(super().forward(x))
"""
ROWS = """
import torch

def rows(is_random=False):
    table = torch.tensor([[float(v) for v in line.split(",")] for line in open("rows.csv")])
    rows = torch.utils.data.TensorDataset(table[:, :4], table[:, 4:])
    return torch.utils.data.random_split(rows, [24, 8])[0] if is_random else rows
"""
EXPERIMENT = """# @package _global_
defaults:
  - override /model: null
  - override /data: null
  - override /task: regression
model: {_target_: mine.net.Net}
data: {train: {_target_: rows.rows, is_random: false}, val: {_target_: rows.rows}}
dataloader: {batch_size: 8}
train: {epochs: 2}
"""
RUN = "--config-dir my_conf experiment=mine"


@pytest.fixture
def user(here):
    here.write("mine/__init__.py", "")
    here.write("mine/net.py", NET)
    here.write("mine/parts.py", "def squash(x):\n    return x.tanh()\n")
    here.write("mine/width.json", "4")
    here.write("rows.py", ROWS)
    here.write("plot.py", "print('never imported')\n")
    here.write("my_conf/experiment/mine.yaml", EXPERIMENT)
    write_rows(here, seed=0)
    return here


def write_rows(project, seed):
    table = torch.randn(32, 7, generator=torch.Generator().manual_seed(seed)).tolist()
    project.write("rows.csv", "".join(",".join(map(str, row)) + "\n" for row in table))


def edit_model(project):
    project.write("mine/parts.py", "def squash(x):\n    return x.sigmoid() * 2\n")


def test_the_copy_has_sources_and_configs_and_the_hashes_follow_neither_layout_nor_seed(user):
    user.run(f"{RUN} name=a")
    code = user.folder("a") / "code"
    assert {str(path.relative_to(code)) for path in files_of(code)} == {
        *("mine/__init__.py", "mine/net.py", "mine/parts.py", "rows.py", "plot.py"),
        *("my_conf/experiment/mine.yaml", ".originals.json"),
        *(f"app/tasks/{path.name}" for path in (ROOT / "app/tasks").glob("*.py")),
    }
    assert (code / "mine/net.py").read_text() == NET
    user.write("plot.py", "print('still never imported')\n")
    user.run(f"{RUN} name=b seed=1 strategy=ddp dataloader.num_workers=1")
    for key in ("code_sha256", "data_sha256"):
        assert user.result("a")[key] == user.result("b")[key] and len(user.result("a")[key]) == 64


def test_continuing_on_edited_code_and_data_names_the_files(user):
    user.run(f"{RUN} name=whole")
    user.run(f"{RUN} name=a train.stop_at=2")
    assert "has changed" not in user.run(f"{RUN} name=a train.stop_at=3")
    edit_model(user)
    assert "code has changed since this run's last attempt: mine/parts.py;" in user.run(
        f"{RUN} name=a train.stop_at=5"
    )
    write_rows(user, seed=1)
    output = user.run(f"{RUN} name=a")
    assert "data has changed since this run's last attempt: rows.csv, data.train" in output
    assert "code has changed" not in output

    attempts = user.result("a")["attempts"]
    assert [(a["first_step"], a["last_step"]) for a in attempts] == [(0, 2), (2, 3), (3, 5), (5, 8)]
    codes, data = ([a[key] for a in attempts] for key in ("code_sha256", "data_sha256"))
    assert codes[0] == codes[1] != codes[2] == codes[3] and data[0] == data[2] != data[3]
    assert attempts[0]["versions"]["torch"] and attempts[0]["layout"]["world_size"] == 1
    assert "tanh" in (user.folder("a") / "code/mine/parts.py").read_text()
    assert "sigmoid" in (user.folder("a") / attempts[2]["code"] / "mine/parts.py").read_text()

    cause = user.run("diff outputs/whole outputs/a", status=1).partition("Likely cause")[2]
    assert "code differs (mine/parts.py" in cause and "data differs (rows.csv" in cause
    output = user.run(f"{RUN} name=whole", program=WITHOUT_TORCH)
    assert "other code (mine/parts.py) and other data (rows.csv)" in output
    assert "since outputs/whole: mine/parts.py" in user.run("mode=eval resume=outputs/whole")


def test_stored_code_continues_to_the_same_bits_and_finds_the_files_beside_it(user):
    run = f"{RUN} exact=true"
    user.run(f"{run} name=whole")
    user.run(f"{run} name=a train.stop_at=2")
    edit_model(user)
    user.write("mine/net.py", "this is no Python")
    (user.path / "rows.py").unlink()
    output = user.run(f"{run} name=a code=stored train.stop_at=4")
    output += user.run(f"{run} name=a code=stored strategy=ddp")
    assert user.sha("a") == user.sha("whole") and "has changed" not in output
    assert len(list(user.folder("a").glob(".code/*"))) == 1

    moved = shutil.move(user.folder("a"), user.path / "elsewhere")
    user.run(f"mode=eval resume={moved} code=stored name=b")
    assert user.result("b")["metrics"]["val/loss"] == user.result("whole")["metrics"]["val/loss"]
    user.refused(f"{run} name=new code=stored", "has no code/")


def test_a_sweep_keeps_each_version_once_and_never_averages_over_two(user):
    sweep = f"-m {RUN} name=s data.train.is_random=true"
    assert "not averaged" not in user.run(f"{sweep} seed=0,1")
    assert len({result["data_sha256"] for result in user.jobs("s").values()}) == 2
    edit_model(user)
    output = user.run(f"{sweep} seed=0,1,2,3")
    assert "2 of the finished jobs were made with other code (mine/parts.py)" in output
    assert "seed-0 and seed-2 were made with other code (mine/parts.py)" in output
    values = [result["metrics"]["val/loss"] for result in user.jobs("s").values()]
    for number, pair in enumerate([values[:2], values[2:]], 1):
        assert f"version {number}  2      {sum(pair) / 2:.4g} ±" in output
    assert len(list(user.folder("s").glob(".code/*"))) == 2
    user.refused(f"{sweep} seed=0,4 code=stored", "seed-4 is a new job", "2 versions")


def test_a_report_marks_an_edit_between_two_settings_but_not_another_model(user):
    user.write("other.py", "from mine.net import Net")
    user.run(f"{RUN} name=z")
    user.run(f"{RUN} name=y model._target_=other.Net")
    assert "version" not in user.run("report outputs/y outputs/z")
    edit_model(user)
    user.run(f"{RUN} name=x optimizer.lr=0.5")
    output = user.run("report outputs/x outputs/y outputs/z")
    assert re.findall(r"/(\w) .*version (\d)", output) == [("x", "2"), ("y", "1"), ("z", "1")]
    assert "z and outputs/x were made with other code (mine/parts.py), so they may not" in output


def test_python_and_replay_tell_of_edited_code_and_refuse_data_of_another_size(user):
    user.run(f"{RUN} name=a")
    edit_model(user)
    user.write("rows.csv", "1,2,3,4,5,6,7\n" * 20)
    user.refused("mode=replay resume=outputs/a replay.step=1", "had 32 samples", "has 20 now")
    script = "import samerun; run = samerun.load('outputs/a'); run.model(); run.batch(1)"
    output = user.run("", status=1, program=[sys.executable, "-c", script])
    assert output.count("changed since this run: mine/parts.py") == 2 and "has 20 now" in output


def test_a_module_that_is_imported_by_a_computed_name_counts(user):
    user.write("mine/__init__.py", "import importlib\nimportlib.import_module('plug' + 'in')\n")
    user.write("plugin.py", "RATE = 1\n")
    user.run(f"{RUN} name=a train.stop_at=1")
    user.write("plugin.py", "RATE = 22\n")
    assert "last attempt: plugin.py" in user.run(f"{RUN} name=a strategy=ddp")


def test_stored_code_has_the_built_in_parts_and_runs_on_another_machine(here):
    here.run("name=a train.max_steps=2 train.stop_at=1")
    code = here.folder("a") / "code"
    originals = code / ".originals.json"
    originals.write_text(originals.read_text().replace(str(ROOT), "/on/the/cluster"))
    model = code / "app/models/mlp.py"
    model.chmod(0o644)
    model.write_text(model.read_text() + "\nopen('stored model', 'w').close()\n")
    here.run("mode=eval resume=outputs/a name=b")
    assert not (here.path / "stored model").exists()
    output = here.run("mode=eval resume=outputs/a name=c code=stored")  # finds digits.csv.gz
    assert (here.path / "stored model").exists() and "outputs/a: app/models/mlp.py" in output
    assert "has changed" not in here.run("name=a train.max_steps=2")


def test_a_stored_folder_gives_way_to_a_library_of_its_name(user):
    user.write("tqdm/utils.py", "raise SystemExit('not the library')")
    user.write("mine/__init__.py", "import tqdm.utils")
    user.run(f"{RUN} name=a train.stop_at=1")
    assert (user.folder("a") / "code/tqdm/utils.py").exists()
    # In a new interpreter, which has yet to import it, and whose own module has an alias.
    assert "has changed" not in user.run(f"{RUN} name=a code=stored", program=[*APP])


def test_jobs_that_share_a_process_do_not_share_their_modules(user):
    user.write("other.py", "from mine.net import Net")
    user.run(f"-m {RUN} name=s hydra/launcher=basic seed=0,1 model._target_=mine.net.Net,other.Net")
    origins = sorted(user.folder("s").glob("*/origin.json"))
    counts = ["other.py" in json.loads(path.read_text())["code"] for path in origins]
    assert sorted(counts) == [False, False, True, True]


def test_a_repeated_sweep_tells_of_its_unfinished_jobs_before_they_start(user):
    user.run(f"-m {RUN} name=s train.stop_at=1")
    edit_model(user)
    assert "1 of the unfinished jobs was made with other code" in user.run(f"-m {RUN} name=s")


def test_a_notebooks_settings_count_and_its_other_variables_do_not(monkeypatch):
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    cell = """
SIZES, history, seed = {"hidden": [4, 8]}, [], 0
class Net:
    width = 64
    def forward(self):
        history.append(self.seed)
        return SIZES
"""

    def source_after(edit):
        exec(cell + edit, vars(main))
        return read_definitions({"model": {"_target_": "__main__.Net"}}).source

    assert source_after("") == source_after("seed = 1; history.append(2)")
    edits = ["", "Net.width = 32", "SIZES['hidden'][0] = 5", "Net.forward = lambda self: SIZES"]
    assert len(set(map(source_after, edits))) == 4


def test_the_probe_leaves_a_datasets_connection_alone(user, monkeypatch):
    ours, theirs = socket.socketpair()
    monkeypatch.setenv("CONNECTION", str(theirs.fileno()))
    user.write(
        "remote.py",
        """import os, torch

class Rows(torch.utils.data.Dataset):
    def __init__(self, **_):
        self.owner = os.getpid()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        os.write(int(os.environ["CONNECTION"]), b"1" if os.getpid() == self.owner else b"0")
        return torch.ones(4), torch.ones(3)
""",
    )
    with ours, theirs:
        output = user.run(f"{RUN} data.train._target_=remote.Rows dataloader.num_workers=0")
        assert set(ours.recv(1000)) == set(b"1") and "cannot read data.train" in output


def test_a_probe_is_given_up_when_it_waits_and_not_while_it_works():
    def work():
        while time.process_time() < 1.2:
            pass
        return "done"

    assert call_in_fork(work, most_idle_seconds=0.5) == "done"
    with pytest.raises(TimeoutError):
        call_in_fork(lambda: time.sleep(100), most_idle_seconds=0.2)


def test_a_folder_of_the_users_that_is_called_code_is_left_alone(user):
    user.write("run/code/notes.py", "mine")
    assert "cannot make code/" in user.run(f"{RUN} hydra.run.dir=run")
    assert [path.name for path in (user.path / "run/code").iterdir()] == ["notes.py"]


def test_imports_are_read_as_people_write_them(tmp_path):
    (tmp_path / "pack/deep").mkdir(parents=True)
    names = ["one", "two", "three", "pack/a", "pack/b", "pack/c", "pack/deep/d", "unused", "alias"]
    for name in names:
        (tmp_path / f"{name}.py").touch()
    (tmp_path / "pack/a.py").write_text("from . import c\nfrom .deep.d import *\n")
    (tmp_path / "start.py").write_bytes(
        b"\xef\xbb\xbfimport one, two as alias  # , unused\r\n"
        b"from pack import (  # unused\r\n    a as alias,\r\n    b,\r\n)\r\n"
        b"def later():\r\n\timport os, \\\r\n  three\r\n"
        b"# caf\xe9\r\nimport torch, missing\r\n"
    )
    assert set(reachable(["start.later"], tmp_path)) == {f"{n}.py" for n in ["start", *names[:-2]]}


def test_a_copy_shrinks_to_its_limit_and_takes_no_data(tmp_path):
    for name in ("net.py", "other.py", "table.csv", "data/x/y.py", "outputs/z.py", "more/w.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1")
    modules = reachable(["net"], tmp_path)
    assert set(snapshot(modules, [])) == {"net.py", "other.py", "more/w.py"}
    (tmp_path / "other.py").write_bytes(bytes(11 * 2**20))
    assert set(snapshot(modules, [])) == {"net.py"}
    assert snapshot({"net.py": Source(tmp_path / "net.py", bytes(11 * 2**20))}, []) is None
    copy = write_copy(modules, tmp_path / ".code")
    assert json.loads((copy / ".originals.json").read_text()) == {"net.py": f"{tmp_path}/net.py"}
