"""`init` from torch's, safetensors' and Lightning's files, and `init_skip`."""

import argparse
import functools
from pathlib import Path

import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf

from tests.lab import recipes

STILL = "experiment=recipe/base +optimizer.lr=0 name=a"


def trained(outputs=3):
    torch.manual_seed(7)
    return dict(recipes.net(outputs).state_dict())


def ended_with(project):
    return torch.load(project.folder("a") / "weights.pt")


@pytest.mark.parametrize("layout", ["", pytest.param("strategy=fsdp", marks=pytest.mark.slow)])
@pytest.mark.parametrize("file", ["old.pt", "old.safetensors"])
def test_a_new_head_is_left_as_built(here, file, layout):
    stored = trained(outputs=9) | {"extra.weight": torch.ones(1)}
    (safetensors.torch.save_file if "safe" in file else torch.save)(stored, here.path / file)
    here.refused(f"{STILL} init={file}", "extra.weight", "init_skip")
    here.refused(f"{STILL} init={file} init_skip=[extra.*]", "2.weight has shape [9, 5]")
    output = here.run(f"{STILL} init={file} init_skip=[2.*,extra.*] {layout}")
    torch.manual_seed(0)
    expected = dict(recipes.net().state_dict()) | {k: stored[k] for k in ("0.weight", "0.bias")}
    torch.testing.assert_close(ended_with(here), expected, atol=0, rtol=0)
    assert "loaded 2 of 4 tensors; left 2.weight, 2.bias as built; did not use" in output


@pytest.mark.parametrize("key", ["model", "model_state_dict"])
def test_the_weights_within_a_scripts_checkpoint(here, key):
    torch.save({key: trained(), "optimizer": {}, "epoch": 3}, here.path / "old.pt")
    assert f"(its {key})" in here.run(f"{STILL} init=old.pt")
    torch.testing.assert_close(ended_with(here), trained(), atol=0, rtol=0)


def test_bad_input_is_refused(here):
    torch.save(trained(), here.path / "old.pt")
    here.refused(f"{STILL} init=old.pt init_skip=[head.*]", "'head.*' matches none", "0.*")
    here.refused(f"{STILL} init_skip=[2.*]", "init=PATH")
    for file in ("cut.safetensors", "cut.ckpt"):
        here.write(file, "version https://git-lfs.github.com/spec/v1\n")
        here.refused(f"{STILL} init={file}", file)


def test_a_tied_tensor_may_be_stored_once_but_not_skipped_once(here):
    model = recipes.tied()
    safetensors.torch.save_model(model, here.path / "old.safetensors")
    run = f"{STILL} model._target_=recipes.tied init=old.safetensors"
    here.refused(f"{run} init_skip=[1.*]", "are one tensor")
    here.run(run)
    torch.testing.assert_close(ended_with(here), dict(model.state_dict()))


@pytest.mark.slow
def test_a_checkpoint_of_lightnings_trainer_with_any_hyperparameters(here):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, make, settings, flags, root):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.net = recipes.net()

        def training_step(self, batch):
            return recipes.classify(self.net, batch)

        def configure_optimizers(self):
            return self.hparams.make(self.parameters())

    settings = OmegaConf.create({"widths": [1, 2], "inner": {"name": "a"}})
    module = Module(functools.partial(torch.optim.Adam), settings, argparse.Namespace(a=1), Path())
    trainer = lightning.Trainer(max_steps=2, barebones=True, accelerator="cpu")
    trainer.fit(module, torch.utils.data.DataLoader(recipes.points(), 8))
    trainer.save_checkpoint(here.path / "last.ckpt", weights_only=False)
    assert "under net.*" in here.run(f"{STILL} init=last.ckpt")
    torch.testing.assert_close(ended_with(here), dict(module.net.state_dict()), atol=0, rtol=0)


class Touches:
    def __reduce__(self):
        return open, ("touched", "w")


def test_code_in_a_checkpoint_is_not_run(here):
    torch.save({"state_dict": trained(), "hyper_parameters": Touches()}, here.path / "last.ckpt")
    here.run(f"{STILL} init=last.ckpt")
    torch.testing.assert_close(ended_with(here), trained())
    assert not (here.path / "touched").exists()


def test_a_tensor_outside_the_attribute_does_not_replace_one_within(here):
    stored = {f"net.{name}": tensor for name, tensor in trained().items()}
    torch.save({"state_dict": stored | {"2.bias": torch.ones(3)}}, here.path / "old.ckpt")
    here.run(f"{STILL} init=old.ckpt")
    torch.testing.assert_close(ended_with(here), trained(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("old_prefix", "renaming"),
    [("encoder.", "{encoder:.}"), ("a.b.", "{a.b.0:0,a.b.2:2,a:unused}"), ("", "{0:0,2:2}")],
)
def test_init_rename(here, old_prefix, renaming):
    stored = {old_prefix + name: tensor for name, tensor in trained().items()}
    torch.save({"state_dict": stored | {"a.extra": torch.ones(1)}}, here.path / "old.pt")
    here.run(f"{STILL} init=old.pt 'init_rename={renaming}' 'init_skip=[*.extra]'")
    torch.testing.assert_close(ended_with(here), trained(), atol=0, rtol=0)


def test_a_bare_encoder_becomes_a_part_of_the_model(here):
    torch.save(torch.nn.Linear(6, 5).state_dict(), here.path / "old.pt")
    run = f"{STILL} init=old.pt init_skip=[2.*]"
    here.run(f"{run} init_rename={{.:0}}")
    assert torch.equal(ended_with(here)["0.weight"], torch.load(here.path / "old.pt")["weight"])
    run = run.replace("name=a", "name=b")
    here.refused(f"{run} init_rename={{weigh:0}}", "begins with 'weigh'", "Did you mean 'weight'")
    here.refused(f"{run} init_rename={{weight:bias}}", "both weight and bias")
    here.refused(f"{run} init_rename=[a,b]", "old and new names")
