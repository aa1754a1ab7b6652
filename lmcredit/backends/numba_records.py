"""What the CPU kernels are given. An `Array` is a tensor here, and a flat array in a kernel."""

from typing import Any, NamedTuple, TypeAlias

from numba.extending import register_jitable

from lmcredit.backends.numba_binding import variant

Array: TypeAlias = Any


class Layout(NamedTuple):
    """How `size` tokens are cut into units: at `bounds` or, if that is empty, every `width`."""

    bounds: Array
    width: int  # no unit is longer
    size: int


class Steps(NamedTuple):
    """A `Recurrence`'s coefficients for each token."""

    mask: Array
    rewards: Array | float
    gamma: Array | float
    gain: float
    expected: Array | float
    taken: Array | float | None  # None if it is `expected`
    trace: Array | float | None  # None if it is 1

    @property
    def dtype(self) -> tuple[object, ...]:
        return variant(self)


class Ends(NamedTuple):
    """Those for each episode. An empty array stands for the number, so one kernel serves both."""

    lams: Array
    lam: float
    boundaries: Array
    boundary: float
    cut: Array  # empty if all are


@register_jitable(forceinline=True, _nrt=False)
def extent(layout: Layout, unit: int) -> tuple[int, int]:
    """Where a unit starts and ends. Not even unchecked bounds can lead outside the batch."""
    if len(layout.bounds):
        return max(layout.bounds[unit], 0), min(layout.bounds[unit + 1], layout.size)
    return unit * layout.width, min((unit + 1) * layout.width, layout.size)


@register_jitable(forceinline=True, _nrt=False)
def ends_of(ends: Ends, episode: int) -> tuple[float, float]:
    """An episode's λ and y[end]."""
    boundary = ends.boundaries[episode] if len(ends.boundaries) else ends.boundary
    if len(ends.cut):
        boundary = boundary if ends.cut[episode] else 0.0
    return ends.lams[episode] if len(ends.lams) else ends.lam, boundary
