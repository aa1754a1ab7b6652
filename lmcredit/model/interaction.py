"""Multi-turn episodes: the policy writes, an environment answers, and only the policy acts."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmcredit.episodes.prompts import Messages, Prompt, encode_prompts, listed, render
from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks
from lmcredit.model.actor_critic import ActorCritic

_MARK = "LMCREDIT-REPLY-7f3a9c"  # stands in for a reply, to find where it ends


class Interaction(NamedTuple):
    episodes: Episodes
    rewards: Tensor  # [B, T], each turn's reward on its last action
    turns: Tensor  # [B, T], the turn of each action, from 0


@dataclass
class _Row:
    prompt: list[int]
    messages: list[Mapping[str, Any]] | None  # None for plain text
    environment: Any
    ids: list[int] = field(default_factory=list)
    actions: list[bool] = field(default_factory=list)
    per_action: list[list[float]] = field(default_factory=list)  # log-prob, reward, turn
    finished: bool = False


def interact(
    model: ActorCritic,
    prompts: Sequence[Prompt],
    environments: Any,
    *,
    max_turns: int,
    max_new_tokens: int = 40,
    temperature: float = 1.0,
    stop_token_ids: Iterable[int] | None = None,
    seed: int | None = None,
) -> Interaction:
    """Play one episode for each prompt. Equal prompts form a group.

    `environments` is a list with one for each prompt, or a single function that all rows share. An
    environment is a function of the turn's text, or has one as `step`, which returns

        None                                          the episode is over
        observation                                   it goes on, with no reward
        (observation, reward, terminated)             or Gymnasium's five values

    An observation is text or, after a chat prompt, a list of messages; text is then the user's.
    Sampled ids are kept as they are. Running out of turns, of a turn's `max_new_tokens`, or of
    context is a truncation, and the environment never sees a turn that was cut off.
    """
    checks.check_count("max_turns", max_turns)
    prompts, stops = listed(prompts), model.stop_ids(stop_token_ids)
    if callable(environments):
        environments = [environments] * len(prompts)
    if not isinstance(environments, Sequence) or len(environments) != len(prompts):
        raise ValueError(f"give one function, or a list of {len(prompts)} environments")
    encoded = encode_prompts(model.tokenizer, prompts)
    rows = [
        _Row(ids, list(prompt) if isinstance(prompt[0], Mapping) else None, environment)
        for ids, prompt, environment in zip(encoded, prompts, environments, strict=True)
    ]
    generator = None if seed is None else torch.Generator().manual_seed(seed)

    live = rows
    for turn in range(max_turns):
        turn_seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
        prefixes = [row.prompt + row.ids for row in live]
        sampled = model.sample(prefixes, max_new_tokens, 1, temperature, stops, turn_seed)
        assert sampled.logprobs is not None
        replies = (
            sampled.completion_ids,
            sampled.logprobs.tolist(),
            sampled.texts,
            sampled.truncated,
        )
        playing, live = live, []
        for row, ids, logprobs, text, cut in zip(playing, *replies, strict=True):
            row.ids += ids
            row.actions += [True] * len(ids)
            row.per_action += [[logprob, 0.0, turn] for logprob in logprobs[: len(ids)]]
            room = model.context_length - max_new_tokens
            if not cut and _answer(model, row, text) and len(row.prompt + row.ids) <= room:
                live.append(row)
        if not live:
            break

    episodes = Episodes.from_ids(
        encoded,
        [row.ids for row in rows],
        model.tokenizer,
        truncated=[not row.finished for row in rows],
        actions=[row.actions for row in rows],
        temperature=temperature,
    ).to(model.device)
    table = torch.zeros(*episodes.mask.shape, 3, device=model.device)
    table[episodes.mask] = table.new_tensor([entry for row in rows for entry in row.per_action])
    logprobs, rewards, turns = table.movedim(2, 0).contiguous()
    if model.value_head is not None:
        episodes = model.rescore(episodes)  # a head that pools needs the whole episode
    return Interaction(dataclasses.replace(episodes, logprobs=logprobs), rewards, turns.long())


def _answer(model: ActorCritic, row: _Row, text: str) -> bool:
    """Step the row's environment and append what it says. True if the episode goes on."""
    result = getattr(row.environment, "step", row.environment)(text)
    if not isinstance(result, tuple):
        result = (result, 0.0, result is None)
    if len(result) not in (3, 5):
        raise ValueError(f"an environment returned {len(result)} values; see help(interact)")
    observation, reward, terminated, *rest = result
    if not math.isfinite(reward):
        raise ValueError(f"an environment paid {reward} for {text!r}; a reward must be finite")
    row.per_action[-1][1], row.finished = float(reward), bool(terminated)
    if row.finished:
        return False

    if row.messages is not None:
        answer = (
            [{"role": "user", "content": observation}]
            if isinstance(observation, str)
            else observation
        )
        answer = [answer] if isinstance(answer, Mapping) else list(answer or [])
        observation = _text_between_turns(model.tokenizer, row.messages, answer, row.ids[-1])
        row.messages += [{"role": "assistant", "content": text}, *answer]
    if not isinstance(observation, str):
        kind = type(observation).__name__
        raise TypeError(f"after a plain prompt an observation must be text, not {kind}")
    ids = model.tokenizer(observation, add_special_tokens=False, verbose=False)["input_ids"]
    ids = ids[: int(min(len(ids), model.context_length - len(row.prompt + row.ids)))]
    row.ids += ids
    row.actions += [False] * len(ids)
    return not (rest and rest[0])


def _text_between_turns(tokenizer: Any, history: Messages, answer: Messages, last: int) -> str:
    """What the chat template writes from the policy's last token up to its next turn."""
    text = render(tokenizer, [*history, {"role": "assistant", "content": _MARK}, *answer])
    if text.count(_MARK) != 1:
        raise ValueError(
            "this chat template does not keep earlier replies, so turns cannot be joined"
        )
    return text.partition(_MARK)[2].removeprefix(tokenizer.decode([last]))
