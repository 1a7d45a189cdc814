"""The memory and the pauses of models with 100 million parameters."""

import statistics
import time

from app.core.checkpoint.checkpointer import Checkpointer
from tests.benchmarks.measuring import row
from tests.benchmarks.throughput import against_itself
from tests.harness import metrics_of
from tests.lab.lab import note

LINEAR = (
    "experiment=noisy model=null +model._target_=large.Wide ~model.dropout ~model.norm "
    "+model.layers=24 +model.width=2048 optimizer.lr=0.00001 train.validate_every=1000"
)


def model_memory(bench, data, rounds):
    """Of all the run's processes, from its start to its last checkpoint."""
    plain, sharded = (
        bench.seconds_and_peak(f"{LINEAR} train.max_steps=3 strategy={strategy}")[1] / 1e6
        for strategy in ("none", "fsdp")
    )
    row("Peak memory, 2 FSDP ranks together", sharded, "plain torch", plain, "MB")


def _megabytes_of_a_step(bench, overrides, figure):
    """`figure` is one that `allocations.Peak` logs."""
    name = str(time.monotonic_ns())
    bench.run(
        f"{overrides} name={name} train.max_steps=1 optimizer=sgd optimizer.momentum=0 "
        "+callbacks.peak._target_=allocations.Peak"
    )
    return metrics_of(bench.folder(name))[0][figure] / 1e6


def recompute(bench, data, rounds):
    """A step's peak also holds gradients. A batch of one window tells how much they take."""
    run = (
        f"experiment=shakespeare paths.data={data} callbacks=none debug=quick data.context=256 "
        "model.layers=14 model.width=768 model.heads=12 ~optimizer.betas dataloader.drop_last=false"
    )

    def activations(overrides):
        # In the second micro-batch, all gradients are there beside the activations.
        peak, gradients = (
            _megabytes_of_a_step(bench, f"{run} {overrides} {sizes}", "peak")
            for sizes in (
                "dataloader.batch_size=8 dataloader.micro_batch_size=4",
                "dataloader.batch_size=2 dataloader.micro_batch_size=1 data.context=1",
            )
        )
        return peak - gradients

    with_it, without = activations("strategy.recompute=true"), activations("")
    row("A GPT's activations, with `recompute`", with_it, "without", without, "MB")


def low_precision(bench, data, rounds):
    run = f"{LINEAR} strategy=fsdp precision=bf16-mixed dataloader.batch_size=4"
    low, usual = (
        _megabytes_of_a_step(bench, f"{run} strategy.low_precision={is_low}", "kept")
        for is_low in (True, False)
    )
    row("What an FSDP rank keeps for backward, with `low_precision`", low, "without", usual, "MB")


class Pauses:
    """A callback that notes how long each save keeps the loop waiting."""

    def on_start(self, run):
        save = Checkpointer.save

        def timed(checkpointer, *arguments):
            began = time.perf_counter()
            save(checkpointer, *arguments)
            note("pauses", seconds=time.perf_counter() - began)

        Checkpointer.save = timed


def checkpoint_pause(bench, data, rounds):
    """The run's last save is the blocking one."""
    for strategy in ("none", "fsdp"):
        pauses, blocking = [], []
        for _ in range(rounds):
            bench.run(
                f"{LINEAR} strategy={strategy} train.epochs=99 train.max_steps=40 "
                f"train.checkpoint_every=20 +callbacks.pauses._target_={__name__}.Pauses"
            )
            *_, pause, last = (each["seconds"] for each in bench.notes("pauses"))
            pauses.append(pause)
            blocking.append(last)
        what = f"The pause for a checkpoint, `strategy={strategy}`"
        row(what, statistics.median(pauses), "a blocking save", statistics.median(blocking))


def exact_fsdp(bench, data, rounds):
    for workload, place, size in [("CNN", "fashion_mnist", 64), ("GPT", "tinyshakespeare.txt", 6)]:
        common = f"data.root={data / place} strategy=fsdp devices=2 channels_last=false"
        common += f" dataloader.micro_batch_size={size}"
        variants = {"FSDP with `exact=true`": "exact=true"}
        against_itself(bench, workload, common, {"without": ""}, variants, 2 * rounds, ranks=2)
