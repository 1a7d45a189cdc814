"""A sweep's jobs, all composed, checked and given their folders before the first one starts."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, run_job
from omegaconf import DictConfig, OmegaConf, open_dict

from app.config.folders import plain_name
from app.config.job import Job
from app.config.kinds import changes, experiment_of, is_under
from app.config.schema import Config
from app.errors import Failure, Refusal
from app.records.attempt import locked
from app.records.continuing import is_finished
from app.records.folder import RunFolder
from app.records.summary import objective_of
from app.runner import Runner
from app.sweeps.composing import compose_jobs, key_of


@dataclass
class Planned:
    composed: DictConfig
    job: Job
    is_finished: bool = False

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.job.folder)

    def run(self, hydra_context: Any, runner: Runner) -> Exception | None:
        """Run the job in this process, and return its error."""
        folder_keys = "hydra.sweep.dir", "hydra.sweep.subdir"
        returned = run_job(runner, self.composed, *folder_keys, hydra_context)
        return runner.last_error if returned.status == JobStatus.FAILED else None


@contextmanager
def planning(launcher: Any, jobs: Sequence[Sequence[str]], first: int) -> Iterator[list[Planned]]:
    """Within, the sweep's folder is held, so that two commands do not claim the same jobs."""
    runner: Runner = launcher.task_function
    root = Path(launcher.config.hydra.sweep.dir).absolute()
    planned = []
    for number, composed in enumerate(
        compose_jobs(launcher.hydra_context.config_loader, launcher.config, jobs), first
    ):
        with open_dict(composed):
            composed.hydra.job.id = composed.hydra.job.num = number
        composed.hydra.sweep.dir = launcher.config.hydra.sweep.dir  # even if `name` is swept
        planned.append(_plan(composed, runner, root))
    if RunFolder(root).has_begun():
        raise Refusal(f"{root} holds a single run. Choose another name for the sweep.")
    root.mkdir(parents=True, exist_ok=True)
    try:
        with locked(root):
            planned = _in_their_folders(planned, runner, root)
            for entry in planned:
                entry.is_finished = is_finished(entry.job)
            runner.sweep_folder = root
            yield planned
    finally:
        with suppress(OSError):
            root.rmdir()  # still empty if the sweep was refused


def unfinished(planned: list[Planned]) -> list[Planned]:
    """Each once, since a sweeper may propose a job twice."""
    return list({entry.job.folder: entry for entry in planned if not entry.is_finished}.values())


def check_targets(entries: list[Planned]) -> None:
    """Refuse a `_target_` that does not exist. What the user's own code raises is the job's."""
    for entry in entries:
        from app.training.building import import_targets  # a finished sweep needs no torch

        with suppress(Failure):
            import_targets(entry.job.config, entry.job.workdir)


def job_returns(planned: list[Planned], runner: Runner) -> list[JobReturn]:
    """What Hydra's sweepers expect, read from the folders."""
    returns = []
    for entry in planned:
        result = entry.folder.result()
        finished = result.get("status") == "finished"
        returned = JobReturn(
            overrides=entry.job.overrides,
            cfg=entry.composed,
            working_dir=str(entry.job.folder),
            status=JobStatus.COMPLETED if finished else JobStatus.FAILED,
        )
        error = Failure(f"error: {entry.job.folder} did not finish.")
        returned.return_value = objective_of(result) if finished else error
        runner.finished.append(finished)
        returns.append(returned)
    return returns


def _plan(composed: DictConfig, runner: Runner, root: Path) -> Planned:
    settings, previous = composed.hydra, HydraConfig.instance().cfg
    # For ${hydra:...} in the config. set_config() would make a costly copy.
    HydraConfig.instance().cfg = composed  # type: ignore[assignment]
    try:
        settings.runtime.output_dir = str(root / str(settings.sweep.subdir))
        own_keys = [key for key in composed if key != "hydra"]
        unresolved = OmegaConf.masked_copy(composed, own_keys)  # type: ignore[arg-type]
        return Planned(composed, runner.job(unresolved))
    finally:
        HydraConfig.instance().cfg = previous


def _in_their_folders(planned: list[Planned], runner: Runner, root: Path) -> list[Planned]:
    """A job keeps the folder that holds its config, whatever the sweep has called it since."""
    stored: dict[str, dict[Path, Config]] = {}
    for path in sorted(root.iterdir()):
        with suppress(Refusal):  # a damaged folder is no job's
            if RunFolder(path).has_begun():
                config = RunFolder(path).config()
                stored.setdefault(experiment_of(config), {})[path] = config
    alike: dict[str, list[Config]] = {}
    for entry in planned:
        alike.setdefault(experiment_of(entry.job.portable), []).append(entry.job.portable)
    varying = {
        experiment: {change.key for other in others for change in changes(first, other)}
        for experiment, (first, *others) in alike.items()
    }

    found: dict[int, Path] = {}
    for number, entry in enumerate(planned):
        experiment = experiment_of(entry.job.portable)
        # What the sweep varies tells its jobs apart, even where it could not change the result.
        unswept = entry.composed.hydra.job.config.override_dirname.exclude_keys
        swept = [key for key in map(key_of, entry.job.overrides) if key not in unswept]
        telling = [*varying[experiment], *swept, "mode", "resume"]
        distances = {
            path: len(differences)
            for path, config in stored.get(experiment, {}).items()
            for differences in [changes(config, entry.job.portable)]
            if not any(is_under(change.key, telling) for change in differences)
        }
        if distances:
            found[number] = min(distances, key=lambda p: (p != entry.job.folder, distances[p]))

    owners = {path: planned[number].job.portable for number, path in found.items()}
    placed = []
    for number, entry in enumerate(planned):
        path, config = found.get(number, entry.job.folder), entry.job.portable
        if number not in found and owners.setdefault(path, config) != config:
            path = path.with_name(plain_name(f"{path.name} {entry.job.overrides}"))
        placed.append(entry if path == entry.job.folder else _moved(entry, runner, root, path))
    return placed


def _moved(entry: Planned, runner: Runner, root: Path, path: Path) -> Planned:
    composed = copy.deepcopy(entry.composed)
    composed.hydra.sweep.subdir = str(path.relative_to(root))
    return _plan(composed, runner, root)
