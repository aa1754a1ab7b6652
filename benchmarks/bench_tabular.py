"""Tabular learning and solving: against the loops that people write, and at growing sizes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import rlax

import tabular as tb
from benchmarks.timing import duration, print_table, race

GAMMA, ALPHA, EPSILON = 0.99, 0.1, 0.1
CLIFF = tb.MDP.from_gymnasium(gym.make("CliffWalking-v1"))
START = 36
Q_LEARNING = tb.QLearning(gamma=GAMMA, alpha=ALPHA)


class OwnQLearning(tb.Learner):
    """As a user would write it: called through a pointer, with every index checked."""

    def update(self, agent: tb.Agent, step: tb.Step) -> None:
        following = 0.0 if step.terminated else agent.best(step.next_state)
        agent.move(step.state, step.action, step.reward + GAMMA * following, ALPHA)


def numpy_loop(steps: int, lean: bool) -> np.ndarray:
    """Q-learning by hand. The lean loop strips Gymnasium's wrappers and splits no ties."""
    env, rng, q = gym.make("CliffWalking-v1"), np.random.default_rng(0), np.zeros((48, 4))
    env = env.unwrapped if lean else env
    state, _ = env.reset(seed=0)
    for _ in range(steps):
        if rng.random() < EPSILON:
            action = rng.integers(4)
        else:
            row = q[state]
            action = row.argmax() if lean else rng.choice(np.flatnonzero(row == row.max()))
        following, reward, terminated, _, _ = env.step(int(action))
        target = float(reward) + (0 if terminated else GAMMA * q[following].max())
        q[state, action] += ALPHA * (target - q[state, action])
        state = env.reset()[0] if terminated else following
    return q


def rlax_policy(key: Any, values: Any) -> Any:
    return rlax.epsilon_greedy(EPSILON).sample(key, values)


def tied_policy(drawn: Any, values: Any) -> Any:
    """The same distribution, from a uniform number."""
    shares = (1 - EPSILON) * (best := values == values.max()) / best.sum() + EPSILON / 4
    return (drawn >= shares.cumsum()[:-1]).sum()


def lean_policy(drawn: Any, values: Any) -> Any:
    """ε-greedy that gives every tie to the first action."""
    return jnp.where(drawn < EPSILON, (drawn * (4 / EPSILON)).astype(jnp.int32), values.argmax())


def rlax_scan(steps: int, policy: Callable[[Any, Any], Any]) -> Callable[[], Any]:
    """One jitted scan in float32, with its keys or random numbers made ahead in bulk."""
    names = "next_state", "reward", "terminated"
    successors, rewards, ends = (jnp.asarray(CLIFF.transitions[n].reshape(48, 4)) for n in names)

    def step(carry: Any, drawn: Any) -> tuple[Any, None]:
        q, state = carry
        action = policy(drawn, q[state])
        following, ended = successors[state, action], ends[state, action]
        discount = GAMMA * (1.0 - ended)
        error = rlax.q_learning(q[state], action, rewards[state, action], discount, q[following])
        return (q.at[state, action].add(ALPHA * error), jnp.where(ended, START, following)), None

    @jax.jit
    def learn(key: Any) -> Any:
        draw: Any = jax.random.split if policy is rlax_policy else jax.random.uniform
        return jax.lax.scan(step, (jnp.zeros((48, 4)), jnp.int32(START)), draw(key, (steps,)))[0][0]

    key = jax.random.key(0)
    return lambda: learn(key).block_until_ready()


def q_learning() -> None:
    def ours(env: Any, steps: int, learner: tb.Learner = Q_LEARNING) -> np.ndarray:
        return tb.learn(env, learner, steps, epsilon=EPSILON, seed=0).q

    live = gym.make("CliffWalking-v1")
    contenders: dict[str, tuple[int, Callable[[], Any]]] = {
        "`tb.learn`, MDP": (10**6, partial(ours, CLIFF, 10**6)),
        "`tb.learn`, MDP, short run": (10**5, partial(ours, CLIFF, 10**5)),
        "`tb.learn`, MDP, a user's learner": (10**6, partial(ours, CLIFF, 10**6, OwnQLearning())),
        "rlax scan, its own ε-greedy": (10**5, rlax_scan(10**5, rlax_policy)),
        "rlax scan, hand-written ε-greedy": (10**6, rlax_scan(10**6, tied_policy)),
        "rlax scan, hand-written, ties not split": (10**6, rlax_scan(10**6, lean_policy)),
        "Gymnasium and NumPy": (30_000, partial(numpy_loop, 30_000, lean=False)),
        "Gymnasium and NumPy, unwrapped, ties not split": (
            30_000,
            partial(numpy_loop, 30_000, lean=True),
        ),
        "`tb.learn`, live Gymnasium": (30_000, partial(ours, live, 30_000)),
    }
    exact = tb.value_iteration(CLIFF, GAMMA).values[START]
    for name, (_, run) in contenders.items():
        assert abs(run()[START].max() - exact) < 0.05, f"{name} did not learn the task"
    times = race({name: run for name, (_, run) in contenders.items()}, rounds=5)
    pace = {name: times[name] / steps for name, (steps, _) in contenders.items()}
    print_table(
        "Q-learning on cliff walking, set-up included",
        ["", "steps", "ns a step", "times `tb.learn`"],
        (
            (
                name,
                f"{steps:,}",
                f"{pace[name] * 1e9:,.1f}",
                f"{pace[name] / pace['`tb.learn`, MDP']:,.1f}",
            )
            for name, (steps, _) in contenders.items()
        ),
    )


def trace_steps() -> None:
    """A ring with random actions keeps the same number of traces alive at every size."""
    learners = {
        "Q-learning": Q_LEARNING,
        "SARSA(λ=0.9)": tb.SarsaLambda(gamma=GAMMA),
        "R(λ=0.5)": tb.RLambda(),
        "TTD(λ=0.5)": tb.TTDLambda(),
    }
    rows = []
    for n_states in (1_000, 10_000, 100_000, 1_000_000):
        mdp = tb.envs.random_mdp(n_states, 2, branching=1, seed=0)
        runs = {name: tb.Run(mdp, each, epsilon=1, seed=0) for name, each in learners.items()}
        times = race({name: partial(run.learn, 10**6) for name, run in runs.items()}, rounds=3)
        rows.append([f"{n_states:,}", *(f"{seconds * 1e3:.0f}" for seconds in times.values())])
    print_table("ns a step, as the table grows", ["states", *learners], rows)


def seeds() -> None:
    sweep = partial(tb.sweep, CLIFF, Q_LEARNING, 10**6, seeds=range(16))
    times = race({"one thread": partial(sweep, workers=1), "all cores": sweep}, rounds=3)
    print_table("16 seeds of 1,000,000 steps", list(times), [list(map(duration, times.values()))])


SOLVE = """
import time, tabular as tb
mdp, solve = tb.envs.{task}, tb.value_iteration
began = time.perf_counter()
solve(mdp, 0.99)
seconds = time.perf_counter() - began
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(mdp.n_states, len(mdp.transitions), seconds, peak)
"""


def value_iteration() -> None:
    rows = []
    for task in (
        "random_mdp(100_000, 4, seed=0)",
        "goal_grid(317)",
        "random_mdp(1_000_000, 4, seed=0)",
    ):
        states, transitions, seconds, peak = map(float, python(SOLVE.format(task=task)).split())
        sizes = f"{states:,.0f}", f"{transitions:,.0f}"
        rows.append([f"`{task}`", *sizes, duration(seconds), f"{peak / 1024:,.0f} MiB"])
    header = ["task", "states", "transitions", "solve", "peak of the process"]
    print_table("Value iteration at γ=0.99, to 1e-10", header, rows)


def new_processes() -> None:
    script = """
import time
began = time.perf_counter()
import tabular as tb
for learner in tb.Sarsa(gamma=0.99), tb.RLambda():
    tb.learn(tb.envs.cliff(), learner, 1000)
    print(time.perf_counter() - began)
    began = time.perf_counter()
"""
    with tempfile.TemporaryDirectory() as cache:
        rows = [
            [name, *map(duration, map(float, python(script, NUMBA_CACHE_DIR=cache).split()))]
            for name in ("the first ever, which compiles", "a later one")
        ]
    header = ["process", "import and SARSA", "then R(λ)"]
    print_table("A new process, until it has learned 1,000 steps", header, rows)


def python(script: str, **environment: str) -> str:
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, text=True, env=os.environ | environment)


if __name__ == "__main__":
    q_learning()
    trace_steps()
    seeds()
    value_iteration()
    new_processes()
