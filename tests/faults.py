"""One `exact` run through many seeded faults, which must end as an undisturbed run does.

    python -m tests.faults FOLDER [--faults 1000] [--on-cluster 32] [--most N]

It goes on where it was if it is run again, and `--most` ends a part after so many faults. Those
on the cluster come last, and need what tests/local-slurm needs.
"""

import argparse
import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests import cluster
from tests.harness import Project, descendants, finish, is_gone, wait_until
from tests.runs.test_resume import assert_same_run

STEPS_A_FAULT = 8
LAYOUTS = ["strategy=none"] * 3 + ["strategy=ddp devices=2"] * 2 + ["strategy=ddp devices=3"]
SIGNALS = ["SIGTERM", "SIGINT", "SIGUSR2"]
# With how often each is drawn.
KINDS = {"kill -9": 8, "signal": 3, "closed terminal": 3, "hang": 2, "error": 1}


class Ordeal:
    def __init__(self, project, faults):
        self.project, self.folder = project, project.folder("s/job")
        self.run = f"experiment=noisy exact=true train.max_steps={STEPS_A_FAULT * faults + 40}"
        self._tally = project.path / "faults.json"
        self.met = json.loads(self._tally.read_text()) if self._tally.exists() else []

    def note(self, kind):
        self.met.append(kind)
        self._tally.write_text(json.dumps(self.met))

    def saved_step(self):
        return self.project.result("s/job")["step"] if (self.folder / "result.json").exists() else 0

    def passes_begun(self):
        return (self.project.path / "training.jsonl").read_text().count('"rank": 0')

    def local_fault(self, kind=None):
        draw = random.Random(len(self.met))
        kind = kind or draw.choices(list(KINDS), list(KINDS.values()))[0]
        layout, workers = draw.choice(LAYOUTS), draw.choice([0, 0, 1, 2])
        rank = draw.randrange(int(layout[-1]) if "ddp" in layout else 1)
        # A run that is ahead of its share of the steps gets few more, or it would end too soon.
        is_ahead = self.saved_step() > STEPS_A_FAULT * len(self.met)
        passes = 1 if is_ahead else draw.randint(1, 14)
        command = (
            f"{self.run} hydra.run.dir={self.folder} {layout} dataloader.num_workers={workers} "
            f"train.checkpoint_every={draw.choice([1, 1, 2, 3, 50])}"
        )
        (self.project.path / "training.jsonl").write_text("")
        if kind in ("hang", "error"):
            trouble = f"{'hang' if kind == 'hang' else 'raise'}:{passes}:{rank}"
            command += " train.stall_seconds=1" * (kind == "hang")
            output = self.project.run(command, status=1, env={"LAB_TROUBLE": trouble})
            assert ("no progress" if kind == "hang" else "planted") in output, output
        else:
            process = self.project.start(command, env={"LAB_SLOW": "training:0.002"})
            wait_until(lambda: self.passes_begun() >= passes or process.poll() is not None)
            time.sleep(draw.uniform(0, 0.04))  # into a pass, a validation or a save
            self._strike(kind, process, draw)
        self.project.started.clear()
        self.note(kind)

    def _strike(self, kind, process, draw):
        assert process.poll() is None, process.communicate()[0]
        members = descendants(process)
        if kind == "kill -9":
            pids = [process.pid, *(note["pid"] for note in self.project.notes("training")[:1])]
            os.kill(draw.choice([-process.pid, *pids]), signal.SIGKILL)
            process.communicate(timeout=100)
            assert process.returncode in (1, -9)
        else:
            number = getattr(signal, draw.choice(SIGNALS) if kind == "signal" else "SIGHUP")
            if kind == "closed terminal":
                process.stdout.close()
            os.killpg(process.pid, number)
            wait_until(lambda: process.poll() is not None)
            result = self.project.result("s/job")
            assert (process.returncode, result["status"]) == (128 + number, "interrupted")
        process.stdout.close()
        wait_until(lambda: all(map(is_gone, members)))

    def cluster_faults(self, kinds):
        """One job, which must come back from each of them by itself."""
        project, draw = self.project, random.Random(len(self.met))
        layout = draw.choice(["strategy=none", "strategy=ddp nodes=2", "strategy=ddp devices=2"])
        (project.path / "training.jsonl").write_text("")
        process = project.start(
            f"{cluster.SUBMIT} {self.run} name=s {layout} hydra.launcher.partition=spare",
            env={"LAB_SLOW": "training:1"},
        )
        for restarts, kind in enumerate([*kinds, "scancel"]):
            wait_until(lambda: self.passes_begun() or process.poll() is not None)
            assert process.poll() is None, process.communicate()[0]
            job, step = cluster.job_of(project, "s/job"), self.saved_step()
            assert cluster.shown(project, job, "Restarts") == str(restarts)
            ranks = [psutil.Process(note["pid"]) for note in project.notes("training")]
            if kind == "pre-emption":
                cluster.preempt(project)
            elif kind == "time-out":  # SLURM's own warning comes at its next look at the limits
                cluster.slurm(project, f"scontrol update job={job} TimeLimit=2")
            else:
                cluster.slurm(project, f"scancel {job}")
            wait_until(lambda: all(map(is_gone, ranks)))  # noqa: B023
            (project.path / "training.jsonl").write_text("")
            if kind == "time-out":  # or it would be warned again as soon as it is back
                cluster.slurm(project, f"scontrol update job={job} TimeLimit=60")
            assert self.saved_step() > step
            if kind != "scancel":
                self.note(kind)
        finish(process, status=1)

    def assert_ends_undisturbed(self):
        self.project.run(f"{self.run} hydra.run.dir={self.folder}")
        self.project.run(f"{self.run} name=whole")
        assert_same_run(self.folder, self.project.folder("whole"))
        found, expected = self.project.result("s/job"), self.project.result("whole")
        for field in ("status", "weights_sha256", "metrics", "best"):
            assert found[field] == expected[field]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--on-cluster", type=int, default=32)
    parser.add_argument("--most", type=int, default=10**9)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    project = Project(options.folder.resolve(), timeout=3600)
    ordeal = Ordeal(project, options.faults)
    until = min(options.faults, len(ordeal.met) + options.most)
    try:
        while len(ordeal.met) < min(until, options.faults - options.on_cluster):
            ordeal.local_fault()
        if len(ordeal.met) < until:
            with cluster.running_cluster() as project.environment:
                while len(ordeal.met) < until:
                    kinds = ["pre-emption", "time-out", "pre-emption", "pre-emption"]
                    ordeal.cluster_faults(kinds[: until - len(ordeal.met)])
        print(f"{len(ordeal.met)} faults: {dict(Counter(ordeal.met))}")
        if len(ordeal.met) == options.faults:
            ordeal.assert_ends_undisturbed()
            print("the weights and the metrics are those of an undisturbed run")
    finally:
        with suppress(psutil.Error):
            project.clean_up()


if __name__ == "__main__":
    main()
