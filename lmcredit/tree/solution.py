"""A tree's tables, and the exact answers that follow from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import tabular as tb
from lmcredit.tree.prefixes import Prefixes, read_only
from tabular.policies import as_probabilities


@dataclass(frozen=True, eq=False, repr=False)
class SolvedTree:
    """All of `TokenTree` that needs no model and no sampling."""

    prompt_ids: list[int]
    prefixes: Prefixes
    policy: np.ndarray  # [S, A], the model's probabilities, renormalised over the vocabulary
    rewards: np.ndarray  # [S, A], a completion's score on its last token
    tokenizer: Any
    temperature: float = 1.0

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
