"""Gradients that are not finite, and those that strategies choke on."""

import math

import pytest
import torch

from app.core.distributed.base import Runtime
from app.core.distributed.placement import Placement, RuntimeOptions
from app.core.distributed.ranks import Ranks
from app.core.gradients.clipping import scale_gradients
from app.training import bad_steps
from tests.by_hand import assert_as_by_hand, by_hand, command, stopped_after
from tests.harness import metrics_of


def faulty(what, indices, model="Plain"):
    """Sample 14 is in steps 2 and 6, and on the second of two ranks at first. 18 is in 3 and 6."""
    return f"{command(model, 'faulty')} +task.what={what} '+task.indices={indices}' name=a"


def norms_of(folder):
    return {r["step"]: r["train/grad_norm"] for r in metrics_of(folder) if "train/grad_norm" in r}


@pytest.mark.parametrize("layout", ["", "precision=16-mixed", "strategy=fsdp", "exact=true"])
def test_the_logged_norm_is_the_whole_gradients_before_clipping(here, layout):
    here.run(f"{command(clip=0.1)} name=a {layout}")
    assert norms_of(here.folder("a")) == pytest.approx(by_hand(clip=0.1)[1], rel=2e-3)


@pytest.mark.parametrize("layout", ["", "strategy=ddp train.clip_norm=1", "strategy=fsdp"])
def test_a_gradient_that_is_not_finite_fails_the_run_and_poisons_nothing(here, layout):
    output = here.run(f"{faulty('gradient', [14])} train.checkpoint_every=1 {layout}", status=1)
    assert "the gradient of model.head.bias is not finite at step 2" in output
    assert "Traceback" not in output and here.result("a")["checkpoint"] == "step-00000001"
    here.run(f"{faulty('gradient', [14])} train.max_bad_steps=1 {layout}")
    assert_as_by_hand(here.folder("a"), skip=(2, 6), clip=1 if "clip" in layout else None)


@pytest.mark.parametrize("layout", ["", "strategy=ddp", "exact=true"])
def test_a_step_with_such_a_loss_is_skipped_with_its_buffer_writes(here, layout):
    output = here.run(f"{faulty('loss', [14], 'Counting')} train.max_bad_steps=1 {layout}")
    assert output.count("the loss is inf at step 2, so that step makes no update") == 1
    assert_as_by_hand(here.folder("a"), model="Counting", skip=(2, 6))
    assert norms_of(here.folder("a"))[2] is None


def test_one_more_in_a_row_fails_the_run_across_a_stop_too(here):
    run = f"{faulty('gradient', [14, 18])} train.max_bad_steps=1"
    here.run(f"{run} {stopped_after(2)}", status=143)
    assert "at step 3, after 1 skipped step." in here.run(run, status=1)


def test_a_fused_optimizer_skips_by_a_flag_that_the_host_never_reads(here, monkeypatch):
    """The path that a GPU takes."""
    build = bad_steps.BadSteps.__init__

    def as_on_a_gpu(self, *arguments, **options):
        build(self, *arguments, **options)
        self.decides_on_host = False

    monkeypatch.setattr(bad_steps.BadSteps, "__init__", as_on_a_gpu)
    fused = "optimizer._target_=torch.optim.SGD +optimizer.lr=0.1 +optimizer.momentum=0.9"
    output = here.run(f"{faulty('gradient', [14], 'Counting')} train.max_bad_steps=1 {fused}")
    assert "model.head.bias is not finite at step 6" in output
    assert_as_by_hand(here.folder("a"), model="Counting", skip=(2, 6))


def test_gradients_are_scaled_in_one_call_for_each_kind_with_the_bits_of_a_loop(monkeypatch):
    values = torch.randn(7, 11, 3, generator=torch.Generator().manual_seed(0))
    kinds = [torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16]
    gradients = [*map(torch.Tensor.to, values.clone(), kinds), values[6].to_sparse(1)]
    parameters = [torch.nn.Parameter(gradient.to_dense().clone()) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    calls, multiply = [], torch._foreach_mul_
    monkeypatch.setattr(torch, "_foreach_mul_", lambda *a: (calls.append(len(a[0])), multiply(*a)))
    runtime = Runtime(Placement(), Ranks(), RuntimeOptions())
    scale_gradients([*parameters, torch.nn.Parameter(torch.ones(1))], 1 / 3, runtime)
    assert calls == [3, 1, 1]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        assert torch.equal(parameter.grad.to_dense(), gradient.mul_(1 / 3).to_dense())


def test_fp16_skips_overflows_but_not_for_ever(here):
    run = f"{faulty('gradient', list(range(0, 24, 4)))} precision=16-mixed"
    assert "not finite at step 31" in here.run(f"{run} train.epochs=20", status=1)


def test_weights_that_an_update_has_made_infinite_are_not_stored(here):
    output = here.run(f"{command()} +optimizer.lr={math.inf} train.max_steps=1 name=a", status=1)
    assert "is not finite after step 1" in output and not list(here.folder("a").glob("**/*.pt"))


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ({"model": "Reentrant"}, "strategy=ddp"),
        ({"model": "Sparse", "clip": 0.3}, ""),
        ({"model": "Sparse", "clip": 0.3}, "strategy=ddp"),
        ({"model": "Sparse", "clip": 0.3, "optimizer": "SparseAdamBesideAdam"}, "exact=true"),
        ({"model": "Experts"}, "strategy=fsdp strategy.blocks=[] dataloader.micro_batch_size=2"),
        ({"task": "penalised"}, "strategy=fsdp strategy.blocks=[]"),
        *(
            pytest.param(case, layout, marks=pytest.mark.slow)
            for case, layout in [
                ({"model": "Reentrant"}, "strategy=ddp devices=3 dataloader.micro_batch_size=2"),
                ({"model": "Reentrant"}, "strategy=fsdp"),
                ({"model": "Sparse", "clip": 0.3}, "strategy=fsdp"),
                ({"model": "Sparse", "optimizer": "SparseAdamBesideAdam"}, "strategy=ddp"),
                ({"model": "Sparse"}, "strategy=ddp exact=true devices=3"),
                ({"model": "Experts"}, "strategy=ddp dataloader.micro_batch_size=2"),
                ({"task": "penalised"}, "strategy=ddp"),
            ]
        ),
    ],
    ids=str,
)
def test_it_trains_as_by_hand_through_a_stop(here, case, layout):
    here.run(f"{command(**case)} {layout} name=a {stopped_after(2)}", status=143)
    here.run(f"{command(**case)} {layout} name=a")
    assert_as_by_hand(here.folder("a"), **case)


@pytest.mark.slow
def test_sparse_momentum_continues_under_fsdp(here):
    here.run(f"{command('Sparse')} name=a {stopped_after(2)}", status=143)
    here.run(f"{command('Sparse')} name=a strategy=fsdp")
    assert_as_by_hand(here.folder("a"), model="Sparse")


@pytest.mark.parametrize(
    "case", [{"model": "Experts"}, {"model": "Routed"}, {"task": "penalised"}], ids=str
)
def test_what_fsdps_blocks_cannot_do_is_refused(project, case):
    run = f"{command(**case)} strategy=fsdp dataloader.micro_batch_size=2"
    project.refused(run, "model.body.", "strategy.blocks=[]")


@pytest.mark.slow
def test_under_fsdp_a_route_within_a_reentrant_checkpoint_is_refused(project):
    run = f"{command(model='RoutedWithinCheckpoint')} strategy=fsdp strategy.blocks=[]"
    project.refused(run, "only some ranks use model.experts", "use_reentrant=False")
