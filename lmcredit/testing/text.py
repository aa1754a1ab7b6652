"""Arrays as text: short for a message, or exact for a test to paste."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return value.detach().double().numpy(force=True).copy()
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        return as_array(torch.stack(value))
    return np.array(value, dtype=np.float64)


def show(value: Any) -> str:
    """A value for a message: four significant digits, and the ends only of a long row."""
    array = value if getattr(value, "dtype", None) == torch.int64 else as_array(value)
    if array.ndim == 0:
        number = array.item()
        return str(int(number)) if number % 1 == 0 else f"{number:.4g}"
    if len(array) > 12:
        ends = [*map(show, array[:3]), f"… {len(array) - 6} more …", *map(show, array[-3:])]
        return f"[{', '.join(ends)}]"
    return f"[{', '.join(map(show, array))}]"


def literal(value: Any) -> str:
    """Python source that rebuilds an argument."""
    if isinstance(value, np.ndarray):
        return f"{literal(torch.from_numpy(value))}.numpy()"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if not isinstance(value, Tensor):
        return re.sub(r"nan|inf", r"torch.\g<0>", repr(value))
    plain = value.dtype in (torch.float32, torch.int64, torch.bool)
    options = "" if plain else f", dtype={value.dtype}"
    # A float32 prints as the shortest decimal that gives it back.
    entries = value.numpy().astype(str).astype(float) if value.dtype == torch.float32 else value
    if value.numel() > 12 and len(value.unique()) == 1:
        first = entries.flatten()[0].item()
        return f"torch.full({tuple(value.shape)}, {literal(first)}{options})"
    return f"torch.tensor({literal(entries.tolist())}{options})"


def describe(error: Exception) -> str:
    # repr keeps control characters in somebody else's message from reaching a terminal.
    return f"{type(error).__name__}: {repr(str(error)[:200])[1:-1]}"
