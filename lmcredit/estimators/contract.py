"""What the arguments of every return estimator mean, enforced in one place."""

from typing import NamedTuple

import torch
from torch import Tensor

from lmcredit.backends import backend_for
from lmcredit.backends.layout import episode_sums, result_dtype, spread
from lmcredit.backends.protocol import Coefficient, Recurrence, Solution
from lmcredit.estimators import checks

_LOST_REWARD = (
    "that position is masked, so the reward would be lost. If it is a score, fold_rewards(rewards,"
    " mask) gives it to the action before; if it is a KL term, set it to 0 where the mask is 0"
)
_GAIN_AT_AN_END = (
    "a gain is for episodes that never end; on a terminated row it is only a length penalty."
    " Pass truncated=True with a bootstrap, or subtract the penalty from the rewards"
)


class Batch(NamedTuple):
    """The arguments that every return estimator takes, as its caller gave them."""

    mask: Tensor
    gamma: Coefficient
    truncated: Tensor | bool
    bootstrap: Coefficient | None
    gain: Coefficient
    cu_seqlens: Tensor | None
    validate: bool


def estimate(
    batch: Batch,
    per_token: dict[str, Tensor],
    *,
    expected: Coefficient = 0.0,
    taken: Coefficient = 0.0,
    trace: Coefficient = 1.0,
    lam: Coefficient = 1.0,
    cap: float = 0.0,
    advantages: bool = False,
    n: int = 0,
) -> Solution:
    """Check a caller's arguments and solve the `Recurrence` with the given coefficients.

    `per_token` holds the rewards and the estimates, under the names that the caller knows. With
    n > 0 a return looks n actions ahead at most.
    """
    mask, _, truncated, bootstrap, gain, cu_seqlens, validate = batch
    checks.check_batch(mask, cu_seqlens, validate, **per_token)
    gamma = discounts(batch)
    _check_rate("lam", lam, batch)
    boundary, cut = (0.0, None) if truncated is False and bootstrap is None else _boundary(batch)
    if not (type(gain) is float and gain == 0):
        _check_gain(batch)

    coefficients = per_token["rewards"], gamma, gain, expected, taken, trace, lam, boundary
    problem = Recurrence(
        mask, cu_seqlens, result_dtype(*per_token.values()), *coefficients, cut, cap
    )
    if n:
        solution = backend_for(mask).window(problem, min(n, max(mask.shape[-1], 1)))
    else:
        solution = backend_for(mask).scan(problem, advantages, validate)
    if validate and not solution.valid:
        _require_valid_data(problem, per_token)
    return solution


def discounts(batch: Batch) -> Coefficient:
    """`gamma` as one number or one per token."""
    gamma, mask = batch.gamma, batch.mask
    if type(gamma) is float or not isinstance(gamma, Tensor):
        checks.check_number("gamma", gamma, 0, 1)
        return gamma
    if gamma.ndim == 2 or gamma.shape == mask.shape:
        checks.check_like("mask", mask, gamma=gamma)
        return gamma
    _check_rate("gamma", gamma, batch)
    return spread(gamma, mask, batch.cu_seqlens) if gamma.ndim else gamma


def _check_rate(name: str, rate: Coefficient, batch: Batch) -> None:
    """A number in [0, 1], or one per episode."""
    if type(rate) is float or not isinstance(rate, Tensor):
        checks.check_number(name, rate, 0, 1)
        return
    if rate.ndim:
        checks.check_per_episode(name, rate, batch.mask, batch.cu_seqlens)
    if batch.validate:
        checks.refuse(rate.clamp(0, 1) != rate, rate, name, "it must be in [0, 1]", unit="row")


def _boundary(batch: Batch) -> tuple[Coefficient, Tensor | None]:
    """The value after an episode that was cut, and which were (None for all alike)."""
    mask, _, truncated, bootstrap, _, cu_seqlens, validate = batch
    if isinstance(bootstrap, Tensor):
        checks.check_per_episode("bootstrap", bootstrap, mask, cu_seqlens)
    if truncated is False:
        return 0.0, None
    if truncated is not True:
        if not isinstance(truncated, Tensor):
            kind = type(truncated).__name__
            raise TypeError(f"truncated must be False, True or a [B] tensor, not {kind}")
        checks.check_per_episode("truncated", truncated, mask, cu_seqlens)
    if bootstrap is None:
        raise ValueError(
            "bootstrap is required unless truncated is False: give the value of the state after"
            " each truncated row's last token. If the limit is part of the task, pass"
            " truncated=False"
        )
    if not isinstance(bootstrap, Tensor):
        checks.check_number("bootstrap", bootstrap)
    if truncated is True:
        return bootstrap, None
    if truncated.dtype != torch.bool:
        if validate:
            checks.require_binary("truncated", truncated, unit="row")
        truncated = truncated != 0
    return bootstrap, truncated


def _check_gain(batch: Batch) -> None:
    mask, _, truncated, _, gain, cu_seqlens, validate = batch
    if not isinstance(gain, Tensor):
        checks.check_number("gain", gain)
        if gain == 0:
            return
        if truncated is False:
            raise ValueError(f"gain is {gain} but truncated is False: {_GAIN_AT_AN_END}")
    elif gain.ndim:
        raise ValueError(f"gain has shape {list(gain.shape)}; it must be one number")
    elif validate:
        checks.refuse(~gain.isfinite(), gain, "gain", "it must be finite")
    if validate and truncated is not True:
        ended = (episode_sums(mask != 0, cu_seqlens) > 0) & (truncated == 0)
        gains = torch.ones_like(ended) * gain
        checks.refuse(ended & (gains != 0), gains, "gain", _GAIN_AT_AN_END, unit="row")


def require_valid_steps(mask: Tensor, cu_seqlens: Tensor | None, **per_token: Tensor) -> None:
    """Everything is finite at the actions, and no reward lies elsewhere."""
    checks.require_finite(mask, cu_seqlens, **per_token)
    rewards = per_token["rewards"]
    lost = (mask == 0) & (rewards != 0) & rewards.isfinite()
    checks.refuse(lost, rewards, "rewards", _LOST_REWARD, cu_seqlens)


def _require_valid_data(problem: Recurrence, per_token: dict[str, Tensor]) -> None:
    mask, cu_seqlens, gamma = problem.mask, problem.cu_seqlens, problem.gamma
    require_valid_steps(mask, cu_seqlens, **per_token)
    if isinstance(gamma, Tensor) and gamma.ndim:
        wrong = (mask != 0) & (gamma.clamp(0, 1) != gamma)
        checks.refuse(wrong, gamma, "gamma", "it must be in [0, 1]", cu_seqlens)
    if isinstance(problem.boundary, Tensor):
        advice = "a truncated row needs a finite one"
        used = problem.boundary if problem.cut is None else problem.boundary.where(problem.cut, 0)
        checks.require_finite_ends("bootstrap", used, mask, cu_seqlens, advice)
