"""Fitting the value head on a frozen backbone."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import trange

from lmcredit.episodes.outcomes import TokenRewards
from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks
from lmcredit.estimators.returns import lambda_returns, mc_returns
from lmcredit.estimators.statistics import explained_variance
from lmcredit.model.actor_critic import ActorCritic
from lmcredit.model.heads import ValueHead, kind_of

_BATCH, _RATE, _DECAY, _DROPOUT, _PATIENCE, _EPOCH_STEPS = 32, 1e-3, 0.1, 0.3, 6, 30


class Fit(NamedTuple):
    explained_variance: float  # of the Monte Carlo returns, on rows that the fit never saw
    held_out: Tensor  # those rows
    epochs: int


def fit_value_head(
    model: ActorCritic,
    episodes: Episodes,
    paid: TokenRewards,
    *,
    lam: float = 1.0,
    gamma: float = 1.0,
    held_out: float = 0.1,
    max_epochs: int = 60,
    seed: int = 0,
    progress: bool = True,
) -> Fit:
    """Train `model.value_head` afresh on the λ-returns of `paid`, from `token_rewards`.

    λ=1 is Monte Carlo. Truncated rows bootstrap from the head as it learns. A share `held_out` of
    the rows is kept for the reported explained variance, and a tenth decides when to stop. The
    episodes' recorded values are stale afterwards: `model.rescore` renews them.
    """
    if model.value_head is None:
        raise ValueError("this model has no value head to fit")
    checks.check_number("lam", lam, 0, 1)
    checks.check_number("held_out", held_out, 0, 0.8)
    checks.check_count("max_epochs", max_epochs)
    checks.check_like("episodes.mask", episodes.mask, rewards=paid.rewards)
    mc_returns(paid.rewards, paid.mask, gamma=gamma, truncated=False)  # refuse bad input now
    if not paid.rewards.any():
        raise ValueError("no episode has any reward, so a critic has nothing to learn")
    usable = paid.mask.any(1).nonzero()[:, 0].cpu()
    tested, checked = max(1, round(held_out * len(usable))), max(1, len(usable) // 10)
    if len(usable) <= tested + checked:
        raise ValueError(f"{len(usable)} episodes are too few to fit a critic and test it")

    head = model.new_head(kind_of(model.value_head))
    data = _Data(model, head, episodes, paid, gamma, progress)
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(seed)
        shuffled = usable[torch.randperm(len(usable))]
        test, check, train = shuffled.tensor_split([tested, tested + checked])
        data.standardise(head, train)
        with torch.enable_grad():
            head, epochs = _train(head, data, train, check, lam, max_epochs, progress)
    with torch.no_grad():
        score = float(explained_variance(*data.judge(head, test)))
        head.output.weight.mul_(data.unit)
        head.output.bias.mul_(data.unit)
    model.value_head.load_state_dict(head.state_dict())
    return Fit(score, test.sort().values, epochs)


class _Data:
    """The backbone's states, read once and kept unpadded, and rewards in units of their spread."""

    @torch.no_grad()
    def __init__(
        self,
        model: ActorCritic,
        head: ValueHead,
        episodes: Episodes,
        paid: TokenRewards,
        gamma: float,
        progress: bool,
    ) -> None:
        episodes, self.gamma = episodes.to(model.device), gamma
        self.states: list[Tensor] = []
        steps = trange(
            0, len(episodes), 256, desc="reading", leave=False, delay=1, disable=not progress
        )
        for start in steps:
            reading, seen = model.read(episodes[start : start + 256])
            self.states += head.normalise(reading.states).split(seen.sum(1).tolist())
        self.lengths, self.mask = episodes.lengths, paid.mask.to(model.device)
        self.truncated = episodes.truncated & torch.as_tensor(paid.truncated, device=model.device)
        returns = mc_returns(paid.rewards, paid.mask, gamma=gamma, truncated=False).to(model.device)
        finished = self.mask & ~self.truncated[:, None]
        self.unit = float(returns[self.mask].std(correction=0) or returns.abs().max())
        self.start = float(returns[finished if finished.any() else self.mask].mean()) / self.unit
        self.rewards = paid.rewards.to(model.device) / self.unit

    @torch.no_grad()
    def standardise(self, head: ValueHead, rows: Tensor) -> None:
        spread, centre = torch.std_mean(
            torch.cat([self.states[row] for row in rows[:1024]]), 0, correction=0
        )
        head.centre, head.spread = centre, spread + 1e-3
        head.output.bias.fill_(self.start)
        for states in self.states:
            states.sub_(head.centre).div_(head.spread)

    def values_and_targets(
        self, head: ValueHead, rows: Tensor, lam: float = 1.0, noise: float = 0.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(values, targets, mask) for these rows. Targets come from the head without dropout."""
        states = pad_sequence([self.states[row] for row in rows.tolist()], batch_first=True)
        width = min(states.shape[1], self.mask.shape[1])
        values, mask, cut = (
            head.predict(states, noise),
            self.mask[rows, :width],
            self.truncated[rows],
        )
        with torch.no_grad():
            clean = head.predict(states) if noise and (lam < 1 or cut.any()) else values
        targets = lambda_returns(
            self.rewards[rows, :width],
            clean[:, :width],
            mask,
            lam,
            gamma=self.gamma,
            truncated=cut,
            bootstrap=clean.gather(1, (self.lengths[rows] * cut)[:, None])[:, 0],
        )
        return values[:, :width], targets, mask

    def judge(self, head: ValueHead, rows: Tensor) -> list[Tensor]:
        """The same against Monte Carlo returns, flat, a batch at a time to bound the padding."""
        batches = (self.values_and_targets(head, batch) for batch in rows.split(_BATCH))
        return [torch.cat([x.flatten() for x in parts]) for parts in zip(*batches, strict=True)]


def _train(
    head: ValueHead,
    data: _Data,
    train: Tensor,
    check: Tensor,
    lam: float,
    epochs: int,
    progress: bool,
) -> tuple[ValueHead, int]:
    """The running average of the weights, at the epoch where it best predicted the `check` rows."""
    weights = [p for p in head.parameters() if p.ndim > 1]
    biases = [p for p in head.parameters() if p.ndim == 1]
    groups: list[dict[str, Any]] = [{"params": weights}, {"params": biases, "weight_decay": 0.0}]
    optimiser = torch.optim.AdamW(groups, lr=_RATE, weight_decay=_DECAY, fused=True)
    average, best, least, best_epoch = copy.deepcopy(head), head, math.inf, 0
    passes = math.ceil(_EPOCH_STEPS * _BATCH / len(train))
    for epoch in trange(1, epochs + 1, desc="fitting", leave=False, delay=1, disable=not progress):
        for rows in torch.cat([train[torch.randperm(len(train))] for _ in range(passes)]).split(
            _BATCH
        ):
            optimiser.zero_grad()
            _error(*data.values_and_targets(head, rows, lam, _DROPOUT)).backward()
            optimiser.step()
            for slow, fast in zip(average.parameters(), head.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.02)
        with torch.no_grad():
            error = float(_error(*data.judge(average, check)))
        if error < least:
            best, least, best_epoch = copy.deepcopy(average), error, epoch
        if epoch - best_epoch >= _PATIENCE:
            break
    return best, best_epoch


def _error(values: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    return (values - targets)[mask].square().mean()
