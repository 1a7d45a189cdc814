"""One short message for bad input, and the user's own traceback for their own errors."""

import os
import signal

import pytest

from tests.harness import WITHOUT_TORCH, descendants, finish, is_gone, wait_until


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("dataloader.batchsize=3", "Did you mean 'dataloader.batch_size'?"),
        ("lr=0.1", "Did you mean 'optimizer.lr'?"),
        ("+train.epocs=1", "Did you mean 'train.epochs'?"),
        ("stratgy=ddp", "Did you mean 'strategy'?"),
        ("strategy=dpp", "Did you mean 'ddp'?"),
        ("accelerator=gpus", "Did you mean 'gpu'?"),
        ("dataloader.batch_size=0", "1 or more"),
        ("dataloader.batch_size=many", "dataloader.batch_size"),
        ("dataloader.num_workers=5000", "from 0 to 64"),
        ("strategy=ddp devices=5000", "1 to 64"),
        ("strategy=none devices=2", "strategy=ddp"),
        ("strategy=fsdp exact=true compile=true", "compile=true under FSDP"),
        ("strategy.low_precision=true", "Add strategy=fsdp"),
        ("strategy=fsdp strategy.low_precision=true", "precision=bf16-mixed"),
        ("objective=val/accuracy", "goal=max"),
        ("name=../elsewhere", "inside outputs/"),
        ("name=/tmp/elsewhere", "inside outputs/"),
        ("seed=1,2", "--multirun"),
        ("-m seed=range(1000000000)", "more than 1000 jobs"),
        ("-m seed=range(40) optimizer.lr=range(40)", "more than 1000 jobs"),
        ("-m dataloader.batch_size=32,0", "1 or more"),
        ("-m optimizer=adamw,sgd optimizer.momentum=0.5", "optimizer.momentum"),
        ("hydra/launcher=slurm", "Add -m"),
        ("exact=true dataloader.micro_batch_size=auto", "the size decides the bits"),
        ("dataloader.num_workers=many", "Give a count, or auto"),
        ("dataloader.eval_batch_size=0.5", "dataloader.eval_batch_size"),
        ("train.ema=1", "between 0 and 1"),
        ("init=nowhere.pt", "does not exist"),
        ("+callbacks._target_=lab.Diary", "Give each callback a name"),
        ("mode=eval", "resume=PATH"),
        ("resume=nowhere", "does not exist"),
        ("--config-dir nowhere", "nowhere"),
        ("epochs", "key=value"),
        ("report nowhere", "does not exist"),
        ("diff . .", "not a run folder"),
    ],
)
def test_refused_before_torch_is_imported(project, command, words):
    project.refused(command, words, program=WITHOUT_TORCH)
    assert not list(project.path.glob("outputs/*")) and not (project.path / "elsewhere").exists()


def test_help_needs_no_torch(project):
    output = project.run("--help", program=WITHOUT_TORCH)
    assert "strategy: auto, ddp, fsdp, none" in output and "batch_size: 64" in output


def test_a_config_that_is_not_yaml_or_not_utf8(here):
    (here.path / "conf/model").mkdir(parents=True)
    (here.path / "conf/model/tabs.yaml").write_text("a:\n\tb: 1\n")
    (here.path / "conf/model/wide.yaml").write_text("a: 1\n", encoding="utf-16")
    here.refused("--config-dir conf model=tabs", "tabs.yaml", "line 2")
    here.refused("--config-dir conf model=wide", "UTF-8")
    (here.path / "conf/experiment").mkdir()
    for text in ("seed: 1", "defaults: [override /model: cnn]"):
        (here.path / "conf/experiment/local.yaml").write_text(text)
        here.refused("--config-dir conf experiment=local", "# @package _global_")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("-m accelerator=cpu,gpu", "sees none"),
        ("strategy=ddp nodes=2", "only 1 process"),
        ("strategy=ddp devices=5 exact=true", "4 micro-batches of at most 16, too few for 5 ranks"),
        ("-m model._target_=lab.Net,lab.Nett", "Nett"),
        ("experiment=plain strategy=ddp data.val.size=0", "data.val is empty"),
    ],
)
def test_refused_with_nothing_left_behind(project, command, words):
    project.refused(command, words)
    assert not list(project.path.glob("outputs/*"))


@pytest.mark.slow
def test_mistakes_in_the_users_config_and_code(project):
    """As jobs of one sweep, because each run by itself would import torch anew."""
    planted = {
        "data: {train: {_target_: builtins.object}}": "IterableDataset",
        "data: {train: {_target_: lab.Points, size: 0}}": "data.train is empty",
        "data: {trian: {_target_: lab.Points}}": "Did you mean 'train'?",
        "data: {train: {_target_: lab.Points}, sampler: {_target_: lab.growing, _partial_: true}}":
            "one length",
        "task: {_target_: lab.without_loss, _partial_: true}": "no `loss`",
        "task: {_target_: lab.fit}": "_partial_: true",
        "model: {_target_: lab.Net, widht: 3}": "widht",
        "model: {_target_: app.models.mlp.MLP, input_shape: from_data, outputs: 3}":
            "(inputs, targets)",
        "optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: -1}": "Invalid learning rate",
        "objective: val/mse_loss": "does not report objective=val/mse_loss",
        "dataloader: {batch_size: 99, drop_last: true}": "leaves no batch",
    }  # fmt: skip
    sound = [
        "data: {train: {_target_: lab.Points}, val: {_target_: lab.Points}}",
        "task: {_target_: lab.fit, _partial_: true}",
        "model: {_target_: lab.Net}",
        "optimizer: {_target_: torch.optim.SGD, _partial_: true}",
    ]
    (project.path / "conf/experiment").mkdir(parents=True)
    for number, line in enumerate(planted):
        kept = [other for other in sound if other.split(":")[0] != line.split(":")[0]]
        empty = [f"  - override /{other.split(':')[0]}: null" for other in sound]
        text = "\n".join(["# @package _global_", "defaults:", *empty, *kept, line])
        (project.path / f"conf/experiment/e{number}.yaml").write_text(text)
    output = project.run("--config-dir conf -m name=s experiment=glob(e*)", status=1)
    assert "Traceback" not in output
    for number, words in enumerate(planted.values()):
        error = project.result(f"s/experiment-e{number}")["error"]
        assert words in error and error.startswith("error: ") and error in output


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("task.trouble=raise:2:0", "ZeroDivisionError: planted in the task"),
        ("task.trouble=raise:2:1 strategy=fsdp", "ZeroDivisionError: planted in the task"),
        ("+data.train.fails_at=3 dataloader.num_workers=2", "KeyError: 'planted in the dataset'"),
        ("model._target_=lab.broken_model", "KeyError: 'planted in the constructor'"),
    ],
)
def test_the_users_own_error_shows_their_traceback_once(here, command, line):
    output = here.run(f"experiment=noisy name=a {command}", status=1)
    assert output.count(line) == 1 and "lab.py" in output and "hydra" not in output.lower()
    assert here.result("a")["status"] == "failed"
    assert line in (here.folder("a") / "run.log").read_text()


def test_errors_from_torch_that_a_key_can_mend_get_a_hint(here):
    output = here.run("experiment=noisy data.train.size=17", status=1)
    assert "dataloader.drop_last=true" in output
    run = "experiment=plain strategy=fsdp task._target_=lab.weight_penalty ~task.weighted"
    assert "strategy.blocks=[]" in here.run(run, status=1)
    here.run(f"{run} strategy.blocks=[]")


def test_a_loss_that_is_not_finite_names_its_step(project):
    run = "experiment=noisy name=a strategy=ddp train.log_every=50 train.checkpoint_every=2"
    output = project.run(f"{run} task.trouble=nan:6:1", status=1)
    assert "the loss is nan at step 6" in output and "Traceback" not in output
    assert project.result("a")["checkpoint"] == "step-00000004"


def test_when_one_rank_dies_the_others_end(project):
    output = project.run("experiment=noisy name=a strategy=ddp task.trouble=SIGKILL:3:1", status=1)
    assert "rank 1 was killed by SIGKILL" in output and "Traceback" not in output
    assert project.result("a")["status"] == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["none", "ddp"])
def test_no_process_outlives_a_killed_run(project, strategy):
    project.warm = False
    (project.path / "hold").touch()
    process = project.start(f"experiment=noisy name=a strategy={strategy} dataloader.num_workers=2")
    project.wait_for_step("a", 2, process)
    family = descendants(process)
    assert len(family) >= 2
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, family)), seconds=30)
    finish(process, -signal.SIGKILL)


def test_a_list_of_callbacks(here):
    here.write("conf/experiment/mine.yaml", "# @package _global_\ncallbacks: [{_target_: a.B}]")
    here.refused("--config-dir conf experiment=mine", "experiment/mine", "Give each entry a name")
