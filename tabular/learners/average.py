"""Learners for tasks that never end. Each subtracts ρ, its estimate of the gain, from the reward.

With h(s) = max Q(s, ·):    δ = r − ρ + h(s′) − Q(s, a)        e = r − ρ + h(s′) − h(s)
"""

import math
import warnings
from functools import partial
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np

from .. import checks
from ..rules import backup, td_error
from ..schedules import SAMPLE_MEAN, Rate, as_schedule, decay, glie
from .agent import Agent, Step, row_max
from .learner import Discounted, Learner, NotNegative, Share, Windowed
from .memory import Model, Traces
from .prediction import Predictor

GainRule: TypeAlias = Annotated[str, partial(checks.choice, options=("gated", "coupled"))]
NEVER_FADES = "accumulating traces need lam < 1 here: nothing else makes them fade"
MEAN, LARGEST, STATE, ENTRY = range(4)  # what RVI Q-learning reads off the table


class TwoRates(Learner):
    continuing = True
    alpha: Rate = 0.1
    beta: Rate = 0.01
    initial_gain: float = 0.0


class OneRate(Learner):
    continuing = True
    alpha: Rate = 0.1
    eta: NotNegative = 0.1
    initial_gain: float = 0.0


class RLearning(TwoRates):
    """Q(s, a) += α·δ, and ρ += β·e after a greedy action (Schwartz 1993)."""

    def update(self, agent: Agent, step: Step) -> None:
        s, a = step.state, step.action
        target = backup(step.reward, 1.0, agent.best(step.next_state), agent.gain)
        e, greedy = target - agent.best(s), agent.is_greedy(s, a)
        agent.move(s, a, target, self.alpha)
        if greedy:
            agent.move_gain(e, self.beta)


class MultiStep(TwoRates):
    lam: Share = 0.5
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
        if self.lam == 1 and not getattr(self, "replacing", True):
            raise ValueError(NEVER_FADES)

    @classmethod
    def hu_wu(cls, **options: Any) -> Self:
        """Uncut traces with the gated gain rule. It warns: lasting exploration destabilises it."""
        return cls(cut=False, gain_rule="gated", **options)


class RLambda(MultiStep):
    """R(λ): z ← λ·z; Q += α·e·z; Q(s, a) += α·δ; z(s, a) += 1. At λ=0 it is R-learning."""

    replacing: bool = True
    cutoff: Share = 1e-3

    def start(self, agent: Agent) -> None:
        self.traces = Traces(self.replacing, self.cutoff)
        self.coupled = self.gain_rule == "coupled"

    def update(self, agent: Agent, step: Step) -> None:
        s, a = step.state, step.action
        target = backup(step.reward, 1.0, agent.best(step.next_state), agent.gain)
        delta, e = target - agent.q[s, a], target - agent.best(s)
        greedy = agent.is_greedy(s, a)

        fade = self.lam if greedy or not self.cut else 0.0
        total_trace = self.traces.carry(agent, s, a, e, fade)
        self.traces.visit(agent, s, a, delta, self.alpha)
        if self.coupled:
            agent.move_gain(delta + e * total_trace, self.beta)
        elif greedy:
            agent.move_gain(e, self.beta)

    def finish(self, agent: Agent) -> None:
        self.traces.clear()


class TTDLambda(MultiStep, Windowed):
    """TTD(λ): the same λ-return, over a window of n steps. At λ=0 it is R-learning."""

    def start(self, agent: Agent) -> None:
        super().start(agent)
        self.coupled = self.gain_rule == "coupled"

    def update(self, agent: Agent, step: Step) -> None:
        s, greedy = step.state, agent.is_greedy(step.state, step.action)
        e = td_error(step.reward, 1.0, agent.best(step.next_state), agent.best(s), agent.gain)
        self.window.append(agent, step, self.lam if greedy or not self.cut else 0.0)
        if self.window.is_full():
            self.update_oldest(agent)
        if greedy and not self.coupled:
            agent.move_gain(e, self.beta)

    def update_oldest(self, agent: Agent) -> None:
        target = self.window.lambda_return(agent, 1.0)
        s, a, _ = self.window.pop_oldest()
        error = target - agent.q[s, a]
        agent.move(s, a, target, self.alpha)
        if self.coupled:
            agent.move_gain(error, self.beta)


class Singh3(TwoRates):
    """Q(s, a) += α·δ and ρ += β·δ; then Q(reference) = 0 (Singh 1994, algorithm 3).

    The reference has no default, because it does not move with the rest of the table. Where they
    sink, it lures the greedy policy; where they rise, the policy shuns it. So choose a poor action
    of a valuable state.
    """

    can_freeze = False
    reference: tuple[int, int]

    def start(self, agent: Agent) -> None:
        self.reference = _entry(agent, self.reference)

    def update(self, agent: Agent, step: Step) -> None:
        target = backup(step.reward, 1.0, agent.best(step.next_state), agent.gain)
        delta = target - agent.q[step.state, step.action]
        agent.move(step.state, step.action, target, self.alpha)
        agent.move_gain(delta, self.beta)
        agent.move(self.reference[0], self.reference[1], 0.0, 1.0)


class Singh4(Singh3):
    """As `Singh3`, but ρ is the mean reward of the greedy steps.

    Lasting exploration biases that mean, so by default this learner explores by `glie`.
    Keep α constant: the table's level drifts, and a decaying α cannot follow it.
    """

    default_epsilon = glie()
    beta: Rate = SAMPLE_MEAN

    def update(self, agent: Agent, step: Step) -> None:
        target = backup(step.reward, 1.0, agent.best(step.next_state), agent.gain)
        greedy = agent.is_greedy(step.state, step.action)
        agent.move(step.state, step.action, target, self.alpha)
        if greedy:
            agent.move_gain(step.reward - agent.gain, self.beta)
        agent.move(self.reference[0], self.reference[1], 0.0, 1.0)


class DifferentialQLearning(OneRate):
    """Q(s, a) += α·δ and ρ += η·α·δ (Wan, Naik and Sutton 2021)."""

    def update(self, agent: Agent, step: Step) -> None:
        target = backup(step.reward, 1.0, agent.best(step.next_state), agent.gain)
        change = agent.move(step.state, step.action, target, self.alpha)
        agent.move_gain(change, self.eta)


class RVIQLearning(Learner):
    """Q(s, a) += α·δ, with ρ read off the table (Abounadi, Bertsekas and Borkar 2001).

    `reference` is "mean" or "max" of the table, a state for its h, or a (state, action).
    """

    continuing = True
    alpha: Rate = 0.1
    reference: Literal["mean", "max"] | int | tuple[int, int] = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.reference, str):
            checks.choice("reference", self.reference, ("mean", "max"))

    def start(self, agent: Agent) -> None:
        q, given, entries = agent.q, self.reference, agent.q[agent.q > -np.inf]
        entry: Any = given
        if isinstance(given, str):
            self.reads, entry = MEAN if given == "mean" else LARGEST, divmod(q.argmax(), q.shape[1])
        elif np.ndim(given) == 0:
            state = checks.integer("the reference state", given, 0, len(q) - 1)
            self.reads, entry = STATE, (state, q[state].argmax())
        else:
            self.reads = ENTRY
        self.reference = _entry(agent, entry)  # one type, or each would be compiled separately
        self.state, self.action = self.reference
        self.n_entries = len(entries)
        agent.gain = float(entries.mean() if self.reads == MEAN else q[self.state, self.action])

    def update(self, agent: Agent, step: Step) -> None:
        target = backup(step.reward, 1.0, agent.best(step.next_state), agent.gain)
        change = agent.move(step.state, step.action, target, self.alpha)
        if self.reads == MEAN:
            agent.move_gain(change, 1 / self.n_entries)
        elif self.reads == STATE:
            agent.gain = agent.best(self.state)
        else:
            if self.reads == LARGEST:
                self.follow_largest(agent, step)
            agent.gain = agent.q[self.state, self.action]

    def follow_largest(self, agent: Agent, step: Step) -> None:
        """Keep the reference on the largest entry, searching the table only when that one fell."""
        q = agent.q
        if q[step.state, step.action] > q[self.state, self.action]:
            self.state, self.action = step.state, step.action
        elif q[self.state, self.action] < agent.gain:
            for state in range(q.shape[0]):
                for action in range(q.shape[1]):
                    if q[state, action] > q[self.state, self.action]:
                        self.state, self.action = state, action


class DifferentialSarsa(TwoRates):
    """u = r − ρ + Q(s′, a′) − Q(s, a); Q(s, a) += α·u; ρ += β·u: the exploring policy's gain."""

    takes_next_action = True

    def update(self, agent: Agent, step: Step) -> None:
        target = backup(step.reward, 1.0, agent.q[step.next_state, step.next_action], agent.gain)
        error = target - agent.q[step.state, step.action]
        agent.move(step.state, step.action, target, self.alpha)
        agent.move_gain(error, self.beta)


class DifferentialTD(Predictor, OneRate):
    """u = r − ρ + V(s′) − V(s); V(s) += α·w·u; ρ += η·α·w·u."""

    def update(self, agent: Agent, step: Step) -> None:
        target = backup(step.reward, 1.0, agent.v[step.next_state], agent.gain)
        change = agent.move(step.state, 0, target, self.alpha, agent.ratio(step))
        agent.move_gain(change, self.eta)


class AverageTDLambda(TwoRates):
    """On-policy: z ← λ·z; z(s) += 1; V += α·u·z; ρ += β·(r − ρ). V is found up to a constant."""

    predicts = True
    lam: Share = 0.5
    cutoff: Share = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lam == 1:
            raise ValueError(NEVER_FADES)

    def start(self, agent: Agent) -> None:
        self.traces = Traces(replacing=False, cutoff=self.cutoff)

    def update(self, agent: Agent, step: Step) -> None:
        s = step.state
        error = td_error(step.reward, 1.0, agent.v[step.next_state], agent.v[s], agent.gain)
        self.traces.carry(agent, s, 0, error, self.lam)
        self.traces.visit(agent, s, 0, error, self.alpha)
        agent.move_gain(step.reward - agent.gain, self.beta)

    def finish(self, agent: Agent) -> None:
        self.traces.clear()


class CenteredQLearning(Discounted, OneRate):
    """Discounted Q-learning on r − ρ, with ρ += η·α·δ (Naik et al. 2024)."""

    def update(self, agent: Agent, step: Step) -> None:
        target = backup(step.reward, self.gamma, agent.best(step.next_state), agent.gain)
        change = agent.move(step.state, step.action, target, self.alpha)
        agent.move_gain(change, self.eta)


class CenteredTD(Predictor, Discounted, OneRate):
    """Discounted TD(0) on r − ρ, with ρ += η·α·w·δ; or, given `beta`, with ρ += β·(r − ρ)."""

    beta: Rate | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        as_schedule("beta", self.beta or 0.0)
        if self.beta is not None and self.target is not None:
            raise ValueError("beta averages the behaviour's rewards; with a target, leave it out")

    def start(self, agent: Agent) -> None:
        self.averages_rewards = self.beta is not None
        self.reward_rate = self.beta = as_schedule("beta", self.beta or 0.0)

    def update(self, agent: Agent, step: Step) -> None:
        target = backup(step.reward, self.gamma, agent.v[step.next_state], agent.gain)
        change = agent.move(step.state, 0, target, self.alpha, agent.ratio(step))
        if self.averages_rewards:
            agent.move_gain(step.reward - agent.gain, self.reward_rate)
        else:
            agent.move_gain(change, self.eta)


class HLearning(Learner):
    """Learn a model, and in each visited state set H(s) = max (r̂ + Σ p̂·H) − ρ.

    Tadepalli and Ok (1998) average ρ over the greedy steps: `gain_rule="gated"`. That leaves the
    level of H free to drift. The default, "coupled", takes half steps and ties ρ to that level.
    """

    continuing, can_freeze = True, False
    gain_rule: GainRule = "coupled"

    def start(self, agent: Agent) -> None:
        self.model, self.lookahead = Model(agent), agent.q.copy()
        self.coupled, self.n_entries = self.gain_rule == "coupled", np.isfinite(agent.q).sum()

    def update(self, agent: Agent, step: Step) -> None:
        s, a, before = step.state, step.action, agent.best(step.state)
        self.model.add(agent, step)
        paid = 0.0
        for b in range(agent.q.shape[1]):
            if agent.q[s, b] > -math.inf:
                reward, following = self.model.predict(agent, s, b)
                self.lookahead[s, b] = backup(reward, 1.0, following)
                paid = reward if b == a else paid
        if not self.coupled and self.lookahead[s, a] == row_max(self.lookahead, s):
            e = td_error(paid, 1.0, agent.best(step.next_state), before, agent.gain)
            agent.move_gain(e, SAMPLE_MEAN)
        for b in range(agent.q.shape[1]):
            if agent.q[s, b] > -math.inf:
                agent.move(s, b, self.lookahead[s, b] - agent.gain, 0.5 if self.coupled else 1.0)
        if self.coupled:
            agent.move_gain(agent.best(s) - before, 1 / self.n_entries)


class AutoHLearning(Learner):
    """H-learning on action values, always greedy (Ok and Tadepalli 1996).

    While ρ is too high whatever has been tried loses value, and that drives exploration. So
    `initial_gain` must exceed the optimal gain. ρ's step size starts at `kappa`; κ ← κ/(1 + κ).
    """

    continuing, can_freeze, default_epsilon = True, False, 0.0
    initial_gain: float
    kappa: Annotated[float, partial(checks.number, low=1e-12, high=1)] = 0.01

    def start(self, agent: Agent) -> None:
        self.model, self.beta = Model(agent), decay(self.kappa, scale=1 / self.kappa)

    def update(self, agent: Agent, step: Step) -> None:
        s, a = step.state, step.action
        self.model.add(agent, step)
        reward, following = self.model.predict(agent, s, a)
        if agent.is_greedy(s, a):
            e = td_error(reward, 1.0, agent.best(step.next_state), agent.best(s), agent.gain)
            agent.move_gain(e, self.beta)
        agent.move(s, a, backup(reward, 1.0, following, agent.gain), 1.0)


def _entry(agent: Agent, reference: Any) -> tuple[int, int]:
    if np.shape(reference) != (2,):
        raise TypeError(f"reference must be a (state, action) pair, not {reference!r}")
    state = checks.integer("the reference state", reference[0], 0, len(agent.q) - 1)
    return state, checks.action("the reference action", reference[1], agent.q > -np.inf, state)
