"""A learner at work: on an MDP, in a live environment, or fed one transition at a time."""

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import checks
from .agent import NOTHING, Step, Trace, Value, diverged, has_room, probability
from .assembly import assemble
from .checks import Floats, Ints
from .learnable import check_can_act, check_episodes_end
from .learners.recipe import Learner
from .loops import GOING, TERMINATED, TRUNCATED, Limits, World, kernels
from .mdp.process import MDP
from .schedules import Rate
from .updates import MONTE_CARLO

if TYPE_CHECKING:
    from .gym import LiveEnvironment

NEVER = 2**62
MAX_EPISODE_STEPS = 2**24  # for Monte Carlo, which keeps them all: 1 GiB
SLICE_SECONDS = 0.02  # compiled code returns about this often, so that Ctrl-C is heard


class DivergenceError(ArithmeticError):
    """A table grew far beyond anything that the rewards could add up to."""


class Curve(NamedTuple):
    """One entry for each checkpoint of `learn(every=...)`."""

    steps: Ints
    reward: Floats  # the mean reward a step since the checkpoint before
    gain: Floats  # the learner's ρ
    measured: np.ndarray  # what `measure` returned: stacked, or as objects if the shapes differ


class Run:
    """The tables, counters and random state of one learner on one task.

    env          an `MDP`, a Gymnasium environment, or just (S, A) for a run that is fed by hand
    epsilon      explore ε-greedily: a number or a schedule; 0.1 for most learners
    policy       or act by this table: actions [S] or probabilities [S, A]
    initial      the first estimates: a number, q [S, A] (-inf bars an action) or v [S]
    time_limit   truncate episodes at this many steps
    frozen       keep the estimates as they are, and add up the updates in `changes` instead
    """

    def __init__(
        self,
        env: Any,
        learner: Learner,
        *,
        epsilon: Rate | None = None,
        policy: ArrayLike | None = None,
        initial: ArrayLike = 0.0,
        time_limit: int | None = None,
        frozen: bool = False,
        seed: int | None = None,
    ) -> None:
        if not isinstance(learner, Learner):
            raise TypeError(f"expected a learner, such as QLearning(gamma=0.99), not {learner!r}")
        self.learner = learner
        seed = None if seed is None else checks.integer("seed", seed)
        own_seed, env_seed = np.random.SeedSequence(seed).generate_state(2, np.uint64)
        self._mdp = env if isinstance(env, MDP) else None
        self._live: LiveEnvironment | None = None
        if isinstance(env, MDP):
            allowed = env.allowed
        elif isinstance(env, tuple | list) and len(env) == 2:
            n_states, n_actions = env
            shape = checks.integer("S", n_states, 1), checks.integer("A", n_actions, 1)
            allowed = np.ones(shape, bool)
        else:
            from . import gym

            self._live = gym.LiveEnvironment(env, int(env_seed))
            allowed = np.ones(self._live.shape, bool)
        terminal = env.terminal if isinstance(env, MDP) else np.zeros(len(allowed), bool)
        recipe = learner.recipe()
        self._mechanism = recipe.mechanism
        self._agent = assemble(
            recipe, allowed, terminal, epsilon, policy, initial, frozen, own_seed
        )
        self._allowed = allowed & (self._agent.q > -np.inf)
        self._time_limit = _limit("time_limit", time_limit, 1)
        self._checkpoints: list[tuple[int, float, float, Any]] = []
        self._can_act, self._episodes_end = False, time_limit is not None  # as far as checked

    # What has been learned. Each is a copy.

    @property
    def q(self) -> Floats:
        """[S, A] action values; -inf where an action is not allowed."""
        if self._agent.settings.value == Value.STATE:
            raise AttributeError(f"{type(self.learner).__name__} learns state values: read run.v")
        return self._agent.q.copy()

    @property
    def v(self) -> Floats:
        """[S] state values, or the largest action value of each state."""
        return self._agent.q.max(1)

    @property
    def policy(self) -> Ints:
        """[S] a greedy action; `epsilon_greedy(run.q)` splits ties instead."""
        return self.q.argmax(1)

    @property
    def gain(self) -> float | None:
        """ρ, or None for a learner that has none."""
        return float(self._agent.now["gain"]) if self._agent.settings.continuing else None

    @property
    def changes(self) -> Floats:
        """The sum of a frozen run's updates, shaped like `q` or `v`."""
        if not self._agent.settings.frozen:
            raise AttributeError("only a run with frozen=True keeps its changes apart")
        changes = self._agent.written.copy()
        return changes[:, 0] if self._agent.settings.value == Value.STATE else changes

    @property
    def visits(self) -> Ints:
        """[S, A] how often each action was taken."""
        return self._agent.visits.copy()

    @property
    def steps(self) -> int:
        return int(self._agent.now["steps"])

    @property
    def episodes(self) -> int:
        return int(self._agent.now["episodes"])

    @property
    def returns(self) -> Floats:
        """[episodes] the undiscounted reward of each finished episode."""
        return self._agent.episodes["reward"][: self.episodes].copy()

    @property
    def lengths(self) -> Ints:
        """[episodes] the steps of each finished episode."""
        return self._agent.episodes["steps"][: self.episodes].copy()

    @property
    def curve(self) -> Curve:
        steps, totals, gains, measured = ([row[k] for row in self._checkpoints] for k in range(4))
        reward = np.diff(totals, prepend=0) / np.diff(steps, prepend=0)
        return Curve(np.array(steps, np.int64), reward, np.array(gains), _stacked(measured))

    def __repr__(self) -> str:
        return (
            f"<Run of {type(self.learner).__name__}: {self.steps} steps, {self.episodes} episodes>"
        )

    # One transition at a time

    def act(self, state: int) -> int:
        """Draw an action from the behaviour policy."""
        self._require_behaviour()
        self._prepare()
        return kernels(self._mechanism).act(self._agent, self._state("state", state))

    def observe(
        self,
        state: int,
        action: int,
        reward: float,
        next_state: int,
        terminated: bool = False,
        truncated: bool = False,
        *,
        next_action: int | None = None,
        probability: float | None = None,
    ) -> None:
        """Learn from one transition. Either flag ends the episode; termination wins over the other.

        next_action   what is then taken in `next_state`; the SARSA family needs it, even at a cut
        probability   μ(action | state), for importance weights; by default the run's own policy's
        """
        agent, name = self._agent, type(self.learner).__name__
        state, next_state = self._state("state", state), self._state("next_state", next_state)
        action, reward = self._action("action", state, action), checks.number("reward", reward)
        if self._mechanism.spans_steps and agent.now["state"] not in (NOTHING, state):
            raise ValueError(
                f"the last step led to state {agent.now['state']}, not {state}; end an episode "
                "with terminated, truncated or flush() before starting another"
            )
        if terminated and agent.settings.continuing:
            raise ValueError(
                f"{name} is for tasks that never end: in place of terminated, give the state that "
                "the task restarts in as next_state"
            )
        following = NOTHING
        if agent.settings.value == Value.TAKEN and not terminated:
            if next_action is None:
                raise ValueError(f"{name} needs next_action, the action taken in next_state")
            following = self._action("next_action", next_state, next_action)
        chance = self._chance(state, action, probability)
        step = Step(state, action, reward, next_state, following, bool(terminated), chance)
        ending = TERMINATED if terminated else TRUNCATED if truncated else GOING
        self._prepare()
        if not kernels(self._mechanism).observe(self._agent, step, ending):
            self._prepare()

    def flush(self) -> None:
        """Truncate the episode in progress, so that steps still waiting in a window are learned."""
        if self._agent.now["state"] != NOTHING:
            self._prepare()
            kernels(self._mechanism).cut(self._agent)
            self._prepare()

    # Many

    def learn(
        self,
        steps: int | None = None,
        *,
        episodes: int | None = None,
        every: int | None = None,
        measure: Callable[["Run"], Any] | None = None,
    ) -> "Run":
        """Go on for this many more steps or episodes, whichever comes first.

        Two calls give exactly what one longer call would. At each multiple of `every` steps the
        run adds a checkpoint to `curve`, with what `measure(run)` returns.
        """
        for _ in self._slices(steps, episodes, every, measure):
            pass
        return self

    def _slices(
        self,
        steps: int | None,
        episodes: int | None,
        every: int | None,
        measure: Callable[["Run"], Any] | None,
    ) -> Iterator[None]:
        """`learn`, pausing every few hundredths of a second."""
        last_step = self.steps + _limit("steps", steps)
        last_episode = self.episodes + _limit("episodes", episodes)
        interval = _limit("every", every, 1)
        if steps is None and episodes is None:
            raise ValueError("say how long to learn: steps= or episodes=")
        if measure is not None and every is None:
            raise ValueError("measure= needs every=, the number of steps between measurements")
        advance = self._driver(counts_episodes=steps is None)

        size = 1024
        while self.steps < last_step and self.episodes < last_episode:
            checkpoint = (self.steps // interval + 1) * interval
            began, first = time.perf_counter(), self.steps
            self._prepare()
            advance(
                Limits(min(first + size, checkpoint, last_step), last_episode, self._time_limit)
            )
            pace = (self.steps - first) / (time.perf_counter() - began + 1e-9)
            size = max(1, min(8 * size, int(pace * SLICE_SECONDS)))
            self._prepare()
            if self.steps == checkpoint:
                now, measured = self._agent.now, measure(self) if measure else None
                self._checkpoints.append((checkpoint, now["total_reward"], now["gain"], measured))
            yield

    def _driver(self, counts_episodes: bool) -> Callable[[Limits], None]:
        """The function that learns until a limit, or until it needs `_prepare`."""
        self._require_behaviour()
        if self._live is not None:
            return self._play
        if self._mdp is None:
            raise ValueError("this run has no environment; feed it with observe()")
        if not self._episodes_end and (counts_episodes or self._mechanism == MONTE_CARLO):
            check_episodes_end(self._agent, self._mdp)
            self._episodes_end = True
        simulate, world = kernels(self._mechanism).simulate, World.of(self._mdp)
        return lambda limits: simulate(self._agent, world, limits)

    def _play(self, limits: Limits) -> None:
        assert self._live is not None
        if self._agent.now["state"] != self._live.state:  # interrupted in a step, or fed by hand
            self.flush()
        self._live.play(self._agent, kernels(self._mechanism), limits)

    def _prepare(self) -> None:
        """Make sure that compiled code, which checks no bounds, can take one more step."""
        agent = self._agent
        if diverged(agent):
            raise DivergenceError(
                f"{type(self.learner).__name__} diverged: a value reached "
                f"{agent.now['largest_value']:.3g} by step {self.steps}. Lower its step sizes"
            )
        if not has_room(agent):
            if self._mechanism == MONTE_CARLO and agent.now["remembered"] >= MAX_EPISODE_STEPS:
                raise RuntimeError(
                    f"an episode has lasted {MAX_EPISODE_STEPS:,} steps, and Monte Carlo learns "
                    "only when it ends; set time_limit"
                )
            self._agent = agent._replace(
                memory=_with_room(agent.memory, agent.now["remembered"]),
                episodes=_with_room(agent.episodes, agent.now["episodes"]),
            )

    def _require_behaviour(self) -> None:
        if not self._can_act:
            check_can_act(self._agent, self._mdp)
            self._can_act = True

    def _state(self, name: str, state: int) -> int:
        return checks.integer(name, state, 0, len(self._allowed) - 1)

    def _action(self, name: str, state: int, action: int) -> int:
        action = checks.integer(name, action, 0, self._allowed.shape[1] - 1)
        if not self._allowed[state, action]:
            raise ValueError(f"{name} {action} is not allowed in state {state}")
        return action

    def _chance(self, state: int, action: int, given: float | None) -> float:
        """μ(action | state), if the learner needs it."""
        agent = self._agent
        if agent.settings.trace != Trace.RATIO:
            return 0.0
        if given is None:
            if agent.settings.value == Value.STATE and not len(agent.behaviour.table):
                raise ValueError("importance weights need probability=, or a run with policy=")
            given = probability(agent, agent.behaviour, state, action)
        if checks.number("probability", given, 0, 1) == 0:
            raise ValueError(f"the behaviour policy never takes action {action} in state {state}")
        return float(given)


def _limit(name: str, count: float | None, least: int = 0) -> int:
    if count is None:
        return NEVER
    whole = int(count) if isinstance(count, float) and count.is_integer() else count  # 1e6
    return min(checks.integer(name, whole, least), NEVER)


def _stacked(items: list[Any]) -> np.ndarray:
    try:
        return np.array(items)
    except ValueError:
        return np.fromiter(items, object)


def _with_room(records: np.ndarray, used: int) -> np.ndarray:
    if used < len(records):
        return records
    larger = np.zeros(4 * len(records), records.dtype)  # pages cost nothing until they are used
    larger.view(np.uint8)[: records.nbytes] = records.view(np.uint8)  # records copy field by field
    return larger
