"""Download a file once, however many ranks and jobs want it."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from filelock import FileLock

from app import terminal
from app.core.system.files import replacing
from app.errors import Refusal


def download(url: str, path: Path, md5: str) -> None:
    """Download `url` to `path` unless that exists. The file appears only whole and checked."""
    fix = f"Put the file in {path.parent}, or set data.root to a folder that has it."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".download.lock")):
            if path.exists():
                return
            with urllib.request.urlopen(url, timeout=20) as response:
                terminal.say(f"downloading {url}")
                content = response.read()
            if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
                raise Refusal(f"the download of {url} has the wrong checksum. {fix}")
            with replacing(path) as file:
                file.write(content)
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise Refusal(
            f"{path} is missing, and {url} cannot be downloaded ({reason}). {fix}"
        ) from None
