"""Running samerun as a user does: a real command, in a folder of its own."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.in_process import run_in_process
from tests.warm import WarmCommand

ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = int(os.environ.get("SAMERUN_TIMEOUT", 400))  # of one command
LAB = ROOT / "tests" / "lab"
APP = [sys.executable, "-m", "app"]
COMMANDS = {"diff", "report", "status", "cancel", "export"}
ONE_TEST = [sys.executable, "-m", "tests.gpu.run_one"]
# Tests run side by side, and idle OpenMP threads would spin on each other's cores.
QUIET = {"OMP_WAIT_POLICY": "passive", "CUDA_VISIBLE_DEVICES": ""}

# For tests that start many new interpreters, and use no LightningModule.
FABRIC_ALONE = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, LAB, ROOT / "tests/fabric_alone"]))}


def app_after(statements):
    return [sys.executable, "-B", "-c", f"{statements}\nimport app.__main__"]


WITHOUT_TORCH = app_after("import sys; sys.modules['torch'] = None")


@dataclass
class Project:
    """A user's working directory, with tests/lab/ as their code."""

    path: Path
    environment: dict = field(default_factory=dict)
    started: list = field(default_factory=list)
    warm: bool = True  # see warm.py
    gpu_variables: dict = field(default_factory=dict)  # see gpu/devices.py
    in_process: bool = False  # see in_process.py
    timeout: float = TIMEOUT_SECONDS
    source: Path = ROOT  # of samerun
    lab: Path = LAB

    def words(self, command, program):
        words = shlex.split(command)
        if program[-1].endswith(("app", "__main__")) and not COMMANDS & set(words[:1]):
            words += [] if "--config-dir" in words else ["--config-dir", str(self.lab / "conf")]
        return words

    def start(self, command, program=APP, env=None):
        words, variables = self.words(command, program), self.variables() | (env or {})
        if self.warm and program in (APP, ONE_TEST):
            on_import = QUIET | self.gpu_variables
            process = WarmCommand(program[-1], words, self.path, variables, on_import)
        else:
            process = subprocess.Popen(
                [*program, *words],
                cwd=self.path,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
                preexec_fn=_as_on_a_terminal,
            )
        self.started.append(process)
        return process

    def run(self, command, status=0, program=APP, env=None):
        """The command's output, after checking its exit status."""
        words = self.words(command, program)
        starts_ranks = re.search(
            r"(^| )-m |strategy=(?!none)|mode=verify|--explain|portable=true", command
        )
        if not self.in_process or program is not APP or starts_ranks:
            return finish(self.start(command, program, env), status, self.timeout)
        found, output = run_in_process(words, self.path, self.variables() | (env or {}))
        assert found == status, f"exit status {found}:\n{output}"
        return output

    def refused(self, command, *words, **options):
        """Checks for one short message that holds all the words, and returns it."""
        output = self.run(command, status=2, **options)
        assert "Traceback" not in output and output.count("error:") == 1, output
        message = output[output.index("error:") :]
        assert len(message) < 700 and all(word in message for word in words), output
        return message

    def variables(self):
        paths = filter(None, [self.gpu_variables.get("PYTHONPATH"), self.source, self.lab])
        python_path = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        return os.environ | QUIET | self.gpu_variables | python_path | self.environment

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def notes(self, kind):
        """What lab.note has left."""
        return list(map(json.loads, (self.path / f"{kind}.jsonl").read_text().splitlines()))

    def folder(self, name):
        return self.path / "outputs" / name

    def result(self, name):
        return result_of(self.folder(name))

    def notices(self, name):
        """A run's notices, without the one that names the checkpoint from which it continued."""
        return [n for n in self.result(name)["notices"] if not n.startswith("continuing from")]

    def sha(self, name):
        sha = self.result(name)["weights_sha256"]
        assert len(sha) == 64
        return sha

    def jobs(self, sweep):
        """The results of a sweep, by job."""
        found = sorted(self.folder(sweep).glob("*/result.json"))
        assert found
        return {path.parent.name: result_of(path.parent) for path in found}

    def wait_for_step(self, name, step, process=None):
        def reached():
            assert process is None or process.poll() is None, process.communicate()[0]
            return any(row["step"] >= step for row in metrics_of(self.folder(name)))

        wait_until(reached)

    def clean_up(self):
        for process in self.started:
            if process.poll() is None:
                for member in [*descendants(process), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                process.communicate()


def _as_on_a_terminal():
    """nohup and background shells would pass on that these are ignored."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


def finish(process, status=0, timeout=TIMEOUT_SECONDS):
    output = process.communicate(timeout=timeout)[0]
    assert process.returncode == status, f"exit status {process.returncode}:\n{output}"
    return output


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def metrics_of(folder):
    path = folder / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def board_of(folder, part=""):
    """What TensorBoard shows."""
    return EventAccumulator(str(folder / "tensorboard" / part)).Reload()


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_until(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def torchrun(*flags):
    return [sys.executable, "-m", "torch.distributed.run", *flags, "-m", "app"]


def _blocks_of(page):
    return re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def write_files_of(page, project):
    """Those that a page of docs/ shows, each with its name in a comment."""
    for _, block in _blocks_of(page):
        if named := re.search(r"^# (\S+\.(?:py|yaml))$", block, re.M):
            project.write(named[1], block)


def commands_in(page, project):
    """Write the files that a page of docs/ shows, and return the arguments of its commands."""
    write_files_of(page, project)
    lines = "".join(block for language, block in _blocks_of(page) if language == "sh")
    commands = re.findall(r"^python -m app ([^#\n]*)", lines.replace("\\\n", ""), re.M)
    assert commands
    return commands


def follow_page(page, project):
    """Run the commands of a page's console blocks, and look for each line that they show.

    Numbers and hashes may differ from those shown, and so may the widths of columns.
    """

    def masked(text):
        return " ".join(re.sub(r"\b[0-9a-f]{12}\b|\d[\d.,]*(e-\d+)?", "#", text).split())

    write_files_of(page, project)
    shown = "".join(block for language, block in _blocks_of(page) if language == "console")
    commands = [part.splitlines() for part in shown.split("$ python -m app ")[1:]]
    assert commands
    for command, *lines in commands:
        status = 2 if lines and lines[0].startswith("error: ") else 0
        status = 1 if "The weights differ." in lines else status
        output = project.run(command, status=status)
        missing = [line for line in lines if line != "..." and masked(line) not in masked(output)]
        assert missing == [], output
