"""How true a critic's token credit is, and whether it knows.

python -m benchmarks.bench_critic                      # four fits on a model small enough to sum
python -m benchmarks.bench_critic --seeds 5            # twenty
python -m benchmarks.bench_critic --sentiment 256      # distilgpt2; needs benchmarks.truth
python -m benchmarks.bench_critic --sums 2000          # a verifier
"""

import argparse
import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import lmcredit as lc
from benchmarks import sums, truth
from benchmarks.timing import print_table
from lmcredit.credit.demo import praise

LIMIT, PROMPTS = 6, [[0], [1], [2, 0], [1, 2]]


def chance(text: str) -> float:
    """A number in [0, 1) that no part of the text foretells."""
    return zlib.adler32(str(zlib.crc32(text.encode())).encode()) % 101 / 101


# Each gives a text's mean score, and has this much noise added.
REWARDS: dict[str, tuple[Callable[[str], float], float]] = {
    "holds 'a b'": (lambda text: "a b" in text, 0.0),
    "count of a, noisy": (lambda text: text.count("a") - 3, 2.0),
    "a hash of the text": (chance, 0.0),
    "count of a, drowned": (lambda text: text.count("a"), 30.0),
}


def all_episodes(model: lc.ActorCritic) -> lc.Episodes:
    starts = (start for n in range(LIMIT + 1) for start in itertools.product(range(3), repeat=n))
    prompts, ids = zip(*itertools.product(PROMPTS, ([*s, 3][:LIMIT] for s in starts)), strict=True)
    cut = [row[-1] != 3 for row in ids]
    return model.rescore(lc.Episodes.from_ids(prompts, ids, model.tokenizer, truncated=cut), 1024)


def exact_advantages(leaves: lc.Episodes, chances: Tensor, scores: list[float]) -> Tensor:
    rows = zip(leaves.prompt_ids, leaves.completion_ids, strict=True)
    keys = [[(*prompt, -1, *ids[:t]) for t in range(LIMIT + 1)] for prompt, ids in rows]
    mass: dict[Any, float] = defaultdict(float)
    earned: dict[Any, float] = defaultdict(float)
    for row, p, score in zip(keys, chances.tolist(), scores, strict=True):
        for key in set(row):
            mass[key] += p
            earned[key] += p * score
    return torch.tensor([[earned[key] / mass[key] for key in row] for row in keys]).diff()


def audits(seed: int, count: int) -> Iterator[tuple[str, Any, float]]:
    """(reward, what the critic says of itself, its true R²) on a random model of three words."""
    torch.manual_seed(seed)
    model = sums.word_model(["a", "b", "c", "<end>"], 16, 16, initializer_range=0.15)
    leaves = all_episodes(model)
    assert leaves.logprobs is not None
    chances = leaves.logprobs.sum(1).exp()
    for name, (mean, noise) in REWARDS.items():
        episodes = model.sample(PROMPTS, LIMIT, count // len(PROMPTS), progress=False)
        scores = torch.tensor([float(mean(text)) for text in episodes.texts])
        scores += noise * torch.randn(len(scores))
        critic = lc.fit_critic(model, episodes, scores, on_truncation="end", progress=False)
        true = exact_advantages(leaves, chances, [mean(text) for text in leaves.texts])
        errors = critic.predict(leaves).advantages - true
        missed, total = (x.square().sum(1) @ chances for x in (errors, true))
        yield name, critic.quality, float(1 - missed / total)


def signed(classifier: Callable[..., Any]) -> Callable[[list[str]], list[float]]:
    """The classifier's logit, as a reward model with one output would give it."""
    return lambda texts: [math.log(p / (1 - p)) for p in classifier(texts)]


def judged(
    model: lc.ActorCritic, critic: lc.Critic, known: truth.Truth, reward: Any, limit: int
) -> list[str]:
    """The R² of the critic's plain TD errors, of its own credit, and of `explain` with it."""
    episodes = critic.evaluate(known.episodes)
    paid = lc.token_rewards(episodes, reward, on_truncation="end")
    assert episodes.values is not None
    settings = {"max_new_tokens": limit, "on_truncation": "end", "budget": 0, "critic": critic}
    estimates = [
        lc.gae(paid.rewards, episodes.values, paid.mask, 0.0, truncated=False).advantages,
        critic.predict(episodes).advantages,
        lc.explain(model, known.episodes, reward, **settings).advantages,
    ]
    return ["{:.2f} ± {:.2f}".format(*known.r2(estimate)) for estimate in estimates]


def sentiment(count: int) -> Iterator[list[Any]]:
    task = truth.TASKS["sentiment"]
    model, classifier = lc.ActorCritic.from_pretrained(task.model, value_head=None), task.reward()
    episodes = model.sample(task.prompts, 16, count // len(task.prompts), seed=1100)
    for name, reward in ("SST-2", classifier), ("praise", praise), ("logit", signed(classifier)):
        critic = lc.fit_critic(model, episodes, reward, on_truncation="end", seed=0)
        for prompts, saved in ("same", "sentiment"), ("unseen", "sentiment tuning"):
            known = truth.load(saved, model, None if reward is classifier else reward)
            yield [
                f"{name}, {prompts} prompts",
                *judged(model, critic, known, reward, 16),
                critic.quality,
            ]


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
    parser.add_argument("--sums", type=int, metavar="EPISODES")
    options = parser.parse_args()
    if options.sentiment or options.sums:
        print_table(
            "Advantage R²",
            ["", "TD errors", "predict", "explain, no budget", "The critic says"],
            sentiment(options.sentiment) if options.sentiment else verifier(options.sums),
        )
    else:
        print_table(
            "Stated and true advantage R², from 2,000 episodes",
            ["Seed", "Reward", "Stated", "True", "Trusted"],
            (
                [
                    seed,
                    name,
                    f"{q.advantage_r2:.2f} ± {q.advantage_r2_error:.2f}",
                    f"{true:.2f}",
                    q.trusted,
                ]
                for seed in range(1, options.seeds + 1)
                for name, q, true in audits(seed, 2000)
            ),
        )
