"""From each episode's score to token rewards, with one decision about text that was cut off."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmcredit.backends.layout import result_dtype
from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks
from lmcredit.estimators.contract import require_valid_steps
from lmcredit.estimators.rewards import place_scores

Scores = Sequence[float] | Tensor
TRUNCATION_CHOICES = ("bootstrap", "end", "drop")


class TokenRewards(NamedTuple):
    """An estimator's input:  `gae(paid.rewards, values, paid.mask, **paid.ending)`."""

    rewards: Tensor  # [B, T]
    mask: Tensor  # [B, T]; dropped rows have no actions
    truncated: Tensor | bool  # [B]
    bootstrap: Tensor | None  # [B]
    scores: Tensor  # [B]; 0 where a row was not scored
    scored: Tensor  # [B]; pass it to `grpo` as `keep`

    @property
    def ending(self) -> dict[str, Any]:
        return {"truncated": self.truncated, "bootstrap": self.bootstrap}


def token_rewards(
    episodes: Episodes, scores: Scores | Callable[[list[str]], Scores], *, on_truncation: str
) -> TokenRewards:
    """Pay each episode's score at its last action.

    `scores` is `[B]`, or a function from completion texts to floats, which sees only the rows that
    count. A score and a bootstrap would count a cut row's outcome twice, so `on_truncation` says
    which it gets:

        bootstrap   the limit is only a sampling budget: no score; the critic values the rest
        end         the limit is part of the task: the text is scored and the episode is over
        drop        cut rows are left out, which favours whatever finishes early

    A `[B, T]` tensor holds rewards earned on the way, as from `interact`. They say nothing of what
    was to come, so a bootstrapped row keeps them.
    """
    checks.check_choice("on_truncation", on_truncation, TRUNCATION_CHOICES)
    if on_truncation == "bootstrap" and episodes.bootstrap is None:
        raise ValueError(
            "on_truncation='bootstrap' needs a critic, and these episodes have no values. Sample or"
            " rescore them with a model that has a value head, or choose 'end' or 'drop'"
        )
    scored = ~episodes.truncated | (on_truncation == "end")
    mask = episodes.mask & scored[:, None] if on_truncation == "drop" else episodes.mask
    per_token = isinstance(scores, Tensor) and scores.ndim == 2
    if len(episodes) and not scored.any() and not (per_token and on_truncation == "bootstrap"):
        raise ValueError(
            f"all {len(episodes)} episodes were cut off, so with on_truncation={on_truncation!r}"
            " none has any reward. Raise max_new_tokens, add stop tokens, or choose 'end'"
        )
    if isinstance(scores, Tensor) and per_token:
        checks.check_like("episodes.mask", mask, scores=scores)
        require_valid_steps(episodes.mask, None, rewards=scores)
        rewards = scores.detach().to(result_dtype(scores)).where(mask, 0)
        paid = rewards.sum(1).where(scored, 0)
    else:
        if callable(scores):
            given = _numbers(scores(episodes[scored].texts), int(scored.sum()), scored.device)
            paid = given.new_zeros(len(episodes)).masked_scatter(scored, given)
        else:
            paid = _numbers(scores, len(episodes), scored.device).where(scored, 0)
        rewards = place_scores(paid, mask)
    if on_truncation == "bootstrap":
        return TokenRewards(rewards, mask, episodes.truncated, episodes.bootstrap, paid, scored)
    return TokenRewards(rewards, mask, False, None, paid, scored)


def _numbers(scores: Scores, count: int, device: torch.device) -> Tensor:
    numbers = torch.as_tensor(scores, dtype=result_dtype(scores), device=device).detach()
    if numbers.shape != (count,):
        raise ValueError(
            f"scores has shape {list(numbers.shape)}; it needs one per text: [{count}]"
        )
    return numbers
