"""Telling whether a weights file is damaged, or has been replaced. It needs no torch.

`torch.save` writes a zip archive, whose index holds a CRC of each tensor. `torch.load` never looks
at these, and loads damaged bytes as they are.
"""

import functools
import hashlib
import zipfile
from contextlib import suppress
from pathlib import Path

from app.core.checkpoint.folders import checksum
from app.errors import Refusal

_BYTES_AT_A_TIME = 2**22


def refuse_if_damaged(path: Path) -> None:
    """Read the whole archive, and refuse it if any part does not match its CRC."""
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in filter(_has_crc, archive.infolist()):
                with archive.open(entry) as content:
                    while content.read(_BYTES_AT_A_TIME):  # the last read compares the CRC
                        pass
    except Exception as error:  # a damaged index leads to errors of many kinds
        raise Refusal(f"{path} is damaged ({error}). Restore it from a copy.") from None


def fingerprint(path: Path) -> str:
    """Return a hash of the file's content. An archive's is taken from its CRCs, without delay."""
    found = path.stat()
    return _fingerprint(path.absolute(), (found.st_ino, found.st_size, found.st_ctime_ns))


@functools.lru_cache(maxsize=100)  # the jobs of a sweep start from the same file
def _fingerprint(path: Path, version: object) -> str:
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        if all(map(_has_crc, entries := archive.infolist())):
            # An entry's name begins with the name that the file was saved under.
            index = [(e.filename.partition("/")[2], e.file_size, e.CRC) for e in entries]
            return hashlib.sha256(repr(index).encode()).hexdigest()
    return checksum(path)


def _has_crc(entry: zipfile.ZipInfo) -> bool:
    """Tell whether a CRC was written. After `set_crc32_options(False)`, torch writes 0 instead."""
    return entry.CRC != 0 or entry.file_size == 0
