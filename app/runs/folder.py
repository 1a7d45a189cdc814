"""Reads and writes the config, environment and result files in a run's folder."""

import copy
import functools
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from app.config.job import Job
from app.config.schema import Config, config_from_dict, config_to_dict
from app.core.checkpoint.folders import FORMAT, check_format
from app.core.checkpoint.integrity import fingerprint
from app.core.system.files import write_json, write_text
from app.errors import Refusal

_BLANK_RESULT: dict[str, Any] = {
    "format": FORMAT,
    "status": "running",
    "step": 0,
    "overrides": [],
    "weights_sha256": None,
    "metrics": {},
    "execution": {},
    "speed": {},
    "memory": {},
    "error": None,
}


@dataclass(frozen=True)
class RunFolder:
    """The paths and small files of one run's folder, which need not exist yet."""

    path: Path

    @property
    def weights(self) -> Path:
        return self.path / "weights.pt"

    @property
    def best(self) -> Path:
        return self.path / "best.pt"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def log(self) -> Path:
        return self.path / "run.log"

    def has_begun(self) -> bool:
        """Return whether a run has written its config here, which marks the folder as a run's."""
        return (self.path / "portable.yaml").exists()

    def config(self) -> Config:
        """Return the stored config, with its references to `paths` and `data.root` unresolved."""
        return read_config(self.path / "portable.yaml")

    def environment(self) -> dict[str, Any]:
        return read_json(self.path / "environment.json")

    def result(self) -> dict[str, Any]:
        """Return the content of result.json, or an empty dict if there is none yet."""
        path = self.path / "result.json"
        if not path.exists():
            return {}
        result = read_json(path)
        check_format(result, path)
        return _BLANK_RESULT | result

    def check_usable(self, mode: str) -> None:
        """Refuse the folder if a run in `mode` would overwrite files that are not its own."""
        if not self.has_begun():
            written = ["config.yaml", "*.pt", "metrics.jsonl", "tensorboard", "*/portable.yaml"]
            matches = (path for pattern in written for path in self.path.glob(pattern))
            if found := next(matches, None):
                raise Refusal(
                    f"{self.path} is not a run's folder, and already holds "
                    f"{found.relative_to(self.path)}. Choose another name."
                )
        elif (stored := self.config().mode) != mode:
            raise Refusal(
                f"{self.path} holds a mode={stored} run, which mode={mode} would overwrite. "
                "Choose another name."
            )

    def job_info(self) -> dict[str, Any]:
        """Return job.json, where a sweep notes this job's overrides, SLURM job and scores."""
        path = self.path / "job.json"
        return read_json(path) if path.exists() else {}

    def update_job_info(self, **fields: Any) -> None:
        write_json(self.path / "job.json", self.job_info() | fields)

    def begin(self, job: Job, environment: dict[str, Any], **result: Any) -> None:
        """Write the configs and the environment, and mark the result as running.

        The fingerprints of the weights files are dropped until the attempt ends, since it may be
        killed just after it has written one of the files.
        """
        self.write_configs(job)
        write_json(self.path / "environment.json", environment)
        fresh = {"status": "running", "error": None, "signal": None, "started": time.time()}
        self.update_result(**fresh, overrides=job.overrides, weights_files={}, **result)

    def update_result(self, **fields: Any) -> dict[str, Any]:
        """Merge `fields` into result.json, and return its new content.

        A `step` among them also becomes the last step of the latest attempt.
        """
        result = (self.result() or _BLANK_RESULT) | fields
        if "step" in fields and result.get("attempts"):
            result["attempts"][-1]["last_step"] = fields["step"]
        write_json(self.path / "result.json", result)
        return result

    def weights_fingerprints(self) -> dict[str, str]:
        """Return the fingerprints of weights.pt and best.pt as they are now, by file name."""
        return {file.name: fingerprint(file) for file in (self.weights, self.best) if file.exists()}

    def check_weights(self, file: Path) -> None:
        """Refuse a file in this folder if it differs from the one that the run ended with."""
        if not (file in (self.weights, self.best) and self.has_begun()):
            return
        if self.result().get("weights_files", {}).get(file.name) not in (None, fingerprint(file)):
            raise Refusal(
                f"{file} is not the file that its run wrote: it is damaged, or was replaced. "
                "Restore it from a copy. To use it as it is, rename it and give it as init=PATH."
            )

    def write_configs(self, job: Job) -> None:
        """Write portable.yaml, by which runs are compared, and config.yaml, for people to read."""
        write_text(self.path / "portable.yaml", as_yaml(job.portable))  # first: it marks the folder
        write_text(self.path / "config.yaml", as_yaml(job.shown))


def as_yaml(config: Config) -> str:
    content = config_to_dict(config) | (
        {"env_digests": config.env_digests} if config.env_digests else {}
    )
    return yaml.dump(content, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)


def read_config(path: Path) -> Config:
    return config_from_dict(copy.deepcopy(_read(path, _parse_yaml)))


@functools.lru_cache(maxsize=2000)  # a repeated sweep reads each job's config several times
def _parse_yaml(text: bytes) -> Any:
    # OmegaConf would take twenty times as long, and a report reads a thousand of these.
    return yaml.load(text, yaml.CSafeLoader)


def read_json(path: Path) -> dict[str, Any]:
    return _read(path, json.loads)


def _read(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    """Parse a file that holds a dict, and raise a `Refusal` if it is missing or damaged."""
    try:
        content = parse(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = str(error).splitlines()[0]
        raise Refusal(f"cannot read {path}: {reason}. Restore it from a copy.") from None
    if not isinstance(content, dict):
        raise Refusal(f"{path} does not hold what samerun wrote. Restore it from a copy.")
    return content
