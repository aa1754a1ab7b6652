"""Which tokens belong to which episode: `[B, T]` rows, or flat `[N]` with `cu_seqlens` `[E+1]`."""

import torch
from torch import Tensor


def widest_float(device: torch.device) -> torch.dtype:
    """What sums accumulate in. Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def result_dtype(*inputs: object) -> torch.dtype:
    for value in inputs:
        if isinstance(value, Tensor) and value.dtype == torch.float64:
            return torch.float64
    return torch.float32


def episode_count(mask: Tensor, cu_seqlens: Tensor | None) -> int:
    return mask.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def episode_ids(mask: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The episode of each token, flat."""
    if cu_seqlens is None:
        return torch.arange(mask.shape[0], device=mask.device)[:, None].expand_as(mask).flatten()
    starts = torch.zeros(mask.shape[0] + 1, dtype=torch.int64, device=mask.device)
    inner = cu_seqlens[1:-1].long()
    return starts.index_add_(0, inner, torch.ones_like(inner)).cumsum(0)[:-1]


def spread(per_episode: Tensor, mask: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Repeat each episode's entry at all its positions."""
    if cu_seqlens is None:
        return per_episode[:, None].expand_as(mask)
    return per_episode[episode_ids(mask, cu_seqlens)]


def episode_sums(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Sum over each episode's positions; flags are counted."""
    if cu_seqlens is None:
        return x.sum(1)
    wide = x.to(widest_float(x.device)) if x.is_floating_point() else x.long()
    sums = wide.new_zeros(cu_seqlens.shape[0] - 1).index_add(0, episode_ids(x, cu_seqlens), wide)
    return sums.to(x.dtype) if x.is_floating_point() else sums
