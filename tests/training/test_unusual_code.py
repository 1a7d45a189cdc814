"""Correct code that a weak hash, or a guess from a name or a type, would get wrong."""

import importlib
from collections import OrderedDict, deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from app.config.schema import Config
from app.core.distributed.base import Runtime
from app.core.distributed.placement import Placement
from app.core.distributed.ranks import Ranks
from app.core.fingerprints import Fingerprint
from app.core.optional_methods import is_lightning_module
from app.training.model.object_states import ObjectStates
from app.training.model.recompute import recompute_blocks
from app.training.optim.optimizer import _needs_closure
from tests.by_hand import stopped_after
from tests.harness import LAB
from tests.lab import recipes

BASE = "experiment=recipe/base"
FUSED_SGD = "optimizer._target_=torch.optim.SGD +optimizer.lr=0.1 +optimizer.momentum=0.9"


@pytest.fixture
def by_hand(monkeypatch):
    """A function that trains a model of unusual.py in a plain loop, and returns it."""
    monkeypatch.syspath_prepend(LAB)

    def train(name):
        torch.manual_seed(0)
        model = getattr(importlib.import_module("unusual"), name)()
        optimizer = recipes.sgd(model.parameters())
        for batch in recipes.batches():
            recipes.descend(optimizer, recipes.classify(model, batch)["loss"])
        return model

    return train


def assert_weights(folder, model, tolerance=1e-5):
    found = torch.load(folder / "weights.pt")
    torch.testing.assert_close(found, dict(model.state_dict()), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("in_full", [False, True])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64])
def test_fingerprints_tell_numbers_that_have_changed_places(dtype, in_full):
    eye = torch.eye(100).to(dtype)
    orders = [torch.randperm(100, generator=torch.Generator().manual_seed(n)) for n in range(50)]
    tensors = [eye[order] for order in orders] + [eye[order].to_sparse() for order in orders]
    assert len({repr(Fingerprint(each, in_full)) for each in tensors}) == len(tensors)
    assert Fingerprint(tensors[0].T, in_full) == Fingerprint(tensors[0].T.contiguous(), in_full)


def test_a_frozen_weight_that_is_permuted_is_saved_again(here):
    run = f"{BASE} model._target_=unusual.Permuted train.checkpoint_every=2"
    run += " task._target_=unusual.Reshuffling task._partial_=false"
    here.run(f"{run} name=whole")
    here.run(f"{run} name=a {stopped_after(4)}", status=143)
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")


@pytest.mark.parametrize(
    "strategy",
    ["", *(pytest.param(f"strategy={s}", marks=pytest.mark.slow) for s in ("ddp", "fsdp"))],
)
def test_layers_that_are_sparse_in_other_ways_than_an_embedding(here, by_hand, strategy):
    output = here.run(
        f"{BASE} model._target_=unusual.sparse_in_other_ways {FUSED_SGD} name=a {strategy}"
    )
    assert_weights(here.folder("a"), by_hand("sparse_in_other_ways"))
    assert output.count("sparse gradient of model.0.table is made dense") == 1


def test_a_trial_tells_whether_an_optimizer_needs_a_closure():
    class Wordless(torch.optim.SGD):
        def step(self, closure=None):
            return closure()

    class Broken(torch.optim.SGD):
        def step(self, closure=None):
            if closure:
                closure()
            raise ValueError("this has nothing to do with the closure")

    for kind in (Wordless, Broken):
        assert _needs_closure(kind([nn.Parameter(torch.ones(1))]), kind) == (kind is Wordless)


def test_a_class_is_no_lightning_module_for_its_name():
    assert not is_lightning_module(type("LightningModule", (nn.Module,), {})())


@pytest.mark.parametrize("name", ["Patient", "patient", "PlateauThenDecay"])
def test_only_a_real_plateau_makes_the_validations_part_of_the_experiment(here, name):
    is_plateau = name != "PlateauThenDecay"
    run = f"{BASE} scheduler._target_=unusual.{name} +scheduler._partial_={is_plateau} name=a"
    here.run(run)
    if is_plateau:
        here.refused(f"{run} train.validate_every=2", "another experiment", "validate_every")
    else:
        here.run(f"{run} train.validate_every=2")


@pytest.mark.parametrize(
    "layout",
    [
        "",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("strategy=ddp", "strategy=fsdp exact=true")
        ),
    ],
)
def test_gradients_in_validation_leave_training_alone(here, by_hand, layout):
    run = f"{BASE} model._target_=unusual.Perceptron task._target_=unusual.with_saliency"
    here.run(f"{run} name=a {layout}")
    model = by_hand("Perceptron")
    assert_weights(here.folder("a"), model)
    inputs = recipes.points(10, 1).tensors[0].requires_grad_()
    (saliency,) = torch.autograd.grad(model(inputs).sum(), inputs)
    found = here.result("a")["metrics"]["val/saliency"]
    assert found == pytest.approx(saliency.abs().mean().item(), rel=1e-4)


def test_float16_weights_train_as_float32_ones_in_16_mixed(here):
    run = f"{BASE} precision=16-mixed"
    assert "converted" in here.run(f"{run} model._target_=unusual.in_float16 name=half")
    here.run(f"{run} model._target_=unusual.rounded_to_float16 name=full")
    here.run("mode=eval resume=outputs/half name=scored")
    assert here.sha("half") == here.sha("full") == here.sha("scored")


@pytest.mark.slow
def test_fsdp_trains_blocks_of_mixed_types(here, by_hand):
    run = f"{BASE} model._target_=unusual.mixed_types"
    assert "keeps the other trainable ones whole" in here.run(f"{run} name=a strategy=fsdp")
    assert_weights(here.folder("a"), by_hand("mixed_types"), tolerance=0.01)
    run += " exact=true optimizer._target_=torch.optim.AdamW train.clip_norm=0.1 train.ema=0.9"
    here.run(f"{run} name=plain")
    here.run(f"{run} name=b {stopped_after(2)}", status=143)
    here.run(f"{run} name=b strategy=fsdp")
    assert here.sha("b") == here.sha("plain")


def test_object_states_put_back_what_nested_objects_held():
    layer = SimpleNamespace(keys=None)
    cache = SimpleNamespace(layers=[layer], seen={1}, queue=deque([1]), named=OrderedDict(a=1))
    cache.itself = cache
    before, states = repr(cache), ObjectStates({"cache": (cache,)})
    layer.keys = layer.values = cache.named["b"] = torch.ones(1)
    cache.layers.append(2), cache.seen.add(2), cache.queue.appendleft(2)
    states.put_back()
    assert repr(cache) == before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("window", [None, 3])
def test_recompute_gives_the_gradient_of_a_decoder_that_fills_a_cache(window):
    from transformers import MistralConfig, MistralForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": window}
    model = MistralForCausalLM(MistralConfig(**sizes, **heads, use_cache=True))
    tokens = torch.randint(9, (2, 7))

    def gradients_and_cache():
        start = model(tokens[:, :2])
        mask = (torch.arange(7) < 6).expand(2, 7)
        rest = model(tokens[:, 2:], mask, past_key_values=start.past_key_values)
        loss = start.logits.square().mean() + rest.logits.square().mean()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        return gradients, rest.past_key_values.get_seq_length()

    expected, config = gradients_and_cache(), Config()
    recompute_blocks(model, config, Runtime(Placement(), Ranks(), config.runtime_options()))
    torch.testing.assert_close(gradients_and_cache(), expected, atol=0, rtol=0)
