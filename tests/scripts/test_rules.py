"""A script that breaks a rule is stopped, and told what to write. Correct ones are left alone."""

import re

import pytest
import torch

SCRIPT = """
import torch, samerun
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

session = samerun.Session()
loader = DataLoader(TensorDataset(torch.randn(20, 4), torch.randn(20, 2)), 8)
model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
session.setup(model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
session.track(optimizer=optimizer)
# before the loop
for epoch in session.epochs(3):
    # top of an epoch
    for step in session.steps(loader):
        optimizer.zero_grad()
        for inputs, targets in step:
            loss = nn.functional.mse_loss(model(inputs), targets)
            step.backward(loss)
            # after backward
        optimizer.step()
        # after the update
    # end of an epoch
"""
RUN = "script=train.py name=a"
CUT = f"{RUN} dataloader.micro_batch_size=4"
EVALUATE = "session.evaluate(loader, lambda batch: {'loss': model(batch[0]).square().mean()})"


def write(project, changes):
    """Write the script with some text replaced. Further lines get the indentation of the first."""
    source = SCRIPT
    for old, new in changes.items():
        indentation = re.search(rf"^( *).*{re.escape(old)}", source, re.M)[1]
        source = source.replace(old, new.replace("\n", f"\n{indentation}"))
    project.write("train.py", source)


BROKEN = {
    "untracked optimizer": ({"session.track(optimizer=optimizer)": ""}, "session.track(optimizer="),
    "no module set up": ({"session.setup(model)": ""}, "session.setup(model)"),
    "a second module not set up": (
        {"# before the loop": "head = nn.Linear(2, 2)", "model(inputs)": "head(model(inputs))"},
        "session.setup(module",
    ),
    "a lone parameter": (
        {"model.parameters(), 0.01": "[*model.parameters(), nn.Parameter(torch.ones(3))]"},
        "nn.ParameterList",
    ),
    "loss.backward": ({"step.backward(loss)": "loss.backward()"}, "step.backward(loss)"),
    "both backwards": (
        {"step.backward(loss)": "loss.backward(retain_graph=True)\nstep.backward(loss)"},
        "one step.backward",
    ),
    "backward twice": ({"# after backward": "step.backward(loss)"}, "sum of the losses"),
    "step within": ({"# after backward": "optimizer.step()"}, "optimizer.step() is within"),
    "zero_grad within": ({"# after backward": "model.zero_grad()"}, "Move it before"),
    "clipping within": (
        {"# after backward": "nn.utils.clip_grad_norm_(model.parameters(), 1)"},
        "clip_grad_norm_ is within",
    ),
    "evaluate within": ({"# after backward": EVALUATE}, "session.evaluate is within"),
    "leaving early": ({"# after backward": "break"}, "left `for batch in step` early"),
    "a plain tensor": (
        {
            "# before the loop": "t = torch.ones(1).requires_grad_()\nown = torch.optim.SGD([t])",
            "model(inputs)": "model(inputs) * t",
            "# after the update": "own.step()",
        },
        "nn.ParameterList",
    ),
    "a dataset for a loader": ({"steps(loader)": "steps(loader.dataset)"}, "DataLoader(dataset"),
    "a tracked number": ({"# before the loop": "session.track(best=0.5)"}, "in a dict"),
    "two modules of one name": ({"# before the loop": "session.setup(nn.Linear(1, 1))"}, "name="),
    "a second session": ({"# before the loop": "samerun.Session()"}, "second Session"),
    "carrying other rows": ({"# after backward": "step.carry(h=inputs.T[:3])"}, "one row for each"),
    "predicting a mean": (
        {"# end of an epoch": "session.predict(loader, lambda batch: batch[0].mean())"},
        "a row for each",
    ),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_rule_stops_the_run_and_says_what_to_write(here, case):
    changes, advice = BROKEN[case]
    write(here, changes)
    assert "train.py" in here.refused(CUT, advice)


@pytest.mark.parametrize(
    ("loss", "notice"),
    [
        ("mse_loss(outputs, targets, reduction='sum')", "a sum over the samples"),
        ("(outputs - targets).square().sum()", "a sum over the samples"),
        ("cross_entropy(outputs, targets.argmax(1), ignore_index=0)", "as `weight`"),
        ("cross_entropy(outputs, targets.argmax(1))", None),
        ("outputs.square().sum() / len(inputs)", None),
        ("outputs.mean() + mse_loss(model[2].bias, torch.ones(2), reduction='sum')", None),
    ],
)
def test_a_loss_that_is_no_mean_gets_a_notice_where_the_batch_is_cut(here, loss, notice):
    changes = {"# before the loop": "from torch.nn.functional import cross_entropy, mse_loss"}
    changes["loss = nn.functional.mse_loss(model(inputs), targets)"] = (
        f"outputs = model(inputs)\nloss = {loss}"
    )
    write(here, changes)
    here.run(f"{CUT} train.stop_at=1")
    assert [notice in text for text in here.notices("a")] == ([True] if notice else [])


def test_a_seed_that_the_script_sets_before_its_session_counts(here):
    for name, seed in {"a": 1, "b": 2, "c": 1}.items():
        write(here, {"session = samerun": f"torch.manual_seed({seed})\nsession = samerun"})
        here.run(f"script=train.py name={name}")
    assert here.sha("a") == here.sha("c") != here.sha("b")


@pytest.mark.slow
def test_weights_that_are_initialized_after_setup_are_those_of_one_device(here):
    changes = {"# before the loop": "nn.init.xavier_normal_(model[0].weight)"}
    changes["# end of an epoch"] = "model[2].reset_parameters()\nmodel(torch.ones(1, 4))"
    write(here, changes)
    here.run("script=train.py exact=true name=one")
    here.run("script=train.py exact=true name=two strategy=fsdp")
    assert here.sha("one") == here.sha("two")


BROKEN_ON_RANKS = {
    "its own wrapper": (
        {"# before the loop": "model = nn.parallel.DistributedDataParallel(model)"},
        "ddp",
        "Leave that wrapper out",
    ),
    "a dataset that is split by rank": (
        {"# before the loop": "loader.dataset.tensors[0].add_(torch.distributed.get_rank())"},
        "ddp",
        "the ranks get different batches",
    ),
    "a sampler of each rank's own": (
        {"steps(loader)": "steps(DataLoader(loader.dataset, sampler=[epoch * session.is_main]))"},
        "ddp",
        "the ranks get different batches",
    ),
    "drift": (
        {"# after the update": "if session.is_main: model[0].bias.data += 1"},
        "ddp",
        "model.0.bias differs",
    ),
    "a rate by one rank's loss": (
        {"# after the update": "optimizer.param_groups[0]['lr'] = loss.item() / 100"},
        "fsdp",
        "learning rate of optimizer differs",
    ),
    "evaluating on rank 0": (
        {"# end of an epoch": f"if session.is_main: {EVALUATE}"},
        "ddp",
        "rank 0 has come to session.evaluate",
    ),
    "a break on rank 1": (
        {"# end of an epoch": "if not session.is_main: break"},
        "fsdp",
        "rank 1 to the end of the script",
    ),
    "a skipped step on rank 1": (
        {"optimizer.zero_grad()": "if step.number == 5 and not session.is_main: continue"},
        "ddp",
        "Every rank must make the same calls",
    ),
    "a sharded model on rank 0": (
        {"# end of an epoch": "if session.is_main: model(torch.ones(1, 4))"},
        "fsdp",
        "FSDP needs all ranks",
    ),
    "saving shards": (
        {"# end of an epoch": "torch.save(model.state_dict(), 'mine.pt')"},
        "fsdp",
        "weights.pt and best.pt",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", BROKEN_ON_RANKS)
def test_ranks_that_go_different_ways_stop_and_do_not_hang(project, case):
    changes, strategy, advice = BROKEN_ON_RANKS[case]
    write(project, changes)
    project.refused(f"{RUN} strategy={strategy}", advice)


CORRECT = {
    "an attack with its own optimizer": {
        "loss = nn": "noise = torch.zeros_like(inputs, requires_grad=True)\n"
        "(noise.grad,) = torch.autograd.grad(model(inputs + noise).sum(), noise)\n"
        "torch.optim.SGD([noise], 0.1).step()\n"
        "inputs = inputs + noise.detach()\nloss = nn"
    },
    "a frozen helper that is not set up": {
        "# before the loop": "helper = nn.Linear(2, 2).requires_grad_(False)",
        "model(inputs)": "helper(model(inputs))",
    },
    "a sample on rank 0": {"# end of an epoch": "if session.is_main: model(torch.randn(1, 4))"},
    "a skipped step": {
        "optimizer.zero_grad()": "if step.index == 1: continue\noptimizer.zero_grad()"
    },
    "a progress bar": {
        "# before the loop": "from tqdm import tqdm",
        "session.steps(loader)": "tqdm(session.steps(loader))",
        "# after the update": "if step.index == 1: break",
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CORRECT)
def test_correct_scripts_get_no_word_and_one_hash(here, case):
    write(here, CORRECT[case])
    here.run("script=train.py exact=true dataloader.micro_batch_size=2 name=one")
    here.run("script=train.py exact=true dataloader.micro_batch_size=2 name=two strategy=ddp")
    assert here.sha("one") == here.sha("two") and not here.notices("one") + here.notices("two")


@pytest.mark.parametrize("strategy", ["none", "ddp", "fsdp"])
def test_a_step_that_overflows_makes_no_update(here, strategy):
    """The overflow is on the last rank alone. Adam would move even with a gradient of zero."""
    run = f"script=train.py precision=16-mixed strategy={strategy}"
    is_last = "torch.equal(targets[-1], loader.dataset[7][1])"
    loss = f"step.backward(loss / 100 * (1e30 if step.number == 4 and {is_last} else 1))"
    write(here, {"step.backward(loss)": loss})
    here.run(f"{run} name=before train.stop_at=3")
    here.run(f"{run} name=after train.stop_at=4")
    here.run(f"{run} name=later train.stop_at=5")
    assert here.sha("before") == here.sha("after") != here.sha("later")


def test_a_loss_that_is_not_finite_never_reaches_the_weights(here):
    write(here, {"step.backward(loss)": "step.backward(loss / (step.number != 5))"})
    assert "step 5" in here.run(f"{RUN} train.checkpoint_every=1", status=1)
    here.run(f"{RUN} train.max_bad_steps=1")
    weights = torch.load(here.folder("a") / "weights.pt")
    assert all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, None),
        (
            {
                "# before the loop": "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30)",
                "# end of an epoch": "scheduler.step()",
            },
            "StepLR is not tracked",
        ),
        (
            {
                "# before the loop": "count = 0",
                "optimizer.zero_grad()": "optimizer.zero_grad()\ncount += 1",
                "step.backward(loss)": "step.backward(loss * count)",
            },
            "session.track",
        ),
    ],
    ids=["sound", "scheduler", "counter"],
)
def test_verify_finds_state_that_is_not_tracked(project, changes, cause):
    write(project, changes)
    output = project.run(f"{RUN} mode=verify", status=1 if cause else 0)
    differences = project.result("a")["differences"]
    assert list(differences) == (["resume"] if cause else []), output
    assert cause is None or cause in differences["resume"]["cause"]


def test_data_that_changes_untracked_is_found_when_the_run_continues(here):
    write(here, {"# end of an epoch": "loader.dataset.tensors[0].mul_(2)"})
    here.run(f"{RUN} train.stop_at=4")
    here.refused(RUN, "another batch", "session.track")


def test_a_part_that_is_made_in_a_skipped_epoch_is_named(here):
    write(here, {"# top of an epoch": "if epoch == 1: session.track(late={})"})
    here.run(f"{RUN} train.stop_at=7")
    here.refused(RUN, "'late'", "before the loop")


def test_a_worker_init_fn_gets_its_workers_id(project):
    note = "lambda number: open(f'worker-{number}', 'w').close()"
    changes = {
        "TensorDataset(": "list(zip(",
        ", 8)": f"), 8, num_workers=2, worker_init_fn={note})",
    }
    write(project, changes)
    project.run(RUN)
    assert sorted(path.name[-1] for path in project.path.glob("worker-*")) == ["0", "1"]


@pytest.mark.slow
def test_examining_a_script_leaves_the_model_that_it_has_saved(project):
    write(project, {"# after the update": "torch.save(model.state_dict(), 'mine.pt')"})
    project.run(RUN)
    project.run("script=train.py name=b seed=1")
    saved = (project.path / "mine.pt").read_bytes()
    assert "differ" in project.run("diff outputs/b outputs/a --explain", status=1)
    assert (project.path / "mine.pt").read_bytes() == saved
    output = project.run("script=train.py mode=verify batch_norm=global")
    assert "one rank and two are not compared" in output and "Fix these" not in output
    assert (project.path / "mine.pt").read_bytes() == saved
