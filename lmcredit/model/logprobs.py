"""Log-probs and entropy from the input of the LM head, without ever holding all the logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lmcredit.backends.layout import result_dtype
from lmcredit.episodes.record import Sampling
from lmcredit.model import LanguageModel
from lmcredit.model.attachments import around_head, bare_head, evaluating, input_device
from lmcredit.model.cpu.linear import product
from lmcredit.model.drawing import odds
from lmcredit.model.forward import Reading, plain_inputs


def token_logprobs(
    lm: LanguageModel, reading: Reading, tokens: Tensor, temperature: float, entropy: bool
) -> tuple[Tensor, Tensor]:
    """log π(token) and, if asked, the entropy of π, each `[N]`, at the reading's N positions."""
    if matrix := _matrix(lm, reading):
        features = reading.features.to(matrix[0])
        return _Tiled.apply(features, *matrix, tokens.to(features.device), temperature, entropy)

    def through_model(chunk: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        logits = _own_logits(lm, chunk)
        logprobs = (logits.to(result_dtype(logits)) / temperature).log_softmax(-1)
        taken = logprobs.gather(1, chosen[:, None])[:, 0]
        if not entropy:
            return taken, torch.zeros_like(taken)
        return taken, -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(1)

    rows = max(1, min(len(tokens) // 4, _chunk_rows(lm, reading)))
    chunks = zip(reading.features.split(rows), tokens.split(rows), strict=True)
    parts = [checkpoint(through_model, *chunk, use_reentrant=False) for chunk in chunks]
    logprobs, entropies = zip(*parts, strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def token_odds(
    lm: LanguageModel, reading: Reading, tokens: Tensor, temperature: float, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """log p and log(1 − p) of each token under the filters, `[N]`, without gradients."""
    matrix, rows, parts = _matrix(lm, reading), _chunk_rows(lm, reading), []
    for chunk, chosen in zip(reading.features.split(rows), tokens.split(rows), strict=True):
        logits = product(chunk.to(matrix[0]), *matrix) if matrix else _own_logits(lm, chunk)
        parts.append(odds(logits.to(chosen.device), chosen, temperature, sampling))
    taken, other = zip(*parts, strict=True)
    return torch.cat(taken), torch.cat(other)


def _matrix(lm: LanguageModel, reading: Reading) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias that give the logits, cast as autocast cast them; None if more does."""
    head, dtype = bare_head(lm), reading.head_dtype
    if head is None or dtype is None:
        return None
    return head.weight.to(dtype), None if head.bias is None else head.bias.to(dtype)


def _own_logits(lm: LanguageModel, features: Tensor) -> Tensor:
    """Soft-capping, adapters, hooks and offloading live in the model's own code. So run it on one
    dummy token, and swap the features in where the head begins."""
    with evaluating(lm), around_head(lm, lambda dummy: features[None].to(dummy.device)):
        return lm(**plain_inputs([[0]], input_device(lm))).logits[0].to(features.device)


def _chunk_rows(lm: LanguageModel, reading: Reading) -> int:
    area = 2 ** (24 if reading.features.is_cpu else 27)
    return max(1, area // len(lm.get_input_embeddings().weight))


def _tiles(
    features: Tensor, weight: Tensor, bias: Tensor | None, temperature: float
) -> Iterator[tuple[slice, slice, Tensor]]:
    """The logits over the temperature, in tiles that stay in the CPU's cache."""
    height, area = (1024, 2**20) if features.is_cpu else (8192, 2**26)
    # The BLAS took 1.2 times as long on 1,085 columns at a time as on 1,024.
    width = min(area // min(height, len(features)) // 256 * 256, len(weight) // 4 + 1)
    for left in range(0, len(weight), width):
        columns = slice(left, left + width)
        for top in range(0, len(features), height):
            rows = slice(top, top + height)
            z = product(features[rows], weight[columns], None if bias is None else bias[columns])
            z = z.to(result_dtype(features))
            yield rows, columns, z if temperature == 1 else z.div_(temperature)


def _find(tokens: Tensor, columns: slice, z: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's column for its token within a tile, `[rows, 1]`, and whether it is in there."""
    place = tokens[:, None] - columns.start
    inside = place.clamp(0, z.shape[1] - 1)
    return inside, inside == place


class _Tiled(torch.autograd.Function):
    """With z the logits over the temperature, p = softmax(z) and H = −Σ p·log p:

    ∂ log p[token]/∂z = onehot(token) − p        ∂H/∂z = −p·(log p + H)
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        temperature: float,
        entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        taken, total, moment = features.new_zeros(3, len(tokens), 1, dtype=result_dtype(features))
        peak = torch.full_like(total, -1e30)
        for rows, columns, z in _tiles(features, weight, bias, temperature):
            place, found = _find(tokens[rows], columns, z)
            taken[rows] += z.gather(1, place).where(found, 0)
            # Running Σ exp(z − peak) and Σ (z − peak)·exp(z − peak), rescaled as the peak rises.
            higher = peak[rows].maximum(z.amax(1, keepdim=True))
            drop = peak[rows] - higher
            z -= higher
            weights = z.exp() if entropy else z.exp_()
            if entropy:
                carried = (moment[rows] + drop * total[rows]) * drop.exp()
                moment[rows] = carried + z.clamp_(min=-1e30).mul_(weights).sum(1, keepdim=True)
            total[rows] = total[rows] * drop.exp() + weights.sum(1, keepdim=True)
            peak[rows] = higher
        log_total = total.log()
        entropies = log_total - moment / total
        ctx.save_for_backward(features, weight, bias, tokens, peak + log_total, entropies)
        ctx.temperature, ctx.entropy = temperature, entropy
        return (taken - peak - log_total)[:, 0], entropies[:, 0].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, grad_logprobs: Tensor, grad_entropy: Tensor
    ) -> tuple[Tensor | None, ...]:
        features, weight, bias, tokens, normaliser, entropies = ctx.saved_tensors
        grad_features, grad_weight, grad_bias = (
            torch.zeros_like(x, dtype=normaliser.dtype) if needed else None
            for x, needed in zip((features, weight, bias), ctx.needs_input_grad, strict=False)
        )
        pull, push = (g[:, None] / ctx.temperature for g in (grad_logprobs, grad_entropy))
        for rows, columns, z in _tiles(features, weight, bias, ctx.temperature):
            z -= normaliser[rows]
            scale = -pull[rows]
            if ctx.entropy:
                scale = scale - push[rows] * (z.clamp(min=-1e30) + entropies[rows])
            # Denormal probabilities add nothing, and would slow the products below many times over.
            grad = z.clamp_(min=-60).exp_().mul_(scale)
            place, found = _find(tokens[rows], columns, grad)
            grad = grad.scatter_add_(1, place, pull[rows].where(found, 0)).to(weight.dtype)
            if grad_features is not None:
                grad_features[rows] += product(grad, weight[columns].T)
            if grad_weight is not None:
                grad_weight[columns] += product(grad.T, features[rows].T)
            if grad_bias is not None:
                grad_bias[columns] += grad.sum(0)
        return grad_features, grad_weight, grad_bias, None, None, None
