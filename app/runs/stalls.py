"""The folder through which the watchers of a run's ranks talk, and the stacks that they leave."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from app.core.system.files import write_text

BOARD = ".stuck"
_WAITS_FOR_OTHERS = re.compile(r"/torch/distributed/|/app/core/distributed/process_group\.py")


@dataclass(frozen=True)
class Sighting:
    host: str
    time: float
    beats: int  # how far the rank has come
    strikes: int  # looks in a row at which it was stuck, and had no excuse
    stacks: str

    def waits_for_others(self) -> bool:
        # faulthandler lists the main thread last, and each thread's innermost call first.
        own = self.stacks.partition("\nIts worker")[0]
        innermost = own.rpartition("(most recent call first):")[2].strip().partition("\n")[0]
        return bool(_WAITS_FOR_OTHERS.search(innermost))


def post(board: Path, rank: int, sighting: Sighting) -> None:
    board.mkdir(exist_ok=True)
    write_text(board / f"{rank}.json", json.dumps(asdict(sighting)))


def sightings(board: Path, since: float) -> dict[int, Sighting]:
    found = {}
    for path in board.glob("*.json"):
        with suppress(OSError):  # replaced meanwhile, which NFS may show
            found[int(path.stem)] = Sighting(**json.loads(path.read_bytes()))
    return {rank: sighting for rank, sighting in found.items() if sighting.time > since}


def claim(board: Path) -> bool:
    """True for one watcher alone, which then gives the verdict."""
    try:
        (board / "claimed").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def announce(board: Path, text: str) -> None:
    write_text(board / "verdict", text)


def verdict(board: Path) -> str | None:
    return (board / "verdict").read_text() if (board / "verdict").exists() else None


def verdict_in(run: Path) -> str | None:
    return next(filter(None, map(verdict, run.glob(f"{BOARD}-*"))), None)


def clear(run: Path) -> None:
    for board in run.glob(f"{BOARD}-*"):
        shutil.rmtree(board, ignore_errors=True)


def who_is_behind(seen: dict[int, Sighting], count: int) -> str:
    if silent := [rank for rank in range(count) if rank not in seen]:
        return f"rank {silent[0]} is behind: its node does not answer"
    places = {rank: (each.beats, each.waits_for_others()) for rank, each in seen.items()}
    behind = sorted(rank for rank, place in places.items() if place == min(places.values()))
    if len(behind) == count > 1:
        return "all ranks are at the same place"
    return f"rank {behind[0]} on {seen[behind[0]].host} is behind" + (
        f", as are {len(behind) - 1} more" * (len(behind) > 1)
    )


def write_stacks(run: Path, seen: dict[int, Sighting], count: int) -> None:
    parts = [
        f"=== rank {rank} on {seen[rank].host}\n{seen[rank].stacks}"
        if rank in seen
        else f"=== rank {rank} does not answer\n"
        for rank in range(count)
    ]
    write_text(run / "stacks.txt", "\n".join(parts))
