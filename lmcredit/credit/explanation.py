"""Which token earned the reward? Fork where the model could have chosen otherwise, and see."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lmcredit.credit.attribution import Credit, Trail
from lmcredit.credit.critic import Critic
from lmcredit.credit.forks import Forker, World
from lmcredit.credit.study import Study
from lmcredit.episodes.record import Episodes
from lmcredit.episodes.rewards import Reward
from lmcredit.estimators import checks

MAX_BUDGET = 10**7
_TOKENS_TOGETHER = 2**16  # the budgets of the rows that are worked on at once


@torch.no_grad()
def explain(
    model: Any,
    episodes: Episodes,
    reward: Reward | None,
    *,
    max_new_tokens: int,
    on_truncation: str,
    budget: int = 2000,
    stop_token_ids: Iterable[int] | None = None,
    critic: Critic | None = None,
    seed: int | None = None,
    environment: Callable[..., Any] | None = None,
    max_turns: int | None = None,
    tools: Sequence[Any] | None = None,
    progress: bool = True,
) -> Credit:
    """Each token's advantage, A[t] = V[t+1] − V[t], with its standard error.

    V is the expected score of the text so far under `model`, an `ActorCritic` or a `Server`. With
    p[t] the chance of the token taken, and W[t] the mean score of forks that start with another,

        V[t] = p[t]·V[t+1] + (1 − p[t])·W[t]

    so a token that the model was sure of gets no credit, and costs nothing. At most `budget` tokens
    are sampled for each episode, under the episodes' own settings; `max_new_tokens` is their limit.
    Where a finished text lacks its stop token, its last token's credit includes stopping.
    A trusted `critic` gives a first guess, which the forks correct. With one, the budget may be 0.

    For episodes from `interact`, `environment` makes a fresh environment, and is given those that
    it accepts of `row` and the row's columns. Its rewards add to `reward`'s, which may be None.
    """
    checks.check_number("budget", budget, 0, MAX_BUDGET)
    if (environment is None) != (max_turns is None):
        raise ValueError("give environment and max_turns together: the episodes' own")
    if episodes.sampling.top_k == 1:
        raise ValueError(
            "greedy episodes had no alternatives, so no token made a difference; sample them"
        )
    if critic is not None and critic.gamma != 1:
        raise ValueError(
            f"explain needs a critic of the undiscounted score, not gamma={critic.gamma}"
        )
    has_head = getattr(getattr(model, "value_head", None), "trained", False)
    forker = Forker(
        model,
        episodes,
        reward,
        max_new_tokens=max_new_tokens,
        on_truncation=on_truncation,
        stop_token_ids=stop_token_ids,
        seed=seed,
        evaluate=critic.evaluate if critic else model.evaluate if has_head else None,
        world=None if environment is None else World(environment, max_turns or 0, tools),
    )
    _require_own_limits(forker)
    unseen_stops = forker.restore_stops()
    longest = max(episodes.mask.sum(1).tolist(), default=0)
    if critic is None and budget < max(longest, 1):
        raise ValueError(
            f"a budget of {budget} tokens is too small to say anything: the longest episode has"
            f" {longest}, and a fork from its start needs as many. Try {max(50 * longest, 100)}"
        )

    trusted = critic if critic is not None and critic.quality.trusted else None
    together = max(1, _TOKENS_TOGETHER // max(int(budget), 4 * longest, 1))
    total, found = int(budget) * len(episodes), []
    with tqdm(
        total=total, desc="forking", unit="token", leave=False, delay=1, disable=not progress
    ) as bar:
        study = Study(forker, int(budget), trusted, bar.update)
        for start in range(0, len(episodes), together):
            found += study.run(range(start, min(start + together, len(episodes))))
    if len(episodes) and not any(len(trail.errors) for trail, _ in found):
        raise ValueError(
            f"no episode has a score to explain: with on_truncation={on_truncation!r}, each was cut"
            " off, scored None or empty"
        )
    for row in unseen_stops:
        found[row] = found[row][0].with_last_two_joined(), found[row][1]
    note = (
        ""
        if critic is None
        else f"Critic: {critic.quality}" + (" It was not used." * (not trusted))
    )
    return _as_credit(episodes, found, note)


def _require_own_limits(forker: Forker) -> None:
    """Forks that end by other rules than the episodes did would measure another task."""
    limit, cut = forker.max_new_tokens, forker.episodes.truncated.tolist()
    for row, turns in enumerate(forker.turns):
        if any(len(turn.ids) > limit for turn in turns):
            raise ValueError(
                f"row {row} wrote more than max_new_tokens={limit}; give the episodes' own limit"
            )
        if forker.world or not turns:
            continue
        context = turns[0].context
        if len(context) + limit > forker.model.context_length:
            raise ValueError(
                f"row {row} has a prompt of {len(context)} tokens and max_new_tokens is {limit},"
                f" past the model's context of {forker.model.context_length}"
            )
    lengths = [
        len(turns[0].ids)
        for turns, is_cut in zip(forker.turns, cut, strict=True)
        if turns and is_cut
    ]
    if forker.on_truncation == "end" and not forker.world and max(lengths, default=limit) < limit:
        raise ValueError(
            f"the episodes were cut off at {max(lengths)} tokens, and max_new_tokens is {limit};"
            " give their own limit"
        )


def _as_credit(episodes: Episodes, found: list[tuple[Trail, int]], note: str) -> Credit:
    trails = [trail for trail, _ in found]
    scores = torch.tensor(
        [float(trail.values[-1]) for trail in trails], device=episodes.mask.device
    )
    mask = episodes.mask & ~scores.isnan()[:, None]

    def spread(rows: Iterable[np.ndarray]) -> Tensor:
        flat = torch.from_numpy(np.concatenate([np.zeros(0), *rows])).to(scores)
        return scores.new_zeros(mask.shape).masked_scatter(mask, flat)

    return Credit(
        episodes,
        advantages=spread(np.diff(trail.values) for trail in trails),
        errors=spread(trail.errors for trail in trails),
        values=spread(trail.values[:-1] for trail in trails),
        mask=mask,
        scores=scores,
        sampled_tokens=episodes.lengths.new_tensor([tokens for _, tokens in found]),
        note=note,
        trails=trails,
    )
