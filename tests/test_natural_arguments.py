"""What people give to samerun.run without reading its page, and an app.py beside their script."""

import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils import data

import samerun
from tests.harness import FABRIC_ALONE, LAB


def net(width=5, activation=nn.Tanh):
    return nn.Sequential(nn.Linear(6, width), activation(), nn.Linear(width, 3))


def numbered(size=16, transform=torch.clone):
    """Each sample's first feature is its index."""
    inputs = torch.arange(size, dtype=torch.float)[:, None] * torch.linspace(1, -1, 6)
    return data.TensorDataset(transform(inputs), torch.arange(size) % 3)


def classify(model, batch, smoothing=0.0):
    return {
        "loss": nn.functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=smoothing)
    }


def make_task():
    return partial(classify, smoothing=0.2)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = {"model": net, "task": classify, "data": {"train": numbered}, "train": {"epochs": 2}}
    return lambda *words, **more: samerun.run("dataloader.batch_size=8", *words, **keys | more)


def indices_of(run, steps):
    return [int(index) for step in steps for index in run.batch(step)[0][:, 0]]


@pytest.mark.parametrize("task", [partial(classify, smoothing=0.2), make_task])
def test_factories_and_partials_train_what_a_plain_loop_trains(run, task):
    parts = {
        "model": partial(net, 7, activation=nn.Softsign),
        "optimizer": partial(torch.optim.SGD, lr=0.01, momentum=0.5),
        "scheduler": partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5),
    }
    splits = {"train": partial(numbered, 8), "val": {"a": numbered}, "test": numbered}
    trained = run("train.scheduler_interval=step", task=task, data=splits, **parts)
    torch.manual_seed(0)
    model = parts["model"]()
    optimizer = parts["optimizer"](model.parameters())
    scheduler = parts["scheduler"](optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        classify(model, numbered(8)[:], smoothing=0.2)["loss"].backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(trained.model().state_dict(), model.state_dict())
    assert {"val/a/loss", "test/loss"} <= trained.result["metrics"].keys()


def negated(inputs):
    return -inputs


def test_a_function_that_is_an_argument_is_not_called(run):
    splits = {"train": {"_target_": numbered, "transform": negated}, "val": {"_target_": numbered}}
    first = run(data=splits)
    assert max(indices_of(first, [1, 2])) == 0
    scored = samerun.run(
        mode="eval", resume=first, data={"val": {"_target_": numbered, "transform": negated}}
    )
    assert scored.result["metrics"]["val/loss"] != first.result["metrics"]["val/loss"]


class Backwards(data.Sampler):
    def __init__(self, dataset, stride=1):
        self.order, self.epoch = list(range(len(dataset)))[::-stride], 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        return iter(self.order[self.epoch :] + self.order[: self.epoch])


@pytest.mark.parametrize(
    "sampler",
    [
        {"sampler": partial(Backwards, stride=2)},
        {"sampler": Backwards(numbered(), 2)},
        {"batch_sampler": data.BatchSampler(Backwards(numbered(), 2), 8, drop_last=False)},
    ],
)
def test_a_sampler_decides_the_order(run, sampler):
    odd = list(range(15, 0, -2))
    assert indices_of(run(data={"train": numbered, **sampler}), [1, 2]) == [*odd, *odd[1:], 15]


def weighted(first=0):
    weights = (torch.arange(16) >= first).double()
    return data.WeightedRandomSampler(weights, 16, generator=torch.Generator())


@pytest.mark.parametrize("make", [lambda: data.RandomSampler, lambda: weighted(8)])
def test_a_random_sampler_follows_the_seed_and_continues_to_the_same_bits(run, make):
    def train(*words):
        return run(*words, data={"train": numbered, "sampler": make()})

    whole = train()
    train("name=a", "train.stop_at=3")
    assert train("name=a").result["weights_sha256"] == whole.result["weights_sha256"]
    orders = [
        indices_of(whole, [1, 2]),
        indices_of(whole, [3, 4]),
        indices_of(train("seed=1"), [1, 2]),
    ]
    assert len(set(map(tuple, orders))) == 3


class Counting(Backwards):
    def __iter__(self):
        self.order = self.order[1:] + self.order[:1]
        return iter(self.order)


class Endless(data.Sampler):
    def __iter__(self):
        return iter(int, 1)


def test_samplers_that_would_break_a_promise_are_refused(run):
    own = weighted(8)
    generator = own.generator
    assert min(indices_of(run("name=a", data={"train": numbered, "sampler": own}), [1, 2])) >= 8
    assert own.generator is generator
    with pytest.raises(samerun.Refusal, match="another experiment"):
        run("name=a", data={"train": numbered, "sampler": weighted(4)})
    for sampler, words in [
        (Counting(numbered()), "keeps state"),
        (Endless(), "no __len__"),
        (data.DistributedSampler(numbered(), 2, 0), "Leave it out"),
    ]:
        with pytest.raises(samerun.Refusal, match=words):
            run(data={"train": numbered, "sampler": sampler})


def test_no_message_shows_hydras_own_class(run):
    with pytest.raises(samerun.Refusal, match="model has `_partial_: true`"):
        run(model={"_target_": net, "_partial_": True})
    with pytest.raises(samerun.Refusal, match=r": functools\.partial is not a Module"):
        run(model={"_target_": "torch.nn.Sequential", "_args_": [net]})


class Built(nn.Linear):
    @classmethod
    def of_width(cls, width):
        return cls(width, 3)


class Derived(Built):
    pass


def test_an_inherited_class_method_builds_the_class_that_was_named(run):
    assert type(run(model=partial(Derived.of_width, 6)).model()) is Derived


SCRIPT = f"""
import cloudpickle, samerun, subprocess, sys, torch
from app.sweeps.slurm_submitting import _Task

def train(*overrides):
    sampler = torch.utils.data.WeightedRandomSampler(torch.arange(20), 16)
    return samerun.run(
        "experiment=recipe/base", "exact=true", *overrides, config_dir="{LAB}/conf",
        data={{"sampler": sampler}},
    ).result["weights_sha256"]

assert train() == train("strategy=ddp")
# This is how a job begins on a SLURM node, in the working directory.
task = cloudpickle.dumps(_Task.__new__(_Task))
load = "import pickle, sys; assert callable(pickle.load(sys.stdin.buffer))"
subprocess.run([sys.executable, "-c", load], input=task, check=True)
"""


@pytest.mark.slow
def test_a_script_with_an_app_py_beside_it_and_a_sampler_on_two_ranks(project):
    project.environment = FABRIC_ALONE
    project.write("app.py", "raise SystemExit('the wrong app')")
    project.write("script.py", SCRIPT)
    project.run("", program=[sys.executable, "script.py"])


@pytest.mark.parametrize(
    ("file", "script"),
    [
        ("app.py", "import samerun; from app import Net"),
        ("app.py", "import app, samerun"),
        ("app/__init__.py", "import samerun"),
    ],
)
def test_using_ones_own_app_names_the_clash(project, file, script):
    project.write(file, "class Net: pass")
    output = project.run("", status=1, program=[sys.executable, "-c", script])
    assert f"{file.partition('/')[0]} cannot be imported together with samerun" in output


def test_so_does_a_target_in_it(here):
    here.write("app/net.py", "")
    here.refused("model._target_=app.net.Net", "app cannot be imported together with samerun")
