"""Every learner reaches the exact solver's answer for its own fixed point, on random MDPs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabular as tb

S, A, GAMMA, STEPS = 6, 3, 0.9, 1_000_000
ALPHA = tb.decay(0.5, scale=25)
BETA = tb.decay(0.01, scale=3000)
RATES = {"alpha": ALPHA, "beta": BETA}
DISCOUNTED = {"gamma": GAMMA, "alpha": ALPHA}

MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in (102, 103)]
pytestmark = pytest.mark.parametrize("seed", [101, *MORE_SEEDS])


def task(seed, termination=0.0):
    """An MDP, a behaviour policy and a different target policy."""
    behaviour, target = np.random.default_rng(seed).dirichlet([6] * A, (2, S))
    return tb.envs.random_mdp(S, A, termination=termination, seed=seed), behaviour, target


def mixed(mdp, share, policy):
    """The MDP in which each choice is overruled by `policy` with probability `share`."""
    p, steps = np.zeros((S + 1, A, S + 1)), mdp.transitions
    to = np.where(steps["terminated"], S, steps["next_state"])
    np.add.at(p, (steps["state"], steps["action"], to), steps["probability"])
    r = np.vstack([mdp.rewards, np.zeros(A)])
    p[:S] = (1 - share) * p[:S] + share * np.einsum("sa,sat->st", policy, p[:S])[:, None]
    r[:S] = (1 - share) * r[:S] + share * (policy * r[:S]).sum(1, keepdims=True)
    return tb.MDP.from_dense(p, r, terminal=[S])


def close(learned, exact):
    assert_allclose(learned, exact, atol=0.04)


def close_up_to_a_constant(learned, exact):
    close(learned - learned.mean(), exact - exact.mean())


def test_prediction(seed):
    mdp, behaviour, _ = task(seed, 0.2)
    for learner in (
        tb.MonteCarlo(gamma=GAMMA),
        tb.MonteCarlo(gamma=GAMMA, first_visit=False),
        tb.MonteCarlo(gamma=GAMMA, alpha=1e-4),
        tb.TD0(**DISCOUNTED),
        tb.NStepTD(**DISCOUNTED),
        tb.TDLambda(**DISCOUNTED),
        tb.TDLambda(**DISCOUNTED, replacing=False),
        tb.TruncatedTDLambda(**DISCOUNTED),
    ):
        run = tb.learn(mdp, learner, STEPS, policy=behaviour, seed=seed)
        close(run.v, tb.evaluate_policy(mdp, behaviour, GAMMA).values)


def test_off_policy_prediction(seed):
    mdp, behaviour, target = task(seed, 0.4)
    clipped = np.minimum(behaviour, target)
    for learner, policy in (
        (tb.OffPolicyMonteCarlo(gamma=GAMMA, target=target), target),
        (tb.OffPolicyMonteCarlo(gamma=GAMMA, target=target, first_visit=False), target),
        (tb.OffPolicyMonteCarlo(gamma=GAMMA, target=target, weighted=False), target),
        (tb.TD0(**DISCOUNTED, target=target), target),
        (tb.NStepTD(**DISCOUNTED, target=target), target),
        (tb.TDLambda(**DISCOUNTED, target=target), target),
        (tb.VTrace(**DISCOUNTED, target=target), clipped / clipped.sum(1, keepdims=True)),
    ):
        run = tb.learn(mdp, learner, STEPS, policy=behaviour, seed=seed)
        close(run.v, tb.evaluate_policy(mdp, policy, GAMMA).values)


@pytest.mark.parametrize("time_limit", [None, 3])
def test_control(seed, time_limit):
    """A time limit changes no fixed point, because a truncation bootstraps."""
    mdp, behaviour, target = task(seed, 0.2)
    optimal = tb.value_iteration(mdp, GAMMA).q
    own, other = (tb.evaluate_policy(mdp, policy, GAMMA).q for policy in (behaviour, target))
    for learner, exact in (
        (tb.MonteCarloControl(**DISCOUNTED), own),
        (tb.Sarsa(**DISCOUNTED), own),
        (tb.NStepSarsa(**DISCOUNTED), own),
        (tb.SarsaLambda(**DISCOUNTED), own),
        (tb.ExpectedSarsa(**DISCOUNTED), own),
        (tb.ExpectedSarsaLambda(**DISCOUNTED), own),
        (tb.ExpectedSarsa(**DISCOUNTED, target=target), other),
        (tb.Retrace(**DISCOUNTED, target=target), other),
        (tb.TreeBackup(**DISCOUNTED, target=target), other),
        (tb.ExpectedSarsa(**DISCOUNTED, target="greedy"), optimal),
        (tb.QLearning(**DISCOUNTED), optimal),
        (tb.DoubleQLearning(**DISCOUNTED), optimal),
        (tb.WatkinsQLambda(**DISCOUNTED), optimal),
        (tb.Retrace(**DISCOUNTED), optimal),
        (tb.TreeBackup(**DISCOUNTED), optimal),
    ):
        run = tb.learn(mdp, learner, 3 * STEPS, policy=behaviour, time_limit=time_limit, seed=seed)
        assert_allclose(run.q, exact, atol=0.06, err_msg=repr(learner))


def test_pengs_q_lambda_learns_a_mixture(seed):
    mdp, behaviour, _ = task(seed, 0.2)
    learner = tb.PengQLambda(**DISCOUNTED, lam=0.6, replacing=False)
    q = tb.learn(mdp, learner, STEPS, policy=behaviour, seed=seed).q
    exact = tb.value_iteration(mixed(mdp, 0.6, behaviour), GAMMA).values[:S]
    close(0.4 * q.max(1) + 0.6 * (behaviour * q).sum(1), exact)


def test_on_policy_control_finds_the_best_soft_policy(seed):
    mdp, _, _ = task(seed, 0.2)
    exact = tb.value_iteration(mixed(mdp, 0.4, np.full((S, A), 1 / A)), GAMMA).values[:S]
    for kind in (tb.MonteCarloControl, tb.Sarsa, tb.ExpectedSarsa, tb.NStepSarsa, tb.SarsaLambda):
        q = tb.learn(mdp, kind(**DISCOUNTED), STEPS, epsilon=0.4, seed=seed).q
        close((tb.epsilon_greedy(q, 0.4) * q).sum(1), exact)


def test_sarsa_with_glie_finds_the_optimum(seed):
    mdp, _, _ = task(seed, 0.2)
    run = tb.learn(mdp, tb.Sarsa(**DISCOUNTED), 2 * STEPS, epsilon=tb.glie(1000), seed=seed)
    close(run.v, tb.value_iteration(mdp, GAMMA).values)


def test_average_reward_control(seed):
    mdp, _, _ = task(seed)
    exact = tb.solve_average_reward(mdp)
    reference = (0, int(exact.policy[0]))
    for learner in (
        tb.RLearning(**RATES),
        tb.RLambda(**RATES),
        tb.RLambda(**RATES, replacing=False),
        tb.RLambda(**RATES, gain_rule="coupled"),
        tb.TTDLambda(**RATES),
        tb.TTDLambda(**RATES, gain_rule="coupled"),
        tb.Singh3(**RATES, reference=reference),
        tb.DifferentialQLearning(alpha=ALPHA),
        *(tb.RVIQLearning(alpha=ALPHA, reference=f) for f in ("mean", "max", 2, reference)),
        tb.HLearning(),
    ):
        run = tb.learn(mdp, learner, STEPS, epsilon=0.5, seed=seed)
        close(run.gain, exact.gain[0])
        close_up_to_a_constant(run.q, exact.q)


def test_learners_that_need_exploration_to_fade(seed):
    mdp, _, _ = task(seed)
    exact = tb.solve_average_reward(mdp)
    for learner, epsilon in (
        (tb.Singh4(reference=(0, int(exact.policy[0]))), None),
        (tb.AutoHLearning(initial_gain=3), None),
        (tb.HLearning(gain_rule="gated"), tb.glie(1000)),
    ):
        run = tb.learn(mdp, learner, STEPS, epsilon=epsilon, seed=seed)
        close(run.gain, exact.gain[0])
        close(tb.policy_gain(mdp, run.policy), exact.gain[0])


def test_a_poor_reference_action_leaves_singh_3_the_best_policy(seed):
    mdp, _, _ = task(seed)
    exact = tb.solve_average_reward(mdp)
    learner = tb.Singh3(reference=(0, int(exact.q[0].argmin())), alpha=0.01)
    policy = tb.learn(mdp, learner, STEPS, seed=seed).policy
    assert tb.policy_gain(mdp, policy) > exact.gain[0] - 0.01


def test_uncut_coupled_traces_learn_the_gain_of_a_mixture(seed):
    mdp, behaviour, _ = task(seed)
    exact = tb.solve_average_reward(mixed(mdp, 0.5, behaviour)).gain[0]
    uncut = {"cut": False, "gain_rule": "coupled", **RATES}
    for learner in (tb.RLambda(**uncut, replacing=False), tb.TTDLambda(**uncut, n=12)):
        close(tb.learn(mdp, learner, STEPS, policy=behaviour, seed=seed).gain, exact)


def test_average_reward_prediction(seed):
    mdp, behaviour, target = task(seed)
    for learner, policy in (
        (tb.DifferentialTD(alpha=ALPHA), behaviour),
        (tb.DifferentialTD(alpha=ALPHA, target=target), target),
        (tb.AverageTDLambda(**RATES), behaviour),
    ):
        run = tb.learn(mdp, learner, STEPS, policy=behaviour, seed=seed)
        exact = tb.evaluate_average_reward(mdp, policy)
        close(run.gain, exact.gain[0])
        close_up_to_a_constant(run.v, exact.bias)
    run = tb.learn(mdp, tb.DifferentialSarsa(**RATES), STEPS, policy=behaviour, seed=seed)
    close(run.gain, exact.gain[0])
    close_up_to_a_constant(run.q, exact.q)


def test_reward_centering(seed):
    mdp, behaviour, _ = task(seed)
    q, v = tb.value_iteration(mdp, GAMMA).q, tb.evaluate_policy(mdp, behaviour, GAMMA).values
    for learner, exact, gain in (
        (tb.CenteredQLearning(**DISCOUNTED), q, 0.1 * q.sum() / (1 + 0.1 * q.size / (1 - GAMMA))),
        (tb.CenteredTD(**DISCOUNTED), v, 0.1 * v.sum() / (1 + 0.1 * v.size / (1 - GAMMA))),
        (tb.CenteredTD(**DISCOUNTED, beta=tb.decay()), v, tb.policy_gain(mdp, behaviour)),
    ):
        run = tb.learn(mdp, learner, 3 * STEPS, policy=behaviour, seed=seed)
        close(run.gain, gain)
        close(run.q if exact is q else run.v, exact - gain / (1 - GAMMA))


def test_an_episodic_task_restarts_for_an_average_reward_learner(seed):
    mdp, _, _ = task(seed, 0.3)
    run = tb.learn(mdp, tb.RLambda(**RATES), STEPS, epsilon=0.5, seed=seed)
    close_up_to_a_constant(run.q, tb.solve_average_reward(mdp).q)
    assert run.lengths.mean() == pytest.approx(1 / 0.3, rel=0.01)
