"""A few numbers that say whether a batch can teach anything."""

from torch import Tensor

from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks
from lmcredit.estimators.groups import Scores, counted_scores, grpo
from lmcredit.estimators.losses import clip_range, token_advantages
from lmcredit.estimators.statistics import explained_variance


def diagnose(
    episodes: Episodes,
    *,
    scores: Scores | None = None,
    keep: Tensor | None = None,
    returns: Tensor | None = None,
    logprobs: Tensor | None = None,
    advantages: Tensor | None = None,
    clip: float = 0.2,
    clip_high: float | None = None,
) -> dict[str, float]:
    """A batch's health, ready to log. Each argument adds its lines; `keep` `[B]` leaves rows out.

    truncated            the share of all rows that were cut off
    sampler_gap_mean     the distance of `episodes.sampling_logprobs` from the model's log-probs;
    sampler_gap_max      where it is more than rounding error, use `importance_weights`
    constant_groups      from `scores` `[B]`: the share of groups whose advantages are all 0
    explained_variance   from `returns` `[B, T]`: how much of them `episodes.values` explain
    logprob_gap_mean     from rescored `logprobs` `[B, T]`: their distance from `episodes.logprobs`,
    logprob_gap_max      which before any update should be rounding error
    clipped              from `logprobs` and `advantages`: the share of actions that lose their
                         gradient to the clip of `policy_loss`, at the token level
    """
    report = {"truncated": _mean(episodes.truncated)}
    mask, old, drawn = episodes.mask, episodes.logprobs, episodes.sampling_logprobs
    if keep is not None:
        checks.check_per_episode("keep", keep, mask, None)
        mask = mask & (keep != 0)[:, None]
    if logprobs is not None:
        checks.check_like("episodes.mask", mask, logprobs=logprobs)
        if old is None and drawn is None:
            raise ValueError("the log-prob gap needs episodes with sampled log-probs")
    if drawn is not None and (scored := logprobs if old is None else old) is not None:
        report |= _gaps("sampler_gap", scored, drawn, mask)
    if scores is not None:
        counted = counted_scores(scores, episodes.groups, mask.any(1))
        total = len(episodes.groups[~counted.isnan()].unique())
        varied = len(episodes.groups[grpo(counted, episodes.groups) != 0].unique())
        report["constant_groups"] = (total - varied) / max(total, 1)
    if returns is not None:
        if episodes.values is None:
            raise ValueError("explained variance needs episodes with values")
        report["explained_variance"] = float(explained_variance(episodes.values, returns, mask))
    if logprobs is not None and old is not None:
        report |= _gaps("logprob_gap", logprobs, old, mask)
    if advantages is not None:
        if logprobs is None or old is None:
            raise ValueError("the clipped share needs logprobs, and episodes with the old ones")
        low, high = clip_range(clip, clip_high)
        advantages, ratio = token_advantages(advantages, mask, None, True), (logprobs - old).exp()
        checks.check_like("episodes.mask", mask, advantages=advantages)
        clipped = ((advantages > 0) & (ratio > high)) | ((advantages < 0) & (ratio < low))
        report["clipped"] = _mean(clipped[mask])
    return report


def _gaps(name: str, one: Tensor, other: Tensor, mask: Tensor) -> dict[str, float]:
    gaps = (one - other).detach()[mask].abs()
    return {f"{name}_mean": _mean(gaps), f"{name}_max": float(gaps.max()) if len(gaps) else 0.0}


def _mean(x: Tensor) -> float:
    return float(x.sum()) / max(len(x), 1)
