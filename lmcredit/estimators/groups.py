"""Baselines without a critic: compare each row with the others sampled for the same prompt.

`scores` and `groups` are `[B]`; `groups` holds any integer ids, in any order. A constant group, or
a group of one, gives exactly 0. A row gets 0 and moves no baseline if it has no score (NaN, or None
in a list) or if `keep` `[B]` is false there. With a `process_group`, groups may span its ranks.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lmcredit.backends import backend_for
from lmcredit.backends.layout import widest_float
from lmcredit.estimators import checks
from lmcredit.estimators.distributed import Group, gather, require_on_every_rank

# What R − μ is divided by, given a group's size n and deviation s, as arrays or tensors.
Divisor = Callable[[Any, Any], Any]
Scores = Tensor | list[float | None]


def grpo(
    scores: Scores,
    groups: Tensor,
    scale: bool = True,
    eps: float = 1e-6,
    *,
    keep: Tensor | None = None,
    process_group: Group = None,
    validate: bool = True,
) -> Tensor:
    """(R − μ)/(s + ε), `[B]`, with s dividing by n − 1. `scale=False` is Dr. GRPO: R − μ."""
    checks.check_number("eps", eps, low=0)

    def divisor(size: Any, spread: Any) -> Any:
        return spread + (eps or spread == 0) if scale else size / size

    return _compare(divisor, scores, groups, keep, process_group, validate)


def rloo(
    scores: Scores,
    groups: Tensor,
    *,
    keep: Tensor | None = None,
    process_group: Group = None,
    validate: bool = True,
) -> Tensor:
    """R minus the mean of the group's other scores, `[B]`:  n/(n − 1)·(R − μ)."""
    return _compare(_leave_one_out, scores, groups, keep, process_group, validate)


def counted_scores(
    scores: Scores, groups: Tensor, keep: Tensor | None, validate: bool = True
) -> Tensor:
    """The scores as floats `[B]`, with NaN in each row that does not count."""
    if isinstance(scores, list):
        checks.check_tensor("groups", groups)
        numbers = [math.nan if score is None else score for score in scores]
        scores = torch.tensor(numbers, dtype=torch.float32, device=groups.device)
    checks.check_like("scores", scores, groups=groups)
    if scores.ndim != 1:
        raise ValueError(f"scores has shape {list(scores.shape)}; it must be [B]")
    if scores.dtype not in (torch.float32, torch.float64):
        scores = scores.float()
    if keep is None:
        return scores
    checks.check_like("scores", scores, keep=keep)
    if validate:
        checks.require_binary("keep", keep, unit="row")
    return scores.where(keep != 0, math.nan)


def _leave_one_out(size: Any, spread: Any) -> Any:
    return 1 - (size > 1) / size


def _compare(
    divisor: Divisor,
    scores: Scores,
    groups: Tensor,
    keep: Tensor | None,
    ranks: Group,
    validate: bool,
) -> Tensor:
    scores = counted_scores(scores, groups, keep, validate)
    if groups.dtype != torch.int64:
        if len(groups):  # an empty shard is often built without a dtype
            checks.check_integers("groups", groups)
        groups = groups.long()
    keep = ~scores.isnan()
    scores = scores.where(keep, 0)

    def require_finite() -> None:
        checks.refuse(~scores.isfinite(), scores, "scores", "it must be finite", unit="row")

    if ranks is None:
        advantages, cleared = _advantages(divisor, scores, groups, keep)
        if validate and not cleared:
            require_finite()
        return advantages
    if validate:
        require_on_every_rank(require_finite, scores.device, ranks)
    kept = torch.ones_like(groups) if keep is None else keep.long()
    labels, own = gather(torch.stack([groups, kept], dim=1), ranks)
    everyone = gather(scores.detach().to(widest_float(scores.device)), ranks)[0]
    return _advantages(divisor, everyone, labels[:, 0], labels[:, 1] != 0)[0][own].to(scores.dtype)


def _advantages(
    divisor: Divisor, scores: Tensor, groups: Tensor, keep: Tensor | None
) -> tuple[Tensor, bool]:
    if keep is not None and len(keep):
        # Number the groups from 0, so that the rows left out can form a constant group, -1.
        groups = torch.searchsorted(groups.sort().values, groups.contiguous()).where(keep, -1)
    return backend_for(scores).group_advantages(scores, groups, divisor)[1:]
