"""`resume=PATH`: the stored config becomes the base that the other overrides apply to.

Each path becomes an option of a config group, so Hydra sweeps over it like over any other, and
`optimizer=sgd` replaces the stored optimizer instead of merging into it.
"""

from dataclasses import asdict
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override, Transformer

from app.config.folders import plain_name
from app.records.sources import stored_config

_GROUPS = ["strategy", "precision", "cudnn", "dataloader"]
_GROUPS += ["task", "data", "model", "optimizer", "scheduler", "callbacks"]


def with_stored_configs(overrides: list[Override]) -> list[str]:
    lines = [str(override.input_line) for override in overrides]
    for place, override in enumerate(overrides):
        if override.key_or_group == "resume" and override.value() is not None:
            paths = (
                override.sweep_iterator(Transformer.str)
                if override.is_sweep_override()
                else [Transformer.str(override.value())]  # type: ignore[arg-type]
            )
            options = [_register(str(path), "strategy=none" in lines) for path in paths]
            lines[place] = f"resume={','.join(options)}"
    return lines


def _register(path: str, on_one_device: bool) -> str:
    stored = asdict(stored_config(Path(path).expanduser()))
    option = f"from-{plain_name(path)}"
    store = ConfigStore.instance()
    for group in _GROUPS:
        # The underscore keeps it out of the options that are suggested for a typo.
        store.store(f"_{option}", stored.pop(group), group=group)
    stored |= {"mode": "train", "name": None, "resume": path}
    if on_one_device:
        stored |= {"devices": "auto", "nodes": 1}
    defaults = [{f"override /{group}": f"_{option}"} for group in _GROUPS]
    store.store(option, {"defaults": defaults} | stored, group="resume", package="_global_")
    return option
