"""Random parts on random layouts: each run equals the hand-written loop, or is refused.

SAMERUN_CASES=200 is the long form.
"""

import os
import random

import pytest

from tests.by_hand import assert_as_by_hand, command, stopped_after

# On any layout.
SOUND = ["Plain", "FrozenTrunk", "Counting", "FrozenForAWhile", "ExtraState", "Reentrant"]
DELICATE = ["Momentum", "MomentumAlways", "Centred", "MaxNorm", "Sparse", "Experts", "Merging"]
UNSOUND = ["UnfrozenLate", "StartsAsNone"]
OPTIMIZERS = ["sgd", "adam", "Pair", "PairWithOwnState", "Decaying", "lookahead", "schedule_free"]


def draw_layout(chance, exact):
    strategy = chance.choice(["none", "ddp", "fsdp", "fsdp"])
    words = [f"strategy={strategy}", f"train.validate_every={chance.choice([1, 2, 'null'])}"]
    words += [f"devices={chance.choice([2, 2, 3])}"] * (strategy != "none")
    words += ["strategy.blocks=[]"] * (strategy == "fsdp" and chance.random() < 0.4)
    words += [f"dataloader.num_workers={chance.choice([0, 0, 0, 2])}"]
    size = 2 if exact else chance.choice(["null", "null", 2, 3])
    return " ".join([*words, f"dataloader.micro_batch_size={size}"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SAMERUN_CASES", 8))))
def test_a_run_equals_the_hand_written_loop_or_is_refused(project, seed, record_property):
    chance = random.Random(seed)
    model = chance.choice(2 * SOUND + 2 * DELICATE + UNSOUND)
    # torch itself has no second derivative of a reentrant checkpoint.
    takes_penalty = model != "Reentrant" and chance.random() < 0.2
    optimizers = ["sgd", "SparseAdamBesideAdam"] if model == "Sparse" else OPTIMIZERS
    case = {
        "model": model,
        "task": "penalised" if takes_penalty else "classify",
        "optimizer": chance.choice(optimizers),
        "clip": chance.choice([None, 0.3]),
    }
    exact = chance.random() < 0.2
    run = f"{command(**case)} exact={exact} name=a"
    run += " data.train._target_=parts.OpensLate" * (chance.random() < 0.3)
    attempts = [f"{draw_layout(chance, exact)} {stopped_after(chance.randint(1, 3))}"]
    attempts += [draw_layout(chance, exact)]

    for attempt, expected in zip(attempts, (143, 0), strict=True):
        process = project.start(f"{run} {attempt}")
        output = process.communicate(timeout=project.timeout)[0]
        if process.returncode == 2:
            assert output.count("error: ") == 1 and "Traceback" not in output, output
            # Lookahead uses an operation that torch cannot shard.
            is_too_much = "fsdp" in attempt and (takes_penalty or case["optimizer"] == "lookahead")
            # A pair cannot be built for the trial that exact=true makes under FSDP.
            is_too_much |= exact and "fsdp" in attempt and case["optimizer"].startswith("Pair")
            assert model not in SOUND or is_too_much, output
            record_property("outcome", "refused")
            return
        assert process.returncode == expected, f"{run} {attempt}\n{output}"
    assert_as_by_hand(project.folder("a"), tolerance=1e-4, **case)
    record_property("outcome", "equal")
