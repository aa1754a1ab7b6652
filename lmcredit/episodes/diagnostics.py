"""A few numbers that say whether a batch can teach anything."""

from torch import Tensor

from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks
from lmcredit.estimators.groups import grpo
from lmcredit.estimators.statistics import explained_variance


def diagnose(
    episodes: Episodes,
    *,
    scores: Tensor | None = None,
    keep: Tensor | None = None,
    returns: Tensor | None = None,
    logprobs: Tensor | None = None,
) -> dict[str, float]:
    """A batch's health, ready to log. Each argument adds its lines; `keep` `[B]` leaves rows out.

    truncated            the share of all rows that were cut off
    constant_groups      from `scores` `[B]`: the share of groups whose advantages are all 0
    explained_variance   from `returns` `[B, T]`: how much of them `episodes.values` explain
    logprob_gap_mean     from rescored `logprobs` `[B, T]`: their distance from the sampled ones,
    logprob_gap_max      which before any update should be rounding error
    """
    report = {"truncated": float(episodes.truncated.sum()) / max(len(episodes), 1)}
    mask = episodes.mask if keep is None else episodes.mask & (keep != 0)[:, None]
    if scores is not None:
        differs = grpo(scores, episodes.groups, keep=keep) != 0
        groups = episodes.groups if keep is None else episodes.groups[keep != 0]
        total, varied = len(groups.unique()), len(episodes.groups[differs].unique())
        report["constant_groups"] = (total - varied) / max(total, 1)
    if returns is not None:
        if episodes.values is None:
            raise ValueError("explained variance needs episodes with values")
        report["explained_variance"] = float(explained_variance(episodes.values, returns, mask))
    if logprobs is not None:
        if episodes.logprobs is None:
            raise ValueError("the log-prob gap needs episodes with sampled log-probs")
        checks.check_like("episodes.mask", mask, logprobs=logprobs)
        gaps = (logprobs.detach() - episodes.logprobs)[mask].abs()
        report["logprob_gap_mean"] = float(gaps.sum()) / max(len(gaps), 1)
        report["logprob_gap_max"] = float(gaps.max()) if len(gaps) else 0.0
    return report
