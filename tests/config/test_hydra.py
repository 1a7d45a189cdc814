"""Hydra as people use it."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.by_hand import stopped_after
from tests.harness import LAB, WITHOUT_TORCH, files_of

SHORT = "train.max_steps=2"


def config_of(project, name):
    return yaml.safe_load((project.folder(name) / "config.yaml").read_text())


@pytest.mark.parametrize("launch", ["name=a", "-m name=s strategy=ddp"])
def test_relative_paths_hold_when_hydra_changes_the_directory(here, launch):
    here.write("data/text.txt", "some words to learn, " * 40)
    here.write("train/unused", "a folder with the name of a split")
    run = (
        "experiment=shakespeare 'data.root=${paths.data}/text.txt' data.context=4 model.width=4 "
        f"callbacks=none {SHORT}"
    )
    here.run(f"{run} name=plain")
    here.run(f"{run} {launch} hydra.job.chdir=true init=outputs/plain")
    here.run("resume=outputs/plain train.max_steps=3 name=b hydra.job.chdir=true")
    here.run("resume=outputs/plain train.max_steps=4 name=b")  # no other experiment without it

    torch.save(
        torch.utils.data.TensorDataset(torch.ones(8, 6), torch.ones(8).long()),
        here.path / "rows.pt",
    )
    here.write(
        "rows.py",
        "import torch\ndef load(file, split):\n"
        "  assert split == 'train'\n  return torch.load(file, weights_only=False)",
    )
    own = "data.train._target_=rows.load +data.train.file=rows.pt +data.train.split=train"
    here.run(f"experiment=parts {own} hydra.job.chdir=true {launch.replace('name=', 'name=own-')}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("defaults: [samerun, _self_]\ntrain: {max_steps: 2}", "MLP"),
        ("train: {max_steps: 2}", "MLP"),
        ("defaults: [{model: cnn}, {optimizer: own}, _self_]\ntrain: {max_steps: 2}", "CNN"),
        ("defaults: [_self_, {experiment: short}]\ntrain: {max_steps: 9}", "MLP"),
        ("defaults: [{override model: cnn}]\ntrain: {max_steps: 2}", "CNN"),
        ("model: {_target_: torch.nn.Flatten}\ntrain: {max_steps: 2}", "Flatten"),
    ],
)
def test_a_primary_config_of_ones_own_still_finds_the_built_in_groups(here, text, expected):
    here.write("conf/main.yaml", text)
    here.write("conf/optimizer/own.yaml", "_target_: torch.optim.Adam\n_partial_: true")
    here.write("conf/experiment/short.yaml", "# @package _global_\ntrain: {max_steps: 2}")
    run = "--config-path conf --config-name main name=a"
    if expected == "Flatten":  # built from its own keys alone, or it would fail before this
        here.refused(run, "no trainable parameters")
        return
    here.run(f"{run} precision=bf16-mixed")
    config = config_of(here, "a")
    assert config["model"]["_target_"].endswith(expected) and here.result("a")["step"] == 2
    here.run("--config-path conf -cn main.yaml resume=outputs/a train.max_steps=3 name=b")
    assert config_of(here, "b")["precision"] == {"name": "bf16-mixed"}


def test_a_config_path_alone_and_a_name_that_is_not_there(here):
    here.write("conf/model/wide.yaml", "defaults: [mlp]\nhidden: [7]")
    here.run(f"--config-path=conf model=wide {SHORT} name=a")
    assert config_of(here, "a")["model"]["hidden"] == [7]
    here.refused("--config-path conf --config-name nothing", "nothing.yaml")


@pytest.mark.parametrize("above", ["---\n", "\ufeff", "# my experiment\n\n", "%YAML 1.1\n---\r\n"])
def test_what_may_stand_above_the_package_line(here, above):
    text = f"{above}# @package _global_\ntrain: {{max_steps: 2}}\n"
    (here.path / "conf/experiment").mkdir(parents=True)
    (here.path / "conf/experiment/mine.yaml").write_bytes(text.encode())
    here.run("--config-dir conf experiment=mine name=a")
    assert here.result("a")["step"] == 2


@pytest.mark.parametrize(
    "launch",
    [
        "",
        pytest.param("-m strategy=ddp", marks=pytest.mark.slow),
        pytest.param("-m hydra/launcher=joblib hydra.launcher.n_jobs=2", marks=pytest.mark.slow),
        pytest.param("-m hydra/launcher=submitit_local", marks=pytest.mark.slow),
    ],
)
def test_resolvers_of_ones_own(project, launch):
    project.warm = not launch
    project.write(
        "mine.py",
        "import lab\nfrom omegaconf import OmegaConf\nlab.note('imports')\n"
        "OmegaConf.register_new_resolver('twice', lambda value: 2 * value)",
    )
    run = "'name=${twice:a}' 'train.max_steps=${twice:2}'"
    project.run(f"{launch} {run} imports=[mine]")
    assert project.result("aa/job" if launch else "aa")["step"] == 4
    assert {note["rank"] for note in project.notes("imports")} == (
        {0, 1} if "ddp" in launch else {0}
    )


def test_a_missing_import_or_resolver_is_named(here):
    here.refused("imports=[nothing]", "nothing")
    here.refused("'seed=${unknown:1}'", "unknown", "imports=")


def test_a_value_from_the_environment_is_never_stored_and_still_compared(here):
    run = (
        "experiment=parts name=a '+data.token=${oc.env:TOKEN}' '+data.url=x/${data.token}' "
        "'+paths.key=${oc.env:KEY}' \"+optimizer.lr='${oc.decode:${oc.env:RATE}}'\""
    )
    env = {"TOKEN": "hush-1", "KEY": "hush-2", "RATE": "0.05"}
    output = here.run(f"{run} {stopped_after(2)}", status=143, env=env)
    output += here.refused(run, "data.token", "data.url", env=env | {"TOKEN": "hush-3"})
    output += here.refused(run, "optimizer.lr", env=env | {"RATE": "0.06"})
    output += here.run(run, env=env | {"KEY": "hush-4"})
    output += here.run("resume=outputs/a train.epochs=3 name=b", env=env)
    output += here.run(f"-m {run} name=s seed=0,1", env=env)
    assert "2 of 2 jobs have already finished" in here.run(f"-m {run} name=s seed=0,1", env=env)
    output += here.run("-m experiment=parts name=t '+paths.key=${oc.env:KEY},none'", env=env)
    assert config_of(here, "b")["data"]["token"] == "${oc.env:TOKEN}"
    assert "hush" not in output and "changed data" not in output
    assert not [path for path, content in files_of(here.path).items() if b"hush" in content]


def test_a_run_that_has_stored_such_a_value_continues(here):
    here.run(f"experiment=parts name=a +data.token=hush {stopped_after(2)}", status=143)
    run = "experiment=parts name=a '+data.token=${oc.env:TOKEN}'"
    here.refused(run, "data.token", env={"TOKEN": "other"})
    assert "continuing from" in here.run(run, env={"TOKEN": "hush"})


@pytest.mark.parametrize("sweep", ["", "-m"])
@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"name={'n' * 300}", "too long"),
        ("name=file", "a file is in the way"),
        ("name=file/inside", "a file is in the way"),
        ("train.epochs=1e20", "train.epochs"),
        (f"train.max_steps={10**20}", "train.max_steps"),
        ("experiment=itself", "includes itself"),
        ("experiment=anchor", "YAML anchor"),
    ],
    ids=lambda text: text[:24],
)
def test_one_line_for_what_cannot_be(here, sweep, command, words):
    here.write("outputs/file", "precious")
    here.write("conf/experiment/itself.yaml", "# @package _global_\ndefaults: [itself]")
    here.write("conf/experiment/anchor.yaml", "# @package _global_\ndata: &loop {again: *loop}")
    message = here.refused(f"{sweep} --config-dir conf {command}", words)
    assert len(message.splitlines()) == 1 and here.folder("file").read_text() == "precious"


@pytest.mark.skipif(
    os.geteuid() == 0 and not shutil.which("setpriv"), reason="root writes anywhere"
)
@pytest.mark.parametrize("command", ["name=a", "name=a/inside", "-m name=a"])
def test_one_line_for_a_read_only_folder(project, command):
    project.folder("a").mkdir(0o555, parents=True)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    message = project.refused(command, "Permission denied", program=[*as_a_user, *WITHOUT_TORCH])
    assert len(message.splitlines()) == 1


def test_a_pattern_of_files_is_anchored_and_a_separator_is_not(tmp_path):
    from app.config.relative_paths import with_absolute_paths

    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/0.npy").touch()
    found = with_absolute_paths(
        {"sep": ".", "of": "shards/*.npy", "root": ".", "name_of": "a/*"}, tmp_path
    )
    assert list(found.values()) == [".", f"{tmp_path}/shards/*.npy", str(tmp_path), "a/*"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("strategy=d", "strategy=ddp"),
        ("sta", "status"),
        ("status out", ""),
        (f"--config-dir {LAB}/conf experiment=noi", "experiment=noisy"),
        ("--config-dir nowhere train.ep", ""),
    ],
)
def test_tab_completion(here, line, expected):
    asked = here.run(
        "-sc query=bash",
        env={"COMP_LINE": f"samerun {line}"},
        program=[str(Path(sys.executable).with_name("samerun"))],
    )
    assert asked.strip() == expected
