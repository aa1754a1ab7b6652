"""From advantages to a loss.

Each term is per token, differentiable, and exactly 0 at masked positions, where NaN filler reaches
neither the value nor the gradient. Tensors are `[B, T]` or packed. To reduce:

    loss = (policy_loss(...) * loss_weights(mask)).sum()
"""

import math

import torch
from torch import Tensor

from lmcredit.backends.layout import episode_sums, result_dtype, spread
from lmcredit.estimators import checks
from lmcredit.estimators.distributed import Group, total


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip: float = 0.2,
    clip_high: float | None = None,
    *,
    validate: bool = True,
) -> Tensor:
    """PPO's clipped loss:  max(−A·x, −A·clip(x, 1 − clip, 1 + clip_high)),  x = π/π_old.

    `clip_high` defaults to `clip`. Beside a `[B, T]` mask, `advantages` may also be `[B]`.
    """
    clip_high = clip if clip_high is None else clip_high
    checks.check_number("clip", clip, 0, 1)
    checks.check_number("clip_high", clip_high, 0)
    checks.check_tensor("advantages", advantages)
    if advantages.ndim == 1 and mask.ndim == 2:
        checks.check_per_episode("advantages", advantages, mask, None)
        advantages = spread(advantages, mask, None)
    new, old, advantages = _at_actions(
        mask, validate, logprobs=logprobs, old_logprobs=old_logprobs, advantages=advantages
    )
    log_ratio, advantages = new - old.detach(), advantages.detach()
    # Clipped before the exponential, a huge ratio gives a zero gradient and not NaN.
    capped = log_ratio.clamp(max=math.log1p(clip_high))
    ratio = torch.where(advantages >= 0, capped, log_ratio).exp()
    return -advantages * torch.where(advantages >= 0, ratio, ratio.clamp(min=1 - clip))


def value_loss(
    values: Tensor,
    returns: Tensor,
    mask: Tensor,
    old_values: Tensor | None = None,
    clip: float | None = None,
    *,
    validate: bool = True,
) -> Tensor:
    """½(V − G)². With `old_values` and `clip`:  ½·max((V − G)², (clip(V, V_old ± clip) − G)²)."""
    values, returns = _at_actions(mask, validate, values=values, returns=returns)
    error = (values - returns.detach()).square()
    if old_values is None and clip is None:
        return error / 2
    if old_values is None or clip is None:
        raise ValueError("to clip the value loss give both old_values and clip")
    checks.check_number("clip", clip, 0)
    (old,) = _at_actions(mask, validate, old_values=old_values.detach())
    return error.maximum((values.clamp(old - clip, old + clip) - returns.detach()).square()) / 2


def kl(
    logprobs: Tensor, reference: Tensor, mask: Tensor, kind: str = "k1", *, validate: bool = True
) -> Tensor:
    """A sample estimate of KL(π ‖ π_ref) at each token, with d = log π − log π_ref:

        k1 = d        k2 = d²/2        k3 = exp(−d) + d − 1

    As a reward, `rewards - beta * kl(...)`; as a loss term, add `beta * kl(..., "k3")`.
    """
    checks.check_choice("kind", kind, ("k1", "k2", "k3"))
    logprobs, reference = _at_actions(mask, validate, logprobs=logprobs, reference=reference)
    d = logprobs - reference.detach()
    return d if kind == "k1" else d.square() / 2 if kind == "k2" else torch.expm1(-d) + d


def loss_weights(
    mask: Tensor,
    mode: str = "token",
    length: float | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    process_group: Group = None,
    validate: bool = True,
) -> Tensor:
    """What each token counts for in the batch's loss, `[B, T]`.

        token      the mean over all actions
        row        the mean over rows of each row's mean
        constant   the mean over rows of each row's sum, divided by `length`

    Rows with no action do not count. Compute the weights once for the whole batch and slice them,
    and gradients do not depend on micro-batching. With a `process_group` the batch is that of all
    ranks, so sum their gradients; `DistributedDataParallel` averages, so there multiply the loss by
    the number of ranks. To keep tokens out of the loss only, leave them out of this mask.
    """
    checks.check_choice("mode", mode, ("token", "row", "constant"))
    checks.check_batch(mask, cu_seqlens, validate)
    if (length is None) == (mode == "constant"):
        raise ValueError("give length with mode='constant', and only then")
    if validate:
        checks.require_binary("mask", mask, cu_seqlens)
    action = mask != 0
    counts = episode_sums(action, cu_seqlens)
    if mode == "token":
        return action / total(counts.sum(), process_group).clamp(min=1)
    rows = total(counts.count_nonzero(), process_group).clamp(min=1)
    if length is None:
        return action / (rows * spread(counts.clamp(min=1), mask, cu_seqlens))
    checks.check_positive("length", length)
    return action / (rows * length)


def _at_actions(mask: Tensor, validate: bool, **tensors: Tensor) -> list[Tensor]:
    checks.check_like("mask", mask, **tensors)
    if validate:
        checks.require_finite(mask, **tensors)
    action, dtype = mask != 0, result_dtype(*tensors.values())
    return [value.to(dtype).where(action, 0) for value in tensors.values()]
