"""A learner at work: on an MDP, in a live environment, or fed one transition at a time."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from .. import checks
from ..checks import Floats, Ints
from ..learners.agent import NOTHING, Agent, Step
from ..learners.learner import Learner
from ..learners.memory import Episode, Records
from ..mdp.process import MDP
from ..schedules import Rate
from .assembly import Options, assemble
from .learnable import check_can_act, check_episodes_end
from .linking import entry_point, link
from .loops import GOING, TERMINATED, TRUNCATED, Limits, Loop, World
from .recording import RecordingAgent, Updates
from .structs import shared

if TYPE_CHECKING:
    from .live import LiveEnvironment

NEVER = 2**62
SLICE_SECONDS = 0.02  # compiled code returns about this often, so that Ctrl-C is heard

_worlds: WeakKeyDictionary[MDP, World] = WeakKeyDictionary()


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
    temperature  or explore by softmax
    policy       or act by this table: actions [S] or probabilities [S, A]
    initial      the first estimates: a number, q [S, A] (-inf bars an action) or v [S]
    time_limit   truncate episodes at this many steps
    frozen       keep the estimates as they are, and add up the updates in `changes` instead
    debug        run as plain Python, which a debugger can step through; the numbers are the same
    record       the same, and keep every change of the table in `updates`
    """

    def __init__(
        self,
        env: Any,
        learner: Learner,
        *,
        epsilon: Rate | None = None,
        temperature: Rate | None = None,
        policy: ArrayLike | None = None,
        initial: ArrayLike = 0.0,
        time_limit: int | None = None,
        frozen: bool = False,
        debug: bool = False,
        record: bool = False,
        seed: int | None = None,
    ) -> None:
        if not isinstance(learner, Learner):
            raise TypeError(f"expected a learner, such as QLearning(gamma=0.99), not {learner!r}")
        if type(learner).update is Learner.update:
            raise TypeError(f"{type(learner).__name__} needs a method update(self, agent, step)")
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
            from . import live

            self._live = live.LiveEnvironment(env, int(env_seed))
            allowed = np.ones(self._live.shape, bool)
        terminal = env.terminal if isinstance(env, MDP) else np.zeros(len(allowed), bool)
        options = Options(epsilon, temperature, policy, initial, bool(frozen), record, own_seed)
        self._loop, self._started = assemble(learner, allowed, terminal, options)
        self._debug = debug or record
        if not self._debug:
            self._loop, self._started = shared(self._loop), shared(self._started)
        self._agent = self._loop.agent
        self._linked: Any = None
        self._is_users = False
        self._memories = [x for x in vars(self._started).values() if isinstance(x, Records)]
        self._allowed = allowed & (self._agent.q > -np.inf)
        self._time_limit = _limit("time_limit", time_limit, 1)
        self._checkpoints: list[tuple[int, float, float, Any]] = []
        self._can_act, self._episodes_end = False, time_limit is not None  # as far as checked

    # What has been learned. Each is a copy.

    @property
    def q(self) -> Floats:
        """[S, A] action values; -inf where an action is not allowed."""
        if self.learner.predicts:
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
        return float(self._agent.gain) if self.learner.continuing else None

    @property
    def changes(self) -> Floats:
        """The sum of a frozen run's updates, shaped like `q` or `v`."""
        if not self._agent.frozen:
            raise AttributeError("only a run with frozen=True keeps its changes apart")
        changes = self._agent.written.copy()
        return changes[:, 0] if self.learner.predicts else changes

    @property
    def updates(self) -> Updates:
        """Every change of the table, as (step, state, action, target, error, before, after)."""
        if not isinstance(self._agent, RecordingAgent):
            raise AttributeError("only a run with record=True keeps its updates")
        blank: dict[str, Any] = {"action": None} if self.learner.predicts else {}
        return Updates(update._replace(**blank) for update in self._agent.updates)

    @property
    def visits(self) -> Ints:
        """[S, A] how often each action was taken."""
        return self._agent.visits.copy()

    @property
    def steps(self) -> int:
        return self._agent.steps

    @property
    def episodes(self) -> int:
        return self._agent.episodes

    @property
    def returns(self) -> Floats:
        """[episodes] the undiscounted reward of each finished episode."""
        return self._loop.log.records["reward"][: self.episodes].copy()

    @property
    def lengths(self) -> Ints:
        """[episodes] the steps of each finished episode."""
        return self._loop.log.records["steps"][: self.episodes].copy()

    @property
    def curve(self) -> Curve:
        steps, totals, gains, measured = ([row[k] for row in self._checkpoints] for k in range(4))
        reward = np.diff(totals, prepend=0) / np.diff(steps, prepend=0)
        return Curve(np.array(steps, np.int64), reward, np.array(gains), _stacked(measured))

    def __repr__(self) -> str:
        return (
            f"<Run of {type(self.learner).__name__}: {self.steps} steps, {self.episodes} episodes>"
        )

    def __copy__(self) -> "Run":
        """A run is nothing but its state, so a copy that shared any would change the original."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_linked": None}  # its addresses are this run's, in this process

    # One transition at a time

    def act(self, state: int) -> int:
        """Draw an action from the behaviour policy."""
        self._require_behaviour()
        self._prepare()
        return int(self._kernel(Agent.act)(self._agent, self._state("state", state)))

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
        loop, learner, name = self._loop, self.learner, type(self.learner).__name__
        state, next_state = self._state("state", state), self._state("next_state", next_state)
        action, reward = self._action("action", state, action), checks.number("reward", reward)
        if type(learner).finish is not Learner.finish and loop.state not in (NOTHING, state):
            raise ValueError(
                f"the last step led to state {loop.state}, not {state}; end an episode "
                "with terminated, truncated or flush() before starting another"
            )
        if terminated and learner.continuing:
            raise ValueError(
                f"{name} is for tasks that never end: in place of terminated, give the state that "
                "the task restarts in as next_state"
            )
        following = NOTHING
        if learner.takes_next_action and not terminated:
            if next_action is None:
                raise ValueError(f"{name} needs next_action, the action taken in next_state")
            following = self._action("next_action", next_state, next_action)
        chance = self._chance(state, action, probability)
        step = Step(state, action, reward, next_state, following, bool(terminated), chance)
        ending = TERMINATED if terminated else TRUNCATED if truncated else GOING
        self._prepare()
        if not self._with_learner(Loop.observe)(step, ending):
            self._prepare()

    def flush(self) -> None:
        """Truncate the episode in progress, so that steps still waiting in a window are learned."""
        if self._loop.state != NOTHING:
            self._prepare()
            self._with_learner(Loop.end_episode)(TRUNCATED)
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
                totals = self._loop.total_reward, self._agent.gain
                self._checkpoints.append((checkpoint, *totals, measure(self) if measure else None))
            yield

    def _driver(self, counts_episodes: bool) -> Callable[[Limits], None]:
        """The function that learns until a limit, or until it needs `_prepare`."""
        self._require_behaviour()
        if self._live is not None:
            return partial(self._play, self._live)
        if self._mdp is None:
            raise ValueError("this run has no environment; feed it with observe()")
        waits = counts_episodes or any(isinstance(each, Episode) for each in self._memories)
        if waits and not self._episodes_end:
            check_episodes_end(self._agent, self._mdp)
            self._episodes_end = True
        if self._mdp not in _worlds:
            _worlds[self._mdp] = shared(World(self._mdp))
        return partial(self._with_learner(Loop.simulate), _worlds[self._mdp])

    def _play(self, live: "LiveEnvironment", limits: Limits) -> None:
        if not live.is_at(self._loop.state):  # interrupted, fed by hand, or used by someone else
            self.flush()
        act = partial(self._kernel(Agent.act), self._agent)
        live.play(self._loop, act, self._with_learner(Loop.observe), limits)

    def _kernel(self, method: Callable[..., Any], variant: str = "") -> Callable[..., Any]:
        # Random numbers wrap round by design, and `_prepare` reports a value that overflows.
        return np.errstate(over="ignore")(method) if self._debug else entry_point(method, variant)

    def _with_learner(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A method of the loop, bound to the learner as its code stands now."""
        if not self._debug and (self._linked is None or self._is_users):
            self._linked, self._is_users = link(self._started, self._agent)
        learner = self._started if self._debug else self._linked
        return partial(self._kernel(method, type(learner).__name__), self._loop, learner)

    def _prepare(self) -> None:
        """Make sure that compiled code, which checks no bounds, can take one more step."""
        if self._loop.diverged():
            raise DivergenceError(
                f"{type(self.learner).__name__} diverged: a value reached "
                f"{self._agent.largest_value:.3g} by step {self.steps}. Lower its step sizes"
            )
        if self._agent.needs_room:
            for records in (self._loop.log, *self._memories):
                if records.is_crowded():
                    records.grow()
            self._agent.needs_room = False

    def _require_behaviour(self) -> None:
        if not self._can_act:
            check_can_act(self.learner, self._agent, self._mdp)
            self._can_act = True

    def _state(self, name: str, state: int) -> int:
        return checks.integer(name, state, 0, len(self._allowed) - 1)

    def _action(self, name: str, state: int, action: int) -> int:
        return checks.action(name, action, self._allowed, state)

    def _chance(self, state: int, action: int, given: float | None) -> float:
        """`Step.probability`, once it is sure that the learner can divide by μ(action | state)."""
        agent, needed = self._agent, self.learner.uses_ratio()
        if given is None and needed:
            if self.learner.predicts and not len(agent.behaviour.table):
                raise ValueError("importance weights need probability=, or a run with policy=")
            given = agent.probability(agent.behaviour, state, action)
        chance = 0.0 if given is None else checks.number("probability", given, 0, 1)
        if needed and chance == 0:
            raise ValueError(f"the behaviour policy never takes action {action} in state {state}")
        return chance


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
