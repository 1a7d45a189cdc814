"""Other people's models are neither refused nor nagged, train as by hand, and can be continued.

One architecture of each library is tried. SAMERUN_ALL=1 tries all, also on two ranks.
"""

import os
import random

import pytest
import torch

from tests.lab import corpus

IS_LONG = bool(os.environ.get("SAMERUN_ALL"))
FEW = [random.Random(0).choice(sorted(library)) for library in corpus.LIBRARIES]
NAMES = list(corpus.ARCHITECTURES) if IS_LONG else FEW
LAYOUTS = ["exact=true"]
if IS_LONG:
    LAYOUTS += [f"strategy={each} dataloader.micro_batch_size=4" for each in ("ddp", "fsdp")]

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _library_imports(name):
    if name in corpus.GEOMETRIC and not hasattr(torch.jit, "script"):
        pytest.skip("PyTorch Geometric needs torch.jit.script, which torch 2.16 has removed")


def by_hand(name):
    data = corpus.Data(name)
    torch.manual_seed(0)
    model = corpus.model(name)
    if name != "prompt_tuning":  # whose frozen part stays in eval mode, as the run says
        model.train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(2):
        for batch in torch.utils.data.DataLoader(data.train, 8, collate_fn=data.collate):
            optimizer.zero_grad()
            corpus.task(model, batch, name, seeds_itself=True).backward()
            optimizer.step()
    return model.state_dict()


def untrue_notices(project, run, name):
    true = corpus.ARCHITECTURES[name].true_notices
    return [notice for notice in project.notices(run) if not any(part in notice for part in true)]


@pytest.mark.parametrize("name", NAMES)
def test_it_trains_as_by_hand_through_a_stop(here, name):
    run = f"experiment=corpus model.name={name} task.seeds_itself=true name=a"
    here.run(f"{run} train.stop_at=3")
    here.run(run)
    weights = torch.load(here.folder("a") / "weights.pt")
    torch.testing.assert_close(weights, dict(by_hand(name)), atol=1e-5, rtol=1e-5)
    assert [each for each in here.notices("a") if corpus.DROPOUT_IS_OFF not in each] == []
    assert untrue_notices(here, "a", name) == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
def test_in_parts_of_a_batch_it_continues_to_the_same_bits(here, name, layout):
    run = f"experiment=corpus model.name={name} {layout}"
    here.run(f"{run} name=whole")
    here.run(f"{run} name=a train.stop_at=3")
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")
    assert untrue_notices(here, "whole", name) == []
    if corpus.NO_MEAN in corpus.ARCHITECTURES[name].true_notices:
        assert any(corpus.NO_MEAN in notice for notice in here.notices("whole"))
