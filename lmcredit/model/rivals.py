"""A second draw at each state of an episode: the token that might have been, and its state."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lmcredit.backends.layout import widest_float
from lmcredit.episodes.record import Episodes, Stretch
from lmcredit.model.actor_critic import ActorCritic
from lmcredit.model.attachments import evaluating
from lmcredit.model.drawing import choose

_ROWS, _CACHED_TOKENS = 128, 16384  # in one batch


class Rivals(NamedTuple):
    """The draws that differ from the token that was taken."""

    rows: Tensor  # [N]
    positions: Tensor  # [N]
    tokens: Tensor  # [N]
    logprobs: Tensor  # [N], as drawn
    states: Tensor  # [N, layers·H], after the token


@torch.no_grad()
def draw_rivals(
    model: ActorCritic, episodes: Episodes, wanted: Tensor, layers: Sequence[int]
) -> Iterator[Rivals]:
    """Draw again, as the episodes were drawn, where `wanted` `[B, T]`; a batch of rows at a time.

    The model is fed each row once, and each rival that differs once.
    """
    stretches = sorted(episodes.sequences(), key=lambda part: -len(part.context) - len(part.ids))
    uniforms = torch.rand(wanted.shape, dtype=torch.float64, device="cpu")
    uniforms = uniforms.to(model.device, widest_float(model.device))
    flags = wanted.tolist()
    while stretches:
        longest = len(stretches[0].context) + len(stretches[0].ids)
        count = max(1, min(_ROWS, _CACHED_TOKENS // longest))
        batch, stretches = stretches[:count], stretches[count:]
        with evaluating(model.lm):
            steps = list(_walk(model, episodes, batch, flags, uniforms, layers))
        if steps:
            yield Rivals(*map(torch.cat, zip(*steps, strict=True)))


def _walk(
    model: ActorCritic,
    episodes: Episodes,
    live: list[Stretch],
    wanted: list[list[bool]],
    uniforms: Tensor,
    layers: Sequence[int],
) -> Iterator[Rivals]:
    """Follow the rows token by token. The rivals take seats behind them, for one step."""
    width = max(len(part.ids) for part in live)
    decoder = model.decoder_class(model.lm, layers).start([part.context for part in live])
    for step in range(width):
        asked = [
            (seat, part.row, part.start + step, part.ids[step])
            for seat, part in enumerate(live)
            if step < len(part.ids) and wanted[part.row][part.start + step]
        ]
        seats, rows, positions, taken = episodes.token_ids.new_tensor(asked).view(-1, 4).T
        tokens, logprobs = taken, uniforms.new_zeros(0)
        if asked:
            rule = episodes.temperature, episodes.sampling
            tokens, _, logprobs = choose(decoder.logits, seats, uniforms[rows, positions], *rule)
        differs = tokens != taken
        staying = [seat for seat, part in enumerate(live) if step + 1 < len(part.ids)]
        live = [live[seat] for seat in staying]
        if not live and not differs.any():
            return
        decoder.advance(
            staying + seats[differs].tolist(),
            [part.ids[step] for part in live] + tokens[differs].tolist(),
        )
        if differs.any():
            found = [x[differs] for x in (rows, positions, tokens, logprobs)]
            yield Rivals._make([*found, decoder.states[len(live) :].clone()])
