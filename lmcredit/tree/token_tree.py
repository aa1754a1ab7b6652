"""A model's generation, restricted until it can be solved exactly."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from lmcredit.episodes.prompts import Prompt, encode_prompts
from lmcredit.episodes.record import Chat, Columns, Episodes
from lmcredit.episodes.rewards import Reward, call_reward
from lmcredit.estimators import checks
from lmcredit.model.actor_critic import ActorCritic
from lmcredit.model.drawing import require_numbers
from lmcredit.tree.batches import Sampler, TreeBatch
from lmcredit.tree.enumeration import read_tree, require_room
from lmcredit.tree.prefixes import Prefixes, read_only
from lmcredit.tree.solution import SolvedTree

Token = int | str


@dataclass(frozen=True, eq=False, repr=False)
class TokenTree(SolvedTree):
    """Every completion of one prompt from a few tokens, as an MDP with γ=1.

    A state is a prefix: state 0 is the prompt, and the last state is "ended". Action a is the token
    `vocabulary[a]`. Tables are float64 NumPy arrays, `[S]` or `[S, A]`.
    `dataclasses.replace(tree, policy=..., rewards=...)` solves the same tree under other tables.
    """

    @classmethod
    def build(
        cls,
        model: ActorCritic,
        prompt: Prompt,
        vocabulary: Iterable[Token],
        stop_token_ids: Iterable[Token] | int | None = None,
        horizon: int = 4,
        *,
        reward: Reward,
        columns: Columns | None = None,
        temperature: float = 1.0,
        batch_size: int = 512,
        progress: bool = True,
    ) -> Self:
        """Run the model on every prefix, and `reward` on the list of all completions.

        A token is an id, or text that is exactly one token. A completion ends at a token of the
        vocabulary that is in `stop_token_ids` or is one of the model's end tokens, or else with
        its `horizon`-th token. Either way it is scored and the episode is over. Each of the
        `columns`, for the reward, has one entry: the prompt's.
        """
        checks.check_count("horizon", horizon)
        checks.check_positive("temperature", temperature)
        tokenizer = model.tokenizer
        ids = _token_ids(tokenizer, "vocabulary", vocabulary)
        if isinstance(stop_token_ids, int):  # as `ActorCritic.sample` allows
            stop_token_ids = [stop_token_ids]
        stops = _token_ids(
            tokenizer, "stop_token_ids", () if stop_token_ids is None else stop_token_ids
        )
        _check_vocabulary(ids, stops, model.vocabulary_size)
        prefixes = Prefixes(tuple(ids), frozenset(model.stop_ids(stops)), int(horizon))
        (prompt_ids,) = encode_prompts(tokenizer, [prompt])
        require_room(model, prompt_ids, prefixes, batch_size)

        chat = Chat(list(prompt)) if isinstance(prompt[0], Mapping) else None  # type: ignore[arg-type]
        start = Episodes.from_ids([prompt_ids], [[]], tokenizer, truncated=False, columns=columns)
        rewards = _score_completions(prefixes, replace(start, messages=[chat]), reward)
        logits, _ = read_tree(model, None, prompt_ids, prefixes, batch_size, progress)
        policy = (logits / temperature).softmax(1)
        require_numbers(policy)
        return cls(
            prompt_ids,
            prefixes,
            read_only(policy.numpy()),
            read_only(rewards),
            tokenizer,
            temperature,
        )

    def state(self, tokens: Iterable[Token]) -> int:
        """The state after these tokens."""
        state = 0
        for token in _token_ids(self.tokenizer, "tokens", tokens):
            if token not in self.vocabulary:
                raise ValueError(f"token {token} is not in this tree's vocabulary")
            if state == len(self):
                raise ValueError(f"the completion has ended before token {token}")
            state = int(self.children[state, self.vocabulary.index(token)])
        return state

    def noisy_values(self, std: float, seed: int | None = None) -> np.ndarray:
        """`[S]` a critic that is wrong about each prefix by its own, fixed Gaussian error."""
        checks.check_number("std", std, low=0)
        return self.values + np.append(np.random.default_rng(seed).normal(0, std, len(self)), 0)

    def head_values(
        self, model: ActorCritic, *, batch_size: int = 512, progress: bool = True
    ) -> np.ndarray:
        """`[S]` what the model's value head, as it is now, says of each prefix."""
        if model.value_head is None:
            raise ValueError("this model has no value head")
        job = self.prompt_ids, self.prefixes, batch_size
        require_room(model, *job)
        return read_tree(model, model.value_head, *job, progress)[1].numpy()

    def sample(
        self,
        count: int,
        critic: ArrayLike | None = None,
        *,
        cut: int | None = None,
        tool_gaps: float = 0.0,
        behaviour: ArrayLike | None = None,
        group_size: int = 8,
        seed: int | None = None,
    ) -> TreeBatch:
        """Episodes in the form that the estimators take. The model is not run.

        critic      `[S]`, which gives the values and bootstraps; by default the exact values
        cut         truncate an episode that has not ended after this many actions
        tool_gaps   the chance that one to three masked tokens, which tell nothing, follow an action
        behaviour   the policy that acts, if it is not the tree's own
        """
        checks.check_count("count", count)
        sampler = Sampler(
            self,
            critic,
            cut=cut,
            tool_gaps=tool_gaps,
            behaviour=behaviour,
            group_size=group_size,
            seed=seed,
        )
        return sampler.batch(sampler.walk(sampler.uniforms(count)))


def _token_ids(tokenizer: Any, name: str, tokens: Iterable[Token]) -> list[int]:
    if isinstance(tokens, str | int):
        raise TypeError(f"{name} must be a list of tokens, not one {type(tokens).__name__}")
    ids = []
    for token in tokens:
        pieces = (
            tokenizer.encode(token, add_special_tokens=False) if isinstance(token, str) else [token]
        )
        if len(pieces) != 1:
            raise ValueError(f"{token!r} in {name} is {len(pieces)} tokens; it must be exactly one")
        ids.append(operator.index(pieces[0]))
    return ids


def _check_vocabulary(ids: list[int], stops: list[int], size: int) -> None:
    if not ids:
        raise ValueError("vocabulary is empty; give at least one token")
    tokens, counts = np.unique(ids, return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"vocabulary holds token {tokens[counts.argmax()]} more than once")
    for token in tokens[[0, -1]]:
        if not 0 <= token < size:
            raise ValueError(f"vocabulary holds the id {token}, outside the model's {size} tokens")
    if stops and set(stops).isdisjoint(ids):
        raise ValueError(
            "no stop token is in the vocabulary, so none could be chosen; add one to the vocabulary"
        )


def _score_completions(prefixes: Prefixes, start: Episodes, reward: Reward) -> np.ndarray:
    """`[S, A]` the score of each completion of `start`, an episode with no tokens yet."""
    states, actions = np.nonzero(prefixes.children[:-1] == len(prefixes))
    pairs = zip(states.tolist(), actions.tolist(), strict=True)
    completions = [[*prefixes.ids[s], prefixes.vocabulary[a]] for s, a in pairs]
    lengths = torch.tensor([len(ids) for ids in completions])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    tokens = torch.from_numpy(np.fromiter(chain.from_iterable(completions), np.int64))
    ended = replace(
        start[torch.zeros_like(lengths)],
        token_ids=torch.zeros_like(mask, dtype=torch.int64).masked_scatter(
            mask, tokens.to(mask.device)
        ),
        mask=mask,
        lengths=lengths,
    )
    scores = call_reward(reward, ended, dtype=torch.float64).cpu()
    for row in scores.isnan().nonzero()[:1, 0].tolist():
        text = ended[row].texts[0]
        raise ValueError(f"the reward gave None for {text!r}; exact values need every score")
    rewards = np.zeros(prefixes.children.shape)
    rewards[states, actions] = scores.numpy()
    return rewards
