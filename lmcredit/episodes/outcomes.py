"""From each episode's score to token rewards, with one decision about text that was cut off."""

from typing import Any, NamedTuple

from torch import Tensor

from lmcredit.backends.layout import result_dtype
from lmcredit.episodes.record import Episodes
from lmcredit.episodes.rewards import Reward, Scores, as_scores, call_reward
from lmcredit.estimators import checks
from lmcredit.estimators.contract import require_valid_steps
from lmcredit.estimators.rewards import place_scores

TRUNCATION_CHOICES = ("bootstrap", "end", "drop")


class TokenRewards(NamedTuple):
    """An estimator's input:  `gae(paid.rewards, values, paid.mask, **paid.ending)`."""

    rewards: Tensor  # [B, T]
    mask: Tensor  # [B, T]; rows that were dropped or have no score have no actions
    truncated: Tensor | bool  # [B]
    bootstrap: Tensor | None  # [B]
    scores: Tensor  # [B]; 0 where a row was not scored
    scored: Tensor  # [B]; pass it to `grpo` as `keep`

    @property
    def ending(self) -> dict[str, Any]:
        return {"truncated": self.truncated, "bootstrap": self.bootstrap}


def token_rewards(
    episodes: Episodes, scores: Scores | Reward, *, on_truncation: str, earned: Tensor | None = None
) -> TokenRewards:
    """Pay each episode's score at its last action.

    `scores` is `[B]`, with None or NaN for a row that has none, or a reward function, which is
    given every row. A row with no score or no action is left out, and moves no baseline. A score
    and a bootstrap would count a cut row's outcome twice, so `on_truncation` says which it gets:

        bootstrap   the limit is only a sampling budget: no score; the critic values the rest
        end         the limit is part of the task: the text is scored and the episode is over
        drop        cut rows are left out, which favours whatever finishes early

    A `[B, T]` tensor, as `earned` or in place of `scores`, holds rewards earned on the way, as from
    `interact`. They say nothing of what was to come, so a bootstrapped row keeps them.
    """
    checks.check_choice("on_truncation", on_truncation, TRUNCATION_CHOICES)
    if on_truncation == "bootstrap" and episodes.bootstrap is None:
        raise ValueError(
            "on_truncation='bootstrap' needs a critic, and these episodes have no values. Sample or"
            " rescore them with a model that has a value head, or choose 'end' or 'drop'"
        )
    if isinstance(scores, Tensor) and scores.ndim == 2:
        if earned is not None:
            raise ValueError("with earned given, scores must be one for each row, [B]")
        checks.check_like("episodes.mask", episodes.mask, scores=scores)
        earned, scores = scores, scores.new_zeros(len(scores))
    over = is_over(episodes.truncated, on_truncation)
    if len(episodes) and not over.any() and (earned is None or on_truncation != "bootstrap"):
        raise ValueError(
            f"all {len(episodes)} episodes were cut off, so with on_truncation={on_truncation!r}"
            " none has any reward. Raise max_new_tokens, add stop tokens, or choose 'end'"
        )
    if callable(scores):
        given = call_reward(scores, episodes, over & episodes.mask.any(1))
    else:
        given = as_scores(scores, len(episodes), "scores").to(over.device)
    return settle(episodes, given, earned, on_truncation)


def is_over(truncated: Tensor, on_truncation: str) -> Tensor:
    """`[B]`: the rows whose score counts, since nothing more was to come."""
    return ~truncated | (on_truncation == "end")


def settle(
    episodes: Episodes, scores: Tensor, earned: Tensor | None, on_truncation: str
) -> TokenRewards:
    """`token_rewards` for any part of a batch, even one whose rows were all cut off."""
    over = is_over(episodes.truncated, on_truncation)
    scored = over & episodes.mask.any(1) & ~scores.isnan()
    bootstrapped = ~over & (on_truncation == "bootstrap")
    mask = episodes.mask & (scored | bootstrapped)[:, None]
    paid = scores.where(scored, 0)
    rewards = place_scores(paid, mask)
    if earned is not None:
        checks.check_like("episodes.mask", mask, earned=earned)
        require_valid_steps(episodes.mask, None, rewards=earned)
        rewards = rewards + earned.detach().to(result_dtype(earned)).where(mask, 0)
        paid = rewards.sum(1).where(scored, 0)
    if on_truncation == "bootstrap":
        return TokenRewards(rewards, mask, episodes.truncated, episodes.bootstrap, paid, scored)
    return TokenRewards(rewards, mask, False, None, paid, scored)
