"""The config of a run whose loop is a script: its flags, and the keys that it can use."""

import copy
import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from app.config.command import BUILT_IN_CONF
from app.config.job import unresolved
from app.config.kinds import is_under
from app.config.schema import AUTO_KEYS, Config, config_to_dict, flatten
from app.errors import Refusal

NOTEBOOK = "<notebook>"  # the value of `script` for code that is in no file
POSITIONAL = "_args_"  # the key of `args` whose words are passed on as they are, as in Hydra

_COMPONENTS = ("task", "data", "model", "optimizer", "scheduler")
# The keys that only the built-in loop reads, by what a script does instead.
_UNUSED_KEYS = {
    "it builds its model, data and optimizers itself": [
        *_COMPONENTS,
        "optimizers",
        "parameter_groups",
        "init",
        "init_skip",
        "init_rename",
    ],
    "its DataLoader decides that": [
        "dataloader.batch_size",
        "dataloader.drop_last",
        "dataloader.shuffle",
        "dataloader.streams",
        "dataloader.shuffle_window",
    ],
    "its data may change between epochs": [
        "dataloader.cache",
        "dataloader.cache_gigabytes",
        "dataloader.persistent_workers",
    ],
    "its own loop decides that": [
        "callbacks",
        "train.epochs",
        "train.max_steps",
        "train.clip_norm",
        "train.patience",
        "train.ema",
        "train.validate_every",
        "train.updates",
        "train.scheduler_interval",
        "debug.eval_batches",
        "debug.overfit",
    ],
}
_INSTEAD_OF_MODE = {
    "eval": "Load the run's weights.pt in a script, and call session.evaluate",
    "predict": "Load the run's weights.pt in a script, and call session.predict",
    "replay": "Pause before the step with train.stop_at, and continue in a debugger",
    "tune": "Sweep dataloader.num_workers or dataloader.micro_batch_size, and compare the speeds",
    "profile": "Put torch.profiler around a few steps of the loop",
}


@dataclass(frozen=True)
class ScriptSettings:
    """What a script gives to its `Session`."""

    values: dict[str, Any] = field(default_factory=dict)  # by dotted key
    folder: str | None = None  # if it names the run

    @classmethod
    def of(cls, config: Config, folder: str | None) -> "ScriptSettings":
        """Pick the values that a script has changed from a config that only it has composed."""
        defaults = flatten(config_to_dict(Config().with_dataloader(num_workers=None)))
        values = flatten(config_to_dict(config))
        left_out = ("script", "args", "paths.data")
        changed = {k: v for k, v in values.items() if v != defaults.get(k)}
        return cls({k: v for k, v in changed.items() if not is_under(k, left_out)}, folder)

    def apply_to(self, composed: DictConfig, typed_keys: list[str]) -> None:
        """Set the values, except those of the keys and groups that the command line names."""
        for key, value in self.values.items():
            if not is_under(key, typed_keys):
                OmegaConf.update(composed, key, value, force_add=True)


def for_script(composed: DictConfig, typed_keys: list[str], workdir: Path) -> DictConfig:
    """Return a copy of a script's config without the built-in components. Refuse unused keys."""
    written, defaults = unresolved(composed), _defaults()
    changed = [key for key, value in flatten(written).items() if value != defaults.get(key)]
    for reason, unused in _UNUSED_KEYS.items():
        if found := [key for key in [*typed_keys, *changed] if is_under(key, unused)]:
            group, _, flag = found[0].rpartition(".")
            advice = f"If the script has a flag for that, give it as in +args.{flag}=VALUE."
            if not group or found[0].startswith(("dataloader.cache", "dataloader.persistent")):
                advice = "Leave it out."
            raise Refusal(f"a script does not use {found[0]}, since {reason}. {advice}")
    composed = copy.deepcopy(composed)
    for name in _COMPONENTS:
        composed[name] = {}
    if composed.dataloader.num_workers == 0 and "dataloader.num_workers" not in typed_keys:
        composed.dataloader.num_workers = None
    if composed.script != NOTEBOOK:
        # The path is a part of the experiment, so it must not depend on how it was typed.
        path = Path(os.path.normpath(workdir / Path(composed.script).expanduser()))
        composed.script = str(path.relative_to(workdir) if path.is_relative_to(workdir) else path)
    return composed


def check_script(config: Config) -> None:
    """Refuse a mode or a size that cannot work on a script."""
    if instead := _INSTEAD_OF_MODE.get(config.mode):
        raise Refusal(
            f"mode={config.mode} needs the built-in loop, and cannot work on a script. {instead}."
        )
    for key in AUTO_KEYS:
        if getattr(config.dataloader, key) == "auto":
            raise Refusal(
                f"dataloader.{key}=auto is measured in trial steps, which a script's loop cannot "
                "make. Give a count."
            )


def flags_of(args: dict[str, Any]) -> list[str]:
    """Return the command line that `args` stands for. False and null give no flag."""
    entries = flatten(args)
    words = [str(word) for word in _as_list(entries.pop(POSITIONAL, []))]
    for key, value in entries.items():
        flag = key if key.startswith("-") else f"--{key}"
        if value is True:
            words.append(flag)
        elif value is False or value is None:
            continue
        elif str(value).startswith("-"):  # argparse would take it for another flag
            words.append(f"{flag}={value}")
        else:
            words += [flag, *map(str, _as_list(value))]
    return words


def args_of(words: list[str]) -> dict[str, Any]:
    """Return the `args` for a script's command line, as `+args.NAME=VALUE` would give them."""
    groups: dict[str, list[Any]] = {POSITIONAL: []}
    values = groups[POSITIONAL]
    for word in words:
        flag, has_value, value = word.partition("=")
        key = flag.removeprefix("--")
        # A repeated flag stays among the values of the one before it.
        if re.fullmatch(r"--?[^\W\d][\w.-]*", flag) and key not in groups:
            values = groups[key] = [_typed(value)] if has_value else []
        else:
            values.append(_typed(word))
    positional = groups.pop(POSITIONAL)
    args: dict[str, Any] = {POSITIONAL: positional} if positional else {}
    for key, values in groups.items():
        args[key] = values[0] if len(values) == 1 else values or True
    return args


def _typed(word: str) -> Any:
    """Return a word as a number if it is plainly one, and otherwise as text for OmegaConf."""
    if re.fullmatch(r"0|-?[1-9]\d{0,17}", word):
        return int(word)
    if re.fullmatch(r"-?\d+(\.\d+)?e-?\d{1,2}|-?(0|[1-9]\d*)\.(0|\d*[1-9])", word):
        return float(word)
    return word.replace("${", r"\${")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@functools.cache
def _defaults() -> dict[str, Any]:
    """Return the values of a config that nothing has changed, by dotted key."""
    primary = yaml.safe_load((BUILT_IN_CONF / "samerun.yaml").read_text())
    options = {
        k: v for each in primary["defaults"] if isinstance(each, dict) for k, v in each.items()
    }
    files = {group: BUILT_IN_CONF / group / f"{options[group]}.yaml" for group in _COMPONENTS}
    components = {
        group: unresolved(DictConfig(OmegaConf.load(file))) for group, file in files.items()
    }
    return flatten(config_to_dict(Config()) | components)
