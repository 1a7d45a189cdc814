"""Ending this rank once another has failed. A rank that waits in NCCL would never notice."""

import os
import threading
import time
from contextlib import suppress

import torch.distributed as dist

_POLL_SECONDS = 0.5
# This rank may have met the same error, so it gets some time to record that before it is ended.
_SECONDS_OF_GRACE = 10


class PeerFailureMonitor:
    """Polls the store in a thread, and ends this process if another rank has reported a failure.

    Only ranks that torchrun or srun has started need it. samerun's launcher watches over its own.
    """

    def __init__(self, store: dist.Store) -> None:
        # Use a second connection, since a thread that waits on one blocks all other threads.
        self._store = store.clone()  # type: ignore[attr-defined]
        # torchrun keeps its store when it restarts the ranks, so each restart has a key of its own.
        self._key = f"samerun/failed/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def close(self, has_failed: bool) -> None:
        """Stop polling and, if this rank has failed, tell the others."""
        self._is_closed.set()
        self._thread.join()  # Python's exit aborts if it finds a thread within torch
        with suppress(RuntimeError):
            if has_failed:
                self._store.set(self._key, "")
                time.sleep(2 * _POLL_SECONDS)  # the store may end with this process

    def _watch(self) -> None:
        with suppress(RuntimeError):  # the store has gone, as it does after a run that went well
            while not self._is_closed.wait(_POLL_SECONDS):
                if self._store.check([self._key]) and not self._is_closed.wait(_SECONDS_OF_GRACE):
                    os._exit(1)
