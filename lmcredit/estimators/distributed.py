"""Sharing small tensors between the ranks of a `torch.distributed` process group.

No group means this process alone, even when others are running.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

Group: TypeAlias = "dist.ProcessGroup | None"


def total(x: Tensor, group: Group) -> Tensor:
    """The sum of x over the ranks."""
    if group is not None:
        x = x.clone()
        dist.all_reduce(x, group=group)
    return x


def gather(x: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, slice]:
    """Every rank's rows in rank order, and where this rank's are. Shards may be uneven or empty."""
    rank = dist.get_rank(group)
    sizes = torch.zeros(dist.get_world_size(group), dtype=torch.int64, device=x.device)
    sizes[rank] = len(x)
    counts = total(sizes, group).tolist()
    own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    rows = x.new_zeros(sum(counts), *x.shape[1:])
    rows[own] = x
    return total(rows, group), own


def require_on_every_rank(check: Callable[[], None], device: torch.device, group: Group) -> None:
    """Run a check; if it fails on any rank, raise on all, so that none is left waiting."""
    if group is None:
        return check()
    # Keep the error in no variable. That cycle would hold the group past its destruction, and
    # gloo's threads can abort a process that exits while they run.
    try:
        check()
    except ValueError:
        total(torch.tensor(1, device=device), group)
        raise
    if total(torch.tensor(0, device=device), group):
        raise ValueError("another rank was given bad input; its error names the cause")
