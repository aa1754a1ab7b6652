"""Kernels behind one `Backend` protocol. They are given coefficients, and know no estimator.

The device chooses: `numba` on the CPU, and `torch` elsewhere. `LMCREDIT_BACKEND` overrides that,
and is the only way to `triton`, which has not run on hardware.
"""

import functools
import os

import torch
from torch import Tensor

from lmcredit.backends.numba_backend import NumbaBackend
from lmcredit.backends.protocol import Backend, Coefficient, Recurrence, Solution
from lmcredit.backends.torch_backend import TorchBackend


def backend_for(tensor: Tensor) -> Backend:
    if torch.compiler.is_compiling():
        return _TRACED
    name = os.environ.get("LMCREDIT_BACKEND")
    if not name:
        return _NUMBA if tensor.is_cpu else _named("torch")
    if name == "numba" and not tensor.is_cpu:
        raise ValueError(f"LMCREDIT_BACKEND=numba needs CPU tensors; these are on {tensor.device}")
    return _named(name)


@functools.cache
def _named(name: str) -> Backend:
    if name == "triton":
        from lmcredit.backends.triton_backend import TritonBackend

        return TritonBackend()
    if name not in ("numba", "torch"):
        raise ValueError(f"LMCREDIT_BACKEND is {name!r}; it must be numba, torch or triton")
    return _NUMBA if name == "numba" else TorchBackend()


class _TracedBackend(TorchBackend):
    """For `torch.compile`: as one opaque operation, a scan keeps its kernel at every length."""

    def scan(self, problem: Recurrence, advantages: bool, check: bool) -> Solution:
        return self.window(problem, 0)

    def window(self, problem: Recurrence, n: int) -> Solution:
        numbers = [_as_tensor(value) for value in problem[3:11]]
        returns, advantages = torch.ops.lmcredit.solve(*problem[:3], numbers, *problem[11:], n)
        return Solution(returns, advantages, False)


def _as_tensor(value: Coefficient) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def _solve(
    mask: Tensor,
    cu_seqlens: Tensor | None,
    dtype: torch.dtype,
    numbers: list[Tensor],
    cut: Tensor | None,
    cap: float,
    n: int,
) -> tuple[Tensor, Tensor]:
    values = [x.item() if x.ndim == 0 and x.is_cpu else x for x in numbers]
    problem = Recurrence._make((mask, cu_seqlens, dtype, *values, cut, cap))
    if n:
        returns = backend_for(mask).window(problem, n).returns
        return returns, torch.empty_like(returns)
    return backend_for(mask).scan(problem, True, False)[:2]


def _solve_shapes(mask: Tensor, _: object, dtype: torch.dtype, *rest: object) -> tuple[Tensor, ...]:
    return mask.new_empty(mask.shape, dtype=dtype), mask.new_empty(mask.shape, dtype=dtype)


_NUMBA, _TRACED = NumbaBackend(), _TracedBackend()
torch.library.define(
    "lmcredit::solve",
    "(Tensor mask, Tensor? cu_seqlens, ScalarType dtype, Tensor[] numbers, Tensor? cut, float cap,"
    " SymInt n) -> (Tensor, Tensor)",
)
torch.library.impl("lmcredit::solve", "default", _solve)
torch.library.register_fake("lmcredit::solve", _solve_shapes)
