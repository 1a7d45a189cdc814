"""examples/own_loop: each script against its plain twin."""

import difflib
import re
import shutil
import sys

import pytest
import torch

from tests import samples
from tests.harness import LAB, ROOT

EXAMPLES = ROOT / "examples/own_loop"
BRIEFLY = {
    "classifier": {"epochs": 2, "batch-size": 300},
    "word_lstm": {"text": "text.txt", "epochs": 2, "width": 8, "length": 7, "batch-size": 12},
    "self_training": {"epochs": 4, "threshold": 0.5},
    "gan": {"epochs": 2, "batch-size": 400},
    "finetune": {"text": "text.txt", "model": "tiny", "epochs": 2},
}
RUN_PLAIN = """
import runpy, sys, torch, same_draws
sys.argv[:] = sys.argv[1:]
made = runpy.run_path(sys.argv[0])
names = ["model"] if "model" in made else ["generator", "critic"]
modules = torch.nn.ModuleDict({name: made[name] for name in names})
torch.save((modules["model"] if "model" in made else modules).state_dict(), "plain.pt")
"""


def prepare(project, example, dropout):
    """Copy the examples, and return this one's flags."""
    shutil.copytree(EXAMPLES, project.path, dirs_exist_ok=True)
    shutil.copy(LAB / "scripts/same_draws.py", project.path)
    project.write("text.txt", samples.TEXT)
    if example == "finetune":
        samples.write_tiny_gpt2(project.path / "tiny", dropout)
    return BRIEFLY[example] | ({"dropout": dropout} if example == "word_lstm" else {})


def command(example, flags):
    return " ".join([f"script={example}.py", *(f"+args.{k}={v}" for k, v in flags.items())])


@pytest.mark.slow
@pytest.mark.parametrize("example", BRIEFLY)
def test_it_has_the_weights_of_its_plain_twin(project, example):
    flags = prepare(project, example, dropout=0)
    words = " ".join(f"--{name} {value}" for name, value in flags.items())
    project.run(f"{example}_plain.py {words}", program=[sys.executable, "-c", RUN_PLAIN])
    # The GAN draws its noise for each micro-batch, so only a whole batch gets the twin's.
    layout = "" if example == "gan" else "strategy=ddp dataloader.micro_batch_size=5"
    project.run(f"{command(example, flags)} imports=[same_draws] {layout} name=a")
    found, expected = torch.load(project.folder("a") / "weights.pt"), project.path / "plain.pt"
    torch.testing.assert_close(found, dict(torch.load(expected)), atol=5e-5, rtol=1e-4)
    assert not project.notices("a")


@pytest.mark.slow
@pytest.mark.parametrize("example", BRIEFLY)
def test_it_has_one_hash_through_a_stop_and_on_other_ranks(project, example):
    run = f"{command(example, prepare(project, example, dropout=0.1))} exact=true"
    project.run(f"{run} name=whole")
    project.run(f"{run} name=moved strategy=fsdp train.stop_at=6")
    project.run(f"{run} name=moved strategy=ddp devices=3")
    assert project.sha("moved") == project.sha("whole")


def changed_lines(example):
    """Count the lines that are new or changed, apart from indentation and blank lines."""
    before, after = (
        [line.strip() for line in (EXAMPLES / name).read_text().splitlines() if line.strip()]
        for name in (f"{example}_plain.py", f"{example}.py")
    )
    return sum(line.startswith("+ ") for line in difflib.ndiff(before, after))


def test_the_page_counts_their_changed_lines():
    page = (ROOT / "docs/reference/own-loop.md").read_text()
    shown = dict(re.findall(r"^\| `(\w+)\.py` .* (\d+) \|$", page, re.M))
    assert shown == {example: str(changed_lines(example)) for example in BRIEFLY}
