"""python -m tests.benchmarks --data FOLDER [PART ...] prints the tables in docs/results.md."""

import argparse
import tempfile
from pathlib import Path

from tests.benchmarks import (
    examples,
    growth,
    large_data,
    large_models,
    many_ranks,
    modules,
    own_loop,
    sweeping,
    throughput,
    tuning,
    unchanged,
    waiting,
    winner,
)
from tests.benchmarks.measuring import Bench

PARTS = throughput.MODELS | unchanged.PARTS
PARTS |= {
    part.__name__: part
    for part in (
        *(throughput.strategies, throughput.sameness, throughput.rounding),
        modules.lightning_module,
        *(own_loop.own_loop, own_loop.own_loop_on_two_ranks),
        *(tuning.tuning, tuning.verdicts),
        *(growth.sharding, growth.more_data, growth.more_steps),
        *(examples.dcgan, examples.simclr),
        *(waiting.commands, waiting.report, waiting.resume, waiting.busy_machine),
        *(sweeping.parallel, sweeping.halving, sweeping.planning, winner.winner),
        *(large_data.ten_billion, large_data.bytes_read, large_data.more_shards),
        *(large_data.streaming, large_data.sorted_shards),
        *(large_models.model_memory, large_models.recompute, large_models.low_precision),
        *(large_models.checkpoint_pause, large_models.exact_fsdp, many_ranks.many_ranks),
    )
}
GROUPS = {
    "unchanged": list(unchanged.PARTS),
    "peers": list(throughput.MODELS),
    "gpu": [*throughput.MODELS, "rounding"],
}

parser = argparse.ArgumentParser(description=__doc__)
names = ", ".join([*PARTS, *GROUPS])
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {names}; default: all")
parser.add_argument("--data", type=Path, default="data", help="as paths.data, with all three sets")
parser.add_argument("--rounds", type=int, default=5, help="how often each figure is taken")
options = parser.parse_args()
parts = [part for name in options.parts or PARTS for part in GROUPS.get(name, [name])]
if unknown := set(parts) - PARTS.keys():
    parser.error(f"no such part: {', '.join(unknown)}")

print("| samerun | | Against | | Ratio |\n| --- | --: | --- | --: | --: |")
for name in parts:
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        (bench.path / "conf").mkdir()
        try:
            PARTS[name](bench, options.data.resolve(), options.rounds)
        finally:
            bench.clean_up()
