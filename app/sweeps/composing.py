"""The config of each job of a sweep."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, open_dict

_SCALARS = (bool, int, float, str, type(None))


class _Template:
    """What Hydra has composed for one job, and others can use with their own values."""

    def __init__(self, whole: DictConfig) -> None:
        self.whole, self.task = whole, copy.deepcopy(whole)
        with open_dict(self.task):
            del self.task["hydra"]
        self.answers = copy.deepcopy(OmegaConf.get_cache(whole))
        self.subdir = OmegaConf.to_container(whole.hydra.sweep)["subdir"]  # type: ignore[call-overload,index]
        self.naming: Any = OmegaConf.to_object(whole.hydra.job.config.override_dirname)


@dataclass(frozen=True)
class Composition:
    """Composing and copying a config are most of a job's planning, so jobs share a template."""

    template: _Template
    overrides: Sequence[str]
    values: list[tuple[str, Any]]
    number: int
    answers: dict[str, Any]  # of resolvers that keep theirs, such as `now`
    subdir: str | None = None  # in place of the one that follows from the overrides

    def borrow(self) -> tuple[DictConfig, DictConfig]:
        """The config with and without Hydra's keys. The next job to borrow them changes both."""
        template = self.template
        for config in (template.whole, template.task):
            OmegaConf.set_cache(config, self.answers)
            for key, value in self.values:
                OmegaConf.update(config, key, value)
        settings = template.whole.hydra
        settings.job.id, settings.job.num = str(self.number), self.number
        settings.job.override_dirname = self.dirname()
        settings.overrides.task = list(self.overrides)
        settings.sweep.subdir = self.subdir or template.subdir
        return template.whole, template.task

    def config(self) -> DictConfig:
        """The job's own copy."""
        return copy.deepcopy(self.borrow()[0])

    def swept_keys(self) -> list[str]:
        return [key_of(line) for line in self._swept()]

    def _swept(self) -> list[str]:
        unswept = self.template.naming.exclude_keys
        return [line for line in self.overrides if key_of(line) not in unswept]

    def dirname(self) -> str:
        """As Hydra derives it when it composes a job itself."""
        naming = self.template.naming
        dirname: str = naming.item_sep.join(sorted(self._swept())).replace("=", naming.kv_sep)
        # A folder is named after a reference to the environment, and never after its value.
        return dirname.replace("${oc.env:", r"\${oc.env:")


def compose_jobs(
    loader: ConfigLoader, master: DictConfig, jobs: Sequence[Sequence[str]], first: int
) -> Iterator[Composition]:
    """Jobs that differ only in plain values get the same template."""
    parser = OverridesParser.create()
    swept = set().union(*jobs) - set(jobs[0]).intersection(*jobs)
    values = {
        str(o.input_line): (o.key_or_group, o.value())
        for o in parser.parse_overrides(list(swept))
        if o.get_key_element() == o.key_or_group
        and o.key_or_group not in master.hydra.runtime.choices
        and isinstance(o.value(), _SCALARS)
    }
    templates: dict[tuple[str, ...], _Template] = {}
    for number, job in enumerate(jobs, first):
        shape = tuple(values[line][0] if line in values else line for line in job)
        if shape not in templates:
            whole = loader.load_sweep_config(master, list(job))
            whole.hydra.sweep.dir = master.hydra.sweep.dir  # even if `name` is swept
            templates[shape] = _Template(whole)
        own = [values[line] for line in job if line in values]
        yield Composition(templates[shape], job, own, number, templates[shape].answers)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
