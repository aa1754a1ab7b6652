"""Calling a reward function, so that each completion arrives with its own prompt and columns."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from lmcredit.backends.layout import result_dtype
from lmcredit.episodes.record import REWARD_ARGUMENTS, Chat, Episodes

Scores: TypeAlias = Sequence[float | None] | Tensor
Reward: TypeAlias = Callable[..., Any]


def call_reward(
    reward: Reward,
    episodes: Episodes,
    needed: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Each row's score `[B]`; NaN where the function gave None.

    A function with one required parameter and no `**kwargs` gets the completions' texts. Any other
    is called as TRL calls it, with those that it accepts of `prompts`, `completions`,
    `completion_ids` and the columns, and gets chats as messages. It sees every row, so that a list
    of its own stays aligned, but only the scores of the rows `needed` `[B]` must be finite.
    """
    if not len(episodes):
        return torch.zeros(0, device=episodes.mask.device)
    names = reward_arguments(reward, episodes.columns)
    if names is None:
        result = reward(episodes.texts)
    else:
        result = reward(**{name: _argument(name, episodes) for name in names})
    if inspect.iscoroutine(result):
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs a loop
            result = thread.submit(asyncio.run, result).result()
    scores = as_scores(result, len(episodes), "the reward's result", dtype).to(episodes.mask.device)
    wrong = ~scores.isfinite() if needed is None else ~scores.isfinite() & needed
    for row in wrong.nonzero()[:, 0].tolist():
        if isinstance(result, Tensor) or list(result)[row] is not None:
            raise ValueError(
                f"the reward gave {float(scores[row])} for {episodes[row].texts[0][:200]!r};"
                " a score must be finite, or None for a row that has none"
            )
    return scores


def reward_arguments(reward: Reward, columns: Iterable[str]) -> list[str] | None:
    """The names that a reward is called with; None if it takes the texts alone."""
    if not callable(reward):
        raise TypeError(f"a reward must be a function, not {type(reward).__name__}")
    signature = inspect.signature(reward.forward if isinstance(reward, nn.Module) else reward)
    kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds.values()
    required = [
        name
        for name, parameter in signature.parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    offered = [*REWARD_ARGUMENTS, *columns]
    accepted = [name for name in offered if takes_any or name in kinds]
    by_position = len(required) == 1 and kinds[required[0]] != inspect.Parameter.KEYWORD_ONLY
    if not takes_any and (by_position or not (required or accepted)):
        return None
    for name in required:
        if name not in offered:
            raise TypeError(
                f"the reward needs {name!r}, and these episodes offer {', '.join(offered)}."
                f" Rename the parameter, or pass columns={{{name!r}: [...]}} with the prompts"
            )
    return accepted


def as_scores(given: Any, count: int, name: str, dtype: torch.dtype | None = None) -> Tensor:
    """One number or None for each of `count` rows, as a tensor with NaN for None."""
    if not isinstance(given, Tensor):
        if not hasattr(given, "__len__") or isinstance(given, str | bytes | Mapping):
            raise TypeError(f"{name} is a {type(given).__name__}; it must be a list of scores")
        for row, entry in enumerate(given):
            if entry is not None and not hasattr(entry, "__float__"):
                raise TypeError(f"{name} holds {entry!r:.80} at row {row}; give a number or None")
        given = torch.tensor(
            [math.nan if x is None else float(x) for x in given], dtype=dtype, device="cpu"
        )
    if given.shape != (count,):
        raise ValueError(f"{name} has shape {list(given.shape)}; it needs one per text: [{count}]")
    return given.detach().to(dtype or result_dtype(given))


def _argument(name: str, episodes: Episodes) -> list[Any]:
    if name in episodes.columns:
        return list(episodes.columns[name])
    if name == "completion_ids":
        return episodes.completion_ids
    texts = episodes.prompts if name == "prompts" else episodes.texts
    chats = episodes.messages or [None] * len(texts)
    return [
        text if chat is None else _messages(name, chat, text)
        for text, chat in zip(texts, chats, strict=True)
    ]


def _messages(name: str, chat: Chat, text: str) -> list[Any]:
    """A copy, since rows share their prompt and a reward may append to what it gets."""
    given = chat.prompt if name == "prompts" else chat.completion
    return [{"role": "assistant", "content": text}] if given is None else copy.deepcopy(list(given))
