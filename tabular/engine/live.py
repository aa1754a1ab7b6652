"""A live Gymnasium environment with discrete spaces."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from ..learners.agent import NOTHING, Step
from ..mdp.spaces import Numbering
from .loops import GOING, RESTARTED, TERMINATED, TRUNCATED, Limits, Loop

MAX_PAIRS = 100_000_000


class LiveEnvironment:
    """An environment that speaks in state and action numbers."""

    def __init__(self, env: Any, seed: int) -> None:
        if not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"expected an MDP, a Gymnasium environment or a shape (S, A), not {env!r}"
            )
        self.env, self.seed = env, seed
        self.seeded = False
        self.state = NOTHING  # where the environment is known to be
        self.left_as: list[Any] = []  # its `appearance` when we last paused
        self.states, self.actions = Numbering(env.observation_space), Numbering(env.action_space)
        self.shape = self.states.size, self.actions.size
        if math.prod(self.shape) > MAX_PAIRS:
            raise ValueError(
                f"a table for {env.observation_space} and {env.action_space} would have about "
                f"10^{math.log10(math.prod(self.shape)):.0f} entries; the limit is {MAX_PAIRS:,}"
            )

    def play(
        self,
        loop: Loop,
        act: Callable[[int], int],
        observe: Callable[[Step, int], bool],
        limits: Limits,
    ) -> None:
        """`Loop.simulate`, with this environment as the world."""
        agent = loop.agent
        while agent.steps < limits.steps and agent.episodes < limits.episodes:
            state = self.reset() if loop.state == NOTHING else self.state
            action = act(state) if loop.action == NOTHING else loop.action
            reward, next_state, terminated, truncated = self.step(action)
            ending = GOING
            if terminated and loop.continuing:
                next_state, ending = self.reset(), RESTARTED
            elif terminated or truncated or loop.episode_steps + 1 >= limits.episode_steps:
                ending, self.state = TERMINATED if terminated else TRUNCATED, NOTHING
            step = Step(state, action, reward, next_state, NOTHING, ending == TERMINATED, 0.0)
            if not observe(step, ending):
                break
        self.left_as = self.appearance()

    def is_at(self, state: int) -> bool:
        """Whether it is in this state, and nobody else has stepped or reset it since we paused."""
        return state == self.state and self.appearance() == self.left_as

    def appearance(self) -> list[Any]:
        """The random state, and the plain attributes of the environment and its wrappers."""
        layers: list[Any] = [self.env]
        while isinstance(layers[-1], gymnasium.Wrapper):
            layers.append(layers[-1].env)
        values = [value for layer in layers for value in vars(layer).values()]
        return [
            *(repr(x.bit_generator.state) for x in values if isinstance(x, np.random.Generator)),
            *(hash(x.tobytes()) for x in values if isinstance(x, np.ndarray)),
            *(repr(x) for x in values if isinstance(x, int | float | np.generic | str | tuple)),
            *((len(x), repr(x[-16:])) for x in values if isinstance(x, list)),  # a log can be long
        ]

    def reset(self) -> int:
        self.state = NOTHING
        observation, _ = self.env.reset(seed=None if self.seeded else self.seed)
        self.seeded, self.state = True, self.states.number(observation)
        return self.state

    def step(self, action: int) -> tuple[float, int, bool, bool]:
        """(reward, next state, terminated, truncated)."""
        self.state = NOTHING
        observation, reward, terminated, truncated, _ = self.env.step(self.actions.element(action))
        if not math.isfinite(reward):
            raise ValueError(f"the environment paid a reward of {reward}; it must be finite")
        next_state = self.states.number(observation)
        self.state = NOTHING if terminated or truncated else next_state
        return float(reward), next_state, bool(terminated), bool(truncated)
