"""diff --explain names the step and the place of changes that are planted in a user's code."""

import pytest

from tests.harness import LAB, files_of

pytestmark = pytest.mark.slow

CODE = """
import torch
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 8), nn.LayerNorm(8, eps=1e-5)
        self.activation, self.dropout = nn.GELU(), nn.Dropout(0.1)
        self.second, self.batch_norm = nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=0.1)
        self.head = nn.Linear(8, 3)

    def forward(self, inputs):
        hidden = self.dropout(self.activation(self.norm(self.first(inputs))))
        return self.head(hidden + functional.relu(self.batch_norm(self.second(hidden))))


class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return 64

    def __getitem__(self, index):
        label = self.rows[index, :3].argmax()
        return self.rows[index] + 0.1 * torch.randn(6), label


def task(model, batch, progress):
    loss = functional.cross_entropy(model(batch[0]), batch[1])
    return loss


def optimizer(parameters):
    weights = [each for each in parameters if each.ndim > 1]
    biases = [each for each in parameters if each.ndim == 1]
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0}]
    return torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.999), weight_decay=0.1)


def schedule(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [7], gamma=0.1)
"""
CONFIG = """
# @package _global_
defaults: [{override /model: null}, {override /data: null}, {override /task: null},
           {override /optimizer: null}, {override /scheduler: null}]
model: {_target_: mine.Net}
data: {train: {_target_: mine.Points}}
task: {_target_: mine.task, _partial_: true}
optimizer: {_target_: mine.optimizer, _partial_: true}
scheduler: {_target_: mine.schedule, _partial_: true}
dataloader: {batch_size: 16}
train: {epochs: 4, log_every: 5, scheduler_interval: step}
"""
RUN = "--config-dir conf experiment=mine"
# Each has the old text, the new text, the first step that differs, and what differs first in it.
PLANTED = [
    ("eps=1e-5", "eps=1e-6", 1, "the output of norm"),
    ("nn.GELU()", "nn.SiLU()", 1, "the output of activation"),
    ("nn.GELU()", "nn.GELU('tanh')", 1, "the output of activation"),
    ("functional.relu", "functional.leaky_relu", 1, "the input of head"),
    ("Dropout(0.1)", "Dropout(0.15)", 1, "the output of dropout"),
    ("self.second(hidden)", "self.second(hidden.detach())", 1, "the gradient of norm."),
    ("self.first(inputs)", "self.first(inputs).detach()", 1, "the gradient of first."),
    ("0.1 * torch.randn(6)", "0.1 * torch.rand(6)", 1, "the batch"),
    ("(6), label", "(6), (label + (index == 9)) % 3", None, "the batch (tensor 2)"),
    ('"weight_decay": 0}', '"weight_decay": 0.1}', 1, "the update of first.bias"),
    ("[7]", "[8]", 8, "the learning rate"),
    ("gamma=0.1", "gamma=0.2", 8, "the learning rate"),
    ("batch[1])", "batch[1], label_smoothing=0.01)", 1, "the loss"),
    ("momentum=0.1", "momentum=0.2", 1, "the update of batch_norm.running_mean"),
    ("weight_decay=0.1", "weight_decay=0.1, eps=1e-6", 1, "the update of first.weight"),
    ("return loss", "return loss * (1.01 if progress.step == 12 else 1)", 13, "the loss"),
    (
        "model(batch[0])",
        "model(batch[0].clamp(-9, 9 if progress.epoch < 2 else 1))",
        9,
        "the input",
    ),
    (
        "nn.Linear(8, 3)",
        "nn.Linear(8, 3); nn.init.zeros_(self.head.bias)",
        0,
        "the value of head.b",
    ),
    ("self.head(hidden +", "self.head(0.5 * hidden +", 1, "the input of head"),
    (
        "nn.Linear(8, 3)",
        "nn.Linear(8, 3); self.second.requires_grad_(False)",
        1,
        "the gradient of s",
    ),
]


@pytest.fixture(scope="module")
def original(shared):
    shared.in_process = True
    shared.write("conf/experiment/mine.yaml", CONFIG.lstrip())
    shared.write("mine.py", CODE)
    shared.run(f"{RUN} name=original")
    return shared


def step_that_reads_sample_9(project):
    """Ask mode=replay, which lists a step's samples."""
    for step in range(1, 5):
        project.run(f"mode=replay resume=outputs/original code=stored replay.step={step} name=r")
        if " 9," in (project.folder("r") / "replay.json").read_text().partition("]")[0] + ",":
            return step


@pytest.mark.parametrize("number", range(len(PLANTED)))
def test_a_planted_change(original, number):
    old, new, step, place = PLANTED[number]
    assert CODE.count(old) == 1
    original.write("mine.py", CODE.replace(old, new) + "#" * number)
    original.run(f"{RUN} name=changed{number}")
    original.write("mine.py", "raise ImportError('only the stored code may run')")
    step = step_that_reads_sample_9(original) if step is None else step
    output = original.run(f"diff outputs/original outputs/changed{number} --explain", status=1)
    assert f"first differ {f'at step {step}' if step else 'before their first step'}." in output
    assert f"The first thing that differs is {place}" in output, output
    assert "Rounding explains" not in output and "note:" not in output


def test_rounding_between_plain_torch_and_ddp_and_no_run_is_changed(project):
    project.run("experiment=parts name=one optimizer._target_=parts.adam")
    project.run("experiment=parts name=two optimizer._target_=parts.adam strategy=ddp")
    before = files_of(project.path / "outputs")
    output = project.run("diff outputs/one outputs/two --explain", status=1)
    assert "Rounding explains the difference: they add up a batch in different parts" in output
    assert files_of(project.path / "outputs") == before


def test_batch_norm_in_other_micro_batches_is_no_rounding(here):
    run = "experiment=norms batch_norm=micro_batch dataloader.batch_size=12"
    here.run(f"{run} name=one")
    here.run(f"{run} name=two dataloader.micro_batch_size=6")
    output = here.run("diff outputs/one outputs/two --explain", status=1)
    assert "differs is the output of first.1," in output and "Rounding cannot explain" in output


def test_it_starts_from_a_checkpoint_of_both_and_follows_a_branch(here):
    run = "experiment=parts scheduler=constant train.epochs=5 train.keep_every=3"
    here.run(f"{run} name=one")
    here.run("resume=outputs/one/checkpoints/step-00000009 name=two train.clip_norm=0.001")
    output = here.run("diff outputs/one outputs/two --explain", status=1)
    assert "from step 9 to step 11" in output and "first differ at step 10" in output
    assert "differs is the update of" in output


def test_a_script(project):
    source = (LAB / "scripts/with_norms.py").read_text()
    for name, text in {"one": source, "two": source.replace("lr=0.02", "lr=0.03")}.items():
        project.write("train.py", text)
        project.run(f"script=train.py name={name}")
    output = project.run("diff outputs/one outputs/two --explain", status=1)
    assert "the learning rate, which is 0.02 in A and 0.03 in B" in output
