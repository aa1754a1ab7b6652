"""The KL divergence between two tables of logits, a few states at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lmcredit.backends.layout import result_dtype

_CPU_LOGITS, _GPU_LOGITS = 2**18, 2**25  # at once; on a CPU they stay in its cache
_LEAST = -1e9


class Divergence(torch.autograd.Function):
    """`[N]` from logits z and the reference's, `[N, V]`, where `action` `[N, 1]` is true.

    With π = softmax(z) and d = log π − log π_ref:   KL = Σ π·d      ∂KL/∂z = π·(d − KL)
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, reference: Tensor, action: Tensor) -> Tensor:
        divergence = logits.new_zeros(action.shape, dtype=result_dtype(logits, reference))
        for rows, chances, gaps in _parts(logits, reference):
            divergence[rows] = gaps.mul_(chances).sum(1, keepdim=True)
        ctx.save_for_backward(logits, reference, action, divergence)
        return divergence.where(action, 0)[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        logits, reference, action, divergence = ctx.saved_tensors
        grad = torch.empty_like(logits)
        for rows, chances, gaps in _parts(logits, reference):
            slopes = gaps.sub_(divergence[rows]).mul_(chances).mul_(weights[rows, None])
            grad[rows] = slopes.where(action[rows], 0)
        return grad, None, None


def _parts(logits: Tensor, reference: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """(rows, π, d)"""
    dtype = result_dtype(logits, reference)
    step = max(1, (_CPU_LOGITS if logits.is_cpu else _GPU_LOGITS) // logits.shape[1])
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        own, other = (x[rows].log_softmax(1, dtype).clamp_(min=_LEAST) for x in (logits, reference))
        yield rows, own.exp(), own.sub_(other)
