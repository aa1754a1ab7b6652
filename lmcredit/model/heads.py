"""Value heads.

A head is any module with `layers`, the indices of the hidden layers that it reads, whose `forward`
maps those layers' states, side by side `[B, T + 1, layers·H]`, to values `[B, T + 1]`. State t is
the one before token t, so state 0 is the prompt's last. A head may look left, never right.
"""

import copy
import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, layer_norm, relu

from lmcredit.backends.layout import result_dtype
from lmcredit.episodes.record import Episodes


def layers_of(head: nn.Module | None) -> tuple[int, ...]:
    layers = () if head is None else getattr(head, "layers", None)
    if head is not None and not (
        isinstance(layers, Sequence) and layers and all(isinstance(k, int) for k in layers)
    ):
        raise TypeError(
            f"a value head needs `layers`, the indices of the hidden layers that it reads, and this"
            f" {type(head).__name__} has none. It then maps [B, T + 1, layers·H] to [B, T + 1]"
        )
    return tuple(layers)  # type: ignore[arg-type]


class ValueHead(nn.Module):
    """A head that we can also fit: standardised input, and a linear, unbounded output."""

    centre: Tensor
    spread: Tensor
    gamma: float | None = None  # the discount of the returns that it was fitted to, if known

    def __init__(self, width: int, layers: Sequence[int], features: int) -> None:
        super().__init__()
        self.width, self.layers = width, tuple(layers)
        self.register_buffer("centre", torch.zeros(width * len(layers)))
        self.register_buffer("spread", torch.ones(width * len(layers)))
        self.output = nn.Linear(features, 1)
        self._quieten()

    def _quieten(self) -> None:
        nn.init.normal_(self.output.weight, std=0.01 / self.output.in_features**0.5)
        nn.init.zeros_(self.output.bias)

    def fresh(self) -> Self:
        """An untrained copy: the same one in every process."""
        head = copy.deepcopy(self).to("cpu", torch.float32).requires_grad_()
        head.gamma, head.centre, head.spread = None, head.centre.zero_(), head.spread.fill_(1)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            for module in head.modules():
                getattr(module, "reset_parameters", lambda: None)()
                if module is head.output:
                    head._quieten()
        return head.to(self.centre.device, self.centre.dtype)

    @property
    def trained(self) -> bool:
        """Whether anything has moved it from `fresh()`: a fit, or a user's own optimiser."""
        pairs = zip(self.state_dict().values(), self.fresh().state_dict().values(), strict=True)
        return not all(torch.allclose(now, new, rtol=1e-5, atol=1e-9) for now, new in pairs)

    def require_gamma(self, gamma: float) -> None:
        if self.gamma is not None and not math.isclose(gamma, self.gamma, rel_tol=1e-9):
            raise ValueError(
                f"the value head was fitted with gamma {self.gamma:g}, so its values are not those"
                f" of gamma {gamma:g}. Use that gamma, or fit the head again"
            )

    def normalise(self, states: Tensor) -> Tensor:
        """Layers and tokens differ in size by orders of magnitude, so each is rescaled first."""
        by_layer = states.to(self.centre.dtype).unflatten(-1, (len(self.layers), self.width))
        return layer_norm(by_layer, [self.width]).flatten(-2)

    def forward(self, states: Tensor) -> Tensor:
        return self.predict((self.normalise(states) - self.centre) / self.spread)

    def predict(self, standardised: Tensor, noise: float = 0.0) -> Tensor:
        """The values, with dropout at the rate `noise`: only a fit asks for any."""
        raise NotImplementedError


class LinearHead(ValueHead):
    """The usual head: one linear map of the last layer."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__(width, [depth], width)

    def predict(self, standardised: Tensor, noise: float = 0.0) -> Tensor:
        return self.output(standardised)[..., 0]


class PooledHead(ValueHead):
    """A projection of each state, joined with its running maximum over the prefix, then an MLP.

    A model's state is built to predict the next token, and forgets what earned a reward some tokens
    back. The maximum remembers it.
    """

    def __init__(self, width: int, depth: int, size: int = 64) -> None:
        super().__init__(width, [depth // 2], size)
        self.project = nn.Linear(width * len(self.layers), size)
        self.mix = nn.Linear(2 * size, size)

    def predict(self, standardised: Tensor, noise: float = 0.0) -> Tensor:
        now = self.project(standardised)
        joined = torch.cat([now, now.cummax(dim=1).values], dim=-1)
        return self.output(relu(self.mix(dropout(joined, noise))))[..., 0]


HEADS: dict[str, type[LinearHead | PooledHead]] = {"pooled": PooledHead, "linear": LinearHead}


def kind_of(head: nn.Module) -> str:
    """Its name in `HEADS` or, for a user's own, its class's."""
    names = {kind: name for name, kind in HEADS.items()}
    return names.get(type(head), f"class {type(head).__name__}")  # type: ignore[arg-type]


def split_values(of_states: Tensor, episodes: Episodes) -> tuple[Tensor, Tensor]:
    """A head's output `[B, T + 1]` as the values at the actions and the bootstrap."""
    if of_states.shape != (shape := (len(episodes), episodes.mask.shape[1] + 1)):
        raise ValueError(
            f"the value head gave {list(of_states.shape)}; it must give [B, T + 1] = {list(shape)}"
        )
    of_states = of_states.to(result_dtype(of_states))
    after = of_states.gather(1, episodes.lengths[:, None])[:, 0]
    return of_states[:, :-1].where(episodes.mask, 0), after.where(episodes.truncated, 0)
