"""Checks of arguments, each with an error that names the argument."""

import math
import operator
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

SUM_TOLERANCE = 1e-5  # wide enough for probabilities that were float32


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite number in [low, high]."""
    try:
        is_finite = math.isfinite(value)
    except TypeError:
        raise TypeError(f"{name} must be a number, not {value!r}") from None
    if not (is_finite and low <= value <= high):
        bounded = math.isfinite(low) or math.isfinite(high)
        wanted = f"in [{low:g}, {high:g}]" if bounded else "finite"
        raise ValueError(f"{name} must be {wanted}, not {value}")
    return float(value)


def positive(name: str, value: Any) -> float:
    """A number above 0, which may be inf."""
    if value != math.inf and not number(name, value) > 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return float(value)


def integer(name: str, value: Any, low: int = 0, high: float = math.inf) -> int:
    """An integer in [low, high]. A negative index is an error, never a count from the end."""
    try:
        whole = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not low <= whole <= high:
        wanted = f"in [{low}, {high}]" if math.isfinite(high) else f"at least {low}"
        raise ValueError(f"{name} must be {wanted}, not {whole}")
    return whole


def action(name: str, value: Any, allowed: Bools, state: int) -> int:
    """An action that the state allows."""
    whole = integer(name, value, 0, allowed.shape[1] - 1)
    if not allowed[state, whole]:
        raise ValueError(f"{name} {whole} is not allowed in state {state}")
    return whole


def choice(name: str, value: str, options: Collection[str]) -> str:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def first(name: str, flagged: Bools | np.bool_) -> str:
    """The first flagged entry, as `name[i, j]`."""
    return f"{name}{np.argwhere(flagged)[0].tolist()}" if flagged.ndim else name


def floats(name: str, values: ArrayLike) -> Floats:
    """A float64 copy."""
    try:
        return np.asarray(values, np.float64).copy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None


def finite(name: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> Floats:
    """A float64 copy, with no NaN or inf."""
    array = floats(name, values)
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    if (bad := ~np.isfinite(array)).any():
        raise ValueError(f"{first(name, bad)} is {array[bad][0]}; it must be finite")
    return array


def indices(name: str, values: ArrayLike, size: int) -> Ints:
    """An int64 copy, with every entry in [0, size)."""
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if (bad := (array < 0) | (array >= size)).any():
        raise ValueError(f"{first(name, bad)} is {array[bad][0]}; it must be in [0, {size - 1}]")
    return array.astype(np.int64)


def flags(name: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> Bools:
    """A bool copy of an array of bools, or of zeros and ones."""
    array = finite(name, values, shape)
    if (bad := np.asarray((array != 0) & (array != 1))).any():
        raise ValueError(f"{first(name, bad)} is {array[bad][0]}; it must be true or false")
    return array.astype(bool)


def distributions(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Floats:
    """Probabilities that sum to 1 along the last axis, with rounding divided out."""
    array = finite(name, values, shape)
    if (bad := array < 0).any():
        raise ValueError(f"{first(name, bad)} is {array[bad][0]}; a probability is not negative")
    totals = np.asarray(array.sum(-1))
    if (bad := np.asarray(abs(totals - 1) > SUM_TOLERANCE)).any():
        raise ValueError(f"{first(name, bad)} sums to {totals[bad][0]:.9g}, not 1")
    return array / totals[..., None]
