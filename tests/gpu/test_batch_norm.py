"""batch_norm=global on GPUs."""

import pytest

from tests.gpu.devices import ONE, on
from tests.training.test_batch_norm import RUN, assert_all_as_by_hand

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_a_plain_loops_weights(project):
    layout = f"{on('ddp')} dataloader.micro_batch_size=4"
    assert_all_as_by_hand(project, layout, ["Convolutions", "Penalized", "Contrastive"])


def test_one_hash_in_half_precision(project):
    run = f"{RUN} model.kind=Noisy exact=true precision=16-mixed"
    project.run(f"{run} {ONE} name=one")
    project.run(f"{run} {on('ddp')} name=two")
    assert project.sha("one") == project.sha("two")
