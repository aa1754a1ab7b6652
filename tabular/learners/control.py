"""Learners of Q, discounted or episodic. They differ in B, the worth of the next state, and c."""

import numpy as np

from ..rules import backup, td_error
from .agent import Agent, Step
from .learner import Discounted, Target, Traced, Windowed
from .prediction import MonteCarlo


class QLearning(Discounted):
    """Q(s, a) += α·(r + γ·max Q(s′, ·) − Q(s, a))."""

    def update(self, agent: Agent, step: Step) -> None:
        following = 0.0 if step.terminated else agent.best(step.next_state)
        target = backup(step.reward, self.gamma, following)
        agent.move(step.state, step.action, target, self.alpha)


class Sarsa(Discounted):
    """B = Q(s′, a′), for the action that is then taken."""

    takes_next_action = True

    def update(self, agent: Agent, step: Step) -> None:
        following = 0.0 if step.terminated else agent.q[step.next_state, step.next_action]
        target = backup(step.reward, self.gamma, following)
        agent.move(step.state, step.action, target, self.alpha)


class ExpectedSarsa(Discounted):
    """B = Σ π(b|s′)·Q(s′, b), for any `target` policy π."""

    target: Target = "behaviour"

    def update(self, agent: Agent, step: Step) -> None:
        following = 0.0 if step.terminated else agent.mean(step.next_state)
        target = backup(step.reward, self.gamma, following)
        agent.move(step.state, step.action, target, self.alpha)


class DoubleQLearning(Discounted):
    """B = Q₂(s′, argmax Q₁(s′, ·)), the roles drawn at random. `run.q` is the mean of the two."""

    def start(self, agent: Agent) -> None:
        self.tables = np.stack([agent.q, agent.q])

    def update(self, agent: Agent, step: Step) -> None:
        s, a, side = step.state, step.action, int(agent.random() < 0.5)
        first, second, following = self.tables[side], self.tables[1 - side], 0.0
        if not step.terminated:
            following = second[step.next_state, agent.pick_best(first, step.next_state)]
        target = backup(step.reward, self.gamma, following)
        change = agent.step_size(s, a, self.alpha) * (target - first[s, a])
        first[s, a] += 0.0 if agent.frozen else change
        agent.add(s, a, change / 2, target)


class MonteCarloControl(MonteCarlo):
    """Q(s, a) += α·(G − Q(s, a)) once the episode is over; by default α gives the sample mean."""

    predicts, takes_next_action = False, True

    def update(self, agent: Agent, step: Step) -> None:
        self.episode.add(agent, step, step.action)


class NStepSarsa(Discounted, Windowed):
    """The target is n rewards and then Q of the action taken."""

    takes_next_action = True
    n: int | None = 4

    def update(self, agent: Agent, step: Step) -> None:
        self.window.append(agent, step)
        if self.window.is_full():
            self.update_oldest(agent)

    def update_oldest(self, agent: Agent) -> None:
        target = self.window.lambda_return(agent, self.gamma, from_taken=True)
        state, action, _ = self.window.pop_oldest()
        agent.move(state, action, target, self.alpha)


class SarsaLambda(Traced):
    """B = Q(s′, a′) and c = λ."""

    takes_next_action = True

    def update(self, agent: Agent, step: Step) -> None:
        s, a = step.state, step.action
        following = 0.0 if step.terminated else agent.q[step.next_state, step.next_action]
        delta = td_error(step.reward, self.gamma, following, agent.q[s, a])
        self.traces.carry(agent, s, a, delta, self.gamma * self.lam)
        self.traces.visit(agent, s, a, delta, self.alpha)


class ExpectedSarsaLambda(Traced):
    """B = Σ π·Q and c = λ. With no correction, it is safe only for a target near the behaviour."""

    target: Target = "behaviour"

    def update(self, agent: Agent, step: Step) -> None:
        s, a = step.state, step.action
        following = 0.0 if step.terminated else agent.mean(step.next_state)
        delta = td_error(step.reward, self.gamma, following, agent.q[s, a])
        self.traces.carry(agent, s, a, delta, self.gamma * self.lam)
        self.traces.visit(agent, s, a, delta, self.alpha)


class WatkinsQLambda(Traced):
    """B = max Q, and c = λ after a greedy action, else 0."""

    def update(self, agent: Agent, step: Step) -> None:
        s, a = step.state, step.action
        following = 0.0 if step.terminated else agent.best(step.next_state)
        delta = td_error(step.reward, self.gamma, following, agent.q[s, a])
        fade = self.gamma * self.lam if agent.is_greedy(s, a) else 0.0
        self.traces.carry(agent, s, a, delta, fade)
        self.traces.visit(agent, s, a, delta, self.alpha)


class PengQLambda(Traced):
    """B = max Q and c = λ. It learns the value of (1 − λ)·greedy + λ·behaviour."""

    def update(self, agent: Agent, step: Step) -> None:
        s, a = step.state, step.action
        following = 0.0 if step.terminated else agent.best(step.next_state)
        target = backup(step.reward, self.gamma, following)
        delta, e = target - agent.q[s, a], target - agent.best(s)
        self.traces.carry(agent, s, a, e, self.gamma * self.lam)
        self.traces.visit(agent, s, a, delta, self.alpha)


class Retrace(Traced):
    """B = Σ π·Q and c = λ·min(1, π/μ)."""

    target: Target = "greedy"

    def uses_ratio(self) -> bool:
        return True

    def update(self, agent: Agent, step: Step) -> None:
        s, a = step.state, step.action
        following = 0.0 if step.terminated else agent.mean(step.next_state)
        delta = td_error(step.reward, self.gamma, following, agent.q[s, a])
        fade = self.gamma * (self.lam * min(1.0, agent.ratio(step)))
        self.traces.carry(agent, s, a, delta, fade)
        self.traces.visit(agent, s, a, delta, self.alpha)


class TreeBackup(Traced):
    """B = Σ π·Q and c = λ·π, which needs no knowledge of the behaviour."""

    target: Target = "greedy"

    def update(self, agent: Agent, step: Step) -> None:
        s, a = step.state, step.action
        following = 0.0 if step.terminated else agent.mean(step.next_state)
        delta = td_error(step.reward, self.gamma, following, agent.q[s, a])
        fade = self.gamma * (self.lam * agent.probability(agent.target, s, a))
        self.traces.carry(agent, s, a, delta, fade)
        self.traces.visit(agent, s, a, delta, self.alpha)
