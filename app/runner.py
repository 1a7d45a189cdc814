"""The task function that Hydra calls for each job, here or on a cluster's node."""

import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from app import terminal
from app.config.checks import check_config, objective_needs_lightning
from app.config.command import Command, key_of, quoted
from app.config.definitions import read_definitions
from app.config.environment_values import with_references
from app.config.hydra_errors import CONFIG_ERRORS, as_refusal
from app.config.job import Job, Rung, resolved, resolved_except_paths, unresolved
from app.config.optimizers import check_overrides, optimizer_overrides
from app.config.relative_paths import with_absolute_paths
from app.config.schema import config_from_dict
from app.config.scripts import ScriptSettings, flags_of, for_script
from app.core.distributed.allocation import allocation, is_follower
from app.errors import Failure, Refusal, describe, refusing_unwritable
from app.launch.imports import import_modules, import_targets
from app.launch.portable import set_up_this_process
from app.runs.provenance.code_copies import STORE, find_stored_copy
from app.runs.provenance.stored_code import import_from


class JobFailed(BaseException):
    """Carries an error past Hydra, which would add a line of its own to an `Exception`."""


@dataclass(eq=False)
class Runner:
    """Runs each job that Hydra composes for one command, and keeps the state of its sweep."""

    command: Command
    # samerun's own launchers fill in these five.
    isolate_jobs: bool = False
    sweep_folder: Path | None = None
    finished: list[bool] = field(default_factory=list)  # whether each launched job has finished
    submitted_code: Path | None = None  # a copy of the code, for jobs that wait in a queue
    is_left_running: bool = False  # whether the jobs are on SLURM, and nothing waits for them
    # The halving sweeper fills in these two.
    rung: Rung | None = None
    verdict: str | Failure | None = None  # names the winner, or says why there is none
    # The error is kept here because reading it from Hydra's JobReturn would print a line.
    last_error: Exception | None = None
    folders: list[Path] = field(default_factory=list)  # the run folder of each job
    # What each script has given to its `Session`, by the script and its flags.
    script_settings: dict[tuple[str, ...], ScriptSettings] = field(default_factory=dict)

    def __call__(self, composed: DictConfig) -> float | None:
        """Run the job for one composed config, and return its objective to Hydra."""
        settings = HydraConfig.get()
        try:
            job = self.job(composed)
            with refusing_unwritable():
                job.folder.mkdir(parents=True, exist_ok=True)  # a script may have named it
            if not self.sweep_folder:  # samerun's launchers list a sweep's folders themselves
                self.folders.append(job.folder)
            from app.modes import run  # after the checks, which are quicker than this import

            return run(job)
        except Exception as error:
            self.last_error = error
            if settings.mode == RunMode.RUN:
                raise JobFailed(error) from None
            raise
        finally:
            # Hydra has made the folder. It is still empty if the job was refused.
            with suppress(OSError):
                Path(settings.runtime.output_dir).rmdir()

    def job(self, composed: DictConfig) -> Job:
        """Resolve and check a composed config, and return it as a `Job`.

        `HydraConfig` must be set to that job's settings.
        """
        settings = HydraConfig.get()
        in_sweep = settings.mode == RunMode.MULTIRUN
        if not in_sweep:
            _refuse_what_needs_a_sweep(settings)
        workdir = Path(settings.runtime.cwd)
        folder, is_named_by_script = Path(settings.runtime.output_dir), False
        try:
            code = self.submitted_code
            if composed.code == "stored":
                resume = composed.resume and workdir / Path(composed.resume).expanduser()
                code = find_stored_copy(folder, resume, in_sweep)
            if composed.portable is True and allocation():  # before anything can import torch
                set_up_this_process()
            import_from(code)
            import_modules(composed.imports, workdir)
            self.command.drop_leftover_keys(composed)
            if composed.script is not None:
                composed, named = self._with_script_settings(composed, workdir, code)
                if named and not (in_sweep or self.command.names_folder("hydra.run.dir")):
                    folder, is_named_by_script = workdir / named, True
            values, written = resolved(composed), unresolved(composed)
            except_paths = resolved_except_paths(values, written)
        except CONFIG_ERRORS as error:
            raise as_refusal(error) from None
        portable = config_from_dict(with_references(except_paths, written))
        if settings.job.chdir:
            values = with_absolute_paths(values, workdir)
        config, shown = config_from_dict(values), config_from_dict(with_references(values, written))
        of_loader = [
            k for k, value in written["dataloader"].items() if "${of_loader:" in str(value)
        ]
        config.of_loader = shown.of_loader = portable.of_loader = sorted(of_loader)
        if objective_needs_lightning(config):
            # Only its class can tell. An error here comes again when the job is built.
            import_path = list(sys.path)
            with suppress(Exception):
                import_targets(config, workdir)
            sys.path[:] = import_path
        check_config(config)
        if not config.script:
            check_overrides(config, written, list(settings.overrides.task))
        dir_key = "hydra.sweep.dir" if in_sweep else "hydra.run.dir"
        command_dir = settings.sweep.dir if in_sweep else settings.run.dir
        return Job(
            config=config,
            portable=portable,
            shown=shown,
            folder=folder,
            overrides=[
                f"resume={quoted(str(config.resume))}" if line.startswith("resume=from-") else line
                for line in unresolved(settings.overrides)["task"]  # type: ignore[arg-type]
            ],
            workdir=workdir,
            continue_command=self.command.continue_command(
                dir_key, None if is_named_by_script else command_dir
            ),
            in_sweep=in_sweep,
            isolated=self.isolate_jobs,
            config_dirs=self.command.config_dirs,
            config_files=_chosen_files(self.command, settings),
            definitions=read_definitions(values),
            code_store=(workdir / command_dir if in_sweep else folder) / STORE,
            stored_code=code,
            is_named=self.command.names_folder(dir_key),
            rung=self.rung,
            optimizer_overrides=tuple(optimizer_overrides(written, list(settings.overrides.task))),
        )

    def ask_script(self, composed: DictConfig, workdir: Path, code: Path | None) -> ScriptSettings:
        """Return what the script gives to its `Session`."""
        from app.scripts.asking import ask_for_settings

        if composed.resume:  # the stored config has them already
            return ScriptSettings()
        script = str(composed.script)
        flags = flags_of(resolved(composed.args))
        if (script, *flags) not in self.script_settings:
            with_fabric = composed.strategy.name in ("ddp", "fsdp")
            asked = ask_for_settings(script, flags, workdir, code, with_fabric)
            self.script_settings[script, *flags] = asked
        return self.script_settings[script, *flags]

    def _with_script_settings(
        self, composed: DictConfig, workdir: Path, code: Path | None
    ) -> tuple[DictConfig, str | None]:
        """Return the config of a script's job, and the folder that the script names, if any."""
        lines = unresolved(HydraConfig.get().overrides)["task"]  # type: ignore[arg-type]
        typed = [key_of(line) for line in lines]
        composed = for_script(composed, typed, workdir)
        own = self.ask_script(composed, workdir, code)
        own.apply_to(composed, typed)
        return composed, own.folder

    def report(self) -> None:
        """Print the sweep's report and the winner of a halving sweep, if there are any."""
        if self.sweep_folder and not (is_follower() or self.is_left_running):
            from app.reports.report import report_sweep

            report_sweep(self.sweep_folder)
        if isinstance(self.verdict, str):
            terminal.say(self.verdict, "bold green")

    def conclude_sweep(self) -> None:
        """Print the report, and raise a `Failure` if there is no winner or a job did not finish."""
        self.report()
        if isinstance(self.verdict, Failure):
            raise self.verdict
        if (unfinished := self.finished.count(False)) and not (
            is_follower() or self.is_left_running
        ):
            raise Failure(f"error: {unfinished} of {len(self.finished)} jobs did not finish.")


@dataclass(eq=False)
class Composer(Runner):
    """Only composes a job. `script` names one that is running already, and has these `args`."""

    script: str = ""
    args: dict[str, Any] = field(default_factory=dict)
    composed_job: Job | None = None

    def __call__(self, composed: DictConfig) -> None:
        if self.script:
            composed.script, composed.args = self.script, self.args
        try:
            self.composed_job = self.job(composed)
        except Exception as error:
            raise JobFailed(error) from None
        finally:
            with suppress(OSError):
                Path(HydraConfig.get().runtime.output_dir).rmdir()

    def ask_script(self, composed: DictConfig, workdir: Path, code: Path | None) -> ScriptSettings:
        return ScriptSettings()  # they are this command's overrides


def _chosen_files(command: Command, settings: HydraConf) -> list[Path]:
    """Return the paths that the job's primary config and options may have in the user's folders."""
    options = unresolved(settings.runtime.choices).items()  # type: ignore[arg-type]
    names = [f"{group.partition('@')[0]}/{option}" for group, option in options if option]
    files = [f"{name.removesuffix('.yaml')}.yaml" for name in [command.config_name, *names]]
    return [folder / file for folder in command.config_dirs for file in files]


def _refuse_what_needs_a_sweep(settings: HydraConf) -> None:
    launcher = settings.runtime.choices["hydra/launcher"]
    if launcher not in ("local", "basic"):
        raise Refusal(f"hydra/launcher={launcher} works only in a sweep. Add -m, even for one job.")
    # Only the command line is checked. An experiment's file may choose a sweeper for its sweeps,
    # and must still work for a single run.
    for line in unresolved(settings.overrides)["hydra"]:  # type: ignore[arg-type]
        if line == "hydra/sweeper=halving" or line.startswith("hydra.launcher.parallel="):
            raise Refusal(f"{line} works only in a sweep. Add -m.")


def exit_with(error: Exception) -> NoReturn:
    """Print the error and exit, with status 2 for bad input and 1 for anything else."""
    if is_follower() and not isinstance(error, Failure):
        # Every rank meets this error, and once is enough to print it. If rank 0 reports it and
        # exits, this process is ended while it sleeps.
        time.sleep(3)
    if message := describe(error):
        print(message, file=sys.stderr)
    sys.exit(2 if isinstance(error, Refusal) else 1)
