"""What `export` writes gives the run's predictions, in a process that cannot import samerun."""

import sys

import pytest
import torch

pytestmark = pytest.mark.slow

MODELS = """
import torch
from torch import nn

TOKENS = torch.arange(24).view(4, 6) % 11


def tokens():
    return torch.utils.data.TensorDataset(TOKENS)


def task(model, batch):
    logits = predict(model, batch[0])
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch[0].roll(1).flatten())


def predict(model, tokens=TOKENS):
    output = model(tokens)
    return getattr(output, "logits", output)


def tied():
    model = nn.Sequential(nn.Embedding(11, 8), nn.Tanh(), nn.Linear(8, 11))
    model[2].weight = model[0].weight
    return model


def gpt():
    import transformers

    config = transformers.GPT2Config(vocab_size=11, n_positions=6, n_embd=8, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def lora():
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained("gpt")
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["c_attn"]))


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale = gpt(), nn.Parameter(torch.ones(1))

    def forward(self, tokens):
        return self.body(tokens).logits * self.scale
"""
RUN = (
    "experiment=parts task._target_=mine.task data.train._target_=mine.tokens ~data.sampler "
    "~data.val objective=train/loss"
)
LOADING = """
import sys
sys.modules["app"] = sys.modules["samerun"] = None
import lit, mine, peft, safetensors.torch, torch, transformers

def filled(weights):
    model = mine.tied()
    model.load_state_dict(weights)
    return model

gpt = lambda: transformers.AutoModelForCausalLM.from_pretrained("gpt")
models = {
    "tied.safetensors": filled(safetensors.torch.load_file("tied.safetensors")),
    "tied.pt": filled(torch.load("tied.pt")),
    "gpt": gpt(),
    "lora-0.1": peft.PeftModel.from_pretrained(gpt(), "lora-0.1"),
}
found = {name: mine.predict(model.eval()).detach() for name, model in models.items()}
module = lit.Plain.load_from_checkpoint("lit.ckpt")
assert module.hparams.form == "lambda"
torch.save(found | {"lit.ckpt": module(torch.ones(2, 6)).detach()}, "found.pt")
"""
EXPECTING = """
import mine, samerun, torch

def of(name, weights="last"):
    return mine.predict(samerun.load(f"outputs/{name}").model(weights)).detach()

module = samerun.load("outputs/lit").model()
expected = {"tied.safetensors": of("tied"), "tied.pt": of("tied"), "gpt": of("gpt")}
expected |= {"lora-0.1": of("lora"), "lit.ckpt": module(torch.ones(2, 6)).detach()}
torch.save(expected, "expected.pt")
"""


@pytest.fixture
def mine(here):
    here.write("mine.py", MODELS)
    return here


def test_every_form_loads_without_samerun(mine):
    for model, files in {
        "tied": ["tied.safetensors", "tied.pt"],
        "gpt": ["gpt"],
        "lora": ["lora-0.1"],
    }.items():
        mine.run(f"{RUN} model._target_=mine.{model} name={model}")
        for file in files:
            assert f"of step 2, to {file}" in mine.run(f"export outputs/{model} {file}")
    mine.run("experiment=lit +model.form=lambda name=lit")
    mine.run("export outputs/lit lit.ckpt")
    assert not list(mine.path.glob("lora-0.1/model*")) and not list(mine.path.glob(".export*"))

    mine.refused("export outputs/gpt lora-0.1 --force", "would not replace", "adapter_config.json")

    mine.write("expecting.py", EXPECTING)
    mine.write("loading.py", LOADING)
    for script in ("expecting.py", "loading.py"):
        mine.run(script, program=[sys.executable])
    found, expected = (torch.load(mine.path / name) for name in ("found.pt", "expected.pt"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert not torch.equal(found["gpt"], found["lora-0.1"])


def test_the_part_of_a_model_that_has_save_pretrained(mine):
    mine.run(f"{RUN} model._target_=mine.Holder name=a")
    assert "holds the part body, and not scale" in mine.run("export outputs/a body")
    assert (mine.path / "body/config.json").exists()


def test_the_best_weights_and_bad_input(here):
    here.run("experiment=parts name=a objective=val/loss goal=max")
    assert here.result("a")["best"]["step"] == 3
    assert "best weights, of step 3" in here.run("export outputs/a new/best.pt --best")
    assert (here.path / "new/best.pt").read_bytes() == (here.folder("a") / "best.pt").read_bytes()
    here.refused("export outputs/a new/best.pt", "exists already", "--force")
    here.run("export outputs/a new/best.pt --force")
    here.refused("export outputs/a outputs/a/best.pt --force", "the run's own")
    here.refused("export outputs/a a.ckpt", "LightningModule")
    here.refused("export outputs/a folder", "save_pretrained")
    here.refused("export outputs/a a.onnx", "cannot write .onnx")
    here.refused("export outputs/b a.pt", "not a run folder")
    here.refused("export outputs/a", "FILE")
    assert {path.name for path in here.path.iterdir()} == {"outputs", "new"}


def test_weights_from_before_a_failed_attempt_are_not_called_the_last(here):
    here.write("failing.py", "class Fails:\n    def on_step(self, run):\n        1 / 0\n")
    here.run("experiment=parts name=a train.stop_at=2")
    here.run("experiment=parts name=a +callbacks.fails._target_=failing.Fails", status=1)
    here.refused("export outputs/a a.pt", "ended without saving")
