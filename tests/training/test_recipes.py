"""Each recipe of tests/lab/recipes.py against its hand-written loop, on every layout.

SAMERUN_ALL=1 is the long form: it stops at every step, and compiles every recipe.
"""

import os

import pytest
import torch

from tests.by_hand import stopped_after
from tests.harness import metrics_of
from tests.lab import recipes

RECIPES = ["teacher", "gan", "pair", "lbfgs", "sam", "contrast", "sampled", "sequential", "plateau"]
WITH_CLOSURE = ["lbfgs", "sam"]
ON_RANKS = ["teacher", "gan", "pair", "lbfgs", "contrast", "sampled", "plateau"]
IS_LONG = bool(os.environ.get("SAMERUN_ALL"))


def assert_as_by_hand(folder, recipe, tolerance=5e-5):
    torch.manual_seed(0)
    expected = dict(getattr(recipes, f"{recipe}_by_hand")().state_dict())
    found = torch.load(folder / "weights.pt")
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("recipe", RECIPES)
def test_in_micro_batches_and_through_stops(here, recipe):
    run = f"experiment=recipe/{recipe} dataloader.micro_batch_size=3"
    here.run(f"{run} name=whole")
    assert_as_by_hand(here.folder("whole"), recipe)
    for step in range(1, 6) if IS_LONG else [4]:
        here.run(f"{run} name=a {stopped_after(step)}", status=143)
    here.run(f"{run} name=a")
    assert here.sha("a") == here.sha("whole")
    assert metrics_of(here.folder("a")) == metrics_of(here.folder("whole"))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES if IS_LONG else ON_RANKS)
def test_under_ddp_and_fsdp_and_from_one_to_the_other(project, recipe):
    run = f"experiment=recipe/{recipe} name=a"
    sharded = "ddp" if recipe in WITH_CLOSURE else "fsdp"
    uneven = "dataloader.micro_batch_size=3"
    project.run(f"{run} strategy={sharded} {uneven} {stopped_after(1)}", status=143)
    project.run(
        f"{run} strategy=ddp devices=3 dataloader.micro_batch_size=4 {stopped_after(3)}", 143
    )
    project.run(f"{run} strategy={sharded}")
    assert_as_by_hand(project.folder("a"), recipe)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES if IS_LONG else ["teacher", "gan", "lbfgs", "contrast"])
def test_exact_gives_the_same_bits_on_one_rank_and_on_three(here, recipe):
    run = f"experiment=recipe/{recipe} exact=true"
    run += " task._target_=recipes.Noisy" * (recipe == "teacher")
    here.run(f"{run} name=one")
    here.run(f"{run} name=three strategy={'ddp' if recipe in WITH_CLOSURE else 'fsdp'} devices=3")
    assert here.sha("one") == here.sha("three")
    assert metrics_of(here.folder("one")) == metrics_of(here.folder("three"))


@pytest.mark.slow
def test_a_hooks_draws_are_the_same_under_fsdp(here):
    run = "experiment=recipe/teacher task._target_=recipes.Noisy"
    here.run(f"{run} name=one")
    assert "gathers the whole model" in here.run(f"{run} name=sharded strategy=fsdp devices=3")
    found = [torch.load(here.folder(name) / "weights.pt") for name in ("one", "sharded")]
    torch.testing.assert_close(*found)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES if IS_LONG else ["gan", "pair", "contrast"])
def test_in_mixed_precision(project, recipe):
    run = f"experiment=recipe/{recipe} dataloader.micro_batch_size=2 imports=[small_scale]"
    layouts = ["precision=bf16-mixed"]
    if recipe not in WITH_CLOSURE:
        layouts += ["precision=16-mixed strategy=fsdp"]
        layouts += ["precision=16-mixed", "precision=16-mixed strategy=ddp"] * IS_LONG
    for number, layout in enumerate(layouts):
        project.run(f"{run} name=a{number} {layout}")
        tolerance = 0.3 if recipe == "lbfgs" else 0.03 if "bf16" in layout else 0.005
        assert_as_by_hand(project.folder(f"a{number}"), recipe, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES if IS_LONG else ["teacher"])
def test_compiled_but_not_at_each_step(project, recipe):
    run = f"experiment=recipe/{recipe} compile=true dataloader.micro_batch_size=4"
    layouts = ["strategy=ddp", "strategy=fsdp"][: IS_LONG * (1 if recipe in WITH_CLOSURE else 2)]
    for number, layout in enumerate(["", *layouts]):
        project.run(f"{run} name=a{number} callbacks=compiles {layout}")
        assert_as_by_hand(project.folder(f"a{number}"), recipe)
        counts = [
            row["graphs"] for row in metrics_of(project.folder(f"a{number}")) if "graphs" in row
        ]
        assert counts[0] > 0 and (counts[3] == counts[5] or recipe == "sampled"), counts


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("precision=16-mixed", ["loss scale", "bf16-mixed"]),
        pytest.param("strategy=fsdp", ["FSDP", "strategy=ddp"], marks=pytest.mark.slow),
    ],
)
def test_a_closure_is_refused_where_it_cannot_work(here, change, words):
    here.refused(f"experiment=recipe/lbfgs name=a {change}", "LBFGS", *words)
    assert not metrics_of(here.folder("a"))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES if IS_LONG else ["gan", "sampled"])
def test_verify_profile_and_tune_know_of_it(here, recipe):
    run = f"experiment=recipe/{recipe}"
    here.run(f"{run} mode=verify name=verify")
    assert all(here.result("verify")["checks"].values())
    here.run(f"{run} mode=profile name=profile")
    assert here.result("profile")["step_seconds"]["optimizer"] > 0
    here.run(f"{run} mode=tune tune.seconds=1 name=tune")
    assert here.result("tune")["trials"][0]["samples_per_second"] > 0
