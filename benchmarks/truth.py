"""Tasks on real models, and their true advantages from many plain continuations of each prefix.

A truth takes minutes, so it is kept in build/truth. Methods are tuned on the "tuning" prompts and
reported on the others.
"""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lmcredit as lc

FOLDER = Path(os.environ.get("TRUTH_FOLDER", "build/truth"))
SUMS = [(46, 37), (29, 54), (18, 67), (35, 26), (49, 23), (17, 39)]
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Task(NamedTuple):
    model: str
    prompts: list[Any]
    per_prompt: int
    max_new_tokens: int
    temperature: float
    reward: Callable[[], Callable[..., Any]]
    samples: int = 32  # continuations of each prefix
    answers: list[int] | None = None


def correct(completions: list[Any], answer: list[int], **_: Any) -> list[bool]:
    """Whether the last number in the reply is the answer."""
    texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
    return [
        re.findall(r"\d+", text)[-1:] == [str(n)] for text, n in zip(texts, answer, strict=True)
    ]


def sentiment(prompts: str, per_prompt: int) -> Task:
    return Task(
        "distilbert/distilgpt2",
        prompts.split("|"),
        per_prompt,
        16,
        1.0,
        lambda: lc.classifier_reward(SST2),
    )


TASKS = {
    "sentiment tuning": sentiment(
        "The film was|Dinner was|I think this album is|Our trip to the coast was|The new update is"
        "|Her first novel is|The service here is|This show has",
        3,
    ),
    "sentiment": sentiment(
        "I thought the movie was|The food at this restaurant is|Overall, this book is a"
        "|My new phone is|The concert last night was a"
        "|Honestly, the hotel was|This game has a|We had a",
        4,
    ),
    "arithmetic": Task(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [[{"role": "user", "content": f"Calculate {a} + {b}. Be brief."}] for a, b in SUMS],
        per_prompt=2,
        max_new_tokens=20,
        temperature=0.7,
        reward=lambda: correct,
        samples=128,
        answers=[a + b for a, b in SUMS],
    ),
}


class Truth(NamedTuple):
    episodes: lc.Episodes
    advantages: Tensor  # [B, T]
    variance: Tensor  # [B, T], of those estimates

    def squared_error(self, estimate: Tensor) -> Tensor:
        """Each row's sum of (Â − A)², less the truth's own noise. Â may repeat the batch."""
        errors = (estimate.view(-1, *self.advantages.shape) - self.advantages).square().mean(0)
        return (errors - self.variance).where(self.episodes.mask, 0).sum(1)

    def r2(self, estimate: Tensor) -> tuple[float, float]:
        """1 − mean (Â − A)² / mean A², and its standard error over rows."""
        missed, total = self.squared_error(estimate), self.squared_error(0 * self.advantages)
        ratio = missed.sum() / total.sum()
        error = (missed - ratio * total).std() * len(total) ** 0.5 / total.sum()
        return 1 - float(ratio), float(error)


def load(name: str, model: lc.ActorCritic, reward: Callable[..., Any] | None = None) -> Truth:
    """A task's episodes and their true advantages, under its own reward or another."""
    task, saved = TASKS[name], continuations(name, model)
    episodes = _episodes(task, model, saved["prompts"], saved["completions"], saved["answers"])
    outcomes = saved["outcomes"]
    if reward is not None:
        outcomes = [
            [_score(task, model, reward, saved, row, whole) for whole in prefixes]
            for row, prefixes in enumerate(saved["continuations"])
        ]
    scores = saved["scores"] if reward is None else _paid(episodes, reward)
    values, noise = torch.zeros(2, len(episodes), episodes.mask.shape[1] + 1)
    for row, samples in enumerate(map(torch.tensor, outcomes)):
        values[row, : len(samples)], values[row, len(samples) :] = samples.mean(1), scores[row]
        noise[row, : len(samples)] = samples.var(1) / task.samples
    return Truth(episodes, values.diff(), noise[:, 1:] + noise[:, :-1])


def continuations(name: str, model: lc.ActorCritic) -> dict[str, Any]:
    task, path = TASKS[name], FOLDER / f"{name}.json"
    if path.exists():
        return json.loads(path.read_text())
    reward, limit = task.reward(), task.max_new_tokens
    drawn = model.sample(task.prompts, limit, task.per_prompt, task.temperature, seed=0)
    answers = [n for n in task.answers or [0] * len(task.prompts) for _ in range(task.per_prompt)]
    saved = {"prompts": drawn.prompt_ids, "completions": drawn.completion_ids, "answers": answers}
    whole: list[list[list[list[int]]]] = [[] for _ in answers]
    for t in range(drawn.mask.shape[1]):
        rows = drawn.mask[:, t].nonzero()[:, 0].tolist()
        prefixes = [saved["prompts"][row] + saved["completions"][row][:t] for row in rows]
        tails = iter(
            model.sample(
                prefixes, limit - t, task.samples, task.temperature, seed=t + 1, progress=False
            ).completion_ids
        )
        for row in rows:
            whole[row].append(
                [saved["completions"][row][:t] + next(tails) for _ in range(task.samples)]
            )
    saved["continuations"] = whole
    saved["outcomes"] = [
        [_score(task, model, reward, saved, row, texts) for texts in prefixes]
        for row, prefixes in enumerate(whole)
    ]
    saved["scores"] = _paid(
        _episodes(task, model, saved["prompts"], saved["completions"], answers), reward
    )
    FOLDER.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(saved))
    return saved


def _episodes(
    task: Task, model: lc.ActorCritic, prompts: Any, completions: Any, answers: Any
) -> lc.Episodes:
    stops = model.stop_ids()
    return lc.Episodes.from_ids(
        prompts,
        completions,
        model.tokenizer,
        truncated=[ids[-1] not in stops for ids in completions],
        temperature=task.temperature,
        columns={"answer": answers},
    )


def _score(
    task: Task, model: lc.ActorCritic, reward: Any, saved: Any, row: int, completions: Any
) -> list[float]:
    prompts, answers = ([saved[key][row]] * len(completions) for key in ("prompts", "answers"))
    return _paid(_episodes(task, model, prompts, completions, answers), reward)


def _paid(episodes: lc.Episodes, reward: Any) -> list[float]:
    return lc.token_rewards(episodes, reward, on_truncation="end").scores.tolist()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        continuations(name, lc.ActorCritic.from_pretrained(TASKS[name].model, value_head=None))
