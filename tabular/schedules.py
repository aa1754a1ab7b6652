"""Step sizes and exploration rates that change as a run goes on."""

from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from numba import types
from numba.extending import overload

from . import checks
from .jit import inlined

Clock: TypeAlias = Literal["visit", "step", "episode"]
CLOCKS = ("visit", "step", "episode")
VISIT, STEP, EPISODE = range(3)


class Schedule(NamedTuple):
    """end + (start − end)·shape(n / scale), where n counts what `clock` names."""

    start: float
    end: float
    scale: float = 1.0
    power: float = 1.0
    linear: bool = False
    clock: int = STEP


def as_schedule(name: str, rate: float | Schedule, high: float = 1.0) -> Schedule:
    """A number or a schedule, checked to stay in [0, high]."""
    schedule = rate if isinstance(rate, Schedule) else Schedule(rate, rate)
    start, end = (checks.number(name, each, 0, high) for each in schedule[:2])
    return schedule._replace(start=start, end=end)


Rate: TypeAlias = Annotated[float | Schedule, as_schedule]


def decay(
    start: float = 1.0,
    *,
    end: float = 0.0,
    scale: float = 1.0,
    power: float = 1.0,
    per: Clock = "visit",
) -> Schedule:
    """end + (start − end) / (1 + n/scale)^power. The defaults give 1, ½, ⅓, …: the sample mean.

    Per "visit", n counts the earlier updates of the entry (for α) or of the gain (for β), or the
    earlier visits to the state (for ε and the temperature).
    """
    return _schedule(start, end, scale, checks.number("power", power, 0), False, per)


def linear(start: float, end: float, *, over: float, per: Clock = "step") -> Schedule:
    """A straight line from `start` to `end`, which it reaches at n = `over` and then keeps."""
    return _schedule(start, end, over, 1.0, True, per)


def glie(scale: float = 100.0) -> Schedule:
    """ε = scale / (scale + visits to the state): greedy in the limit, with infinite exploration."""
    return decay(scale=scale)


def scheduled(rate: Rate) -> Schedule:
    """`as_schedule` for learning kernels, which check nothing."""
    return rate if isinstance(rate, Schedule) else Schedule(rate, rate)


@overload(scheduled, strict=False, jit_options={"forceinline": True})
def _compiled_scheduled(rate: Any) -> Any:
    if isinstance(rate, types.BaseNamedTuple):
        return lambda rate: rate
    return lambda rate: Schedule(float(rate), float(rate), 1.0, 1.0, False, STEP)


@inlined
def is_constant(schedule: Schedule) -> bool:
    return schedule.start == schedule.end


@inlined
def rate_at(schedule: Schedule, visits: float, steps: int, episodes: int) -> float:
    start, end, scale, power, is_linear, clock = schedule
    if is_constant(schedule):
        return start
    x = (visits if clock == VISIT else steps if clock == STEP else episodes) / scale
    if is_linear:
        return end + (start - end) * max(0.0, 1 - x)
    return end + (start - end) / (1 + x if power == 1 else (1 + x) ** power)


def _schedule(
    start: float, end: float, scale: float, power: float, is_linear: bool, per: Clock
) -> Schedule:
    scale = checks.positive("the length of a schedule", scale)
    start, end = checks.number("start", start, 0), checks.number("end", end, 0)
    clock = CLOCKS.index(checks.choice("per", per, CLOCKS))
    return Schedule(start, end, scale, power, is_linear, clock)


SAMPLE_MEAN = decay()
