"""Run a command on simulated GPUs."""

import argparse
import os
import shutil
import sys
from pathlib import Path

# From a user's own folder this is run by its path, and `tests` may name another package there.
sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.simulated_gpu import variables

parser = argparse.ArgumentParser(
    "python -m tests.simulated_gpu",
    description=__doc__,
    epilog="For example: python -m tests.simulated_gpu 2 python -m app strategy=ddp",
)
parser.add_argument("gpus", type=int, choices=range(1, 17), metavar="GPUS", help="from 1 to 16")
parser.add_argument("command", nargs=argparse.REMAINDER, help="a program and its arguments")
options = parser.parse_args()
if not options.command:
    parser.error("give a command to run")
if not shutil.which(options.command[0]):
    parser.error(f"{options.command[0]} is not a program that can be run")
print("note: the GPUs are simulated, so figures of speed and memory mean nothing", file=sys.stderr)
os.execvpe(options.command[0], options.command, os.environ | variables(options.gpus))
