"""The CPU back end: hands tensors to the Numba kernels, and large batches to several threads."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmcredit.backends import (
    numba_kernels,
    numba_segments,
    numba_short,
    numba_statistics,
    numba_tables,
)
from lmcredit.backends.buffers import empty_like
from lmcredit.backends.lanes import WIDTH
from lmcredit.backends.layout import result_dtype
from lmcredit.backends.numba_binding import ELEMENTS, Kernel
from lmcredit.backends.numba_records import Ends, Layout, Steps
from lmcredit.backends.protocol import (
    Coefficient,
    Divisor,
    Policy,
    Recurrence,
    Segments,
    Solution,
    TableEntries,
)
from lmcredit.backends.torch_backend import TorchBackend

TOKENS_PER_THREAD = 200_000  # below this, waking a thread costs more than it saves
PART = 2**15  # tokens that fit the cache, for kernels that ignore episodes
_WIDEST_TABLE = 32  # torch is quick at reducing rows that are wider
# Each dtype and layout is another compilation, so unusual or small input is converted instead.
_USUAL_MASKS = (torch.bool, torch.int64, torch.float32)
_EMPTY = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in ELEMENTS}
_NO_BOUNDS, _NO_NUMBERS, _NO_FLAGS = _EMPTY[torch.int64], _EMPTY[torch.float64], _EMPTY[torch.bool]


class NumbaBackend:
    def scan(self, problem: Recurrence, advantages: bool, check: bool) -> Solution:
        mask, dtype = problem.mask, problem.dtype
        returns = empty_like(mask, dtype)
        differences = empty_like(mask, dtype) if advantages else _EMPTY[dtype]
        given = _steps(problem), _ends(problem), float(problem.cap) or None, returns, differences
        episodes, layout = _episodes(mask, problem.cu_seqlens)
        short = TOKENS_PER_THREAD <= layout.size < episodes * WIDTH
        valid = _run((numba_short if short else numba_kernels).scan, episodes, layout, given)
        return Solution(returns, differences, valid)

    def window(self, problem: Recurrence, n: int) -> Solution:
        returns = empty_like(problem.mask, problem.dtype)
        given = _steps(problem), _ends(problem), int(n), returns
        valid = _run(numba_kernels.window, *_episodes(problem.mask, problem.cu_seqlens), given)
        return Solution(returns, returns, valid)

    def fold(self, x: Tensor, mask: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, bool]:
        dtype = result_dtype(x)
        result = empty_like(mask, dtype)
        given = _rows(_usual(mask)), _per_token(x, dtype), result
        return result, _run(numba_kernels.fold, *_episodes(mask, cu_seqlens), given, light=True)

    def read_table(
        self, q: Tensor, actions: Tensor, mask: Tensor, policy: Policy, dtype: torch.dtype
    ) -> TableEntries:
        if q.shape[-1] > _WIDEST_TABLE:
            return TorchBackend().read_table(q, actions, mask, policy, dtype)
        probs = policy.to(dtype).contiguous() if isinstance(policy, Tensor) else None
        table = numba_tables.Table(
            q.to(dtype).contiguous(), q.shape[-1], actions.long().contiguous(), policy == "greedy"
        )
        results = empty_like(mask, dtype), empty_like(mask, dtype), empty_like(mask, dtype)
        valid = _run(numba_tables.read, *_parts(mask), (_flat_mask(mask), table, probs, results))
        return TableEntries(*results, valid)

    def moments(self, x: Tensor, mask: Tensor) -> Tensor:
        parts, layout = _parts(mask)
        result = torch.zeros(parts, 3, dtype=torch.float64, device="cpu")
        given = _flat_mask(mask), x.contiguous(), result
        _run(numba_statistics.moments, parts, layout, given, light=True)
        return result

    def rescale(self, x: Tensor, mask: Tensor, centre: Coefficient, scale: Coefficient) -> Tensor:
        result = empty_like(x, x.dtype)
        given = _flat_mask(mask), x.contiguous(), float(centre), float(scale), result
        _run(numba_statistics.rescale, *_parts(mask), given, light=True)
        return result

    def centre_groups(self, x: Tensor, groups: Tensor, divisor: Divisor) -> tuple[Tensor, bool]:
        result = empty_like(x, x.dtype)
        wrong = numba_statistics.centre_groups(x.contiguous(), groups.contiguous(), divisor, result)
        return result, not wrong

    def find_segments(
        self, ids: Tensor | None, mask: Tensor, cu_seqlens: Tensor | None
    ) -> Segments:
        labels = None if ids is None else ids.long().contiguous()
        found = numba_segments.find(*_episodes(mask, cu_seqlens), _flat_mask(mask), labels)
        return Segments(*map(torch.from_numpy, (*found, np.ones(len(found[0]), bool))))

    def segment_sums(self, x: Tensor, mask: Tensor, segments: Segments) -> Tensor:
        sums = empty_like(segments.first, torch.float64)
        given = _flat_mask(mask), x.contiguous(), segments.last, sums
        _run(numba_segments.sums, *_segments(mask, segments), given)
        return sums

    def fill_segments(self, x: Tensor, mask: Tensor, segments: Segments) -> Tensor:
        if not x.numel():
            return x.new_zeros(mask.shape)
        result = empty_like(mask, x.dtype)
        given = _flat_mask(mask), x.contiguous(), result
        _run(numba_segments.fill, *_segments(mask, segments), given, light=True)
        return result


def _steps(problem: Recurrence) -> Steps:
    mask, _, dtype, rewards, gamma, gain, expected, taken, trace = problem[:9]
    return Steps(
        _rows(_usual(mask)),
        _per_token(rewards, dtype),
        _per_token(gamma, dtype),
        _per_token(gain, dtype),
        _per_token(expected, dtype),
        None if taken is expected else _per_token(taken, dtype),
        None if type(trace) is float and trace == 1 else _per_token(trace, dtype),
    )


def _ends(problem: Recurrence) -> Ends:
    cut = problem.cut
    flags = _NO_FLAGS if cut is None else cut.contiguous()
    return Ends(*_per_episode(problem.lam), *_per_episode(problem.boundary), flags)


def _per_token(value: Coefficient, dtype: torch.dtype) -> Any:
    if type(value) is float:
        return value
    if not isinstance(value, Tensor):
        return float(value)
    if value.ndim == 0:
        return float(value.item())
    if value.dtype is dtype or value.dtype is torch.float64:
        return _rows(value)
    read_in_place = value.dtype is torch.bfloat16 and value.numel() >= TOKENS_PER_THREAD
    return _rows(value if read_in_place else value.to(dtype))


def _per_episode(value: Coefficient) -> tuple[Tensor, float]:
    if type(value) is float or not isinstance(value, Tensor):
        return _NO_NUMBERS, float(value)
    if value.ndim == 0:
        return _NO_NUMBERS, float(value.item())
    if value.dtype is torch.float32 and value.numel() >= PART:
        # torch would wake its own threads for this, and they would spin in the way of ours.
        value = torch.from_numpy(np.from_dlpack(value.detach()).astype(np.float64))
    return value.double().contiguous(), 0.0


def _rows(tensor: Tensor) -> Tensor | np.ndarray:
    """Contiguous, but a large slice of wider rows, such as values[:, :-1], is not copied."""
    if tensor.is_contiguous():
        return tensor
    if tensor.numel() < TOKENS_PER_THREAD or tensor.stride()[1:] != (1,):
        return tensor.contiguous()
    bits = torch.uint16 if tensor.dtype is torch.bfloat16 else tensor.dtype
    return np.from_dlpack(tensor.detach().view(bits))


def _usual(mask: Tensor) -> Tensor:
    return mask if mask.dtype in _USUAL_MASKS else mask.float()


def _flat_mask(mask: Tensor) -> Tensor:
    return _usual(mask).contiguous()


def _episodes(mask: Tensor, cu_seqlens: Tensor | None) -> tuple[int, Layout]:
    if cu_seqlens is None:
        rows, width = mask.shape
        return rows, Layout(_NO_BOUNDS, width, rows * width)
    size = mask.numel()
    return cu_seqlens.numel() - 1, Layout(cu_seqlens.long().contiguous(), size, size)


def _parts(mask: Tensor) -> tuple[int, Layout]:
    size = mask.numel()
    return -(-size // PART) or 1, Layout(_NO_BOUNDS, PART, size)


def _segments(mask: Tensor, segments: Segments) -> tuple[int, Layout]:
    return segments.first.numel(), Layout(segments.first, mask.numel(), mask.numel())


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="lmcredit")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits no threads


def _run(
    kernel: Kernel, units: int, layout: Layout, given: tuple[Any, ...], light: bool = False
) -> bool:
    """Run a kernel over all units, on torch's number of threads at most. True if all is well.

    A `light` kernel does little for each token, so it needs more of them to pay for a thread.
    """
    threads = layout.size // (TOKENS_PER_THREAD * (3 if light else 1))
    if threads < 2 or (threads := min(threads, units, torch.get_num_threads())) < 2:
        return not kernel(0, units, layout, *given)
    if layout.bounds.numel():
        shares = [layout.size * part // threads for part in range(1, threads)]
        cuts = np.from_dlpack(layout.bounds)[:units].searchsorted(shares).tolist()
    else:
        cuts = [units * part // threads for part in range(1, threads)]
    run = kernel.compiled_for((0, units, layout, *given))
    own, *shared = pairwise(sorted({0, *cuts, units}))
    others = [(span, _pool().submit(run, *span, layout, *given)) for span in shared]
    wrong = run(*own, layout, *given)
    for span, other in others:
        # torch's idle threads spin for a while and can keep ours waiting: take such work back.
        wrong |= run(*span, layout, *given) if other.cancel() else other.result()
    return not wrong
