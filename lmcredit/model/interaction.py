"""Multi-turn episodes: the policy writes, an environment answers, and only the policy acts."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmcredit.episodes.conversation import Conversation
from lmcredit.episodes.messages import Message, as_messages
from lmcredit.episodes.prompts import Encoder, Prompt, encode_prompts, is_chat, listed
from lmcredit.episodes.record import Chat, Columns, Episodes, checked_columns
from lmcredit.episodes.transcript import Transcript, as_episodes, turn_numbers
from lmcredit.estimators import checks
from lmcredit.model.actor_critic import ActorCritic


class Interaction(NamedTuple):
    episodes: Episodes
    rewards: Tensor  # [B, T], each turn's reward on its last action
    turns: Tensor  # [B, T], the turn of each action, from 0


class Game:
    """One episode in progress. Playing a row's turns again in a fresh environment replays it."""

    def __init__(
        self,
        model: ActorCritic,
        prompt: Prompt,
        environment: Any,
        *,
        max_turns: int,
        max_new_tokens: int,
        tools: Sequence[Any] | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        checks.check_count("max_turns", max_turns)
        self.max_turns, self.max_new_tokens = max_turns, max_new_tokens
        self.rewards: list[float] = []  # one a turn
        self.over = self.finished = False  # a game that is over and not finished was cut off
        self.sampled: list[Episodes] = []  # the turns that `play_out` drew
        self._step, self._limit = getattr(environment, "step", environment), model.context_length
        encoder = encoder or Encoder(model.tokenizer)
        self._tokens, self._conversation = encoder.tokens, None
        self._said: list[Message] = []
        if is_chat(prompt):
            messages = as_messages(prompt, "user")
            self._conversation = Conversation(encoder.template({"tools": tools}), messages)
            self.transcript = self._conversation.transcript
            self.transcript.chat = Chat(messages, self._said)
        else:
            self.transcript = Transcript(encoder.prompt(prompt, {}))

    @property
    def context(self) -> list[int]:
        """What the next turn follows."""
        return self.transcript.seen

    def play(self, ids: list[int], cut: bool) -> None:
        """Take one whole turn. The environment never sees one that was `cut` off."""
        if self.over:
            raise ValueError(f"the episode was over after {len(self.rewards)} turns")
        text = self._tokens.tokenizer.decode(ids, skip_special_tokens=True)
        if self._conversation:
            self._conversation.sampled(ids)
            self._said.append({"role": "assistant", "content": text})
        else:
            self.transcript.append(ids, True)
        if cut:
            self.rewards.append(0.0)
            self.over = True
            return
        observation, reward, self.finished, stopped = _answer(self._step, text)
        self.rewards.append(reward)
        if not self.finished:
            self._observe(observation)
        is_full = len(self.context) + self.max_new_tokens > self._limit
        self.over = self.finished or stopped or is_full or len(self.rewards) == self.max_turns

    def _observe(self, observation: Any) -> None:
        if self._conversation:
            heard = as_messages([] if observation is None else observation, "user")
            self._conversation.hear(heard)
            self._said += heard
        elif isinstance(observation, str):
            self.transcript.append(self._tokens.continuation(observation), False)
        else:
            kind = type(observation).__name__
            raise TypeError(f"after a plain prompt an observation must be text, not {kind}")
        self.transcript.clip(self._limit)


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
    groups: Sequence[int] | Tensor | None = None,
    columns: Columns | None = None,
    tools: Sequence[Any] | None = None,
    **sampling: Any,
) -> Interaction:
    """Play one episode for each prompt. Without `groups`, equal prompts form a group.

    `environments` is a list with one for each prompt, or a single function that all rows share. An
    environment is a function of the turn's text, or has one as `step`, which returns

        None                                          the episode is over
        observation                                   it goes on, with no reward
        (observation, reward, terminated)             or Gymnasium's five values

    An observation is text or, after a chat prompt, a list of messages; text is then the user's.
    Each turn of a chat follows what the template renders before it, and sampled ids are kept as
    they are. Running out of turns, of a turn's `max_new_tokens`, or of context is a truncation.
    `sampling` holds more options of `sample`: `top_p`, `top_k` and `stop`.
    """
    prompts = listed(prompts)
    if callable(environments):
        environments = [environments] * len(prompts)
    if not isinstance(environments, Sequence) or len(environments) != len(prompts):
        raise ValueError(f"give one function, or a list of {len(prompts)} environments")
    # Refuse bad prompts, groups and columns before anything is sampled.
    encoded = encode_prompts(model.tokenizer, prompts, tools)
    unplayed = Episodes.from_ids(
        encoded, [[]] * len(prompts), model.tokenizer, truncated=True, groups=groups
    )
    labels = {"groups": unplayed.groups, "columns": checked_columns(columns, len(prompts))}
    rules: dict[str, Any] = {"max_turns": max_turns, "max_new_tokens": max_new_tokens}
    rules |= {"tools": tools, "encoder": Encoder(model.tokenizer)}
    games = [Game(model, *pair, **rules) for pair in zip(prompts, environments, strict=True)]
    stops = model.stop_ids(stop_token_ids)
    play_out(model, games, seed=seed, temperature=temperature, stop_token_ids=stops, **sampling)

    first = games[0].sampled[0]
    played = gather(model, games, temperature=first.temperature, **labels)
    episodes = played.episodes.to(first.mask.device)
    if first.values is not None:
        episodes = model.rescore(episodes)  # a head that pools needs the whole episode
    drawn = {name: _joined(games, name, episodes) for name in ("logprobs", "sampling_logprobs")}
    episodes = dataclasses.replace(episodes, sampling=first.sampling, **drawn)  # type: ignore[arg-type]
    return Interaction(episodes, *(x.to(first.mask.device) for x in played[1:]))


def play_out(
    model: ActorCritic, games: Sequence[Game], *, seed: int | None = None, **sampling: Any
) -> list[int]:
    """Play games with one `max_new_tokens` to their ends; gives the tokens sampled for each.

    `sampling` holds options of `sample`.
    """
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    before = [sum(game.transcript.actions) for game in games]
    while live := [game for game in games if not game.over]:
        turn_seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
        contexts = [game.context for game in live]
        turns = model.sample(contexts, live[0].max_new_tokens, 1, seed=turn_seed, **sampling)
        for row, (ids, cut) in enumerate(zip(turns.completion_ids, turns.truncated, strict=True)):
            live[row].play(ids, bool(cut))
            live[row].sampled.append(turns[row])
    return [sum(game.transcript.actions) - n for game, n in zip(games, before, strict=True)]


def gather(model: ActorCritic, games: Sequence[Game], **options: Any) -> Interaction:
    """Games as a batch on the CPU, not yet scored. `options` are those of `Episodes.from_ids`."""
    cut = [not game.finished for game in games]
    rows = [game.transcript for game in games]
    episodes = as_episodes(rows, model.tokenizer, truncated=cut, **options)
    rewards = torch.zeros(episodes.mask.shape, device=episodes.mask.device)
    for row, game in enumerate(games):
        for turn, reward in zip(game.transcript.turns, game.rewards, strict=True):
            rewards[row, turn[-1]] = reward
    return Interaction(episodes, rewards, turn_numbers(rows, episodes.mask))


def _joined(games: Sequence[Game], name: str, episodes: Episodes) -> Tensor | None:
    """A per-token field of the sampled turns, at the episodes' actions."""
    turns = [turn for game in games for turn in game.sampled]
    if getattr(turns[0], name) is None:
        return None
    flat = torch.cat([getattr(turn, name)[turn.mask] for turn in turns])
    return flat.new_zeros(episodes.mask.shape).masked_scatter(episodes.mask, flat)


def _answer(step: Any, text: str) -> tuple[Any, float, bool, bool]:
    """(observation, reward, terminated, truncated)"""
    result = step(text)
    if not isinstance(result, tuple):
        result = (result, 0.0, result is None)
    if len(result) not in (3, 5):
        raise ValueError(f"an environment returned {len(result)} values; see help(interact)")
    observation, reward, terminated, *rest = result
    if not math.isfinite(reward):
        raise ValueError(f"an environment paid {reward} for {text!r}; a reward must be finite")
    return observation, float(reward), bool(terminated), bool(rest and rest[0])
