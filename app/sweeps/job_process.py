"""Run one job of a parallel sweep in its own process, as a single command would run it."""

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
from app.launch.imports import import_user_code, pickled_definitions
from app.launch.processes import exit_error, start_process
from app.launch.stopping import catching_signals
from app.modes import attempt
from app.runs.attempt import recording_failure
from app.runs.summary import objective_of
from app.sweeps.sharing import Grant

# A job that succeeds gives the value of its objective, which may be None.
Outcome = float | Failure | Interrupted | None

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FORCES_A_TERMINAL = ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE")


class JobProcess:
    """Starts a job in a child process, and reads its output and its outcome through pipes."""

    def __init__(self, job: Job, grant: Grant) -> None:
        self.job, self.name, self.grant = job, job.folder.name, grant
        self.status = "starting"  # the job's latest progress line, which ends in \r
        self._unread = b""
        definitions = pickled_definitions(job.config)
        environment = {k: v for k, v in os.environ.items() if k not in _FORCES_A_TERMINAL}
        environment |= grant.environment | {
            terminal.TABLE_ROW_VARIABLE: "1" if terminal.console.is_interactive else ""
        }
        self.output, printed = Pipe(duplex=False)
        self.reports, report = Pipe(duplex=False)
        os.set_blocking(self.output.fileno(), False)
        arguments = (job, definitions, environment, grant.threads, printed, report)
        with printed, report:
            self.process = start_process(_main, arguments, "the job's process", bool(grant.gpus))

    def has_ended(self) -> bool:
        return self.reports.poll() or not self.process.is_alive()

    def new_lines(self, is_last: bool) -> list[str]:
        """Return the lines that the job, its ranks and its workers printed since the last call.

        A progress line goes to `status` instead. With `is_last`, an unfinished line is returned
        too.
        """
        with suppress(BlockingIOError):
            self._unread += os.read(self.output.fileno(), 2**20)
        *lines, rest = self._unread.split(b"\n")
        if is_last and not rest.endswith(b"\r") and rest:
            lines.append(rest)
        # A progress bar redraws its line with \r. Take the last frame that is complete.
        drawn = self._unread.rpartition(b"\r")[0].rpartition(b"\n")[2].rpartition(b"\r")[2]
        self.status = _plain_text(drawn) or self.status
        self._unread = rest.rpartition(b"\r")[2]
        return [_plain_text(line.removesuffix(b"\r").rpartition(b"\r")[2]) for line in lines]

    def outcome(self) -> Outcome:
        """Return the outcome of a job that has ended.

        If the process died before it could report, record that failure in the job's folder.
        """
        with suppress(EOFError):
            if self.reports.poll():
                outcome: Outcome = self.reports.recv()
                return outcome
        return record_failure(exit_error(self.process), self.job)

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.output.close()
        self.reports.close()


def record_failure(error: Exception, job: Job) -> Failure:
    """Write the error to the job's result and log, and return it as a `Failure`."""
    try:
        with recording_failure(job, False, lambda: 0):
            raise error
    except Exception as reported:
        return Failure(describe(reported))


def _plain_text(printed: bytes) -> str:
    return _COLOUR.sub("", printed.decode(errors="replace")).expandtabs()


def _main(
    job: Job,
    definitions: bytes,
    environment: dict[str, str],
    threads: int,
    printed: Connection,
    report: Connection,
) -> None:
    """Run the job in the child process, send its outcome to `report`, and wait to be killed."""
    signals.exit_with_parent()
    os.environ.clear()  # a fork server still has the environment that the sweep started with
    os.environ.update(environment)
    terminal.redirect(printed.fileno())
    with catching_signals(announce=False) as stop:
        signals.release_signals()
        try:
            import torch  # only now, so that it sees this job's environment

            torch.set_num_threads(threads)  # a fork server may have imported torch earlier
            import_user_code(job, definitions)
            outcome = _outcome_of(attempt(replace(job, isolated=False), stop), stop.signal)
        except KeyboardInterrupt:
            outcome = Interrupted(stop.signal or signal.SIGINT)
        except Exception as error:
            outcome = Failure(describe(error))
        sys.stdout.flush()
        report.send(outcome)
        while True:  # the parent kills this process, which is quicker than unloading torch
            signal.pause()


def _outcome_of(result: dict[str, Any], signal_number: int) -> Outcome:
    if result["status"] == "interrupted" or signal_number:
        return Interrupted(signal_number or result["signal"])
    return Failure(result["error"]) if result["status"] == "failed" else objective_of(result)
