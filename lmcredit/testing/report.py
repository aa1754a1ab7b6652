"""What a check can find and what it found, as data and as text."""

import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

Verdict = Literal["fault", "caution", "convention", "declared"]


@dataclass(frozen=True, eq=False)
class Fault:
    """One kind of finding: its name, what is wrong, why it matters, and how to reproduce it."""

    kind: str
    summary: str
    why: str
    models: Sequence[Any] = ()  # settings under which the contract's model has this fault
    convention: bool = False  # a defensible choice, which fails only a strict check
    defence: str = ""  # when it may be declared as a convention
    fragile: bool = False  # it takes input that many trainers never produce
    given: tuple[str, ...] = ()  # it applies only after one of these findings or arguments

    def like(self, *models: Any) -> Self:
        """The same fault, as another contract or probe reproduces it."""
        return replace(self, models=models)

    def judge(self, declared: Collection[str], strict: bool = False) -> tuple[Verdict, str]:
        """How this counts, and how the caller could accept it."""
        if self.kind in declared:
            return "declared", ""
        advice = f"declare the convention {self.kind}"
        if self.convention:
            return "fault" if strict else "convention", advice
        verdict: Verdict = "caution" if self.fragile and not strict else "fault"
        return verdict, f"if {self.defence}, {advice}" if self.defence else ""


@dataclass(frozen=True)
class Finding:
    """One cause, with the smallest input found that shows it."""

    kind: str
    summary: str
    why: str
    verdict: Verdict
    advice: str
    inputs: str
    expected: str
    actual: str
    test: str = ""  # the source of a test that fails until this is fixed

    @property
    def message(self) -> str:
        labels = ("input", "expected", "actual", "why", "if meant")
        texts = (self.inputs, self.expected, self.actual, self.why, self.advice)
        fields = zip(labels, texts, strict=True)
        lines = [_wrap(text, f"  {label:<10}") for label, text in fields if text]
        return "\n".join([_wrap(self.summary), *lines])

    def __str__(self) -> str:
        text = f"{self.verdict.upper()} {self.kind}\n{self.message}"
        if self.verdict != "fault" or not self.test:
            return text
        test = self.test if len(self.test) < 2000 else "# The test is long: print `finding.test`."
        return f"{text}\n\n{textwrap.indent(test, '    ')}"


@dataclass(frozen=True)
class Check:
    """One property. `not_tested` says why it could not be judged, if so."""

    name: str
    findings: tuple[Finding, ...] = ()
    not_tested: str = ""

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == "fault"]

    @property
    def outcome(self) -> str:
        if self.not_tested:
            return f"not tested: {self.not_tested}"
        labels = (f"{f.verdict.replace('fault', 'FAULT')} {f.kind}" for f in self.findings)
        return ", ".join(labels) or "ok"


@dataclass(frozen=True)
class Report:
    """Every check of one function. It is true if the function ran and has no fault."""

    title: str
    checks: tuple[Check, ...]
    called_with: str = ""  # the convention that was found
    could_not_call: str = ""  # why none fits, and the adapter to write

    @property
    def ok(self) -> bool:
        return not (self.faults or self.could_not_call)

    @property
    def faults(self) -> list[Finding]:
        return self._findings("fault")

    @property
    def cautions(self) -> list[Finding]:
        """Failures on input that the function's own trainer may never produce."""
        return self._findings("caution")

    @property
    def conventions(self) -> list[Finding]:
        """Defensible choices that differ from lmcredit's and were not declared."""
        return self._findings("convention")

    @property
    def declared(self) -> list[Finding]:
        """The declared conventions that the function does follow."""
        return self._findings("declared")

    @property
    def not_tested(self) -> dict[str, str]:
        """The reason for each check that could not be judged."""
        return {check.name: check.not_tested for check in self.checks if check.not_tested}

    def raise_for_faults(self) -> None:
        """Raise an `AssertionError` with the whole report, unless it is `ok`."""
        if not self.ok:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.could_not_call:
            return f"{self.title}: could not call it.\n\n{self.could_not_call}"
        heading = f"{self.title}\n{_wrap(self.called_with, '  called with ')}".rstrip()
        width = max(len(check.name) for check in self.checks)
        table = "\n".join(f"  {check.name:<{width}}  {check.outcome}" for check in self.checks)
        details = map(str, self.faults + self.cautions + self.conventions)
        return "\n\n".join([heading, table, *details, self._tally()])

    def __repr__(self) -> str:
        outcome = "could not call it" if self.could_not_call else self._tally()
        return f"<Report on {self.title}: {outcome}>"

    def _findings(self, verdict: Verdict) -> list[Finding]:
        found = (finding for check in self.checks for finding in check.findings)
        return list(dict.fromkeys(finding for finding in found if finding.verdict == verdict))

    def _tally(self) -> str:
        def count(verdict: Verdict) -> str:
            kinds = [finding.kind for finding in self._findings(verdict)]
            listed = f" ({', '.join(kinds)})" if kinds else ""
            return f"{len(kinds)} {verdict}{'s' * (len(kinds) != 1)}{listed}"

        untested = f"{len(self.not_tested)} of {len(self.checks)} checks not tested"
        return ", ".join([count("fault"), count("caution"), count("convention"), untested])


def _wrap(text: str, label: str = "") -> str:
    indent = " " * len(label)
    return textwrap.fill(
        text, 100, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
    )
