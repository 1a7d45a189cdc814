"""A job keeps the folder that holds its config, whatever the sweep has called it since."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from app.config.folders import plain_name
from app.config.job import Job
from app.config.kinds import changes, experiment_of, is_under
from app.config.schema import Config
from app.errors import Refusal
from app.runs.folder import RunFolder


@dataclass(frozen=True)
class _Stored:
    config: Config
    swept: list[str]


def find_folders(jobs: list[tuple[Job, list[str]]], root: Path) -> list[Path]:
    """A folder for each job, which comes with its swept keys and a folder named after them."""
    stored = _stored_by_experiment(root)
    experiments = [experiment_of(job.portable) for job, _ in jobs]
    firsts: dict[str, Config] = {}
    varying: dict[str, set[str]] = {}
    for (job, _), experiment in zip(jobs, experiments, strict=True):
        first = firsts.setdefault(experiment, job.portable)
        varying.setdefault(experiment, set()).update(c.key for c in changes(first, job.portable))

    found = [
        _nearest(job, stored.get(experiment, {}), [*swept, *varying[experiment]])
        for (job, swept), experiment in zip(jobs, experiments, strict=True)
    ]
    owners = {path: job.portable for path, (job, _) in zip(found, jobs, strict=True) if path}
    paths = []
    for path, (job, _), experiment in zip(found, jobs, experiments, strict=True):
        # A name that another experiment has kept is not avoided, so that the job is refused.
        if path is None and (
            job.folder in stored.get(experiment, {})
            or owners.setdefault(job.folder, job.portable) != job.portable
        ):
            path = job.folder.with_name(plain_name(" ".join([job.folder.name, *job.overrides])))
        paths.append(path or job.folder)
    return paths


def _stored_by_experiment(root: Path) -> dict[str, dict[Path, _Stored]]:
    stored: dict[str, dict[Path, _Stored]] = {}
    for folder in map(RunFolder, sorted(root.iterdir())):
        with suppress(Refusal):  # a damaged folder is no job's
            if folder.has_begun():
                held = _Stored(folder.config(), folder.ticket().get("swept", []))
                stored.setdefault(experiment_of(held.config), {})[folder.path] = held
    return stored


def _nearest(job: Job, candidates: dict[Path, _Stored], varying: list[str]) -> Path | None:
    """What is or was swept tells jobs apart, even where it could not change their result."""
    telling = {"mode", *varying, *(key for held in candidates.values() for key in held.swept)}
    distances = {}
    for path, held in candidates.items():
        differences = changes(held.config, job.portable)
        if not any(is_under(c.key, telling) for c in differences):
            distances[path] = (len(differences), path != job.folder)
    return min(distances, key=distances.__getitem__, default=None)
