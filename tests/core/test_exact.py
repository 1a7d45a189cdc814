"""exact=true: the same bits on every layout, through signals and kills."""

import json
import os
import random
import shlex
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.harness import descendants, finish, is_gone, metrics_of, wait_until

RUN = "experiment=noisy exact=true"


@pytest.fixture(scope="module")
def expected(shared):
    shared.run(f"{RUN} name=whole")
    return shared.sha("whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    "sweep",
    [
        "precision=32-true,16-mixed,bf16-mixed devices=1,2,3,4 task.weighted=true",
        "optimizer=sgd,adamw devices=1,3 data=digits model=cnn task=classification "
        "dataloader.batch_size=70 dataloader.micro_batch_size=10 train.max_steps=4",
    ],
)
def test_the_same_bits_on_any_number_of_ranks(project, sweep):
    base = "exact=true model.dropout=0.2" if "digits" in sweep else RUN
    project.run(f"-m {base} name=s strategy=auto {sweep}")
    outcomes = {}
    for name, result in project.jobs("s").items():
        assert name.startswith(f"devices-{result['execution']['world_size']}_")
        outcome = (result["weights_sha256"], str(metrics_of(project.folder("s") / name)))
        outcomes.setdefault(name.partition("_")[2], set()).add(outcome)
    assert all(len(same) == 1 for same in outcomes.values()), outcomes
    assert len(set().union(*outcomes.values())) == len(outcomes) > 1


def test_the_micro_batch_joins_the_experiment(shared, expected):
    shared.refused(f"{RUN} name=whole dataloader.micro_batch_size=8", "micro_batch_size: 4 -> 8")
    assert "already finished" in shared.run(f"{RUN} name=whole dataloader.micro_batch_size=4")


def rank_pids(project):
    notes = map(json.loads, (project.path / "ranks.jsonl").read_text().splitlines())
    return {note["rank"]: note["pid"] for note in notes}


@pytest.mark.slow
def test_signals_to_the_parent_a_rank_or_the_group(project, expected):
    command, step = f"{RUN} strategy=ddp dataloader.num_workers=1", 0
    for number, send in [
        (signal.SIGTERM, lambda process, n: os.kill(process.pid, n)),
        (signal.SIGUSR2, lambda process, n: os.kill(rank_pids(project)[1], n)),
        (signal.SIGINT, lambda process, n: os.killpg(process.pid, n)),
        (signal.SIGTERM, lambda process, n: os.killpg(process.pid, n)),
        (signal.SIGUSR2, lambda process, n: os.killpg(process.pid, n)),
    ]:
        (project.path / "hold").touch()
        project.warm = number != signal.SIGUSR2  # which a new fork server would die of
        process = project.start(command)
        (folder,) = wait_until(lambda: list(project.path.glob("outputs/*")))
        project.wait_for_step(folder.name, step + 1, process)
        family = descendants(process)
        send(process, number)
        time.sleep(0.5)
        (project.path / "hold").unlink()
        output = finish(process, 128 + number)
        result = project.result(folder.name)
        assert result["status"] == "interrupted" and "Traceback" not in output
        assert step < result["step"] == int(result["checkpoint"].removeprefix("step-"))
        wait_until(lambda family=family: all(map(is_gone, family)), seconds=20)
        step = result["step"]
        printed = shlex.split(output.partition("To continue: ")[2])
        assert printed[:3] == ["python", "-m", "app"]
        command = shlex.join(printed[3:])
    project.run(command)
    assert project.sha(folder.name) == expected


@pytest.mark.parametrize("strategy", ["none", "ddp"])
def test_a_second_ctrl_c_stops_at_once(project, strategy):
    (project.path / "hold").touch()
    process = project.start(f"experiment=noisy name=a strategy={strategy}")
    project.wait_for_step("a", 3, process)
    for _ in range(2):
        time.sleep(0.5)
        os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in finish(process, 130, timeout=30)
    assert project.result("a")["status"] == "interrupted"


@pytest.mark.slow
def test_kills_at_random_moments_on_random_layouts(project):
    """SAMERUN_KILLS=100 is the long form."""
    kills = int(os.environ.get("SAMERUN_KILLS", 4))
    chance = random.Random(kills)
    run = f"{RUN} precision=16-mixed train.max_steps={40 * kills} train.validate_every=3"
    project.run(f"{run} name=whole")
    for number in range(kills):
        layout = (
            f"strategy=auto devices={chance.randint(1, 4)} "
            f"dataloader.num_workers={chance.choice([0, 0, 1])} "
            f"train.checkpoint_every={chance.choice([1, 1, 2, 5])}"
        )
        (project.path / "ranks.jsonl").unlink(missing_ok=True)
        process = project.start(f"{run} name=a {layout}", env={"LAB_PAUSE": "0.02"})
        # One kill in four lands while it starts up and rewinds the folder.
        early = chance.random() < 0.25
        before = (project.folder("a") / "config.yaml").exists() and time.time()

        def has_begun(early=early, before=before, process=process):
            assert process.poll() is None, process.communicate()[0]
            config = project.folder("a") / "config.yaml"
            rewritten = config.exists() and config.stat().st_mtime > before
            return rewritten if early else (project.path / "ranks.jsonl").exists()

        wait_until(has_begun)
        if number == 1:  # on a busy machine, all kills could come before the first checkpoint
            wait_until(lambda: list(project.folder("a").glob("checkpoints/step-*/manifest.json")))
            wait_until(lambda: project.result("a")["step"])
        time.sleep(chance.uniform(0, 0.05 if early else 0.9))
        family = descendants(process)
        victims = [psutil.Process(process.pid)] + (family if chance.random() < 0.5 else [])
        for victim in victims:
            with suppress(psutil.NoSuchProcess):  # a rank ends with its parent
                victim.kill()
        process.communicate()
        wait_until(lambda family=family: all(map(is_gone, family)), seconds=30)
    assert 0 < project.result("a")["step"] < 40 * kills
    project.run(f"{run} name=a")
    assert project.sha("a") == project.sha("whole")
    assert metrics_of(project.folder("a")) == metrics_of(project.folder("whole"))
    assert (project.folder("a") / "best.pt").read_bytes() == (
        project.folder("whole") / "best.pt"
    ).read_bytes()
