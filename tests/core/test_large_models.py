"""FSDP with exact=true, replicas and low precision; recompute; a model that is built once."""

import pytest
import torch

from app.core.fingerprints import Fingerprint, digest
from app.safeguards.sketches import Sketch
from tests.by_hand import stopped_after
from tests.harness import metrics_of
from tests.lab import large
from tests.reference import assert_matches_reference

DECODER = "experiment=noisy model=null +model._target_=large.Decoder ~model.dropout ~model.norm"
WIDE = f"{DECODER.replace('Decoder', 'Wide')} optimizer.lr=0.0001 train.max_steps=2"


def outcome(project, name):
    return project.sha(name), metrics_of(project.folder(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "layouts"),
    [
        ("", ["devices=2", "devices=4 strategy.replicas=2"]),
        ("precision=bf16-mixed optimizer=sgd", ["devices=3 strategy.recompute=true"]),
        ("precision=16-mixed imports=[small_scale] +optimizer.fused=false", ["devices=4"]),
    ],
)
def test_exact_fsdp_has_the_bits_of_plain_torch(here, settings, layouts):
    """In batches of seven micro-batches and a last one of five, with clipping and an EMA."""
    run = f"{DECODER} exact=true dataloader.batch_size=21 dataloader.micro_batch_size=3 {settings}"
    run += " data.train.size=57 train.max_steps=4 train.ema=0.9 train.clip_norm=0.1"
    here.run(f"{run} name=plain")
    for layout in layouts[1:]:
        here.run(f"{run} name=a strategy=fsdp {layout} {stopped_after(2)}", status=143)
    here.run(f"{run} name=a strategy=fsdp {layouts[0]}")
    assert outcome(here, "a") == outcome(here, "plain")


# As another version of torch might: FSDP lays out one block's gradients in another order.
OTHER_LAYOUT = """
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives
copy_in = collectives.foreach_reduce_scatter_copy_in
def copy_in_vectors_first(gradients, *arguments):
    is_of_the_root = any(len(gradient) == 3 for gradient in gradients)
    copy_in(gradients if is_of_the_root else sorted(gradients, key=lambda g: g.ndim), *arguments)
collectives.foreach_reduce_scatter_copy_in = copy_in_vectors_first
"""


def test_exact_fsdp_stops_in_its_first_step_if_fsdp_gives_another_gradient(project):
    project.write("other_layout.py", OTHER_LAYOUT)
    run = f"{DECODER} exact=true strategy=fsdp imports=[other_layout] name=a"
    project.refused(run, torch.__version__, "differs from plain torch's")
    assert not metrics_of(project.folder("a"))
    zero_head = run.replace("Decoder", "DecoderWithZeroHead")
    project.refused(zero_head, "differs from plain torch's")


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
@pytest.mark.parametrize("tolerance", [0, 1e-4, 5e-2])
def test_sketches_tell_other_numbers_beside_a_mask(mask, tolerance):
    first, second = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    first[:, 32:] = second[:, 32:] = mask
    assert Sketch(first).is_close_to(Sketch(first.clone()), tolerance)
    assert not Sketch(first).is_close_to(Sketch(second), tolerance)
    rounded = first.nextafter(torch.zeros(()))
    assert Sketch(first).is_close_to(Sketch(rounded), tolerance) == (tolerance > 0)


@pytest.mark.slow
def test_an_optimizer_that_mixes_rows_is_refused_there(project):
    optimizer = "optimizer=null '+optimizer={_target_: torch.optim.Adafactor, _partial_: true}'"
    project.refused(f"{optimizer} exact=true strategy=fsdp", "Adafactor updates a slice of rows")


@pytest.mark.slow
def test_replicas_give_the_gradient_of_the_whole_batch(project):
    layout = "strategy=fsdp devices=4 strategy.replicas=2 dataloader.micro_batch_size=2"
    project.run(f"experiment=plain task.weighted=true name=a {layout}")
    assert_matches_reference(project.folder("a"), project.result("a"), weighted=True)
    files = (project.folder("a") / "checkpoints/step-00000009").glob("shard-*")
    assert sorted(path.name for path in files) == ["shard-0.pt", "shard-1.pt"]


@pytest.mark.slow
def test_low_precision_only_rounds(here):
    run = f"{DECODER} precision=bf16-mixed optimizer=sgd dataloader.micro_batch_size=8"
    here.run(f"{run} train.max_steps=3 name=plain")
    here.run(f"{run} train.max_steps=3 name=low strategy=fsdp strategy.low_precision=true")
    plain, low = (torch.load(here.folder(name) / "weights.pt") for name in ("plain", "low"))
    torch.testing.assert_close(low, plain, atol=0.03, rtol=0)
    assert here.sha("low") != here.sha("plain")


@pytest.mark.slow
def test_low_precision_keeps_no_copy_of_the_model_for_backward(here):
    run = f"{WIDE} strategy=fsdp precision=bf16-mixed train.max_steps=1"
    run += " dataloader.batch_size=4 +callbacks.peak._target_=allocations.Peak"
    here.run(f"{run} name=usual")
    here.run(f"{run} name=low strategy.low_precision=true")
    usual, low = (metrics_of(here.folder(name))[0]["kept"] for name in ("usual", "low"))
    half_block = 2 * 1024**2
    assert low < 2 * half_block and usual > 6 * half_block


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_fingerprints_tell_a_halved_or_negated_weight(dtype):
    weight = torch.rand(2048, 1024, generator=torch.Generator().manual_seed(0)).to(dtype)
    for of in (Fingerprint, digest):
        assert len({repr(of(each)) for each in (weight, weight.clone(), weight / 2, -weight)}) == 3
        odd = [weight[:0], weight[:, :0], weight[0, 0], weight[:3, ::2], weight[:2].to_sparse()]
        assert [of(each) for each in odd] == [of(each.clone()) for each in odd]


def test_recompute_keeps_the_bits(here):
    here.run(f"{DECODER} name=plain")
    here.run(f"{DECODER} name=again strategy.recompute=true")
    assert outcome(here, "again") == outcome(here, "plain")


def test_recompute_says_where_it_cannot_work(here):
    unrepeatable = DECODER.replace("Decoder", "Unrepeatable")
    here.refused(f"{unrepeatable} strategy.recompute=true", "model.0 gives different outputs")
    tallied = DECODER.replace("Decoder", "Tallied")
    here.refused(f"{tallied} strategy.recompute=true", "changes model.0.load in place")
    assert "saves nothing" in here.run("strategy.recompute=true train.max_steps=1")


@pytest.mark.slow
@pytest.mark.parametrize("keeps_a_draw", [False, True])
def test_a_node_builds_the_model_once_unless_that_would_change_it(here, keeps_a_draw, monkeypatch):
    run = f"{WIDE} +model.keeps_a_draw={keeps_a_draw} optimizer.lr=0 train.max_steps=1"
    here.write(
        "conda.py", "import os\nvars(os).pop('memfd_create', None)"
    )  # as its Python is built
    output = here.run(f"{run} name=a strategy=fsdp imports=[conda]")
    real = sorted(note["rank"] for note in here.notes("built") if note["is_real"])
    assert real == ([0, 0, 1] if keeps_a_draw else [0])
    assert ("each rank builds the whole model" in output) == keeps_a_draw
    monkeypatch.chdir(here.path)
    torch.manual_seed(0)
    expected = dict(large.Wide().state_dict())
    torch.testing.assert_close(torch.load("outputs/a/weights.pt"), expected, atol=0, rtol=0)
