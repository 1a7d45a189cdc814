"""A job in a process of its own, where it runs as a single command would."""

import os
import re
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from app import terminal
from app.config.job import Job
from app.core.system import signals
from app.errors import Failure, Interrupted, describe
from app.launch.imports import import_as_the_launcher_has, pickled_definitions
from app.launch.starting import death_of, start_process
from app.launch.stopping import catching_signals
from app.modes import attempt
from app.runs.attempt import recording_failure
from app.runs.summary import objective_of
from app.sweeps.sharing import Grant

Outcome = float | Failure | Interrupted | None  # the first and the last are an objective

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FORCES_A_TERMINAL = ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE")


class JobProcess:
    def __init__(self, job: Job, grant: Grant) -> None:
        self.job, self.grant = job, grant
        self.status = "starting"  # what it last wrote over its own line, as a progress bar does
        self._unread = b""
        definitions = pickled_definitions(job.config)
        environment = {k: v for k, v in os.environ.items() if k not in _FORCES_A_TERMINAL}
        environment |= grant.environment | {
            terminal.IN_A_ROW: "1" * terminal.console.is_interactive
        }
        (self.output, printed), (self.reports, report) = Pipe(duplex=False), Pipe(duplex=False)
        os.set_blocking(self.output.fileno(), False)
        arguments = (job, definitions, environment, grant.threads, printed, report)
        with printed, report:
            self.process = start_process(_main, arguments, "the job's process", grant.gpus)

    def has_ended(self) -> bool:
        return self.reports.poll() or not self.process.is_alive()

    def new_lines(self, is_last: bool) -> list[str]:
        """Of all that it and its ranks and workers have printed."""
        with suppress(BlockingIOError):
            self._unread += os.read(self.output.fileno(), 2**20)
        *lines, rest = self._unread.split(b"\n")
        if is_last and not rest.endswith(b"\r") and rest:
            lines.append(rest)
        drawn = self._unread.rpartition(b"\r")[0].rpartition(b"\n")[2].rpartition(b"\r")[2]
        self.status = _text(drawn) or self.status
        self._unread = rest.rpartition(b"\r")[2]
        return [_text(line.removesuffix(b"\r").rpartition(b"\r")[2]) for line in lines]

    def outcome(self) -> Outcome:
        """Once it has ended. A process that has died could not record that, so this one does."""
        with suppress(EOFError):
            if self.reports.poll():
                outcome: Outcome = self.reports.recv()
                return outcome
        return recorded(death_of(self.process), self.job)

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.output.close()
        self.reports.close()


def recorded(error: Exception, job: Job) -> Failure:
    """In the job's result and log."""
    try:
        with recording_failure(job, False, lambda: 0):
            raise error
    except Exception as told:
        return Failure(describe(told))


def _text(printed: bytes) -> str:
    return _COLOUR.sub("", printed.decode(errors="replace")).expandtabs()


def _main(
    job: Job,
    definitions: bytes,
    environment: dict[str, str],
    threads: int,
    printed: Connection,
    report: Connection,
) -> None:
    signals.exit_with_parent()
    os.environ.clear()  # a fork server's is that of the sweep's start
    os.environ.update(environment)
    terminal.redirect(printed.fileno())
    with catching_signals(announce=False) as stop:
        signals.release_signals()
        try:
            import torch  # not above: it must find this job's environment

            torch.set_num_threads(threads)  # a fork server has imported it before
            import_as_the_launcher_has(job, definitions)
            outcome = _outcome_of(attempt(replace(job, isolated=False), stop), stop.signal)
        except KeyboardInterrupt:
            outcome = Interrupted(stop.signal or signal.SIGINT)
        except Exception as error:
            outcome = Failure(describe(error))
        sys.stdout.flush()
        report.send(outcome)
        while True:  # it is killed, which is quicker than unloading torch
            signal.pause()


def _outcome_of(result: dict[str, Any], signal_number: int) -> Outcome:
    if result["status"] == "interrupted" or signal_number:
        return Interrupted(signal_number or result["signal"])
    return Failure(result["error"]) if result["status"] == "failed" else objective_of(result)
