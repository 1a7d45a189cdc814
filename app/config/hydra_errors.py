"""Rewords the errors of Hydra and OmegaConf in terms of what the user typed."""

import difflib
from typing import Any, cast

import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, errors

from app.config.schema import Config, config_to_dict, flatten
from app.errors import Refusal, causes, suggest

CONFIG_ERRORS = (
    HydraException,
    errors.OmegaConfBaseException,
    yaml.YAMLError,
    UnicodeError,
    RecursionError,
)
_NOT_GLOBAL = "an experiment's file must begin with `# @package _global_`."


def as_refusal(error: Exception) -> Refusal:
    """Turn an error from composing or resolving a config into a short `Refusal`."""
    chain = list(causes(error))
    for cause in chain:
        if isinstance(cause, Refusal):
            return cause
        if isinstance(cause, RecursionError):
            return Refusal(
                "a config includes itself, through `defaults` or a YAML anchor. Break that loop."
            )
    for cause in chain:
        if isinstance(cause, MissingConfigException) and cause.options:
            group, _, option = str(cause.missing_cfg_file).rpartition("/")
            offered = [name for name in cause.options if not name.startswith("_")]
            return Refusal(
                f"{group} has no option '{option}'. {suggest(option, offered)} For an option of "
                f"your own, write DIR/{group}/{option}.yaml and add --config-dir DIR."
            )
        if isinstance(cause, errors.ConfigAttributeError | errors.ConfigKeyError):
            return _unknown_key(cause)
        if isinstance(cause, errors.UnsupportedInterpolationType):
            return Refusal(
                f"{str(cause).splitlines()[0]}. Name the module that registers that resolver in "
                "imports=[MODULE]."
            )
        if isinstance(cause, errors.OmegaConfBaseException) and cause.full_key:
            reason = str(cause).splitlines()[0]
            hint = " Write a list as [a,b]." if "not a ListConfig" in reason else ""
            return Refusal(f"{cause.full_key} is not valid: {reason}{hint}")
    if isinstance(error, yaml.YAMLError):
        return Refusal(f"a config file is not valid YAML: {' '.join(str(error).split())}")
    if isinstance(error, UnicodeError):
        return Refusal(f"a config file is not UTF-8 ({error}). Save it as UTF-8.")
    if str(error).startswith("Ambiguous value"):
        return Refusal(
            f"{str(error).splitlines()[0]}. Add -m (--multirun) to sweep over it, or write a "
            "list as [a,b]."
        )
    if "Cannot merge DictConfig with ListConfig" in str(error):
        return Refusal(
            f"{str(error).partition(':')[0]}, a list stands where names are expected. Give each "
            "entry a name, as in callbacks: {stop: {_target_: ...}}."
        )
    if "@experiment." in str(error):
        return Refusal(_NOT_GLOBAL)
    return Refusal(" ".join(str(error).partition("Config search path")[0].split()))


def _unknown_key(error: errors.OmegaConfBaseException) -> Refusal:
    """Return the refusal of a key that does not exist, with the nearest one that does."""
    key, leaf = str(error.full_key), str(error.key)
    section = key.removesuffix(leaf)
    known = {*flatten(config_to_dict(Config())), *config_to_dict(Config())}
    if isinstance(error.parent_node, DictConfig):
        siblings = cast(dict[str, Any], OmegaConf.to_container(error.parent_node))
        known |= {*flatten(siblings, section), *(section + name for name in siblings)}
    if key == "experiment":
        return Refusal(_NOT_GLOBAL)
    is_hydra_key = key.startswith("hydra.")
    known.add("experiment")
    known = {name for name in known if name.startswith("hydra.") == is_hydra_key} - {key}
    same_leaf = sorted(name for name in known if name.endswith(f".{leaf}"))
    in_section = [name.removeprefix(section) for name in known if name.startswith(section)]
    nearest = same_leaf or [
        section + name for name in difflib.get_close_matches(leaf, in_section, 1)
    ]
    if nearest:
        return Refusal(f"there is no key '{key}'. Did you mean '{nearest[0]}'?")
    if isinstance(getattr(Config(), key.partition(".")[0], None), dict):
        return Refusal(f"there is no key '{key}'. To add it, write +{key}=VALUE.")
    return Refusal(f"there is no key '{key}'. --help lists the keys.")
