"""Ending this rank once another has failed. One that waits in NCCL would never notice."""

import os
import threading
import time
from contextlib import suppress

import torch.distributed as dist

_SECONDS_BETWEEN_LOOKS = 0.5
# For a rank that has met the same error, and has yet to record it.
_SECONDS_OF_GRACE = 10


class PeerFailureMonitor:
    """For ranks that torchrun or srun has started. samerun's launcher watches over its own."""

    def __init__(self, store: dist.Store) -> None:
        # A connection of its own, since a thread that waits in a store keeps the others out.
        self._store = store.clone()  # type: ignore[attr-defined]
        # torchrun keeps its store when it starts the ranks again.
        self._key = f"samerun/failed/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def close(self, has_failed: bool) -> None:
        self._is_closed.set()
        self._thread.join()  # Python's exit aborts if it finds a thread within torch
        with suppress(RuntimeError):
            if has_failed:
                self._store.set(self._key, "")
                time.sleep(2 * _SECONDS_BETWEEN_LOOKS)  # the store may end with this process

    def _watch(self) -> None:
        with suppress(RuntimeError):  # the store has gone, as it does after a run that went well
            while not self._is_closed.wait(_SECONDS_BETWEEN_LOOKS):
                if self._store.check([self._key]) and not self._is_closed.wait(_SECONDS_OF_GRACE):
                    os._exit(1)
