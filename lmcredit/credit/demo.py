"""The demo's task: finish a sentence, and earn 1 if it holds a praise word."""

import re
from typing import Any

import torch
from torch import Tensor

from lmcredit.credit.fitting import Fit, fit_value_head
from lmcredit.credit.page import Page, credit_page
from lmcredit.episodes.outcomes import TokenRewards, token_rewards
from lmcredit.episodes.record import Episodes
from lmcredit.estimators.returns import gae
from lmcredit.model.actor_critic import ActorCritic

PROMPTS = [
    "I thought the movie was",
    "The food at this restaurant is",
    "Overall, this book is a",
    "My new phone is",
    "The concert last night was a",
    "Honestly, the hotel was",
    "This game has a",
    "We had a",
]
PRAISE = re.compile(
    r"\b(amazing|awesome|beautiful|best|brilliant|delicious|excellent|fantastic|fun|good|great|love"
    r"|nice|perfect|pleasant|wonderful)\b",
    re.IGNORECASE,
)


def praise(texts: list[str]) -> list[float]:
    return [float(bool(PRAISE.search(text))) for text in texts]


def sentence_ends(tokenizer: Any) -> list[int]:
    """Every token that ends a sentence or a line."""
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [token for token, piece in enumerate(pieces) if re.search(r"[.!?\n]", piece)]


def sample_sentences(model: ActorCritic, count: int, max_new_tokens: int, seed: int) -> Episodes:
    each = -(-count // len(PROMPTS))
    return model.sample(PROMPTS, max_new_tokens, each, 0.7, sentence_ends(model.tokenizer), seed)


def fit_and_test(
    model: ActorCritic, kind: str, episodes: Episodes, paid: TokenRewards, seed: int
) -> tuple[Fit, Episodes]:
    """Fit a new head of this kind; also return the held-out episodes with its values."""
    model.value_head = model.new_head(kind)
    fit = fit_value_head(model, episodes, paid, held_out=0.2, seed=seed)
    return fit, model.rescore(episodes[fit.held_out])


def advantages(episodes: Episodes, lam: float) -> Tensor:
    paid = token_rewards(episodes, praise, on_truncation="bootstrap")
    assert episodes.values is not None
    return gae(paid.rewards, episodes.values, paid.mask, lam, **paid.ending).advantages


def praise_on_top(episodes: Episodes) -> list[bool]:
    """For each rewarded episode: is the token with the largest λ=0 advantage in a praise word?"""
    best = advantages(episodes, 0.0).masked_fill(~episodes.mask, -torch.inf).argmax(1).tolist()
    hits = []
    for pieces, top, cut in zip(episodes.tokens, best, episodes.truncated, strict=True):
        start, end = len("".join(pieces[:top])), len("".join(pieces[: top + 1]))
        words = list(PRAISE.finditer("".join(pieces)))
        if words and not cut:
            hits.append(any(word.start() < end and start < word.end() for word in words))
    return hits


def showcase(episodes: Episodes) -> Page:
    """Three rewarded episodes, two that were not and one that was cut, drawn without looking."""
    paid = token_rewards(episodes, praise, on_truncation="bootstrap")
    kinds = [(paid.scores > 0, 3), (paid.scored & (paid.scores == 0), 2), (~paid.scored, 1)]
    order = torch.randperm(len(episodes), generator=torch.Generator().manual_seed(0)).to(
        paid.scored.device
    )
    rows = torch.cat([order[kind[order]][:count] for kind, count in kinds])
    lines = {"λ = 0": 0.0, "λ = 0.7": 0.7, "Monte Carlo": 1.0}
    return credit_page(
        episodes[rows],
        {label: advantages(episodes, lam)[rows] for label, lam in lines.items()},
        paid.scores.where(paid.scored, torch.nan)[rows],
        note="A finished sentence earns 1 if it holds a praise word."
        " The critic is not told the words.",
    )
