"""Numbers for the elements of Gymnasium's finite spaces."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Numbering:
    """A one-to-one map between a finite space and 0 … size − 1; the last part varies fastest."""

    def __init__(self, space: gymnasium.Space) -> None:
        self.space = space
        self.lows, self.sizes = (list(each) for each in zip(*_digits(space), strict=True))
        self.size = math.prod(self.sizes)
        is_plain = isinstance(space, spaces.Discrete)  # the usual case, and worth a short cut
        self.plain = range(self.lows[0], self.lows[0] + self.size * is_plain)

    def number(self, element: Any) -> int:
        if type(element) is int and element in self.plain:
            return element - self.plain.start
        number = 0
        for digit, low, size in zip(_flat(self.space, element), self.lows, self.sizes, strict=True):
            if not (low <= digit < low + size and digit == int(digit)):
                raise ValueError(f"the environment gave {element!r}, outside {self.space}")
            number = number * size + int(digit) - low
        return number

    def of_key(self, key: Any) -> int:
        """`number`, for a `P` table, which may already have numbered a space of several parts."""
        numbered = np.isscalar(key) and not self.plain
        return key if numbered else self.number(key)

    def element(self, number: int) -> Any:
        if self.plain:
            return self.plain[number]
        digits = np.add(np.unravel_index(number, self.sizes), self.lows)
        return _nested(self.space, iter(digits.tolist()))


def _digits(space: Any) -> list[tuple[int, int]]:
    """(lowest value, number of values) of each integer in an element of the space."""
    match space:
        case spaces.Discrete():
            return [(int(space.start), int(space.n))]
        case spaces.MultiDiscrete():
            return list(zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True))
        case spaces.Box() if np.dtype(space.dtype).kind in "iub" and space.is_bounded():
            bounds = zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True)
            return [(int(low), high - low + 1) for low, high in bounds]
        case spaces.MultiBinary():
            return [(0, 2)] * math.prod(space.shape)
        case spaces.Tuple():
            return [digit for part in space for digit in _digits(part)]
        case spaces.Dict():
            return [digit for part in space.values() for digit in _digits(part)]
    raise TypeError(f"a table needs discrete spaces, not {space}")


def _flat(space: Any, element: Any) -> list[Any]:
    match space:
        case spaces.Discrete():
            return [element]
        case spaces.Tuple():
            return [d for part, each in zip(space, element, strict=True) for d in _flat(part, each)]
        case spaces.Dict():
            return [d for key, part in space.items() for d in _flat(part, element[key])]
    return np.ravel(element).tolist()


def _nested(space: Any, digits: Any) -> Any:
    match space:
        case spaces.Discrete():
            return next(digits)
        case spaces.Tuple():
            return tuple(_nested(part, digits) for part in space)
        case spaces.Dict():
            return {key: _nested(part, digits) for key, part in space.items()}
    return np.fromiter(digits, space.dtype, math.prod(space.shape)).reshape(space.shape)
