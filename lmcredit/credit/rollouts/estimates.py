"""Each token's and each turn's credit for the episodes of a file, a chunk at a time."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lmcredit.credit.rollouts.critic import FileCritic
from lmcredit.credit.rollouts.source import Source
from lmcredit.episodes.outcomes import TokenRewards
from lmcredit.episodes.record import Episodes
from lmcredit.episodes.rows import Rollout
from lmcredit.episodes.transcript import turn_numbers
from lmcredit.estimators import checks
from lmcredit.estimators.groups import grpo, rloo
from lmcredit.estimators.returns import gae, mc_returns, n_step_returns
from lmcredit.estimators.turns import turn_gae

_GROUP_RULES = {"grpo": grpo, "rloo": rloo}
_OWN_LAM = {"gae": 0.95, "n-step": 1.0}


@dataclass(frozen=True)
class Estimator:
    name: str
    gamma: float
    lam: float | None
    n: int | None

    def __post_init__(self) -> None:
        checks.check_choice("--estimator", self.name, ("mc", *_OWN_LAM, *_GROUP_RULES))
        checks.check_number("--gamma", self.gamma, 0, 1)
        if self.lam is not None:
            checks.check_number("--lam", self.lam, 0, 1)
            if not self.needs_critic:
                raise ValueError(f"--lam is for gae and n-step; {self.name} has no λ")
        if self.n is not None:
            checks.check_count("--n", self.n)
            if self.name != "n-step":
                raise ValueError(f"--n is for --estimator n-step, not {self.name}")

    @property
    def needs_critic(self) -> bool:
        return self.name in _OWN_LAM

    def by_token(self, paid: TokenRewards, values: Tensor) -> tuple[Tensor, Tensor]:
        """(advantages, returns)"""
        options = {"gamma": self.gamma, "lam": self._lam, **paid.ending}
        if self.name == "gae":
            return gae(paid.rewards, values, paid.mask, **options)
        if self.n is not None:
            options["n"] = self.n
        returns = n_step_returns(paid.rewards, values, paid.mask, **options)
        return returns - values, returns

    def by_turn(self, paid: TokenRewards, values: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        """GAE with a turn as the step. The values discount by action, so the turns must too."""
        place = torch.arange(turns.shape[1]).expand_as(turns)
        starts = turns.new_zeros(turns.shape).scatter_reduce(
            1, turns, place.where(paid.mask, turns.shape[1]), "amin", include_self=False
        )
        discount = self.gamma ** (place - starts.gather(1, turns)).clamp(min=0).double()
        given = (paid.rewards * discount, values, paid.mask, self._lam, turns)
        return turn_gae(*given, gamma=self.gamma * discount, **paid.ending)

    @property
    def _lam(self) -> float:
        return _OWN_LAM[self.name] if self.lam is None else self.lam


class Credited(NamedTuple):
    rollouts: list[Rollout]
    episodes: Episodes
    paid: TokenRewards
    by_token: dict[str, Tensor]  # each [B, T]
    by_turn: dict[str, Tensor]  # each [B, T], read at a turn's first action


@dataclass(frozen=True)
class Crediting:
    source: Source
    estimator: Estimator
    critic: FileCritic | None

    def credit(self, numbers: list[int]) -> Credited:
        rollouts = [self.source.log.rollouts[number] for number in numbers]
        episodes, paid = self.source.paid(numbers)
        if self.critic is None:
            gamma = self.estimator.gamma
            returns = advantages = mc_returns(paid.rewards, paid.mask, gamma=gamma, truncated=False)
            if self.estimator.name in _GROUP_RULES:
                advantages = self._in_groups[numbers, None].where(paid.mask, 0)
            columns = {"advantages": advantages, "returns": returns}
            return Credited(rollouts, episodes, paid, columns, columns)
        valued = self.critic.valuer.evaluate(episodes).to("cpu")
        assert valued.values is not None and valued.bootstrap is not None
        values = valued.values.double().where(paid.mask, 0)
        paid = paid._replace(bootstrap=valued.bootstrap.double())
        turns = turn_numbers([rollout.transcript for rollout in rollouts], paid.mask)
        estimates = (
            self.estimator.by_token(paid, values),
            self.estimator.by_turn(paid, values, turns),
        )
        by_token, by_turn = ({"advantages": a, "returns": g} for a, g in estimates)
        return Credited(rollouts, episodes, paid, by_token | {"values": values}, by_turn)

    @cached_property
    def _in_groups(self) -> Tensor:
        """`[episodes]`, since a group may reach across chunks."""
        groups = torch.tensor(self.source.log.groups)
        return _GROUP_RULES[self.estimator.name](
            self.source.totals, groups, keep=self.source.scored
        )
