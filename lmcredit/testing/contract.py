"""The terms in which a kind of function is described: its arguments, its results, its probes."""

import itertools
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from lmcredit.testing.cases import Case, fill
from lmcredit.testing.report import Fault

# How far from 0 the output for constant input may be: rounding over a usual ε stays below it.
RESIDUE = 5e-3


class Role(NamedTuple):
    """One thing that a parameter can mean. Where a name has several, the earlier is tried first."""

    gives: str  # what the function can then be told, as words; the first is the case's key
    names: str  # a pattern for the parameter's name
    meaning: str = ""  # for the report; empty for an argument in lmcredit's own form
    build: Callable[[Case], Any] | None = None
    requires: str = ""  # another parameter must give one of these words
    excludes: str = ""  # and none may give this one
    containers: tuple[str, ...] = ()  # for ids, whose container may differ from the numbers'
    spare: bool = False  # it does not matter, so it is filled only if it has no default

    @property
    def key(self) -> str:
        return self.gives.partition(" ")[0]

    def __call__(self, case: Case) -> Any:
        return self.build(case) if self.build else case[self.key]


@dataclass(frozen=True)
class Target:
    """What one output must be.

    Only positions in `where` are compared, to an absolute `tolerance`. With a `freedom`, each block
    of positions may be multiplied by a positive number ("scale") and also shifted ("affine").
    """

    values: np.ndarray
    tolerance: float = 0.0
    where: np.ndarray | bool = True
    freedom: Literal["none", "scale", "affine", "finite"] = "none"
    blocks: np.ndarray | int = 0

    def miss(self, actual: np.ndarray) -> np.ndarray | None:
        """The flat positions of a disagreement, or None if there is none."""
        if self.freedom in ("none", "finite"):
            # Where a model of a fault reads NaN filler, it predicts nothing.
            close = ~np.isfinite(self.values) | (abs(actual - self.values) <= self.tolerance)
            close = np.isfinite(actual) if self.freedom == "finite" else close
            wrong = self.where & ~close
            return np.flatnonzero(wrong)[:8] if wrong.any() else None
        labels = np.broadcast_to(self.blocks, self.values.shape)
        for label in np.unique(self.blocks):
            block = np.flatnonzero(self.where & (labels == label))
            if len(block) and not self._fits(actual.flat[block], self.values.flat[block]):
                return block
        return None

    def _fits(self, got: np.ndarray, expected: np.ndarray) -> bool:
        if not (np.isfinite(expected).all() and np.isfinite(got).all()):
            return not np.isfinite(expected).all()
        rounding = 1e-6 * abs(got).max()
        if self.freedom == "affine":
            got, expected = got - got.mean(), expected - expected.mean()
        if abs(expected).max() <= 2 * self.tolerance:
            return self.freedom == "affine" or abs(got).max() <= RESIDUE
        scale = got @ expected / (expected @ expected)
        return scale > 0 and abs(got - scale * expected).max() <= scale * self.tolerance + rounding


@dataclass
class Result:
    """One call: float64 outputs in the case's own layout, and what went wrong, if anything."""

    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    error: str = ""
    malformed: bool = False  # it returned, but something of the wrong shape
    changed: list[str] = field(default_factory=list)  # arguments that it overwrote
    attached: list[str] = field(default_factory=list)  # outputs that require grad
    picks: dict[str, str] = field(default_factory=dict)  # source text that selects an output


Call = Callable[[Case], Result]
Cases = Callable[["Maker"], Sequence[Case]]


@dataclass(frozen=True, eq=False)
class Probe:
    """Cases that share one feature, such as a gap, and the faults that they bring out.

    A failure is put down to the faults whose models reproduce it. Failing that it is named after
    the first, but only if the function is right on the `control`: the same case without the
    feature, or by default an ordinary one.
    """

    name: str
    cases: Cases
    faults: Sequence[Fault]
    control: Callable[[Case], Sequence[Case]] | None = None
    needs: str = ""  # what the function must take for this to be tested
    refusal: Fault | None = None  # the convention that an exception here amounts to
    hidden_by: tuple[str, ...] = ()  # kinds of fault that would fail this probe too
    core: bool = False  # its cases are the ordinary ones, so it has no control
    optional: bool = False  # an extension, which a function that fails here may not offer
    layout: bool = False  # it moves the actions about, so one bug can fail several such probes
    last_resort: bool = False  # it mixes features, so it says nothing new after any fault
    # In place of the model: (expected, actual) as text if the function misbehaves on the case.
    inspect: Callable[[Call, Case], tuple[str, str] | None] | None = None

    def but(self, *faults: Fault, **changes: Any) -> Self:
        """A shared probe, with what one contract adds to it."""
        return replace(self, faults=[*self.faults, *faults], **changes)


@dataclass(frozen=True, eq=False)
class Contract:
    """A kind of function: how it is called, what it must return, and how to find out."""

    name: str
    check: str  # the public function that applies it
    hint: str  # a pattern for the name of such a function
    parameters: tuple[str, ...]  # in lmcredit's own form and order
    required: tuple[str, ...]  # without these it is another kind of function
    roles: Sequence[Role]
    outputs: Mapping[str, str]  # each with a pattern for its name; the first two may go by order
    make: Callable[..., Case]  # (rng, *pictures of rows); with none, an ordinary case
    # model(case, **settings) gives a target for each output; with no settings, the right one.
    model: Callable[..., Mapping[str, Target]]
    samples: Cases  # every right function agrees on these, and they tell the roles apart
    probes: Sequence[Probe]
    preconditions: Mapping[str, Callable[[Case], Any]]
    extras: tuple[str, ...] = ()  # optional parameters, which follow the others
    assumed: Mapping[str, float] = field(default_factory=dict)  # settings, where none is found
    # The case as a function that can be told only these things sees it; None if it cannot.
    fit: Callable[[Case, Collection[str]], Case | None] = lambda case, takes: case
    # One layout under settings that silence different bugs, so that another can show.
    variants: Callable[[Case], list[Case]] = lambda case: [fill(case, 0), case]
    # What is judged, given an output and the arguments by role, where it is not the output itself.
    observe: Callable[[Any, dict[str, Any]], Any] | None = None
    merges: Mapping[tuple[str, str], Fault] = field(default_factory=dict)  # two findings, one bug
    differentiated: bool = False  # the function is judged by its gradient

    @cached_property
    def ordinary(self) -> Case:
        return Maker(self)()

    @cached_property
    def ranks(self) -> dict[str, int]:
        return {name: target.values.ndim for name, target in self.model(self.ordinary).items()}

    @cached_property
    def cases(self) -> Callable[[Probe], Sequence[Case]]:
        return cache(lambda probe: probe.cases(Maker(self, probe.name)))

    @cached_property
    def example(self) -> Callable[[Role], Any]:
        return cache(lambda role: role(self.ordinary))

    def is_setting(self, key: str) -> bool:
        return np.isscalar(self.ordinary.get(key))


class Maker:
    """Makes a contract's cases from pictures of their rows. The name seeds the numbers."""

    def __init__(self, contract: Contract, name: str = "") -> None:
        self.contract, self.rng = contract, np.random.default_rng(zlib.crc32(name.encode()))

    def __call__(self, *rows: str, **settings: Any) -> Case:
        return self.contract.make(self.rng, *rows) | settings

    def varied(self, *batches: str) -> list[Case]:
        """Every variant of each batch. Spaces part a batch's rows."""
        return [case for rows in batches for case in self.contract.variants(self(*rows.split()))]

    def samples(self) -> Sequence[Case]:
        return self.contract.samples(self)


def layouts(*batches: str) -> Cases:
    return lambda make: make.varied(*batches)


def each(**choices: Sequence[Any]) -> list[dict[str, Any]]:
    """A model for every combination of these settings."""
    combinations = itertools.product(*choices.values())
    return [dict(zip(choices, values, strict=True)) for values in combinations]
