"""A case is one input. This file builds cases, changes them and shrinks them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

# Arguments by name. A 2-D array is per token and a 1-D array is per row. The keys `dtype`,
# `mask_dtype`, `requires_grad`, `packed` and `tensors` say how the arrays are handed over.
Case = dict[str, Any]

DATA = ("rewards", "values", "x", "scores", "advantages")  # what a result scales with
FILLED = ("values", "x", "logprobs", "log_ratios", "kl")  # these hold anything where masked

_COST_OF_A_CALL = 25  # in tokens


def masks(*rows: str) -> np.ndarray:
    """A mask from pictures of its rows, such as "1101"."""
    return np.array([[flag == "1" for flag in row] for row in rows])


def numbers(rng: Generator, size: Any, low: float = 0.1, high: float = 0.9) -> np.ndarray:
    """Two decimals: short to print, and inexact in binary, so that rounding shows."""
    return rng.uniform(low, high, size).round(2)


def shape(case: Case) -> tuple[int, ...]:
    return next(case[key].shape for key in ("mask", "token_ids", "scores") if key in case)


def take(case: Case, indices: Sequence[int] | np.ndarray, axis: int) -> Case:
    """The case with only the given rows (axis 0) or columns (axis 1)."""
    names = [name for name, x in case.items() if isinstance(x, np.ndarray) and x.ndim > axis]
    return apply(lambda x: x.take(indices, axis), case, *names)


def apply(change: Callable[[np.ndarray], np.ndarray], case: Case, *names: str) -> Case:
    return case | {name: change(case[name]) for name in names if name in case}


def times(case: Case, factor: Any, *names: str) -> Case:
    return apply(lambda x: x * factor, case, *(names or DATA))


def without(case: Case, *keys: str) -> Case:
    return {key: value for key, value in case.items() if key not in keys}


def fill(case: Case, filler: float, *names: str) -> Case:
    """The case with `filler` at the masked positions of `names`, or of all that may hold it."""
    return apply(lambda x: np.where(case["mask"], x, filler), case, *(names or FILLED))


def last_action(mask: np.ndarray) -> np.ndarray:
    """True at the last action of each row."""
    return mask & (mask[:, ::-1].cumsum(1)[:, ::-1] == 1)


def right_padded(mask: np.ndarray) -> bool:
    return bool((mask[:, :-1] >= mask[:, 1:]).all())


def each_row(case: Case) -> list[Case]:
    """Every row that has something to compare, as a batch of its own."""
    rows = [take(case, [row], axis=0) for row in range(shape(case)[0])]
    return [row for row in rows if "mask" not in row or row["mask"].any()]


def actions_only(case: Case) -> list[Case]:
    """Every row alone, with its masked positions removed."""
    return [take(row, np.flatnonzero(row["mask"]), axis=1) for row in each_row(case)]


def shrink(case: Case, accept: Callable[[Case], Case | None], budget: int) -> Case:
    """The smallest, plainest case found. `accept` returns a candidate if it still shows the bug."""

    def attempt(candidate: Case) -> bool:
        nonlocal case, budget
        budget -= _COST_OF_A_CALL + int(np.prod(shape(candidate)))
        accepted = accept(candidate) if budget > 0 else None
        case = accepted or case
        return accepted is not None

    def drop_slices(axis: int) -> None:
        chunk = shape(case)[axis] // 2
        while chunk:
            size = shape(case)[axis]
            # In a long row, try only the two ends: a bisection on its length.
            starts = range(0, size, chunk) if size <= 32 else (0, size - chunk)
            rests = (np.r_[:start, start + chunk : size] for start in reversed(starts))
            if not any(len(rest) and attempt(take(case, rest, axis)) for rest in rests):
                chunk //= 2

    def simplify(name: str, chosen: Any) -> None:
        """Give the chosen entries one plain number. Zeros stay, as a masked reward must."""
        value = np.asarray(case[name])
        for number in (0.0, 1.0, 0.5) if value.ndim else (1.0, 0.5):
            plain = np.where(chosen & (value != 0), number, value)
            if (plain == value).all() or attempt(case | {name: plain if plain.ndim else number}):
                return

    # Last argument first, so that what remains is a reward rather than a value.
    numeric = [name for name in reversed(case) if np.asarray(case[name]).dtype.kind == "f"]
    before = None
    while before != shape(case):
        before = shape(case)
        for name in numeric:
            simplify(name, True)
        for axis in range(len(before)):
            drop_slices(axis)
    for name in numeric:
        size = np.size(case[name])
        for chosen in np.eye(size if 1 < size <= 32 else 0, dtype=bool):
            simplify(name, chosen.reshape(case[name].shape))
    return case
