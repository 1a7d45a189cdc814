"""The host stays ahead of the GPU: it waits only where it must."""

from collections import Counter

import pytest

from tests.core.test_large_models import DECODER
from tests.gpu.devices import ONE, on

pytestmark = pytest.mark.gpu

COUNTING = "+callbacks.waits._target_=on_gpu.Waits"
STEPS = 8  # the first three are audited, and the last is followed by scoring and saving
CNN = "model=cnn model.dropout=0.1 dataloader.batch_size=16 debug.eval_batches=1 train.clip_norm=1"
BLOCKS = f"{DECODER} data.train.size=160 dataloader.micro_batch_size=4"


def waits_of(project, run, steps=STEPS):
    """Return each rank's waits by the number of steps before them, with their source lines."""
    (project.path / "waits.jsonl").unlink(missing_ok=True)
    project.run(f"{run} {COUNTING} train.max_steps={steps} train.log_every=1")
    waits = {}
    for note in project.notes("waits"):
        waits.setdefault((note["rank"], note["after_step"]), []).append(note["line"])
    return waits


def assert_one_wait_in_audited_steps_and_none_in_others(waits):
    assert (0, STEPS) in waits  # which shows that they are counted
    for (_, after_step), lines in waits.items():
        if after_step < STEPS:
            assert len(lines) <= (after_step in (1, 2, 3)), (after_step, Counter(lines))


@pytest.mark.parametrize("strategy", ["none", "ddp", "fsdp"])
@pytest.mark.parametrize(
    "settings",
    [
        "precision=32-true train.max_bad_steps=1 train.ema=0.9",
        "precision=16-mixed dataloader.micro_batch_size=4",
        "precision=bf16-mixed exact=true dataloader.micro_batch_size=4 channels_last=false",
    ],
)
def test_an_ordinary_step_never_waits_and_an_audited_one_waits_once(project, strategy, settings):
    waits = waits_of(project, f"{CNN} {on(strategy)} {settings}")
    assert_one_wait_in_audited_steps_and_none_in_others(waits)


@pytest.mark.parametrize(
    "run",
    [
        f"{BLOCKS} {on('fsdp')} strategy.recompute=true",
        f"experiment=recipe/contrast {ONE} dataloader.batch_size=2 dataloader.micro_batch_size=1",
        f"experiment=lit {ONE} dataloader.batch_size=2",
        f"experiment=noisy {ONE} data.train.size=160 dataloader.num_workers=1",
    ],
    ids=["recompute", "batch_loss", "lightning", "workers"],
)
def test_nor_do_other_kinds_of_step(project, run):
    assert_one_wait_in_audited_steps_and_none_in_others(waits_of(project, run))


def test_scoring_under_fsdp_does_not_wait_in_each_pass(project):
    run = f"{BLOCKS} {on('fsdp')} data.val.size=80"
    few, many = (
        waits_of(project, f"{run} dataloader.eval_batch_size={size}", steps=1)[0, 1]
        for size in (40, 2)
    )
    assert Counter(many) == Counter(few)


def test_a_write_that_scoring_makes_under_fsdp_is_still_found(project):
    project.write(
        "writes.py",
        """import lab

def fit(model, batch, **options):
    if not model.training:
        model.last.bias.data += 1
    return lab.fit(model, batch, **options)
""",
    )
    run = f"experiment=plain {on('fsdp')} task._target_=writes.fit dataloader.batch_size=4"
    project.refused(run, "changes the parameter model.last.bias")
