"""A script with a `Session`, against the plain script on one rank and Accelerate on two."""

from pathlib import Path

from tests.benchmarks import peers
from tests.benchmarks.throughput import WORKERS, compare, peer
from tests.benchmarks.turns import Contender, race
from tests.benchmarks.unchanged import tensors
from tests.benchmarks.workloads import WORKLOADS

CASES = {
    "MLP on a `TensorDataset`": ("MLP", tensors),
    "MLP with crop and flip": ("MLP", None),
    "CNN with crop and flip": ("CNN", None),
    "GPT": ("GPT", None),
}


def _session(bench, workload, root, build, workers, ranks=1):
    script = Path(__file__).with_name("session_script.py")
    command = f"--config-dir conf script={script} +args.workload={workload} +args.root={root}"
    command += f" dataloader.num_workers={workers} train.checkpoint_every=100000000"
    if build:
        command += f" +args.dataset={build.__module__}.{build.__name__}"
    if ranks > 1:
        command += f" strategy=ddp devices={ranks}"

    def start(address):
        return bench.start(f"{command} +args.address={address}")

    return Contender(bench.path, "samerun", start, workers, ranks)


def own_loop(bench, data, rounds):
    theirs = "plain torch"
    for what, (workload, build) in CASES.items():
        root = data / WORKLOADS[workload].place
        contenders = [_session(bench, workload, root, build, n) for n in WORKERS]
        contenders += [
            peer(bench, theirs, peers.per_sample, workload, root, theirs, n, build, workers=n)
            for n in WORKERS
        ]
        compare(workload, race(contenders, rounds), "samerun", theirs, what)


def own_loop_on_two_ranks(bench, data, rounds):
    theirs, loop = "Accelerate", peers.accelerate_on_two_ranks
    for what, (workload, build) in CASES.items():
        root = data / WORKLOADS[workload].place
        contenders = [_session(bench, workload, root, build, n, ranks=2) for n in (0, 1)]
        contenders += [
            peer(bench, theirs, loop, workload, root, n, build, workers=n, ranks=2) for n in (0, 1)
        ]
        compare(workload, race(contenders, rounds), "samerun", theirs, f"{what}, DDP on 2 ranks")
