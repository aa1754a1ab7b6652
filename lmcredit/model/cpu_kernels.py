"""The same float32 arithmetic through faster CPU kernels.

torch sends matrix products to a BLAS that can be slower than the oneDNN it also ships. The model's
own code still runs; only its linear layers and spelt-out GELU are redirected.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lmcredit.model.private import onednn_linear

_SMALLEST_WEIGHT = 2**16  # below this the call costs more than it saves
# At 1 and 2 rows of SmolLM2, the BLAS took 0.8 and 0.6 of oneDNN's time on a Xeon, and 1.2 and 1.7
# on an AMD Zen.
_FEWEST_ROWS = 1 if get_host_cpu_name().startswith("znver") else 4
# Without AVX-512, oneDNN took 1.1 to 1.5 of the BLAS's time from 64 rows on.
_MOST_ROWS = math.inf if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32


def _suits(weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter) and weight.dtype == torch.float32
    return plain and weight.is_cpu and weight.numel() >= _SMALLEST_WEIGHT


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias in their own dtype, without gradients, on any device."""
    if _suits(weight) and 0 < x.numel() <= _MOST_ROWS * x.shape[-1] and (onednn := onednn_linear()):
        return onednn(x, weight, bias)
    with torch.autocast(x.device.type, enabled=False):
        return functional.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1]).contiguous()
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = product(rows, weight.T).view(*grad.shape[:-1], -1)
        if ctx.needs_input_grad[1]:
            x = x.reshape(len(rows), -1)  # the gradient takes the weight's own layout
            grad_weight = product(rows.T, x.T) if weight.is_contiguous() else product(x.T, rows.T).T
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


def _linear(module: Any, x: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias  # read now: a hook may have just renewed them
    weight = weight.T if type(module) is Conv1D else weight
    pays = _FEWEST_ROWS <= x.numel() // x.shape[-1] <= _MOST_ROWS
    if not pays or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return functional.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else product(x, weight, bias)


def faster_forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    if type(module) is NewGELUActivation:
        return partial(functional.gelu, approximate="tanh")
    if type(module) in (nn.Linear, Conv1D) and _suits(module.weight) and onednn_linear():
        return partial(_linear, module)
    return None
