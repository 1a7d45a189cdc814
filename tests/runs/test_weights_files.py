"""Weights files that are damaged, replaced, or from a compiled model."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import samerun
from app.core.checkpoint import weights
from app.core.checkpoint.integrity import fingerprint
from tests.harness import LAB
from tests.lab import recipes

RUN = "experiment=recipe/base train.max_steps=3"
STILL = f"{RUN} +optimizer.lr=0"


@pytest.fixture
def user(here, monkeypatch):
    monkeypatch.chdir(here.path)
    monkeypatch.syspath_prepend(LAB)
    return here


def net(seed):
    torch.manual_seed(seed)
    return recipes.net()


def damage(file):
    """Flip one bit of a tensor, which torch.load does not notice."""
    content, before = bytearray(file.read_bytes()), torch.load(file)["0.weight"]
    content[content.index(before.numpy().tobytes())] ^= 1
    file.write_bytes(content)
    assert not torch.equal(torch.load(file)["0.weight"], before)


def forget_fingerprints(folder):
    """Make the folder like one of an earlier release."""
    result = json.loads((folder / "result.json").read_text())
    del result["weights_files"]
    (folder / "result.json").write_text(json.dumps(result))


@pytest.mark.parametrize(
    ("name", "which", "fault"), [("weights.pt", "last", "replaced"), ("best.pt", "best", "damaged")]
)
def test_every_reader_refuses_a_changed_file(user, name, which, fault):
    user.run(f"{RUN} name=a")
    file = user.folder("a") / name
    if fault == "damaged":
        damage(file)
        forget_fingerprints(file.parent)
    else:
        torch.save(net(1).state_dict(), file)
    for command in (f"mode=eval resume={file}", f"{RUN} init={file}", "diff outputs/a outputs/a"):
        user.refused(command, name, fault)
    with pytest.raises(samerun.Refusal, match=fault):
        samerun.load("outputs/a").model(which)


def test_a_run_that_died_just_after_it_wrote_its_weights_still_opens(user, monkeypatch):
    user.run(f"{RUN} name=a train.stop_at=1")
    write = weights.write

    def write_and_die(path, content):
        write(path, content)
        if path.name == "weights.pt":
            raise SystemExit(137)

    with monkeypatch.context() as patch:
        patch.setattr(weights, "write", write_and_die)
        user.run(f"{RUN} name=a", status=137)
    assert weights.sha256(samerun.load("outputs/a").model().state_dict()) != user.sha("a")
    user.run("diff outputs/a outputs/a")


def test_a_file_without_crcs_loads_and_has_a_fingerprint(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        for seed in (0, 1):
            torch.save(net(seed).state_dict(), tmp_path / f"{seed}.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    torch.testing.assert_close(weights.read(tmp_path / "0.pt"), net(0).state_dict())
    assert fingerprint(tmp_path / "0.pt") != fingerprint(tmp_path / "1.pt")


@pytest.mark.parametrize("file", ["start.pt", "start.safetensors"])
def test_repeating_a_run_says_that_its_initial_weights_have_changed(user, file):
    save = safetensors.torch.save_file if "safe" in file else torch.save
    run, notice = f"{RUN} init={file} name=a", f"{file} has changed since this run started"
    save(net(1).state_dict(), file)
    user.run(f"{run} train.stop_at=1")
    save(net(1).state_dict(), f"again-{file}")
    shutil.move(f"again-{file}", file)
    assert "has changed" not in user.run(f"{run} train.stop_at=1")
    save(net(2).state_dict(), file)
    assert notice in user.run(run) and notice in " ".join(user.result("a")["notices"])
    assert notice in user.run(run)  # which has finished by now
    (user.path / file).unlink()
    assert "has changed" not in user.run(run)


@pytest.mark.slow
def test_a_sweep_says_so_too_and_does_not_average_over_two_starts(user, capsys):
    for seeds in ("0", "0,1"):
        torch.save(net(len(seeds)).state_dict(), "start.pt")
        samerun.sweep(
            *RUN.split(), f"seed={seeds}", "init=start.pt", "name=s", config_dir=LAB / "conf"
        )
    output = capsys.readouterr().out
    assert output.count("start.pt has changed since 1 job started from it") == 1
    assert "(the weights in init=start.pt), so they are not averaged" in output


@pytest.mark.parametrize("prefix", ["_orig_mod.", "net._orig_mod."])
def test_the_weights_of_a_compiled_model_load(user, prefix):
    expected = dict(net(1).state_dict())
    stored = {prefix + name: tensor for name, tensor in expected.items()}
    torch.save({"state_dict": stored} if "net" in prefix else stored, "start.pt")
    output = user.run(f"{STILL} init=start.pt init_skip=[2.bias] name=a")
    expected["2.bias"] = net(0).state_dict()["2.bias"]
    torch.testing.assert_close(
        torch.load(user.folder("a") / "weights.pt"), expected, atol=0, rtol=0
    )
    assert "loaded 3 of 4" in output


COMPILING = """
import lightning, recipes, torch

class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = recipes.net()

    def setup(self, stage):
        if stage == "fit":  # `disable` wraps the net as `compile` does, without the wait
            self.net = torch._dynamo.disable(self.net)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def predict_step(self, batch):
        return {"y": self.net(batch[0])[:, 0]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(recipes.points(), 8)

    predict_dataloader = train_dataloader
"""


def test_a_module_that_compiles_its_own_net(user):
    import pyarrow.parquet

    user.write("compiling.py", COMPILING)
    torch.save({f"net.{k}": v for k, v in net(1).state_dict().items()}, "start.pt")
    keys = {"model": {"_target_": "compiling.Lit"}, "init": "start.pt"}
    run = samerun.run("task=lightning", "data=from_model", "train.max_steps=1", **keys)
    stored = torch.load(run.folder / "weights.pt")
    assert "net._orig_mod.0.weight" in stored

    reference, (inputs, labels) = net(1), recipes.points()[:]
    torch.nn.functional.cross_entropy(reference(inputs[:8]), labels[:8]).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    expected = reference(inputs)[:, 0]
    torch.testing.assert_close(run.model().net(inputs)[:, 0], expected)
    table = samerun.run(mode="predict", resume=run).folder / "predictions.parquet"
    torch.testing.assert_close(
        torch.tensor(pyarrow.parquet.read_table(table)["y"].to_pylist()), expected
    )
