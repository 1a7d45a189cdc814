"""batch_norm=global, against a plain loop on whole batches."""

import re

import pytest
import torch

from tests.harness import LAB, metrics_of
from tests.lab import norms, parts

RUN = "experiment=norms"
KINDS = ["Convolutions", "Subclassed", "PartlyFrozen", "FewLabels", "SomeRows", "Penalized"]
KINDS += ["Checkpointed", "Spectral", "Contrastive", "Toggling"]
LIGHTNING = (
    "experiment=lit batch_norm=global ~data._target_ "
    "+data.train._target_=parts.points dataloader.batch_size=11 dataloader.shuffle=none "
    "train.epochs=2 objective=train/loss"
)
SCRIPT = f"script={LAB}/scripts/with_norms.py batch_norm=global"


def by_hand(kind):
    torch.manual_seed(0)
    model = norms.model(kind).train()
    optimizer = parts.sgd(model.parameters(), lr=0.02)
    for batch in 2 * list(torch.utils.data.DataLoader(parts.points(), 11)):
        optimizer.zero_grad()
        output = model.loss(*batch)
        if output.get("weight", 1):
            output["loss"].backward()
            optimizer.step()
    return dict(model.state_dict())


def assert_as_by_hand(folder, kind="Convolutions", tolerance=2e-5):
    found = {k.removeprefix("net."): v for k, v in torch.load(folder / "weights.pt").items()}
    torch.testing.assert_close(found, by_hand(kind), atol=tolerance, rtol=tolerance)


def assert_all_as_by_hand(project, layout, kinds):
    project.run(f"-m {RUN} name=s {layout} model.kind={','.join(kinds)}")
    for kind in kinds:
        (folder,) = project.folder("s").glob(f"*{kind}*")
        assert_as_by_hand(folder, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_several_micro_batches_on_one_rank(here, kind):
    here.run(f"{RUN} name=a model.kind={kind} dataloader.micro_batch_size=3")
    assert_as_by_hand(here.folder("a"), kind)
    assert not [notice for notice in here.notices("a") if "batch norm" in notice]


@pytest.mark.parametrize("more", ["dataloader.micro_batch_size=1", "strategy.recompute=true"])
def test_single_samples_and_recomputed_blocks(here, more):
    here.run(f"{RUN} name=a exact=true {more} strategy.blocks=[Sequential]")
    assert_as_by_hand(here.folder("a"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "kinds"),
    [
        ("strategy=ddp devices=2 dataloader.micro_batch_size=4", KINDS),
        ("strategy=ddp devices=4", ["Convolutions", "FewLabels", "Contrastive"]),
        ("strategy=fsdp devices=3", ["Convolutions", "FewLabels", "Contrastive"]),
    ],
)
def test_several_ranks(project, layout, kinds):
    assert_all_as_by_hand(project, layout, kinds)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_one_hash_on_any_ranks_and_through_a_stop(here, precision):
    run = f"{RUN} model.kind=Noisy exact=true precision={precision}"
    here.run(f"{run} name=whole")
    here.run(f"{run} name=a train.stop_at=2 strategy=ddp devices=3")
    here.run(f"{run} name=a train.stop_at=4 strategy=fsdp devices=4")
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")


def test_half_precision(here):
    here.run(f"{RUN} name=a precision=bf16-mixed dataloader.micro_batch_size=3")
    assert_as_by_hand(here.folder("a"), tolerance=2e-2)


@pytest.mark.slow
def test_sync_batch_norm_trains_on_a_cpu(project):
    project.run(f"{RUN} name=a model.kind=Synced batch_norm=micro_batch strategy=ddp devices=3")
    assert_as_by_hand(project.folder("a"), "Synced")
    assert project.notices("a") == project.notices("a")[:1]  # that there is no validation


@pytest.mark.slow
@pytest.mark.parametrize(
    "module", ["Automatic dataloader.micro_batch_size=4", "Manual"], ids=["automatic", "manual"]
)
def test_a_lightning_module(project, module):
    project.run(f"{LIGHTNING} name=a strategy=ddp devices=2 model._target_=lit_norms.{module}")
    assert_as_by_hand(project.folder("a"))
    rows = metrics_of(project.folder("a"))
    assert [row["seen"] for row in rows if "seen" in row] == [2424, 2424]
    assert rows[0]["first_input"] == pytest.approx(parts.points()[:11][0][:, 0].mean().item())
    assert rows[0]["own_loss"] == pytest.approx(rows[0]["train/loss"])


@pytest.mark.slow
def test_a_scripts_own_loop_needs_one_micro_batch_a_rank(project):
    project.run(f"{SCRIPT} name=a strategy=ddp devices=3")
    assert_as_by_hand(project.folder("a"))
    project.refused(f"{SCRIPT} exact=true", "one micro-batch a rank", "micro_batch_size=11")


@pytest.mark.slow
def test_fsdp_needs_one_micro_batch_a_rank(project):
    project.refused(f"{RUN} strategy=fsdp exact=true", "under FSDP", "micro_batch_size=6")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["exact=true", "strategy=ddp", "strategy=fsdp"])
def test_passes_that_reach_different_layers_stop(here, layout):
    here.refused(f"{RUN} model.kind=Branching {layout}", "some")


def test_a_loss_that_only_sometimes_depends_on_a_layer_stops(here):
    here.refused(f"{RUN} model.kind=SometimesDetached exact=true", "in some micro-batches only")


def test_a_value_that_another_micro_batch_replaces_stops(here):
    run = f"{RUN} model.kind=Stashing dataloader.batch_size=12 dataloader.micro_batch_size=4"
    here.refused(run, "stores a value in an attribute")


def test_an_error_in_one_pass_ends_them_all_and_shows_its_line(here):
    output = here.run(f"{RUN} model.kind=Crashing dataloader.micro_batch_size=4", status=1)
    assert "the last micro-batch fails" in output and "norms.py" in output


def test_what_it_cannot_help(here):
    here.refused(f"{RUN} dataloader.micro_batch_size=auto", "saves no memory")
    assert "has no effect" in here.run("experiment=parts batch_norm=global")


def test_a_layer_with_statistics_of_its_own_is_named(project):
    output = project.run(f"{RUN} model.kind=WithOwnStatistics dataloader.micro_batch_size=4")
    assert output.count("ByHand does not call F.batch_norm") == 1


@pytest.mark.slow
def test_a_script_that_calls_a_norm_on_one_rank_after_backward_stops(project):
    script = (LAB / "scripts/with_norms.py").read_text()
    call = re.search(r"^( +)step\.backward\(.*$", script, re.M)
    extra = f"{call[0]}\n{call[1]}session.is_main and model(torch.randn(4, 6))"
    project.write("train.py", script.replace(call[0], extra))
    project.refused("script=train.py batch_norm=global strategy=ddp", "some micro-batches have")
