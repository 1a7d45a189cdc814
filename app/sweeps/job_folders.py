"""Match a sweep's jobs to existing folders by their configs.

A job keeps the folder that holds its config, even if the sweep would now name it differently.
"""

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
class _StoredJob:
    config: Config
    swept: list[str]


def find_folders(jobs: list[tuple[Job, list[str]]], root: Path) -> list[Path]:
    """Return the folder in `root` for each pair of a job and its swept keys.

    A job with no stored match gets `job.folder`, which is named after those keys. If another job
    has taken that name, the job's overrides are added to it.
    """
    stored = _stored_by_experiment(root)
    experiments = [experiment_of(job.portable) for job, _ in jobs]
    firsts: dict[str, Config] = {}
    varying: dict[str, set[str]] = {}
    for (job, _), experiment in zip(jobs, experiments, strict=True):
        first = firsts.setdefault(experiment, job.portable)
        varying.setdefault(experiment, set()).update(c.key for c in changes(first, job.portable))

    found = [
        _closest_folder(job, stored.get(experiment, {}), [*swept, *varying[experiment]])
        for (job, swept), experiment in zip(jobs, experiments, strict=True)
    ]
    owners = {path: job.portable for path, (job, _) in zip(found, jobs, strict=True) if path}
    paths = []
    for path, (job, _), experiment in zip(found, jobs, experiments, strict=True):
        # A folder that holds another experiment is left as the job's, so that the job is refused.
        if path is None and (
            job.folder in stored.get(experiment, {})
            or owners.setdefault(job.folder, job.portable) != job.portable
        ):
            path = job.folder.with_name(plain_name(" ".join([job.folder.name, *job.overrides])))
        paths.append(path or job.folder)
    return paths


def _stored_by_experiment(root: Path) -> dict[str, dict[Path, _StoredJob]]:
    stored: dict[str, dict[Path, _StoredJob]] = {}
    for folder in map(RunFolder, sorted(root.iterdir())):
        with suppress(Refusal):  # a damaged folder matches no job
            if folder.has_begun():
                stored_job = _StoredJob(folder.config(), folder.job_info().get("swept", []))
                stored.setdefault(experiment_of(stored_job.config), {})[folder.path] = stored_job
    return stored


def _closest_folder(
    job: Job, candidates: dict[Path, _StoredJob], varying: list[str]
) -> Path | None:
    """Return the candidate whose config differs least from the job's, or None if none matches.

    A candidate must agree in every key that is or was swept, even one that cannot change the
    result.
    """
    once_swept = [key for stored_job in candidates.values() for key in stored_job.swept]
    distinguishing = {"mode", *varying, *once_swept}
    distances = {}
    for path, stored_job in candidates.items():
        differences = changes(stored_job.config, job.portable)
        if not any(is_under(c.key, distinguishing) for c in differences):
            distances[path] = (len(differences), path != job.folder)
    return min(distances, key=distances.__getitem__, default=None)
