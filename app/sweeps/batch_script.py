"""Refuses text that would break out of its line in a SLURM batch script."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from app.errors import Refusal
from app.sweeps.slurm_resources import sbatch_options

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_SHELL_CODE = ("setup", "teardown")  # these are commands, which may span lines


def check_script_text(settings: dict[str, Any]) -> None:
    """Refuse a control character in the launcher's settings, from which submitit writes the script.

    submitit quotes each value, but a line break ends an `#SBATCH` line even within quotes. The
    shell would then run the rest of the value as a command.
    """
    for key, value in [*settings.items(), *sbatch_options(settings).items()]:
        what, texts = f"hydra.launcher.{key}", list(_texts_in([key, value]))
        if key in _SHELL_CODE:
            texts = [re.sub(r"[\n\t]", " ", text) for text in texts]
        elif key == "submitit_folder":  # it holds `name` and the working directory
            what, texts = "the sweep's folder", [value, str(Path(value).resolve())]
        for text in filter(_CONTROL.search, texts):
            raise Refusal(
                f"{what} has a control character, such as a line break: {text!r}. It would go "
                "into a batch script, where it could start a command. Take it out."
            )


def _texts_in(value: Any) -> Iterator[str]:
    """Yield all the keys and values in nested dicts and lists, as text."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for part in value:
            yield from _texts_in(part)
    else:
        yield str(value)
