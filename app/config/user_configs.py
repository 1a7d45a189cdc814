"""Adapts the user's config files, as people write them, to the form that Hydra needs."""

import re
from pathlib import Path
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from hydra.plugins.config_source import ConfigSource
from omegaconf import OmegaConf

from app.errors import Refusal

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


def primary_config(name: str, config_dirs: list[Path], built_in: Path) -> str:
    """Return the primary config to give Hydra for --config-name, and register it if need be."""
    if name == "samerun":
        # Hydra looks for the primary config only in --config-path and --config-dir, which two of
        # the user's folders take up. It looks everywhere for a config that the primary includes.
        return name if len(config_dirs) < 2 else _register({"defaults": ["samerun", "_self_"]})
    file = f"{name.removesuffix('.yaml')}.yaml"
    own = next((folder / file for folder in config_dirs if (folder / file).is_file()), None)
    if own is None:
        raise Refusal(f"--config-name: there is no {file}. Give its folder with --config-path DIR.")
    user_config = _load(own)
    if any(
        entry in ("samerun", "/samerun", "schema") for entry in user_config.get("defaults") or []
    ):
        return name
    return _register(_laid_over(user_config, _load(built_in)))


def _register(primary: dict[str, Any]) -> str:
    ConfigStore.instance().store("_primary", primary)
    return "_primary"


def _laid_over(user_config: dict[str, Any], samerun_config: dict[str, Any]) -> dict[str, Any]:
    """Return a primary config with the user's choices and keys on top of samerun's."""
    entries = user_config.pop("defaults", None) or []
    choices = [entry for entry in entries if not _is_override(entry)]
    overrides = [entry for entry in entries if _is_override(entry)]
    chosen, overridden = set(map(_group_of, choices)), set(map(_group_of, overrides))
    defaults: list[Any] = []
    for entry in samerun_config.pop("defaults"):
        group = _group_of(entry)
        section = user_config.get(group)
        if entry == "_self_":
            defaults.append("_samerun_keys")
        elif group in chosen or (_is_override(entry) and group in overridden):
            continue
        elif isinstance(section, dict) and section.keys() & {"_target_", "train"}:
            # The user wrote this section out in full, so the built-in option must add no keys.
            defaults.append({group: None})
        else:
            defaults.append(entry)
    if "_self_" not in chosen:
        choices.append("_self_")
    # The user's config goes before `resume`, `experiment` and `debug`, so that those override it.
    resume_index = next(n for n, entry in enumerate(defaults) if _group_of(entry) == "resume")
    defaults[resume_index:resume_index] = choices
    ConfigStore.instance().store("_samerun_keys", samerun_config)
    return {"defaults": defaults + overrides} | user_config


def _load(path: Path) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(path)))


def _group_of(entry: Any) -> str:
    """Return the config group, or the config, that an entry of a defaults list names."""
    name = next(iter(entry)) if isinstance(entry, dict) else entry
    return str(name).split()[-1].lstrip("/")


def _is_override(entry: Any) -> bool:
    return isinstance(entry, dict) and str(next(iter(entry))).startswith("override ")
