"""What a strategy resolves to, and what a GPU is told, on machines that the tests do not have."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from app.config.schema import Config, Strategy
from app.core.distributed.allocation import Allocation, allocation
from app.core.distributed.precision import Precision
from app.core.loading import transfer
from app.core.loading.bad_samples import BadSample
from app.core.notices import Notices
from app.errors import Refusal
from app.launch import driver
from app.launch.devices import choose_placement, resolve, usable_gpu_count
from app.launch.gpus import Build
from app.sweeps.slurm_resources import JobShape, PerGpuShare, sbatch_settings, shape_of
from tests.simulated_gpu import built_driver


def config(strategy, force=False, replicas=1, **keys):
    return Config(strategy=Strategy(strategy, force, replicas=replicas), **keys)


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
        (config("fsdp", devices=3, replicas=2), 0, None, "does not divide the 3 ranks"),
        (config("fsdp", devices=2, replicas=2), 0, None, "nothing is sharded"),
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
    derived = sbatch_settings(shape_of(asked, 8, settings), [asked], settings, PerGpuShare())
    keys = ["nodes", "tasks_per_node", "gpus_per_node", "cpus_per_task"]
    assert [derived[key] for key in keys] == [2, 4, 4, 4]
    assert shape_of(config("auto"), 8, settings) == JobShape(1, 8, gpus_per_node=8)
    assert shape_of(config("ddp", accelerator="cpu"), 8, settings) == JobShape(
        1, 2, gpus_per_node=0
    )


FOR_CPUS = Build("2.13.0+cpu", None, [])
FOR_CUDA_13 = Build("2.13.0", "13.0", ["sm_75", "sm_80", "sm_86", "sm_90", "compute_120"])


@pytest.fixture
def machine(monkeypatch):
    library = str(built_driver())

    def install(build, cuda=13000, error=0, first=80, others=80, cards=2, slices=0):
        monkeypatch.setenv("SIMULATED_GPUS", str(cards))
        monkeypatch.setenv("SIMULATED_DRIVER", f"{cuda} {error} {first} {others} {slices}")
        monkeypatch.setattr("app.launch.gpus._build", lambda: build)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards if build.cuda else 0)
        driver.ask_cuda.cache_clear()

    monkeypatch.setattr(driver, "_NVML", library)
    monkeypatch.setattr(driver, "_CUDA", library)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield install
    driver.ask_cuda.cache_clear()


@pytest.mark.parametrize("card", [{}, {"first": 89}, {"first": 121}, {"cuda": 14000}])
def test_where_the_build_fits_cuda_is_not_asked(machine, card):
    machine(FOR_CUDA_13, **card)
    placement = choose_placement(config("auto"))
    assert (placement.gpus, placement.notices) == ([0, 1], [])
    assert driver.ask_cuda.cache_info().misses == 0


def test_a_build_for_cpus_says_what_to_install_unless_the_gpus_are_unwanted(machine, here):
    machine(FOR_CPUS, cuda=12040)
    install = "install torch==2.13.0+cu126 --index-url https://download.pytorch.org/whl/cu126"
    run, shown = "experiment=plain train.max_steps=1 name=a", {"CUDA_VISIBLE_DEVICES": "0,1"}
    here.refused(f"{run} accelerator=gpu", "built without CUDA", install, env=shown)
    output = here.run(run, env=shown)
    assert "THIS RUN USES NO GPU" in output and install in output
    assert not choose_placement(config("auto", accelerator="cpu")).notices


@pytest.mark.parametrize("visible", ["", "-1"])
def test_hidden_gpus_are_not_missed(machine, monkeypatch, visible):
    machine(FOR_CPUS, error=100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert not choose_placement(config("auto")).notices


@pytest.mark.parametrize(
    ("card", "words"),
    [
        (
            {"cuda": 12040},
            r"built for CUDA 13.0, and the Simulated GPU's driver "
            r"supports only CUDA 12.4.*\n.*\+cu126",
        ),
        ({"cuda": 12080, "first": 120}, r"\+cu129"),
        ({"first": 70}, r"no kernels for the Simulated GPU \(sm_70\).*\n.*\+cu126"),
        ({"cuda": 11080}, "No build is known"),
    ],
)
def test_a_build_that_would_fail_on_the_gpu_is_refused(machine, card, words):
    machine(FOR_CUDA_13, **card)
    with pytest.raises(Refusal, match=words):
        choose_placement(config("auto"))


def test_an_old_card_matters_only_to_a_run_that_uses_it(machine):
    machine(FOR_CUDA_13, others=61)
    assert choose_placement(config("none")).gpus == [0]
    with pytest.raises(Refusal, match="without GPU 1"):
        choose_placement(config("auto"))


@pytest.mark.parametrize("broken", [{"error": 803}, {"error": 100, "slices": 1}])
def test_a_driver_that_offers_nothing_is_named(machine, broken):
    machine(FOR_CUDA_13, **broken)
    placement = choose_placement(config("auto"))
    assert not placement.gpus and f"CUDA error {broken['error']}" in placement.notices[0]


def test_mig_slices_are_counted_as_cuda_does_and_auto_takes_one(machine):
    machine(FOR_CUDA_13, cards=4, slices=1)
    assert choose_placement(config("auto")).gpus == [0]
    with pytest.raises(Refusal, match="torch sees 1"):
        choose_placement(config("ddp", devices=4))
    machine(FOR_CUDA_13, cards=1, slices=7)
    placement = choose_placement(config("auto"))
    assert (placement.gpus, usable_gpu_count()) == ([0], 1) and "MIG" in placement.notices[0]
    assert choose_placement(config("none", devices=[5])).gpus == [5]


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_on_a_gpu_recurrent_layers_leave_bf16_autocast(monkeypatch, kind):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    original, notices = kind(2, 3), Notices()
    Precision("bf16-mixed", torch.device("cuda"), notices).work_around_autocast(original)
    layer = copy.deepcopy(original)
    torch.nn.init.zeros_(original.weight_ih_l0)
    inputs = torch.randn(4, 2).bfloat16()
    expected, state = kind.forward(layer, inputs.float())
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(inputs)[0], expected)
        packed = layer(torch.nn.utils.rnn.pack_sequence([inputs]))[0]
        assert packed.data.dtype == layer(inputs, hx=state)[0].dtype == torch.float32
        assert torch.is_autocast_enabled("cpu")
    assert "run in fp32" in notices.texts[0]


@pytest.fixture
def told(monkeypatch):
    """What CUDA is told about tensors, each known by its length. The meta device stands in."""
    log = []

    @contextmanager
    def on_stream(stream):
        log.append("aside")
        yield
        log.append("back")

    def pin(tensor):
        if len(tensor) == 9 and log[-1] == "aside":
            raise torch.OutOfMemoryError
        log.append(f"copy {len(tensor)}")
        return tensor

    copying = SimpleNamespace(record_event=lambda: log[-2])
    computing = SimpleNamespace(wait_event=lambda event: log.append(f"wait for {event}"))
    monkeypatch.setattr(transfer, "_copying_stream", lambda device: copying)
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: computing)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, _: log.append(f"keep {len(t)}"))
    return log


def test_the_next_copy_begins_before_this_batch_is_used_and_a_bad_sample_keeps_its_place(told):
    bad = BadSample()
    inputs = [{"x": torch.ones(1)}, {"x": torch.ones(2)}, bad]
    stream = transfer.prefetch_to_device(iter(inputs), torch.device("meta"), ahead=1)
    assert next(stream)["x"].is_meta
    assert ", ".join(told) == "aside, copy 1, back, aside, copy 2, back, wait for copy 1, keep 1"
    assert len(next(stream)["x"]) == 2 and told[8:] == ["wait for copy 2", "keep 2"]
    assert list(stream) == [bad]


def test_what_moves_itself_or_finds_no_room_is_moved_when_it_is_due(told):
    class Graph:
        def __init__(self):
            self.nodes = torch.ones(3)

        to = mock.Mock(side_effect=lambda device: told.append("to"))

    inputs = iter([(torch.ones(9), Graph()), "unread"])
    assert next(transfer.prefetch_to_device(inputs, torch.device("meta"), ahead=0))[0].is_meta
    assert told == ["aside", "back", "copy 9", "to"] and list(inputs) == ["unread"]
