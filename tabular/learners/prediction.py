"""Learners of V, the value of a fixed policy. V(s) is the table's entry (s, 0).

Without a `target` that is the policy that acts. With one, each step is weighted by w = π/μ.
"""

import numpy as np
from numpy.typing import ArrayLike

from ..rules import backup, td_error
from ..schedules import SAMPLE_MEAN, Rate
from .agent import Agent, Step
from .learner import Discounted, Learner, Positive, Share, Traced, Windowed
from .memory import Episode


class Predictor(Learner):
    predicts = True
    target: ArrayLike | None = None


class MonteCarlo(Discounted):
    """V(s) += α·(G − V(s)) once the episode is over; by default α gives the sample mean.

    After a truncation G starts from V of the last state, and is no longer pure Monte Carlo.
    """

    predicts = True
    alpha: Rate = SAMPLE_MEAN
    first_visit: bool = True

    def start(self, agent: Agent) -> None:
        self.episode = Episode(agent)

    def update(self, agent: Agent, step: Step) -> None:
        self.episode.add(agent, step, 0)

    def finish(self, agent: Agent) -> None:
        sampled = self.episode.bootstrap(agent, self.takes_next_action)
        while self.episode.size:
            step = self.episode.pop_newest()
            sampled = backup(step.reward, self.gamma, sampled)
            if step.first or not self.first_visit:
                agent.move(step.state, step.action, sampled, self.alpha)


class OffPolicyMonteCarlo(Learner):
    """V = ΣWG / ΣW if `weighted`, else ΣWG / N, with W the product of π/μ to the episode's end."""

    predicts, bounded = True, False
    gamma: Share
    target: ArrayLike
    weighted: bool = True
    first_visit: bool = True

    def start(self, agent: Agent) -> None:
        self.episode, self.totals = Episode(agent), np.zeros(len(agent.v))

    def update(self, agent: Agent, step: Step) -> None:
        self.episode.add(agent, step, 0, agent.ratio(step))

    def finish(self, agent: Agent) -> None:
        sampled, importance = self.episode.bootstrap(agent, False), 1.0
        while self.episode.size:
            step = self.episode.pop_newest()
            sampled, importance = backup(step.reward, self.gamma, sampled), importance * step.w
            if self.first_visit and not step.first:
                continue
            if not self.weighted:
                agent.move(step.state, 0, importance * sampled, SAMPLE_MEAN)
            elif importance > 0:
                self.totals[step.state] += importance
                agent.move(step.state, 0, sampled, importance / self.totals[step.state])


class TD0(Predictor, Discounted):
    """V(s) += α·w·(r + γ·V(s′) − V(s))."""

    def update(self, agent: Agent, step: Step) -> None:
        following = 0.0 if step.terminated else agent.v[step.next_state]
        target = backup(step.reward, self.gamma, following)
        agent.move(step.state, 0, target, self.alpha, agent.ratio(step))


class NStepTD(Predictor, Discounted, Windowed):
    """The target is n rewards and then V, or fewer at the end of an episode."""

    n: int | None = 4

    def update(self, agent: Agent, step: Step) -> None:
        w = agent.ratio(step)
        self.window.append(agent, step, w, w)
        if self.window.is_full():
            self.update_oldest(agent)

    def update_oldest(self, agent: Agent) -> None:
        target = self.window.lambda_return(agent, self.gamma)
        state, _, w = self.window.pop_oldest()
        agent.move(state, 0, target, self.alpha, w)


class TruncatedTDLambda(NStepTD):
    """The target is the λ-return over a window of n steps; by default λⁿ is about 0.05."""

    lam: Share = 0.9
    n: int | None = None

    def update(self, agent: Agent, step: Step) -> None:
        w = agent.ratio(step)
        self.window.append(agent, step, self.lam * w, w)
        if self.window.is_full():
            self.update_oldest(agent)


class TDLambda(Predictor, Traced):
    """z ← w·(γλ·z + 1 at s); V += α·δ·z."""

    def update(self, agent: Agent, step: Step) -> None:
        following = 0.0 if step.terminated else agent.v[step.next_state]
        delta = td_error(step.reward, self.gamma, following, agent.v[step.state])
        w = agent.ratio(step)
        self.traces.carry(agent, step.state, 0, delta, self.gamma * (self.lam * w))
        self.traces.visit(agent, step.state, 0, delta, self.alpha, w)


class VTrace(Traced):
    """TD(λ) with w = min(clip, π/μ). It learns the value of the policy ∝ min(clip·μ, π)."""

    predicts = True
    target: ArrayLike
    lam: Share = 1.0
    clip: Positive = 1.0

    def update(self, agent: Agent, step: Step) -> None:
        following = 0.0 if step.terminated else agent.v[step.next_state]
        delta = td_error(step.reward, self.gamma, following, agent.v[step.state])
        w = min(self.clip, agent.ratio(step))
        self.traces.carry(agent, step.state, 0, delta, self.gamma * (self.lam * w))
        self.traces.visit(agent, step.state, 0, delta, self.alpha, w)
