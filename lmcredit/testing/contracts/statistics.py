"""The contracts of group-relative advantages, R − μ times any positive scale, and of whitening."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from lmcredit.testing.cases import Case, apply, last_action, masks, take, times
from lmcredit.testing.contract import (
    RESIDUE,
    Call,
    Cases,
    Contract,
    Maker,
    Probe,
    Role,
    Target,
    each,
    layouts,
)
from lmcredit.testing.contracts import common
from lmcredit.testing.report import Fault
from lmcredit.testing.text import show


def _centred(
    case: Case,
    baseline: Callable[[np.ndarray], float] = np.mean,
    members: Callable[[np.ndarray], np.ndarray] = lambda groups: groups,
    sign: int = 1,
    lone_score: bool = False,
) -> dict[str, Target]:
    scores, groups = case["scores"], members(case["groups"])
    centred = scores.copy()
    for rows in (groups == group for group in np.unique(groups)):
        centred[rows] -= 0 if lone_score and rows.sum() == 1 else baseline(scores[rows])
    tolerance = 1e-5 * abs(scores).max()
    centred[abs(centred) < 1e-9 * tolerance] = 0
    return {"advantages": Target(sign * centred, tolerance, freedom="scale", blocks=groups)}


def _scores(rng: Generator, *groups: str) -> Case:
    """A picture is a group. The scores are distinct, so that none is constant by chance."""
    ids = np.arange(len(groups) or 1).repeat([group.count("1") for group in groups] or 4)
    return {"scores": (rng.permutation(max(len(ids), 80))[: len(ids)] + 11) / 100, "groups": ids}


def _sized(*batches: Sequence[int]) -> Cases:
    return lambda make: [make(*("1" * size for size in sizes)) for sizes in batches]


def _numbered(*batches: Sequence[int] | np.ndarray) -> Cases:
    return lambda make: [make("1" * len(ids), groups=np.array(ids)) for ids in batches]


def _sizes(case: Case) -> np.ndarray:
    return np.unique(case["groups"], return_counts=True)[1]


def _each_group(case: Case) -> list[Case]:
    """Every group as a batch of its own, with id 0."""
    alone = [np.flatnonzero(case["groups"] == group) for group in np.unique(case["groups"])]
    return [apply(np.zeros_like, take(case, rows, axis=0), "groups") for rows in alone]


def _renumbered(case: Case) -> list[Case]:
    return [apply(lambda groups: np.unique(groups, return_inverse=True)[1], case, "groups")]


def _fit_groups(case: Case, takes: Collection[str]) -> Case | None:
    regular = len(set(_sizes(case))) == 1 and (np.diff(case["groups"]) >= 0).all()
    return (
        case
        if "ids" in takes or (regular and _renumbered(case)[0]["groups"][-1] == case["groups"][-1])
        else None
    )


def _response_mask(case: Case) -> np.ndarray:
    return np.arange(4) <= np.arange(len(case["scores"]))[:, None] % 3 + 1


def _per_row(output: Any, arguments: dict[str, Any]) -> Any:
    """An advantage that was spread over the tokens is read at the first."""
    return output[:, 0] if "response_mask" in arguments and np.ndim(output) == 2 else output


def _misscaled(call: Call, case: Case) -> common.Seen:
    """Larger scores may give the same advantages or larger ones, but never smaller."""
    plain, larger = (call(times(case, factor)).outputs.get("advantages") for factor in (1, 10))
    if plain is None or larger is None or not abs(larger).max() < abs(plain).max() / 2:
        return None
    return (
        f"advantages={show(plain)} or more, for ten times the scores",
        f"advantages={show(larger)}",
    )


def _shares_a_scale(call: Call, case: Case) -> common.Seen:
    own = case["groups"] == 0
    louder = times(case, np.where(own, 1, 9))
    plain, other = (call(c).outputs.get("advantages") for c in (case, louder))
    if plain is None or other is None or np.allclose(plain[own], other[own], rtol=1e-3):
        return None
    expected = f"advantages={show(plain[own])}, whatever other groups score"
    return expected, f"advantages={show(other[own])}"


def _whitened(
    case: Case,
    biased: bool = False,
    mean: str = "",
    scale: str = "",
    shards: int = 1,
    per_row: bool = False,
) -> dict[str, Target]:
    x, mask = case["x"], case["mask"]
    whitened = np.zeros(x.shape)
    for rows in np.array_split(np.arange(len(x)), len(x) if per_row else shards):
        chosen = x[rows][mask[rows]]
        if len(set(chosen)) > 1:
            centre, deviation = chosen.mean(), chosen.std(ddof=0 if biased else 1)
            divisor = {"none": 1, "variance": deviation**2}.get(scale, deviation)
            whitened[rows] = (x[rows] - centre * (mean != "kept")) / divisor + centre * (
                mean == "added"
            )
    # Wide enough for any usual ε, wherever it is put, and for float32 at the largest offset.
    return {"whitened": Target(whitened, RESIDUE * abs(whitened[mask]).max(initial=1), mask)}


def _spread(rng: Generator, *rows: str) -> Case:
    mask = masks(*rows or ["111111"])
    return {
        "x": rng.permutation(mask.size + 9)[: mask.size].reshape(mask.shape) * 0.37 + 1,
        "mask": mask,
    }


def _one_row_of_actions(case: Case) -> list[Case]:
    x = case["x"][case["mask"]][None]
    return [{"x": x, "mask": np.ones(x.shape, bool)}]


def _constant(*values: float) -> Cases:
    cases = [(size, x) for size in (8, 7, 6, 3) for x in values]
    return lambda make: [
        apply(partial(np.full_like, fill_value=x), make("1" * n), "x", "scores") for n, x in cases
    ]


def _large(make: Maker) -> list[Case]:
    outlier = apply(lambda x: x + 1e4 * (x == x.max()), make("1" * 200), "x", "scores")
    return [*common.LARGE.cases(make), outlier]


# fmt: off
_NOT_CENTRED = Fault("not-centred", "The mean is not subtracted, or is added back.",
    "Without a baseline, bad episodes are reinforced too.")
_WRONG_SCALE = Fault("wrong-scale",
    "The result is centred, but not divided by the standard deviation.",
    "The size of the update then follows the scale of the rewards.", defence="that scale is meant")
_PER_SHARD = Fault("statistics-per-shard",
    "The statistics are taken per shard or chunk of the batch.",
    "The result changes with the micro-batch size and the number of ranks.",
    [{"members": lambda g: 2 * g + np.arange(len(g)) * 2 // len(g)}])
_MEMBERSHIP = Fault("wrong-group-membership", "Group membership is wrong: the baseline comes from "
    "rows of other groups, as when a reshape or the whole batch stands in for the group ids.",
    "An answer is compared with answers to other prompts, so easy prompts always win.")
_IDS = Fault("group-ids", "Group ids are assumed to be small and consecutive: 0, 1, 2 and so on.",
    "Ids from a data set or a hash are sparse, large or negative.", fragile=True)

_NUMBERS = [
    common.NEGATIVE.but(cases=lambda make: [*common.scaled(-1)(make),
                                            *common.scaled(2, offset=-1)(make)]),
    common.LARGE.but(cases=_large, hidden_by=("wrong-group-membership",)),
    Probe("constant input", _constant(1.0, 0.0), [common.ZERO_VARIANCE],
          hidden_by=("not-centred",)),
    common.ZEROS,
]
_ROUNDING = [
    Probe("an offset", common.scaled(*np.linspace(1, 1.5, 12), offset=2000), [
        Fault("unstable-variance",
              "The statistics lose precision on an offset, as E[x²] − mean² does.",
              "In float32 that difference cancels to noise, or to a negative number.",
              fragile=True)],
          lambda case: [apply(lambda x: (x - x.min()) * x.min(), case, "x", "scores")],
          hidden_by=("wrong-group-membership", "statistics-per-shard")),
    Probe("rounding", _constant(0.7, 0.9, 0.1, 0.35), [
        Fault("rounding-amplified",
              "Rounding is amplified: constant input gives outputs far from 0.",
              "The mean is off by one rounding error, and is then divided by a deviation as small.",
              fragile=True)], hidden_by=("not-centred", "zero-variance", "unstable-variance")),
]
_SCORES = r"r|s|(outcome_|group_)?(scores?|rewards?|returns)"
_GROUP_IDS = r"g|groups?(_(ids?|idx|index|indices))?|index|indices|idx|ids"

GROUPS = Contract(
    "group advantages", "check_group_advantages", "grpo|rloo|group|leave", ("scores", "groups"),
    required=("scores",), make=_scores, model=_centred, fit=_fit_groups, observe=_per_row,
    outputs={"advantages": "adv"}, samples=_sized([5] * 3, [3] * 4), variants=lambda case: [case],
    roles=[
        Role("scores", _SCORES),
        Role("scores", _SCORES, "has each row's score on its last action",
             lambda case: last_action(_response_mask(case)) * case["scores"][:, None],
             "response_mask"),
        Role("groups ids", _GROUP_IDS, containers=("tensors", "arrays", "lists")),
        Role("groups ids",
             r"uids?|keys|(prompt|question|problem|task|query)(s|_(ids?|idx|index|indices))",
             "holds the group ids", lambda case: case["groups"],
             containers=("lists", "arrays", "tensors")),
        Role("size groups", r"g|k|n|(group|rloo)_(size|k)|\w*per_(prompt|group)"
             r"|(num|n)_(generations|samples|rollouts|responses|completions|return_sequences)",
             "is the size of the groups, which are equal and contiguous",
             lambda case: int(_sizes(case)[0])),
        Role("count groups", r"(num|n)_(groups|prompts)", "is the number of groups",
             lambda case: len(_sizes(case))),
        Role("response_mask", common.MASK.names, "marks each row's actions", _response_mask),
        common.EPSILON, common.DEVICE,
    ],
    probes=[
        common.REPEATABLE,
        Probe("baseline", _sized([4], [4], [4], [4]), core=True, faults=[
            Fault("wrong-baseline",
                  "The advantages are not a positive multiple of score minus the group's mean.",
                  "They no longer sum to 0 in a group, or no longer keep the scores' proportions.",
                  each(baseline=[np.median, lambda x: np.sort(x)[(len(x) - 1) // 2]]),
                  defence="another baseline, such as the median, is meant"),
            common.SIGN_FLIPPED, _NOT_CENTRED.like({"baseline": lambda scores: 0.0}), _PER_SHARD]),
        Probe("group sizes", _sized([2], [3], [7], [64]), [_MEMBERSHIP]),
        Probe("several groups", _sized([4] * 2, [2] * 4, [3] * 3, [64] * 2, [5] * 40), [
            _MEMBERSHIP,
            Fault("interleaved-groups",
                  "Every B/G-th row is taken as one group, not G rows in a run.",
                  "Samplers put the answers to one prompt side by side.",
                  [{"members": lambda g: np.arange(len(g)) % len(set(g))}],
                  defence="the prompts are tiled, as by `repeat`", given=("size",)),
        ], _each_group, needs="batch"),
        Probe("shuffled groups",
              _numbered([0, 1] * 4, [1] * 4 + [0] * 4, [2, 0, 1, 1, 0, 2, 2, 1, 0]),
              [_MEMBERSHIP, _PER_SHARD],
              lambda case: [take(case, case["groups"].argsort(), axis=0)]),
        Probe("uneven groups", _sized([3, 5], [4, 2, 3], [2, 9]), [_MEMBERSHIP], _each_group),
        Probe("scale", _sized([6]), [_WRONG_SCALE], inspect=_misscaled, last_resort=True),
        Probe("other groups", _sized([3, 3]), inspect=_shares_a_scale, last_resort=True, faults=[
            Fault("batch-scale", "A group's advantages are scaled by the whole batch's spread.",
                  "This is Lite PPO. GRPO divides by the group's own deviation.",
                  convention=True)]),
        *_NUMBERS, common.SMALL.but(cases=common.scaled(1e-2)),
        Probe("group ids", _numbered(np.repeat([3, 70], 4), np.repeat([-2, -1, 1], 4)), [_IDS],
              _renumbered, needs="ids"),
        Probe("groups of one", _numbered([0], [0, 1], [0, 0, 0, 1], [0, 1, 1, 1]), [
            Fault("group-of-one", "A group of one (a singleton) is mishandled.",
                  "Filtering can leave one row of a prompt, and its standard deviation is NaN."),
            Fault("group-of-one-keeps-score",
                  "A group of one keeps its raw score as its advantage.",
                  "That is REINFORCE without a baseline for this row. lmcredit gives 0.",
                  [{"lone_score": True}], convention=True),
        ], needs="ids", hidden_by=("not-centred", "zero-variance", "wrong-group-membership")),
        # Only now: code that loops up to the largest id has already failed on negative ones.
        Probe("large group ids", _numbered(np.repeat([2**60, 2**60 + 1], 4)), [_IDS], _renumbered,
              needs="ids", last_resort=True),
        common.RANDOM, *_ROUNDING, *common.CONDUCT,
    ],
    preconditions={
        "contiguous-groups": lambda case: (np.diff(case["groups"]) >= 0).all(),
        "equal-groups": lambda case: len(set(_sizes(case))) == 1,
        "consecutive-ids": lambda case: set(case["groups"]) == set(range(len(_sizes(case)))),
        "no-groups-of-one": lambda case: _sizes(case).min() > 1,
        "non-negative-scores": lambda case: case["scores"].min() >= 0,
    },
    merges={(_MEMBERSHIP.kind, _IDS.kind): _MEMBERSHIP},
)

WHITENING = Contract(
    "whitening", "check_whitening", "whiten|normali|standard", ("x", "mask"),
    required=("x",), make=_spread, model=_whitened, outputs={"whitened": "whiten|norm"},
    samples=layouts("11111 11111 11111", "11100 11111 11110", "10110 01110 11111"),
    roles=[Role("x", r"xs?|values?|adv(antage)?s?|returns|tensor"), *common.MASK_ROLES,
           common.EPSILON],
    probes=[
        common.REPEATABLE,
        Probe("mean and variance", lambda make: [make("1" * size) for size in (3, 5, 12)], [
            common.WRONG_RESULT,
            Fault("biased-variance", "The variance divides by N and not by N − 1.",
                  "The difference fades as the batch grows.", [{"biased": True}], convention=True),
            _NOT_CENTRED.like(*each(mean=["added", "kept"])),
            _WRONG_SCALE.like(*each(scale=["none", "variance"]))], core=True),
        *_NUMBERS,
        Probe("padding", layouts("1100", "111110"), [common.PADDING_IN_STATISTICS],
              _one_row_of_actions, layout=True),
        Probe("gaps", layouts("0111", "110011"), [common.LEFT_PADDING], _one_row_of_actions,
              layout=True),
        common.ROWS.but(common.PER_ROW, _PER_SHARD.like({"shards": 2}),
                        cases=layouts("111 111", "111 111 111 111", "1100 1111 1110 1111"),
                        control=lambda case: [*_one_row_of_actions(case), apply(
                            lambda x: x.reshape(1, -1), case, "x", "mask")]),
        common.EMPTY_ROWS,
        common.RANDOM.but(cases=lambda make: [*common.random_batches(make),
            make(*["10" * 300] * 70)]),
        *_ROUNDING,
        Probe("one action", layouts("1", "10", "00"), [
            Fault("whitening-degenerates", "Whitening degenerates with fewer than two actions.",
                  "The variance divides by N − 1 = 0, and one NaN ruins the update.",
                  fragile=True)],
              refusal=common.NEEDS_TWO, hidden_by=("not-centred", "zero-variance")),
        common.NAN_FILLER, *common.MASK_DTYPES, *common.MASKED_OUTPUTS, *common.CONDUCT,
    ],
    preconditions=common.MASK_PRECONDITIONS,
)
# fmt: on
