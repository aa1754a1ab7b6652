"""The same arithmetic through faster CPU kernels.

torch sends matrix products to a BLAS that is slow with few rows, and with AVX-512 slower than the
oneDNN it also ships. The model's own code still runs; only its linear layers and spelt-out GELU are
redirected.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lmcredit.model.cpu.instructions import (
    Code,
    Instruction,
    Operand,
    Place,
    is_plain,
    matrix_operand,
)
from lmcredit.model.cpu.memory import FLOAT
from lmcredit.model.cpu.program import MOST_BFLOAT16_ROWS, Program, available
from lmcredit.model.private import onednn_linear

_SMALLEST_WEIGHT = 2**16  # below this the call costs more than it saves
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_MOST_ROWS = {torch.float32: 32 if _AVX512 else 512, torch.bfloat16: MOST_BFLOAT16_ROWS}


def _suits(weight: Tensor) -> bool:
    return is_plain(weight) and weight.numel() >= _SMALLEST_WEIGHT


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias in their own dtype, without gradients, on any device."""
    if _suits(weight) and x.numel() and x.dtype == weight.dtype and x.shape[-1] == weight.shape[1]:
        few = x.numel() <= _MOST_ROWS[x.dtype] * x.shape[-1] and type(x) is Tensor and x.is_cpu
        if few and available() and (found := matrix_operand(weight, Place.KEYS)):
            return _own_product(x, weight, bias, _program(*weight.shape, *found))
        if _AVX512 and x.dtype == torch.float32 and (onednn := onednn_linear()):
            return onednn(x, weight, bias)
    with torch.autocast(x.device.type, enabled=False):
        return functional.linear(x, weight, bias)


@lru_cache(256)
def _program(outputs: int, inputs: int, code: Code, weight: Operand) -> Program:
    """The rows are in the place of the scratch memory, and the weights in that of the keys."""
    operands = Operand(Place.RESULT), Operand(Place.SCRATCH), weight
    return Program([Instruction(code, outputs, inputs, *operands)])


def _own_product(x: Tensor, weight: Tensor, bias: Tensor | None, program: Program) -> Tensor:
    (outputs, inputs), given = weight.shape, x.float().contiguous()
    result = given.new_empty(*x.shape[:-1], outputs)
    result.zero_() if bias is None else result.copy_(bias)
    places = given.data_ptr(), inputs * FLOAT, result.data_ptr(), outputs * FLOAT
    program.run(x.numel() // inputs, 0, (*places, weight.data_ptr(), 0))
    return result.to(x.dtype)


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
    if not available() or not x.numel():
        return functional.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else product(x, weight, bias)


def faster_forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    if type(module) is NewGELUActivation:
        return partial(functional.gelu, approximate="tanh")
    if type(module) in (nn.Linear, Conv1D) and _suits(module.weight) and available():
        return partial(_linear, module)
    return None
