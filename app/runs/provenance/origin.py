"""Reads and writes origin.json: fingerprints of the code and data of a run's latest attempt."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from app.core.system.files import write_json
from app.runs.folder import read_json

NOT_READ = "not read"  # stands in for the digest of a split whose samples could not be read


@dataclass
class DataOrigin:
    """Fingerprints of a run's datasets and of the files behind them."""

    # The number of samples in each split, if that is known.
    sizes: dict[str, int | None] = field(default_factory=dict)
    # A digest of a few samples of each split.
    samples: dict[str, str] = field(default_factory=dict)
    # A fingerprint of each file that the data's config names or that it was seen to read, by path.
    files: dict[str, str] = field(default_factory=dict)
    # Whether building the datasets draws random numbers, as a random split does.
    follows_seed: bool = False
    # A fingerprint and the modification time of each shard that the datasets list, by path.
    shards: dict[str, str] = field(default_factory=dict)
    shard_times: dict[str, int] = field(default_factory=dict)

    @property
    def sha256(self) -> str:
        return _sha256({key: [self.sizes[key], digest] for key, digest in self.samples.items()})

    def changes_to(self, now: "DataOrigin", has_same_seed: bool = True) -> list[str]:
        """Return the names of the files and the splits that differ in `now`.

        A split that only one side has does not count. Samples are not compared if they depend on
        the seed and the seed has changed.
        """
        splits = differing(self.sizes, now.sizes)
        if has_same_seed or not self.follows_seed:
            splits += [
                key
                for key in differing(self.samples, now.samples)
                if NOT_READ not in (self.samples[key], now.samples[key])
            ]
        named = [f"data.{key.replace('/', '.')}" for key in dict.fromkeys(splits)]
        return self.changed_files(now) + named

    def changed_files(self, now: "DataOrigin") -> list[str]:
        """Return the names of the files and the shards that differ in `now`.

        Missing and new shards count too, unless all paths differ, as after moving the data.
        """
        paths = differing(self.files, now.files) + differing(self.shards, now.shards)
        names = [Path(path).name for path in paths]
        if self.shards.keys() & now.shards.keys():
            names += [f"{Path(p).name} (missing)" for p in self.shards if p not in now.shards]
            names += [f"{Path(p).name} (new)" for p in now.shards if p not in self.shards]
        return names

    def rewritten_shards(self, now: "DataOrigin") -> list[str]:
        """Return the names of the shards with the same fingerprint but a new modification time."""
        paths = differing(self.shard_times, now.shard_times)
        return [Path(path).name for path in paths if self.shards[path] == now.shards[path]]


@dataclass
class Origin:
    """Fingerprints of the code and the data that an attempt was made from."""

    code: dict[str, str]  # each module's SHA-256, by a name such as "models/net.py"
    paths: dict[str, str]  # the path of each module's original file, by the same name
    data: DataOrigin
    init: str | None = None  # a fingerprint of the weights file that the run started from

    @property
    def code_sha256(self) -> str:
        return _sha256(self.code)

    def code_changes_to(self, now: "Origin") -> list[str]:
        """Return the names of the modules that are edited, new or no longer used in `now`."""
        added = [f"{name} (new)" for name in sorted(now.code.keys() - self.code.keys())]
        gone = [f"{name} (no longer used)" for name in sorted(self.code.keys() - now.code.keys())]
        return differing(self.code, now.code) + added + gone

    def write(self, run: Path) -> None:
        write_json(run / "origin.json", asdict(self))

    @classmethod
    def read(cls, run: Path) -> "Origin | None":
        """Read a run's origin. Return None if it has not begun, or was stored without one."""
        if not (run / "origin.json").exists():
            return None
        stored = read_json(run / "origin.json")
        return cls(
            stored["code"], stored["paths"], DataOrigin(**stored["data"]), stored.get("init")
        )


def lasting_attempts(result: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the attempts whose steps went into the run's weights, newest first.

    Those are the latest attempt, and each earlier one with steps that no later one has done again.
    """
    attempts = result.get("attempts", [])
    yield from attempts[-1:]
    redone_from = attempts[-1]["first_step"] if attempts else 0
    for attempt in reversed(attempts[:-1]):
        if attempt["first_step"] < redone_from:
            redone_from = attempt["first_step"]
            yield attempt


def versions_in(result: dict[str, Any], key: str) -> tuple[str, ...]:
    """Return the distinct values of the hash `key` among the lasting attempts, oldest first."""
    return tuple(dict.fromkeys(each[key] for each in reversed(list(lasting_attempts(result)))))


def differing(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Return the keys that both dicts have, but with different values."""
    return [name for name in before if name in after and before[name] != after[name]]


def _sha256(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
