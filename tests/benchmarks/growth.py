"""Memory and time that must shrink with sharding, and stay flat with more data or more steps."""

import gc

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from app.data.images import GreyImages
from tests.benchmarks.measuring import row
from tests.benchmarks.throughput import samerun
from tests.benchmarks.turns import race
from tests.benchmarks.workloads import Garments
from tests.lab.lab import note


class Census:
    """A callback that counts all tensors on its rank at an update, when the gradients are there."""

    every_rank = True

    def on_start(self, run):
        register_optimizer_step_post_hook(self._count)

    def _count(self, optimizer, *_):
        tensors = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
        tensors += [p.grad for group in optimizer.param_groups for p in group["params"]]
        own = [getattr(tensor, "to_local", lambda t=tensor: t)() for tensor in tensors]
        storages = [tensor.untyped_storage() for tensor in own if type(tensor) in _PLAIN]
        note("tensors", bytes=sum({s.data_ptr(): s.nbytes() for s in storages}.values()))


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def sharding(bench, data, rounds):
    held = {}
    for strategy in ("ddp", "fsdp"):
        bench.run(
            f"experiment=shakespeare_large paths.data={data} strategy={strategy} devices=2 "
            "dataloader.batch_size=2 debug=quick callbacks=none "
            "+callbacks.census._target_=tests.benchmarks.growth.Census"
        )
        held[strategy] = max(note["bytes"] for note in bench.notes("tensors")) / 1e6
        (bench.path / "tensors.jsonl").unlink()
    row("Tensors on a rank, large GPT, FSDP on 2 ranks", held["fsdp"], "DDP", held["ddp"], "MB")


def repeated_garments(root, times):
    garments = Garments(root)
    pixels, labels = garments.images.repeat(times, 1, 1), torch.tensor(garments.labels * times)
    return GreyImages(pixels, labels, mean=72.9, std=90.0, pad=2, flip=True)


def more_data(bench, data, rounds):
    bench.write(
        "conf/data/repeated.yaml",
        f"train: {{_target_: {__name__}.repeated_garments, root: {data}/fashion_mnist, times: 1}}",
    )
    runs = {times: f"data=repeated data.train.times={times}" for times in (1, 10)}
    beyond = {}
    for times, run in runs.items():
        bench.run(f"--config-dir conf {run} name={times} train.max_steps=200")
        result = bench.result(str(times))
        # Each image is held padded to 32×32 and mirrored, with a label of 8 bytes.
        itself = result["data_sizes"]["train"] * (2 * 32 * 32 + 8)
        beyond[times] = (result["memory"]["host_peak_bytes"] - itself) / 1e6
    contenders = [samerun(bench, times, "MLP", run) for times, run in runs.items()]
    best = race(contenders, 2 * rounds)
    step = {times: 1000 / best[times].steps_a_second() for times in runs}
    row("A step of the MLP, on 600,000 images", step[10], "on 60,000", step[1], "ms")
    row("Memory beyond those images", beyond[10], "on 60,000", beyond[1], "MB")


def more_steps(bench, data, rounds):
    def peak(steps):
        run = "strategy=ddp dataloader.num_workers=1 train.validate_every=200"
        run += f" train.checkpoint_every=200 train.max_steps={steps}"
        return bench.seconds_and_peak(run)[1] / 1e6

    row("Memory, 6,000 steps of DDP with workers", peak(6000), "600 steps", peak(600), "MB")
