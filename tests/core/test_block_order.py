"""Under FSDP, ranks that leave the order of the last pass, on one node and across nodes."""

import pytest

pytestmark = pytest.mark.slow

MODEL = """
import os
import torch
from torch import nn

from app.core.distributed.process_group import ProcessGroup

if os.environ["LINKS"] == "gloo":  # as between nodes
    ProcessGroup._links = None


class Late(nn.Module):
    def __init__(self, who):
        super().__init__()
        self.blocks, self.who = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), who
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, inputs):
        self.passes += self.training
        swaps = self.passes == 5 and self.who in ("all", torch.distributed.get_rank())
        for number in [0, 2, 1] if swaps else [0, 1, 2]:
            inputs = self.blocks[number](inputs)
        return inputs
"""


@pytest.mark.parametrize("links", ["sockets", "gloo"])
def test_a_late_change_of_order_stops_the_run_unless_all_ranks_make_it(project, links):
    project.write("mine.py", MODEL)
    project.environment["LINKS"] = links
    run = "experiment=parts model._target_=mine.Late strategy=fsdp"
    project.refused(f"{run} +model.who=1", "only some ranks run model.blocks.1")
    project.run(f"{run} +model.who=all name=a")
    assert project.result("a")["step"] == 6
