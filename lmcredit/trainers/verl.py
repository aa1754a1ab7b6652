"""A drop-in for verl's GAE. Importing this module changes nothing in verl; `install()` does."""

from collections.abc import Callable

from torch import Tensor

from lmcredit.estimators.returns import gae
from lmcredit.estimators.rewards import fold_rewards
from lmcredit.estimators.statistics import whiten


def compute_gae_advantage_return(
    token_level_rewards: Tensor,
    values: Tensor,
    response_mask: Tensor,
    gamma: Tensor | float,
    lam: Tensor | float,
    *,
    truncated: Tensor | bool = False,
    bootstrap: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(whitened advantages, returns), each `[B, T]`: verl's numbers at the actions, 0 elsewhere.

    A reward on a masked token, which verl loses, goes to the action before it. verl does not say
    how a response ended, so unless `truncated` and `bootstrap` are given, each one terminated.
    """
    rewards = fold_rewards(token_level_rewards, response_mask)
    advantages, returns = gae(
        rewards, values, response_mask, lam, gamma=gamma, truncated=truncated, bootstrap=bootstrap
    )
    return whiten(advantages, response_mask, validate=False), returns


def install() -> Callable[[], None]:
    """Make verl's trainer call the drop-in, in this process. Returns a function that undoes it."""
    from verl.trainer.ppo import core_algos

    original = core_algos.compute_gae_advantage_return
    core_algos.compute_gae_advantage_return = compute_gae_advantage_return
    return lambda: setattr(core_algos, "compute_gae_advantage_return", original)
