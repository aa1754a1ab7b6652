"""The compiled entry points: one step of learning, and many on a simulated MDP."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from .agent import (
    NOTHING,
    Agent,
    Gain,
    Step,
    Trace,
    Value,
    act,
    diverged,
    has_room,
    index,
    probability,
    random,
)
from .checks import Floats, Ints
from .jit import entry_point, inlined, specialised
from .mdp.process import MDP
from .schedules import is_constant
from .updates import Mechanism

# How a step left its episode. A continuing task goes on from the start, so it has RESTARTED.
GOING, TERMINATED, TRUNCATED, RESTARTED = range(4)


class World(NamedTuple):
    """An MDP, ready to sample: pair i has the transitions from `first[i]` to `first[i + 1]`."""

    transitions: np.ndarray
    first: Ints
    cumulative: Floats  # of the probabilities, within each pair
    start_states: Ints
    start_cumulative: Floats

    @classmethod
    def of(cls, mdp: MDP) -> "World":
        if mdp not in _worlds:
            _worlds[mdp] = cls._build(mdp)
        return _worlds[mdp]

    @classmethod
    def _build(cls, mdp: MDP) -> "World":
        first = np.append(0, np.bincount(mdp.pairs, minlength=mdp.allowed.size).cumsum())
        # Each pair sums to 1. Taking that off as the pair ends keeps the running sum small.
        closes = np.append(mdp.pairs[1:] != mdp.pairs[:-1], True)
        cumulative = (mdp.transitions["probability"] - closes).cumsum() + closes
        starts = np.flatnonzero(mdp.start)
        transitions = np.ascontiguousarray(mdp.transitions).view()
        transitions.flags.writeable = False  # as after unpickling too, or Numba compiles again
        return cls(transitions, first, cumulative, starts, mdp.start[starts].cumsum())


_worlds: WeakKeyDictionary[MDP, World] = WeakKeyDictionary()


@inlined
def draw(agent: Agent, cumulative: Floats, low: int, high: int) -> int:
    """An index in [low, high), by bisection."""
    if high - low > 1:
        luck = random(agent)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if luck < cumulative[index(middle - 1)] else (middle, high)
    return index(low)


@inlined
def restart(agent: Agent, world: World) -> int:
    return world.start_states[draw(agent, world.start_cumulative, 0, len(world.start_states))]


@inlined
def sample(agent: Agent, world: World, state: int, action: int) -> tuple[float, int, bool]:
    """(reward, next state, terminated)."""
    pair = index(state * agent.visits.shape[1] + action)
    drawn = draw(agent, world.cumulative, world.first[pair], world.first[index(pair + 1)])
    outcome = world.transitions[drawn]
    reward = outcome.reward
    if outcome.reward_std > 0:  # Box–Muller
        radius = math.sqrt(-2 * math.log(1 - random(agent)))
        reward += outcome.reward_std * radius * math.cos(math.tau * random(agent))
    return reward, outcome.next_state, outcome.terminated


@inlined
def complete(agent: Agent, step: Step) -> Step:
    """Fill in the next action and the behaviour's probability, for learners that need them."""
    state, action, reward, next_state, next_action, terminated, chance = step
    if agent.settings.trace == Trace.RATIO and chance == 0:
        chance = probability(agent, agent.behaviour, state, action)
    if agent.settings.value == Value.TAKEN and next_action == NOTHING and not terminated:
        next_action = act(agent, next_state)
    return Step(state, action, reward, next_state, next_action, terminated, chance)


@inlined
def record(agent: Agent, step: Step) -> None:
    now = agent.now
    agent.visits[step.state, step.action] += 1
    now["state"], now["action"] = step.next_state, step.next_action
    now["steps"] += 1
    now["episode_steps"] += 1
    now["episode_reward"] += step.reward
    now["total_reward"] += step.reward
    now["largest_input"] = max(now["largest_input"], abs(step.reward))


@inlined
def close_episode(agent: Agent, ending: int) -> None:
    now, episode = agent.now, agent.episodes[agent.now["episodes"]]
    episode.reward, episode.steps = now["episode_reward"], now["episode_steps"]
    now["episode_reward"], now["episode_steps"] = 0.0, 0
    now["episodes"] += 1
    if ending != RESTARTED:
        now["state"] = now["action"] = NOTHING


@inlined
def learn_from(agent: Agent, step: Step, ending: int, update: Callable, finish: Callable) -> None:
    """What every step goes through, whether simulated, live or fed by hand."""
    step = complete(agent, step)
    update(agent, step)
    record(agent, step)
    if ending in (TERMINATED, TRUNCATED):
        finish(agent)
    if ending != GOING:
        close_episode(agent, ending)


@inlined
def interact(agent: Agent, world: World, time_limit: int) -> tuple[Step, int]:
    """Act once in the world: the step, and how it left its episode."""
    now = agent.now
    state = index(restart(agent, world) if now["state"] == NOTHING else now["state"])
    action = index(act(agent, state) if now["action"] == NOTHING else now["action"])
    reward, next_state, terminated = sample(agent, world, state, action)
    ending = TRUNCATED if now["episode_steps"] + 1 >= time_limit else GOING
    if terminated and agent.settings.continuing:
        next_state, ending = restart(agent, world), RESTARTED
    elif terminated:
        ending = TERMINATED
    step = Step(state, action, reward, index(next_state), NOTHING, ending == TERMINATED, 0.0)
    return step, ending


class Limits(NamedTuple):
    steps: int  # of the run so far
    episodes: int
    episode_steps: int


@inlined
def play(agent: Agent, world: World, limits: Limits, update: Callable, finish: Callable) -> None:
    """Learn until a limit, or until the agent needs attention."""
    now = agent.now
    while now["steps"] < limits.steps and now["episodes"] < limits.episodes:
        if diverged(agent) or not has_room(agent):
            return
        step, ending = interact(agent, world, limits.episode_steps)
        learn_from(agent, step, ending, update, finish)


@inlined
def is_plain(agent: Agent) -> bool:
    """The commonest settings: ε-greedy towards max Q, at constant rates, with no gain."""
    settings, behaviour = agent.settings, agent.behaviour
    return (
        settings.value == Value.MAX
        and settings.trace != Trace.RATIO
        and settings.gain == Gain.NONE
        and not settings.continuing
        and is_constant(settings.alpha)
        and is_constant(behaviour.epsilon)
        and len(behaviour.table) == 0
    )


class Kernels(NamedTuple):
    act: Callable[[Agent, int], int]
    observe: Callable[[Agent, Step, int], bool]  # true if it can take another step
    cut: Callable[[Agent], None]
    simulate: Callable[[Agent, World, Limits], None]


@cache
def kernels(mechanism: Mechanism) -> Kernels:
    """A mechanism's entry points. Each compiles on its first call, and is then read from disk.

    They close over plain functions, named at the top level of a module. Compiled functions, or
    nested ones, would miss Numba's disk cache in every new process.
    """
    update, finish = mechanism.update, mechanism.finish

    def draw_action(agent: Agent, state: int) -> int:
        return act(agent, state)

    def observe(agent: Agent, step: Step, ending: int) -> bool:
        learn_from(agent, step, ending, update, finish)
        return has_room(agent) and not diverged(agent)

    def cut(agent: Agent) -> None:
        finish(agent)
        if agent.now["episode_steps"]:  # none, just after a continuing task has restarted
            close_episode(agent, TRUNCATED)
        agent.now["state"] = agent.now["action"] = NOTHING

    def simulate(agent: Agent, world: World, limits: Limits) -> None:
        if is_plain(agent):  # the same loop, from which the compiler can now drop those tests
            play(agent, world, limits, update, finish)
        else:
            play(agent, world, limits, update, finish)

    entry_points: list[Any] = [draw_action, observe, cut, simulate]
    return Kernels(*(_typed_once(specialised(each, update.__name__)) for each in entry_points))


def _typed_once(kernel: Any) -> Callable[..., Any]:
    """Finding an agent's types takes longer than a step, and a mechanism's agents share them."""
    entry = None

    def call(*arguments: Any) -> Any:
        nonlocal entry
        entry = entry or entry_point(kernel, *arguments)
        return entry(*arguments)

    return call
