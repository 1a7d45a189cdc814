"""Samples a second, of loops that take turns."""

import functools
import multiprocessing
import os
from multiprocessing import forkserver
from unittest import mock

import torch

from tests.benchmarks import peers as loops
from tests.benchmarks.measuring import row
from tests.benchmarks.turns import Contender, race
from tests.benchmarks.workloads import WORKLOADS

WORKERS = sorted({0, 1, 2, min(4, os.cpu_count()), min(8, os.cpu_count())})
WITHOUT_END = (
    "train.max_steps=100000000 train.validate_every=100000000 train.checkpoint_every=100000000"
)
ENDLESS = (
    f"{WITHOUT_END} scheduler.warmup_steps=0 optimizer.lr={loops.RATE} dataloader.drop_last=true "
    "callbacks=none"
)


def samerun(bench, name, workload, overrides, workers=0, ranks=1):
    work = WORKLOADS[workload]

    def start(address):
        return bench.start(
            f"--config-dir conf {work.overrides} {ENDLESS} {overrides} "
            f"dataloader.num_workers={workers} task._target_=tests.benchmarks.turns.Ticking "
            f"+task.task={work.task} +task.address={address}"
        )

    return Contender(bench.path, name, start, workers, ranks)


@functools.cache
def _fork_server(waits_passively):
    """torch reads OMP_WAIT_POLICY as it is imported."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([loops.__name__])
    with mock.patch.dict(os.environ, {"OMP_WAIT_POLICY": "passive"} if waits_passively else {}):
        server.ensure_running()
    return server


def peer(bench, name, loop, *arguments, workers=0, ranks=1, is_tuned=False):
    """A tuned peer's idle threads sleep if it has workers, as samerun's do."""
    context = multiprocessing.get_context("forkserver")

    def start(address):
        connect = _fork_server(is_tuned and workers > 0).connect_to_new_process
        for rank in range(ranks):
            own = (rank,) if ranks > 1 else ()
            with mock.patch.object(forkserver, "connect_to_new_process", connect):
                context.Process(target=loop, args=(address, *arguments, *own)).start()

    return Contender(bench.path, name, start, workers, ranks)


AT_DEFAULTS, AT_BEST = "the best peer at its defaults", "the best peer, tuned"


def peers_on(bench, workload, root, build=None, workers=WORKERS):
    """Return all four peers at their defaults, and tuned: with a fused AdamW and passive waiting.

    Plain torch tries each number of workers. The others add to it, and so try the two ends.
    """
    contenders = []
    for name, is_tuned in [(AT_DEFAULTS, False), (AT_BEST, True)]:
        for library in loops.PEERS:
            for n in workers if library == "plain torch" else sorted({workers[0], workers[-1]}):
                arguments = workload, root, library, n, build, is_tuned
                contenders.append(
                    peer(bench, name, loops.per_sample, *arguments, workers=n, is_tuned=is_tuned)
                )
                contenders[-1].label = f"{name} ({library})"
    return contenders


def compare(workload, best, ours, theirs, what):
    one, other, batch = best[ours], best[theirs], WORKLOADS[workload].batch
    ratios = [a / b for a, b in zip(one.by_round(), other.by_round(), strict=True)]
    speeds = one.steps_a_second() * batch, other.steps_a_second() * batch
    row(what + _workers(one), speeds[0], other.label + _workers(other), speeds[1], "/s", ratios)


def _workers(contender):
    return f", workers: {contender.workers}" if contender.workers else ""


def one_model(workload, bench, data, rounds):
    root = data / WORKLOADS[workload].place
    # Reading a sample of these two is one slice, which no worker could make faster.
    workers = [0] if workload in ("LSTM", "GPT") else WORKERS
    contenders = [
        samerun(bench, "samerun", workload, f"data.root={root}"),
        *peers_on(bench, workload, root, workers=workers),
        peer(bench, "the loop by hand", loops.tuned, workload, root),
    ]
    best = race(contenders, rounds)
    for name in list(best)[1:]:
        compare(workload, best, "samerun", name, workload)


def strategies(bench, data, rounds):
    for workload in ("CNN", "GPT"):
        root = data / WORKLOADS[workload].place
        for strategy in ("ddp", "fsdp"):
            overrides = f"data.root={root} strategy={strategy} devices=2"
            theirs = "Fabric used directly"
            contenders = [
                samerun(bench, "samerun", workload, overrides, ranks=2),
                peer(bench, theirs, loops.on_two_ranks, workload, root, strategy, ranks=2),
            ]
            best = race(contenders, rounds)
            compare(workload, best, "samerun", theirs, f"{workload}, {strategy.upper()} on 2 ranks")


def against_itself(bench, workload, common, baseline, variants, rounds, ranks=1):
    """Each of `variants` against `baseline`; both map a name to its overrides."""
    contenders = [
        samerun(bench, name, workload, f"{common} {overrides}", ranks=ranks)
        for name, overrides in (baseline | variants).items()
    ]
    best = race(contenders, rounds)
    for name in variants:
        compare(workload, best, name, *baseline, f"{workload}, {name}")


def _race_variants(bench, data, workload, rounds, variants):
    """`variants` maps a name to its overrides and its ranks."""
    root = f"data.root={data / WORKLOADS[workload].place}"
    contenders = [
        samerun(bench, name, workload, f"{root} {overrides}", ranks=ranks)
        for name, (overrides, ranks) in variants.items()
    ]
    return race(contenders, rounds)


def sameness(bench, data, rounds):
    """What exact=true, batch_norm=global and portable=true cost."""
    for workload in ("CNN", "GPT"):
        variants = {
            "the default run": ("", 1),
            "`exact=true`": ("exact=true", 1),
            "`exact=true strategy=ddp`": ("exact=true strategy=ddp", 2),
            "`portable=true`": ("portable=true", 1),
        }
        pairs = [(name, "the default run") for name in list(variants)[1:3]]
        pairs.append(("`portable=true`", "`exact=true`"))
        if workload == "CNN":
            variants |= {
                "`strategy=ddp`": ("strategy=ddp", 2),
                "`strategy=ddp batch_norm=global`": ("strategy=ddp batch_norm=global", 2),
                "`exact=true batch_norm=global`": ("exact=true batch_norm=global", 1),
            }
            pairs.append(("`strategy=ddp batch_norm=global`", "`strategy=ddp`"))
            pairs.append(("`exact=true batch_norm=global`", "`exact=true`"))
        best = _race_variants(bench, data, workload, rounds, variants)
        for ours, theirs in pairs:
            compare(workload, best, ours, theirs, f"{workload}, {ours}")


def rounding(bench, data, rounds):
    """What each choice that changes rounding gains. Half precision is left out on a CPU.

    `Ticking` takes `progress`, so `compile=true` compiles the model and not the loss.
    """
    halves = ["precision=bf16-mixed", "precision=16-mixed", "precision=tf32"]
    for workload in ("CNN", "GPT"):
        choices = ["cudnn=fast", "compile=true", *["channels_last=true"] * (workload == "CNN")]
        choices += halves * torch.cuda.is_available()
        common = (
            f"data.root={data / WORKLOADS[workload].place} cudnn=deterministic channels_last=false"
        )
        variants = {f"`{choice}`": choice for choice in choices}
        against_itself(
            bench, workload, common, {"`cudnn=deterministic`, fp32": ""}, variants, rounds
        )


MODELS = {name.lower(): functools.partial(one_model, name) for name in WORKLOADS}
