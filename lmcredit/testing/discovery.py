"""Finding a function's convention: axes, lengths, containers and dtypes, which names do not say."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Real
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from lmcredit.testing.calling import BATCH, PACKED, SCORES, Caller, Layout
from lmcredit.testing.cases import Case
from lmcredit.testing.contract import Maker, Result
from lmcredit.testing.signature import Binding, Signature, features

_TOKEN_LAYOUTS = [
    BATCH,
    Layout("time-major [T, B]", lambda x, _: x.T),
    Layout("[B, T] and [B, 1]", rows=lambda x, _: x[:, None]),
    Layout("time-major [T, B] and [1, B]", lambda x, _: x.T, lambda x, _: x[None]),
    Layout("one episode, as [T]", lambda x, _: x[0], lambda x, _: x[0, ...], single=True),
    Layout("one episode, as [T] and [1]", lambda x, _: x[0], single=True),
    Layout("[B, T, 1]", lambda x, _: x[..., None], lambda x, _: x[:, None]),
    Layout("time-major [T, B, 1]", lambda x, _: x.T[..., None], lambda x, _: x[:, None]),
]
_UNGROUPED_LAYOUTS = [
    Layout("[prompts, G]", rows=lambda x, case: x.reshape(len(set(case["groups"])), -1)),
    Layout("one group, as [G]", single=True),
]
_CONTAINERS = ("tensors", "arrays", "lists", "lists of tensors")
_DTYPES = (torch.bool, torch.float32, torch.int64)


class CouldNotCall(Exception):
    """No convention fits."""


class _Trial(NamedTuple):
    caller: Caller
    grades: dict[int, float]  # for each sample that the convention can express
    runs: bool

    @property
    def plain(self) -> float:
        """The grade on the first sample, where most bugs vanish."""
        return next(iter(self.grades.values()))

    def beats(self, other: "_Trial") -> bool:
        """A convention does not win merely by having nothing to say on a sample that fails."""
        shared = self.grades.keys() & other.grades.keys()
        mine, theirs = ((sum(t.grades[i] for i in shared), t.runs) for t in (self, other))
        if mine != theirs or shared == self.grades.keys():
            return mine > theirs
        return fmean(self.grades.values()) > fmean(other.grades.values())


def discover(signature: Signature, admits: Callable[[Case], bool]) -> Caller:
    """The convention under which the function gets the most of the contract's samples right."""
    if not signature.bindings:
        unknown = ", ".join(f"`{name}`" for name in signature.unknown)
        needed = ", ".join(f"`{name}`" for name in signature.contract.required)
        needed = needed.replace("critic", "values")
        raise CouldNotCall(f"What should {unknown} get?" if unknown else f"It must take {needed}.")
    offered = Maker(signature.contract).samples()
    errors: list[tuple[str, Caller]] = []
    best: _Trial | None = None
    unswapped = None
    for layout, container, binding in itertools.product(
        _layouts(signature), _CONTAINERS, signature.bindings
    ):
        if best and _settled(best, layout, container, binding):
            continue
        for caller in _callers(signature, layout, container, binding):
            if caller.swapped and errors and errors[-1][1] is unswapped:
                continue
            unswapped = caller
            fitted = enumerate(caller.fit(caller.first(case)) for case in offered)
            samples = ((index, case) for index, case in fitted if case and admits(case))
            index, first = next(samples)
            if "mask" in first and not admits(first | {"mask_dtype": caller.mask_dtype}):
                continue
            if not (result := caller(first)).outputs:
                errors.append((result.error, caller))
                continue
            if error := _error_without_a_last_value(caller, first):
                errors.append((error, caller))
                continue
            grades, runs = {index: _grade(caller, first, result)}, not result.error
            if best and ((best.runs and not grades[index]) or grades[index] < best.plain):
                continue
            for index, case in samples:
                grades[index] = _grade(caller, case, result := caller(case))
                runs &= not result.error
            trial = _Trial(caller, grades, runs)
            best = trial if best is None or trial.beats(best) else best
            if min(grades.values()) == 2:
                return best.caller
    if best is None:
        error, caller = errors[0]
        if error.startswith(("NameError", "UnboundLocalError")):  # no argument could cure that
            return caller
        raise CouldNotCall(f"No layout or container suits it. With {caller}: {error}")
    if signature.guessed and not best.caller.native and 2 not in [*best.grades.values()][1:]:
        names = ", ".join(f"`{name}`" for name in signature.guessed)
        raise CouldNotCall(f"What should {names} get? Its position suggests nothing that fits.")
    guessed = best.caller.fixed.keys() - signature.constants.keys() - features(best.caller.binding)
    if guessed and not any(best.grades.values()):
        raise CouldNotCall(f"It takes no {' or '.join(sorted(guessed))}, and 1 does not fit.")
    return best.caller


def _error_without_a_last_value(caller: Caller, case: Case) -> str:
    """Code for T + 1 values may run on T as long as the last step ends an episode."""
    if not caller.takes >= {"values", "done"} or "bootstrap" in caller.takes:
        return ""
    error = caller(case | {"truncated": np.ones_like(case["truncated"])}).error
    return error if error.startswith("IndexError") else ""


def _settled(best: _Trial, layout: Layout, container: str, binding: Binding) -> bool:
    """Whether to pass over a convention that could only excuse a bug, or waste time."""
    found = best.caller
    same = (layout, container) == (found.layout, found.container)
    # Code for T values often runs on T + 1 too, and never the reverse.
    if (same or found.native) and "longer_values" in features(binding) - found.takes:
        return True
    if same:
        return False
    if not best.plain:
        return found.native and layout not in _TOKEN_LAYOUTS[:2] and layout != found.layout
    # Code for one episode or one group may happen to run on a batch.
    return found.native or not (layout.single or layout == found.layout)


def _grade(caller: Caller, case: Case, result: Result) -> float:
    """2 for a right result, and 1 for one that is right but for a shift and a scale."""
    targets, points = caller.signature.contract.model(case), 0
    for name, actual in result.outputs.items():
        loose = replace(targets[name], freedom="affine")
        points += 2 if targets[name].miss(actual) is None else loose.miss(actual) is None
    return points / (len(result.outputs) + bool(result.error))


def _layouts(signature: Signature) -> list[Layout]:
    gives = set().union(*map(features, signature.bindings))
    if "groups" in signature.contract.parameters:
        return [SCORES] if "groups" in gives else _UNGROUPED_LAYOUTS
    return _TOKEN_LAYOUTS + [PACKED] * ("lengths" in gives)


def _callers(
    signature: Signature, layout: Layout, container: str, binding: Binding
) -> Iterator[Caller]:
    """The conventions that are left to try, the likeliest first."""
    contract, keys = signature.contract, features(binding)
    arrays = [pair for pair in binding if isinstance(contract.example(pair[1]), np.ndarray)]
    annotated = [slot.container for slot, _ in arrays]
    if container != (
        annotated[0] if all(annotated) else "tensors" if contract.differentiated else container
    ):
        return
    fixed = {k: v for k, v in contract.assumed.items() if k not in keys} | signature.constants
    # An object may hold γλ too, which setting γ would leave stale. Its own settings then stay.
    own = {r.key: s.current for s, r in binding if isinstance(s.current, Real) and not r.build}
    flags = any(contract.example(r).dtype == bool and r.key != "mask" for _, r in arrays)
    for choices in itertools.product(
        [fixed, fixed | own] if own and signature.derived else [fixed],
        _DTYPES[: 3 if "mask" in keys else 1],
        _DTYPES[: 2 if flags else 1],
        next((role.containers for _, role in binding if role.containers), [container]),
    ):
        yield (caller := Caller(signature, binding, layout, container, *choices))
        named = len(signature.returned) > 1 and any(signature.returned)
        if "returns" in [*contract.outputs][1:] and not (caller.native or named):
            yield replace(caller, swapped=True)
