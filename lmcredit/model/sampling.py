"""The sampling loop. Rows with the same prefix share one row of the model until they part."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lmcredit.backends.layout import result_dtype, widest_float
from lmcredit.model import LanguageModel
from lmcredit.model.decoding import Decoder

_BLOCK = 256


class Samples(NamedTuple):
    completions: list[list[int]]
    truncated: list[bool]
    logprobs: Tensor  # [B, T]
    states: Tensor  # [B, T + 1, layers·H], before each token and after a cut row's last


def sample_batch(
    lm: LanguageModel,
    decoder_class: type[Decoder],
    prompts: Sequence[list[int]],
    uniforms: Tensor,
    temperature: float,
    stops: Collection[int],
    layers: Sequence[int],
) -> Samples:
    """One completion for each prompt. `uniforms` `[B, max_new_tokens]` is all the randomness."""
    count, limit = uniforms.shape
    distinct: dict[tuple[int, ...], int] = {}
    slots = [distinct.setdefault(tuple(prompt), len(distinct)) for prompt in prompts]
    decoder = decoder_class(lm, [list(prompt) for prompt in distinct], layers, count, limit)
    uniforms = uniforms.to(decoder.device, widest_float(decoder.device))
    completions: list[list[int]] = [[] for _ in prompts]
    logprobs = uniforms.new_zeros(count, limit, dtype=result_dtype(decoder.logits))
    states = []

    live = list(range(count))
    for step in range(limit + 1):
        rows, sources = torch.tensor([live, slots], device=decoder.device)
        states.append(decoder.states.new_zeros(count, decoder.states.shape[1]))
        states[-1][rows] = decoder.states[sources]
        if step == limit:
            break
        tokens, logprobs[rows, step] = draw(
            decoder.logits, sources, uniforms[rows, step], temperature
        )
        growing = {}
        for row, slot, token in zip(live, slots, tokens.tolist(), strict=True):
            completions[row].append(token)
            if token not in stops:
                growing[row] = slot, token
        live = list(growing)
        if not live or (step == limit - 1 and not layers):  # only a critic needs the last token fed
            break
        children = _seat(list(dict.fromkeys(growing.values())))
        seats = {child: seat for seat, child in enumerate(children)}
        slots = [seats[child] for child in growing.values()]
        decoder.advance(*zip(*children, strict=True))

    width = max(map(len, completions))
    states += [torch.zeros_like(states[0])] * (width + 1 - len(states))
    if logprobs.isnan().any():
        raise ValueError("the model's logits hold NaN or inf; have its weights diverged?")
    truncated = [ids[-1] not in stops for ids in completions]
    return Samples(completions, truncated, logprobs[:, :width], torch.stack(states, dim=1))


def _seat(children: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Order (parent, token) pairs so that as many as can stay in their parent's row."""
    heirs = {child[0]: child for child in children if child[0] < len(children)}
    others = (child for child in children if heirs.get(child[0]) != child)
    return [heirs.get(row) or next(others) for row in range(len(children))]


def draw(
    logits: Tensor, sources: Tensor, uniforms: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs: entry i inverts the CDF of logits[sources[i]] at uniforms[i].

    It finds a block of tokens and then the token, so no long sum rounds the rare ones away.
    `logits` is overwritten.
    """
    weights = logits.to(result_dtype(logits))
    weights -= weights.amax(1, keepdim=True)
    (weights if temperature == 1 else weights.div_(temperature)).exp_()
    size = weights.shape[1]
    whole = size // _BLOCK * _BLOCK
    sums = weights[:, :whole].unflatten(1, (size // _BLOCK, _BLOCK)).sum(2)
    blocks = torch.cat([sums, weights[:, whole:].sum(1, keepdim=True)], 1).to(uniforms.dtype)[
        sources
    ]
    block, within = _invert(blocks, uniforms[:, None])

    columns = block * _BLOCK + torch.arange(_BLOCK, device=block.device)
    inner = weights[sources[:, None], columns.clamp(max=size - 1)].where(columns < size, 0)
    place, _ = _invert(inner.to(uniforms.dtype), within)
    chance = inner.gather(1, place)[:, 0] / blocks.sum(1)
    return columns.gather(1, place)[:, 0].clamp(max=size - 1), chance.log().to(weights.dtype)


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that each uniform falls in (never one of weight 0), and what share into it."""
    cumulative = weights.cumsum(1)
    target = uniforms.clamp(0, 1 - torch.finfo(weights.dtype).eps) * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, target, right=True).clamp(max=weights.shape[1] - 1)
    return index, 1 - (cumulative.gather(1, index) - target) / weights.gather(1, index)
