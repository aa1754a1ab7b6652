"""The contracts of GAE, Monte Carlo returns and n-step returns, which share their probes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from lmcredit.testing.cases import (
    Case,
    actions_only,
    apply,
    fill,
    masks,
    numbers,
    take,
    times,
    without,
)
from lmcredit.testing.contract import Call, Cases, Contract, Maker, Probe, Target, each, layouts
from lmcredit.testing.contracts import common, return_roles
from lmcredit.testing.contracts.recursion import targets
from lmcredit.testing.report import Fault
from lmcredit.testing.text import show

_MIXED = "11111111 11111000 11001110 00111011 11100000"


def _make(parameters: tuple[str, ...], rng: Generator, *rows: str) -> Case:
    """In a picture, "e" is a step that ends an episode, and "c" one at which it is cut off."""
    steps = np.array([list(row) for row in rows or ["111111"]])
    mask, valued = steps != "0", "values" in parameters
    ends = {"terminal": steps == "e", "cut": steps == "c", "final": numbers(rng, mask.shape, 1, 2)}
    return {
        "rewards": numbers(rng, mask.shape) * mask,
        "values": (numbers(rng, mask.shape) + 5 * ~mask) * valued,
        "mask": mask,
        "gamma": 0.9,
        "lam": 0.7 if "lam" in parameters else 1,
        **({"n": 3} if "n" in parameters else {}),
        "truncated": np.zeros(len(mask), bool),
        "bootstrap": np.zeros(len(mask)),
        **(ends if {"e", "c"} & {*"".join(rows)} else {}),
    }


def _rated(case: Case, gamma: Any, lam: float) -> Case:
    """λ is the whole number 1 in a contract that has none."""
    return case | {"gamma": gamma, "lam": lam if isinstance(case["lam"], float) else 1}


def _variants(case: Case) -> list[Case]:
    plain = _rated(case, 1.0, 1.0)
    valueless = [times(each, 0, "values") for each in (case, plain)]
    filled = [] if case["mask"].all() else [fill(case, 0)]
    return [case, *filled, plain, case | {"gamma": 1.0}, *valueless]


def _ending(case: Case, *truncated: bool) -> Case:
    rows = len(case["mask"])
    return case | {"truncated": np.resize(truncated, rows), "bootstrap": 1.3 + np.arange(rows) / 8}


def _terminated(case: Case) -> list[Case]:
    return [apply(np.zeros_like, case, "truncated", "bootstrap")]


def _samples(make: Maker) -> list[Case]:
    dense = ["11111"] * 3
    trivial = _rated(times(make(*dense), 0, "values"), 1.0, 1.0)
    padded = [make("11100", "11111", "11110"), make("10110", "01110", "11111")]
    endings = [_ending(make(*dense), *flags) for flags in ([True, False], [False])]
    endings.append(_ending(_rated(make(*dense), 1.0, 1.0), True))  # right despite a wrong rate
    episodes = [make("1e111", "11e11", "11111"), make("11c11", "1c1e1", "11111")]
    return [trivial, make(*dense), *endings, *episodes, *padded, fill(padded[0], 0)]


def _dense(*settings: tuple[int, float, float, int]) -> Cases:
    """One unmasked row for each length, γ, λ and n."""

    def case(make: Maker, size: int, gamma: float, lam: float, n: int) -> Case:
        return apply(lambda _: n, _rated(make("1" * size), gamma, lam), "n")  # type: ignore[arg-type,return-value]

    return lambda make: [case(make, *each) for each in settings]


def _cut(*rows: str) -> Cases:
    return lambda make: [_ending(c, cut) for c in make.varied(*rows) for cut in (True, False)]


def _batches(make: Maker) -> list[Case]:
    cases = make.varied("111 111 111", "11100 11111 11110", _MIXED)
    return [*cases, *(_ending(case, False, True) for case in cases[::3])]


def _short_with_large_sums(case: Case) -> list[Case]:
    """If this is right, a long row does not fail merely because its sums are large."""
    length = case["mask"].shape[1]
    horizon = min(length, 1 / max(1 - case["gamma"], 1e-9))
    return [times(take(case, np.arange(6) % length, axis=1), horizon, "rewards")]


def _precisions(make: Maker) -> list[Case]:
    # Multiples of 1/256 are exact in every dtype, so any error is the function's own.
    long = _dense((1024, 1.0, 1.0, 1024))(make)[0]
    long = apply(lambda x: np.ceil(x * 8) / 256, long, "rewards", "values")
    return [
        long | {"dtype": torch.bfloat16},
        long | {"dtype": torch.float16},
        make(dtype=torch.float64),
    ]


def _random(make: Maker) -> list[Case]:
    def settled(case: Case) -> Case:
        gamma, lam = (float(x) for x in rng.choice([0, 1, 1, 0.5, 0.99, 0.83], 2))
        case = apply(lambda _: int(rng.integers(1, 9)), _rated(case, gamma, lam), "n")  # type: ignore[arg-type,return-value]
        return _ending(case, *(rng.random(4) < 0.5))

    rng = make.rng
    return [*map(settled, common.random_batches(make)), *_batches(make)[-1:]]


def _attached(call: Call, case: Case) -> common.Seen:
    names = call(case).attached
    return ("no gradient", f"{names[-1]} requires grad") if names else None


def _rounds(call: Call, case: Case) -> common.Seen:
    seen = common.agrees_with(lambda case: times(case, 1.0), "")(call, case)
    return seen and (f"{seen[1]}, as for floats", seen[0].strip())


def _drops_rewards(call: Call, case: Case) -> common.Seen:
    """A refusal is right, and so is passing the reward on. Silence deserves a mention."""
    mask, paid, unpaid = case["mask"], call(case).outputs, call(fill(case, 0, "rewards")).outputs
    for name in paid if mask.any() and not mask[0, -1] and case["rewards"][0, -1] else ():
        if name in unpaid and (paid[name][mask] == unpaid[name][mask]).all():
            return (
                "an error, or the reward passed to the action before",
                f"{name}={show(paid[name])}",
            )
    return None


def _or_given_values(**choices: list[Any]) -> list[dict[str, Any]]:
    """Code that changes the mask or the values may still add the given values at the end."""
    return [m | extra for m in each(**choices) for extra in ({}, {"returns": "given values"})]


def _shifts(what: str, *modes: str) -> list[tuple[str, int, str]]:
    return [(what, by, mode) for by in (1, -1) for mode in modes]


def _after(ended: Callable[..., float], cut: Callable[..., float]) -> dict[str, Any]:
    """Each gets the bootstrap, the row's values, γ and λ."""
    return {"after": lambda truncated, *given: (cut if truncated else ended)(*given)}


def _zero(*_: Any) -> float:
    return 0.0


def _given(bootstrap: float, *_: Any) -> float:
    return bootstrap


# fmt: off
_MASK_SHIFTED = Fault("mask-shifted",
    "The first or last action is skipped, as by a shifted mask or a loop that is off by one.",
    "The last action carries the score.", [*_or_given_values(acts=[
        lambda m: np.append(m[1:], False), lambda m: np.append(False, m[:-1]),
        lambda m: np.roll(m, -1), lambda m: np.roll(m, 1)]), {"slip": "skips the last"}])
_OWN_VALUES = Fault("bootstrap-from-own-values",
    "The bootstrap is taken from the row's own values: the last value, or a wrap to the first.",
    "What follows the last action is 0, or the next state's value. Neither is in `values`.",
    each(after=[lambda cut, b, v, *_: b if cut else v[-1],
                lambda cut, b, v, *_: b if cut else v[0]]))
_GAP_ENDS = Fault("gap-ends-episode",
    "A gap in the mask ends the episode: credit stops at masked tool output.",
    "No turn before a tool call learns from the final score.", _or_given_values(acts=[
        lambda m: m.cumprod() > 0, lambda m: (m | (m.cumsum() == 0)).cumprod() & m > 0]))
_AFTER_END = Fault("bootstrap-after-termination",
    "The bootstrap is used after a termination (EOS) too.",
    "A finished episode is paid its score and a forecast of that score.", [_after(_given, _given)])
_CROSSES = Fault("credit-crosses-episodes", "Credit crosses the boundary between two episodes.",
    "An episode is paid for its neighbour's reward.", each(stops=[
        lambda t, c: (t, False), lambda t, c: (False, False), lambda t, c: (t, t),
        lambda t, c: (t, c)]))
_DONE_SHIFTED = Fault("done-shifted", "The flags that end an episode are read one step off.",
    "`dones[t]` means that step t ends one, or beside a `next_done` that it starts one.",
    each(shift=_shifts("flags", "constant", "edge", "wrap")), defence="they have the other sense")
_FROM_WIDTH = common.FROM_WIDTH.like({"short_rows": "ends"}, {"short_rows": "honest"})
_HALF = Fault("half-precision", "Sums accumulate in half precision (bfloat16 or float16).",
    "Once the sum is 256 times a reward, bfloat16 drops that reward. Upcast first.", fragile=True)

_ANY_RECURSION = [
    Fault("wrong-recursion", "The recursion is wrong even on one row with no masked position.",
          "Every token of every episode gets the wrong credit."),
    Fault("gamma-misapplied",
          "The discount γ (gamma) is dropped, fixed, applied twice, or applied to the reward too.",
          "The bug hides at γ = 1 and changes the objective at any other setting.",
          [{"slip": "discounts the reward"}, *each(rates=[
              lambda g, lam: (1, lam), lambda g, lam: (0.99, 0.99 * lam),
              lambda g, lam: (g * g, g * g * lam), lambda g, lam: (1, g * lam),
              lambda g, lam: (g, lam), lambda g, lam: (g, g * g * lam)])]),
    Fault("no-accumulation", "Nothing is carried back: each token sees only its own step.",
          "The final score never reaches the earlier tokens.", [{"rates": lambda g, lam: (g, 0)}]),
    Fault("discount-from-start", "The discount is counted from column 0, not from the token.",
          "Late tokens get vanishing credit however near the reward is.",
          [{"slip": "from the start"}]),
    Fault("time-reversed", "The sum runs over the past and not the future.",
          "Tokens are credited with rewards that came before them.", [{"slip": "forward"}]),
    Fault("rewards-shifted", "The rewards are shifted, so the score comes a slot late or early.",
          "The score lands on the wrong token, or falls off the row.",
          each(shift=_shifts("rewards", "constant", "wrap"))),
    _MASK_SHIFTED,
]
_WITH_VALUES = [
    _OWN_VALUES,
    Fault("values-shifted", "The values are shifted by one position (off by one).",
          "values[t] belongs to the prefix before token t. A baseline that has seen the token "
          "cancels that token's credit.", [{"slip": "own value"},
          *_or_given_values(shift=_shifts("values", "constant", "edge", "wrap"))]),
]
_GAE_ONLY = [
    Fault("gamma-lambda-swapped", "γ (gamma) and λ (lambda) are swapped.",
          "The trace decays by γλ either way, but the next value is discounted by λ.",
          [{"rates": lambda g, lam: (lam, g * lam)}]),
    Fault("lambda-misapplied", "λ (lambda) is dropped, fixed, or applied in the wrong place.",
          "The setting no longer trades bias against variance as it says.", each(rates=[
              lambda g, lam: (g, g), lambda g, lam: (g, 1), lambda g, lam: (g, 0.95 * g),
              lambda g, lam: (g * lam, g * lam), lambda g, lam: (g, g * lam * lam),
              lambda g, lam: (g, g * (1 - lam))])),
    common.WHITENED,
    Fault("monte-carlo-targets", "The returns use λ = 1, whatever λ the advantages use.",
          "This is decoupled GAE: an unbiased target for the critic.", [{"returns": "monte carlo"}],
          convention=True),
    common.SIGN_FLIPPED,
    Fault("outputs-swapped", "Advantages and returns are swapped.",
          "The policy trains on returns, and the critic on advantages.",
          [{"advantages": "returns", "returns": "advantages"}], defence="the returns come first"),
    Fault("returns-without-values", "The returns are the advantages: V was never added back.",
          "The critic regresses on its own error.", [{"returns": "advantages"}]),
    # These two match any error in one output, so they come after the exact ones.
    Fault("returns-from-wrong-advantage", "The advantages are right, but the returns are not "
          "advantage + value: they are built from a whitened, stale or changed advantage.",
          "The critic's target is no longer in units of reward. Form the returns before whitening.",
          [{"unjudged": "returns"}], given=("both outputs",)),
    Fault("advantages-without-baseline",
          "The returns are right, but the advantages are not returns minus values.",
          "The critic is trained, but is not the policy's baseline.",
          [{"unjudged": "advantages", "returns": ""}], given=("both outputs",)),
]
_WHITENED_RETURNS = Fault("whitened-returns", "The returns are whitened, or shifted and scaled.",
    "They are no longer in units of reward, so they cannot be a critic's target.",
    [{"returns": "whitened"}], defence="they serve only as advantages, as in REINFORCE")
_WINDOW = Fault("window-off-by-one", "The n-step window is one step too long or too short.",
    "n = 1 must be the one-step TD target.", each(window=[1, -1]))
_IMPRECISE = Fault("imprecise",
    "The result is close, but far from float32 precision: rounding, or a stray constant.",
    "The error grows with the row's length.", [{"imprecise": True}])

_PROBES = [
    Probe("edge settings", needs="gamma", cases=_dense(
        *((6, gamma, lam, 3) for gamma in (1.0, 0.0, 0.9) for lam in (1.0, 0.0, 0.7)),
        *((6, 0.9, 0.7, n) for n in (1, 5, 6, 7, 50))), faults=[
        Fault("edge-settings",
              "An edge setting fails: γ or λ of 0 or 1, or n of 1 or past the row.",
              "γ = 1 is the usual setting for text, λ = 1 is Monte Carlo and λ = 0 is TD(0).")]),
    common.NEGATIVE, common.LARGE, common.SMALL,
    # Every advantage is exactly 1, which leaves a whitening no variance.
    Probe("equal advantages", faults=[common.ZERO_VARIANCE], cases=lambda make: [
        _rated(apply(np.sign, make("111", rewards=np.array([[1.25, 1.25, 2]])), "values"), 0.5,
               0.5)]),
    common.ZEROS,
    common.LONG.but(control=_short_with_large_sums, cases=_dense(
        (70, 0.9, 0.8, 20), (300, 1.0, 1.0, 64), (300, 0.5, 0.5, 3), (1100, 0.999, 0.999, 3),
        (1100, 0.5, 0.5, 3), (4200, 0.99, 0.95, 3))),
    Probe("right padding", lambda make: [fill(c, 0) for c in make.varied("11110", "111000")], [
        Fault("padding-mishandled",
              "Right padding changes the result, even if it holds only zeros.",
              "An episode's credit depends on the longest row of its batch."),
        _MASK_SHIFTED, _FROM_WIDTH], actions_only, layout=True),
    Probe("values in padding", layouts("11110", "111000"), [
        Fault("bootstrap-from-padding", "The last action bootstraps from the value in the padding.",
              "A critic is never trained on padding, yet its output there moves every target.",
              each(padding=[("read", "zero"), ("read", "step")]))],
          lambda case: [fill(case, 0)], layout=True),
    Probe("left padding", layouts("01111", "000111"), [common.LEFT_PADDING, _GAP_ENDS],
          actions_only, layout=True),
    Probe("gaps", lambda make: [*make.varied("11011", "10001101"), make(f"11{'0' * 100}11")], [
        common.GAP,
        Fault("gap-uses-discount", "A gap uses up discount: masked tool tokens count as time.",
              "Defensible if long tool output should cost something. lmcredit counts only actions.",
              each(gap=[("discount", "discount"), ("discount", "decay")]), convention=True),
        _GAP_ENDS.like(*each(gap=[("zero", "zero"), ("keep", "zero")])),
        Fault("gap-zero-value", "A gap (masked tool output) is treated as states of value zero.",
              "With λ < 1, the return before a long tool output is nearly 0 whatever the score.",
              each(gap=[("zero", "step"), ("zero", "keep"), ("zero", "decay")])),
        Fault("gap-values-used", "The values inside a gap (masked tool output) are used.",
              "The critic is never trained there, so noise enters every earlier target.",
              each(gap=[("read", trace) for trace in ("step", "keep", "decay", "zero")])),
        Fault("gap-decays-trace", "A gap uses up discount in the trace or the value, but not both.",
              "Credit fades with the length of tool output, and the two disagree on how fast.",
              each(gap=[("keep", "decay"), ("keep", "discount"), ("keep", "step"),
                        ("discount", "keep")]), defence="credit should fade across tool output"),
        _GAP_ENDS], actions_only, layout=True),
    Probe("truncation", _cut("1111"), [
        Fault("wrong-bootstrap", "A truncated row's bootstrap enters its return wrongly.",
              "Every token of cut-off text gets a biased target."),
        common.TRUNCATION_AS_END.like(_after(_zero, _zero)), _AFTER_END,
        Fault("truncation-inverted", "Truncated and terminated are swapped.",
              "Finished episodes get a bootstrap and cut ones do not.", [_after(_given, _zero)]),
        _OWN_VALUES.like(_after(_zero, lambda b, v, *_: v[-1]),
                         _after(_zero, lambda b, v, *_: v[0]),
                         {"after": lambda cut, b, v, *_: v[-1]}),
        Fault("bootstrap-discount", "The bootstrap is undiscounted, or discounted wrongly.",
              "It is the next state's value, and takes exactly one factor of γ.",
              [_after(_zero, cut) for cut in (lambda b, v, g, lam: b / g if g else 0,
               lambda b, v, g, lam: b * g, lambda b, v, g, lam: b * lam)]),
    ], _terminated, needs="bootstrap"),
    Probe("truncation with padding", _cut("111000"), [
        Fault("", "", "", [{"padding": None}]),  # no new finding: what a gap does, padding does too
        Fault("bootstrap-misplaced",
              "The bootstrap enters at the last column, not the last action.",
              "A truncated row that is shorter than the batch loses some or all of it.",
              [{"padding": ("zero", "zero")}]),
        _FROM_WIDTH,
    ], lambda case: _terminated(case) + actions_only(case), needs="bootstrap", layout=True),
    Probe("episode ends", layouts("11e111", "e11ee1e1"), [
        _CROSSES, _AFTER_END.like({"stops": lambda t, c: (False, t | c)}), _DONE_SHIFTED,
    ], needs="done"),
    Probe("time limits", layouts("11c111", "c11e1c11"), [
        _CROSSES, common.TRUNCATION_AS_END.like({"stops": lambda t, c: (t | c, t | c)}),
    ], needs="timeouts",
    hidden_by=("credit-crosses-episodes", "done-shifted", "truncation-inverted")),
    common.ROWS.but(common.PER_ROW, cases=lambda make: [*_batches(make), make(*["111"] * 130)]),
    Probe("one position", layouts("1 1 1"), [common.SINGLE_STEP],
          lambda case: [take(case, [0, 0, 0], axis=1)]),
    common.EMPTY_ROWS,
    Probe("one action or none", lambda make: [fill(make(row), 0) for row in ("1", "10", "00")],
          [common.NEEDS_TWO, common.SINGLE_STEP], hidden_by=("empty-row",), control=lambda case: [
              fill(take(case, [0, 0, 0], axis=1) | {"mask": masks("110")}, 0)]),
    Probe("packed episodes", lambda make: [case | {"packed": True} for case in _batches(make)],
          [_CROSSES.like()], needs="cu_seqlens",
          control=lambda case: [without(case, "packed"), *actions_only(without(case, "packed"))]),
    Probe("γ per token", needs="gamma", optional=True, hidden_by=("gamma-lambda-swapped",),
          cases=lambda make: [make(row, row, gamma=numbers(make.rng, (2, len(row))))
                              for row in ("11111", "1111111")],
          control=lambda case: [case | {"gamma": 0.9}], faults=[
        Fault("gamma-shifted", "A per-token discount γ (gamma) is shifted by one position.",
              "Entry k must discount what follows token k, or a 0 cuts the episode elsewhere.",
              each(shift=[shift for what in ("gamma", "trace gamma")
                          for shift in _shifts(what, "edge", "wrap", "constant")]))]),
    common.RANDOM.but(cases=_random),
    Probe("whitening statistics", lambda make: _variants(make()), [common.PADDING_IN_STATISTICS],
          inspect=common.agrees_with(common.widened, "with more padding too"), last_resort=True),
    common.NAN_FILLER.but(cases=lambda make: [
        *common.NAN_FILLER.cases(make), make(bootstrap=np.array([np.nan]))]),
    *common.MASK_DTYPES,
    Probe("precision", _precisions, [_HALF], lambda case: [without(case, "dtype")],
          refusal=Fault(
        "precision-refused", "Input in a floating dtype other than float32 is refused.",
        "The failure is loud, so a cast at the call is enough.", convention=True)),
    Probe("whole numbers", lambda make: [make(rewards=np.array([[1, 0, 2, 0, 1, 1]]))], [
        Fault("integer-rewards",
              "Integer rewards give wrong results, as in a `zeros_like(rewards)`.",
              "Environments and 0/1 verifiers pay integers, and every sum is then rounded down.",
              fragile=True)],
          inspect=_rounds),
    Probe("masked rewards", lambda make: [make("1110", rewards=np.array([[0.2, 0.7, 0.4, 1]]))], [
        Fault("masked-rewards-dropped",
              "A reward on a masked position is dropped without an error.",
              "A score left on trailing tool output is lost unless the caller moves it first.",
              convention=True)], inspect=_drops_rewards, needs="mask"),
    *common.MASKED_OUTPUTS,
    # Rewards are often given without a graph, so they count only where there are no values.
    Probe("gradients", inspect=_attached, cases=lambda make: [
        make(requires_grad=("values" if make()["values"].any() else "rewards",)),
        make(requires_grad=("bootstrap", "next_values"))], faults=[
        Fault("gradient-leaks", "Gradient flows into the targets: the outputs are not detached.",
              "The value loss then moves its own target, and the policy loss trains the critic.",
              fragile=True)]),
    *common.CONDUCT,
]
_MERGES = {
    ("bootstrap-from-padding", "gap-values-used"): Fault("masked-values-used",
        "The values at masked positions are used, in gaps and in padding: the mask is ignored.",
        "The critic is never trained there, so noise enters every earlier target."),
    ("bootstrap-from-own-values", "truncation-from-width"): _FROM_WIDTH,
    ("bootstrap-after-termination", "truncation-from-width"): _FROM_WIDTH,
    ("bootstrap-after-termination", "bootstrap-misplaced"): _FROM_WIDTH,
    ("credit-crosses-episodes", "bootstrap-after-termination"): _CROSSES,
    ("done-shifted", "bootstrap-after-termination"): _DONE_SHIFTED,
    ("half-precision", "imprecise"): _HALF,
    ("wrong-output", "single-step"): common.WRONG_OUTPUT,  # a `squeeze` fails at B = 1 and T = 1
}
# fmt: on


def _contract(name: str, check: str, hint: str, parameters: str, faults: list[Fault]) -> Contract:
    ours = tuple(parameters.split())
    outputs = {"advantages": r"adv|^gaes?$", "returns": r"ret|target|^vs$"}
    outputs = outputs if "lam" in ours else {"returns": outputs["returns"]}
    own = {"n": [return_roles.WINDOW], "lam": [return_roles.LAMBDA], "values": return_roles.VALUES}

    def model(case: Case, **settings: Any) -> dict[str, Target]:
        return {key: target for key, target in targets(case, **settings).items() if key in outputs}

    plain = _dense((6, 0.9, 0.7, 3), (5, 0.6, 0.8, 2), (8, 0.97, 0.45, 4))
    recursion = Probe("recursion", plain, [*_ANY_RECURSION, *faults, _IMPRECISE], core=True)
    return Contract(
        name,
        check,
        hint,
        ours,
        required=tuple(
            k.replace("values", "critic") for k in ours if k in ("rewards", "values", "n")
        ),
        roles=[*(role for key in ours for role in own.get(key, ())), *return_roles.ROLES],
        outputs=outputs,
        make=partial(_make, ours),
        model=model,
        samples=_samples,
        probes=[common.REPEATABLE, recursion, *_PROBES],
        preconditions=common.MASK_PRECONDITIONS
        | {
            "full-precision": lambda case: case.get("dtype") not in (torch.bfloat16, torch.float16),
            "detached-inputs": lambda case: not case.get("requires_grad"),
        },
        extras=("truncated", "bootstrap"),
        assumed={key: 1.0 for key in ours if key in ("gamma", "lam")},
        fit=return_roles.fit,
        variants=_variants,
        merges=_MERGES,
    )


# fmt: off
GAE = _contract("GAE", "check_gae", "gae|lambda", "rewards values mask gamma lam",
                _WITH_VALUES + _GAE_ONLY)
RETURNS = _contract("discounted returns", "check_returns",
    r"^(?!.*(gae|lambda|step|adv)).*(return|discount|to_?go)",
                    "rewards mask gamma", [_WHITENED_RETURNS])
N_STEP = _contract("n-step returns", "check_n_step_returns", "n_?step",
                   "rewards values mask gamma n", [_WINDOW, *_WITH_VALUES])
# fmt: on
