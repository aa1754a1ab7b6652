"""The CUDA back end: a Triton program walks a few episodes backwards, a block at a time.

Only the recurrence has a kernel of its own; the rest is the torch back end's.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmcredit.backends.layout import episode_count
from lmcredit.backends.protocol import Coefficient, Recurrence, Solution
from lmcredit.backends.torch_backend import TorchBackend
from tabular import rules

LONGEST_BLOCK, SMALLEST_TILE = 1024, 512  # tokens
Numeric: TypeAlias = tl.tensor  # Triton reads the rules' annotations too


class Tensors(NamedTuple):
    """The kernel's memory. A coefficient that is None is one number, passed beside it."""

    rewards: Tensor | None
    gamma: Tensor | None
    gain: Tensor | None
    expected: Tensor | None
    taken: Tensor | None
    trace: Tensor | None
    lam: Tensor | None
    boundary: Tensor | None
    cut: Tensor | None
    mask: Tensor
    cu_seqlens: Tensor | None
    returns: Tensor
    advantages: Tensor | None
    wrong: Tensor | None  # set to 1 if the input looks wrong


class TritonBackend(TorchBackend):
    def scan(self, problem: Recurrence, advantages: bool, check: bool) -> Solution:
        mask, cu_seqlens = problem.mask.contiguous(), _contiguous(problem.cu_seqlens)
        returns = torch.empty_like(mask, dtype=problem.dtype)
        differences = torch.empty_like(returns) if advantages else None
        episodes, size = episode_count(mask, cu_seqlens), mask.numel()
        if not (size and episodes):
            return Solution(returns, returns, False)

        wrong = mask.new_zeros((), dtype=torch.int32) if check else None
        shapes = [mask.shape] * 6 + [torch.Size([episodes])] * 2
        coefficients, numbers = zip(*map(_tensor_or_number, problem[3:11], shapes), strict=True)
        others = _contiguous(problem.cut), mask, cu_seqlens, returns, differences, wrong
        given = Tensors._make(coefficients + others), episodes, mask.shape[-1], *numbers
        # The least power of 2 that holds an episode of the mean length, within limits.
        block = min(LONGEST_BLOCK, max(16, 1 << ((size - 1) // episodes).bit_length()))
        rows = max(1, SMALLEST_TILE // block)
        with torch.cuda.device_of(mask):
            scan_kernel[(-(-episodes // rows),)](
                *given, float(problem.cap), bool(problem.cap), rows, block, enable_fp_fusion=True
            )
        valid = wrong is not None and not wrong.item()
        return Solution(returns, returns if differences is None else differences, valid)


def _tensor_or_number(value: Coefficient, shape: torch.Size) -> tuple[Tensor | None, float]:
    if type(value) is float or not isinstance(value, Tensor):
        return None, float(value)
    if value.ndim:
        return value.contiguous(), 0.0
    # One number on the CPU may stand beside tensors on a GPU. Reading one on the GPU would wait.
    return (None, float(value.item())) if value.is_cpu else (value.expand(shape).contiguous(), 0.0)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _on_device(rule: Callable[..., Any]) -> Any:
    # Bound to this module, a rule finds Triton, and the compiled form of any rule that it calls.
    return triton.jit(FunctionType(rule.__code__, globals(), rule.__name__, rule.__defaults__))


backup, blend = _on_device(rules.backup), _on_device(rules.blend)
affine_step, compose = _on_device(rules.affine_step), _on_device(rules.compose)


@triton.jit
def _combine(later_offset: Numeric, later_slope: Numeric, offset: Numeric, slope: Numeric) -> Any:
    return compose(offset, slope, later_offset, later_slope)


@triton.jit
def _read(tensor: Numeric, number: Numeric, index: Numeric, wanted: Numeric) -> Any:
    """A coefficient in float64: from its tensor, or the one number if there is none."""
    if tensor is None:
        value = tl.full(index.shape, number, tl.float64)
    else:
        value = tl.load(tensor + index, mask=wanted, other=0).to(tl.float64)
    return value


# The numbers are in no record, where Triton would round them to float32.
@triton.jit(do_not_specialize=["episodes", "width"])
def scan_kernel(  # type: ignore[no-untyped-def]
    tensors, episodes: tl.int64, width: tl.int64,
    reward: tl.float64, gamma: tl.float64, gain: tl.float64, expected: tl.float64,
    taken: tl.float64, trace: tl.float64, lam: tl.float64, boundary: tl.float64, cap: tl.float64,
    CAPPED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    episode = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = episode < episodes
    if tensors.cu_seqlens is None:
        start = episode * width
        end = tl.where(exists, start + width, start)
    else:  # clipped, so that not even unchecked input can reach out of bounds
        bounds = tensors.cu_seqlens + episode
        start = tl.maximum(tl.load(bounds, mask=exists, other=0).to(tl.int64), 0)
        end = tl.minimum(tl.load(bounds + 1, mask=exists, other=0).to(tl.int64), width)
    decay = _read(tensors.lam, lam, episode, exists)
    carry = _read(tensors.boundary, boundary, episode, exists)
    carry = tl.where(_read(tensors.cut, 1.0, episode, exists) != 0, carry, 0.0)

    lanes = tl.arange(0, BLOCK)[None, :]  # lane 0 holds a block's last token
    later = tl.broadcast_to(tl.maximum(lanes - 1, 0), (ROWS, BLOCK))
    wrong = tl.zeros((ROWS, BLOCK), tl.int1)
    left = tl.max(end - start)
    while left > 0:
        here = end - 1 - lanes
        inside = here >= start
        m, r = _read(tensors.mask, 0.0, here, inside), _read(tensors.rewards, reward, here, inside)
        g, rho = _read(tensors.gamma, gamma, here, inside), _read(tensors.gain, gain, here, inside)
        b = _read(tensors.expected, expected, here, inside)
        q, c = _read(tensors.taken, taken, here, inside), _read(tensors.trace, trace, here, inside)
        action = m != 0
        wrong |= tl.where(action, (m != 1) | (g * g > g), (r != 0) & (r * 0 == 0))
        if CAPPED:
            wrong |= action & (c > 0) & (c * 0 != 0)
            c = tl.exp(c)
            c = tl.where(c > cap, tl.full(c.shape, cap, tl.float64), c)

        offset, slope = affine_step(r, g, b, decay * c, q, rho)
        offset, slope = tl.where(action, offset, 0.0), tl.where(action, slope, 1.0)
        offset, slope = tl.associative_scan((offset, slope), 1, _combine)
        y = offset + slope * carry
        result = backup(r, g, tl.where(lanes == 0, carry, tl.gather(y, later, 1)), rho)
        carry = tl.sum(tl.where(lanes == BLOCK - 1, y, 0.0), 1, keep_dims=True)

        advantage = result - q
        if CAPPED:
            advantage = c * advantage
            result = q + advantage
        tl.store(tensors.returns + here, tl.where(action, result, 0.0), mask=inside)
        if tensors.advantages is not None:
            tl.store(tensors.advantages + here, tl.where(action, advantage, 0.0), mask=inside)
        end -= BLOCK
        left -= BLOCK
    if tensors.wrong is not None:  # NaN and inf at an action reach the first step of its episode
        wrong |= carry * 0 != 0
        tl.store(tensors.wrong, 1, mask=tl.max(wrong.to(tl.int32)) > 0)
