"""The solvers against textbook numbers, dense linear algebra and enumeration of all policies."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from scipy.sparse import linalg
from scipy.stats import binom

import tabular as tb
from tabular import envs


def uniform(mdp):
    return mdp.allowed / mdp.allowed.sum(1, keepdims=True)


def sparse_random(seed, n_states=5, n_actions=2):
    """Mostly deterministic, so that policies are often periodic or multichain."""
    rng = np.random.default_rng(seed)
    p = np.zeros((n_states, n_actions, n_states))
    for state, action in np.ndindex(n_states, n_actions):
        for target in rng.integers(n_states, size=rng.choice([1, 1, 1, 2])):
            p[state, action, target] += rng.uniform(0.2, 1)
    return p / p.sum(-1, keepdims=True), rng.integers(-3, 4, (n_states, n_actions)).astype(float)


def all_chains(p, r):
    states = np.arange(len(r))
    for policy in itertools.product(range(r.shape[1]), repeat=len(r)):
        yield policy, p[states, policy], r[states, policy]


def limiting_matrix(p):
    lazy = (p + np.eye(len(p))) / 2  # the same limit, and aperiodic
    for _ in range(40):
        lazy = lazy @ lazy
        lazy /= lazy.sum(1, keepdims=True)
    return lazy


def test_access_control_against_a_linear_programme():
    p, r = np.zeros((11, 4, 2, 11, 4)), np.zeros((11, 4, 2))
    for free, priority, accept in np.ndindex(r.shape):
        left = max(free - accept, 0)
        r[free, priority, accept] = (free - left) * 2**priority
        p[free, priority, accept, left:] = binom.pmf(range(11 - left), 10 - left, 0.06)[:, None] / 4
    p, r = p.reshape(44, 2, 44), r.reshape(44, 2)
    # The best long-run frequencies of the pairs: they sum to 1, and each state's flows balance.
    balance = np.vstack([(np.eye(44)[:, None] - p).reshape(88, 44).T, np.ones(88)])
    gain = -linprog(-r.ravel(), A_eq=balance, b_eq=np.eye(45)[-1]).fun

    mdp = envs.access_control()
    best = tb.solve_average_reward(mdp)
    assert_allclose(best.gain, gain, atol=1e-5)
    low, high = tb.relative_value_iteration(mdp).bounds
    assert low - 1e-12 <= best.gain[0] <= high + 1e-12 and high - low < 1e-10
    policies = [tb.epsilon_greedy(best.q, 0.1), np.eye(2)[[1] * 44], uniform(mdp)]
    dense = [limiting_matrix(np.einsum("sa,sat->st", x, p))[0] @ (x * r).sum(1) for x in policies]
    assert_allclose(tb.policy_gain(mdp, policies), dense)


def test_two_cycles():
    mdp = envs.two_cycles()
    assert [tb.policy_gain(mdp, [a] + [0] * 13) for a in (0, 1)] == pytest.approx([1, 2])
    assert tb.value_iteration(mdp, 3**-0.2 - 1e-6).policy[0] == 0
    assert tb.value_iteration(mdp, 3**-0.2 + 1e-6).policy[0] == 1
    assert_allclose(tb.relative_value_iteration(mdp).gain, 2)
    with pytest.raises(RuntimeError, match="did not converge"):
        tb.relative_value_iteration(mdp, tau=1, max_sweeps=1000)


def test_two_loops():
    mdp = envs.two_loops()
    random = tb.evaluate_average_reward(mdp, uniform(mdp))
    assert_allclose(random.gain, 0.3)
    assert_allclose(random.bias, [-0.2, -1.4, -1.1, -0.8, -0.5, 0.6, 0.9, 1.2, 1.5])
    assert_allclose(tb.solve_average_reward(mdp).gain, 0.4)


def test_puterman():
    mdp = envs.puterman_two_states()
    for solve in (tb.value_iteration, tb.policy_iteration):
        assert_allclose(solve(mdp, 0.95).values, [-60 / 7, -20], atol=1e-10)
    for action, bias in ((0, 12), (1, 11)):
        solution = tb.evaluate_average_reward(mdp, [action, 0])
        assert_allclose([solution.gain, solution.bias], [[-1, -1], [bias, 0]], atol=1e-12)
    assert_allclose(tb.solve_average_reward(envs.puterman_multichain()).gain, [3, 2, 2])
    with pytest.raises(RuntimeError, match=r"gain is in \[2, 3\]"):
        tb.relative_value_iteration(envs.puterman_multichain(), max_sweeps=500)


def test_random_walks():
    short = tb.evaluate_policy(envs.random_walk(), [0] * 7, 1).values
    assert_allclose(short, [0, *np.arange(1, 6) / 6, 0], atol=1e-12)
    long = tb.evaluate_policy(envs.random_walk(19, -1), [0] * 21, 1).values
    assert_allclose(long[1:-1], (np.arange(1, 20) - 10) / 10, atol=1e-12)


def test_grids():
    mdp = envs.jump_grid()
    random = tb.evaluate_policy(mdp, uniform(mdp), 0.9).values
    assert_allclose(random[:5], [3.3, 8.8, 4.4, 5.3, 1.5], atol=0.05)  # SB figure 3.2
    best, jump = tb.value_iteration(mdp, 0.9).values, 10 / (1 - 0.9**5)  # 10 every fifth step
    assert_allclose(best[:5], [0.9 * jump, jump, 0.9 * jump, 5 + 0.9**5 * jump, 0.9 * best[3]])
    mdp = envs.corner_grid()
    assert_allclose(tb.evaluate_policy(mdp, uniform(mdp), 1).values[:4], [0, -14, -20, -22])
    assert_allclose(tb.solve_average_reward(envs.goal_grid()).gain, 1 / 14)
    assert_allclose(tb.solve_average_reward(envs.ring()).gain, 1 / 25)


def test_cliff_is_gymnasiums():
    mdp, theirs = envs.cliff(), tb.MDP.from_gymnasium(gym.make("CliffWalking-v1"))
    best = tb.value_iteration(mdp, 1)
    assert best.values[36] == pytest.approx(-13)
    assert_allclose(best.q[:37], tb.value_iteration(theirs, 1).q[:37])


def test_windy_grid():
    mdp = envs.windy_grid()
    best = tb.value_iteration(mdp, 1)
    assert best.values[30] == pytest.approx(-15)
    soft = tb.evaluate_policy(mdp, tb.epsilon_greedy(best.q.round(9), 0.1), 1)
    assert soft.values[30] == pytest.approx(-17, abs=0.25)  # SB example 6.5


def test_blackjack():
    hits_below_20 = (np.arange(201) % 100 < 80).astype(int)
    values = tb.evaluate_policy(envs.blackjack(), hits_below_20, 1).values
    sampled = -0.27726  # SB example 5.4, the mean of 10⁸ episodes
    assert values[envs.blackjack_state(13, 2, True)] == pytest.approx(sampled, abs=2e-4)


@pytest.mark.parametrize("seed", range(25))
def test_optima_equal_the_best_of_all_policies(seed):
    p, r = sparse_random(seed)
    mdp = tb.MDP.from_dense(p, r)
    values = np.max([np.linalg.solve(np.eye(5) - 0.9 * p, r) for _, p, r in all_chains(p, r)], 0)
    for solution in (
        tb.value_iteration(mdp, 0.9),
        tb.value_iteration(mdp, 0.9, max_sweeps=2),
        tb.policy_iteration(mdp, 0.9),
    ):
        assert_allclose(solution.values, values, atol=1e-10)
        assert_allclose(solution.q, r + 0.9 * p @ values, atol=1e-10)
        assert_allclose(tb.evaluate_policy(mdp, solution.policy, 0.9).values, values, atol=1e-9)
    gains = {policy: limiting_matrix(p) @ r for policy, p, r in all_chains(p, r)}
    assert_allclose(tb.solve_average_reward(mdp).gain, np.max([*gains.values()], 0), atol=1e-9)
    stacked = tb.policy_gain(mdp, np.eye(2)[[*gains]])
    assert_allclose(stacked, np.mean([*gains.values()], 1), atol=1e-9)


@pytest.mark.parametrize("seed", range(25))
def test_gain_and_bias_satisfy_their_equations(seed):
    p, r = sparse_random(seed, n_states=12, n_actions=1)
    solution = tb.evaluate_average_reward(tb.MDP.from_dense(p, r), [0] * 12)
    p, r, gain, bias = p[:, 0], r[:, 0], solution.gain, solution.bias
    assert_allclose(p @ gain, gain, atol=1e-10)
    assert_allclose(gain + bias, r + p @ bias, atol=1e-10)
    assert_allclose(limiting_matrix(p) @ bias, 0, atol=1e-9)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_unit_of_reward_does_not_matter(scale):
    p, r = sparse_random(3, n_states=12, n_actions=3)
    plain, scaled = tb.MDP.from_dense(p, r), tb.MDP.from_dense(p, r * scale)
    for solve in (tb.value_iteration, tb.policy_iteration):
        assert_allclose(solve(scaled, 0.95).values / scale, solve(plain, 0.95).values, atol=1e-8)
    assert_allclose(
        tb.solve_average_reward(scaled).gain / scale, tb.solve_average_reward(plain).gain
    )


@pytest.mark.parametrize("n_states", [6, 1600])  # factorised, and iterative
@pytest.mark.parametrize("recovers", [False, True])
def test_a_huge_penalty_that_can_be_avoided_changes_nothing(n_states, recovers):
    safe, trap = envs.random_mdp(n_states, 2, seed=0), n_states
    columns = [safe.transitions[name] for name in safe.transitions.dtype.names[:5]]
    falls = [(state, 2, trap, 1, 0) for state in range(n_states)]
    pays = [(trap, action, 0 if recovers else trap, 1, -1e12) for action in range(3)]
    risky = tb.MDP.from_transitions(*map(np.append, columns, zip(*falls, *pays, strict=True)))
    for solve in (tb.value_iteration, tb.policy_iteration):
        assert_allclose(solve(risky, 0.99).values[:-1], solve(safe, 0.99).values, atol=1e-8)
    assert_allclose(tb.solve_average_reward(risky).gain[:-1], tb.solve_average_reward(safe).gain)


def test_large_chains_fast_and_slow_to_mix():
    mdp = envs.random_mdp(20_000, 2, seed=0)
    swept = tb.value_iteration(mdp, 0.99)
    assert_allclose(tb.evaluate_policy(mdp, swept.policy, 0.99).values, swept.values, atol=1e-8)
    gain = tb.relative_value_iteration(mdp).gain
    assert_allclose(tb.solve_average_reward(mdp).gain, gain, atol=1e-9)
    walk = tb.evaluate_policy(envs.random_walk(4999), [0] * 5001, 1).values
    assert_allclose(walk[:-1], np.arange(5000) / 5000, atol=1e-8)


def corridor(n_states, exits):
    """Left (0) or right (1), with 1 paid for pushing at the right end. The ends may be exits."""
    state, action = np.divmod(np.arange(2 * n_states), 2)
    to = state + 2 * action - 1
    ends = exits & ((to < 0) | (to == n_states))
    return tb.MDP.from_transitions(state, action, to.clip(0, n_states - 1), 1, to == n_states, ends)


def test_a_corridor_takes_a_few_evaluations_however_long_it_is(monkeypatch):
    factorised, splu = [], linalg.splu

    def counted(matrix):
        factorised.append(matrix.shape)
        assert len(factorised) < 20
        return splu(matrix)

    monkeypatch.setattr(linalg, "splu", counted)
    monkeypatch.setattr(linalg, "gmres", None)  # it converges slowly on a corridor
    values = tb.policy_iteration(corridor(2000, False), 0.999).values
    assert_allclose(values, 0.999 ** np.arange(2000)[::-1] / 0.001)
    assert_allclose(tb.policy_iteration(corridor(2000, True), 1).values, 1)
    assert_allclose(tb.solve_average_reward(corridor(2000, False)).gain, 1)


def stay_or_leave(stay, leave):
    return tb.MDP.from_transitions(0, [0, 1], [0, 1], 1, [stay, leave], [False, True])


def test_undiscounted_values_need_termination():
    with pytest.raises(ValueError, match="none terminates from state"):
        tb.value_iteration(envs.two_loops(), 1)
    with pytest.raises(ValueError, match="never terminates from state 0"):
        tb.evaluate_policy(stay_or_leave(-1, 0), [0, 0], 1)
    with pytest.raises(ValueError, match="state 0 is infinite"):
        tb.value_iteration(stay_or_leave(1e-3, 5), 1)


def test_a_free_loop_does_not_trap_the_undiscounted_policy():
    solution = tb.value_iteration(stay_or_leave(0, 1), 1)
    assert (solution.values[0], solution.policy[0]) == (1, 1)


def test_an_absorbing_state_that_pays_nothing_is_worth_nothing():
    mdp = tb.MDP.from_dense([[[0.5, 0.5]], [[0, 1]]], [[1], [0]])
    assert tb.value_iteration(mdp, 1).values.tolist() == [2, 0]


def test_average_reward_restarts_after_a_termination():
    assert_allclose(tb.solve_average_reward(envs.random_walk()).gain, 0.5 / 9)  # 9 steps a walk


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0], "shape"),
        ([0, 2], r"policy\[1\] is 2"),
        ([0, 1], "not allowed"),
        ([[0.5, 0.4], [1, 0]], r"policy\[0\] sums to 0.9"),
        ([[np.nan, 1], [1, 0]], "nan"),
    ],
)
def test_bad_policies_are_refused(policy, message):
    with pytest.raises(ValueError, match=message):
        tb.evaluate_policy(envs.puterman_two_states(), policy, 0.9)
