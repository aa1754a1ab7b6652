"""Putting rewards where an estimator will find them: on actions."""

import torch
from torch import Tensor

from lmcredit.backends import backend_for
from lmcredit.backends.layout import episode_ids, episode_sums, result_dtype
from lmcredit.backends.protocol import Recurrence
from lmcredit.estimators import checks
from lmcredit.estimators.turns import find_segments


def place_scores(
    scores: Tensor, mask: Tensor, cu_seqlens: Tensor | None = None, *, validate: bool = True
) -> Tensor:
    """`[B]` scores to `[B, T]` rewards, each on its row's last action.

    A row with no action drops its score.
    """
    checks.check_batch(mask, cu_seqlens, validate)
    checks.check_per_episode("scores", scores, mask, cu_seqlens)
    if validate:
        checks.require_binary("mask", mask, cu_seqlens)
        checks.require_finite_ends("scores", scores, mask, cu_seqlens, "it must be finite")
    # The TD(0) target under a critic of 0 is the boundary value at the last action, and 0 before.
    problem = Recurrence(mask, cu_seqlens, result_dtype(scores), trace=0.0, boundary=scores)
    return backend_for(mask).scan(problem, False, False).returns


def fold_rewards(
    rewards: Tensor, mask: Tensor, cu_seqlens: Tensor | None = None, *, validate: bool = True
) -> Tensor:
    """Give each reward on a masked position to the action before it, `[B, T]`.

    NaN and inf on masked positions are filler. A reward that comes before a row's first action was
    earned by none, and is dropped: it could not have changed any return.
    """
    checks.check_batch(mask, cu_seqlens, validate, rewards=rewards)
    folded, valid = backend_for(mask).fold(rewards, mask, cu_seqlens)
    if validate and not valid:
        checks.require_finite(mask, cu_seqlens, rewards=rewards)
    return folded


def place_step_scores(
    scores: Tensor,
    mask: Tensor,
    steps: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    validate: bool = True,
) -> Tensor:
    """`[B, S]` scores to `[B, T]` rewards: scores[b, s] goes to the last action of step s.

    For a process reward model, or one reward per turn. A step is a run of actions with the same id
    in `steps` `[B, T]` or, by default, an unbroken run of the mask. Steps count from 0 in the order
    in which they occur. A row's spare columns must hold 0 or NaN.
    """
    checks.check_batch(mask, cu_seqlens, validate)
    checks.check_tensor("scores", scores)
    if scores.ndim != 2 or scores.shape[1] == 0:
        raise ValueError(f"scores has shape {list(scores.shape)}; it must be [B, steps]")
    checks.check_per_episode("scores", scores[:, 0], mask, cu_seqlens)
    found, columns = find_segments("steps", steps, mask, cu_seqlens), scores.shape[1]
    row = episode_ids(found.used, found.cu_seqlens)
    counts = episode_sums(found.used, found.cu_seqlens)
    if validate:
        checks.require_binary("mask", mask, cu_seqlens)
        advice = "scores has fewer columns than that"
        checks.refuse(counts > columns, counts, "the number of steps", advice, unit="row")
        used = torch.arange(columns, device=mask.device) < counts[:, None]
        checks.refuse(used & ~scores.isfinite(), scores, "scores", "it must be finite")
        lost = ~used & (scores != 0) & scores.isfinite()
        checks.refuse(lost, scores, "scores", "the row has no such step, so it would be lost")
    column = torch.arange(len(row), device=mask.device) - found.cu_seqlens[row]
    paid = scores.detach()[row, column.clamp(max=columns - 1)].to(result_dtype(scores))
    placed = paid.new_zeros(mask.numel()).index_add(0, found.last, paid.where(found.used, 0))
    return placed.view(mask.shape)


def overlong_penalty(lengths: Tensor, limit: int, buffer: int, factor: float = 1.0) -> Tensor:
    """DAPO's ramp, `[B]`, to subtract from scores: f·clip((L − limit)/buffer + 1, 0, 1)."""
    checks.check_tensor("lengths", lengths)
    checks.check_positive("buffer", buffer)
    checks.check_number("limit", limit, low=buffer)
    checks.check_number("factor", factor, low=0)
    excess = lengths.detach().to(result_dtype(lengths)) - (limit - buffer)
    return factor * (excess / buffer).clamp(0, 1)
