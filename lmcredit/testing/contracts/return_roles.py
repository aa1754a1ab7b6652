"""The many ways in which a return estimator is told its rewards, values and endings.

A case's row ends as `truncated` and `bootstrap` say. It may hold several episodes: `terminal` and
`cut` then mark a step that ends one, and `final` is the value of the state that it reached.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from lmcredit.testing.cases import Case, apply, last_action
from lmcredit.testing.contract import Role
from lmcredit.testing.contracts.common import DEVICE, MASK_ROLES


def _at_last(case: Case, per_row: np.ndarray, elsewhere: Any) -> np.ndarray:
    return np.where(last_action(case["mask"]), per_row[:, None], elsewhere)


def _terminals(case: Case) -> np.ndarray:
    return _at_last(case, ~case["truncated"], case.get("terminal", False))


def _cuts(case: Case) -> np.ndarray:
    return _at_last(case, case["truncated"], case.get("cut", False))


def _ends(case: Case) -> np.ndarray:
    return _terminals(case) | _cuts(case)


def _starts(case: Case) -> np.ndarray:
    """[B, T + 1]: true after each termination."""
    return np.c_[np.zeros(len(case["mask"]), bool), _terminals(case)]


def _values_and_bootstrap(case: Case) -> np.ndarray:
    """The bootstrap is in the last column and right after the last action: code reads either."""
    after = np.c_[np.zeros(len(case["mask"]), bool), last_action(case["mask"])]
    return np.where(after, case["bootstrap"][:, None], np.c_[case["values"], case["bootstrap"]])


def _next_values(case: Case) -> np.ndarray:
    following, ahead = case["bootstrap"], case["values"].copy()
    for t in reversed(range(ahead.shape[1])):
        acts = case["mask"][:, t]
        ahead[acts, t], following = following[acts], np.where(acts, case["values"][:, t], following)
    return _at_last(case, case["bootstrap"], np.where(_ends(case), case.get("final", 0), ahead))


def fit(case: Case, takes: Collection[str]) -> Case | None:
    if "bootstrap" not in takes:
        case = apply(np.zeros_like, case, "truncated", "bootstrap")
    elif "ending" not in takes:
        # Only a 0 can say that an episode ended. Code differs on whether a short row bootstraps.
        truncated = case["truncated"] & case["mask"][:, -1]
        case = case | {
            "truncated": truncated,
            "bootstrap": np.where(truncated, case["bootstrap"], 0),
        }
    if "final" not in case:
        return case
    inside = case["mask"] & ~last_action(case["mask"])
    terminal, cut, final = case["terminal"] & inside, case["cut"] & inside, case["final"]
    if (terminal.any() and "done" not in takes) or (cut.any() and "timeouts" not in takes):
        return None
    if "final" not in takes:
        final = np.roll(case["values"], -1, 1)
    elif "ending" not in takes:
        final = np.where(terminal, 0, final)
    return case | {"terminal": terminal, "cut": cut, "final": final}


_VALUES = (
    r"v|vals?|v_s|v_tm1|v_?preds?|baselines?|(state_|old_|critic_)?values?(_preds?|_estimates)?"
)
_DONE = r"(is_)?(dones?|terminals?|terminateds?|terminations?|terms?|dw)"
_TRUNCATED = r"(is_)?(trunc\w*|time_?outs?|cuts?)"
_GOES_ON = r"(not|non)_?(done|terminal)s?|cont(inue)?s?|masks"
_STARTS = r"(episode_)?starts?|(is_)?firsts?|news?"
_BOOTSTRAP = (
    r"boot\w*|(last|final|next|terminal|end)_?(state_)?v(al|alue)?s?|v(alue)?_(last|final|next|end)"
)

# fmt: off
ROLES = [
    Role("rewards", r"r|rew(ard)?s?"),
    *MASK_ROLES,
    Role("gamma", r"g|gamma|discount(_factor|_rate)?"),
    Role("discounts gamma done ending", r"discounts?|gammas|pcont(inues)?",
         "is γ at each step, and 0 where it ends an episode",
         lambda case: case["gamma"] * ~_terminals(case)),
    Role("next_values final bootstrap critic",
         r"next_?(state_)?v(al|alue)?s?|v(alues)?_(next|tp1|s_|prime)|v_t",
         "is the value after each step", _next_values),
    Role("bootstrap", _BOOTSTRAP),
    Role("finals final bootstrap", _BOOTSTRAP, "is the value after each step that ends an episode",
         lambda case: _at_last(case, case["bootstrap"], case.get("final", 0)), "cuts"),
    Role("ends done timeouts ending", r"dones?|ends?", "is true where a step ends an episode in "
         "either way", _ends, "terminals cuts"),
    Role("boundaries done timeouts", r"end_flags?", "stops the trace, a terminal state's value "
         "being 0 already", _ends, "next_values"),
    Role("starts done", _STARTS, "is true where a step starts an episode",
         lambda case: _starts(case)[:, :-1]),
    Role("starts done", _DONE, "is true where a step starts an episode",
         lambda case: _starts(case)[:, :-1], "last_done"),
    Role("last_done ending", rf"((next|last|final)_)?{_DONE}", "is true if the last step ends an "
         "episode", lambda case: ~case["truncated"], "starts"),
    Role("terminals done ending", rf"(next_)?{_DONE}|end_flags?|(episode_)?ends?",
         "is true where a step ends an episode", _terminals),
    Role("terminated ending", rf"{_DONE}|finished|ended|has_eos", "is true for a row that ended",
         lambda case: ~case["truncated"], excludes="cuts"),
    Role("cuts timeouts", _TRUNCATED, "is true where a step is cut off", _cuts, "terminals ends"),
    Role("truncated ending", _TRUNCATED, excludes="ends"),
    Role("continues done ending", _GOES_ON, "is 0 where a step ends an episode",
         lambda case: ~_terminals(case)),
    Role("continues done ending", "mask", "is 0 where a step ends an episode",
         lambda case: ~_terminals(case), "longer_values"),
    Role("continues done ending", "discounts?", "is 0 where a step ends an episode",
         lambda case: ~_terminals(case), "gamma"),
    Role("longer_flags done ending", f"{_DONE}|{_STARTS}", "has T + 1 entries, true where a step "
         "starts an episode", _starts, "longer_values"),
    Role("longer_flags done ending", _GOES_ON, "has T + 1 entries, 0 where a step starts an "
         "episode", lambda case: ~_starts(case), "longer_values"),
    Role("buffer", "advantages", "is filled in", lambda case: np.zeros(case["mask"].shape)),
    Role("buffer", "returns", "is left to be filled", lambda case: np.zeros(case["mask"].shape)),
    DEVICE,
]
VALUES = [
    Role("values critic", _VALUES),
    Role("values longer_values bootstrap critic", _VALUES,
         "has T + 1 entries, the last being the bootstrap",
         _values_and_bootstrap, excludes="next_values"),
]
LAMBDA = Role("lam",
    r"l|tau|(gae_|td_)?(lam|lambd|lambda_?|lmbda?|lamb?da?|lamb)(_gae)?|trace_decay")
WINDOW = Role("n", r"n|k|(n|num)_?steps?|horizon|window")
# fmt: on
