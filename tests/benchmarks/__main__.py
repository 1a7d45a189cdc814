"""python -m tests.benchmarks --data FOLDER [PART ...] prints the table in docs/speed.md."""

import argparse
import tempfile
from pathlib import Path

from tests.benchmarks import throughput, waiting
from tests.benchmarks.measuring import Bench

PARTS = {
    part.__name__: part
    for part in (
        throughput.peers,
        throughput.exact,
        waiting.commands,
        waiting.report,
        waiting.resume,
        waiting.memory,
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
parser.add_argument("--data", type=Path, default="data/fashion_mnist", help="the four .gz files")
parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of these")
options = parser.parse_args()
if unknown := set(options.parts) - PARTS.keys():
    parser.error(f"no such part: {', '.join(unknown)}")

print("| samerun | | Against | | Ratio |\n| --- | --: | --- | --: | --: |")
for name in options.parts or PARTS:
    with tempfile.TemporaryDirectory() as folder:
        PARTS[name](Bench(Path(folder)), str(options.data.resolve()), options.rounds)
