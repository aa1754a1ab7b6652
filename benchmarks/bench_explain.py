"""`explain` against the truth, beside `sampled_values` at equal sampled tokens.

Arguments pick among: tiny, planted, scale, sentiment, arithmetic. The last two need
`benchmarks.truth`.
"""

import random
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import lmcredit as lc
from benchmarks import truth
from benchmarks.enumerable import exact_advantages, exact_values, letter_model
from benchmarks.timing import print_table

REWARDS: dict[str, Callable[[str], float]] = {
    "holds 'ab' or 'dc'": lambda text: "ab" in text or "dc" in text,
    "number of c and d": lambda text: text.count("c") + text.count("d"),
    "sum is even": lambda text: sum(text.encode()) % 2 == 0,
    "a hash of the text": lambda text: zlib.crc32(text.encode()) / 2**32,
}
DEPTH = 8


def resampled(
    model: lc.ActorCritic, episodes: lc.Episodes, reward: Any, samples: int, **options: Any
) -> tuple[Tensor, int]:
    """The advantages from `sampled_values` at every token, and the tokens that it sampled."""
    segments, tokens, draw = episodes.mask.cumsum(1), [], model.sample_forks

    def counted(*arguments: Any, **named: Any) -> Any:
        drawn = draw(*arguments, **named)
        tokens.extend(map(len, drawn.completions))
        return drawn

    with mock.patch.object(model, "sample_forks", counted):
        valued = lc.sampled_values(model, episodes, reward, segments, samples=samples, **options)
    paid = lc.token_rewards(valued, reward, on_truncation="end")
    return lc.gae(paid.rewards, valued.values, paid.mask, 0.0, **paid.ending).advantages, sum(
        tokens
    )


def tiny_rows(seeds: range) -> Iterator[list[str]]:
    for name, score in REWARDS.items():

        def reward(texts: list[str], score: Any = score) -> list[float]:
            return [float(score(text)) for text in texts]

        cases = []
        for seed in seeds:
            model = letter_model(seed, 1.55)
            episodes = model.sample([[1]], DEPTH, 16, seed=seed)
            if episodes.lengths.float().mean() < DEPTH / 2:
                continue  # it stops at once, and leaves nothing to explain
            exact = exact_advantages(exact_values(model, [1], DEPTH, reward), episodes)
            cases.append((seed, model, episodes, exact))
        for samples in (2, 8, 32):
            parts, spent = [], torch.zeros(2)
            for seed, model, episodes, exact in cases:
                options: dict[str, Any] = {
                    "max_new_tokens": DEPTH,
                    "on_truncation": "end",
                    "seed": seed,
                }
                plain, tokens = resampled(model, episodes, reward, samples, **options)
                credit = lc.explain(
                    model, episodes, reward, budget=tokens // 16, progress=False, **options
                )
                columns = [
                    plain - exact,
                    credit.advantages - exact,
                    credit.errors,
                    episodes.logprobs.exp(),
                ]
                parts.append(torch.stack(columns)[:, episodes.mask])
                spent += torch.tensor([tokens, credit.sampled_tokens.sum()]) / (16 * len(cases))
            theirs, ours, errors, chances = torch.cat(parts, 1)
            yield [
                name,
                f"{chances.mean():.2f}",
                "{:.0f}, {:.0f}".format(*spent),
                f"{theirs.square().sum() / ours.square().sum():.0f}×",
                f"{(ours.abs() <= 2 * errors + 1e-6).float().mean():.0%}",
                f"{(errors.square().sum() / ours.square().sum()).sqrt():.2f}",
            ]


class Gate:
    """Three turns. Only the one numbered `deciding` counts: it must hold an a."""

    def __init__(self, deciding: int) -> None:
        self.deciding, self.said = deciding, list[str]()

    def step(self, text: str) -> tuple[str, float, bool]:
        self.said.append(text)
        over = len(self.said) == 3
        return "d", float(over and "a" in self.said[self.deciding]), over


def planted_rows() -> Iterator[list[str]]:
    options: dict[str, Any] = {"on_truncation": "end", "seed": 100, "progress": False}
    model, chance = letter_model(100, 0.3, ends=False), random.Random(100)
    episodes = model.sample([[1]], DEPTH, 100, seed=100)
    for name, draw in [("normal", chance.gauss), ("1 in 5", lambda: chance.random() < 0.2)]:
        credit = lc.explain(
            model,
            episodes,
            lambda texts, draw=draw: [draw() for _ in texts],
            max_new_tokens=DEPTH,
            budget=300,
            **options,
        )
        yield [
            f"Tokens coloured by pure noise ({name})",
            f"{credit.stands_out[credit.mask].float().mean():.1%}",
        ]

    deciding = [0, 1, 2] * 33
    rules: dict[str, Any] = {"max_turns": 3, "max_new_tokens": 40, "stop_token_ids": [3]}
    gates, columns = list(map(Gate, deciding)), {"deciding": deciding}
    played = lc.interact(model, ["a"] * len(gates), gates, columns=columns, seed=100, **rules)
    for budget in (600, 2000):
        credit = lc.explain(
            model, played.episodes, None, environment=Gate, budget=budget, **rules, **options
        )
        on_top = credit.sums("turn").advantages.abs().argmax(1) == torch.tensor(deciding)
        yield [f"The deciding turn is on top, from {budget} tokens", f"{on_top.float().mean():.0%}"]


def scale_rows() -> Iterator[list[str]]:
    import resource  # Unix only

    model = letter_model(100, 0.5, ends=False)
    for count, length, budget in [
        (300, 10, 100),
        (3000, 10, 100),
        (1, 100, 2000),
        (1, 1000, 20_000),
    ]:
        episodes, start = model.sample([[1]], length, count, seed=100), time.process_time()
        options: dict[str, Any] = {
            "max_new_tokens": length,
            "on_truncation": "end",
            "budget": budget,
        }
        lc.explain(
            model, episodes, lambda texts: [t.count("a") for t in texts], progress=False, **options
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        yield [
            f"{count}×{length}",
            f"{budget}",
            f"{time.process_time() - start:.1f}",
            f"{peak:.0f}",
        ]


def real_rows(
    name: str, budgets: list[int], samples: list[int], repeats: int
) -> Iterator[list[str]]:
    task = truth.TASKS[name]
    model = lc.ActorCritic.from_pretrained(task.model, value_head=None)
    known, reward = truth.load(name, model), task.reward()
    episodes = lc.Episodes.concat([known.episodes] * repeats)
    options: dict[str, Any] = {
        "max_new_tokens": task.max_new_tokens,
        "on_truncation": "end",
        "seed": 100,
    }

    def row(method: str, advantages: Tensor, tokens: float, seconds: float) -> list[str]:
        error = known.squared_error(advantages).sum() / known.episodes.mask.sum()
        each = [f"{tokens / len(episodes):.0f}", f"{seconds / len(episodes):.2f}"]
        return [method, *each, f"{error:.5f}", "{:.2f} ± {:.2f}".format(*known.r2(advantages))]

    for budget in budgets:
        start = time.process_time()
        credit = lc.explain(model, episodes, reward, budget=budget, progress=False, **options)
        yield row(
            "explain",
            credit.advantages,
            int(credit.sampled_tokens.sum()),
            time.process_time() - start,
        )
    for count in samples:
        start = time.process_time()
        advantages, tokens = resampled(model, episodes, reward, count, **options)
        yield row(
            f"sampled_values, {count} a token", advantages, tokens, time.process_time() - start
        )


if __name__ == "__main__":
    parts = sys.argv[1:] or ["tiny", "planted", "scale", "sentiment", "arithmetic"]
    if "tiny" in parts:
        header = [
            "Reward",
            "Mean p",
            "Tokens an episode: theirs, ours",
            "Less squared error",
            "Within 2 errors",
            "Stated ÷ real error",
        ]
        print_table("Tiny models, exact truth", header, tiny_rows(range(100, 108)))
    header = [
        "Method",
        "Tokens an episode",
        "CPU seconds an episode",
        "Squared error",
        "Advantage R²",
    ]
    if "planted" in parts:
        print_table("Planted answers", ["Check", "Share"], planted_rows())
    if "scale" in parts:
        print_table(
            "Scale", ["Episodes × tokens", "Budget", "CPU seconds", "Peak MiB"], scale_rows()
        )
    if "sentiment" in parts:
        print_table(
            "distilgpt2, sentiment", header, real_rows("sentiment", [1100, 300, 100], [1], 1)
        )
    if "arithmetic" in parts:
        print_table("SmolLM2, sums", header, real_rows("arithmetic", [400], [5, 34], 2))
