"""The shipped experiments and the pretrained example, on small data."""

import math
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional

from app.models.gpt import GPT
from app.models.lstm import BasinEnsemble, BasinLSTM
from app.models.resnet import ResNet18
from app.tasks.streamflow import Streamflow
from tests import samples
from tests.harness import ROOT, board_of

# Each strategy and each precision. The experiment's own is under `auto`, and is the reference.
LAYOUTS = [
    "strategy=auto precision=32-true,tf32,16-mixed,bf16-mixed",
    "strategy=ddp,fsdp precision=32-true,16-mixed,bf16-mixed",
]


@pytest.fixture(scope="module")
def small(shared):
    return samples.write_workloads(shared.path / "data")


def test_every_shipped_experiment_is_tested(small):
    assert {path.stem for path in (ROOT / "conf/experiment").iterdir()} == {*small, "fashion"}


def test_an_ensembles_members_learn_by_themselves_and_are_scored_together(shared, small):
    shared.run(f"experiment=runoff_ensemble {small['runoff_ensemble']} train.max_steps=2 name=mean")
    assert math.isfinite(shared.result("mean")["metrics"]["val/nse_mean"])
    model = BasinEnsemble(members=2, features=5, basins=1, hidden=4, dropout=0)
    batch = {"weather": torch.rand(3, 10, 5), "basin": torch.zeros(3, dtype=torch.long)}
    batch |= dict.fromkeys(["flow", "flow_mean", "flow_spread", "gauge", "day"], torch.ones(3))
    alone = [Streamflow()(member, batch) for member in model.members]
    expected = (alone[0]["loss"] + alone[1]["loss"]) / 2
    torch.testing.assert_close(Streamflow()(model, batch)["loss"], expected)
    expected = (alone[0]["outputs"]["simulated"] + alone[1]["outputs"]["simulated"]) / 2
    torch.testing.assert_close(Streamflow()(model.eval(), batch)["outputs"]["simulated"], expected)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["runoff", "shakespeare", "images"])
def test_every_strategy_and_precision(shared, small, experiment):
    run = f"-m experiment={experiment} {small[experiment]} name={experiment} train.max_steps=2"
    sizes = "dataloader.batch_size=6 dataloader.micro_batch_size=3 dataloader.eval_batch_size=32"
    for layouts in LAYOUTS:
        shared.run(f"{run} {layouts} {sizes}")
    jobs = shared.jobs(experiment)
    expected = jobs["precision-32-true"]["metrics"]["val/loss"]
    assert len(jobs) == 10
    for name, result in jobs.items():
        tolerance = 0.05 if "mixed" in name else 1e-3
        assert result["metrics"]["val/loss"] == pytest.approx(expected, rel=tolerance), name


def test_the_language_models_loss_is_over_every_character_and_it_writes(shared, small):
    shared.run(f"experiment=shakespeare_large {small['shakespeare']} name=large train.max_steps=2")
    text = samples.TEXT.rstrip() + "\n"
    alphabet = sorted(set(text))
    tokens = torch.tensor([alphabet.index(letter) for letter in text[int(0.9 * len(text)) :]])
    model = GPT(len(alphabet), 8, layers=2, heads=6, width=12).eval()
    model.load_state_dict(torch.load(shared.folder("large") / "weights.pt"))
    logits = torch.cat([model(window[None])[0] for window in tokens[:-1].split(8)])
    expected = functional.cross_entropy(logits, tokens[1:]).item()
    assert (len(tokens) - 1) % 8 and shared.result("large")["metrics"]["val/loss"] == pytest.approx(
        expected
    )
    assert "sample/text_summary" in board_of(shared.folder("large")).Tags()["tensors"]


def test_the_gpt_cannot_see_ahead():
    model, tokens = GPT(5, 6), torch.tensor([[0, 1, 2, 3, 4, 0], [0, 1, 2, 0, 0, 1]])
    a, b = model(tokens)
    assert torch.allclose(a[:3], b[:3], atol=1e-6) and not torch.allclose(a[3], b[3])


def test_the_resnet_has_the_published_number_of_parameters():
    assert sum(parameter.numel() for parameter in ResNet18(1000).parameters()) == 11_689_512


@pytest.mark.slow
def test_nse_is_over_each_basins_observed_days(shared, small, tmp_path):
    shared.run(f"experiment=runoff {small['runoff']} name=nse train.max_steps=20 strategy=ddp")
    written = samples.write_camels(tmp_path)
    model = BasinLSTM(5, 2, hidden=4).eval()
    model.load_state_dict(torch.load(shared.folder("nse") / "weights.pt"))
    training, testing = slice(31, 91), range(111, 142)  # in days since the files begin
    seen = np.concatenate([weather[training] for weather, _ in written.values()])
    scores = {}
    for number, (basin, (weather, flow)) in enumerate(written.items()):
        days = [day for day in testing if not np.isnan(flow[day])]
        windows = np.stack(
            [(weather[day - 9 : day + 1] - seen.mean(0)) / seen.std(0) for day in days]
        )
        output = (
            model(torch.tensor(windows).float(), torch.full([len(days)], number)).detach().numpy()
        )
        simulated = (np.nanmean(flow[training]) + np.nanstd(flow[training]) * output).clip(0)
        scores[f"test/nse_{basin}"] = 1 - ((simulated - flow[days]) ** 2).mean() / flow[days].var()
    scores["test/nse_mean"] = scores["test/nse_median"] = np.mean(list(scores.values()))
    metrics = shared.result("nse")["metrics"]
    assert {name: metrics[name] for name in scores} == pytest.approx(scores, abs=1e-4)
    assert "test/hydrograph" in board_of(shared.folder("nse")).Tags()["images"]


def test_a_damaged_image_is_named_from_a_worker(project, small):
    damaged = samples.write_images(project.path / "data/images") / "cats/3.png"
    damaged.write_bytes(damaged.read_bytes()[:200])
    project.refused(f"experiment=images {small['images']}", "cats/3.png is damaged")


def test_channels_last_is_refused_where_the_cpus_kernel_is_faulty(shared, small):
    run = f"experiment=images {small['images']} model.width=4 train.max_steps=1"
    shared.refused(run, "layer2.0.downsample.0", "channels_last=false")
    shared.run(f"{run} channels_last=false")


@pytest.mark.slow
def test_the_pretrained_example(project):
    """On a tiny model of distilgpt2's class, so that no download is needed."""
    shutil.copytree(ROOT / "examples/pretrained", project.path, dirs_exist_ok=True)
    project.write("text.txt", samples.TEXT)
    stock, tokenizer = samples.write_tiny_gpt2(project.path / "tiny")
    before = {name: tensor.clone() for name, tensor in stock.state_dict().items()}

    run = (
        "--config-dir conf -m experiment=distilgpt2 model.name=tiny data.root=text.txt name=s "
        "data.length=16 data.val_fraction=0.1 train.max_steps=3 dataloader.micro_batch_size=3"
    )
    project.run(f"{run} strategy=auto,ddp precision=32-true")
    project.run(f"{run} strategy=fsdp precision=bf16-mixed")
    losses = []
    for name, result in project.jobs("s").items():
        stock.load_state_dict(weights := torch.load(project.folder("s") / name / "weights.pt"))
        changed = {key for key in before if not torch.equal(before[key], weights[key])}
        assert changed == {key for key in before if ".h." in key or "ln_f" in key}
        losses.append(result["metrics"]["val/loss"])

    pieces = []
    for paragraph in samples.TEXT.strip().split("\n\n"):
        tokens = [0, *tokenizer(paragraph)["input_ids"], 0]
        pieces += [torch.tensor([tokens[at : at + 17]]) for at in range(0, len(tokens) - 1, 16)]
    held = pieces[int(0.9 * len(pieces)) :]
    sums = [stock.eval()(piece, labels=piece).loss.item() * (piece.numel() - 1) for piece in held]
    expected = sum(sums) / sum(piece.numel() - 1 for piece in held)
    assert losses[1:] == pytest.approx([expected] * 2) and losses[0] == pytest.approx(
        expected, rel=0.01
    )
