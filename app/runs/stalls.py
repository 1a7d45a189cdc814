"""The files through which the ranks' watchers agree that a run hangs.

Each rank has a watcher process (see `app.launch.hangs`). While the rank makes no progress, its
watcher posts what it sees to the board, a hidden folder within the run's. If all ranks are stuck,
one watcher writes their stacks and the verdict, which is the run's error message.
"""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from app.core.system.files import write_text

STALL_FOLDER = ".stuck"
_WAITS_FOR_OTHERS = re.compile(r"/torch/distributed/|/core/distributed/(process_group|node_links)")


@dataclass(frozen=True)
class RankStatus:
    """What a watcher saw when it last checked its rank."""

    host: str
    time: float
    beats: int  # the rank's heartbeat count, which tells how far it has come
    strikes: int  # checks in a row at which it was stuck, and not suspended, compiling or debugged
    stacks: str  # those of the rank, and then those of its loader's workers

    def waits_for_others(self) -> bool:
        """Return whether the rank's main thread is in a call that waits for other ranks."""
        # faulthandler lists the main thread last, and each thread's innermost call first.
        own = self.stacks.partition("\nIts worker")[0]
        calls = own.rpartition("(most recent call first):")[2].strip().split("\n")
        innermost = next((call for call in calls if "/socket.py" not in call), "")
        return bool(_WAITS_FOR_OTHERS.search(innermost))


def post(board: Path, rank: int, status: RankStatus) -> None:
    """Write a rank's status to the board, in place of its previous one."""
    board.mkdir(exist_ok=True)
    write_text(board / f"{rank}.json", json.dumps(asdict(status)))


def statuses(board: Path, since: float) -> dict[int, RankStatus]:
    """Return the statuses that were posted after the time `since`, by rank."""
    found = {}
    for path in board.glob("*.json"):
        with suppress(OSError):  # on NFS, reading a file may fail if it is replaced meanwhile
            found[int(path.stem)] = RankStatus(**json.loads(path.read_bytes()))
    return {rank: status for rank, status in found.items() if status.time > since}


def claim(board: Path) -> bool:
    """Return True to the first watcher that calls this, which must then announce the verdict."""
    try:
        (board / "claimed").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def announce(board: Path, text: str) -> None:
    """Write the verdict to the board, which tells every watcher to end its rank."""
    write_text(board / "verdict", text)


def verdict(board: Path) -> str | None:
    """Return the verdict on the board, or None if none has been announced."""
    return (board / "verdict").read_text() if (board / "verdict").exists() else None


def verdict_in(run: Path) -> str | None:
    """Return the verdict on any board in a run's folder, or None if there is none."""
    for board in run.glob(f"{STALL_FOLDER}-*"):
        if text := verdict(board):
            return text
    return None


def clear(run: Path) -> None:
    """Remove the boards that earlier attempts have left in a run's folder."""
    for board in run.glob(f"{STALL_FOLDER}-*"):
        shutil.rmtree(board, ignore_errors=True)


def who_is_behind(seen: dict[int, RankStatus], count: int) -> str:
    """Return a phrase that says which of the `count` ranks holds up the others."""
    if silent := [rank for rank in range(count) if rank not in seen]:
        return f"rank {silent[0]} is behind: its node does not answer"
    # Of two ranks with as many heartbeats, the one that waits for the other is further ahead.
    progress = {rank: (each.beats, each.waits_for_others()) for rank, each in seen.items()}
    behind = sorted(rank for rank in progress if progress[rank] == min(progress.values()))
    if len(behind) == count > 1:
        return "all ranks are at the same place"
    phrase = f"rank {behind[0]} on {seen[behind[0]].host} is behind"
    if len(behind) > 1:
        phrase += f", along with {len(behind) - 1} more"
    return phrase


def write_stacks(run: Path, seen: dict[int, RankStatus], count: int) -> None:
    """Write the stacks of all `count` ranks to stacks.txt in the run's folder."""
    parts = [
        f"=== rank {rank} on {seen[rank].host}\n{seen[rank].stacks}"
        if rank in seen
        else f"=== rank {rank} does not answer\n"
        for rank in range(count)
    ]
    write_text(run / "stacks.txt", "\n".join(parts))
