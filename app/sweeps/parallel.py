"""hydra.launcher.parallel: several of a local sweep's jobs at once."""

import signal
import sys
import time
from dataclasses import dataclass, replace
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
from app.sweeps.job_process import JobProcess, Outcome, recorded
from app.sweeps.planning import Planned
from app.sweeps.sharing import Grant, Machine

Waiting = list[tuple[Planned, Placement]]  # each with the placement that it has alone

_SECONDS_BETWEEN_FRAMES = 0.2
_SECONDS_TO_NOTE_A_STOP = 2


@dataclass
class _Running:
    process: JobProcess
    composed: DictConfig
    returned: JobReturn

    @property
    def name(self) -> str:
        return self.process.job.folder.name


class Parallel:
    def __init__(self, launcher: Any, jobs: Waiting, at_once: int | None) -> None:
        """`at_once` is None for as many as have GPUs or cores of their own."""
        self._launcher, self._at_once = launcher, at_once
        self._waiting, self._count = list(jobs), len(jobs)
        self._machine = Machine.find(any(placement.gpus for _, placement in jobs))
        self._running: list[_Running] = []
        self._rows = Live(
            console=terminal.console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def run(self) -> None:
        self._tell_how_many()
        requeueing = Requeueing()
        with catching_signals(announce=True) as stop:
            try:
                if terminal.console.is_interactive:
                    self._rows.start()
                self._supervise(stop)
            except KeyboardInterrupt:  # a second one, which the jobs have had too
                deadline = time.monotonic() + _SECONDS_TO_NOTE_A_STOP
                for job in self._running:
                    job.process.reports.poll(max(0, deadline - time.monotonic()))
                stop.signal = stop.signal or signal.SIGINT
            finally:
                for job in self._running:
                    job.process.close()
                if self._rows.is_started:
                    self._rows.stop()
            if stop.signal:
                requeueing.leave(stop.signal)

    def _supervise(self, stop: Stop) -> None:
        is_stopping, drawn_at = False, 0.0
        self._start_what_fits(stop)
        while self._running:
            if stop.signal and not is_stopping:
                is_stopping = True
                # Never SIGINT: a job that had the terminal's too would take this for a second one.
                for job in self._running:
                    job.process.process.terminate()
            pipes = [pipe for j in self._running for pipe in (j.process.output, j.process.reports)]
            wait(pipes, timeout=0.1)
            for job in list(self._running):
                has_ended = job.process.has_ended()
                for line in job.process.new_lines(is_last=has_ended):
                    terminal.say(f"{job.name} | {line}")
                if has_ended:
                    self._end(job, stop)
                    self._start_what_fits(stop)
            if self._rows.is_started and time.monotonic() > drawn_at + _SECONDS_BETWEEN_FRAMES:
                drawn_at = time.monotonic()
                self._draw()

    def _start_what_fits(self, stop: Stop) -> None:
        passed_over: Waiting = []
        while self._waiting and not stop.signal:
            entry, placement = self._waiting.pop(0)
            held = [job.process.grant for job in self._running]
            if grant := self._machine.grant(entry.job.config, placement, self._at_once, held):
                number = self._count - len(self._waiting) - len(passed_over)
                title = f"job {number} of {self._count}: {entry.job.folder.name}"
                terminal.say(f"{title}, on {_describe(grant)}", "bold")
                self._start(entry, grant)
            else:
                passed_over.append((entry, placement))
        self._waiting[:0] = passed_over

    def _start(self, entry: Planned, grant: Grant) -> None:
        """Hydra sets the job's directory and variables, and its process inherits them."""
        runner, context = self._launcher.task_function, self._launcher.hydra_context
        started: list[JobProcess | Failure] = []

        def start(config: DictConfig) -> None:
            try:
                started.append(JobProcess(runner.job(config), grant))
            except Exception as error:
                started.append(recorded(error, entry.job))

        # Hydra's callbacks are to hear of the job's end when it has ended.
        callbacks = SimpleNamespace(
            on_job_start=context.callbacks.on_job_start, on_job_end=lambda **_: None
        )
        composed, folder = entry.composition.config(), ("hydra.sweep.dir", "hydra.sweep.subdir")
        returned = run_job(start, composed, *folder, replace(context, callbacks=callbacks))
        if isinstance(started[0], JobProcess):
            self._running.append(_Running(started[0], composed, returned))
        else:
            self._tell(entry.job.folder.name, started[0], composed, returned)

    def _end(self, job: _Running, stop: Stop) -> None:
        outcome = job.process.outcome()
        self._running.remove(job)
        job.process.close()
        if isinstance(outcome, Interrupted):
            stop.signal = stop.signal or outcome.signal_number
        else:
            self._tell(job.name, outcome, job.composed, job.returned)

    def _tell(self, name: str, outcome: Outcome, composed: DictConfig, returned: JobReturn) -> None:
        returned.return_value = outcome
        if isinstance(outcome, Failure):
            returned.status = JobStatus.FAILED
            if self._rows.is_started:  # rich knows nothing of the other stream
                self._rows.update("", refresh=True)
            print(f"job {name} failed:\n{outcome}", file=sys.stderr)
        self._launcher.hydra_context.callbacks.on_job_end(config=composed, job_return=returned)

    def _draw(self) -> None:
        rows = [[job.name, job.process.status] for job in self._running]
        self._rows.update(terminal.cropped(rows), refresh=True)

    def _tell_how_many(self) -> None:
        first: list[Grant] = []
        for entry, placement in self._waiting:
            if self._machine.grant(entry.job.config, placement, self._at_once, []) is None:
                raise Refusal(
                    f"devices={entry.job.config.devices} cannot be had beside other jobs. List the "
                    "slices of MIG in CUDA_VISIBLE_DEVICES, or leave hydra.launcher.parallel out."
                )
            if grant := self._machine.grant(entry.job.config, placement, self._at_once, first):
                first.append(grant)
        machine, cores = self._machine, sum(grant.cores for grant in first if not grant.gpus)
        if len(first) < min(self._at_once or 2, self._count):
            has = f"{len(machine.gpus)} GPUs" if first[0].gpus else f"{machine.cores} cores"
            terminal.notice(
                f"this machine's {has} are enough for {len(first)} of these jobs at a time; each "
                "takes as many as its `devices`"
            )
        elif len(first) > 1 and cores > machine.cores:
            terminal.notice(
                f"{len(first)} jobs at once have {cores} threads, and share {machine.cores} cores; "
                "hydra.launcher.parallel=auto runs only as many as fit"
            )


def _describe(grant: Grant) -> str:
    if grant.gpus:
        return f"GPU {', '.join(map(str, grant.gpus))}"
    threads = f"{grant.threads} thread{'s' * (grant.threads > 1)}"
    return f"{grant.ranks} ranks × {threads}" if grant.ranks > 1 else threads
