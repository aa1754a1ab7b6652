"""The kit's interface: reports, declarations and pytest."""

import functools
import subprocess
import sys

import pytest
import torch

import lmcredit as lc
from lmcredit import testing
from lmcredit.estimators import losses
from lmcredit.testing import as_test, check_gae, oracle
from lmcredit.testing.checks import CONTRACTS
from tests.testing import zoo

GAP_ENDS = zoo.LOOP.edit(*zoo.GAP_ENDS)
GAP_DISCOUNTS = next(s for s in zoo.RIGHT if s.kinds == ("~gap-uses-discount",))
quick = functools.partial(check_gae, max_length=16)


def kinds(findings):
    return [finding.kind for finding in findings]


def shaped(scores, mask, logprobs, ref_logprobs, beta):
    return lc.place_scores(scores, mask) - beta * (logprobs - ref_logprobs).where(mask != 0, 0)


@pytest.mark.parametrize(
    ("check", "fn"),
    [
        (check_gae, lc.gae),
        (
            check_gae,
            lambda r, v, m, g, lam: (
                None,
                lc.lambda_returns(r, v, m, gamma=g, lam=lam, truncated=False),
            ),
        ),
        (
            check_gae,
            lambda r, v, m, g, lam: lc.vtrace(
                r, v, m, log_ratios=torch.zeros(m.shape), gamma=g, lam=lam, truncated=False
            ),
        ),
        (testing.check_returns, lc.mc_returns),
        (testing.check_n_step_returns, lc.n_step_returns),
        (testing.check_group_advantages, lc.grpo),
        (testing.check_group_advantages, functools.partial(lc.grpo, scale=False)),
        (testing.check_group_advantages, lc.rloo),
        (testing.check_whitening, lc.whiten),
        (testing.check_reward_placement, lc.place_scores),
        (testing.check_reward_placement, shaped),
        (testing.check_completion_mask, lc.completion_mask),
    ],
)
def test_our_own_functions_pass_strictly(check, fn):
    check(fn, strict=True, max_length=300).raise_for_faults()


def test_our_gae_leaves_untested_only_done_flags_and_the_rewards_that_it_refuses():
    assert [*check_gae(lc.gae).not_tested] == ["episode ends", "time limits", "masked rewards"]


def test_a_finding_has_the_smallest_input_and_both_outputs():
    (fault,) = GAP_ENDS.report(max_length=16).faults
    assert (
        fault.inputs == "rewards=[[0, 0, 1]], values=[[0, 0, 0]], mask=[[1, 0, 1]], gamma=1, lam=1"
    )
    assert (fault.expected, fault.actual) == ("returns=[[1, 0, 1]]", "returns=[[0, 0, 1]]")
    assert fault.why in fault.message
    assert "right-padding-only or no-gaps" in fault.advice


def test_the_report_is_the_same_each_time_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    assert GAP_ENDS.report(max_length=16) == GAP_ENDS.report(max_length=16)
    assert torch.equal(state, torch.get_rng_state())


def test_a_report_with_a_fault_is_false_and_raises():
    report = GAP_ENDS.report(max_length=16)
    assert not report
    with pytest.raises(AssertionError, match="FAULT gap-ends-episode"):
        report.raise_for_faults()


def test_what_the_function_does_not_take_or_return_is_not_tested():
    untested = quick(lambda *five: zoo.BATCHED.build()(*five)[0]).not_tested
    assert untested["truncation"] == "the function takes no bootstrap"
    assert "returns" in untested


def test_a_convention_passes_unless_strict_and_undeclared():
    fn, meant = GAP_DISCOUNTS.build(), ["gap-uses-discount", "masked-rewards-dropped"]
    assert kinds(quick(fn).conventions) == meant
    assert kinds(quick(fn, strict=True).faults) == meant
    report = quick(fn, strict=True, conventions=meant)
    assert report.ok and not report.conventions and kinds(report.declared) == meant


def test_a_declared_fault_does_not_hide_another():
    both = zoo.LOOP.edit(*zoo.NO_BOOTSTRAP).edit(*zoo.CLIPS)
    report = both.report(conventions=["truncation-as-end"], max_length=16)
    assert (kinds(report.faults), kinds(report.declared)) == (
        ["large-numbers"],
        ["truncation-as-end"],
    )


def test_a_precondition_is_never_violated():
    right = zoo.LOOP.build()
    seen = []

    def watched(r, v, mask, *rest):
        seen.append(bool((mask.int().diff() <= 0).all()))
        return right(r, v, mask, *rest, torch.zeros(len(r)), None)

    report = quick(
        lambda r, v, m, g, lam: watched(r, v, m, g, lam), preconditions="right padding only"
    )
    assert report.ok and seen and all(seen)
    assert report.not_tested["gaps"] == "excluded by right-padding-only"


@pytest.mark.parametrize("check", CONTRACTS)
def test_every_precondition_can_be_declared_at_once(check):
    promised = set(CONTRACTS[check].preconditions) - {"bool-mask"}
    right = next(s for s in zoo.RIGHT if s.check == check.__name__)
    assert right.report(preconditions=promised, max_length=16).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"conventions": ["gap-ends-episode"]},
            "unknown convention 'gap-ends-episode'; choose from",
        ),
        (
            {"preconditions": ["tidy"]},
            "unknown precondition 'tidy'; choose from right-padding-only",
        ),
        ({"preconditions": ["bool-mask", "float-mask"]}, "no dtype"),
        ({"max_length": 3}, "at least 16"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        check_gae(oracle.gae, **options)


def weighted(loss, mode="token", **settings):
    return lambda logprobs, old_logprobs, advantages, mask, clip, clip_high: (
        loss(logprobs, old_logprobs, advantages, mask, clip, clip_high, **settings)
        * lc.loss_weights(mask, mode)
    ).sum()


@pytest.mark.parametrize(
    ("fn", "conventions"),
    [
        (lc.policy_loss, []),
        (weighted(lc.policy_loss, "row", level="sequence"), ["sequence-ratio", "row-mean"]),
        (weighted(losses.cispo_loss), ["clipped-weight"]),
    ],
)
def test_our_own_losses_pass_strictly(fn, conventions):
    report = testing.check_policy_loss(fn, strict=True, conventions=conventions)
    assert report.ok and kinds(report.declared) == conventions, str(report)


test_one_case_per_check = as_test(testing.check_group_advantages, lc.grpo)


def test_a_case_fails_on_its_own_fault_and_skips_what_is_untested():
    test = as_test(check_gae, GAP_ENDS.build(), max_length=16)
    test("recursion")
    with pytest.raises(pytest.fail.Exception, match="A gap in the mask ends the episode"):
        test("gaps")
    with pytest.raises(pytest.skip.Exception, match="cu_seqlens"):
        test("packed episodes")


def test_a_plain_script_needs_no_pytest_hypothesis_or_fast_code():
    script = """
import sys
sys.modules.update(pytest=None, hypothesis=None, numba=None, tabular=None, transformers=None)
from lmcredit.testing import check_group_advantages, oracle
assert check_group_advantages(oracle.rloo).ok
"""
    subprocess.run([sys.executable, "-c", script], check=True)
