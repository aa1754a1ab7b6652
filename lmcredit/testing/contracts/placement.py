"""The contract of reward placement: the score on the last action, and −β·KL on every action."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from lmcredit.testing.cases import Case, fill, masks, numbers
from lmcredit.testing.contract import Cases, Contract, Probe, Role, Target, each, layouts
from lmcredit.testing.contracts import common
from lmcredit.testing.report import Fault

# A row's actions and its width -> the columns that get the score
Columns = Callable[[np.ndarray, int], Sequence[int] | np.ndarray]


def _model(
    case: Case,
    columns: Columns = lambda actions, width: actions[-1:],
    then_masked: bool = False,
    estimator: Callable[[np.ndarray], np.ndarray] = lambda d: d,
    kl_sign: int = 1,
    charges_masked: bool = False,
    overwrites: bool = False,
    summed: bool = False,
) -> dict[str, Target]:
    mask, width = case["mask"], case["mask"].shape[1]
    chosen = (columns(at, width) if len(at) else [] for at in map(np.flatnonzero, mask))
    paid = np.array([np.isin(np.arange(width), row) for row in chosen]) & (mask | (not then_masked))
    shaping = -kl_sign * case["beta"] * estimator(case["kl"])
    shaping = np.where((mask | charges_masked) & ~(paid & overwrites), shaping, 0)
    shaping = paid * shaping.sum(1, keepdims=True) if summed else shaping
    tolerance = 1e-5 * max(abs(case["scores"]).max(), case["beta"] * (case["kl"] != 0).any())
    return {"rewards": Target(paid * case["scores"][:, None] + shaping, tolerance)}


def _make(rng: Generator, *rows: str) -> Case:
    """Policy and reference agree: `kl` is their log-ratio."""
    mask = masks(*rows or ["1110"])
    logprobs, kl = -numbers(rng, mask.shape, 1, 2) * (mask | bool(rows)), np.zeros(mask.shape)
    return {
        "scores": numbers(rng, len(mask)),
        "mask": mask,
        "logprobs": logprobs,
        "kl": kl,
        "beta": 0.0,
    }


def _shaped(cases: Cases, *betas: float) -> Cases:
    def shaped(case: Case, beta: float) -> Case:
        size = case["mask"].shape
        kl = np.resize([0.3, -0.6, 0.8, 0.45, -0.2], size) * (case["logprobs"] != 0)
        return case | {"kl": kl, "beta": beta}

    return lambda make: [shaped(case, beta) for case in cases(make) for beta in betas]


def _fit(case: Case, takes: Collection[str]) -> Case | None:
    return case if ("kl" in takes and "beta" in takes) or not case["kl"].any() else None


def _placed(*columns: Columns) -> list[dict[str, Any]]:
    return each(columns=columns, then_masked=[False, True])


def _turn_ends(actions: np.ndarray) -> np.ndarray:
    return actions[np.diff(actions, append=-1) != 1]


# fmt: off
_MISPLACED = Fault("score-misplaced", "The score does not arrive, whole, on the row's last action.",
    "The return is wrong for every token of the row.")
_FROM_COUNT = Fault("last-index-from-count",
    "The last action's index is taken as the mask's count − 1.",
    "With left padding or a gap, the score lands mid-episode or on a masked token.",
    _placed(lambda at, width: [len(at) - 1], lambda at, width: [at[0] + len(at) - 1]))
_BEFORE_GAP = Fault("score-before-gap",
    "The score is placed where the first gap begins, or at the end of every turn.",
    "The end of a turn is not the end of the episode.", _placed(
        # `mask.argmin() − 1`, which wraps to the last column if the row starts with a zero
        lambda at, width: _turn_ends(at)[:1] if at[0] == 0 else [width - 1],
        lambda at, width: _turn_ends(at)[:1], lambda at, width: _turn_ends(at)))

PLACEMENT = Contract(
    "reward placement", "check_reward_placement",
    r"^(?!.*(return|discount|to_?go)).*(reward|score|place|shap)", ("scores", "mask"),
    extras=("logprobs", "ref_logprobs", "beta"), required=("scores",), make=_make, model=_model,
    fit=_fit, outputs={"rewards": r"^(?!.*(kl|non)).*reward"},
    samples=layouts("11100 11000 11110", "11111 11111 11111", "10110 01110 11111"),
    roles=[
        Role("scores",
             r"r|s|((outcome|sequence|seq|final|rm|scalar|terminal)_)?(scores?|rewards?)"),
        *common.MASK_ROLES, *common.KL_ROLES, common.DEVICE,
        Role("logprobs", rf"(old_)?{common.LOGPROBS}"),
        Role("kl", r"kls?|kl_div\w*|log_ratios?", "is log π − log π_ref"),
    ],
    probes=[
        common.REPEATABLE,
        Probe("placement", layouts("11100", "111110", "1100000"), core=True, faults=[
            _MISPLACED,
            Fault("score-on-masked-token",
                  "The score is placed in the last column, even if masked.",
                  "Every row shorter than the batch loses its score.",
                  _placed(lambda at, width: [width - 1])),
            Fault("score-late", "The score is placed one slot late, after the last action.",
                  "It lands on padding, where it is lost or reaches the stop token only through λ.",
                  [{"columns": lambda at, width: [at[-1] + 1]}]),
            Fault("score-early", "The score is placed one slot early.",
                  "The stop token, which decided to end there, never sees it.",
                  [{"columns": lambda at, width: [at[-1] - 1]}]),
            Fault("score-on-every-token", "The score is copied to every action.",
                  "A return then counts it once per token, so length multiplies the reward.",
                  each(columns=[lambda at, width: at, lambda at, width: range(width)]),
                  defence="these are per-token advantages and are never summed")]),
        Probe("full rows", layouts("1111", "11"), [_MISPLACED], layout=True),
        Probe("one action", layouts("1", "100"), [common.SINGLE_STEP], layout=True),
        Probe("left padding", layouts("0111", "00011110"),
              [common.LEFT_PADDING, _FROM_COUNT, _BEFORE_GAP], layout=True),
        Probe("gaps", layouts("1011", "1100110", "1010110"), [common.GAP, _BEFORE_GAP, _FROM_COUNT],
              layout=True),
        common.LONG.but(cases=layouts("1" * 300 + "0", "1" * 4199 + "0")),
        common.ROWS, common.NEGATIVE, common.LARGE, common.SMALL.but(cases=common.scaled(1e-4, 0)),
        Probe("KL shaping", _shaped(lambda make: [fill(make("11110"), 0)], 1.0, 0.3, 0.05), [
            common.WRONG_KL, common.KL_SIGN,
            Fault("sequence-kl", "The whole row's KL is charged on its last action.",
                  "The row's total is the same, but each token also pays for those before it.",
                  [{"summed": True}], convention=True),
            Fault("score-overwrites-kl", "The score overwrites the last action's KL term.",
                  "The stop token escapes the penalty.", [{"overwrites": True}]),
            common.OTHER_KL.like(*each(estimator=[lambda d: d * d / 2, lambda d: np.expm1(-d) + d,
                abs])),
        ], needs="kl"),
        Probe("KL on masked tokens", _shaped(layouts("11100", "110110"), 0.5), [
            Fault("kl-on-masked-tokens", "Reward shaping charges KL on masked tokens.",
                  "The policy pays for tool output and padding that it did not choose.",
                  [{"charges_masked": True}])], lambda case: [fill(case, 0)], needs="kl"),
        common.RANDOM, common.EMPTY_ROWS.but(layout=True),
        common.NAN_FILLER.but(needs="kl", hidden_by=("kl-on-masked-tokens",)),
        *common.MASK_DTYPES, *common.CONDUCT,
    ],
    preconditions=common.MASK_PRECONDITIONS,
)
# fmt: on
