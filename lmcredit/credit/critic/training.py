"""The one loop that trains a critic on λ-returns."""

import copy
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from tqdm.auto import trange

from lmcredit.credit.critic.inputs import Row, batches, stacked
from lmcredit.estimators.returns import lambda_returns, mc_returns

_BATCH, _EPOCH_STEPS = 32, 30


class Network(nn.Module):
    """K members side by side. Member k never trains on the rows of fold k."""

    unit: Tensor  # the spread of the returns
    has_dropout = False

    def forward(self, batch: Row, noisy: bool = False) -> Tensor:
        """Each member's values `[K, B, T + 1]`, with dropout if `noisy`."""
        raise NotImplementedError

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For Adam."""
        raise NotImplementedError


N = TypeVar("N", bound=Network)


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed the generators that a fit on this device draws from, and afterwards put them back."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=seed is not None), torch.inference_mode(False):
        if seed is not None:
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[k] for k in gpus),
            ):
                generator.manual_seed(operator.index(seed))
        yield


def mean_and_spread(rows: Sequence[Row], gamma: float) -> tuple[float, float]:
    """The mean of the finished rows' returns, and the standard deviation of all; never 0."""
    every, finished = [], []
    for chosen in batches([len(row.mask) for row in rows]):
        batch = stacked([rows[index]._replace(states=rows[index].mask) for index in chosen])
        returns = mc_returns(batch.rewards, batch.mask, gamma=gamma, truncated=False)
        every.append(returns[batch.mask])
        finished.append(returns[batch.mask & ~batch.cut[:, None]])
    returns, ended = torch.cat(every).double(), torch.cat(finished).double()
    spread = returns.std(correction=0) or returns.abs().max() or 1.0
    return float((ended if len(ended) else returns).mean()), float(spread)


def targets(batch: Row, values: Tensor, lam: float, gamma: float) -> tuple[Tensor, Tensor]:
    """Each member's λ-returns `[K, B, T + 1]`, and the states `[B, T + 1]` that have one.

    A state that ends a turn has no action to take. It gets the return of the action before it, so
    that the step into it is that action's credit.
    """
    members = len(values)
    flat, cut = values.detach().flatten(0, 1), batch.cut.repeat(members)
    last = flat.gather(1, batch.length.repeat(members)[:, None])[:, 0]
    rewards, mask = batch.rewards.repeat(members, 1), batch.mask.repeat(members, 1)
    returns = lambda_returns(
        rewards, flat, mask, lam, gamma=gamma, truncated=cut, bootstrap=last, validate=False
    ).view_as(values)
    place = torch.arange(mask.shape[1], device=mask.device)
    open_end = batch.cut[:, None] & (place == batch.length[:, None])
    ends_turn = pad(batch.mask[:, :-1], (1, 0)) & ~batch.mask & ~open_end
    return returns.where(batch.mask, returns.roll(1, 2)), batch.mask | ends_turn


class Trainer(Generic[N]):
    """Trains `network`, and keeps in `average` the running mean of its weights."""

    def __init__(self, network: N, gamma: float) -> None:
        self.network, self.average, self.gamma = network, copy.deepcopy(network), gamma
        self.optimiser = torch.optim.Adam(network.parameter_groups(), fused=True)

    def fit(
        self,
        rows: Sequence[Row],
        lam: Callable[[int], float],
        max_epochs: int,
        patience: int,
        progress: bool,
    ) -> int:
        """Leave `average` as it was when it best predicted the folds held out; give that epoch."""
        held = [row for row in rows if row.fold >= 0]
        # A lone member's fold teaches nobody.
        shared = [row for row in rows if row.fold < 0] or rows
        best, best_epoch = copy.deepcopy(self.average.state_dict()), 0
        least = self._held_out_error(held)
        passes = min(8, math.ceil(_EPOCH_STEPS * _BATCH / len(shared)))
        for epoch in trange(
            1, max_epochs + 1, desc="fitting", leave=False, delay=1, disable=not progress
        ):
            order = torch.cat([torch.randperm(len(shared), device="cpu") for _ in range(passes)])
            for chosen in order.split(_BATCH):
                self.step([shared[index] for index in chosen.tolist()], lam(epoch), 0.02)
            error = self._held_out_error(held)
            if error < least:
                best, least, best_epoch = copy.deepcopy(self.average.state_dict()), error, epoch
            if epoch - best_epoch >= patience:
                break
        self.average.load_state_dict(best)
        return best_epoch

    @torch.enable_grad()
    def step(self, rows: Sequence[Row], lam: float, blend: float) -> None:
        """One gradient step, after which `average` moves a share `blend` of the way."""
        batch = stacked(rows)
        values = clean = self.network(batch, noisy=True)
        if self.network.has_dropout and (lam < 1 or batch.cut.any()):
            with torch.no_grad():
                clean = self.network(batch)
        squares, where = self._squares(batch, values, clean, lam, held_out=False)
        self.optimiser.zero_grad()
        (squares.sum() / where.sum().clamp(min=1)).backward()
        self.optimiser.step()
        with torch.no_grad():
            for slow, fast in zip(
                self.average.parameters(), self.network.parameters(), strict=True
            ):
                slow.lerp_(fast, blend)

    @torch.no_grad()
    def _held_out_error(self, rows: Sequence[Row]) -> float:
        total = 0.0
        for chosen in batches([len(row.mask) for row in rows]):
            batch = stacked([rows[index] for index in chosen])
            values = self.average(batch)
            total += float(self._squares(batch, values, values, 1.0, held_out=True)[0].sum())
        return total

    def _squares(
        self, batch: Row, values: Tensor, clean: Tensor, lam: float, held_out: bool
    ) -> tuple[Tensor, Tensor]:
        """Squared errors in the network's unit, on each member's own rows or on all the others."""
        wanted, known = targets(batch, clean, lam, self.gamma)
        own = batch.fold == torch.arange(len(values), device=values.device)[:, None]
        where = known & (own == held_out)[..., None]
        return ((values - wanted).where(where, 0) / self.network.unit).square(), where
