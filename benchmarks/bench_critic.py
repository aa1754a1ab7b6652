"""How true a critic's token credit is, and whether it knows.

python -m benchmarks.bench_critic                      # four fits on a model small enough to sum
python -m benchmarks.bench_critic --seeds 5            # twenty
python -m benchmarks.bench_critic --sentiment 256      # distilgpt2; the truth takes minutes
python -m benchmarks.bench_critic --sums 2000          # a verifier
"""

import argparse
import hashlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

import lmcredit as lc
from benchmarks import enumerable, sums, truth
from benchmarks.timing import print_table

LIMIT, PROMPTS = 6, [[1], [2, 3]]
PRAISE = re.compile(
    r"\b(amazing|awesome|beautiful|best|brilliant|delicious|excellent|fantastic|fun|good|great|love"
    r"|nice|perfect|pleasant|wonderful)\b",
    re.IGNORECASE,
)
# Each gives a text's mean score, and has this much noise added.
REWARDS: dict[str, tuple[Callable[[str], float], float]] = {
    "holds 'ab'": (lambda text: float("ab" in text), 0.0),
    "count of a, less b": (lambda text: text.count("a") - text.count("b"), 0.0),
    "a hash of the text": (lambda text: hashlib.sha256(text.encode()).digest()[0], 0.0),
    "count of a, drowned in noise": (lambda text: text.count("a"), 100.0),
}


def audit(seed: int, mean: Callable[[str], float], noise: float) -> tuple[Any, float]:
    """What a critic from 2,000 scores says of itself, and its R² against exact advantages."""
    model = enumerable.letter_model(seed, 0.4)
    episodes = model.sample(PROMPTS, LIMIT, 1000, batch_size=2000, progress=False)
    scores = torch.tensor([float(mean(text)) for text in episodes.texts])
    scores += noise * torch.randn(len(scores))
    critic = lc.fit_critic(model, episodes, scores, on_truncation="end", progress=False)
    missed = total = 0.0
    for prompt in PROMPTS:
        fresh = model.sample([prompt], LIMIT, 500, batch_size=500, progress=False)
        values = enumerable.exact_values(model, prompt, LIMIT, lambda texts: [*map(mean, texts)])
        true = enumerable.exact_advantages(values, fresh)
        missed += float((critic.predict(fresh).advantages - true).square().sum())
        total += float(true.square().sum())
    return critic.quality, 1 - missed / total


def audits(seeds: range) -> Iterator[list[Any]]:
    for seed in seeds:
        for name, reward in REWARDS.items():
            said, true = audit(seed, *reward)
            stated = f"{said.advantage_r2:.3f} ± {said.advantage_r2_error:.3f}"
            yield [seed, name, stated, f"{true:.3f}", said.trusted]


def praise(texts: list[str]) -> list[float]:
    return [float(bool(PRAISE.search(text))) for text in texts]


def signed(classifier: Callable[..., Any]) -> Callable[[list[str]], list[float]]:
    """The classifier's logit, as a reward model with one output would give it."""
    return lambda texts: [math.log(p / (1 - p)) for p in classifier(texts)]


def judged(
    model: lc.ActorCritic,
    critic: lc.Critic,
    known: truth.Truth,
    reward: Any,
    limit: int,
    budget: int = 0,
) -> list[str]:
    """The R² of the critic's plain TD errors, of its own credit, and of `explain` with it."""
    episodes = critic.evaluate(known.episodes)
    paid = lc.token_rewards(episodes, reward, on_truncation="end")
    assert episodes.values is not None
    settings = {"max_new_tokens": limit, "on_truncation": "end", "budget": budget, "critic": critic}
    estimates = [
        lc.gae(paid.rewards, episodes.values, paid.mask, 0.0, truncated=False).advantages,
        critic.predict(episodes).advantages,
        lc.explain(model, known.episodes, reward, **settings).advantages,
    ]
    return ["{:.2f} ± {:.2f}".format(*known.r2(estimate)) for estimate in estimates]


def sentiment(count: int, others: bool) -> Iterator[list[Any]]:
    task = truth.TASKS["sentiment"]
    model, classifier = lc.ActorCritic.from_pretrained(task.model, value_head=None), task.reward()
    episodes = model.sample(task.prompts, 16, count // len(task.prompts), seed=1100)
    rewards = [("SST-2", classifier), ("praise", praise), ("logit", signed(classifier))]
    for name, reward in rewards if others else rewards[:1]:
        critic = lc.fit_critic(model, episodes, reward, on_truncation="end", seed=0)
        for prompts, saved in ("same", "sentiment"), ("unseen", "sentiment tuning"):
            known = truth.load(saved, model, None if reward is classifier else reward)
            yield [
                f"{name}, {prompts} prompts",
                *judged(model, critic, known, reward, 16),
                critic.quality,
            ]
        if not others:
            forked = judged(model, critic, truth.load("sentiment", model), reward, 16, 1100)
            yield [f"{name}, same prompts, 1,100 tokens of forks", *forked, critic.quality]


def verifier(count: int) -> Iterator[list[Any]]:
    model = sums.load()
    torch.manual_seed(1)
    episodes = model.sample(sums.prompts(count // 8), sums.TOKENS, 8)
    critic = lc.fit_critic(model, episodes, sums.correct, on_truncation="end")
    known = sums.true_advantages(model, 32)
    yield [
        "sums, unseen prompts",
        *judged(model, critic, known, sums.correct, sums.TOKENS),
        critic.quality,
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--sentiment", type=int, metavar="EPISODES")
    parser.add_argument("--other-rewards", action="store_true", help="in place of the forks")
    parser.add_argument("--sums", type=int, metavar="EPISODES")
    options = parser.parse_args()
    if options.sentiment or options.sums:
        print_table(
            "Advantage R²",
            ["", "TD errors", "predict", "explain", "The critic says"],
            sentiment(options.sentiment, options.other_rewards)
            if options.sentiment
            else verifier(options.sums),
        )
    else:
        print_table(
            "Stated and true advantage R², from 2,000 episodes",
            ["Seed", "Reward", "Stated", "True", "Trusted"],
            audits(range(6, 6 + options.seeds)),
        )
