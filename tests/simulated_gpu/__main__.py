"""Run a command on simulated GPUs."""

import argparse
import os

from tests.simulated_gpu import variables

parser = argparse.ArgumentParser("python -m tests.simulated_gpu", description=__doc__)
parser.add_argument("gpus", type=int, choices=range(1, 17), metavar="GPUS", help="from 1 to 16")
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
command = [options.program, *options.arguments]
os.execvpe(options.program, command, os.environ | variables(options.gpus))
