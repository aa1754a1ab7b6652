"""The textbook's experiments, simulated. Tolerances are a few standard errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabular as tb
from tabular import envs


def test_n_step_td_on_the_long_walk():
    mdp, truth = envs.random_walk(19, -1), np.arange(-9, 10) / 10

    def error(n, alpha):
        tables = []
        for seed in range(100):
            run = tb.Run(mdp, tb.NStepTD(gamma=1, alpha=alpha, n=n), seed=seed)
            tables += [run.learn(episodes=1).v[1:-1] for _ in range(10)]
        return np.sqrt(((tables - truth) ** 2).mean(1)).mean()

    best_alpha = {1: 0.8, 2: 0.6, 4: 0.4, 8: 0.25, 32: 0.1}
    errors = [error(n, alpha) for n, alpha in best_alpha.items()]
    assert max(errors[1:4]) + 0.03 < min(errors[0], errors[4])  # SB figure 7.2: the middle wins


def test_you_are_the_predictor():
    episodes = [([0, 1], [0, 0]), *[([1], [1])] * 6, ([1], [0])]
    assert_allclose(tb.batch_td(episodes, 2, gamma=1), [0.75, 0.75])
    assert_allclose(tb.batch_mc(episodes, 2, gamma=1), [0, 0.75])


def test_batch_td_beats_batch_mc_on_the_short_walk():
    rng, errors = np.random.default_rng(0), []

    def walk():
        states = [3]
        while 0 < states[-1] < 6:
            states.append(states[-1] + (1 if rng.random() < 0.5 else -1))
        return states[:-1], [state == 6 for state in states[1:]]

    for _ in range(60):
        episodes = [walk() for _ in range(100)]
        values = np.array([fit(episodes, 6, 1)[1:] for fit in (tb.batch_td, tb.batch_mc)])
        errors.append(np.sqrt(((values - np.arange(1, 6) / 6) ** 2).mean(1)))
    td, mc = np.mean(errors, 0)
    assert td < 0.85 * mc  # SB figure 6.2


@pytest.mark.parametrize("first_visit", [None, False, True])
def test_batch_answers_are_where_replay_stands_still(first_visit):
    episodes = [([0, 1, 0, 2], [1, 2, 3]), ([2, 1, 1], [0, -1, 4]), ([1, 0], [5])]  # two are cut
    if first_visit is None:
        v, learner = tb.batch_td(episodes, 3, 0.9), tb.TD0(gamma=0.9)
    else:
        v = tb.batch_mc(episodes, 3, 0.9, first_visit)
        learner = tb.MonteCarlo(gamma=0.9, alpha=0.1, first_visit=first_visit)
    run = tb.Run((3, 1), learner, initial=v, frozen=True)
    for states, rewards in episodes:
        for t, reward in enumerate(rewards):
            run.observe(states[t], 0, reward, [*states, 0][t + 1], t + 1 == len(states))
        run.flush()
    assert_allclose(run.changes, 0, atol=1e-12)


def test_cliff():
    mdp = envs.cliff()

    def earned(kind, alpha):
        runs = tb.sweep(mdp, kind(gamma=1, alpha=alpha), episodes=500, seeds=range(50))
        return np.mean([run.returns[400:] for run in runs])

    def exploring(q):
        return tb.evaluate_policy(mdp, tb.epsilon_greedy(q.round(9), 0.1), 1)

    on_the_edge = safest = exploring(tb.value_iteration(mdp, 1).q)
    for _ in range(20):  # policy iteration among the ε-greedy policies
        safest = exploring(safest.q)
    assert earned(tb.QLearning, 0.5) == pytest.approx(on_the_edge.values[36], rel=0.1)
    for alpha in (0.5, 1):
        assert earned(tb.ExpectedSarsa, alpha) == pytest.approx(safest.values[36], rel=0.07)
    assert earned(tb.Sarsa, 1) < on_the_edge.values[36] < earned(tb.Sarsa, 0.5) < safest.values[36]


def test_maximisation_bias():
    mdp = envs.maximisation_bias()
    single, double = (
        np.mean([run.lengths - 1 for run in tb.sweep(mdp, kind(gamma=1), **options)], 0)
        for options in [{"episodes": 300, "seeds": range(300)}]
        for kind in (tb.QLearning, tb.DoubleQLearning)
    )
    # SB figure 6.5. Going left is a mistake, which exploration alone makes one time in twenty.
    assert single[15:35].mean() > 0.85 and double[:35].mean() < 0.5
    assert 0.04 < double[-100:].mean() < single[-100:].mean() < 0.25


def test_off_policy_monte_carlo_on_blackjack():
    hits_below_20, state = (
        (np.arange(201) % 100 < 80).astype(int),
        envs.blackjack_state(13, 2, True),
    )
    table = envs.blackjack().transitions
    columns = (table[name] for name in table.dtype.names[:5])
    mdp = tb.MDP.from_transitions(*columns, start=state, terminal=[200])
    exact = tb.evaluate_policy(mdp, hits_below_20, 1).values[state]
    for weighted in (False, True):
        learner = tb.OffPolicyMonteCarlo(gamma=1, target=hits_below_20, weighted=weighted)
        run = tb.learn(mdp, learner, episodes=10**6, policy=np.full((201, 2), 0.5), seed=0)
        assert run.v[state] == pytest.approx(exact, abs=0.01)


def test_differential_sarsa_on_access_control():
    mdp = envs.access_control()
    runs = tb.sweep(mdp, tb.DifferentialSarsa(alpha=0.01, beta=0.01), 10**6, seeds=range(30))
    gains = [run.gain for run in runs]
    # ρ averages errors u with weight β, so its variance is β/2 times theirs.
    policy = tb.epsilon_greedy(tb.solve_average_reward(mdp).q, 0.1)
    exact, steps = tb.evaluate_average_reward(mdp, policy), mdp.transitions
    to, columns = steps["next_state"], [steps[name] for name in steps.dtype.names[:4]]
    u = (steps["reward"] - exact.gain[0] - exact.q.ravel()[mdp.pairs])[:, None] + exact.q[to]
    variance = tb.policy_gain(tb.MDP.from_transitions(*columns, (policy[to] * u**2).sum(1)), policy)
    assert np.std(gains) == pytest.approx(np.sqrt(0.01 / 2 * variance), rel=0.3)
    assert np.mean(gains) == pytest.approx(exact.gain[0], abs=0.15)
    assert score(mdp, runs).mean() > 0.99


def score(mdp, runs):
    policies = tb.epsilon_greedy([run.q for run in runs])
    return tb.policy_gain(mdp, policies) / tb.solve_average_reward(mdp).gain[0]


@pytest.mark.parametrize("epsilon", [pytest.param(0.1, marks=pytest.mark.slow), 0.5])
@pytest.mark.parametrize("mdp", [envs.access_control(), envs.ring(), envs.two_cycles()], ids=repr)
def test_defaults_keep_a_good_policy_in_long_runs(mdp, epsilon):
    for kind in (
        tb.RLearning,
        tb.RLambda,
        tb.TTDLambda,
        tb.DifferentialQLearning,
        tb.RVIQLearning,
        tb.HLearning,
    ):
        runs = tb.sweep(mdp, kind(), 10**6, epsilon=epsilon, seeds=range(3))
        assert score(mdp, runs).mean() > 0.95, kind


def test_the_variants_that_are_not_the_default_collapse():
    mdp = envs.access_control()
    with pytest.warns(RuntimeWarning, match="unstable"):
        uncut = tb.RLambda.hu_wu(lam=0.6)
    for learner in (uncut, tb.HLearning(gain_rule="gated")):
        assert score(mdp, tb.sweep(mdp, learner, 10**6, epsilon=0.5, seeds=range(6))).mean() < 0.8
