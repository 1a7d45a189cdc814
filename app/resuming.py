"""Implements `resume=PATH`: the stored config becomes the base that other overrides apply to.

Each path becomes an option of a config group, so Hydra sweeps over it like over any other, and
`optimizer=sgd` replaces the stored optimizer instead of merging into it.
"""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override, Transformer

from app.config.command import key_of
from app.config.folders import plain_name
from app.config.schema import Config
from app.errors import Refusal
from app.runs.folder import read_config
from app.runs.resume_paths import stored_config

_GROUPS = ["strategy", "precision", "cudnn", "dataloader"]
_GROUPS += ["task", "data", "model", "optimizer", "scheduler", "callbacks", "logger"]
# These keys of `dataloader` can change the result, so they are kept if another preset is chosen.
_BATCH_KEYS = (
    "batch_size",
    "micro_batch_size",
    "drop_last",
    "shuffle",
    "streams",
    "shuffle_window",
)
# The keys that name the command's own folder, each with the prefix that makes its value a path.
_FOLDER_KEYS = {"name": "outputs/", "hydra.run.dir": "", "hydra.sweep.dir": ""}


def with_stored_configs(overrides: list[Override]) -> list[str]:
    """Return the overrides as text, with each path in `resume=` replaced by a config option.

    The option holds the config that is stored at that path, and is registered with Hydra here.
    """
    lines = [str(override.input_line) for override in overrides]
    for index, override in enumerate(overrides):
        if override.key_or_group == "resume" and override.value() is not None:
            swept = override.is_sweep_override()
            values = override.sweep_iterator(Transformer.str) if swept else [_value_text(override)]
            options = []
            for path in map(str, values):
                resumed = None
                if not Path(path).expanduser().exists():
                    resumed = _config_of_resumed_run(path, overrides)
                if resumed:  # the command's `+key` and `~key` were applied to this config already
                    lines = [_repeatable_override(line, resumed) for line in lines]
                stored = resumed or stored_config(Path(path).expanduser())
                options.append(_register_option(stored, path, lines))
            lines[index] = f"resume={','.join(options)}"
    return [line for line in lines if line]


def _config_of_resumed_run(path: str, overrides: list[Override]) -> Config | None:
    """Return the config of the run that this same command once started from `path`, if any.

    With it, repeating the command continues that run even after `path` has been deleted.
    """
    for override in overrides:
        if override.key_or_group in _FOLDER_KEYS and not override.is_sweep_override():
            folder = Path(_FOLDER_KEYS[override.key_or_group] + _value_text(override))
            for file in [folder / "portable.yaml", *sorted(folder.glob("*/portable.yaml"))]:
                with suppress(Refusal):
                    if (config := read_config(file)).resume == path:
                        return config
    return None


def _repeatable_override(line: str, resumed: Config) -> str:
    """Rewrite an override so that it works on a config to which it was already applied.

    `+key=value` becomes `++key=value`. `~key` becomes "", which the caller drops.
    """
    key = key_of(line)
    if line.startswith("~") and key not in _GROUPS:
        return ""
    is_key = "." in key or key in asdict(resumed)
    return f"++{line.lstrip('+')}" if line.startswith("+") and is_key else line


def _value_text(override: Override) -> str:
    return Transformer.str(override.value())  # type: ignore[arg-type]


def _register_option(config: Config, path: str, lines: list[str]) -> str:
    """Register a stored config as an option of the group `resume`, and return the option's name.

    What concerned only the stored run, such as its name, mode and `train.stop_at`, is reset.
    `lines` are the command's overrides.
    """
    stored, option = asdict(config), f"from-{plain_name(path)}"
    store, typed_keys = ConfigStore.instance(), {line.partition("=")[0] for line in lines}
    on_one_device = "strategy=none" in lines
    if "mode=replay" in lines:  # a replay stays in this process, where breakpoint() works
        stored["dataloader"]["num_workers"] = 0
        if not typed_keys & {"strategy", "strategy.name", "devices", "nodes"}:
            stored["strategy"] |= {"name": "none", "force": False}
            stored["accelerator"] = stored["accelerator"].replace("gpu", "auto")
            on_one_device = True
    for key in stored.pop("of_loader"):
        stored["dataloader"][key] = f"${{of_loader:{stored['dataloader'][key]}}}"
    # The underscore keeps these out of the options that are suggested for a typo.
    batch = {key: stored["dataloader"][key] for key in _BATCH_KEYS}
    store.store(f"_{option}", batch, group="resumed_batch", package="dataloader")
    for group in _GROUPS:
        store.store(f"_{option}", stored.pop(group), group=group)
    stored |= {"mode": "train", "name": None, "resume": path, "env_digests": {}}
    stored |= {"code": "current", "replay": {"step": None}}
    stored["train"]["stop_at"] = None
    if on_one_device:
        stored |= {"devices": "auto", "nodes": 1}
    defaults = [{f"override /{group}": f"_{option}"} for group in ["resumed_batch", *_GROUPS]]
    store.store(option, {"defaults": defaults} | stored, group="resume", package="_global_")
    return option
