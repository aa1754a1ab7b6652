"""The CUDA back end: one Triton program walks each episode backwards, a block at a time.

Only the recurrence has a kernel of its own; the rest is the torch back end's.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmcredit.backends import torch_backend
from lmcredit.backends.layout import episode_count
from lmcredit.backends.recurrence import Coefficient, Recurrence, Solution
from tabular import rules

BLOCK = 1024
Numeric: TypeAlias = tl.tensor  # Triton reads the rules' annotations too


def __getattr__(name: str) -> Any:
    return getattr(torch_backend, name)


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


@triton.jit
def scan_kernel(  # type: ignore[no-untyped-def]
    mask, cu_seqlens, width: tl.int64, returns, advantages,
    rewards, reward: tl.float64, gammas, gamma: tl.float64, gains, gain: tl.float64,
    expecteds, expected: tl.float64, takens, taken: tl.float64, traces, trace: tl.float64,
    lams, lam: tl.float64, boundaries, boundary: tl.float64,
    WEIGHTED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    episode = tl.program_id(0).to(tl.int64)
    if cu_seqlens is None:
        start = episode * width
        end = start + width
    else:  # clipped, so that not even unchecked input can reach out of bounds
        start = tl.maximum(tl.load(cu_seqlens + episode).to(tl.int64), 0)
        end = tl.minimum(tl.load(cu_seqlens + episode + 1).to(tl.int64), width)
    lanes = tl.arange(0, BLOCK)
    own = episode + tl.zeros([1], tl.int64)
    decay = _read(lams, lam, own, own >= 0)
    carry = _read(boundaries, boundary, own, own >= 0)

    top = end
    while top > start:
        here = top - BLOCK + lanes
        inside = here >= start
        # A return needs y of the step after it, so the scan runs over the block shifted by one.
        after = here + 1
        steps = tl.load(mask + after, mask=inside & (after < end), other=0) != 0
        offset, slope = affine_step(
            _read(rewards, reward, after, steps),
            _read(gammas, gamma, after, steps),
            _read(expecteds, expected, after, steps),
            decay * _read(traces, trace, after, steps),
            _read(takens, taken, after, steps),
            _read(gains, gain, after, steps),
        )
        offset, slope = tl.where(steps, offset, 0.0), tl.where(steps, slope, 1.0)
        offset, slope = tl.associative_scan((offset, slope), 0, _combine, reverse=True)
        y = offset + slope * carry
        carry = tl.sum(tl.where(lanes == 0, y, 0.0), 0, keep_dims=True)

        action = tl.load(mask + here, mask=inside, other=0) != 0
        r, g = _read(rewards, reward, here, action), _read(gammas, gamma, here, action)
        result = backup(r, g, y, _read(gains, gain, here, action))
        q = _read(takens, taken, here, action)
        advantage = result - q
        if WEIGHTED:
            advantage = _read(traces, trace, here, action) * advantage
            result = q + advantage
        tl.store(returns + here, tl.where(action, result, 0.0), mask=inside)
        if advantages is not None:
            tl.store(advantages + here, tl.where(action, advantage, 0.0), mask=inside)
        top -= BLOCK


def scan(problem: Recurrence, advantages: bool, cap: float) -> Solution:
    mask, cu_seqlens, dtype = problem[:3]
    returns = mask.new_empty(mask.shape, dtype=dtype)
    differences = torch.empty_like(returns) if advantages else None
    if cap:
        log_weights = torch.as_tensor(problem.trace).detach().to(dtype)
        problem = problem._replace(trace=log_weights.exp().clamp_(max=cap))
    if mask.numel():
        episodes, width = episode_count(mask, cu_seqlens), mask.shape[-1]
        shapes = [mask.shape] * 6 + [torch.Size([episodes])] * 2
        pairs = [_tensor_or_number(*pair, mask) for pair in zip(problem[3:], shapes, strict=True)]
        with torch.cuda.device_of(mask):
            scan_kernel[(episodes,)](
                mask.contiguous(),
                None if cu_seqlens is None else cu_seqlens.contiguous(),
                *(width, returns, differences),
                *(part for pair in pairs for part in pair),
                WEIGHTED=bool(cap),
                enable_fp_fusion=True,
                BLOCK=min(BLOCK, max(32, triton.next_power_of_2(width))),
            )
    return Solution(returns, returns if differences is None else differences, False)


def _tensor_or_number(
    value: Coefficient, shape: torch.Size, like: Tensor
) -> tuple[Tensor | None, float]:
    if not isinstance(value, Tensor) or value.device != like.device:
        return None, float(value)
    return value.detach().expand(shape).contiguous(), 0.0
