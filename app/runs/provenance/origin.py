"""origin.json: fingerprints of the code and the data that a run's latest attempt was made from."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from app.core.system.files import write_json
from app.runs.folder import read_json

NOT_READ = "not read"  # in place of a digest
_MOST_NAMES = 6


@dataclass
class DataOrigin:
    sizes: dict[str, int | None] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)  # for each split, a digest of a few
    files: dict[str, str] = field(default_factory=dict)  # that it was seen to read, by path
    follows_seed: bool = False  # whether building it draws random numbers, as a random split does
    shards: dict[str, str] = field(default_factory=dict)  # all that its datasets list, by path
    shard_times: dict[str, int] = field(default_factory=dict)

    @property
    def sha256(self) -> str:
        return _sha256({key: [self.sizes[key], digest] for key, digest in self.samples.items()})

    def changes_to(self, now: "DataOrigin", has_same_seed: bool = True) -> list[str]:
        """The files and the splits that differ. One that only either has does not count."""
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
        """Shards that are gone or new count too, unless all have moved."""
        paths = differing(self.files, now.files) + differing(self.shards, now.shards)
        names = [Path(path).name for path in paths]
        if self.shards.keys() & now.shards.keys():
            names += [f"{Path(p).name} (missing)" for p in self.shards if p not in now.shards]
            names += [f"{Path(p).name} (new)" for p in now.shards if p not in self.shards]
        return names

    def rewritten_shards(self, now: "DataOrigin") -> list[str]:
        """Those that look the same where they were compared, and have another time."""
        paths = differing(self.shard_times, now.shard_times)
        return [Path(path).name for path in paths if self.shards[path] == now.shards[path]]


@dataclass
class Origin:
    code: dict[str, str]  # each module's SHA-256, by its import path
    paths: dict[str, str]  # where each was read from
    data: DataOrigin

    @property
    def code_sha256(self) -> str:
        return _sha256(self.code)

    def code_changes_to(self, now: "Origin") -> list[str]:
        added = [f"{name} (new)" for name in sorted(now.code.keys() - self.code.keys())]
        gone = [f"{name} (no longer used)" for name in sorted(self.code.keys() - now.code.keys())]
        return differing(self.code, now.code) + added + gone

    def write(self, run: Path) -> None:
        write_json(run / "origin.json", asdict(self))

    @classmethod
    def of(cls, run: Path) -> "Origin | None":
        """None for a run that has yet to begin, or was stored without one."""
        if not (run / "origin.json").exists():
            return None
        stored = read_json(run / "origin.json")
        return cls(stored["code"], stored["paths"], DataOrigin(**stored["data"]))


def lasting_attempts(result: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Those with steps that no later attempt has done again, and the latest. Newest first."""
    attempts = result.get("attempts", [])
    yield from attempts[-1:]
    redone_from = attempts[-1]["first_step"] if attempts else 0
    for attempt in reversed(attempts[:-1]):
        if attempt["first_step"] < redone_from:
            redone_from = attempt["first_step"]
            yield attempt


def versions_in(result: dict[str, Any], key: str) -> tuple[str, ...]:
    """The values of a hash that went into a run's weights, the oldest first."""
    return tuple(dict.fromkeys(each[key] for each in reversed(list(lasting_attempts(result)))))


def differing(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name in before if name in after and before[name] != after[name]]


def listed(names: Iterable[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return ", ".join(names[:_MOST_NAMES]) + more


def _sha256(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
