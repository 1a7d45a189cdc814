"""Compose the config of each job of a sweep, calling Hydra as few times as possible."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, open_dict

from app.config.command import key_of

_SCALARS = (bool, int, float, str, type(None))


class _Template:
    """A config that Hydra composed for one job, which other jobs reuse with their own values.

    `whole` has the `hydra` key, and `task` is the same config without it.
    """

    def __init__(self, whole: DictConfig) -> None:
        self.whole, self.task = whole, copy.deepcopy(whole)
        with open_dict(self.task):
            del self.task["hydra"]
        self.resolver_cache = copy.deepcopy(OmegaConf.get_cache(whole))
        self.subdir = OmegaConf.to_container(whole.hydra.sweep)["subdir"]  # type: ignore[call-overload,index]
        self.naming: Any = OmegaConf.to_object(whole.hydra.job.config.override_dirname)


@dataclass(frozen=True)
class Composition:
    """One job's config, kept as a shared template and the job's own values.

    Jobs share a template because composing and copying a config take most of the planning time.
    """

    template: _Template
    overrides: Sequence[str]
    values: list[tuple[str, Any]]
    number: int
    resolver_cache: dict[str, Any]  # the values of cached resolvers, such as `now`
    subdir: str | None = None  # if set, replaces the folder name derived from the overrides

    def borrow(self) -> tuple[DictConfig, DictConfig]:
        """Write this job's values into the template, and return it with and without `hydra`.

        Neither config is a copy: the next job that borrows the template overwrites both.
        """
        template = self.template
        for config in (template.whole, template.task):
            OmegaConf.set_cache(config, self.resolver_cache)
            for key, value in self.values:
                OmegaConf.update(config, key, value)
        settings = template.whole.hydra
        settings.job.id, settings.job.num = str(self.number), self.number
        settings.job.override_dirname = self._dirname()
        settings.overrides.task = list(self.overrides)
        settings.sweep.subdir = self.subdir or template.subdir
        return template.whole, template.task

    def config(self) -> DictConfig:
        """Return the job's own copy of its config, with the `hydra` key."""
        return copy.deepcopy(self.borrow()[0])

    def swept_keys(self) -> list[str]:
        unswept = self.template.naming.exclude_keys
        return [key for key in map(key_of, self.overrides) if key not in unswept]

    def _dirname(self) -> str:
        """Return `hydra.job.override_dirname`, as Hydra derives it when it composes a job."""
        naming, swept = self.template.naming, self.swept_keys()
        lines = sorted(line for line in self.overrides if key_of(line) in swept)
        dirname: str = naming.item_sep.join(lines).replace("=", naming.kv_sep)
        # A folder is named after a reference to the environment, and never after its value.
        return dirname.replace("${oc.env:", r"\${oc.env:")


def compose_jobs(
    loader: ConfigLoader, master: DictConfig, jobs: Sequence[Sequence[str]], first: int
) -> Iterator[Composition]:
    """Yield a `Composition` for each job's overrides, numbering the jobs from `first`.

    Jobs that differ only in scalar values share a template.
    """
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
        template_key = tuple(values[line][0] if line in values else line for line in job)
        if template_key not in templates:
            whole = loader.load_sweep_config(master, list(job))
            whole.hydra.sweep.dir = master.hydra.sweep.dir  # even if `name` is swept
            templates[template_key] = _Template(whole)
        template, own = templates[template_key], [values[line] for line in job if line in values]
        yield Composition(template, job, own, number, template.resolver_cache)
