"""Every broken implementation gets its right name, and no right one is accused."""

import numpy as np
import pytest
import torch

from lmcredit.testing import KINDS, oracle
from lmcredit.testing.contracts.returns import GAE, N_STEP, RETURNS
from tests.testing import styles, zoo


def examine(specimen):
    """Short rows keep this quick; only the bugs that need long ones get them."""
    needs_length = {"long-rows", "half-precision"} & set(specimen.kinds)
    return specimen.report(max_length=None if needs_length else 40)


def named(report):
    # Nearly every implementation skips a masked reward; test_checks.py covers that convention.
    conventions = {finding.kind for finding in report.conventions} - {"masked-rewards-dropped"}
    bugs = report.faults + report.cautions
    return sorted([*(finding.kind for finding in bugs), *(f"~{k}" for k in conventions)])


@pytest.mark.parametrize("specimen", zoo.RIGHT, ids=str)
def test_a_right_implementation_has_no_fault(specimen):
    report = examine(specimen)
    assert report.ok, str(report)
    assert named(report) == sorted(specimen.kinds)
    assert not any("hidden" in reason for reason in report.not_tested.values())


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("specimen", zoo.BROKEN + zoo.TWO_BUGS, ids=str)
def test_each_bug_is_one_finding_with_a_test_that_fails_until_it_is_fixed(specimen):
    report = examine(specimen)
    assert named(report) == sorted(specimen.kinds), str(report)
    fixed = next(right for right in zoo.RIGHT if right.style == specimen.style)
    assert all(KINDS[finding.kind].fragile for finding in report.cautions)
    for fault in report.faults + report.cautions:
        if "lmcredit.testing" in fault.test:  # it runs the kit again; test_discovery.py tries one
            continue
        with pytest.raises(Exception):  # noqa: B017 (some bugs are crashes)
            zoo.pasted(fault, specimen.build())()
        zoo.pasted(fault, fixed.build())()


def test_every_kind_has_an_implementation_that_shows_it():
    from tests.testing.test_episodes import KINDS_SHOWN

    specimens = zoo.RIGHT + zoo.BROKEN + styles.BROKEN
    shown = {kind.lstrip("~") for specimen in specimens for kind in specimen.kinds}
    assert shown | KINDS_SHOWN | {"masked-rewards-dropped"} == KINDS.keys()


@pytest.mark.parametrize("contract", [GAE, RETURNS, N_STEP], ids=lambda contract: contract.name)
def test_the_model_of_faults_agrees_with_the_oracle_when_it_has_none(contract):
    names = ("random batches", "episode ends", "time limits", "γ per token")
    for probe in (probe for probe in contract.probes if probe.name in names):
        for case in contract.cases(probe):
            given = {key: torch.as_tensor(np.asarray(x)) for key, x in case.items()}
            if "final" in case:  # an ending is a discount of 0, and a cut is first paid its value
                given["rewards"] = given["rewards"] + given["cut"] * case["gamma"] * given["final"]
                given["gamma"] = given["gamma"] * ~(given["terminal"] | given["cut"])
            expected = oracle.n_step_returns(
                *(given[key] for key in ("rewards", "values", "mask")),
                n=case.get("n", case["mask"].shape[1]),
                **{key: given[key] for key in ("gamma", "lam", "truncated", "bootstrap")},
            )
            np.testing.assert_allclose(contract.model(case)["returns"].values, expected, atol=1e-5)
