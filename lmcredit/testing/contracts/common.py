"""The roles, probes and preconditions that several contracts share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from lmcredit.testing.cases import (
    DATA,
    FILLED,
    Case,
    apply,
    each_row,
    fill,
    right_padded,
    shape,
    take,
    times,
    without,
)
from lmcredit.testing.contract import Call, Cases, Maker, Probe, Role, layouts
from lmcredit.testing.report import Fault
from lmcredit.testing.text import show

Seen = tuple[str, str] | None


def scaled(*factors: float, offset: float = 0.0) -> Cases:
    """All the data scaled together, and each array alone."""

    def cases(make: Maker) -> list[Case]:
        names = [name for name in DATA if name in make()]
        choices = [names, *([name] for name in names if len(names) > 1)]
        return [apply(lambda x, f=f: x * f + offset, make(), *c) for f in factors for c in choices]  # type: ignore[misc]

    return cases


def samples_with(**form: Any) -> Cases:
    return lambda make: [case | form for case in make.samples()]


def random_batches(make: Maker) -> list[Case]:
    rng, cases = make.rng, []
    for _ in range(48):
        rows, width = rng.integers(1, 5), rng.integers(5, 20)
        mask = np.arange(width) < rng.integers(
            5 if rng.random() < 0.7 else width, width + 1, (rows, 1)
        )
        mask = rng.permuted(mask, axis=1) if rng.random() < 0.5 else mask
        case = make(*("".join(map(str, row * 1)) for row in mask))
        for name in (name for name in DATA if name in case):
            factors = rng.choice([-1, 0, 1, 1], case[name].shape) * rng.choice([1, 1, 30])
            case = times(case, factors, name)
        cases.append(fill(case, 0) if "mask" in case and rng.random() < 0.3 else case)
    return cases


def poisoned(*batches: str) -> Cases:
    def cases(make: Maker) -> list[Case]:
        clean = [make(*rows.split()) for rows in batches]
        spoilt = [(case, name) for case in clean for name in (*FILLED, "rewards") if name in case]
        return [fill(case, junk, name) for case, name in spoilt for junk in (np.nan, np.inf)]

    return cases


def agrees_with(twin: Callable[[Case], Case], expected: str) -> Callable[[Call, Case], Seen]:
    """A function must give the same at the actions that a case and its twin share."""

    def inspect(call: Call, case: Case) -> Seen:
        other = twin(case)
        ours, theirs = call(case).outputs, call(other).outputs
        for name in (name for name in ours if name in theirs):
            masked = ours[name].ndim == 2 and "mask" in case
            second = theirs[name][other["mask"]] if masked else theirs[name].ravel()
            first = (ours[name][case["mask"]] if masked else ours[name].ravel())[: len(second)]
            if not np.allclose(first, second, rtol=1e-3, atol=1e-5, equal_nan=True):
                return f"{name}={show(first)} {expected}", f"{name}={show(second)}"
        return None

    return inspect


def widened(case: Case) -> Case:
    """The case with three more columns of padding."""
    width = shape(case)[1]
    wider = take(case, [*range(width), 0, 0, 0], axis=1)
    return fill(
        apply(lambda m: m & (np.arange(width + 3) < width), wider, "mask"), 0, "rewards", *FILLED
    )


def _finite(case: Case) -> list[Case]:
    arrays = [name for name, value in case.items() if isinstance(value, np.ndarray)]
    cures = (partial(np.nan_to_num, nan=k, posinf=k, neginf=k) for k in (0, 0.5))
    return [apply(cure, case, *arrays) for cure in cures]


def _occupied(case: Case) -> list[Case]:
    """The case without its empty rows, and with an action in each of them."""
    occupied, mask = case["mask"].any(1), case["mask"].copy()
    mask[~occupied, 0] = True
    others = [take(case, np.flatnonzero(occupied), axis=0)] if occupied.any() else []
    return [*others, case | {"mask": mask}]


def _overwrites(call: Call, case: Case) -> Seen:
    changed = call(case | {"watched": True}).changed
    return (f"{changed[0]} unchanged", "it was overwritten") if changed else None


def _leftovers(bad: Callable[[np.ndarray], Any]) -> Callable[[Call, Case], Seen]:
    def inspect(call: Call, case: Case) -> Seen:
        mask = case["mask"]
        for name, x in call(case).outputs.items():
            # Where the actions are not finite either, another probe has named the cause.
            if mask.any() and np.isfinite(x[mask]).all() and bad(x[~mask]).any():
                return "0 at masked positions", f"{name}={show(x)}"
        return None

    return inspect


def _all_finite(case: Case) -> bool:
    return all(np.isfinite(x).all() for x in case.values() if isinstance(x, np.ndarray))


# fmt: off
MASK = Role("mask", r"m|((action|response|completion|attention|attn|loss|valid|token|eos)_)?masks?"
                    r"|valid|is_action")
MASK_ROLES = [
    MASK,
    Role("padding mask", r"(key_)?pad(ding)?_masks?|is_pad(ding)?|padding", "is true on padding",
         lambda case: ~case["mask"]),
    Role("lengths", r"((seq|sequence|response|completion|episode|gen)_?)?len(gth)?s",
         "counts each row's actions", lambda case: case["mask"].sum(1)),
    Role("cu_seqlens lengths", "cu_seqlens",
         build=lambda case: np.r_[0, (case["mask"][:, ::-1].cumsum(1) > 0).sum(1).cumsum()]),
    Role("width", r"(max_)?(seq_|response_)?len(gth)?|(num|n)_steps|(buffer|rollout)_(size|len)"
                  r"|horizon|width|T", "is T", lambda case: shape(case)[1]),
    Role("rows", r"(num|n)_envs|batch_size|B", "is B", lambda case: shape(case)[0]),
]
EPSILON = Role("epsilon", r"\w*eps(ilon)?", "is 1e-6", lambda case: 1e-6, spare=True)
DEVICE = Role("device", "device", "is the CPU", lambda case: "cpu", spare=True)
LOGPROBS = r"(new_?|policy_|actor_|current_|action_|pi_)?log_?(p|prob)s?(_new)?"
KL_ROLES = [
    Role("ref_logprobs kl", r"ref(erence)?(_(per_token_)?log_?(p|prob)s?)?|log_?(p|prob)s?_ref",
         build=lambda case: case["logprobs"] - case["kl"]),
    Role("beta", r"beta|kl_(coef+|coefficient|ctl|weight|beta|penalty)"),
]

MASK_PRECONDITIONS: dict[str, Callable[[Case], Any]] = {
    "right-padding-only": lambda case: right_padded(case["mask"]),
    "no-gaps": lambda case: ((np.diff(case["mask"] * 1, prepend=0) == 1).sum(1) <= 1).all(),
    "no-empty-rows": lambda case: case["mask"].any(1).all(),
    "two-actions": lambda case: case["mask"].sum() >= 2,
    "finite-filler": _all_finite,
    "zero-filler": lambda case: _all_finite(case) and not any(
        case[name][~case["mask"]].any() for name in (*FILLED, "rewards") if name in case),
    "bool-mask": lambda case: case.get("mask_dtype", torch.bool) == torch.bool,
    "float-mask": lambda case: case.get("mask_dtype", torch.float32).is_floating_point,
}

CRASH = Fault("crash", "The function crashes on valid input.", "A training run would stop here.")
WRONG_OUTPUT = Fault("wrong-output", "The output has the wrong form or shape.",
    "It cannot be matched to the tokens, or broadcasts against them by accident.")
WRONG_RESULT = Fault("wrong-result",
    "The result disagrees with the definition, in a way that no known fault reproduces.",
    "Training follows these numbers, and nothing else will flag them.")
SIGN_FLIPPED = Fault("sign-flipped", "The advantages have the wrong sign.",
    "The policy is pushed toward its worst episodes.", [{"sign": -1}])
SINGLE_STEP = Fault("single-step", "One position (T = 1), or at most one action, is mishandled.",
    "A model can stop at once, and a one-token answer is a whole episode.")
NEEDS_TWO = Fault("needs-two-actions",
    "Whitening refuses, or has no finite result for, a batch with fewer than two actions.",
    "Such a batch has no variance. It can occur with a micro-batch of one row.", convention=True,
    given=("whitened-advantages", "whitened-returns"))
WHITENED = Fault("whitened-advantages", "The advantages are whitened, or shifted and scaled.",
    "They are judged up to a shift and a positive scale. Returns are judged exactly.",
    [{"advantages": "whitened"}], convention=True)
ZERO_VARIANCE = Fault("zero-variance", "Constant input (all scores equal) does not give 0.",
    "Groups that are all right or all wrong are common, and one NaN ruins the update.")
PER_ROW = Fault("statistics-per-row", "Each row is whitened by its own statistics.",
    "Good and bad episodes both get mean 0, which erases the score.", [{"per_row": True}],
    defence="only differences within a row should count")
PADDING_IN_STATISTICS = Fault("padding-in-statistics", "The whitening statistics include padding.",
    "The mean and the scale depend on how much of the batch is masked.")
LEFT_PADDING = Fault("assumes-right-padding",
    "Left padding breaks the result. Usually the last index is taken as the mask's count − 1.",
    "That index is right only if the actions start at column 0 and have no gaps.")
GAP = Fault("gap-mishandled", "A gap in the mask (tool output between actions) changes the result.",
    "Multi-turn episodes get wrong credit while single-turn tests pass.")
TRUNCATION_AS_END = Fault("truncation-as-end",
    "Truncation is treated as the end of the episode, so no bootstrap is used.",
    "Cut-off text is valued at 0, which is a hidden length penalty.",
    defence="the length limit is part of the task")
FROM_WIDTH = Fault("truncation-from-width",
    "Truncation is guessed from the row's width: a row that fills it counts as cut off.",
    "A stop token in the last slot is a termination, and the longest row always fills a batch.")
KL_SIGN = Fault("kl-wrong-sign", "The KL term has the wrong sign.",
    "The policy is paid to leave the reference.", [{"kl_sign": -1}])
WRONG_KL = Fault("wrong-kl", "The KL term is not β times an estimate of the KL at each action.",
    "It must be 0 where policy and reference agree, and grow with β.")
OTHER_KL = Fault("other-kl-estimator",
    "The KL estimate is not the usual one: k1 = log π − log π_ref as a reward, and k3 in a loss.",
    "As a reward, only k1 gives the gradient of the KL. In a loss, k1's is 0 on average.",
    convention=True)
_MASK_DTYPE = Fault("mask-dtype", "The result depends on the mask's dtype.",
    "Tokenizers give integer masks and comparisons give bool ones: both reach this code.",
    fragile=True)

REPEATABLE = Probe("repeated calls", Maker.samples, inspect=agrees_with(dict, "again"), faults=[
    Fault("not-repeatable", "The same input gives different results: stale state, or noise.",
          "One batch's advantages leak into the next.")])
NEGATIVE = Probe("negative numbers", scaled(-1), [
    Fault("negative-numbers", "Negative numbers are mishandled, as by a clamp or an `abs`.",
          "Penalties and KL terms are negative.")])
LARGE = Probe("large numbers", scaled(20, 1e3, 1e6), hidden_by=("imprecise",), faults=[
    Fault("large-numbers", "Large numbers are mishandled, as by a clip or an overflow.",
          "A hidden clip changes which episode is the better one.")])
SMALL = Probe("small numbers", scaled(1e-3), hidden_by=("imprecise",), faults=[
    Fault("small-numbers", "Small numbers are mishandled, as by a threshold or rounding.",
          "Per-token KL terms are this small, and they add up.")])
ZEROS = Probe("exact zeros", hidden_by=("zero-variance",), cases=lambda make: [
    times(case, np.resize(kept, case[name].shape), name) for case in [make()] for name in DATA
    for kept in ([0], [0, 0, 0, 1], [1, 1, 0], [0, 1, 1, 0, 0]) if name in case], faults=[
    Fault("exact-zeros", "An exact 0 is mishandled, as if it marked padding or a missing reward.",
          "Most tokens are paid 0, a failed episode scores 0, and a new critic says 0.")])
LONG = Probe("long rows", lambda make: [make("1" * size) for size in (300, 4200)], [
    Fault("long-rows", "Long rows go wrong, at a block's edge or by underflow of a power.",
          "Short tests pass while real completions get wrong credit.")])
ROWS = Probe("several rows", layouts("111 111", "110 100 110", "11100 11111 11110"), [
    Fault("rows-coupled",
          "Rows are misaligned or coupled: each is right alone, but not in a batch.",
          "An episode is credited with what another one did.")], each_row, needs="batch")
EMPTY_ROWS = Probe("empty rows", layouts("1111 0000", "0000 1110 1111"), control=_occupied, faults=[
    Fault("empty-row", "A row with no action is mishandled.",
          "Filtered episodes, and rows that only pad a batch, have an all-zero mask.",
          fragile=True)])
NAN_FILLER = Probe("NaN filler", poisoned("11100 11111", "110011"), control=_finite, faults=[
    Fault("masked-nan-spreads", "NaN or inf at a masked position spreads to the actions.",
          "0 × NaN is NaN, so one padded value can ruin the batch. Select with `where`; do not "
          "multiply by the mask.", fragile=True)])
RANDOM = Probe("random batches", random_batches, [WRONG_RESULT], last_resort=True)
MASK_DTYPES = [
    Probe("bool mask", samples_with(mask_dtype=torch.bool), [_MASK_DTYPE],
          lambda case: [without(case, "mask_dtype")], needs="mask"),
    Probe("numeric masks", lambda make: [*samples_with(mask_dtype=torch.float32)(make),
                                         *samples_with(mask_dtype=torch.int64)(make)],
          [_MASK_DTYPE], lambda case: [without(case, "mask_dtype")], needs="mask", refusal=Fault(
          "mask-dtype-refused", "Masks of some numeric dtype are refused.",
          "The failure is loud, so a cast at the call is enough.", convention=True)),
]
MASKED_OUTPUTS = [
    Probe("finite outputs", layouts("11100 10110", "1110 0000"), needs="mask",
          inspect=_leftovers(lambda x: ~np.isfinite(x)), faults=[
        Fault("masked-outputs-not-finite", "Outputs at masked positions are NaN or inf.",
              "A loss that multiplies by the mask becomes NaN.")]),
    Probe("masked outputs", layouts("11100 11110", "10110 01110", "1110 0000"), needs="mask",
          inspect=_leftovers(lambda x: np.isfinite(x) & (abs(x) > 1e-6)),
          hidden_by=("masked-outputs-not-finite",), faults=[
        Fault("masked-outputs", "Outputs at masked positions are not 0.",
              "Harmless as long as every loss and metric applies the mask again.",
              convention=True)]),
]
CONDUCT = [
    Probe("tensors", Maker.samples, hidden_by=("wrong-output",),
          inspect=agrees_with(lambda case: case | {"tensors": True}, "on tensors too"), faults=[
        Fault("wrong-on-tensors", "It is right on arrays or lists, but silently wrong on tensors.",
              "A tensor's elements hash by identity, so in a dict or a set no two ids are equal. "
              "Call `.tolist()` first.", defence="tensors are never passed", fragile=True)]),
    Probe("inputs unchanged", inspect=_overwrites, faults=[
        Fault("inputs-changed", "The function modifies its inputs in place.",
              "Logging, a second epoch and the value loss then read the mutated tensors.")],
          cases=lambda make: [times(case, factor) for factor in (1,
              -99) for case in make.samples()]),
]
# fmt: on
