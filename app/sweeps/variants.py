"""A job that differs from another only in numbers, made from that one.

OmegaConf takes 7 ms to fill in and resolve a job's config, and this takes under one. It is for
planning alone: a job that runs is resolved by OmegaConf again.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from app.config.checks import check
from app.config.folders import job_folder
from app.config.job import Job, unresolved
from app.config.optimizers import check_overrides
from app.config.schema import Config
from app.sweeps.composing import Composition

_USUAL_SUBDIR = "${job_folder:${hydra.job.override_dirname}}"
_MAY_READ_A_NUMBER = re.compile(r"\$\{(?!paths\.|of_loader:|oc\.env:)")


class Variants:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._originals: dict[Any, tuple[Composition, Job, dict[str, Any]] | None] = {}

    def note(self, composition: Composition, job: Job) -> None:
        """Right after the job was resolved, while the template still has its values."""
        if (family := _family(composition)) in self._originals:
            return
        written, numbers = unresolved(composition.template.task), _numbers(composition)
        is_plain = (
            not _MAY_READ_A_NUMBER.search(repr(written))
            and all(_is_a_leaf(key, written) and not key.startswith("paths.") for key in numbers)
            and composition.template.subdir == _USUAL_SUBDIR
            and "${" not in composition.dirname()
            and job.config.code == "current"  # stored code is found by the job's folder
        )
        self._originals[family] = (composition, job, written) if is_plain else None

    def job_for(self, composition: Composition) -> Job | None:
        if (original := self._originals.get(_family(composition))) is None:
            return None
        first, job, written = original
        task, numbers = composition.template.task, _numbers(composition)
        for key, number in numbers.items():
            OmegaConf.update(task, key, number)  # which refuses or converts it, by the key's type
            numbers[key] = OmegaConf.select(task, key)
        lines = zip(first.overrides, composition.overrides, job.overrides, strict=True)
        job = replace(
            job,
            config=_with(job.config, numbers),
            portable=_with(job.portable, numbers),
            shown=_with(job.shown, numbers),
            folder=self._root / job_folder(composition.dirname()),
            overrides=[shown if own == theirs else own for theirs, own, shown in lines],
        )
        check(job.config)
        check_overrides(job.config, written, list(composition.overrides))
        return job


def _numbers(composition: Composition) -> dict[str, Any]:
    return {key: value for key, value in composition.values if type(value) in (int, float)}


def _family(composition: Composition) -> tuple[Any, ...]:
    numbers = _numbers(composition)
    return composition.template, *(each for each in composition.values if each[0] not in numbers)


def _is_a_leaf(key: str, tree: Any) -> bool:
    """Of nested dicts, and so not an item of a list."""
    for name in key.split("."):
        if not isinstance(tree, dict) or name not in tree:
            return False
        tree = tree[name]
    return True


def _with(config: Config, numbers: dict[str, Any]) -> Config:
    for key, number in numbers.items():
        config = _replaced(config, key.split("."), number)
    return config


def _replaced(node: Any, path: list[str], value: Any) -> Any:
    """A copy of nested dicts and dataclasses, which shares all that is not on the path."""
    if not path:
        return value
    name, *rest = path
    if isinstance(node, dict):
        return node | {name: _replaced(node[name], rest, value)}
    return replace(node, **{name: _replaced(getattr(node, name), rest, value)})
