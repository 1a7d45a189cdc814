"""The process that watches one rank for hangs.

It imports little, and so is small and quick to start, until that rank is stuck. It then looks at
the rank four times within `train.stall_seconds`, and tells the other watchers what it sees through
a folder. The run has stalled when all ranks were stuck at four looks in a row.
"""

import json
import mmap
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

_TICK_SECONDS = 0.1
_SECONDS_TO_LOOK = 120  # the longest that a round of `watch` takes, with scontrol at its slowest
LOOKS = 4


def watch(settings: dict[str, Any]) -> None:
    """Poll the rank's count of heartbeats while the rank lives, and examine it if they stop."""
    beats = memoryview(mmap.mmap(settings["beats"], 8)).cast("q")
    ticks_per_look = max(1, round(settings["seconds"] / LOOKS / _TICK_SECONDS))
    last_beats, idle_ticks, stuck = -1, 0, None
    rounds = [0]  # in a list, so that the thread sees the count change
    threading.Thread(target=_kill_if_blocked, args=(settings, beats, rounds), daemon=True).start()
    while os.getppid() == settings["pid"]:
        rounds[0] += 1
        # Ticks are counted, because a clock would run on while the whole job is suspended.
        time.sleep(_TICK_SECONDS)
        if beats[0] != last_beats or beats[0] < 0:  # a negative count means that none is due
            if stuck:
                stuck.note_progress()
            last_beats, idle_ticks, stuck = beats[0], 0, None
            continue
        idle_ticks += 1
        if idle_ticks % ticks_per_look == 0:
            from app.launch.hangs.stuck_rank import StuckRank

            stuck = stuck or StuckRank(settings, last_beats, LOOKS)
            stuck.look()
        if stuck and idle_ticks % min(10, ticks_per_look) == 0:
            stuck.end_if_stalled()
    Path(settings["stacks"]).unlink(missing_ok=True)  # the rank was killed


def _kill_if_blocked(settings: dict[str, Any], beats: memoryview, rounds: list[int]) -> None:
    """Kill the rank and exit if both the rank and the loop in `watch` stand still for long.

    This runs in a thread. If the file system hangs, that loop hangs on it just as the rank does.
    """
    while True:
        before = beats[0], rounds[0]
        for _ in range(round(max(settings["seconds"], _SECONDS_TO_LOOK))):
            time.sleep(1)
        if before == (beats[0], rounds[0]):
            if os.getppid() == settings["pid"]:
                os.kill(settings["pid"], signal.SIGKILL)
            print("error: the run hangs, and so does its file system.", file=sys.stderr, flush=True)
            os._exit(1)


if __name__ == "__main__":
    watch(json.loads(sys.argv[1]))
