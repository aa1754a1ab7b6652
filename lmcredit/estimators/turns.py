"""Coarser credit: a turn, not a token, is the step."""

from torch import Tensor

from lmcredit.backends import backend_for
from lmcredit.backends.layout import episode_sums, result_dtype
from lmcredit.backends.protocol import Segments
from lmcredit.estimators import checks
from lmcredit.estimators.contract import Batch, discounts, estimate
from lmcredit.estimators.returns import Estimate, gae


def find_segments(
    name: str, ids: Tensor | None, mask: Tensor, cu_seqlens: Tensor | None
) -> Segments:
    """The runs of actions with one id or, without `ids`, the unbroken runs of the mask."""
    if ids is not None:
        checks.check_like("mask", mask, **{name: ids})
        checks.check_integers(name, ids)
    return backend_for(mask).find_segments(ids, mask, cu_seqlens)


def turn_gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    lam: Tensor | float = 0.95,
    turns: Tensor | None = None,
    *,
    gamma: Tensor | float = 1.0,
    truncated: Tensor | bool,
    bootstrap: Tensor | float | None = None,
    gain: Tensor | float = 0.0,
    cu_seqlens: Tensor | None = None,
    validate: bool = True,
) -> Estimate:
    """GAE over turns, copied to each turn's tokens: (advantages, returns), each `[B, T]`.

    A turn's reward is the sum over its actions, and its value that of its first action. A turn is
    a run of actions with the same id in `turns` `[B, T]` or, by default, an unbroken run of the
    mask. γ, λ and the gain count once a turn; a `[B, T]` γ is read at the turn's last action.
    """
    given = {"rewards": rewards, "values": values}
    checks.check_batch(mask, cu_seqlens, validate, **given)
    batch = Batch(mask, gamma, truncated, bootstrap, gain, cu_seqlens, validate)
    gamma, dtype = discounts(batch), result_dtype(rewards, values)
    if validate:  # the token-level recurrence names any bad place, and is the quickest check
        estimate(batch, given, expected=values, taken=values, lam=lam)
    backend, found = backend_for(mask), find_segments("turns", turns, mask, cu_seqlens)
    by_turn = gae(
        backend.segment_sums(rewards.to(dtype), mask, found),
        values.take(found.first),
        found.used,
        lam,
        gamma=gamma.take(found.last) if isinstance(gamma, Tensor) and gamma.ndim else gamma,
        truncated=truncated,
        bootstrap=bootstrap,
        gain=gain,
        cu_seqlens=found.cu_seqlens,
        validate=False,
    )
    return Estimate(*(backend.fill_segments(x.to(dtype), mask, found) for x in by_turn))


def length_adaptive_lam(
    mask: Tensor, alpha: float = 0.05, cu_seqlens: Tensor | None = None
) -> Tensor:
    """VAPO's λ = max(0, 1 − 1/(αL)) for a row of L actions, `[B]`: pass it as `lam`."""
    checks.check_batch(mask, cu_seqlens, False)
    checks.check_positive("alpha", alpha)
    return (1 - 1 / (alpha * episode_sums(mask != 0, cu_seqlens).float())).clamp(min=0)
