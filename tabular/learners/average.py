"""Learners for tasks that never end. Each subtracts ρ, its estimate of the gain, from the reward.

With h(s) = max Q(s, ·):    δ = r − ρ + h(s′) − Q(s, a)        e = r − ρ + h(s′) − h(s)
"""

import warnings
from typing import Any, Literal, Self

import numpy as np

from .. import checks
from ..agent import Gain, Trace, Value
from ..schedules import Rate, decay, glie
from ..updates import MODEL_PAIR, MODEL_STATE, ONE_STEP, REFERENCED, TRACES, WINDOW, Mechanism
from .prediction import SAMPLE_MEAN, Predictor
from .recipe import Discounted, Learner, Recipe, parameters

GainRule = Literal["gated", "coupled"]


@parameters
class TwoRates(Learner):
    alpha: Rate = 0.1
    beta: Rate = 0.01
    initial_gain: float = 0.0


@parameters
class OneRate(Learner):
    alpha: Rate = 0.1
    eta: float = 0.1
    initial_gain: float = 0.0


@parameters
class RLearning(TwoRates):
    """Q(s, a) += α·δ, and ρ += β·e after a greedy action (Schwartz 1993)."""

    def recipe(self) -> Recipe:
        return self.using(ONE_STEP, Value.MAX, gain=Gain.GATED)


@parameters
class MultiStep(TwoRates):
    lam: float = 0.5
    cut: bool = True  # no credit passes back through an action that is not greedy
    gain_rule: GainRule = "gated"  # as R-learning, or "coupled": by every error applied to Q

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gain_rule == "gated" and not self.cut and self.lam > 0:
            warnings.warn(
                "uncut traces with the gated gain rule are unstable under lasting exploration: Q "
                "sinks without bound and the greedy policy collapses. Let epsilon decay, or use "
                "cut=True or gain_rule='coupled'",
                RuntimeWarning,
                stacklevel=3,
            )

    @classmethod
    def hu_wu(cls, **options: Any) -> Self:
        """Uncut traces with the gated gain rule. It warns: lasting exploration destabilises it."""
        return cls(cut=False, gain_rule="gated", **options)

    def carried_by(self, mechanism: Mechanism) -> Recipe:
        gated = checks.choice("gain_rule", self.gain_rule, ("gated", "coupled")) == "gated"
        trace = Trace.GREEDY if self.cut else Trace.LAMBDA
        return self.using(mechanism, Value.MAX, trace, Gain.GATED if gated else Gain.ERROR)


@parameters
class RLambda(MultiStep):
    """R(λ): z ← λ·z; Q += α·e·z; Q(s, a) += α·δ; z(s, a) += 1. At λ=0 it is R-learning."""

    replacing: bool = True
    cutoff: float = 1e-3

    def recipe(self) -> Recipe:
        return self.carried_by(TRACES)


@parameters
class TTDLambda(MultiStep):
    """TTD(λ): the same λ-return, over a window of n steps. At λ=0 it is R-learning."""

    n: int | None = None

    def recipe(self) -> Recipe:
        return self.carried_by(WINDOW)


@parameters
class Singh3(TwoRates):
    """Q(s, a) += α·δ and ρ += β·δ; then Q(reference) = 0 (Singh 1994, algorithm 3).

    The reference has no default, because it does not move with the rest of the table. Where they
    sink, it lures the greedy policy; where they rise, the policy shuns it. So choose a poor action
    of a valuable state.
    """

    reference: tuple[int, int]

    def recipe(self) -> Recipe:
        return self.using(REFERENCED, Value.MAX, gain=Gain.ERROR, pinned=True)


@parameters
class Singh4(Singh3):
    """As `Singh3`, but ρ is the mean reward of the greedy steps.

    Lasting exploration biases that mean, so by default this learner explores by `glie`.
    Keep α constant: the table's level drifts, and a decaying α cannot follow it.
    """

    beta: Rate = SAMPLE_MEAN

    def recipe(self) -> Recipe:
        gain = Gain.GREEDY_REWARD
        return self.using(REFERENCED, Value.MAX, gain=gain, pinned=True, epsilon=glie())


@parameters
class DifferentialQLearning(OneRate):
    """Q(s, a) += α·δ and ρ += η·α·δ (Wan, Naik and Sutton 2021)."""

    def recipe(self) -> Recipe:
        return self.using(ONE_STEP, Value.MAX, gain=Gain.CHANGE)


@parameters
class RVIQLearning(Learner):
    """Q(s, a) += α·δ, with ρ read off the table (Abounadi, Bertsekas and Borkar 2001).

    `reference` is "mean" or "max" of the table, a state for its h, or a (state, action).
    """

    alpha: Rate = 0.1
    reference: Literal["mean", "max"] | int | tuple[int, int] = "mean"

    def recipe(self) -> Recipe:
        if not isinstance(self.reference, str):
            gain = Gain.ENTRY if np.ndim(self.reference) else Gain.STATE
            return self.using(REFERENCED, Value.MAX, gain=gain)
        if checks.choice("reference", self.reference, ("mean", "max")) == "max":
            return self.using(REFERENCED, Value.MAX, gain=Gain.LARGEST)
        # The mean moves by each change over the number of entries.
        return self.using(ONE_STEP, Value.MAX, gain=Gain.CHANGE, initial_gain=None)


@parameters
class DifferentialSarsa(TwoRates):
    """u = r − ρ + Q(s′, a′) − Q(s, a); Q(s, a) += α·u; ρ += β·u: the exploring policy's gain."""

    def recipe(self) -> Recipe:
        return self.using(ONE_STEP, Value.TAKEN, gain=Gain.ERROR)


@parameters
class DifferentialTD(Predictor, OneRate):
    """u = r − ρ + V(s′) − V(s); V(s) += α·w·u; ρ += η·α·w·u."""

    def recipe(self) -> Recipe:
        return self.predicting(ONE_STEP, Gain.CHANGE)


@parameters
class AverageTDLambda(TwoRates):
    """On-policy: z ← λ·z; z(s) += 1; V += α·u·z; ρ += β·(r − ρ). V is found up to a constant."""

    lam: float = 0.5
    cutoff: float = 1e-3

    def recipe(self) -> Recipe:
        return self.using(TRACES, Value.STATE, gain=Gain.REWARD, replacing=False)


@parameters
class CenteredQLearning(Discounted, OneRate):
    """Discounted Q-learning on r − ρ, with ρ += η·α·δ (Naik et al. 2024)."""

    def recipe(self) -> Recipe:
        return self.using(ONE_STEP, Value.MAX, gain=Gain.CHANGE)


@parameters
class CenteredTD(Predictor, Discounted, OneRate):
    """Discounted TD(0) on r − ρ, with ρ += η·α·w·δ; or, given `beta`, with ρ += β·(r − ρ)."""

    beta: Rate | None = None

    def recipe(self) -> Recipe:
        if self.beta is None:
            return self.predicting(ONE_STEP, Gain.CHANGE, beta=0.0)
        if self.target is not None:
            raise ValueError("beta averages the behaviour's rewards; with a target, leave it out")
        return self.predicting(ONE_STEP, Gain.REWARD)


@parameters
class HLearning(Learner):
    """Learn a model, and in each visited state set H(s) = max (r̂ + Σ p̂·H) − ρ.

    Tadepalli and Ok (1998) average ρ over the greedy steps: `gain_rule="gated"`. That leaves the
    level of H free to drift. The default, "coupled", takes half steps and ties ρ to that level.
    """

    gain_rule: GainRule = "coupled"

    def recipe(self) -> Recipe:
        if checks.choice("gain_rule", self.gain_rule, ("gated", "coupled")) == "gated":
            return self.using(MODEL_STATE, Value.MAX, gain=Gain.GATED, beta=SAMPLE_MEAN)
        return self.using(MODEL_STATE, Value.MAX, gain=Gain.CHANGE, alpha=0.5)


@parameters
class AutoHLearning(Learner):
    """H-learning on action values, always greedy (Ok and Tadepalli 1996).

    While ρ is too high whatever has been tried loses value, and that drives exploration. So
    `initial_gain` must exceed the optimal gain. ρ's step size starts at `kappa`; κ ← κ/(1 + κ).
    """

    initial_gain: float
    kappa: float = 0.01

    def recipe(self) -> Recipe:
        beta = decay(self.kappa, scale=1 / checks.number("kappa", self.kappa, 1e-12, 1))
        return self.using(MODEL_PAIR, Value.MAX, gain=Gain.GATED, beta=beta, epsilon=0.0)
