"""Adapts the user's config files, as people write them, to the form that Hydra needs."""

import re
from pathlib import Path
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from hydra.plugins.config_source import ConfigSource
from omegaconf import OmegaConf

_READ_HEADER = ConfigSource._get_header_dict


def read_headers_leniently() -> None:
    """Make Hydra find a `# @package` header below `---`, a comment or a byte-order mark.

    Hydra stops at the first line that is no header, and silently misses the rest. Its config
    sources call the private `ConfigSource._get_header_dict` directly, with no hook or setting, so
    that method is replaced.
    """

    def read_header(text: str) -> dict[str, str | None]:
        ignored_lines = r"(?m)^(---|%YAML|#(?!\s*@package)).*$"
        below = _READ_HEADER(re.sub(ignored_lines, "", text.removeprefix("\ufeff")))
        return _READ_HEADER(text) | below

    ConfigSource._get_header_dict = staticmethod(read_header)  # type: ignore[method-assign,assignment]


def register_primary(own: Path, built_in: Path) -> str | None:
    """Register a primary config that lays the user's file `own` over samerun's `built_in`.

    This serves --config-name. Return the name to give Hydra, or None if the user's config already
    includes samerun's.
    """
    user_config, samerun_config = (_load(path) for path in (own, built_in))
    choices = user_config.pop("defaults", None) or []
    if {"samerun", "/samerun", "schema"} & {entry for entry in choices if isinstance(entry, str)}:
        return None
    chosen = {_group_of(entry) for entry in choices if not _is_override(entry)}
    defaults: list[Any] = []
    for entry in samerun_config.pop("defaults"):
        group = _group_of(entry)
        if entry == "_self_":
            defaults.append("_samerun_keys")
        elif isinstance(user_config.get(group), dict) and user_config[group].keys() & {
            "_target_",
            "train",
        }:
            # The user wrote this section out in full, so the built-in option must add no keys.
            if group not in chosen:
                defaults.append({group: None})
        elif group not in chosen:
            defaults.append(entry)
    # The user's config goes before `resume`, `experiment` and `debug`, so that those override it.
    resume_index = next(n for n, entry in enumerate(defaults) if _group_of(entry) == "resume")
    own_choices = [entry for entry in choices if not _is_override(entry)]
    if "_self_" not in chosen:
        own_choices.append("_self_")
    defaults[resume_index:resume_index] = own_choices
    overrides = [entry for entry in choices if _is_override(entry)]
    overridden = {_group_of(entry) for entry in overrides}
    defaults = [
        entry for entry in defaults if not (_is_override(entry) and _group_of(entry) in overridden)
    ]

    store = ConfigStore.instance()
    store.store("_samerun_keys", samerun_config)
    store.store("_primary", {"defaults": defaults + overrides} | user_config)
    return "_primary"


def _load(path: Path) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(path)))


def _group_of(entry: Any) -> str:
    """Return the config group, or the config, that an entry of a defaults list names."""
    name = next(iter(entry)) if isinstance(entry, dict) else entry
    return str(name).split()[-1].lstrip("/")


def _is_override(entry: Any) -> bool:
    return isinstance(entry, dict) and str(next(iter(entry))).startswith("override ")
