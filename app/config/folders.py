"""The OmegaConf resolvers that name the folders of runs and jobs in conf/samerun.yaml."""

import hashlib
import re
import secrets
import time
from pathlib import PurePosixPath

from omegaconf import OmegaConf

from app.errors import Refusal

_LONGEST_NAME = 120


def register_resolvers() -> None:
    # Cached, so that all the jobs of a sweep get one dated folder.
    OmegaConf.register_new_resolver("run_folder", run_folder, use_cache=True, replace=True)
    # conf/task/lightning.yaml wraps its defaults in this, to tell them from the user's values.
    OmegaConf.register_new_resolver("of_loader", lambda default: default, replace=True)
    OmegaConf.register_new_resolver("job_folder", job_folder, replace=True)


def run_folder(name: str | None) -> str:
    """Return `outputs/<name>`, or a new dated folder if the run has no name."""
    if name is None:
        return f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise Refusal(
            f"name={name} is not a folder inside outputs/. Use a plain name, "
            "or hydra.run.dir=PATH to write elsewhere."
        )
    return f"outputs/{path}"


def job_folder(swept: str) -> str:
    """Name the folder of a sweep's job after its swept values.

    For example, `lr=0.1,seed=2` becomes `lr-0.1_seed-2`, which can be pasted into an override.
    """
    return plain_name(swept.replace("=", "-").replace(",", "_")) if swept else "job"


def plain_name(text: str) -> str:
    """Turn `text` into a name that is safe as one component of a path.

    If that changes the text, a checksum is added, so that different texts get different names.
    """
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-.")[:_LONGEST_NAME]
    return name if name == text else f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:6]}"
