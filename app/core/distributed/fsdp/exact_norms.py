"""Norms of sharded tensors that have the same bits as the norms of the unsharded tensors."""

import heapq

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from app.core.distributed.base import rows_of_shard


@torch.no_grad()
def norms_of_whole(tensors: list[Tensor], mesh: DeviceMesh) -> list[Tensor]:
    """Return the norm of each sharded tensor, and any other as it is. It is a collective.

    torch's kernel adds in an order of its own, so each tensor is joined on one rank and measured
    there.
    """
    sharded = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    norms: dict[Tensor, Tensor] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in sharded):
        alike = [tensor for tensor in sharded if tensor.dtype == dtype]
        norms |= dict(zip(alike, _norms(alike, mesh), strict=True))
    return [norms.get(tensor, tensor) for tensor in tensors]  # the caller takes their norms


def _norms(tensors: list[DTensor], mesh: DeviceMesh) -> Tensor:
    """Send each tensor's shards to its owner, and return all norms. They must have one dtype."""
    size, group, owners = mesh.size(), mesh.get_group(), _owners(tensors, mesh.size())
    local = [tensor.to_local().view(-1) for tensor in tensors]
    sent = [0] * size
    for part, owner in zip(local, owners, strict=True):
        sent[owner] += len(part)
    own = [number for number, owner in enumerate(owners) if owner == mesh.get_local_rank()]
    # For each of this rank's tensors, how many numbers each rank holds.
    pieces = [_shard_lengths(tensors[number], size) for number in own]
    received = [sum(from_rank) for from_rank in zip([0] * size, *pieces, strict=True)]
    incoming = local[0].new_empty(sum(received))
    in_order = sorted(range(len(tensors)), key=owners.__getitem__)
    outgoing = torch.cat([local[number] for number in in_order])
    dist.all_to_all_single(incoming, outgoing, received, sent, group=group)
    del outgoing

    norms = incoming.new_zeros(len(tensors))
    # The pieces have arrived in the order of their senders, and from each in the order of `own`.
    lengths = [length for from_rank in zip(*pieces, strict=True) for length in from_rank]
    parts = incoming.split(lengths or [0])
    for index, number in enumerate(own):
        # `get_total_norm` calls this private kernel for unsharded gradients, so its bits count.
        norms[number] = torch._foreach_norm([torch.cat(parts[index :: len(own)])])[0]
    dist.all_reduce(norms, group=group)
    return norms


def _owners(tensors: list[DTensor], size: int) -> list[int]:
    """Assign each tensor to the rank that has been given the fewest numbers so far."""
    loads, owners = [(0, rank) for rank in range(min(size, len(tensors)))], []
    for tensor in tensors:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + tensor.numel(), rank))
        owners.append(rank)
    return owners


def _shard_lengths(tensor: Tensor, size: int) -> list[int]:
    """Return how many of the tensor's numbers each of `size` ranks holds."""
    count, width = tensor.shape[0], tensor.shape[1:].numel()
    return [len(rows_of_shard(count, number, size)) * width for number in range(size)]
