"""What a strategy resolves to, for machines that the tests do not have."""

import pytest

from app.config.schema import Config, Strategy
from app.errors import Refusal
from app.runtime.allocation import Allocation, allocation
from app.runtime.placement import resolve
from app.sweeps.resources import Shape, request, shape_of


def config(strategy, force=False, **keys):
    return Config(strategy=Strategy(strategy, force), **keys)


@pytest.mark.parametrize(
    ("asked", "gpus", "expected"),
    [
        (config("none"), 0, ("none", 1, [])),
        (config("none"), 4, ("none", 1, [0])),
        (config("none", devices=[2]), 4, ("none", 1, [2])),
        (config("auto"), 0, ("none", 1, [])),
        (config("auto", devices=3), 0, ("ddp", 3, [])),
        (config("auto"), 1, ("none", 1, [0])),
        (config("auto"), 4, ("ddp", 4, [0, 1, 2, 3])),
        (config("ddp"), 0, ("ddp", 2, [])),
        (config("fsdp"), 0, ("fsdp", 2, [])),
        (config("fsdp"), 1, ("none", 1, [0])),
        (config("fsdp", force=True), 1, ("fsdp", 1, [0])),
        (config("ddp", devices=[3, 1]), 4, ("ddp", 2, [3, 1])),
    ],
)
def test_the_table(asked, gpus, expected):
    placement = resolve(asked, gpus, None)
    assert (placement.strategy, placement.world_size, placement.gpus) == expected
    assert bool(placement.notices) == (asked.strategy.name not in ("auto", expected[0]))


@pytest.mark.parametrize(
    ("asked", "gpus", "started", "words"),
    [
        (config("ddp", devices=4), 2, None, "needs 4 GPUs, and torch sees 2"),
        (config("ddp", devices=[0, 2]), 2, None, "needs 3 GPUs, and torch sees 2"),
        (config("none"), 0, Allocation("torchrun", 2, 1), "torchrun started 2"),
        (config("ddp", devices=4), 0, Allocation("SLURM", 2, 1), "devices=4, but SLURM started 2"),
        (config("ddp"), 0, Allocation("SLURM", 1, 2), "nodes=1, but SLURM started ranks on 2"),
    ],
)
def test_refusals(asked, gpus, started, words):
    with pytest.raises(Refusal, match=words):
        resolve(asked, gpus, started)


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[008-009]", "gpu008"), ("a1,b[2,4]", "a1"), ("r[1-2]n[3,5]", "r1n3")]
)
def test_ranks_meet_on_the_first_node_of_a_step(monkeypatch, nodes, first):
    step = {"NUM_TASKS": "4", "NUM_NODES": "2", "TASKS_PER_NODE": "2(x2)", "NODELIST": nodes}
    for name, value in {f"STEP_{k}": v for k, v in step.items()}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("SLURM_PROCID", "3")
    monkeypatch.setenv("SLURM_LOCALID", "1")
    assert allocation().address[0] == first


def test_a_partition_with_gpus_gives_each_rank_one():
    unset = dict.fromkeys(
        ["cpus_per_task", "cpus_per_gpu", "gpus_per_node", "gpus_per_task", "gres"]
    )
    settings = unset | {"nodes": 1, "tasks_per_node": 1, "signal_delay_s": 120, "timeout_min": 60}
    asked = config("ddp", nodes=2, devices=4)
    asked.dataloader.num_workers = 3
    derived = request(shape_of(asked, 8, settings), [asked], settings)
    keys = ["nodes", "tasks_per_node", "gpus_per_node", "cpus_per_task"]
    assert [derived[key] for key in keys] == [2, 4, 4, 4]
    assert shape_of(config("auto"), 8, settings) == Shape(1, 8, gpus_a_node=8)
    assert shape_of(config("ddp", accelerator="cpu"), 8, settings) == Shape(1, 2, gpus_a_node=0)
