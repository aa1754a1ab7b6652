"""The fitted critic's network: several small members, each reading a row from left to right."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, layer_norm, pad, silu

from lmcredit.credit.critic.inputs import Row
from lmcredit.credit.critic.quality import surprise
from lmcredit.credit.critic.training import Network, mean_and_spread

MEMBERS = 5
_PROJECTED, _HIDDEN, _SUMMARY, _QUANTILES = 16, 32, 19, 65


def normalise(states: Tensor, layers: int) -> Tensor:
    """Layers and tokens differ in size by orders of magnitude, so each is rescaled."""
    by_layer = states.float().unflatten(-1, (layers, -1))
    return layer_norm(by_layer, by_layer.shape[-1:]).flatten(-2)


class Ensemble(Network):
    """With u a projection of the policy's state, and (a, b) an MLP of x:  V = a + u₀·(1 + b).

    x holds u, three memories of it (its first value, its running maximum, and its sum weighted by
    1 − p), and a summary of the position, the log-probs and the prefix scores. `stride` is the
    number of tokens between those scores, or 0 if there are none.
    """

    centre: Tensor  # of the states
    spread: Tensor
    quantiles: Tensor  # of the prefix scores
    start: Tensor  # the mean return
    horizon: Tensor  # the longest row
    tokens: Tensor  # in the first fit

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.register_buffer("quantiles", torch.zeros(_QUANTILES))
        for name in ("start", "unit", "horizon", "tokens"):
            self.register_buffer(name, torch.ones(()))
        project = torch.randn(width, MEMBERS * _PROJECTED) * 0.1 / width**0.5
        project[:, ::_PROJECTED] = 0  # u₀, so that the network starts as a constant
        self.project, inputs = nn.Parameter(project), _SUMMARY + 4 * _PROJECTED
        self.first, self.second = _Layer(inputs, _HIDDEN), _Layer(_HIDDEN, _HIDDEN)
        self.output = _Layer(inputs + _HIDDEN, 2, 0.0)

    @torch.no_grad()
    def standardise(self, rows: Sequence[Row], gamma: float, horizon: int) -> None:
        some = rows[:: 1 + len(rows) // 1024]
        spread, self.centre = torch.std_mean(torch.cat([row.states for row in some]), 0)
        self.spread = spread + 1e-3
        scores = torch.cat([row.scores for row in rows])
        if len(known := scores[scores.isfinite()].sort().values):
            self.quantiles = known[torch.arange(_QUANTILES) * (len(known) - 1) // (_QUANTILES - 1)]
        figures = *mean_and_spread(rows, gamma), horizon, len(scores)
        self.start, self.unit, self.horizon, self.tokens = map(scores.new_tensor, figures)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The penalties are priors, so they weigh less with more tokens to learn from. Beside
        prefix scores the states have little to add, and are held back much harder."""
        others = [p for p in self.parameters() if p is not self.project]
        width, tokens = len(self.project), max(float(self.tokens), 2000)
        penalty = (12 if self.stride else 0.2) * width / tokens
        return [
            {"params": others, "lr": 5e-3, "weight_decay": 10 / tokens},
            {"params": [self.project], "lr": 0.05 / width**0.75, "weight_decay": penalty},
        ]

    def forward(self, batch: Row, noisy: bool = False) -> Tensor:
        with torch.autocast(self.unit.device.type, enabled=False):  # a step in value is small
            weight = self.project / self.spread[:, None]
            now = batch.states @ weight - self.centre @ weight
            now = now.unflatten(2, (MEMBERS, -1)).permute(2, 0, 1, 3).contiguous()
            summed = (surprise(batch.logprobs)[..., None] * now).cumsum(2) / self.horizon**0.5
            memories = now[:, :, :1].expand_as(now), summed, now.cummax(2).values
            summary = self._summary(batch).expand(MEMBERS, -1, -1, -1)
            x = torch.cat([summary, now, *memories], 3).flatten(1, 2)
            hidden = silu(self.second(silu(self.first(x))))
            a, b = self.output(torch.cat([x, hidden], 2)).view(*now.shape[:3], 2).unbind(3)
            return self.start + self.unit * (a + now[..., 0] * (1 + b))

    def _summary(self, batch: Row) -> Tensor:
        """`[B, T + 1, _SUMMARY]`: the position, the log-probs and the prefix scores so far."""
        known = batch.scores.isfinite()
        place = torch.arange(known.shape[1], device=known.device).expand_as(known)
        latest = place.where(known, 0).cummax(1).values
        scores, heard = batch.scores.gather(1, latest).nan_to_num(), known.gather(1, latest)
        spread, centre = torch.std_mean(self.quantiles)
        size = ((scores - centre) / spread.where(spread > 0, 1)).clamp(-5, 5)
        below = sum(
            torch.searchsorted(self.quantiles, scores, right=side) for side in (False, True)
        )
        rank = torch.special.ndtri((below + 1) / (2 * _QUANTILES + 2))
        levels = torch.stack([size, rank]).where(heard, 0)
        logprobs = batch.logprobs.clamp(min=-12) / 4
        progress = (place / self.horizon).clamp(max=1)
        columns = [
            *levels,
            *self._recent(levels, 0.5),
            *self._recent(levels, 0.8),
            *(levels * progress),
            levels[0].cummax(1).values,
            levels[0].cummin(1).values,
            2 * progress - 1,
            (place + 1.0).rsqrt() * 2,
            ((1 - progress) * self.horizon + 1).rsqrt() * 2,
            (place - latest).clamp(max=self.stride) / max(1, self.stride),
            logprobs,
            surprise(batch.logprobs),
            logprobs.cummin(1).values,
            logprobs.cumsum(1) / self.horizon,
            surprise(batch.logprobs).cumsum(1) / self.horizon,
        ]
        return torch.stack(columns, 2)

    def _recent(self, levels: Tensor, decay: float) -> Tensor:
        """A moving average of the last 12 scores."""
        if not self.stride:
            return levels
        weights = (1 - decay) * decay ** torch.arange(11, -1, -1, device=levels.device)
        padded = pad(levels.flatten(0, 1), (11 * self.stride, 0))
        return conv1d(padded[:, None], weights[None, None], dilation=self.stride).view_as(levels)


class _Layer(nn.Module):
    """One linear map for each member."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(MEMBERS, inputs, outputs) * gain / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(MEMBERS, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)
