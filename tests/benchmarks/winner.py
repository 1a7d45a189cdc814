"""From the command to the named winner among 27 settings of one unchanged LightningModule."""

import json
import re
import sys
from pathlib import Path

from tests.benchmarks.measuring import row

PROJECT = Path(__file__).with_name("winner_project")
GRID = "model.lr=0.0003,0.003,0.03 model.decay=0,0.1,1 model.width=16,64,256"


def winner(bench, data, rounds):
    """Each contender runs once, since the grid takes minutes."""
    root, python = data / "fashion_mnist", [sys.executable]
    # Hydra's plugin, which the tests install, keeps Optuna at a version from 2022.
    recent = bench.path / "recent"
    bench.run(f"-m pip install --quiet --no-deps --target {recent} optuna>=4", program=python)
    bench.environment["PYTHONPATH"] = f"{bench.variables()['PYTHONPATH']}:{PROJECT}:{recent}"
    ours = bench.seconds(
        f"--config-dir {PROJECT}/conf -m experiment=garments data.root={root} {GRID} name=s "
        "hydra/sweeper=halving hydra.launcher.parallel=auto"
    )
    grid = bench.seconds(f"{PROJECT}/by_hydra.py -m data.root={root} {GRID}", program=python)
    pruned = bench.seconds(f"{PROJECT}/by_optuna.py {root}", program=python)

    ranking = [setting for _, setting in sorted(bench.notes("grid"))]
    overrides = json.loads((bench.folder("s") / "halving.json").read_text())["winner"]["overrides"]
    our_winner = [float(re.sub(".*=", "", line)) for line in overrides]
    places = [ranking.index(each) + 1 for each in (our_winner, *bench.notes("optuna"))]
    what = f"samerun's parallel halving, whose winner is number {places[0]} of the grid"
    row("Hydra's multirun over the Trainer", grid, what, ours)
    row(
        f"Optuna's halving in two processes, whose winner is number {places[1]}", pruned, what, ours
    )
