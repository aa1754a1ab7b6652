"""A model's generation, restricted until it can be solved exactly."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

import tabular as tb
from lmcredit.episodes.prompts import Prompt, encode_prompts
from lmcredit.episodes.rewards import Scores
from lmcredit.estimators import checks
from lmcredit.model.actor_critic import ActorCritic
from lmcredit.tree.batches import Sampler, TreeBatch
from lmcredit.tree.enumeration import read_tree, require_room
from lmcredit.tree.prefixes import Prefixes, read_only
from tabular.checks import floats
from tabular.policies import as_probabilities

Token = int | str


@dataclass(frozen=True, eq=False, repr=False)
class TokenTree:
    """Every completion of one prompt from a few tokens, as an MDP with γ=1.

    A state is a prefix: state 0 is the prompt, and the last state is "ended". Action a is the token
    `vocabulary[a]`. Tables are float64 NumPy arrays, `[S]` or `[S, A]`.
    `dataclasses.replace(tree, policy=..., rewards=...)` solves the same tree under other tables.
    """

    prompt_ids: list[int]
    prefixes: Prefixes
    policy: np.ndarray  # [S, A], the model's probabilities, renormalised over the vocabulary
    rewards: np.ndarray  # [S, A], a completion's score on its last token
    tokenizer: Any
    temperature: float = 1.0

    @classmethod
    def build(
        cls,
        model: ActorCritic,
        prompt: Prompt,
        vocabulary: Iterable[Token],
        stop_token_ids: Iterable[Token] | int | None = None,
        horizon: int = 4,
        *,
        reward: Callable[[list[str]], Scores],
        temperature: float = 1.0,
        batch_size: int = 512,
        progress: bool = True,
    ) -> Self:
        """Run the model on every prefix, and `reward` on the list of all completions.

        A token is an id, or text that is exactly one token. A completion ends at a token of the
        vocabulary that is in `stop_token_ids` or is one of the model's end tokens, or else with
        its `horizon`-th token. Either way it is scored and the episode is over.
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

        rewards = _score_completions(prefixes, tokenizer, reward)
        logits, _ = read_tree(model, None, prompt_ids, prefixes, batch_size, progress)
        policy = (logits / temperature).softmax(1).numpy()
        if np.isnan(policy).any():
            raise ValueError("the model's logits hold NaN or inf; have its weights diverged?")
        return cls(
            prompt_ids, prefixes, read_only(policy), read_only(rewards), tokenizer, temperature
        )

    # The shape

    def __len__(self) -> int:
        """The number of prefixes: S − 1."""
        return len(self.prefixes)

    def __repr__(self) -> str:
        sizes = f"{len(self.vocabulary)} tokens, horizon {self.prefixes.horizon}"
        return f"<TokenTree: {len(self):,} prefixes, {sizes}>"

    @property
    def vocabulary(self) -> tuple[int, ...]:
        return self.prefixes.vocabulary

    @property
    def children(self) -> np.ndarray:
        """`[S, A]` the state that each token leads to."""
        return self.prefixes.children

    @cached_property
    def texts(self) -> list[str]:
        """Each prefix as text, without the prompt. The ended state has none."""
        return self.tokenizer.batch_decode(self.prefixes.ids, skip_special_tokens=True)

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

    # The exact answers

    @cached_property
    def mdp(self) -> tb.MDP:
        if np.shape(self.rewards) != self.children.shape:
            raise ValueError(
                f"rewards has shape {np.shape(self.rewards)}; it must be {self.children.shape}"
            )
        state, action = np.indices(self.children.shape).reshape(2, -1)
        columns = state, action, self.children.ravel(), 1.0, np.ravel(self.rewards)
        return tb.MDP.from_transitions(*columns, start=0, terminal=[len(self)])

    @cached_property
    def values(self) -> np.ndarray:
        """`[S]` V: the expected reward that is still to come."""
        return read_only(tb.evaluate_policy(self.mdp, self.policy, 1.0).values)

    @cached_property
    def q(self) -> np.ndarray:
        """`[S, A]` Q: the same, once the next token is given."""
        return read_only(tb.backup(self.mdp.rewards, 1.0, self.values[self.children]))

    @cached_property
    def advantages(self) -> np.ndarray:
        """`[S, A]` Q − V: each token's true credit."""
        return read_only(self.q - self.values[:, None])

    @cached_property
    def reach(self) -> np.ndarray:
        """`[S]` the probability that an episode chooses a token in this state."""
        reach = np.ones(len(self) + 1)
        for level in self.prefixes.levels:
            reach[self.children[level]] = reach[level, None] * self.probabilities[level]
        reach[-1] = 0
        return read_only(reach)

    @property
    def gradient(self) -> np.ndarray:
        """`[S, A]` the derivative of V(prompt) by the logit of each token after each prefix."""
        return self.reach[:, None] * self.probabilities * self.advantages

    @cached_property
    def probabilities(self) -> np.ndarray:
        """`[S, A]` the policy, checked, and as a table even if given as one action a state."""
        return read_only(as_probabilities("policy", self.policy, self.mdp.allowed))

    # Critics and samples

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
        sampler = Sampler(self, critic, cut, tool_gaps, behaviour, group_size, seed)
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


def _score_completions(
    prefixes: Prefixes, tokenizer: Any, reward: Callable[[list[str]], Scores]
) -> np.ndarray:
    states, actions = np.nonzero(prefixes.children[:-1] == len(prefixes))
    pairs = zip(states.tolist(), actions.tolist(), strict=True)
    completions = [[*prefixes.ids[s], prefixes.vocabulary[a]] for s, a in pairs]
    texts: list[str] = []
    for _, alike in groupby(completions, len):  # transformers is far slower with nested lists
        texts += tokenizer.batch_decode(np.array(list(alike)), skip_special_tokens=True)
    paid = reward(texts)
    scores = floats(
        "reward's result", paid.detach().double().cpu() if isinstance(paid, torch.Tensor) else paid
    )
    if scores.shape != states.shape:
        raise ValueError(
            f"reward returned shape {list(scores.shape)}; it needs one per text: [{len(states)}]"
        )
    if (wrong := ~np.isfinite(scores)).any():
        first = wrong.argmax()
        raise ValueError(f"reward gave {scores[first]} for {texts[first]!r}; it must be finite")
    rewards = np.zeros(prefixes.children.shape)
    rewards[states, actions] = scores
    return rewards
