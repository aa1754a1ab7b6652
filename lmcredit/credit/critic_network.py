"""The fitted critic's network: several small members, each reading a row from left to right."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, dropout, layer_norm, pad, silu

from lmcredit.credit.critic_inputs import Row
from lmcredit.credit.critic_quality import surprise
from lmcredit.credit.critic_training import Network, mean_and_spread

MEMBERS = 5
_PROJECTED, _HIDDEN, _SUMMARY, _QUANTILES = 16, 32, 19, 65
H = {
    "lr": 3e-3,
    "plr": 1e-3,
    "wd": 0.1,
    "pwd": 10.0,
    "drop": 0.0,
    "link": False,
    "mem": 1.0,
    "noise": 0.0,
}


def normalise(states: Tensor, layers: int) -> Tensor:
    """Layers and tokens differ in size by orders of magnitude, so each is rescaled."""
    by_layer = states.float().unflatten(-1, (layers, -1))
    return layer_norm(by_layer, by_layer.shape[-1:]).flatten(-2)


class Ensemble(Network):
    """V = linear(x) + MLP(x)."""

    centre: Tensor
    spread: Tensor
    quantiles: Tensor
    start: Tensor
    horizon: Tensor

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.stride = max(1, stride)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.register_buffer("quantiles", torch.zeros(_QUANTILES))
        for name in ("start", "unit", "horizon"):
            self.register_buffer(name, torch.ones(()))
        inputs = _SUMMARY + 4 * _PROJECTED
        self.project = nn.Parameter(torch.randn(width, MEMBERS * _PROJECTED) * 0.1 / width**0.5)
        self.project.data[:, ::_PROJECTED] = 0
        self.lead = 0.0 if H.get("lead0") else 1.0
        self.first, self.second = _Layer(inputs, _HIDDEN), _Layer(_HIDDEN, _HIDDEN)
        self.output = _Layer(inputs + _HIDDEN, 2, 0.0)

    @torch.no_grad()
    def standardise(self, rows: Sequence[Row], gamma: float, horizon: int) -> None:
        spread, self.centre = torch.std_mean(torch.cat([row.states for row in rows[:1024]]), 0)
        self.spread = spread + 1e-3
        scores = torch.cat([row.scores for row in rows])
        if len(known := scores[scores.isfinite()].sort().values):
            self.quantiles = known[torch.linspace(0, len(known) - 1, _QUANTILES).long()]
        start, unit = mean_and_spread(rows, gamma)
        self.start.fill_(start), self.unit.fill_(unit), self.horizon.fill_(horizon)

    def parameter_groups(self) -> list[dict[str, Any]]:
        others = [p for p in self.parameters() if p is not self.project]
        rate = H["plr"] * (1536 / len(self.project)) ** 0.5
        return [
            {"params": others, "lr": H["lr"], "weight_decay": H["wd"]},
            {"params": [self.project], "lr": rate, "weight_decay": H["pwd"]},
        ]

    def forward(self, batch: Row, noisy: bool = False) -> Tensor:
        weight = self.project / self.spread[:, None]
        now = batch.states @ weight - self.centre @ weight
        now = now.unflatten(2, (MEMBERS, -1)).permute(2, 0, 1, 3)
        if noisy and H["noise"]:
            now = now + H["noise"] * torch.randn_like(now)
        summed = (surprise(batch.logprobs)[..., None] * now).cumsum(2) / self.horizon**0.5
        memory = [now[:, :, :1].expand_as(now), summed, now.cummax(2).values]
        summary = self._summary(batch).expand(MEMBERS, -1, -1, -1)
        x = torch.cat([summary, now, *(H["mem"] * m for m in memory)], 3).flatten(1, 2)
        hidden = silu(self.second(silu(self.first(dropout(x, H["drop"] * noisy)))))
        z, gate = self.output(torch.cat([x, hidden], 2)).view(*now.shape[:3], 2).unbind(3)
        z = z + now[..., 0] * (self.lead + gate)
        if H["link"]:
            return (2 * z).sigmoid()
        return self.start + self.unit * z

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
            (place - latest).clamp(max=self.stride) / self.stride,
            logprobs,
            surprise(batch.logprobs),
            logprobs.cummin(1).values,
            logprobs.cumsum(1) / self.horizon,
            surprise(batch.logprobs).cumsum(1) / self.horizon,
        ]
        return torch.stack(columns, 2)

    def _recent(self, levels: Tensor, decay: float) -> Tensor:
        """A moving average of the last 12 scores."""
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
