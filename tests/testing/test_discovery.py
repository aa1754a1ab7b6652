"""Functions as people write them pass with no adapter, and still fail once they have a bug."""

import copy

import pytest
import torch

from lmcredit import testing
from lmcredit.testing.checks import CONTRACTS
from tests.testing import styles, zoo


@pytest.mark.parametrize("specimen", styles.RIGHT + styles.BROKEN, ids=str)
def test_a_function_is_judged_in_its_own_convention(specimen):
    fn = specimen.build(source=True)
    report = getattr(testing, specimen.check)(fn, max_length=16)
    assert [fault.kind for fault in report.faults] == list(specimen.kinds), str(report)
    assert report.ok == (not specimen.kinds)


@pytest.mark.parametrize(
    ("specimen", "words"),
    [
        (styles.CLEANRL, ["time-major", "`dones` is true where a step starts an episode"]),
        (styles.BUFFER, ["time-major", "`dones` is true where a step ends an episode"]),
        (styles.LONG_VALUES, ["T + 1 entries, the last being the bootstrap"]),
        (styles.GENERATIONS, ["equal and contiguous"]),
    ],
    ids=str,
)
def test_the_report_names_the_convention(specimen, words):
    found = specimen.report(max_length=16).called_with
    assert all(word in found for word in words), found


def test_what_a_signature_cannot_express_is_not_tested():
    assert {"gaps", "time limits"} <= styles.CLEANRL.report(max_length=16).not_tested.keys()
    assert "uneven groups" in styles.GENERATIONS.report().not_tested


def test_an_object_ends_as_it_began():
    for specimen in (styles.METHOD, styles.BUFFER):
        method = specimen.build()
        before = copy.deepcopy(vars(method.__self__))
        assert testing.check_gae(method, max_length=16)
        assert repr(vars(method.__self__)) == repr(before)


def test_input_that_a_trainer_may_never_produce_is_a_caution_unless_strict():
    report = styles.CLEANRL.report(max_length=16)
    assert "gradient-leaks" in [finding.kind for finding in report.cautions]
    strict = styles.CLEANRL.report(max_length=16, strict=True)
    assert "gradient-leaks" in [finding.kind for finding in strict.faults]


@pytest.mark.parametrize("specimen", [styles.BROKEN[0], styles.BROKEN[5]], ids=str)
def test_the_test_to_paste_is_in_the_function_s_convention(specimen):
    (fault,) = testing.check_gae(broken := specimen.build(), max_length=16).faults
    with pytest.raises(AssertionError):
        zoo.pasted(fault, broken)()
    zoo.pasted(fault, next(s for s in styles.RIGHT if s.style == specimen.style).build())()


RIGHT = zoo.BATCHED.build()


@pytest.mark.parametrize(
    "fn",
    [
        lambda values, rewards, action_mask, gamma, lambd, eps=1e-8: RIGHT(
            rewards, values, action_mask, gamma, lambd
        ),
        lambda a, b, c, d, e: RIGHT(a, b, c, d, e),
        lambda r, v, m, /, *, gamma, gae_lambda: RIGHT(r, v, m, gamma, gae_lambda),
        lambda r, v, m, **rates: RIGHT(r, v, m, rates["gamma"], rates["lam"]),
        lambda r, *rest: RIGHT(r, *rest),
        lambda batch, cfg: RIGHT(batch["rewards"], batch.values, batch["mask"], cfg.gamma, cfg.lam),
    ],
)
def test_known_names_are_matched_and_the_rest_go_in_order(fn):
    testing.check_gae(fn, max_length=16).raise_for_faults()


def test_a_wrapper_with_star_args_is_given_the_bootstrap_if_it_takes_one():
    broken = zoo.LOOP.edit(*zoo.NO_BOOTSTRAP).build()
    (fault,) = testing.check_gae(lambda *args: broken(*args), max_length=16).faults
    assert fault.kind == "truncation-as-end"


@pytest.mark.parametrize(
    ("check", "fn"),
    [*((c, lambda: 0) for c in CONTRACTS), (testing.check_whitening, lambda *_: "text")],
)
def test_a_function_that_never_runs_has_neither_a_fault_nor_a_pass(check, fn):
    report = check(fn)
    assert not report.ok and not report.faults
    with pytest.raises(AssertionError, match="could not call it"):
        report.raise_for_faults()


def test_a_gap_is_a_caution_for_code_that_says_it_takes_right_padding():
    says = zoo.LOOP.edit(*zoo.GAP_ENDS).edit("", "    R, V", '    "Right-padded rows."\n    R, V')
    report = says.report(max_length=16)
    assert report.ok and [finding.kind for finding in report.cautions] == ["gap-ends-episode"]


def test_the_adapter_to_write_is_shown():
    def gae(rewards, values, mask, gamma, lam, *, engine):
        return RIGHT(rewards, values, mask, gamma, lam)

    text = testing.check_gae(gae).could_not_call
    assert "What should `engine` get?" in text
    adapter = text[text.index("    def adapter") :].replace("\n    ", "\n").strip()
    namespace = {"gae": gae, "check_gae": lambda fn: None}
    exec(adapter, namespace)
    assert testing.check_gae(namespace["adapter"], max_length=16)


def test_a_hidden_discount_is_not_taken_for_a_bug():
    returns = zoo.RETURNS.build()
    assert testing.check_returns(lambda rewards, mask: returns(rewards, mask, 0.9)).could_not_call


def test_an_error_message_cannot_reach_the_terminal_as_control_codes():
    def fn(scores: torch.Tensor, groups: torch.Tensor):
        raise ValueError("\x1b[2Jgone")

    assert r"ValueError: \x1b[2Jgone" in str(testing.check_group_advantages(fn))


def test_a_guess_from_position_that_fits_nothing_is_no_fault():
    def estimate(r, v, ahead, dead, done, gamma=0.9, lam=0.8):
        advantages = r + gamma * ahead * (1 - dead.float()) - v
        for t in reversed(range(len(r) - 1)):
            advantages[t] += gamma * lam * (1 - done[t].float()) * advantages[t + 1]
        return advantages

    report = testing.check_gae(estimate, max_length=16)
    assert "`ahead`, `dead`" in report.could_not_call and not report.faults
