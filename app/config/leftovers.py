"""Makes a dict that is passed from Python replace the config section that it overrides.

Hydra merges the two, which leaves the section's old keys in place.
"""

from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from app.config.command import Command


def drop_leftover_keys(composed: DictConfig, command: Command) -> None:
    """In each section that the command replaces, delete the keys that no override names."""
    given: set[str] = set()
    for override in command.overrides:
        given.update(_keys_of(override.key_or_group, override.value()))

    def prune(node: Any, path: str) -> None:
        if not isinstance(node, DictConfig):
            return
        for name in list(node):
            key = f"{path}.{name}"
            if not any(each == key or each.startswith(f"{key}.") for each in given):
                with open_dict(node):
                    del node[name]
            elif not (OmegaConf.is_interpolation(node, name) or OmegaConf.is_missing(node, name)):
                prune(node[name], key)

    for key in command.replaced:
        prune(OmegaConf.select(composed, key), key)


def _keys_of(key: str, value: Any) -> list[str]:
    """Return `key`, and the dotted keys of everything that is nested in its `value`."""
    keys = [key]
    if isinstance(value, dict):
        for name, part in value.items():
            keys += _keys_of(f"{key}.{name}", part)
    return keys
