"""A command, from the shell or from Python, parsed just far enough to hand it on to Hydra."""

import itertools
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict

from app.config.schema import MODES
from app.config.user_configs import primary_config
from app.errors import Refusal

# conf/ is inside the package in a wheel, and next to the package in a checkout.
_PACKAGE = Path(__file__).parents[1]
BUILT_IN_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

CONFIG_DIR_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
_CONFIG_NAME = ("--config-name", "-cn")
_TAKES_A_VALUE = ("--cfg", "-c", "--package", "-p", "--info", "-i")


@dataclass
class Command:
    """A command line, split into Hydra's overrides, its flags and the user's config folders."""

    words: list[str]  # the arguments as they were typed
    overrides: list[Override]
    flags: list[str]  # Hydra's flags, such as -m, which are passed on unchanged
    config_dirs: list[Path]  # the user's config folders, with the last one typed first
    program: list[str]  # the words that start samerun; empty for a call from Python
    config_name: str = "samerun"
    # The keys of the sections that a dict from Python replaces, where Hydra would merge the two.
    replaced: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, words: list[str]) -> "Command":
        """Parse the arguments that follow the program's name."""
        program = ["samerun"] if Path(sys.argv[0]).name == "samerun" else ["python", "-m", "app"]
        command = cls(words, [], [], [], program)
        rest = iter(
            part
            for word in words
            for part in (word.split("=", 1) if word.startswith("--") else [word])
        )
        for word in rest:
            if word in CONFIG_DIR_FLAGS:
                command.config_dirs.insert(0, _config_dir(word, next(rest, None)))
            elif word in _CONFIG_NAME:
                command.config_name = next(rest, "")
            elif word in _TAKES_A_VALUE:
                command.flags += [word, *itertools.islice(rest, 1)]
            elif word.startswith("-"):
                command.flags.append(word)
            else:
                command.overrides.append(parse_override(word))
        return command

    def for_hydra(self, overrides: Iterable[str]) -> list[str]:
        """Return the arguments to give Hydra, with `overrides` in place of the typed ones.

        Hydra needs the overrides next to each other, with no flag between them. It takes the first
        config that it finds under a name, so the user's folders come before the built-in one.
        """
        # Only the swept keys go into the name of a job's folder.
        fixed = [each.key_or_group for each in self.overrides if not each.is_sweep_override()]
        excluded_keys = ",".join(quoted(key) for key in fixed)
        exclude = f"hydra.job.config.override_dirname.exclude_keys=[{excluded_keys}]"
        folders = [*self.config_dirs, BUILT_IN_CONF]
        flags = [f"--config-path={folders[0]}", *(f"--config-dir={each}" for each in folders[1:2])]
        further = ",".join(quoted(str(each)) for each in folders[2:])
        search_path = [f"hydra.searchpath=[{further}]"] if further else []
        # Hydra takes `null` for a group in a defaults list, but not on the command line.
        groups = "task|data|model|optimizer|scheduler"
        overrides = [re.sub(rf"^({groups})=null$", r"~\1", line) for line in overrides]
        name = primary_config(self.config_name, self.config_dirs, BUILT_IN_CONF / "samerun.yaml")
        return [exclude, *search_path, *overrides, *self.flags, *flags, f"--config-name={name}"]

    def drop_leftover_keys(self, composed: DictConfig) -> None:
        """In each section of `replaced`, delete the keys that no override names."""
        given = {key for each in self.overrides for key in _keys(each.key_or_group, each.value())}
        for key in self.replaced:
            _keep_only(given, OmegaConf.select(composed, key), key)

    def names_folder(self, key: str) -> bool:
        """Tell whether the command names its folder, by `name` or by this key of Hydra's."""
        return any(override.key_or_group in ("name", key) for override in self.overrides)

    def continue_command(self, key: str, folder: str | None) -> str:
        """Return the command that continues this run or sweep, as text to show to the user.

        It is this command with `key=folder` added, unless the command already names its folder.
        `folder` is None if a script names it.
        """
        pinned = [] if folder is None or self.names_folder(key) else [f"{key}={quoted(folder)}"]
        if not self.program:  # the command is a call of samerun.run or samerun.sweep
            return "repeat the call" + "".join(f", with {line!r} added" for line in pinned)
        return shlex.join([*self.program, *self.words, *pinned])


def key_of(override: str) -> str:
    """Return the key of an override, such as `model.width` for `+model.width=64`."""
    return override.partition("=")[0].lstrip("+~")


def parse_override(word: str) -> Override:
    """Parse one override, such as `seed=1`, and refuse it with a hint if it is malformed."""
    key, is_assigned, value = word.partition("=")
    if not is_assigned and not word.startswith("~"):
        example = f"mode={word}" if word in MODES else "train.epochs=2"
        raise Refusal(f"cannot read '{word}'. Settings are written key=value, as in {example}.")
    # Hydra's grammar takes letters outside ASCII only in quotes.
    if not value.isascii() and not re.search(r"""[][{}()'"]""", value):
        word = f"{key}={','.join(quoted(choice) for choice in value.split(','))}"
    try:
        return OverridesParser.create().parse_overrides([word])[0]
    except HydraException as error:
        raise Refusal(
            f"cannot read '{word}': {str(error).splitlines()[0]}. Write key=value, and quote a "
            "value with unusual characters twice: \"key='a (b)'\"."
        ) from None


def quoted(text: str) -> str:
    """Return `text` as the value of an override, in quotes if it has unusual characters."""
    if re.fullmatch(r"[A-Za-z0-9_./-]+", text):
        return text
    return QuotedString(text, Quote.single).with_quotes()


def _config_dir(flag: str, typed: str | None) -> Path:
    """Return the folder that `flag` was given, either as a path or as `pkg://package`."""
    if typed and typed.startswith("pkg://"):
        with suppress(ImportError):
            return Path(str(resources.files(typed.removeprefix("pkg://").replace("/", "."))))
    if typed is None or not Path(typed).expanduser().is_dir():
        raise Refusal(f"{flag} needs an existing folder, but got '{typed or ''}'.")
    return Path(typed).expanduser().resolve()


def _keys(key: str, value: Any) -> list[str]:
    """Return `key`, and the dotted keys of everything that is nested in its `value`."""
    parts = value.items() if isinstance(value, dict) else []
    return [key, *(nested for name, part in parts for nested in _keys(f"{key}.{name}", part))]


def _keep_only(given: set[str], node: Any, path: str) -> None:
    """Delete the keys of `node`, the config at `path`, that lead to none of the `given` keys."""
    if not isinstance(node, DictConfig):
        return
    for name in list(node):
        key = f"{path}.{name}"
        if not any(each == key or each.startswith(f"{key}.") for each in given):
            with open_dict(node):
                del node[name]
        elif not (OmegaConf.is_interpolation(node, name) or OmegaConf.is_missing(node, name)):
            _keep_only(given, node[name], key)
