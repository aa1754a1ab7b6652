"""Functions that were written without sight of the kit, each with a copy that has one bug."""

import pytest

from lmcredit.testing import matching_check
from tests.testing.cold import (
    first_right,
    first_wrong,
    second_right,
    second_wrong,
    third_right,
    third_wrong,
)

SETS = [(first_right, first_wrong), (second_right, second_wrong), (third_right, third_wrong)]
PAIRS = {
    f"{number} {name}": (right.FUNCTIONS[name], wrong.FUNCTIONS[name])
    for number, (right, wrong) in enumerate(SETS, 1)
    for name in right.FUNCTIONS
}
# These two changes cannot be told from right code, so they are named and do not fail.
NAMED_ONLY = {
    "1 discount_rewards": "integer-rewards",  # several of the right functions round integers too
    "1 grpo_outcome_advantage": "batch-scale",  # a published method
}
# With no γ to set and no right result, nothing says what this one's γ is.
NOT_CALLED = "2 reward_to_go"
# This bug changes the loss's value and not its gradient, which is all that is judged.
UNSEEN = "3 compute_loss"

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("name", PAIRS)
def test_the_right_one_passes_and_the_bug_is_named_with_no_adapter_or_option(name):
    right, wrong = (matching_check(fn)(fn, max_length=40) for fn in PAIRS[name])
    right.raise_for_faults()
    if name in NAMED_ONLY:
        kinds = [{f.kind for f in r.cautions + r.conventions} for r in (right, wrong)]
        assert kinds[1] - kinds[0] == {NAMED_ONLY[name]}
    elif name == NOT_CALLED:
        assert wrong.could_not_call and not wrong.ok
    else:
        assert bool(wrong.faults) == (name != UNSEEN), str(wrong)
