"""Slow float64 references for the estimators, written from their definitions.

Each function takes the tensors of its namesake in `lmcredit`, and its mathematical settings by
keyword; there is no `validate`, `keep` or `process_group`. It shares no code with that namesake: a
return is a forward sum over one episode's actions, never the backward recurrence. Input may be
padded or packed, of any dtype, with anything at masked positions. Results are float64 tensors on
the CPU, 0 at masked positions.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Advantages(NamedTuple):
    advantages: Tensor
    returns: Tensor


def mc_returns(rewards: Tensor, mask: Tensor, **episode: Any) -> Tensor:
    """G[k] = Σ_j (γ[k]···γ[j−1])·(r[j] − ρ), plus the discounted bootstrap after a cut."""
    return _error_sums(rewards, torch.zeros(rewards.shape), mask, lam=1.0, **episode).returns


def n_step_returns(
    rewards: Tensor, values: Tensor, mask: Tensor, *, n: int, lam: Any = 1.0, **episode: Any
) -> Tensor:
    """V[k] plus the first `n` terms of GAE's sum."""
    return _error_sums(rewards, values, mask, lam=lam, terms=n, **episode).returns


def lambda_returns(
    rewards: Tensor, values: Tensor, mask: Tensor, *, lam: Any = 0.95, **episode: Any
) -> Tensor:
    """V[k] plus GAE's sum."""
    return _error_sums(rewards, values, mask, lam=lam, **episode).returns


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, *, lam: Any = 0.95, **episode: Any
) -> Advantages:
    """A[k] = Σ_j (γ[k]λ···γ[j−1]λ)·δ[j], and the returns A + V."""
    return _error_sums(rewards, values, mask, lam=lam, **episode)


def vtrace(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    *,
    log_ratios: Tensor,
    lam: Any = 1.0,
    max_ratio: float = 1.0,
    **episode: Any,
) -> Advantages:
    """GAE's sum with δ[j] also weighted by w[k]···w[j], where w = min(max_ratio, π/μ)."""
    ratios = torch.from_numpy(_array(log_ratios)).exp().clamp(max=max_ratio)
    return _error_sums(rewards, values, mask, lam=lam, ratios=ratios, **episode)


def place_scores(scores: Tensor, mask: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    """Each episode's score on its last action. An episode with no action loses its score."""
    placed = np.zeros(mask.numel())
    for score, (_, actions) in zip(_array(scores), _episodes(mask, cu_seqlens), strict=True):
        if actions:
            placed[actions[-1]] = score
    return _shaped(placed, mask)


def fold_rewards(rewards: Tensor, mask: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    """Each action's reward, plus the finite ones on masked positions before the next action."""
    flat, folded = _array(rewards), np.zeros(mask.numel())
    for end, actions in _episodes(mask, cu_seqlens):
        for action, following in itertools.pairwise([*actions, end]):
            behind = filter(math.isfinite, flat[action + 1 : following])
            folded[action] = flat[action] + sum(behind)
    return _shaped(folded, mask)


def whiten(x: Tensor, mask: Tensor) -> Tensor:
    """(x − mean)/√(var + 1e-8) over the actions, var dividing by N − 1; 0 if they are all equal."""
    actions, whitened = _array(mask) != 0, np.zeros(mask.numel())
    chosen = _array(x)[actions]
    if len(set(chosen)) > 1:
        whitened[actions] = (chosen - chosen.mean()) / math.sqrt(chosen.var(ddof=1) + 1e-8)
    return _shaped(whitened, mask)


def grpo(scores: Tensor, groups: Tensor, scale: bool = True, eps: float = 1e-6) -> Tensor:
    """(R − μ)/(s + ε) within each group, or R − μ without `scale`; 0 for a constant group."""
    flat, advantages = _array(scores), np.zeros(len(scores))
    for rows in _varied_groups(flat, groups):
        divisor = flat[rows].std(ddof=1) + eps if scale else 1.0
        advantages[rows] = (flat[rows] - flat[rows].mean()) / divisor
    return torch.from_numpy(advantages)


def rloo(scores: Tensor, groups: Tensor) -> Tensor:
    """R minus the mean score of the group's other rows; 0 for a constant group."""
    flat, advantages = _array(scores), np.zeros(len(scores))
    for rows in _varied_groups(flat, groups):
        for row in rows:
            advantages[row] = flat[row] - flat[[other for other in rows if other != row]].mean()
    return torch.from_numpy(advantages)


def _error_sums(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    *,
    lam: Any,
    truncated: Any,
    gamma: Any = 1.0,
    bootstrap: Any = None,
    gain: Any = 0.0,
    cu_seqlens: Tensor | None = None,
    ratios: Any = 1.0,
    terms: int | None = None,
) -> Advantages:
    """The weighted sum of each action's TD error and those after it, and that sum plus V."""
    episodes = list(_episodes(mask, cu_seqlens))
    r, v, discount, w = (
        np.broadcast_to(_array(x), mask.numel()) for x in (rewards, values, gamma, ratios)
    )
    trace, cut, boundary, rho = (
        np.broadcast_to(_array(x), len(episodes))
        for x in (lam, truncated, math.nan if bootstrap is None else bootstrap, gain)
    )
    advantages, returns = np.zeros((2, mask.numel()))
    for e, (_, actions) in enumerate(episodes):
        if not actions:
            continue
        at = np.array(actions)
        next_values = np.append(v[at[1:]], boundary[e] if cut[e] else 0.0)
        errors = r[at] - rho[e] + discount[at] * next_values - v[at]
        decays = discount[at[:-1]] * trace[e] * w[at[1:]]
        for k, position in enumerate(actions):
            window = errors[k:][:terms]
            weights = np.cumprod(np.append(w[position], decays[k : k + len(window) - 1]))
            advantages[position] = (weights * window).sum()
        returns[at] = advantages[at] + v[at]
    return Advantages(_shaped(advantages, mask), _shaped(returns, mask))


def _episodes(mask: Tensor, cu_seqlens: Tensor | None) -> Iterator[tuple[int, list[int]]]:
    """Where each episode ends and where its actions are, as indices into the flattened batch."""
    flat = _array(mask)
    if cu_seqlens is None:
        bounds = [row * mask.shape[1] for row in range(mask.shape[0] + 1)]
    else:
        bounds = cu_seqlens.tolist()
    for start, end in itertools.pairwise(bounds):
        yield end, [position for position in range(start, end) if flat[position]]


def _varied_groups(scores: np.ndarray, groups: Tensor) -> list[list[int]]:
    members: dict[int, list[int]] = {}
    for row, group in enumerate(groups.tolist()):
        members.setdefault(group, []).append(row)
    return [rows for rows in members.values() if len(set(scores[rows])) > 1]


def _array(x: Any) -> np.ndarray:
    """A number or a tensor as a flat float64 array."""
    return torch.as_tensor(x, dtype=torch.float64, device="cpu").detach().reshape(-1).numpy()


def _shaped(flat: np.ndarray, mask: Tensor) -> Tensor:
    return torch.from_numpy(flat).reshape(mask.shape)
