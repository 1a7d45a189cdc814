"""Notices that appear only if they change what the user should do."""

import pytest

from app.runs import summary

SLOW = "experiment=slow train.max_steps=3"
STREAM = """
import lab, torch

class Stream(torch.utils.data.IterableDataset):
    def __init__(self, **settings):
        self.samples = lab.Slow(**settings)

    def __iter__(self):
        return (self.samples[index] for index in range(32))
"""


def test_a_short_run_on_a_cpu_has_no_notice(here):
    output = here.run(f"{SLOW} exact=true name=a")
    assert "cudnn=" not in output and "workers" not in output


@pytest.mark.parametrize(("target", "count"), [("lab.Slow", 1), ("stream.Stream", 0)])
def test_a_long_wait_brings_advice_if_workers_can_help(here, monkeypatch, target, count):
    monkeypatch.setattr(summary, "_LEAST_SECONDS_WAITED", 0.05)
    here.write("stream.py", STREAM)
    run = f"{SLOW} name=a data.train._target_={target} data.train.wait=0.02"
    assert here.run(run).count("try dataloader.num_workers=auto") == count
    assert "workers" not in here.run(run)  # it has finished
