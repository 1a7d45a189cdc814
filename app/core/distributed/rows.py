"""Joining the rows that each rank has computed for its samples."""

import torch
from torch import Tensor

from app.core.distributed.ranks import Ranks
from app.errors import Refusal


def all_gather_rows(own: dict[int, dict[str, Tensor]], ranks: Ranks) -> dict[str, Tensor]:
    """Concatenate each named output over the micro-batches of all ranks. It is a collective.

    `own` has this rank's outputs by the index of their micro-batch, and the rows are joined in the
    order of those indices. Only this rank's own rows keep their gradients.
    """
    layouts = [
        {name: f"{rows.dtype} {list(rows.shape[1:])}" for name, rows in outputs.items()}
        for outputs in own.values()
    ]
    counts = {index: len(next(iter(part.values()), ())) for index, part in own.items()}
    gathered = ranks.all_gather((layouts, counts))
    first, *others = [layout for rank_layouts, _ in gathered for layout in rank_layouts]
    for other in others:
        if differing := first.items() ^ other.items():
            name = min(key for key, _ in differing)
            raise Refusal(
                f"the task's outputs['{name}'] cannot be joined: a row is "
                f"{first.get(name, 'missing')} in one micro-batch, and "
                f"{other.get(name, 'missing')} in another. Return the same names and row shapes "
                "from every micro-batch, by pooling or by padding to a fixed length."
            )
    joined = {}
    for name in first:
        parts = [(index, part[name]) for index, part in own.items()]
        if ranks.size > 1:
            totals = [sum(rank_counts.values()) for _, rank_counts in gathered]
            received = _all_gather_uneven(
                torch.cat([rows for _, rows in parts]).detach(), totals, ranks
            )
            for rank, (_, rank_counts) in enumerate(gathered):
                if rank != ranks.rank:
                    pieces = received[rank].split(list(rank_counts.values()))
                    parts += zip(rank_counts, pieces, strict=True)
        parts.sort(key=lambda part: part[0])
        joined[name] = torch.cat([rows for _, rows in parts]).contiguous()
    return joined


def _all_gather_uneven(rows: Tensor, counts: list[int], ranks: Ranks) -> list[Tensor]:
    """Return every rank's rows, of which rank r has `counts[r]`.

    They are padded to one length, and sent as bytes, which every backend takes.
    """
    padded = rows.new_zeros(max(counts), *rows.shape[1:])
    padded[: len(rows)] = rows
    received = ranks.all_gather_tensor(padded.view(-1).view(torch.uint8))
    by_rank = received.view(rows.dtype).view(ranks.size, *padded.shape)
    return [part[:count] for part, count in zip(by_rank, counts, strict=True)]
