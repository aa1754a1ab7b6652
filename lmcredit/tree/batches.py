"""Sampling a tree: walks through its states, laid out as a trainer would see them."""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks
from lmcredit.tree.solution import SolvedTree
from tabular.checks import finite
from tabular.policies import as_probabilities

LONGEST_GAP = 3


@dataclass(frozen=True, eq=False)
class TreeBatch:
    """An estimator's input, `gae(b.rewards, b.values, b.mask, **b.ending)`, and the true answer.

    On tool tokens `values` holds the critic's value of the state that follows them. Everything
    else is 0 where the mask is.
    """

    rewards: Tensor  # [B, T]
    values: Tensor  # [B, T], the critic's
    mask: Tensor  # [B, T]
    truncated: Tensor  # [B]
    bootstrap: Tensor  # [B], the critic's
    groups: Tensor  # [B]
    log_ratios: Tensor  # [B, T], log π − log μ
    states: Tensor  # [B, T], rows of the tree's tables
    actions: Tensor  # [B, T], their columns
    advantages: Tensor  # [B, T], the true ones
    tree: SolvedTree = field(repr=False)

    @property
    def ending(self) -> dict[str, Any]:
        return {"truncated": self.truncated, "bootstrap": self.bootstrap}

    @property
    def scores(self) -> Tensor:
        """`[B]` each row's reward; a row that was cut off has had no score."""
        return self.rewards.sum(1)

    @cached_property
    def episodes(self) -> Episodes:
        """The same rows for a model to read or fit a head on, without the tool tokens."""
        tree, lengths = self.tree, self.mask.sum(1).tolist()
        tokens = torch.tensor(tree.vocabulary)[self.actions[self.mask]]
        episodes = Episodes.from_ids(
            [tree.prompt_ids] * len(lengths),
            [row.tolist() for row in tokens.split(lengths)],
            tree.tokenizer,
            truncated=self.truncated,
            groups=self.groups,
            temperature=tree.temperature,
        )
        values = torch.zeros(episodes.mask.shape)
        values[episodes.mask] = self.values[self.mask]
        return dataclasses.replace(episodes, values=values, bootstrap=self.bootstrap)


class Walks(NamedTuple):
    """Column k is a row's k-th action. A row that has finished stays in the ended state."""

    states: np.ndarray  # [B, K]
    actions: np.ndarray  # [B, K]
    taken: np.ndarray  # [B, K], false once the row has finished


class Sampler:
    """The checked options of `TokenTree.sample`, and their random state."""

    def __init__(
        self,
        tree: SolvedTree,
        critic: ArrayLike | None,
        *,
        cut: int | None,
        tool_gaps: float,
        behaviour: ArrayLike | None,
        group_size: int,
        seed: int | None,
    ) -> None:
        checks.check_number("tool_gaps", tool_gaps, 0, 1)
        checks.check_count("group_size", group_size)
        self.steps = len(tree.prefixes.levels)
        if cut is not None:
            checks.check_count("cut", cut)
            self.steps = min(self.steps, cut)
        if critic is None:
            critic = tree.values
        elif np.shape(critic) != (len(tree),):  # the ended state's entry may be left out
            critic = finite("critic", critic, tree.values.shape)
        self.critic = np.append(finite("critic", critic)[: len(tree)], 0)
        self.target = self.behaviour = tree.probabilities
        if behaviour is not None:
            self.behaviour = as_probabilities("behaviour", behaviour, tree.mdp.allowed)
        self.tree, self.tool_gaps, self.group_size = tree, tool_gaps, group_size
        self.random = np.random.default_rng(seed)

    def uniforms(self, count: int) -> np.ndarray:
        return self.random.random((count, self.steps))

    def walk(self, uniforms: np.ndarray) -> Walks:
        """Rows that share their first uniforms share their first tokens."""
        cumulative = self.behaviour.cumsum(1)
        cumulative /= cumulative[:, -1:]
        # Complex numbers sort by (real, imaginary), so one search inverts each row's own CDF.
        keys = (np.arange(len(cumulative))[:, None] + 1j * cumulative).ravel()
        states, actions = np.zeros((2, *uniforms.shape), np.int64)
        here = np.zeros(len(uniforms), np.int64)
        for k in range(self.steps):
            states[:, k] = here
            actions[:, k] = (
                keys.searchsorted(here + 1j * uniforms[:, k], "right") % cumulative.shape[1]
            )
            here = self.tree.children[here, actions[:, k]]
        return Walks(states, actions, states != len(self.tree))

    def batch(self, walks: Walks) -> TreeBatch:
        tree, (states, actions, taken) = self.tree, walks
        following = tree.children[states, actions]
        gaps = self.random.integers(1, LONGEST_GAP + 1, taken.shape)
        gaps *= (self.random.random(taken.shape) < self.tool_gaps) & (following != len(tree))
        spans = taken + gaps
        present = np.arange(spans.sum(1).max()) < spans.sum(1, keepdims=True)
        mask = np.zeros_like(present)
        mask[taken.nonzero()[0], (spans.cumsum(1) - spans)[taken]] = True

        def laid_out(steps: np.ndarray) -> Tensor:
            rows = np.zeros(mask.shape, np.float32 if steps.dtype == float else steps.dtype)
            rows[mask] = steps
            return torch.from_numpy(rows)

        pairs = states[taken], actions[taken]
        values = laid_out(self.critic[pairs[0]])
        values.numpy()[present & ~mask] = self.critic[following[taken]].repeat(gaps[taken])
        with np.errstate(divide="ignore"):  # the target may never take a token
            log_ratios = np.log(self.target[pairs] / self.behaviour[pairs])
        return TreeBatch(
            rewards=laid_out(tree.mdp.rewards[pairs]),
            values=values,
            mask=torch.from_numpy(mask),
            truncated=torch.from_numpy(following[:, -1] != len(tree)),
            bootstrap=torch.from_numpy(self.critic[following[:, -1]]).float(),
            groups=torch.arange(len(mask), device="cpu") // self.group_size,
            log_ratios=laid_out(log_ratios),
            states=laid_out(pairs[0]),
            actions=laid_out(pairs[1]),
            advantages=laid_out(tree.advantages[pairs]),
            tree=tree,
        )
