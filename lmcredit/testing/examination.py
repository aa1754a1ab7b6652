"""Running a contract's probes on one function, and putting each failure down to one cause.

Two rules keep one bug to one finding, and two bugs to two. A known cause, once named, joins the
model that later probes compare with. An unknown one is blamed on a probe's feature only if the
function gets the same case right without that feature.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lmcredit.testing.calling import Caller
from lmcredit.testing.cases import Case, right_padded, shape, shrink, take
from lmcredit.testing.contract import Probe, Result, Target
from lmcredit.testing.contracts.common import CRASH, WRONG_OUTPUT, WRONG_RESULT
from lmcredit.testing.report import Check, Fault, Finding
from lmcredit.testing.text import literal, show

_HIDDEN = "hidden by a fault above"
_FREEDOMS = {
    "none": "",
    "scale": ", times any positive scale",
    "affine": ", up to a shift and a positive scale",
    "finite": ", or any finite numbers",
}

Run = tuple[Case, Result]


class Rules(NamedTuple):
    """What the user asked for."""

    conventions: list[str]
    preconditions: list[str]
    strict: bool
    max_length: int | None


class Cause(NamedTuple):
    fault: Fault
    settings: Mapping[str, Any]


class Symptom(NamedTuple):
    """How a call failed. A smaller case must fail in the same way, or it shows another bug."""

    exception: str = ""
    wrong_outputs: tuple[str, ...] = ()
    finite: bool = True


class Examination:
    def __init__(self, call: Caller, rules: Rules) -> None:
        self.call, self.rules, self.contract = call, rules, call.signature.contract
        self.limits = {name: self.contract.preconditions[name] for name in rules.preconditions}
        self.name = call.signature.name
        self.ordinary = self._admitted([self.contract.ordinary])
        self.returned = call(self.ordinary[0]).outputs
        self.causes: list[Cause] = []
        self.findings: dict[str, Finding] = {}
        self.faults: dict[str, Fault] = {}
        self.unexplained_core = self.unexplained_layout = False

    def checks(self) -> tuple[Check, ...]:
        checks = [self._probe(probe) for probe in self.contract.probes]
        for name in [*self.contract.outputs][:2]:
            if self.returned and name not in self.returned:
                checks.append(Check(name, not_tested="the function does not return this output"))
        merged: dict[str, Finding] = {}
        for pair, fault in self.contract.merges.items():
            if self.findings.keys() >= set(pair):
                first = self.findings[pair[0]]
                test = first.test.replace(_test_name(first.kind), _test_name(fault.kind))
                one = replace(
                    first, kind=fault.kind, summary=fault.summary, why=fault.why, test=test
                )
                merged |= dict.fromkeys(pair, one)
        return tuple(
            replace(check, findings=tuple(merged.get(f.kind, f) for f in check.findings))
            for check in checks
        )

    def _probe(self, probe: Probe) -> Check:
        if probe.needs and probe.needs not in self.call.takes:
            return Check(probe.name, not_tested=f"the function takes no {probe.needs}")
        hidden = self.findings.keys() & {*probe.hidden_by, "not-repeatable", "crash"}
        if hidden or (probe.last_resort and self._has_fault()):
            return Check(probe.name, not_tested=_HIDDEN)
        offered = [self._shortened(case) for case in self.contract.cases(probe)]
        if not (cases := self._admitted(offered)):
            limits = [name for name, holds in self.limits.items() if not all(map(holds, offered))]
            reason = f"excluded by {', '.join(limits)}" if limits else "it cannot be told this"
            return Check(probe.name, not_tested=reason)
        if probe.inspect:
            return self._inspect(probe, cases)
        passed, failed = [], []
        for case in cases:
            result = self.call(case)
            if not self._symptom(case, result=result):
                passed.append((case, result))
            elif not self.causes or self._failure(case, result):
                failed.append((case, result))
        return self._diagnose(probe, failed, passed) if failed else Check(probe.name)

    def _inspect(self, probe: Probe, cases: list[Case]) -> Check:
        def call(case: Case) -> Result:
            fitted = self.call.fit(case)
            return self.call(fitted) if fitted else Result()

        def seen(case: Case) -> Any:
            return probe.inspect and probe.inspect(call, case)

        case, first = next(((c, texts) for c in cases if (texts := seen(c))), ({}, None))
        if not first:
            refused = all(self.call(case).error for case in cases)
            return Check(probe.name, not_tested="the function refuses this input" * refused)
        smallest = self._shrink(case, seen, fault := self._fallback(probe))
        # A function with a memory may not misbehave twice alike.
        case, texts = (smallest, again) if (again := seen(smallest)) else (case, first)
        return Check(probe.name, (self._record(fault, case, *texts),))

    def _diagnose(self, probe: Probe, failed: list[Run], passed: list[Run]) -> Check:
        def controlled(case: Case) -> bool:
            controls = self._admitted(probe.control(case)) if probe.control else self.ordinary
            return probe.core or not any(map(self._symptom, controls))

        def isolated(case: Case) -> bool:
            return controlled(case) and not (probe.layout and self._disturbed(case))

        def found(fault: Fault, case: Case, isolates: Callable[[Case], bool]) -> Check:
            symptom = self._failure(case)
            case = self._shrink(case, lambda c: self._failure(c) == symptom and isolates(c), fault)
            result = self.call(case)
            if result.error and (probe.core or fault is WRONG_RESULT):
                fault = WRONG_OUTPUT if result.malformed else CRASH
            return Check(probe.name, (self._compare(fault, case, self._accepted(self.causes)),))

        evidence = [run for run in failed if controlled(run[0])]
        suspects = [case for case, _ in evidence]
        if not evidence:
            if probe.optional or self._has_fault():
                return Check(probe.name, not_tested=_HIDDEN)
            return found(WRONG_RESULT, failed[0][0], lambda _: True)
        known = [Cause(f, model) for f in probe.faults if self._applies(f) for model in f.models]
        if causes := self._explain(known, evidence + passed):
            self.causes += causes
            named = (self._name(cause, known, suspects) for cause in causes if cause.fault.kind)
            return Check(probe.name, tuple(named))
        if probe.optional:
            return Check(probe.name, not_tested="the function does not seem to support it")
        if probe.refusal and not (suspects := [c for c, result in evidence if not result.error]):
            return found(probe.refusal, evidence[0][0], controlled)
        if self.unexplained_core:
            # A control may then pass by luck, so only a crash or a NaN is news.
            suspects = [
                c for c in suspects if (s := self._failure(c)) and (s.exception or not s.finite)
            ]
        witness = next(filter(isolated, suspects), None)
        if witness is None or (probe.layout and self.unexplained_layout):
            return Check(probe.name, not_tested=_HIDDEN)
        check = found(self._fallback(probe), witness, isolated)
        # A caution must not hide a fault.
        self.unexplained_layout |= probe.layout and check.findings[0].verdict != "caution"
        self.unexplained_core |= probe.core
        return check

    def _applies(self, fault: Fault) -> bool:
        known = {*self.findings, *self.call.takes, *["both outputs"] * (len(self.returned) > 1)}
        return not fault.given or not known.isdisjoint(fault.given)

    def _fallback(self, probe: Probe) -> Fault:
        return next(fault for fault in probe.faults if fault.kind and self._applies(fault))

    def _shortened(self, case: Case) -> Case:
        limit, size = self.rules.max_length, shape(case)
        too_long = limit and len(size) == 2 and size[1] > limit
        return take(case, np.arange(-(limit or 0), 0), axis=1) if too_long else case

    def _admitted(self, cases: Iterable[Case]) -> list[Case]:
        fitted = filter(None, map(self.call.fit, cases))
        return [case for case in fitted if all(holds(case) for holds in self.limits.values())]

    def _shrink(self, case: Case, shows: Callable[[Case], Any], fault: Fault) -> Case:
        # Counted in tokens and not in seconds, so that a report is the same on every machine.
        budget = 2_000 if fault.fragile or fault.convention else 25_000
        return shrink(case, lambda c: next(filter(shows, self._admitted([c])), None), budget)

    def _targets(self, case: Case, causes: Sequence[Cause] | None = None) -> Mapping[str, Target]:
        """What a function with these causes gives; by default, with those found so far."""
        causes = self.causes if causes is None else causes
        return self.contract.model(case, **{k: v for c in causes for k, v in c.settings.items()})

    def _symptom(
        self, case: Case, causes: Sequence[Cause] | None = None, result: Result | None = None
    ) -> Symptom | None:
        result = result or self.call(case)
        if result.error:
            return Symptom("malformed" if result.malformed else result.error.partition(":")[0])
        misses = _misses(result.outputs, self._targets(case, causes))
        finite = all(np.isfinite(result.outputs[k].flat[at]).all() for k, at in misses.items())
        return Symptom("", tuple(misses), finite) if misses else None

    def _failure(self, case: Case, result: Result | None = None) -> Symptom | None:
        """The symptom, unless a fault named earlier explains it or the result is simply right."""
        result = result or self.call(case)
        symptom = self._symptom(case, result=result)
        if symptom and self.causes and not self._symptom(case, self._accepted(self.causes), result):
            return None
        return symptom

    def _explain(self, known: Sequence[Cause], runs: Sequence[Run]) -> Sequence[Cause]:
        """The cause, or the two, with which the model reproduces every run."""
        if any(result.error for _, result in runs):
            return ()
        for causes in [*zip(known), *itertools.combinations(known, 2)]:
            keys = [key for cause in causes for key in cause.settings]
            if len(set(keys)) == len(keys) and not any(
                self._symptom(case, [*self.causes, *causes], result) for case, result in runs
            ):
                return causes
        return ()

    def _name(self, cause: Cause, known: Sequence[Cause], cases: Sequence[Case]) -> Finding:
        """The finding for a known cause, on a case that goes wrong because of it."""
        others = [other for other in self.causes if other is not cause]
        accepted = self._accepted(others)
        # An example that a convention would explain just as well convinces nobody.
        excuses = [[*accepted, c] for c in self._accepted(known) if c.fault is not cause.fault]

        def shows(case: Case) -> bool:
            result = self.call(case)
            return not self._symptom(case, result=result) and all(
                self._symptom(case, causes, result) for causes in (others, accepted, *excuses)
            )

        case = self._shrink(next(filter(shows, cases), cases[0]), shows, cause.fault)
        return self._compare(cause.fault, case, accepted)

    def _compare(self, fault: Fault, case: Case, causes: Sequence[Cause]) -> Finding:
        result, targets = self.call(case), self._targets(case, causes)
        misses = _misses(result.outputs, targets)
        name = [*(misses or [key for key in [*self.contract.outputs][:2] if key in targets])][-1]
        target, places = targets[name], self.call.places(case, name)

        def shown(values: np.ndarray) -> str:
            return f"{name}={show(np.where(target.where, values, 0).flat[places])}"

        expected, test = (
            shown(target.values) + _FREEDOMS[target.freedom],
            self.call.source(case, self.name),
        )
        if result.error or not misses:
            verb = "the result is malformed" if result.malformed else "it crashes"
            test = [] if result.malformed else test
            return self._record(fault, case, expected, f"{verb}: {result.error}", test)
        actual, missed = shown(result.outputs[name]), np.isin(places, misses[name])
        if places.size > 12 and target.freedom == "none":
            got, wanted = (x.flat[places[missed][0]] for x in (result.outputs[name], target.values))
            actual += f"; at {np.argwhere(missed)[0].tolist()} it is {got:.6g}, not {wanted:.6g}"
        if not test or name not in result.picks:
            return self._record(fault, case, expected, actual)
        picked = f"torch.as_tensor(result{result.picks[name]}).double().flatten()"
        test += [f"actual = {picked}[{np.flatnonzero(missed).tolist()}]"]
        test += _assertion(target, target.values.flat[places[missed]])
        return self._record(fault, case, expected, actual, test)

    def _record(
        self, fault: Fault, case: Case, expected: str, actual: str, test: Sequence[str] = ()
    ) -> Finding:
        """The finding of this kind. If there is one already, the earlier, simpler one stands."""
        rules, check = self.rules, self.contract.check
        if (
            self.call.signature.says_right_padded
            and "mask" in case
            and not right_padded(case["mask"])
        ):
            fault = replace(fault, fragile=True)
        verdict, advice = fault.judge(rules.conventions, rules.strict)
        broken = [name for name, holds in self.contract.preconditions.items() if not holds(case)]
        if broken and not advice:
            advice = f"if such input never occurs, declare the precondition {' or '.join(broken)}"
        options = "".join(f", {key}={value!r}" for key, value in rules._asdict().items() if value)
        test = test or [
            f"from lmcredit.testing import {check}\n",
            f"report = {check}({self.name}{options})",
            f"assert report.checks and {fault.kind!r} not in [f.kind for f in report.faults]",
        ]
        source = "\n    ".join([f"def {_test_name(fault.kind)}():", *test])
        texts = self.call.show(case), expected, actual, source
        self.faults.setdefault(fault.kind, fault)
        finding = Finding(fault.kind, fault.summary, fault.why, verdict, advice, *texts)
        return self.findings.setdefault(fault.kind, finding)

    def _accepted(self, causes: Sequence[Cause]) -> list[Cause]:
        """Those causes that are no fault, and so belong to the right answer."""
        return [c for c in causes if c.fault.judge(self.rules.conventions)[0] != "fault"]

    def _disturbed(self, case: Case) -> bool:
        """Whether a named fault acts on this case, perhaps not quite as its model does."""
        flawed, right = self._targets(case), self._targets(case, self._accepted(self.causes))
        return bool(_misses({name: target.values for name, target in flawed.items()}, right))

    def _has_fault(self) -> bool:
        modelled = {cause.fault.kind for cause in self._accepted(self.causes)}
        return any(not f.convention and f.kind not in modelled for f in self.faults.values())


def _assertion(target: Target, expected: np.ndarray) -> list[str]:
    lines = [f"expected = torch.tensor({literal([float(f'{x:.8g}') for x in expected])}).double()"]
    if target.freedom == "affine":
        lines.append("actual, expected = actual - actual.mean(), expected - expected.mean()")
        expected = expected - expected.mean()
    if target.freedom != "none" and expected.any():
        lines.append("actual = actual * expected.norm() / actual.norm()  # any positive scale")
    return [*lines, f"assert torch.allclose(actual, expected, rtol=0, atol={target.tolerance:.2g})"]


def _test_name(kind: str) -> str:
    return f"test_{kind.replace('-', '_')}"


def _misses(
    outputs: Mapping[str, np.ndarray], targets: Mapping[str, Target]
) -> dict[str, np.ndarray]:
    misses = {name: targets[name].miss(outputs[name]) for name in outputs if name in targets}
    return {name: positions for name, positions in misses.items() if positions is not None}
