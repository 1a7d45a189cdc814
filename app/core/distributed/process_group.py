"""The collectives of `Ranks` for several processes, implemented with torch.distributed."""

import atexit
import copy
import functools
import io
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from app.core.distributed.allocation import Allocation
from app.core.distributed.node_links import MOST_BYTES, MOST_RANKS, NodeLinks, link_ranks
from app.core.distributed.peer_failure import PeerFailureMonitor
from app.core.distributed.placement import Placement
from app.core.distributed.ranks import Ranks, T
from app.errors import Refusal

_SHUTDOWN_SECONDS = 20
# How long a collective may wait. torch's 10 or 30 minutes would end a rank that waits while another
# builds its data, compiles or is debugged. train.stall_seconds tells those cases from a hang.
COLLECTIVE_TIMEOUT = timedelta(hours=12)
_SINGLE_RANK_ENV = {
    **dict.fromkeys(["RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK"], "0"),
    **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0"),
    **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS", "SLURM_NNODES"], "1"),
}


class ProcessGroup(Ranks):
    """Implements the collectives for several ranks, with torch.distributed."""

    _has_failed = False  # in this process's last job
    _links: NodeLinks | None = None  # which, like the group, serve all of this process's jobs
    _group: dist.ProcessGroup | None = None  # for `gather` and `broadcast`; None is the default

    def __init__(self, placement: Placement, own: Allocation, meeting: str | None = None) -> None:
        """Join the other ranks, and initialize torch.distributed unless that has been done.

        `meeting` is the path of a `FileStore`. Without it, the ranks meet as `own` describes.
        """
        self.rank, self.local_rank, self.size = own.rank, own.local_rank, placement.world_size
        # Fabric reads these.
        os.environ.update(
            RANK=str(own.rank), LOCAL_RANK=str(own.local_rank), WORLD_SIZE=str(self.size)
        )
        if placement.gpus:
            torch.cuda.set_device(placement.gpus[own.local_rank])
        # Under torchrun or srun, all the jobs of a sweep share one group.
        if dist.is_initialized():
            return
        if placement.nodes == 1:
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        # Flags and metrics go by gloo even between GPUs, so that they never wait for a device.
        backend = "cpu:gloo,cuda:nccl" if placement.gpus else "gloo"
        store = dist.FileStore(meeting, self.size) if meeting else _tcp_store(own, self.size)
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.size, timeout=COLLECTIVE_TIMEOUT
        )
        assert dist.group.WORLD is not None
        dist.group.WORLD.get_group_store().set_timeout(COLLECTIVE_TIMEOUT)
        peer_failure = None if meeting else PeerFailureMonitor(dist.group.WORLD.get_group_store())
        atexit.register(_shut_down, peer_failure, has_nccl=bool(placement.gpus))
        if placement.nodes == 1 and 1 < self.size <= MOST_RANKS:
            ProcessGroup._links = link_ranks(self)

    def note_outcome(self, has_failed: bool) -> None:
        """Record a failure. The other ranks learn of it only at exit, as a caller may go on."""
        ProcessGroup._has_failed = has_failed

    @contextmanager
    def as_single_rank(self) -> Iterator[None]:
        # Datasets that shard themselves call dist.get_rank() and dist.get_world_size() with no
        # group, so nothing but another default group makes them give all their samples.
        before = {name: os.environ[name] for name in _SINGLE_RANK_ENV if name in os.environ}
        world, dist.group.WORLD = dist.group.WORLD, _group_of_one(self.rank)
        os.environ.update({name: _SINGLE_RANK_ENV[name] for name in before})
        try:
            yield
        finally:
            dist.group.WORLD = world
            os.environ.update(before)

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, _pickled(value))
        return list(map(pickle.loads, values))

    def gather(self, value: T) -> list[T]:
        # torch's gather_object would send every rank the sizes of all.
        message = torch.frombuffer(bytearray(_pickled(value)), dtype=torch.uint8)
        longest = torch.tensor(len(message))
        dist.all_reduce(longest, dist.ReduceOp.MAX, self._group)
        padded = functional.pad(message, (0, int(longest) - len(message)))
        received = padded.new_empty(self.size if self.is_main else 0, len(padded))
        dist.gather(padded, list(received) if self.is_main else None, 0, self._group)
        return [pickle.loads(row) for row in received.numpy()]

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [_pickled(value) if self.rank == source else b""]
        dist.broadcast_object_list(box, source, self._group)
        return value if self.rank == source else pickle.loads(box[0])

    def for_another_thread(self) -> "ProcessGroup":
        other = copy.copy(self)
        other._group = _second_group()
        return other

    def all_reduce_max(self, numbers: list[int]) -> list[int]:
        return self.all_reduce_max_async(lambda: numbers)()

    def all_reduce_max_async(self, read: Callable[[], list[int]]) -> Callable[[], list[int]]:
        result = self._start_all_reduce(np.array(read(), dtype=np.int64), np.maximum)
        return lambda: result().tolist()

    def all_reduce_sum_async(
        self, numbers: NDArray[np.float64]
    ) -> Callable[[], NDArray[np.float64]]:
        return self._start_all_reduce(numbers, np.add)

    def _start_all_reduce(self, numbers: NDArray[Any], combine: Any) -> Callable[[], NDArray[Any]]:
        """Start to combine all ranks' arrays, and return a function that waits for the result."""
        if self._links and numbers.nbytes <= MOST_BYTES:
            messages = self._links.exchange(numbers.tobytes())
            return lambda: combine.reduce(
                [np.frombuffer(each, numbers.dtype) for each in messages()]
            ).reshape(numbers.shape)
        operation = dist.ReduceOp.SUM if combine is np.add else dist.ReduceOp.MAX
        work = dist.all_reduce(torch.from_numpy(numbers), operation, async_op=True)

        def result() -> NDArray[Any]:
            work.wait()
            return numbers

        return result

    def all_reduce_sum_into(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor)

    def broadcast_into(self, tensors: list[Tensor]) -> None:
        # Send them as one message of bytes. The widest dtypes go first, to keep each one aligned.
        tensors = sorted(tensors, key=lambda tensor: -tensor.itemsize)
        message = torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])
        if self._links and message.is_cpu and 0 < len(message) <= MOST_BYTES:
            messages = self._links.exchange(message.numpy().tobytes() if self.is_main else b"")
            if not self.is_main:
                message = torch.frombuffer(bytearray(messages()[0]), dtype=torch.uint8)
        else:
            dist.broadcast(message, src=0)
        if not self.is_main:
            parts = message.split([tensor.nbytes for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.dtype).view(tensor.shape))

    def scatter_columns(self, rows: Tensor, rows_of_each_rank: list[int]) -> Tensor:
        width = rows.shape[1] // self.size
        outgoing = rows.view(len(rows), self.size, width).transpose(0, 1).reshape(-1, width)
        incoming = rows.new_empty(sum(rows_of_each_rank), width)
        dist.all_to_all_single(
            incoming, outgoing.contiguous(), rows_of_each_rank, [len(rows)] * self.size
        )
        return incoming

    def all_gather_tensor(self, part: Tensor) -> Tensor:
        whole = part.new_empty(self.size, len(part))
        dist.all_gather(list(whole), part)
        return whole.view(-1)


class _ToOwnGpuPickler(pickle.Pickler):
    """Pickles a GPU tensor so that it arrives on the receiver's GPU. CPU tensors stay as they are.

    torch would restore it on the sender's GPU, where every rank would then open a CUDA context.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.is_cuda:
            return _on_own_gpu, (value.detach().cpu(),)
        return NotImplemented


def _on_own_gpu(tensor: Tensor) -> Tensor:
    return tensor.cuda()


def _pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _ToOwnGpuPickler(file).dump(value)
    return file.getvalue()


@functools.cache
def _second_group() -> Any:
    return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)


@functools.cache
def _group_of_one(rank: int) -> Any:
    return dist.new_group([rank], backend="gloo", use_local_synchronization=True)


def _shut_down(peer_failure: PeerFailureMonitor | None, has_nccl: bool) -> None:
    """Shut down the process group at exit, without waiting for the other ranks.

    They may be waiting for this rank's next message.
    """
    with suppress(OSError, ValueError):  # stdout may be closed
        sys.stdout.flush()
    # Even an abort can hang. SIGALRM then kills this rank, and its launcher ends the others.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SHUTDOWN_SECONDS)
    try:
        if peer_failure:
            peer_failure.close(ProcessGroup._has_failed)
        if not dist.is_initialized():
            return
        if has_nccl:
            # `destroy_process_group` would wait for NCCL's pending collectives, of which a job that
            # went well has none. The public `ProcessGroup.abort` covers only one group. This
            # private function aborts all of them together, so that they cannot deadlock.
            dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()
    finally:
        signal.alarm(0)


def _tcp_store(own: Allocation, world_size: int) -> dist.Store | None:
    """Connect to rank 0's store, or host it. Return None under torchrun, which has its own."""
    if own.address is None:
        return None
    host, port = own.address
    if own.rank > 0:
        return dist.TCPStore(host, port, world_size, timeout=dist.default_pg_timeout)
    try:
        # By itself, the store would listen on every interface even for one node.
        listening = socket.create_server((host if own.nodes == 1 else "", port)).detach()
    except OSError as error:
        raise Refusal(
            f"rank 0 cannot listen on port {port}: {error.strerror}. Set MASTER_PORT to a free one."
        ) from None
    return dist.TCPStore(
        host, port, world_size, True, dist.default_pg_timeout, master_listen_fd=listening
    )
