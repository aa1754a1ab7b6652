"""A return estimator with a switch for each known way to get it wrong.

With no switch set it is right: the tests hold it to the oracle.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lmcredit.testing.cases import Case
from lmcredit.testing.contract import Target

# What a masked position does to the next value and to the trace that pass through it.
#   value: "keep", "discount" (×γ), "zero", or "read" (replace it with the value stored there)
#   trace: "keep", "discount" (×γ), "decay" (×γλ), "zero", or "step" (as at an action)
Passage = tuple[str, str]


@dataclass(frozen=True)
class Flaws:
    # (γ, λ) -> the discount on the next value, and the decay of the trace
    rates: Callable[[Any, Any], tuple[Any, Any]] = lambda gamma, lam: (gamma, gamma * lam)
    # (terminal, cut), inside a row -> where the next value is 0, and where the trace stops
    stops: Callable[[Any, Any], tuple[Any, Any]] = lambda terminal, cut: (terminal, terminal | cut)
    # (truncated, bootstrap, the actions' values, γ, λ) -> the value after the last action
    after: Callable[..., float] = lambda truncated, bootstrap, *_: bootstrap if truncated else 0.0
    acts: Callable[[np.ndarray], np.ndarray] = lambda mask: mask  # the mask that is really used
    shift: tuple[str, int, Any] | None = None  # what is shifted, by how much, and np.pad's mode
    window: int = 0  # added to n
    slip: str = ""  # one of the words that `_row` looks for
    gap: Passage = ("keep", "keep")
    padding: Passage | None = ("keep", "keep")  # None: as in a gap
    short_rows: str = ""  # a row that does not fill the batch "ends", or is "honest"


def targets(
    case: Case,
    *,
    sign: int = 1,
    advantages: str = "",
    returns: str = "",
    unjudged: str = "",
    per_row: bool = False,
    imprecise: bool = False,
    **switches: Any,
) -> dict[str, Target]:
    """`advantages` and `returns` say how each output is formed from the recursion's result.

    `unjudged` names an output that is known to be wrong in a way that is not modelled.
    """
    mask, values, flaws = case["mask"], case["values"], Flaws(**switches)

    def estimate(case: Case) -> np.ndarray:
        return np.array([_row(case, row, flaws) for row in range(len(mask))]).swapaxes(0, 1)

    raw, summed = estimate(case)
    second: Any = {"advantages": raw, "given values": raw + values}.get(returns, summed)
    second = estimate(case | {"lam": 1.0})[1] if returns == "monte carlo" else second
    sizes = abs(np.array([raw, summed, values, case["rewards"]])[:, mask])
    half = imprecise or case.get("dtype") in (torch.bfloat16, torch.float16)
    # Half precision may round each output twice; float32 may round at every step.
    precision = 1.2e-2 if half else 2e-5 + 4e-7 * mask.shape[1]
    tolerance = precision * sizes[np.isfinite(sizes)].max(initial=1e-3)
    found = {
        "advantages": Target(summed if advantages == "returns" else sign * raw, tolerance, mask),
        "returns": Target(second, tolerance, mask),
    }
    for name, form in (("advantages", advantages), ("returns", returns)):
        if form == "whitened":
            rows = np.arange(len(mask))[:, None] if per_row else 0
            found[name] = replace(found[name], freedom="affine", blocks=rows)
    return {name: target for name, target in found.items() if name != unjudged}


def _row(case: Case, row: int, flaws: Flaws) -> tuple[list[float], list[float]]:
    """One row's advantages and returns. It runs on lists, for it is called some thousand times."""
    mask, lam, slip = flaws.acts(case["mask"][row]).tolist(), case["lam"], flaws.slip
    width, actions = len(mask), [t for t, acts in enumerate(mask) if acts]
    advantages, errors, decays = [0.0] * width, [0.0] * width, [0.0] * width
    if not actions:
        return advantages, advantages

    def series(name: str, *groups: str) -> list[Any]:
        x = case.get(name, False)
        x = x[row].tolist() if isinstance(x, np.ndarray) else [x] * width
        if flaws.shift and flaws.shift[0] in (name, *groups):
            _, by, mode = flaws.shift
            return np.pad(x, 1, mode)[1 + by :][:width].tolist()
        return x

    rewards, values, gamma = map(series, ("rewards", "values", "gamma"))
    trace_gamma = series("gamma", "trace gamma")
    terminal, cut, last = series("terminal", "flags"), series("cut", "flags"), actions[-1]
    ending = case["truncated"][row], float(case["bootstrap"][row]), [values[t] for t in actions]
    following = flaws.after(*ending, gamma[last], lam)
    if flaws.short_rows and not case["mask"][row, -1]:
        following = Flaws.after(*ending) if flaws.short_rows == "honest" else 0.0
    window = case["n"] + flaws.window if "n" in case else None
    terms: list[float] = []  # the trace, term by term if a window must drop the oldest
    for t in reversed(range(actions[0], width)):
        passage = flaws.gap if t < last else flaws.padding or flaws.gap
        carry, trace = ("read", "step") if mask[t] else passage
        value = {"read": values[t], "keep": following, "discount": gamma[t] * following}.get(
            carry, 0
        )
        discount, decays[t] = flaws.rates(gamma[t], lam)[0], flaws.rates(trace_gamma[t], lam)[1]
        ahead = value if slip == "own value" and t < last else following
        if "final" in case and t < last:
            no_value, no_trace = flaws.stops(terminal[t], cut[t])
            ahead = (
                case["final"][row, t] if case["terminal"][row, t] or case["cut"][row, t] else ahead
            )
            ahead, decays[t] = 0 if no_value else ahead, 0 if no_trace else decays[t]
        if trace == "step":
            reward = rewards[t] * (gamma[t] if slip == "discounts the reward" else 1)
            if not (slip == "skips the last" and t == width - 1):
                errors[t] = reward + discount * ahead - value
            terms = [errors[t], *[decays[t] * term for term in terms]][:window]
            terms = [sum(terms)] if window is None else terms
        elif trace != "keep":
            factor = gamma[t] if trace == "discount" else decays[t]
            terms = [] if trace == "zero" else [factor * term for term in terms]
        following, advantages[t] = value, sum(terms) if mask[t] else 0.0
    total = 0.0
    for t in actions if slip in ("forward", "from the start") else ():
        total = errors[t] + decays[t] * total
        advantages[t] = total if slip == "forward" else advantages[t] * decays[t] ** t
    return advantages, [
        a + v if m else 0.0 for a, v, m in zip(advantages, values, mask, strict=True)
    ]
