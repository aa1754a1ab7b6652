"""Baselines without a critic: compare each row with the others sampled for the same prompt.

`scores` and `groups` are `[B]`; `groups` holds any integer ids, in any order. A constant group, or
a group of one, gives exactly 0. A row gets 0 and moves no baseline if it has no score (NaN, or None
in a list) or if `keep` `[B]` is false there. With a `process_group`, groups may span its ranks.
"""

import math

import torch
from torch import Tensor

from lmcredit.backends import backend_for
from lmcredit.backends.layout import widest_float
from lmcredit.backends.protocol import Divisor
from lmcredit.estimators import checks
from lmcredit.estimators.distributed import Group, gather, require_on_every_rank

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
    divisor = Divisor(float(eps), times_s=1.0) if scale else Divisor(1.0)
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
    return _compare(Divisor(1.0, over_n=-1.0), scores, groups, keep, process_group, validate)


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

    def require_finite() -> None:
        advice = "it must be finite, or NaN for a row with no score"
        checks.refuse(scores.isinf(), scores, "scores", advice, unit="row")

    centre = backend_for(scores).centre_groups
    if ranks is None:
        advantages, valid = centre(scores, groups, divisor)
        if validate and not valid:
            require_finite()
        return advantages
    if validate:
        require_on_every_rank(require_finite, scores.device, ranks)
    everyone, own = gather(scores.detach().to(widest_float(scores.device)), ranks)
    return centre(everyone, gather(groups, ranks)[0], divisor)[0][own].to(scores.dtype)
