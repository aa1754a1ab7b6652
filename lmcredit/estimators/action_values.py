"""Targets for a Q-head: the token form of every tabular control rule."""

import torch
from torch import Tensor

from lmcredit.backends import backend_for
from lmcredit.backends.layout import result_dtype
from lmcredit.backends.protocol import Policy
from lmcredit.estimators import checks
from lmcredit.estimators.contract import Batch, estimate

RULES = ("sarsa", "expected_sarsa", "watkins", "peng", "retrace", "tree_backup")


def q_returns(
    rewards: Tensor,
    q: Tensor,
    actions: Tensor,
    mask: Tensor,
    rule: str,
    lam: Tensor | float = 0.95,
    *,
    target_probs: Tensor | None = None,
    behaviour_logprobs: Tensor | None = None,
    n: int | None = None,
    gamma: Tensor | float = 1.0,
    truncated: Tensor | bool,
    bootstrap: Tensor | float | None = None,
    gain: Tensor | float = 0.0,
    cu_seqlens: Tensor | None = None,
    validate: bool = True,
) -> Tensor:
    """The target for Q of each token taken, `[B, T]`:

        G[k] = r[k] − ρ + γ·(B[k+1] + c[k+1]·(G[k+1] − Q[k+1]))

        rule              B        c                      needs
        sarsa             Q        λ
        expected_sarsa    Σπq      λ                      target_probs
        watkins           max q    λ if greedy, else 0
        peng              max q    λ   (and Q = max q)
        retrace           Σπq      λ·min(1, π/μ)          target_probs, behaviour_logprobs
        tree_backup       Σπq      λ·π                    target_probs

    `q` and `target_probs` (π) are `[B, T, A]`; `actions` and `behaviour_logprobs` (log μ of the
    token taken) are `[B, T]`. λ=0 gives the one-step rule, so `watkins` is then Q-learning. `n`
    ends each return with B after n actions: n-step SARSA or, with a `gain`, TTD(λ). At a cut,
    `bootstrap` is the rule's own B, not a state value. The rest is as in `gae`.
    """
    checks.check_choice("rule", rule, RULES)
    checks.check_batch(mask, cu_seqlens, validate, actions=actions)
    checks.check_integers("actions", actions)
    checks.check_table("q", q, mask, "actions")
    if n is not None:
        checks.check_count("n", n)
    policy: Policy = "taken" if rule == "sarsa" else "greedy"
    if rule in ("expected_sarsa", "retrace", "tree_backup"):
        if target_probs is None:
            raise ValueError(
                f"{rule} needs target_probs, the target policy's [B, T, A] probabilities"
            )
        checks.check_like("q", q, target_probs=target_probs)
        policy = target_probs
    read = backend_for(q).read_table
    taken, expected, chance, valid = read(q, actions, mask, policy, result_dtype(rewards, q))
    if validate and not valid:
        outside = (mask != 0) & ((actions < 0) | (actions.long() >= q.shape[-1]))
        advice = "it must index the last dimension of q"
        checks.refuse(outside, actions, "actions", advice, cu_seqlens)
        if isinstance(policy, Tensor):
            _require_distribution(policy, mask != 0, cu_seqlens)

    trace: Tensor | float = 1.0
    if rule in ("sarsa", "peng"):
        taken = expected
    elif rule in ("watkins", "tree_backup"):  # Watkins' rule is tree backup for a greedy policy
        trace = chance
    elif rule == "retrace":
        if behaviour_logprobs is None:
            raise ValueError("retrace needs behaviour_logprobs, the sampler's [B, T] log-probs")
        checks.check_like("mask", mask, behaviour_logprobs=behaviour_logprobs)
        if validate:
            checks.require_finite(mask, cu_seqlens, behaviour_logprobs=behaviour_logprobs)
        trace = chance.log_().sub_(behaviour_logprobs.detach()).exp_().clamp_(max=1)

    return estimate(
        Batch(mask, gamma, truncated, bootstrap, gain, cu_seqlens, validate),
        {"rewards": rewards, "q": expected, "q of the token taken": taken},
        expected=expected,
        taken=taken,
        trace=trace,
        lam=lam,
        n=n or 0,
    ).returns


def _require_distribution(probs: Tensor, action: Tensor, cu_seqlens: Tensor | None) -> None:
    sums, least = probs.sum(-1, dtype=result_dtype(probs)), probs.amin(-1)
    slack = max(1e-3, torch.finfo(probs.dtype).eps) if probs.is_floating_point() else 0
    wrong = action & ~((sums - 1).abs() <= slack)
    checks.refuse(wrong, sums, "the sum of target_probs", "it must be 1", cu_seqlens)
    advice = "give probabilities, which are not negative"
    checks.refuse(action & (least < 0), least, "target_probs", advice, cu_seqlens)
