"""Returns and advantages from state values.

Tensors are `[B, T]`, or flat `[N]` with `cu_seqlens` `[E+1]`. `mask` is true where the policy
chose the token; k counts those actions only. V[k] is the value of the prefix before action k, and
r[k] is paid for it. Every estimator also takes:

    gamma       a number, `[B]` or `[B, T]`; entry k discounts what follows token k
    truncated   False, True or `[B]`: which rows were cut off rather than finished
    bootstrap   `[B]`, the value after a truncated row's last token; after a finished row it is 0
    gain        ρ, subtracted at each action: the average-reward form, for rows that never end
    validate    False skips the checks that read data, which make a GPU wait

Results are detached, 0 at masked positions, and float32 (float64 for float64 input).
"""

import math
from typing import NamedTuple

from torch import Tensor

from lmcredit.estimators import checks
from lmcredit.estimators.contract import Batch, estimate


class Estimate(NamedTuple):
    advantages: Tensor
    returns: Tensor


def mc_returns(
    rewards: Tensor,
    mask: Tensor,
    *,
    gamma: Tensor | float = 1.0,
    truncated: Tensor | bool,
    bootstrap: Tensor | float | None = None,
    gain: Tensor | float = 0.0,
    cu_seqlens: Tensor | None = None,
    validate: bool = True,
) -> Tensor:
    """Monte Carlo returns, `[B, T]`:  G[k] = r[k] − ρ + γ·G[k+1].

    A truncated row starts from its bootstrap, so there the result is no longer pure Monte Carlo.
    """
    batch = Batch(mask, gamma, truncated, bootstrap, gain, cu_seqlens, validate)
    return estimate(batch, {"rewards": rewards}).returns


def n_step_returns(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    n: int = 4,
    lam: Tensor | float = 1.0,
    *,
    gamma: Tensor | float = 1.0,
    truncated: Tensor | bool,
    bootstrap: Tensor | float | None = None,
    gain: Tensor | float = 0.0,
    cu_seqlens: Tensor | None = None,
    validate: bool = True,
) -> Tensor:
    """n-step returns, `[B, T]`:  G[k] = V[k] + Σ_{j<n} (γλ)^j·δ[k+j],  δ the TD error.

    With λ=1 that is n rewards and then γ^n·V[k+n]; λ<1 gives the truncated λ-return (TTD). The
    cost does not depend on n.
    """
    checks.check_count("n", n)
    batch = Batch(mask, gamma, truncated, bootstrap, gain, cu_seqlens, validate)
    given = {"rewards": rewards, "values": values}
    return estimate(batch, given, expected=values, taken=values, lam=lam, n=n).returns


def lambda_returns(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    lam: Tensor | float = 0.95,
    *,
    gamma: Tensor | float = 1.0,
    truncated: Tensor | bool,
    bootstrap: Tensor | float | None = None,
    gain: Tensor | float = 0.0,
    cu_seqlens: Tensor | None = None,
    validate: bool = True,
) -> Tensor:
    """λ-returns, `[B, T]`:  G[k] = r[k] − ρ + γ·((1−λ)·V[k+1] + λ·G[k+1]).

    `lam` is a number or `[B]`. λ=0 is the TD(0) target and λ=1 the Monte Carlo return.
    """
    batch = Batch(mask, gamma, truncated, bootstrap, gain, cu_seqlens, validate)
    given = {"rewards": rewards, "values": values}
    return estimate(batch, given, expected=values, taken=values, lam=lam).returns


def gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    lam: Tensor | float = 0.95,
    *,
    gamma: Tensor | float = 1.0,
    truncated: Tensor | bool,
    bootstrap: Tensor | float | None = None,
    gain: Tensor | float = 0.0,
    cu_seqlens: Tensor | None = None,
    validate: bool = True,
) -> Estimate:
    """Generalised advantage estimation: (advantages, returns), each `[B, T]`.

        δ[k] = r[k] − ρ + γ·V[k+1] − V[k]
        A[k] = δ[k] + γλ·A[k+1]

    The returns A + V are the λ-returns. `lam` is a number or `[B]`. Nothing is whitened.
    """
    batch = Batch(mask, gamma, truncated, bootstrap, gain, cu_seqlens, validate)
    given = {"rewards": rewards, "values": values}
    solution = estimate(batch, given, expected=values, taken=values, lam=lam, advantages=True)
    return Estimate(solution.advantages, solution.returns)


def vtrace(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    log_ratios: Tensor,
    lam: Tensor | float = 1.0,
    max_ratio: float = 1.0,
    *,
    gamma: Tensor | float = 1.0,
    truncated: Tensor | bool,
    bootstrap: Tensor | float | None = None,
    gain: Tensor | float = 0.0,
    cu_seqlens: Tensor | None = None,
    validate: bool = True,
) -> Estimate:
    """V-trace, for tokens sampled from a stale policy μ: (advantages, returns), each `[B, T]`.

        w[k] = min(max_ratio, π/μ)
        G[k] = r[k] − ρ + γ·(V[k+1] + λ·w[k+1]·(G[k+1] − V[k+1]))
        A[k] = w[k]·(G[k] − V[k])

    The returns are A + V. `log_ratios` `[B, T]` is log π − log μ, and may be −inf.
    """
    checks.check_positive("max_ratio", max_ratio)
    checks.check_batch(mask, cu_seqlens, validate, log_ratios=log_ratios)
    batch = Batch(mask, gamma, truncated, bootstrap, gain, cu_seqlens, validate)
    solution = estimate(
        batch,
        {"rewards": rewards, "values": values},
        expected=values,
        taken=values,
        trace=log_ratios,
        lam=lam,
        advantages=True,
        cap=max_ratio,
    )
    if validate and not solution.valid:
        wrong = (mask != 0) & ~(log_ratios < math.inf)
        checks.refuse(wrong, log_ratios, "log_ratios", "it must be finite or -inf", cu_seqlens)
    if validate and max_ratio > 1:
        advice = "weights above 1 multiply along a row, and have overflowed. Lower max_ratio or lam"
        returns = solution.returns
        if not checks.all_finite(returns):
            checks.refuse(~returns.isfinite(), returns, "the return", advice, cu_seqlens)
    return Estimate(solution.advantages, solution.returns)
