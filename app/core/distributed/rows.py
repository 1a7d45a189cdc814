"""Joining the rows that each rank has computed for its samples."""

import torch
from torch import Tensor

from app.core.distributed.ranks import Ranks
from app.errors import Refusal


def all_gather_rows(own: dict[int, dict[str, Tensor]], ranks: Ranks) -> dict[str, Tensor]:
    """All the ranks' parts, joined by their indices. Only this rank's own keep their gradients."""
    layouts = [{n: f"{t.dtype} {list(t.shape[1:])}" for n, t in p.items()} for p in own.values()]
    counts = {index: len(next(iter(part.values()), ())) for index, part in own.items()}
    gathered = ranks.all_gather((layouts, counts))
    first, *others = [layout for of_rank, _ in gathered for layout in of_rank]
    for other in others:
        for name in sorted({name for name, _ in first.items() ^ other.items()}):
            raise Refusal(
                f"the task's outputs['{name}'] cannot be joined: a row is {first.get(name)} in one "
                f"micro-batch, and {other.get(name)} in another. Give all the same names and "
                "shapes, by pooling or by padding to a fixed length."
            )
    joined = {}
    for name in first:
        parts = [(index, part[name]) for index, part in own.items()]
        if ranks.size > 1:
            totals = [sum(of_rank.values()) for _, of_rank in gathered]
            received = _exchange(torch.cat([rows for _, rows in parts]).detach(), totals, ranks)
            for rank, (_, of_rank) in enumerate(gathered):
                if rank != ranks.rank:
                    parts += zip(of_rank, received[rank].split(list(of_rank.values())), strict=True)
        parts.sort(key=lambda part: part[0])
        joined[name] = torch.cat([rows for _, rows in parts]).contiguous()
    return joined


def _exchange(rows: Tensor, counts: list[int], ranks: Ranks) -> list[Tensor]:
    """As bytes, which every backend takes, and padded to one length."""
    padded = rows.new_zeros(max(counts), *rows.shape[1:])
    padded[: len(rows)] = rows
    received = ranks.concatenate(padded.view(-1).view(torch.uint8))
    of_ranks = received.view(rows.dtype).view(ranks.size, *padded.shape)
    return [part[:count] for part, count in zip(of_ranks, counts, strict=True)]
