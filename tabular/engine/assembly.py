"""From a learner and a run's options to what the loop works on, with every option checked."""

import copy
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from .. import checks
from ..checks import Bools, Floats
from ..learners.agent import Agent, Policy
from ..learners.learner import Learner, Target
from ..policies import as_probabilities
from ..schedules import Rate, Schedule, as_schedule
from .loops import Loop
from .recording import RecordingAgent


@dataclass
class Options:
    """Those of `Run` that shape its agent."""

    epsilon: Rate | None
    temperature: Rate | None
    policy: ArrayLike | None
    initial: ArrayLike
    frozen: bool
    record: bool
    seed: np.uint64


def assemble(
    learner: Learner, allowed: Bools, terminal: Bools, options: Options
) -> tuple[Loop, Learner]:
    """The loop with its agent, and the run's own copy of the learner, started."""
    predicts, initial = learner.predicts, options.initial
    q = _state_values(initial, len(allowed)) if predicts else _action_values(initial, allowed)
    q[terminal[:, None] & (q > -np.inf)] = 0
    if not predicts:
        allowed = q > -np.inf
    if options.frozen and not learner.can_freeze:
        raise ValueError("frozen=True needs updates that add up; this learner sets entries instead")
    behaviour = _behaviour(learner, allowed, options)
    target = _target(getattr(learner, "target", None), behaviour, allowed, predicts)
    kind = RecordingAgent if options.record else Agent
    agent = kind(q, allowed.shape[1], behaviour, target, options.frozen, options.seed)
    agent.gain = float(getattr(learner, "initial_gain", 0))

    started = copy.deepcopy(learner)
    # The target is now the agent's. Left here, each kind of target would be compiled separately.
    vars(started).update(learner.parameters(), target=None, _in_run=True)
    started.start(agent)
    agent.gain = checks.number("the initial gain", agent.gain)
    gamma = checks.number("gamma", getattr(learner, "gamma", 1), 0, 1)
    horizon = math.inf if gamma == 1 else 1 / (1 - gamma)
    return Loop(agent, learner, horizon if learner.bounded and not agent.frozen else -1.0), started


def _state_values(initial: ArrayLike, n_states: int) -> Floats:
    values = np.full(n_states, initial) if np.ndim(initial) == 0 else initial
    return checks.finite("initial", values, (n_states,)).reshape(n_states, 1)


def _action_values(initial: ArrayLike, allowed: Bools) -> Floats:
    values = np.full(allowed.shape, initial) if np.ndim(initial) == 0 else np.asarray(initial)
    barred = values == -np.inf
    q = checks.finite("initial", np.where(barred, 0, values), allowed.shape)
    q[barred | ~allowed] = -np.inf
    if (bad := (q == -np.inf).all(1)).any():
        raise ValueError(f"{checks.first('initial', bad)} is -inf for every action")
    return q


def _behaviour(learner: Learner, allowed: Bools, options: Options) -> Policy:
    epsilon, temperature, policy = options.epsilon, options.temperature, options.policy
    if epsilon is not None and temperature is not None:
        raise ValueError("epsilon and temperature are two ways to explore; give only one")
    explores = epsilon is not None or temperature is not None
    if explores and (policy is not None or learner.predicts):
        name = "temperature" if epsilon is None else "epsilon"
        raise ValueError(f"{name} explores around action values; with policy= it has no effect")
    if policy is None and learner.predicts and allowed.shape[1] == 1:
        policy = allowed
    if policy is not None:
        return _fixed("policy", policy, allowed)
    if temperature is not None:
        row = np.zeros((1, allowed.shape[1]))
        return Policy(row, as_schedule("temperature", temperature, math.inf), softmax=True)
    return _epsilon_greedy("epsilon", learner.default_epsilon if epsilon is None else epsilon)


def _target(
    target: Target | None, behaviour: Policy, allowed: Bools, predicts: bool
) -> Policy | None:
    if target is None:
        return None
    if isinstance(target, str):
        if checks.choice("target", target, ("behaviour", "greedy")) == "behaviour":
            return behaviour
        target = 0.0
    if predicts or not (isinstance(target, Schedule) or np.ndim(target) == 0):
        return _fixed("target", target, allowed)
    return _epsilon_greedy("target", target)  # type: ignore[arg-type]


def _epsilon_greedy(name: str, epsilon: Rate) -> Policy:
    return Policy(np.empty((0, 0)), as_schedule(name, epsilon))


def _fixed(name: str, policy: ArrayLike, allowed: Bools) -> Policy:
    return Policy(as_probabilities(name, policy, allowed), as_schedule(name, 0.0))
