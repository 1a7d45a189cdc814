"""Run several jobs of a local sweep at once, as hydra.launcher.parallel asks."""

import signal
import sys
import time
from dataclasses import replace
from multiprocessing.connection import wait
from types import SimpleNamespace
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, run_job
from omegaconf import DictConfig
from rich.live import Live

from app import terminal
from app.core.distributed.placement import Placement
from app.errors import Failure, Interrupted, Refusal
from app.launch.requeueing import Requeueing
from app.launch.stopping import Stop, catching_signals
from app.sweeps.job_process import JobProcess, Outcome, record_failure
from app.sweeps.planning import PlannedJob, is_cancelled_alone
from app.sweeps.sharing import Grant, Machine
from app.terminal import counted

# Each job comes with the placement that it would have on its own.
PlacedJobs = list[tuple[PlannedJob, Placement]]

_SECONDS_BETWEEN_FRAMES = 0.2
_SECONDS_TO_RECORD_A_STOP = 2


class ParallelJobs:
    """Starts jobs as GPUs and cores become free, and shows their output and progress.

    `at_once` limits how many run together. With None, as many run as can have GPUs or cores of
    their own.
    """

    def __init__(self, launcher: Any, jobs: PlacedJobs, at_once: int | None) -> None:
        self._launcher, self._at_once = launcher, at_once
        self._waiting, self._count = list(jobs), len(jobs)
        self._machine = Machine.find(any(placement.gpus for _, placement in jobs))
        # Each running job comes with what Hydra's callbacks will be told when it ends.
        self._running: dict[JobProcess, tuple[DictConfig, JobReturn]] = {}
        self._rows = Live(
            console=terminal.console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def run(self) -> None:
        self._check_capacity()
        requeueing = Requeueing()
        with catching_signals(announce=True) as stop:
            try:
                if terminal.console.is_interactive:
                    self._rows.start()
                self._supervise(stop)
            except KeyboardInterrupt:  # a second Ctrl-C, which the jobs have received too
                deadline = time.monotonic() + _SECONDS_TO_RECORD_A_STOP
                for job in self._running:
                    job.reports.poll(max(0, deadline - time.monotonic()))
                stop.signal = stop.signal or signal.SIGINT
            finally:
                for job in self._running:
                    job.close()
                self._rows.stop()
            if stop.signal:
                requeueing.exit_stopped(stop.signal)

    def _supervise(self, stop: Stop) -> None:
        """Start jobs, print their output and pass on a stop signal, until none is running."""
        is_stopping, drawn_at = False, 0.0
        self._start_what_fits(stop)
        while self._running:
            if stop.signal and not is_stopping:
                is_stopping = True
                # Send SIGTERM. A job that already got Ctrl-C would take SIGINT for a second one.
                for job in self._running:
                    job.process.terminate()
            wait([pipe for job in self._running for pipe in (job.output, job.reports)], timeout=0.1)
            for job in list(self._running):
                has_ended = job.has_ended()
                for line in job.new_lines(is_last=has_ended):
                    terminal.say(f"{job.name} | {line}")
                if has_ended:
                    self._end(job, stop)
                    self._start_what_fits(stop)
            if self._rows.is_started and time.monotonic() > drawn_at + _SECONDS_BETWEEN_FRAMES:
                drawn_at = time.monotonic()
                rows = [[job.name, job.status] for job in self._running]
                self._rows.update(terminal.cropped(rows), refresh=True)

    def _start_what_fits(self, stop: Stop) -> None:
        passed_over: PlacedJobs = []
        while self._waiting and not stop.signal:
            entry, placement = self._waiting.pop(0)
            held = [job.grant for job in self._running]
            if grant := self._machine.grant(entry.job.config, placement, self._at_once, held):
                number = self._count - len(self._waiting) - len(passed_over)
                title = f"job {number} of {self._count}: {entry.job.folder.name}"
                terminal.say(f"{title}, on {_describe(grant)}", "bold")
                self._start(entry, grant)
            else:
                passed_over.append((entry, placement))
        self._waiting[:0] = passed_over

    def _start(self, entry: PlannedJob, grant: Grant) -> None:
        """Start the job's process from inside Hydra's `run_job`.

        That sets the job's working directory and environment, which the process inherits.
        """
        runner, context = self._launcher.task_function, self._launcher.hydra_context
        started: list[JobProcess | Failure] = []

        def start(config: DictConfig) -> None:
            try:
                started.append(JobProcess(runner.job(config), grant))
            except Exception as error:
                started.append(record_failure(error, entry.job))

        # `run_job` always calls on_job_end before it returns, when this job has only just started.
        # So it gets a stub, and `_report_outcome` calls the real callbacks later.
        callbacks = SimpleNamespace(
            on_job_start=context.callbacks.on_job_start, on_job_end=lambda **_: None
        )
        composed, folder = entry.composition.config(), ("hydra.sweep.dir", "hydra.sweep.subdir")
        returned = run_job(start, composed, *folder, replace(context, callbacks=callbacks))
        if isinstance(started[0], JobProcess):
            self._running[started[0]] = composed, returned
        else:
            self._report_outcome(entry.job.folder.name, started[0], composed, returned)

    def _end(self, job: JobProcess, stop: Stop) -> None:
        outcome = job.outcome()
        composed, returned = self._running.pop(job)
        job.close()
        if isinstance(outcome, Interrupted):
            if not is_cancelled_alone(job.job, self._launcher.task_function):
                stop.signal = stop.signal or outcome.signal_number
        else:
            self._report_outcome(job.name, outcome, composed, returned)

    def _report_outcome(
        self, name: str, outcome: Outcome, composed: DictConfig, returned: JobReturn
    ) -> None:
        """Print the job's error if it failed, and tell Hydra's callbacks that it has ended."""
        returned.return_value = outcome
        if isinstance(outcome, Failure):
            returned.status = JobStatus.FAILED
            if self._rows.is_started:  # clear the rows, since rich does not track stderr
                self._rows.update("", refresh=True)
            print(f"job {name} failed:\n{outcome}", file=sys.stderr)
        self._launcher.hydra_context.callbacks.on_job_end(config=composed, job_return=returned)

    def _check_capacity(self) -> None:
        """Refuse a job that can never start, and warn if the jobs lack GPUs or cores."""
        first: list[Grant] = []  # the grants of the jobs that start right away
        for entry, placement in self._waiting:
            if self._machine.grant(entry.job.config, placement, self._at_once, []) is None:
                raise Refusal(
                    f"the GPUs for devices={entry.job.config.devices} cannot be given to one of "
                    "several parallel jobs. If they are MIG slices, list them in "
                    "CUDA_VISIBLE_DEVICES. Otherwise leave hydra.launcher.parallel out."
                )
            if grant := self._machine.grant(entry.job.config, placement, self._at_once, first):
                first.append(grant)
        machine, cores = self._machine, sum(grant.cores for grant in first if not grant.gpus)
        if len(first) < min(self._at_once or 2, self._count):
            has = (len(machine.gpus), "GPU") if first[0].gpus else (machine.cores, "core")
            terminal.notice(
                f"with {counted(*has)}, this machine can run only {len(first)} of these jobs at a "
                "time; `devices` sets how many each job takes"
            )
        elif len(first) > 1 and cores > machine.cores:
            terminal.notice(
                f"{len(first)} jobs with {cores} threads in all share this machine's "
                f"{counted(machine.cores, 'core')}; hydra.launcher.parallel=auto runs only as many "
                "jobs as fit"
            )


def _describe(grant: Grant) -> str:
    if grant.gpus:
        return f"GPU {', '.join(map(str, grant.gpus))}"
    threads = counted(grant.threads, "thread")
    return f"{grant.ranks} ranks × {threads}" if grant.ranks > 1 else threads
