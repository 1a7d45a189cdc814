"""Named optimizers and torch's schedulers: what they log, say and refuse."""

import math
import re

import pytest
import torch

from tests.by_hand import stopped_after
from tests.harness import ROOT, metrics_of
from tests.lab import recipes

GAN, PAIR, PLATEAU = (f"experiment=recipe/{name}" for name in ("gan", "pair", "plateau"))
ONE_CYCLE = (
    "experiment=recipe/base scheduler._target_=torch.optim.lr_scheduler.OneCycleLR "
    "+scheduler._partial_=true +scheduler.max_lr=0.1"
)
BY_STEP = "train.scheduler_interval=step"


def logged(folder, name):
    return {row["step"]: row[name] for row in metrics_of(folder) if name in row}


def test_each_update_logs_under_its_name_also_one_that_steps_leave_out(here):
    output = here.run(f"{GAN} name=a train.log_every=4 train.epochs=3 ~data.val")
    folder = here.folder("a")
    assert list(logged(folder, "train/generator/loss")) == [3, 7, 9]
    assert logged(folder, "train/critic/grad_norm").keys() >= {4, 8, 9}
    assert logged(folder, "train/generator/lr")[7] == 0.025 and not logged(folder, "train/loss")
    assert "the objective is train/critic/loss" in output
    here.run(f"{GAN} name=b train.log_every=4 train.epochs=3 seed=1")
    assert "logged losses first differ at step 3" in here.run("diff outputs/a outputs/b", status=1)


def test_the_average_covers_all_optimizers(here):
    here.run(f"{GAN} name=one train.max_steps=2 train.ema=0.5 optimizers.generator.every=1")
    for steps in (1, 2):
        here.run(f"{GAN} name=s{steps} train.max_steps={steps} optimizers.generator.every=1")
    found, *ends = (torch.load(here.folder(name) / "weights.pt") for name in ("one", "s1", "s2"))
    torch.testing.assert_close(found, {key: (ends[0][key] + ends[1][key]) / 2 for key in found})


def test_an_overflow_in_one_optimizers_gradient_skips_them_all(here):
    here.run(
        f"{PAIR} task._target_=recipes.overflowing precision=16-mixed train.max_steps=1 name=a"
    )
    assert logged(here.folder("a"), "train/grad_norm") == {1: None}
    torch.manual_seed(0)
    initial = dict(recipes.net().state_dict())
    torch.testing.assert_close(torch.load(here.folder("a") / "weights.pt"), initial, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (f"{GAN} train.updates=[critic,generater]", ["no optimizer 'generater'", "'generator'"]),
        (f"{GAN} train.updates=[critic]", ["optimizers.generator would never be used"]),
        (f"{GAN} train.updates=[critic,critic,generator]", ["2 times", "every: 2"]),
        ("train.updates=[critic]", ["`optimizers`"]),
        (f"{GAN} optimizers.critic.parameters=[critc.*]", ["'critc.*' matches none", "'critic.*'"]),
        (f"{GAN} optimizers.critic.parameters=[critic.0.*]", ["critic.2.weight and 1 more"]),
        (f"{GAN} optimizers.critic.parameters=[*]", ["optimizers.generator gets no parameter"]),
        (f"{GAN} optimizers.critic.parameters=critic", ["list of patterns"]),
        (f"{GAN} +optimizers.critic.evry=2", ["optimizers.critic.evry", "'every'"]),
        (f"{GAN} optimizers.generator.every=0", ["every=0"]),
        (f"{GAN} +optimizers.critic.every=3", ["no optimizer"]),
        (f"{GAN} +optimizer.lr=1", ["no effect", "optimizers.critic.optimizer.lr"]),
        (f"{GAN} objective=train/generator/loss", ["train/critic/loss"]),
        (f"{GAN} train.scheduler_interval=null", ["generator.scheduler", "scheduler_interval"]),
        (f"{GAN} train.scheduler_interval=batch", ["step or epoch"]),
        (
            f"{GAN} train.updates=null optimizers.generator.optimizer._target_=torch.optim.LBFGS",
            ["LBFGS", "train.updates"],
        ),
        (f"{ONE_CYCLE} +scheduler.total_steps=from_run", ["train.scheduler_interval=step"]),
        (f"{ONE_CYCLE} +scheduler.total_steps=5 {BY_STEP}", ["ends after 5 steps", "from_run"]),
        (f"{ONE_CYCLE} {BY_STEP}", ["cannot build scheduler", "total_steps"]),
        (f"{PLATEAU} +scheduler.mode=max", ["mode=max", "goal is min"]),
    ],
    ids=lambda text: text[-40:] if isinstance(text, str) else "",
)
def test_bad_input_is_refused_before_training(here, run, words):
    here.refused(f"{run} name=a", *words)
    assert not metrics_of(here.folder("a"))


def test_an_extended_run_says_that_its_schedule_is_stretched_and_follows_the_new_one(here):
    run = f"{ONE_CYCLE} +scheduler.total_steps=from_run {BY_STEP}"
    here.run(f"{run} name=a")
    assert "now spans 12 steps, not 6" in here.run(f"{run} name=a train.epochs=4")
    here.run(f"{run} name=long train.epochs=4")
    extended, long = (logged(here.folder(name), "train/lr") for name in ("a", "long"))
    assert [extended[step] for step in range(7, 13)] == [long[step] for step in range(7, 13)]


def test_so_does_a_function_of_the_step_unless_it_is_constant(here):
    for name, is_stretched in [("Cosine", True), ("Constant", False)]:
        run = f"experiment=recipe/base scheduler._target_=app.schedules.{name} name={name}"
        here.run(run)
        assert ("now spans 9 steps" in here.run(f"{run} train.epochs=3")) == is_stretched


def test_and_one_that_was_given_the_old_length_as_a_number(here):
    run = (
        "experiment=recipe/base scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR "
        "+scheduler._partial_=true +scheduler.T_max=2 train.scheduler_interval=epoch name=a"
    )
    here.run(run)
    assert logged(here.folder("a"), "train/lr")[4] == pytest.approx(
        0.05 * (1 + math.cos(math.pi / 2))
    )
    assert "made for 2 epochs" in here.run(f"{run} train.epochs=3")


def test_a_branch_follows_its_own_rates_and_optimizers(here):
    here.run(f"{GAN} name=a {stopped_after(4)}", status=143)
    change = "+optimizers.generator.optimizer.lr=0.4"
    change += " optimizers.critic.optimizer._target_=torch.optim.AdamW"
    output = here.run(f"resume=outputs/a name=b callbacks=none {change}")
    assert logged(here.folder("b"), "train/generator/lr") == {5: 0.2, 6: 0.2}
    assert "optimizers.critic has been replaced" in output and "generator has been" not in output


def test_under_a_plateau_the_validations_belong_to_the_experiment(here):
    here.run(f"{PLATEAU} name=a {stopped_after(2)}", status=143)
    here.refused(f"{PLATEAU} name=a train.validate_every=2", "another experiment", "validate_every")


def test_a_branch_with_another_patience_keeps_the_rate_that_a_plateau_gave(here):
    here.run(f"{PLATEAU} name=a {stopped_after(4)}", status=143)
    output = here.run("resume=outputs/a name=b callbacks=none scheduler.patience=9")
    assert logged(here.folder("b"), "train/lr") == {5: 0.05, 6: 0.05} and "starts over" in output


def test_a_scheduler_on_the_command_line_as_the_docs_give_it(here):
    page = (ROOT / "docs/reference/recipes.md").read_text().replace("\\\n", "")
    (command,) = re.findall(r"^samerun (scheduler=null .*)", page, re.M)
    here.run(f"{command} name=a train.epochs=6 optimizer.lr=0.01")
    rates = logged(here.folder("a"), "train/lr")
    assert (rates[100], rates[120]) == pytest.approx((0.01, 0.001))


def test_the_last_validation_of_a_short_run_does_not_reach_the_plateau(here):
    run = f"{PLATEAU} train.validate_every=2 scheduler.patience=0"
    here.run(f"{run} name=a train.max_steps=3")
    here.run(f"{run} name=a")
    here.run(f"{run} name=whole")
    assert here.sha("a") == here.sha("whole")


@pytest.mark.slow
def test_a_function_that_makes_a_scheduler_is_one_of_torchs(here):
    here.run(
        "experiment=recipe/base scheduler._target_=transformers.get_linear_schedule_with_warmup "
        "+scheduler._partial_=true +scheduler.num_warmup_steps=2 name=a "
        f"+scheduler.num_training_steps=from_run {BY_STEP}"
    )
    rates = list(logged(here.folder("a"), "train/lr").values())
    assert rates == pytest.approx([0, 0.05, 0.1, 0.075, 0.05, 0.025])


def test_a_branch_takes_a_new_rate_under_a_warm_up_from_zero(here):
    scheduler = f"scheduler._target_=stateful.warm_up +scheduler._partial_=true {BY_STEP}"
    here.run(f"experiment=recipe/base {scheduler} name=a {stopped_after(4)}", status=143)
    here.run("resume=outputs/a name=b callbacks=none ++optimizer.lr=0.001")
    assert logged(here.folder("b"), "train/lr") == {5: 0.001, 6: 0.001}


def test_a_plateau_follows_a_new_objective(here):
    run = f"{PLATEAU} task._target_=stateful.scored scheduler.patience=0 scheduler.threshold=0"
    here.run(f"{run} name=a")
    here.run("resume=outputs/a name=b objective=val/score goal=max train.epochs=3")
    scores = list(logged(here.folder("b"), "val/score").values())
    assert scores == sorted(scores) and set(logged(here.folder("b"), "train/lr").values()) == {0.1}


def test_a_function_may_make_a_plateau(here):
    scheduler = "scheduler._target_=stateful.plateau +scheduler._partial_=true"
    here.run(f"experiment=recipe/base {scheduler} train.epochs=3 name=a")
    assert logged(here.folder("a"), "train/lr")[7] == 0.05
