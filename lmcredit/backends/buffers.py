"""Memory for the CPU kernels' results.

The C allocator hands large blocks back to the system at once, and fresh pages cost more than the
scan: with `torch.empty`, `gae` on 10 million tokens takes about 5 times as long (`make bench
ONLY=plumbing`). So the memory of the last few results is reused after they die.
"""

import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_SMALLEST, _LARGEST = 2**17, 2**26  # bytes
_CACHE_LINE = 64
_NUMPY = {torch.float32: np.float32, torch.float64: np.float64}
_spare: deque[np.ndarray] = deque(maxlen=4)


def empty_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor of that shape."""
    size = like.numel() * dtype.itemsize
    if size < _SMALLEST:
        return torch.empty_like(like.contiguous(), dtype=dtype)
    if size > _LARGEST:  # NumPy asks for huge pages, which are quicker to touch
        return torch.from_numpy(np.empty(like.shape, _NUMPY[dtype]))
    try:
        block = _spare.pop()
    except IndexError:
        block = None
    if block is None or not size <= len(block) <= 2 * size:
        block = np.empty(size + size // 8, np.uint8)  # batches vary a little in width
        block = block[-block.ctypes.data % _CACHE_LINE :]
    # Through a memoryview, every later view of the result keeps `owner` itself alive.
    owner = np.frombuffer(block.data[:size], _NUMPY[dtype])
    weakref.finalize(owner, _spare.append, block)
    return torch.from_numpy(owner.reshape(like.shape))
