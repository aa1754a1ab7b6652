"""From advantages to a loss.

Each term is per token, differentiable, and exactly 0 at masked positions, where NaN filler reaches
neither the value nor the gradient. Tensors are `[B, T]` or packed. To reduce:

    loss = (policy_loss(...) * loss_weights(mask)).sum()

Finite log-probs give a finite loss and gradient: their differences are held within ±1e9, and a
ratio stops growing at e^20. For float16 log-probs, whose gradient is float16 too, it stops at 256.
"""

import math

import torch
from torch import Tensor

from lmcredit.backends.layout import episode_sums, result_dtype, spread
from lmcredit.estimators import checks
from lmcredit.estimators.distributed import Group, total
from lmcredit.estimators.divergence import Divergence

LEVELS = ("token", "sequence")
_HUGE = 1e9


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip: float = 0.2,
    clip_high: float | None = None,
    *,
    level: str = "token",
    cu_seqlens: Tensor | None = None,
    validate: bool = True,
) -> Tensor:
    """PPO's clipped loss:  max(−A·x, −A·clip(x, 1 − clip, 1 + clip_high)),  x = π/π_old.

    `clip_high` defaults to `clip`. `advantages` may also have one entry per episode.

    `level="sequence"` is GSPO in its token form: x has the value of the episode's geometric mean
    ratio and the gradient of the token's own, so each token keeps its advantage. That mean stays
    close to 1, so GSPO clips at about 4e-4.
    """
    checks.check_choice("level", level, LEVELS)
    low, high = clip_range(clip, clip_high)
    advantages = token_advantages(advantages, mask, cu_seqlens, validate)
    given = {"logprobs": logprobs, "old_logprobs": old_logprobs, "advantages": advantages}
    new, old, advantages = _at_actions(mask, cu_seqlens, validate, **given)
    log_ratio = new - old.detach()
    if level == "sequence":
        lengths = _episode_totals(mask != 0, mask, cu_seqlens, validate).clamp(min=1)
        sums = _episode_totals(log_ratio.detach().clamp(-_HUGE, _HUGE), mask, cu_seqlens, False)
        log_ratio = sums / lengths + (new - new.detach())
    ratio = log_ratio.clamp(max=_largest_log_ratio(logprobs)).exp()
    return -advantages * torch.where(advantages >= 0, ratio.clamp(max=high), ratio.clamp(min=low))


def cispo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip: float = 0.2,
    clip_high: float | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    validate: bool = True,
) -> Tensor:
    """CISPO:  −clip(x, 1 − clip, 1 + clip_high)·A·log π,  with no gradient through x = π/π_old.

    The clip limits a token's weight, where `policy_loss` would take its gradient away.
    """
    low, high = clip_range(clip, clip_high)
    advantages = token_advantages(advantages, mask, cu_seqlens, validate)
    given = {"logprobs": logprobs, "old_logprobs": old_logprobs, "advantages": advantages}
    new, old, advantages = _at_actions(mask, cu_seqlens, validate, **given)
    return -(new - old).detach().exp().clamp(low, high) * advantages * new.clamp(min=-_HUGE)


def importance_weights(
    logprobs: Tensor,
    sampling_logprobs: Tensor,
    mask: Tensor,
    limit: float | tuple[float, float] = 2.0,
    *,
    level: str = "token",
    cu_seqlens: Tensor | None = None,
    validate: bool = True,
) -> Tensor:
    """What to multiply a loss by when a sampler μ drew the tokens for a policy π:  min(π/μ, limit).

    A band, `limit=(low, high)`, gives π/μ inside it and 0 outside. With `level="sequence"`, π/μ is
    the product over the episode's actions. The weights are `[B, T]`, and detached.
    """
    checks.check_choice("level", level, LEVELS)
    given = {"logprobs": logprobs, "sampling_logprobs": sampling_logprobs}
    log_ratio = torch.sub(*_at_actions(mask, cu_seqlens, validate, **given)).detach()
    if level == "sequence":
        log_ratio = _episode_totals(log_ratio.clamp(-_HUGE, _HUGE), mask, cu_seqlens, validate)
    ratio = log_ratio.exp().where(mask != 0, 0)
    if not isinstance(limit, (tuple, list)):
        checks.check_positive("limit", limit)
        return ratio.clamp(max=limit)
    low, high = limit
    checks.check_number("the low end of limit", low, 0)
    checks.check_number("the high end of limit", high, low)
    return ratio.where((low <= ratio) & (ratio <= high), 0)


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
    values, returns = _at_actions(mask, None, validate, values=values, returns=returns)
    error = (values - returns.detach()).square()
    if old_values is None and clip is None:
        return error / 2
    if old_values is None or clip is None:
        raise ValueError("to clip the value loss give both old_values and clip")
    checks.check_number("clip", clip, 0)
    (old,) = _at_actions(mask, None, validate, old_values=old_values.detach())
    return error.maximum((values.clamp(old - clip, old + clip) - returns.detach()).square()) / 2


def kl(
    logprobs: Tensor, reference: Tensor, mask: Tensor, kind: str = "k1", *, validate: bool = True
) -> Tensor:
    """A sample estimate of KL(π ‖ π_ref) at each token, with d = log π − log π_ref:

        kind                     as a loss on π's own samples, its mean gradient is
        k1    d                  0
        k2    d²/2               that of KL(π ‖ π_ref)
        k3    exp(−d) + d − 1    that of KL(π_ref ‖ π), the other direction

    So k1 belongs in the rewards, `rewards - beta * kl(...)`, and k2 or k3 in the loss.
    """
    checks.check_choice("kind", kind, ("k1", "k2", "k3"))
    new, fixed = _at_actions(mask, None, validate, logprobs=logprobs, reference=reference)
    least = -_largest_log_ratio(logprobs) if kind == "k3" else -_HUGE
    d = (new - fixed.detach()).clamp(least, _HUGE)
    return d if kind == "k1" else d.square() / 2 if kind == "k2" else torch.expm1(-d) + d


def exact_kl(logits: Tensor, reference: Tensor, mask: Tensor, *, validate: bool = True) -> Tensor:
    """KL(π ‖ π_ref) at the state before each token, `[B, T]`:  Σ_v π(v)·(log π(v) − log π_ref(v)).

    This is k1's mean, without its noise. `logits` and `reference` are `[B, T, V]` logits or
    log-probs, and may hold −inf. The gradient flows into `logits` only.
    """
    checks.check_like("logits", logits, reference=reference)
    checks.check_table("logits", logits, mask, "vocabulary")
    flat = (x.flatten(0, -2) for x in (logits, reference.detach(), mask[..., None] != 0))
    divergence = Divergence.apply(*flat).view(mask.shape)
    if validate:
        checks.require_binary("mask", mask)
        advice = "logits or reference holds NaN or +inf there, or nothing but -inf"
        checks.refuse(divergence.isnan(), divergence, "the KL", advice)
    return divergence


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


def clip_range(clip: float, clip_high: float | None) -> tuple[float, float]:
    """The least and the greatest ratio that is not clipped."""
    clip_high = clip if clip_high is None else clip_high
    checks.check_number("clip", clip, 0, 1)
    checks.check_number("clip_high", clip_high, 0)
    return 1 - clip, 1 + clip_high


def token_advantages(
    advantages: Tensor, mask: Tensor, cu_seqlens: Tensor | None, validate: bool
) -> Tensor:
    """Advantages per token or per episode, as one per token, detached."""
    checks.check_tensor("advantages", advantages)
    per_episode = advantages.ndim == 1 and advantages.shape != mask.shape
    if per_episode and (mask.ndim == 2 or cu_seqlens is not None):
        checks.check_batch(mask, cu_seqlens, validate)
        checks.check_per_episode("advantages", advantages, mask, cu_seqlens)
        advantages = spread(advantages, mask, cu_seqlens)
    return advantages.detach()


def _largest_log_ratio(logprobs: Tensor) -> float:
    # 256 is the square root of the largest float16, which leaves as much room for the advantage.
    return math.log(256) if logprobs.dtype == torch.float16 else 20.0


def _episode_totals(x: Tensor, mask: Tensor, cu_seqlens: Tensor | None, validate: bool) -> Tensor:
    """At each position, the sum of x over its episode."""
    checks.check_batch(mask, cu_seqlens, validate)
    return spread(episode_sums(x, cu_seqlens), mask, cu_seqlens)


def _at_actions(
    mask: Tensor, cu_seqlens: Tensor | None, validate: bool, **tensors: Tensor
) -> list[Tensor]:
    checks.check_like("mask", mask, **tensors)
    if validate:
        checks.require_finite(mask, cu_seqlens, **tensors)
    action, dtype = mask != 0, result_dtype(*tensors.values())
    return [value.to(dtype).where(action, 0) for value in tensors.values()]
