"""Fitting the value head on a frozen backbone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmcredit.credit.critic.inputs import Reader, Row, batches, labelled, stacked
from lmcredit.credit.critic.quality import Quality, audit
from lmcredit.credit.critic.training import Network, Trainer, mean_and_spread, seeded, targets
from lmcredit.episodes.outcomes import TokenRewards
from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks
from lmcredit.estimators.returns import mc_returns
from lmcredit.estimators.statistics import explained_variance
from lmcredit.model.actor_critic import ActorCritic
from lmcredit.model.heads import ValueHead

_RATE, _DECAY, _DROPOUT, _PATIENCE = 1e-3, 0.1, 0.3, 6


class Fit(NamedTuple):
    explained_variance: float  # of the Monte Carlo returns of `held_out`, over all prompts
    held_out: Tensor  # rows that the fit never trained on
    epochs: int
    quality: Quality  # as of a `Critic`: on those rows, and on those that said when to stop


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
    the rows is kept for the reported figures, and a tenth decides when to stop. A head that does
    worse there than a constant is shrunk toward it until it does not. The episodes' recorded values
    are stale afterwards: `model.rescore` renews them.
    """
    if model.value_head is None:
        raise ValueError("this model has no value head to fit")
    if not isinstance(model.value_head, ValueHead):
        raise TypeError(
            f"only a subclass of ValueHead can be fitted, and a {type(model.value_head).__name__}"
            " is none. Train it on `value_loss`, or use `fit_critic`"
        )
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

    with seeded(seed, model.device):
        head = model.value_head.fresh()
        shuffled = usable[torch.randperm(len(usable), device="cpu")]
        folds = torch.full((len(episodes),), -1).index_fill(0, shuffled[: tested + checked], 0)
        reader = Reader(model, head.layers, head.normalise)
        every = labelled(reader.rows(episodes, progress), paid, folds)
        rows = [every[row] for row in shuffled.tolist()]
        test, unseen = rows[:tested], rows[: tested + checked]
        trainer = Trainer(_Alone(head, rows[len(unseen) :], gamma), gamma)
        epochs = trainer.fit(rows[tested:], lambda _: lam, max_epochs, _PATIENCE, progress)
        fitted = trainer.average
        if held_out:
            fitted.shrink(*_judged(fitted, test, gamma))
        values, returns = _judged(fitted, test, gamma)
        score = float(
            explained_variance(values, returns, torch.ones_like(values, dtype=torch.bool))
        )
        quality = audit(fitted, reader, episodes[shuffled[: len(unseen)]], unseen, gamma)
    model.value_head.load_state_dict(fitted.finished().state_dict())
    model.value_head.gamma = gamma
    return Fit(score, shuffled[:tested].sort().values, epochs, quality)


class _Alone(Network):
    """A value head as a network of one member. It learns the returns less their mean, in units of
    their spread, so that one learning rate suits every reward."""

    has_dropout = True

    def __init__(self, head: ValueHead, rows: Sequence[Row], gamma: float) -> None:
        super().__init__()
        states = torch.cat([row.states for row in rows[:1024]])
        spread, centre = torch.std_mean(states, 0, correction=0)
        self.head, head.centre, head.spread = head, centre, spread + 1e-3
        self.start, self.unit = states.new_tensor(mean_and_spread(rows, gamma))

    def forward(self, batch: Row, noisy: bool = False) -> Tensor:
        standardised = (batch.states - self.head.centre).div_(self.head.spread)
        return self.start + self.unit * self.head.predict(standardised, _DROPOUT * noisy)[None]

    def parameter_groups(self) -> list[dict[str, Any]]:
        weights = [p for p in self.parameters() if p.ndim > 1]
        biases = [p for p in self.parameters() if p.ndim <= 1]
        return [
            {
                "params": weights,
                "lr": _RATE,
                "weight_decay": _DECAY,
                "decoupled_weight_decay": True,
            },
            {"params": biases, "lr": _RATE, "weight_decay": 0.0},
        ]

    def shrink(self, values: Tensor, returns: Tensor) -> None:
        """If these values do worse than a constant, scale them by what fits the returns best."""
        for origin, target in (self.start, self.start), (values.mean(), returns.mean()):
            said, true = values - origin, returns - target
            if (true - said).square().sum() > true.square().sum():
                factor = ((said @ true) / (said @ said)).clamp(min=0)
                values = self.start + factor * (values - self.start)
                self._scale_output(factor)

    @torch.no_grad()
    def finished(self) -> ValueHead:
        """The head, in the reward's own units."""
        self._scale_output(self.unit)
        self.head.output.bias.add_(self.start)
        return self.head

    @torch.no_grad()
    def _scale_output(self, factor: Tensor) -> None:
        for parameter in self.head.output.parameters():
            parameter.mul_(factor)


@torch.no_grad()
def _judged(network: Network, rows: Sequence[Row], gamma: float) -> list[Tensor]:
    """The values and the Monte Carlo returns at all these rows' actions."""
    parts = []
    for chosen in batches([len(row.mask) for row in rows]):
        batch = stacked([rows[index] for index in chosen])
        values = network(batch)
        parts.append([x[0][batch.mask] for x in (values, targets(batch, values, 1.0, gamma)[0])])
    return [torch.cat(part) for part in zip(*parts, strict=True)]
