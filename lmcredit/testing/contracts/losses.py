"""The contract of a policy loss with its aggregation, judged by its gradient on the log-probs.

An action's gradient is −w·A·x, or 0 where the clip holds it, with x = π/π_old. The weights w may
have any overall scale, but must not depend on padding or on how the batch is split.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from lmcredit.testing.cases import Case, actions_only, fill, masks, numbers, take
from lmcredit.testing.contract import Cases, Contract, Maker, Probe, Role, Target, each, layouts
from lmcredit.testing.contracts import common
from lmcredit.testing.report import Fault
from lmcredit.testing.text import as_array


def _ppo(x: Any, advantages: Any, low: float, high: float) -> Any:
    return x * np.where(advantages > 0, x <= high, x >= low)


def _model(
    case: Case,
    sign: int = 1,
    advantages: str = "",
    ratio: str = "",
    factor: Callable[..., Any] = _ppo,  # (x, A, low, high) -> what multiplies −A in the gradient
    bounds: Callable[[float, float], tuple[float, float]] = lambda low, high: (low, high),
    dual: bool = False,
    row_mean: bool = False,
    ignores_mask: bool = False,
    kl_sign: int = 1,
    kl_slope: Callable[[Any, Any], Any] = lambda d, x: -np.expm1(-d),
) -> dict[str, Target]:
    mask = case["mask"] | ignores_mask
    a, log_x, kl = (np.where(mask, case[name], 0) for name in ("advantages", "log_ratios", "kl"))
    if abs(log_x).max() > 20:
        return {"gradient": Target(np.zeros(mask.shape), freedom="finite")}
    counts = mask.sum(1, keepdims=True).clip(min=1)
    total = log_x.sum(1, keepdims=True)
    a = {
        "averaged": a.sum(1, keepdims=True) / counts,
        "whitened": a - a.sum() / max(mask.sum(), 1),
    }.get(advantages, a)
    x = np.exp(
        {"mean": total / counts, "product": total, "inverted": -log_x, "none": 0 * log_x}.get(
            ratio, log_x
        )
    )
    low, high = bounds(case["clip"], case["clip_high"])
    slope = -sign * a * factor(x, a, 1 - low, 1 + high) * ~(dual & (a < 0) & (x > 3))
    slope = (
        slope * (-1 if ratio == "inverted" else 1)
        + kl_sign * case["beta"] * kl_slope(kl, x) * kl.any()
    )
    gradient = np.where(mask, slope / (counts if row_mean else 1), 0)
    return {"gradient": Target(gradient, 1e-4 * abs(gradient).max(), freedom="scale")}


def _make(rng: Generator, *rows: str) -> Case:
    """The ratios are near 1, inside any usual clip. `kl` is log π − log π_ref."""
    mask = masks(*rows or ["111111"])
    signs = np.resize([1, -1, 1, 1, -1, -1, 1], mask.shape)
    return {
        "logprobs": -numbers(rng, mask.shape, 1, 2),
        "log_ratios": numbers(rng, mask.shape, 0.02, 0.08) * rng.choice([1, 1, -1], mask.shape),
        "advantages": numbers(rng, mask.shape) * signs,
        "kl": np.zeros(mask.shape),
        "mask": mask,
        "clip": 0.2,
        "clip_high": 0.2,
        "beta": 0.0,
        "requires_grad": ("logprobs",),
    }


def _old_logprobs(case: Case) -> np.ndarray:
    return case["logprobs"] - case["log_ratios"]


def _row_advantages(case: Case) -> np.ndarray:
    return case["advantages"][np.arange(len(case["mask"])), case["mask"].argmax(1)]


def _fit(case: Case, takes: Collection[str]) -> Case | None:
    if "row_advantages" in takes:
        case = case | {"advantages": _row_advantages(case)[:, None] + np.zeros(case["mask"].shape)}
    if "old_logprobs" not in takes:
        case = case | {"log_ratios": np.zeros(case["mask"].shape)}
    if case["kl"][case["mask"]].any() and not ("kl" in takes and "beta" in takes):
        return None
    return case if "clip_high" in takes else case | {"clip_high": case["clip"]}


def _gradient(loss: Any, arguments: dict[str, Any]) -> torch.Tensor:
    """A loss that is not reduced is summed. One with no graph may have called `backward` itself."""
    if getattr(loss, "requires_grad", False):
        loss.sum().backward()
    logprobs = arguments["logprobs"]
    gradient = torch.zeros_like(logprobs) if logprobs.grad is None else logprobs.grad
    return gradient if np.isfinite(as_array(loss)).all() else gradient * np.nan


def _samples(make: Maker) -> list[Case]:
    """Each row has one advantage and one ratio, so that per-token and per-row code agree."""
    cases = [make(*["11111"] * 3), make(*["11111"] * 3), make("11100", "11100", "11100")]
    level = {"advantages": np.repeat([[0.8], [-0.3], [-0.5]], 5, 1)}
    ratios = [np.repeat([[x], [-x], [x / 2]], 5, 1) for x in (0, 0.06, 0)]
    return [
        fill(case | level | {"log_ratios": x}, 0) for case, x in zip(cases, ratios, strict=True)
    ]


def _ratios(*ratios: float, signs: Sequence[int] = (1, -1), **settings: float) -> Cases:
    """Each ratio with each sign of advantage: as rows beside one on-policy row, and as one row."""

    def cases(make: Maker) -> list[Case]:
        pairs = [(np.log(x), sign * 0.7) for x in ratios for sign in signs] + [(0, 0.4)]
        log_x, a = np.array(pairs).T[:, :, None].repeat(2, 2)
        rows = make(*["11"] * len(pairs), log_ratios=log_x, advantages=a, **settings)
        return [
            rows,
            take(make("1" * len(pairs), log_ratios=log_x.T, advantages=a.T, **settings), [0], 0),
        ]

    return cases


def _as_micro_batch(case: Case) -> Case:
    """The first row alone, with all that a function may be told about the whole batch."""
    whole = {"tokens": int(case["mask"].sum()), "sequences": len(case["mask"])}
    return take(case, [0], axis=0) | whole | {"steps": len(case["mask"])}


def _count(key: str, default: Callable[[Case], Any]) -> Callable[[Case], Any]:
    return lambda case: np.array(max(case.get(key, default(case)), 1))


_TOKENS = _count("tokens", lambda case: case["mask"].sum())
_UNEVEN = layouts("11000 11111 11110", "1111 1000")

# fmt: off
_WRONG = Fault("wrong-gradient", "The gradient is not −A·π/π_old, even with every ratio near 1.",
    "The loss does not follow the policy gradient.")
_CLIP = Fault("clip-wrong-side",
    "The clip acts on the wrong side, or on both: min and max are mixed up, or one is missing.",
    "Only a step that has gone far enough may lose its gradient. One that went wrong must keep it.",
    each(factor=[lambda x, a, low, high: _ppo(x, -a, low, high),
                 lambda x, a, low, high: x * (x >= low) * (x <= high),
                 lambda x, a, low, high: x * (x <= high), lambda x, a, low, high: x * (x >= low)]))
_SPLIT = Fault("micro-batch-denominator", "The gradient changes with how the batch is split.",
    "A mean of micro-batch means weighs a token by its neighbours' lengths. Divide by the whole "
    "batch's count.", defence="that weighting is meant")
_LEAKS = Fault("padding-leaks", "Masked positions get a gradient, or change that of the actions.",
    "The policy is trained on padding and on tool output.", [{"ignores_mask": True}])
_UNCLIPPED = {"factor": lambda x, *_: x}
_CLIP_NAMES = r"(ppo_)?(clip|eps|epsilon)(_?(range|ratio|coef+|eps|epsilon|param|clip))?"

LOSSES = Contract(
    "a policy loss", "check_policy_loss", "loss|objective|surrogate",
    ("logprobs", "old_logprobs", "advantages", "mask"), extras=("clip", "clip_high"),
    required=("logprobs", "advantages"), make=_make, model=_model, fit=_fit, observe=_gradient,
    outputs={"gradient": r"^(?!.*(item|detach)\().*loss"}, samples=_samples, differentiated=True,
    roles=[
        Role("logprobs", common.LOGPROBS),
        Role("old_logprobs",
             r"(old|behaviou?r|sampl\w+)(_?(per_token_|action_|policy_)?log_?(p|prob)s?)?"
             r"|log_?(p|prob)s?_old", build=_old_logprobs),
        Role("old_logprobs", common.LOGPROBS, "holds the old log-probs", _old_logprobs),
        Role("advantages", r"a|adv(antage)?s?"),
        Role("advantages row_advantages", r"a|adv(antage)?s?", "has one entry a row",
             _row_advantages),
        Role("clip", rf"{_CLIP_NAMES}(_(low|lo|lower))?"),
        Role("clip_high", rf"{_CLIP_NAMES}_(high|hi|higher|upper)"),
        Role("tokens totals", r"(num|n|total|global)_\w*(tokens|items|actions)\w*|\w*token_count"
             r"|denom(inator)?|normali[sz]er", "counts the whole batch's actions", _TOKENS),
        Role("sequences totals", r"(num|n|total|global)_\w*(seqs|sequences|rows|batch_size)",
             "counts the whole batch's rows", _count("sequences", lambda case: len(case["mask"]))),
        Role("steps totals", r"\w*accum\w*", "counts the micro-batches",
             lambda case: case.get("steps", 1)),
        Role("weights totals", r"(loss|token)_weights", "is 1/N at the batch's N actions",
             lambda case: case["mask"] / _TOKENS(case)),
        Role("chunk splitting", r"(micro_?batch|mini_?batch|chunk)_size",
             "is the size of a micro-batch",
             lambda case: 1 if case.get("split") else len(case["mask"])),
        Role("chunks splitting", r"(num|n)_(micro_?batches|mini_?batches|chunks)",
             "splits the batch",
             lambda case: len(case["mask"]) if case.get("split") else 1),
        Role("limit", r"max_\w*(len|length|tokens)", "is 64", lambda case: 64, spare=True),
        Role("ranks", r"(dp|world)_size|num_(ranks|processes)", "is 1", lambda case: 1, spare=True),
        Role("dual", r"dual_clip\w*|clip_ratio_c", "is 3", lambda case: 3.0, spare=True),
        Role("unused", r"entrop(y|ies)|(old_)?values|returns", "is 0",
             lambda case: np.zeros(case["mask"].shape), spare=True),
        Role("unweighted", r"(ent|entropy|vf|value)_coef+", "is 0", lambda case: 0.0, spare=True),
        *common.MASK_ROLES[:4], *common.KL_ROLES,
    ],
    probes=[
        common.REPEATABLE,
        Probe("gradient",
              lambda make: [make("111111", "111111"), make(), make("1111", "1111", "1111")], [
            _WRONG, common.SIGN_FLIPPED,
            Fault("no-gradient", "No gradient reaches the log-probs.",
                  "The ratio or the loss is detached, so nothing is learned.", [{"sign": 0}]),
            Fault("ratio-inverted", "The ratio is π_old/π.", "Its gradient has the wrong sign.",
                  [{"ratio": "inverted"}]),
            Fault("ratio-ignored", "The gradient is not weighted by the ratio π/π_old.",
                  "Every step after the first on a batch is biased, and no clip holds it back.",
                  [{"ratio": "none"}], defence="each batch is used once"),
            Fault("sequence-ratio", "Every token has its row's geometric mean ratio.",
                  "This is GSPO.", [{"ratio": "mean"}], convention=True),
            Fault("ratio-product", "Every token has the product of its row's ratios.",
                  "That is far from 1 in any long row, so the row is always clipped.",
                  [{"ratio": "product"}], defence="the exact sequence ratio is meant"),
            Fault("advantages-averaged", "Per-token advantages are averaged over the row.",
                  "Every token gets the same credit. One ratio for the row does this, unless each "
                  "token keeps its own gradient.", [{"advantages": "averaged"}],
                  defence="a row has one advantage"),
            common.WHITENED], core=True),
        Probe("clipping", _ratios(0.55, 1.8), needs="old_logprobs",
              hidden_by=("advantages-averaged",), faults=[
            _CLIP,
            Fault("clip-missing", "The function takes a clip, but it never acts.",
                  "Nothing limits how far one batch moves the policy.", [_UNCLIPPED],
                  given=("clip",)),
            Fault("unclipped", "The ratio is not clipped.", "This is plain importance sampling.",
                  [_UNCLIPPED], convention=True),
            Fault("clipped-weight", "The clip limits a token's weight and keeps its gradient.",
                  "This is CISPO.", each(factor=[lambda x, a, low, high: x.clip(low, high),
                  lambda x, a, low, high: x.clip(max=high)]), convention=True)]),
        Probe("clip range",
              _ratios(0.68, 0.72, 0.88, 0.905, 1.08, 1.12, 1.28, 1.32, clip=0.1, clip_high=0.3), [
            Fault("wrong-clip-range", "The clip does not act at 1 − clip and 1 + clip_high.",
                  "The trust region is not the one that was asked for.",
                  each(bounds=[lambda low, high: (high, low), lambda low, high: (low, low),
                               lambda low, high: (high, high)])),
        ], needs="clip", last_resort=True),
        Probe("large ratios", _ratios(12), needs="old_logprobs", last_resort=True, faults=[
            _CLIP.like(),
            Fault("dual-clip", "A large ratio with a negative advantage loses its gradient too.",
                  "This is dual-clip PPO.", [{"dual": True}], convention=True)]),
        Probe("padding", layouts("11100", "111110"), [_LEAKS], actions_only, layout=True),
        Probe("gaps", layouts("01111", "110011"), [common.GAP], actions_only, layout=True),
        common.ROWS.but(Fault("row-mean", "Each row's mean is taken first, and then their mean.",
                              "A token of a long row counts for less, as in GRPO.",
                              [{"row_mean": True}], convention=True), hidden_by=("padding-leaks",)),
        Probe("denominator", _UNEVEN,
              inspect=common.agrees_with(common.widened, "with more padding too"),
              hidden_by=("padding-leaks",), faults=[
            Fault("padding-in-denominator", "The denominator counts padding.",
                  "The step shrinks with the longest row of the batch.",
                  defence="every batch is padded to one fixed width")]),
        Probe("micro-batches", _UNEVEN, [_SPLIT], needs="totals",
              hidden_by=("whitened-advantages",),
              inspect=common.agrees_with(_as_micro_batch, "when the first row is a micro-batch")),
        Probe("splitting", _UNEVEN, [_SPLIT], needs="splitting",
              inspect=common.agrees_with(lambda case: case | {"split": True},
                                         "with one row at a time")),
        Probe("KL term", lambda make: [make(kl=numbers(make.rng, (1, 6), -0.9, 0.9), beta=beta)
                                       for beta in (1.0, 0.3)], [
            common.WRONG_KL, common.KL_SIGN, common.OTHER_KL.like(*each(kl_slope=[
                lambda d, x: d, lambda d, x: 1, lambda d, x: x * d]))], needs="kl"),
        common.RANDOM,
        common.LARGE.but(cases=common.scaled(20, 1e3)),
        Probe("overflow", _ratios(np.exp(100), np.exp(-100)), needs="old_logprobs", faults=[
            Fault("ratio-overflow", "One stale token makes the gradient inf or NaN.",
                  "exp overflows at a log-ratio of 89, and the clip's zero times inf is NaN. Clamp "
                  "the log-ratio first.", fragile=True)]),
        *(p.but(hidden_by=("padding-leaks",)) for p in (common.EMPTY_ROWS, common.NAN_FILLER)),
        Probe("no action", layouts("000 000"), hidden_by=("padding-leaks", "empty-row"), faults=[
            Fault("empty-batch", "A batch with no action gives NaN.",
                  "A micro-batch of filtered rows divides 0 by 0.", fragile=True)]),
        *common.MASK_DTYPES, common.CONDUCT[-1],
    ],
    preconditions=common.MASK_PRECONDITIONS | {
        "bounded-ratios": lambda case: not (abs(case["log_ratios"][case["mask"]]) > 20).any()},
)
# fmt: on
