"""From logits to tokens: the top-k and top-p filters, and drawing."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lmcredit.backends.layout import result_dtype
from lmcredit.episodes.record import Sampling

_BLOCK = 256


def require_numbers(logprobs: Tensor) -> None:
    if logprobs.isnan().any():
        raise ValueError("the model's logits hold NaN or inf; have its weights diverged?")


def choose(
    logits: Tensor, sources: Tensor, uniforms: Tensor, temperature: float, sampling: Sampling
) -> tuple[Tensor, Tensor, Tensor]:
    """As `draw`, under the filters: tokens, their unfiltered log-probs, and their real ones."""
    if not filters(sampling):
        tokens, logprobs = draw(logits, sources, uniforms, temperature)
        return tokens, logprobs, logprobs
    scaled = _scaled(logits, temperature)
    tokens, real = draw(_filtered(scaled, sampling), sources, uniforms, 1.0)
    return tokens, scaled[sources, tokens] - scaled.logsumexp(1)[sources], real


def choose_other(
    logits: Tensor, excluded: Tensor, uniforms: Tensor, temperature: float, sampling: Sampling
) -> Tensor:
    """A token for each row, drawn under the filters and then given that it is not excluded[row]."""
    scaled, column = _scaled(logits, temperature), excluded[:, None]
    others = _filtered(scaled, sampling).scatter(1, column, -math.inf)
    # The next best is in if any is. Rounding may have put it just outside a filter's edge.
    best, place = scaled.scatter_(1, column, -math.inf).max(1, keepdim=True)
    rows = torch.arange(len(others), device=others.device)
    tokens, logprobs = draw(others.scatter_(1, place, best), rows, uniforms, 1.0)
    require_numbers(logprobs)
    return tokens


def odds(
    logits: Tensor, tokens: Tensor, temperature: float, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """log p and log(1 − p) of each row's token under the filters, which it is known to pass."""
    scaled, column = _scaled(logits, temperature), tokens[:, None]
    taken = scaled.gather(1, column)[:, 0]
    require_numbers(taken)
    if sampling.top_k == 1:
        return torch.zeros_like(taken), torch.full_like(taken, -math.inf)
    lead = taken - _filtered(scaled, sampling).scatter_(1, column, -math.inf).logsumexp(1)
    return logsigmoid(lead), logsigmoid(-lead)


def filters(sampling: Sampling) -> bool:
    return sampling.top_k > 0 or sampling.top_p < 1


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    """A copy, at least in float32, whose largest entry is 0 in each row."""
    logits = logits.to(result_dtype(logits))
    return (logits - logits.amax(1, keepdim=True)).div_(temperature)


def _filtered(scaled: Tensor, sampling: Sampling) -> Tensor:
    """−inf for all but the `top_k` best, and then all but the fewest that hold `top_p` of the rest.

    Tokens that tie with the last one kept stay too, except that greedy takes the first.
    """
    if not filters(sampling):
        return scaled
    if sampling.top_k == 1:
        return torch.full_like(scaled, -math.inf).scatter_(1, scaled.argmax(1, keepdim=True), 0)
    if 0 < sampling.top_k < scaled.shape[1]:
        rising = scaled.topk(sampling.top_k).values.flip(1)
    elif scaled.is_cpu:  # NumPy sorted 64 × 49,152 logits in 21 ms, and torch in 347
        rising = torch.from_numpy(np.sort(scaled.numpy()))
    else:
        rising = scaled.sort().values
    lowest = rising[:, :1]
    if sampling.top_p < 1:
        mass = rising.exp().cumsum(1)
        dropped = (mass <= (1 - sampling.top_p) * mass[:, -1:]).sum(1, keepdim=True)
        lowest = rising.gather(1, dropped.clamp(max=rising.shape[1] - 1))
    return scaled.masked_fill(scaled < lowest, -math.inf)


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
