"""Single updates, against numbers worked by hand and slow transcriptions of the definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tabular as tb

S, A = 4, 3


def stream(seed, length=300):
    """Transitions (s, a, r, s′) that follow on from each other, and revisit pairs often."""
    rng = np.random.default_rng(seed)
    states = rng.integers(S, size=length + 1)
    actions, rewards = rng.integers(A, size=length), rng.normal(size=length)
    return list(zip(states, actions, rewards, states[1:], strict=False))


def fed(learner, steps, **options):
    run = tb.Run((S, A), learner, **options)
    for step in steps:
        run.observe(*step)
    return run


@pytest.mark.parametrize(
    ("kind", "options", "cut"),
    [
        (tb.QLearning, {}, 4.6),
        (tb.DoubleQLearning, {}, 4.6),
        (tb.WatkinsQLambda, {}, 4.6),
        (tb.PengQLambda, {}, 4.6),
        (tb.Retrace, {}, 4.6),
        (tb.TreeBackup, {}, 4.6),
        (tb.ExpectedSarsa, {"target": [[1, 0], [0.9, 0.1]]}, 4.42),
        (tb.ExpectedSarsa, {"target": 0.2}, 4.42),
        (tb.Sarsa, {}, 2.8),
        (tb.NStepSarsa, {}, 2.8),
        (tb.SarsaLambda, {}, 2.8),
        (tb.MonteCarloControl, {}, 2.8),
    ],
)
def test_truncation_bootstraps_and_termination_does_not(kind, options, cut):
    for flags, target in [((False, True), cut), ((True, False), 1), ((True, True), 1)]:
        run = tb.Run((2, 2), kind(gamma=0.9, alpha=0.5, **options), initial=[[0, 0], [4, 2]])
        run.observe(0, 0, 1, 1, *flags, next_action=1)
        share = 0.25 if kind is tb.DoubleQLearning else 0.5  # one of two tables moves
        assert_allclose(run.q, [[share * target, 0], [4, 2]])


@pytest.mark.parametrize("terminated", [False, True])
@pytest.mark.parametrize(
    "rule", ["sarsa", "expected", "watkins", "peng", "retrace", "tree", "n-step", "monte carlo"]
)
def test_frozen_updates_add_up_to_the_forward_view(rule, terminated):
    rng = np.random.default_rng(0)
    q, (pi, mu) = rng.normal(size=(S, A)), rng.dirichlet([2] * A, (2, S))
    gamma, lam, steps = 0.9, 0.8, stream(1, 30)
    s, a = [step[0] for step in steps] + [steps[-1][3]], [step[1] for step in steps] + [0]
    mean, best, taken = (pi * q).sum(1)[s], q.max(1)[s], q[s, a]
    plain = {"gamma": gamma, "alpha": 1}
    traced = {"lam": lam, "replacing": False, "cutoff": 0, **plain}
    ones = np.ones(31)
    learner, b, c, baseline = {
        "sarsa": (tb.SarsaLambda(**traced), taken, lam * ones, taken),
        "expected": (tb.ExpectedSarsaLambda(**traced, target=pi), mean, lam * ones, taken),
        "watkins": (tb.WatkinsQLambda(**traced), best, lam * (taken == best), taken),
        "peng": (tb.PengQLambda(**traced), best, lam * ones, best),
        "retrace": (tb.Retrace(**traced, target=pi), mean, lam * (pi / mu)[s, a].clip(0, 1), taken),
        "tree": (tb.TreeBackup(**traced, target=pi), mean, lam * pi[s, a], taken),
        "n-step": (tb.NStepSarsa(**plain, n=100), taken, ones, taken),
        "monte carlo": (tb.MonteCarloControl(**plain, first_visit=False), taken, ones, taken),
    }[rule]
    expected, following = np.zeros((S, A)), 0 if terminated else b[-1]
    for k in reversed(range(30)):
        sampled = steps[k][2] + gamma * following
        expected[s[k], a[k]] += sampled - taken[k]
        following = b[k] + c[k] * (sampled - baseline[k])

    run = tb.Run((S, A), learner, policy=mu, initial=q, frozen=True)
    for _ in range(2):  # nothing may carry over into the second episode
        for k, step in enumerate(steps):
            run.observe(*step, k == 29 and terminated, k == 29, next_action=a[k + 1])
    assert_allclose(run.changes, 2 * expected, atol=1e-12)
    assert_array_equal(run.q, q)


@pytest.mark.parametrize(("n", "lam"), [(1, 1), (3, 1), (4, 0.7), (100, 0.7)])
def test_windows_average_the_n_step_returns(n, lam):
    steps, v = stream(2, 20), np.array([1.0, -2, 3, 0.5])

    def n_step(t, m):
        ahead = steps[t : t + m]
        rewards = sum(0.9**j * step[2] for j, step in enumerate(ahead))
        return rewards + 0.9 ** len(ahead) * v[ahead[-1][3]]

    expected = np.zeros(S)
    for t, (state, *_) in enumerate(steps):
        shorter = (1 - lam) * sum(lam ** (m - 1) * n_step(t, m) for m in range(1, n))
        expected[state] += shorter + lam ** (n - 1) * n_step(t, n) - v[state]
    run = fed(tb.TruncatedTDLambda(gamma=0.9, alpha=1, lam=lam, n=n), steps, initial=v, frozen=True)
    run.flush()
    assert_allclose(run.changes, expected, atol=1e-12)


def episodes(seed):
    """Lists of (s, a, r, s′, a′), each with whether it terminated or was cut."""
    rng = np.random.default_rng(seed)
    for length in rng.integers(1, 9, 40):
        (s, a), r = rng.integers([[S], [A]], size=(2, length + 1)), rng.normal(size=length)
        yield list(zip(s, a, r, s[1:], a[1:], strict=False)), rng.random() < 0.5


def fed_episodes(learner, seed, can_terminate=True, **options):
    run = tb.Run((S, A), learner, **options)
    for steps, terminated in episodes(seed):
        for k, (*step, following) in enumerate(steps, 1 - len(steps)):
            ends = k == 0 and terminated and can_terminate
            run.observe(*step, ends, k == 0, next_action=following)
    return run


@pytest.mark.parametrize("rule", ["td", "off-policy td", "sarsa", "watkins", "retrace", "average"])
def test_online_traces_equal_the_textbook_across_endings(rule):
    pi, mu = np.random.default_rng(0).dirichlet([9] * A, (2, S))
    rates = {"alpha": 0.1, "lam": 0.7, "cutoff": 0}
    traced = {"gamma": 0.9, "replacing": False, **rates}
    learner = {
        "td": tb.TDLambda(**traced),
        "off-policy td": tb.TDLambda(**traced, target=pi),
        "sarsa": tb.SarsaLambda(**traced),
        "watkins": tb.WatkinsQLambda(**traced),
        "retrace": tb.Retrace(**traced, target=pi),
        "average": tb.AverageTDLambda(**rates, beta=0.05),
    }[rule]
    endless, of_actions = rule == "average", rule in ("sarsa", "watkins", "retrace")
    x, rho, gamma = np.zeros((S, A) if of_actions else S), 0.0, 1 if endless else 0.9
    for steps, terminated in episodes(11):
        z = np.zeros_like(x)
        for k, (s, a, r, s2, a2) in enumerate(steps, 1 - len(steps)):
            entry, ratio, following, c = s, pi[s, a] / mu[s, a], x[s2], 1
            if of_actions:
                entry, (following, c) = (
                    (s, a),
                    {
                        "sarsa": (x[s2, a2], 1),
                        "watkins": (x[s2].max(), x[s, a] == x[s].max()),
                        "retrace": (pi[s2] @ x[s2], min(1, ratio)),
                    }[rule],
                )
            z *= gamma * 0.7 * c
            z[entry] += 1
            z *= ratio if rule == "off-policy td" else 1
            goes_on = k < 0 or not terminated or endless
            x += 0.1 * (r - rho + gamma * goes_on * following - x[entry]) * z
            rho += 0.05 * (r - rho) * endless
    run = fed_episodes(learner, 11, can_terminate=not endless, policy=mu)
    assert_allclose(run.q if of_actions else run.v, x, atol=1e-12)


def test_online_n_step_sarsa_equals_the_textbook_across_endings():
    q = np.zeros((S, A))
    for steps, terminated in episodes(12):
        for t, (s, a, *_) in enumerate(steps):
            ahead = steps[t : t + 3]
            target = sum(0.9**j * step[2] for j, step in enumerate(ahead))
            if not (terminated and t + 3 >= len(steps)):
                target += 0.9 ** len(ahead) * q[ahead[-1][3:]]
            q[s, a] += 0.1 * (target - q[s, a])
    assert_allclose(fed_episodes(tb.NStepSarsa(gamma=0.9, n=3), 12).q, q, atol=1e-12)


def test_monte_carlo_by_hand():
    def values(learner):
        run = tb.Run((2, 2), learner, policy=[[0.5, 0.5]] * 2)
        run.observe(0, 0, 1, 0)
        run.observe(0, 0, 2, 1, terminated=True)  # returns 3 and 2, weights 4 and 2
        run.observe(0, 1, 7, 1, terminated=True)  # return 7, weight 0
        return run.v[0]

    off = {"gamma": 1, "target": [0, 0]}
    assert values(tb.MonteCarlo(gamma=1)) == (3 + 7) / 2
    assert values(tb.MonteCarlo(gamma=1, first_visit=False)) == pytest.approx((3 + 2 + 7) / 3)
    assert values(tb.OffPolicyMonteCarlo(**off)) == 3
    assert values(tb.OffPolicyMonteCarlo(**off, weighted=False)) == 4 * 3 / 2
    assert values(tb.OffPolicyMonteCarlo(**off, first_visit=False)) == pytest.approx(16 / 6)


@pytest.mark.filterwarnings("ignore:uncut traces")
@pytest.mark.parametrize("gain_rule", ["gated", "coupled"])
@pytest.mark.parametrize("cut", [False, True])
class TestHuWu:
    @pytest.mark.parametrize("replacing", [False, True])
    def test_r_lambda_equals_dense_traces(self, cut, gain_rule, replacing):
        q, z, rho = np.zeros((S, A)), np.zeros((S, A)), 0.0
        for s, a, r, s2 in stream(3):
            delta, e = (r - rho + q[s2].max() - x for x in (q[s, a], q[s].max()))
            greedy = q[s, a] == q[s].max()
            z *= 0.6 * (greedy or not cut)
            z[s, a] *= not replacing
            q += 0.2 * e * z
            rho += 0.05 * (delta + e * z.sum() if gain_rule == "coupled" else e * greedy)
            q[s, a] += 0.2 * delta
            z[s, a] += 1
        variant = {"cut": cut, "gain_rule": gain_rule, "replacing": replacing}
        run = fed(tb.RLambda(alpha=0.2, beta=0.05, lam=0.6, cutoff=0, **variant), stream(3))
        assert_allclose([*run.q.flat, run.gain], [*q.flat, rho], atol=1e-12)

    def test_ttd_equals_its_procedure(self, cut, gain_rule):
        q, rho, buffer = np.zeros((S, A)), 0.0, []
        for s, a, r, s2 in stream(4):
            h = q.max(1)
            buffer.append((s, a, r, s2, q[s, a] == h[s]))
            move = (r - rho + h[s2] - h[s]) * buffer[-1][4] if gain_rule == "gated" else 0
            if len(buffer) == 6:  # ⌈ln 0.05 / ln 0.6⌉
                g = r - rho + h[s2]
                for j in reversed(range(5)):
                    lam = 0.6 * (buffer[j + 1][4] or not cut)
                    g = buffer[j][2] - rho + lam * g + (1 - lam) * h[buffer[j][3]]
                oldest = buffer.pop(0)[:2]
                move += (g - q[oldest]) * (gain_rule == "coupled")
                q[oldest] += 0.2 * (g - q[oldest])
            rho += 0.05 * move
        learner = tb.TTDLambda(alpha=0.2, beta=0.05, lam=0.6, cut=cut, gain_rule=gain_rule)
        run = fed(learner, stream(4))
        assert_allclose([*run.q.flat, run.gain], [*q.flat, rho], atol=1e-12)


@pytest.mark.parametrize("mdp", [tb.envs.access_control(), tb.envs.ring(8)], ids=repr)
@pytest.mark.parametrize("cut", [False, True])
def test_lambda_zero_is_r_learning_bit_for_bit(mdp, cut):
    plain = tb.learn(mdp, tb.RLearning(), 100_000, seed=1)
    assert plain.gain > 0
    for learner in (
        tb.RLambda(lam=0, cut=cut),
        tb.RLambda(lam=0, cut=cut, replacing=False, cutoff=0),
        tb.TTDLambda(lam=0, cut=cut),
        tb.TTDLambda(lam=0, cut=cut, n=7),
    ):
        run = tb.learn(mdp, learner, 100_000, seed=1)
        assert (run.q.tobytes(), run.gain) == (plain.q.tobytes(), plain.gain)


@pytest.mark.parametrize("lam", [0.0, 0.5, 0.9])
def test_r_lambda_applies_the_lambda_return_less_the_drift_of_h_and_rho(lam):
    """Hu and Wu's equation 5, summed over the visits of a run in which h and ρ do drift."""
    rates = {"alpha": 0.2, "beta": 0.1, "lam": lam, "gain_rule": "coupled"}
    learner = tb.RLambda(**rates, cut=False, replacing=False, cutoff=0)
    steps, run, q, rho = stream(5, 40), tb.Run((S, A), learner), [], []
    for step in steps:
        q.append(run.q)
        rho.append(run.gain)
        run.observe(*step)
    (s, a, r, s2), h, expected = zip(*steps, strict=True), np.max(q, 2), np.zeros((S, A))
    for t in range(40):
        g = [sum(r[t : u + 1]) - (u + 1 - t) * rho[u] + h[u, s2[u]] for u in range(t, 40)]
        averaged = (1 - lam) * sum(lam**n * x for n, x in enumerate(g[:-1]))
        averaged += lam ** (len(g) - 1) * g[-1]
        drift = sum(
            lam**m * (h[u, s[u]] - h[u - 1, s[u]] + m * (rho[u - 1] - rho[u]))
            for m, u in enumerate(range(t + 1, 40), 1)
        )
        expected[s[t], a[t]] += 0.2 * (averaged - q[t][s[t], a[t]] - drift)
    assert_allclose(run.q, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("cut", [False, True])
def test_without_drift_both_learners_apply_equation_5(cut):
    steps, q = stream(6, 60), np.random.default_rng(6).normal(size=(S, A))
    expected, h = np.zeros((S, A)), q.max(1)
    for t, (s, a, r, s2) in enumerate(steps):
        expected[s, a] += r - 0.3 + h[s2] - q[s, a]
        for m, (x, b, paid, x2) in enumerate(steps[t + 1 :], 1):
            if cut and q[x, b] < h[x]:
                break
            expected[s, a] += 0.7**m * (paid - 0.3 + h[x2] - h[x])
    shared = {"alpha": 1, "lam": 0.7, "cut": cut, "gain_rule": "coupled", "initial_gain": 0.3}
    for learner in (tb.RLambda(**shared, replacing=False, cutoff=0), tb.TTDLambda(**shared, n=60)):
        run = fed(learner, steps, initial=q, frozen=True)
        run.flush()
        assert_allclose(run.changes, expected, rtol=0, atol=1e-12)


def test_coupled_gains_follow_the_sum_of_the_table():
    coupled = {"alpha": 0.2, "beta": 0.05, "gain_rule": "coupled"}
    for learner in (
        tb.DifferentialQLearning(eta=0.25),
        *(kind(**coupled, cut=cut) for kind in (tb.RLambda, tb.TTDLambda) for cut in (0, 1)),
    ):
        run = fed(learner, stream(7), initial=1)
        assert run.gain == pytest.approx(0.25 * (run.q - 1).sum(), abs=1e-12)


@pytest.mark.parametrize(
    ("reference", "read"),
    [("mean", np.mean), ("max", np.max), (1, lambda q: q[1].max()), ((2, 1), lambda q: q[2, 1])],
)
def test_rvi_equals_its_definition(reference, read):
    q = np.random.default_rng(8).normal(size=(S, A))
    run = fed(tb.RVIQLearning(alpha=0.3, reference=reference), stream(8), initial=q)
    for s, a, r, s2 in stream(8):
        q[s, a] += 0.3 * (r - read(q) + q[s2].max() - q[s, a])
    assert_allclose([*run.q.flat, run.gain], [*q.flat, read(q)], atol=1e-12)


@pytest.mark.parametrize("kind", [tb.Singh3, tb.Singh4])
def test_singh_equals_its_definition(kind):
    q, rho, greedy_rewards = np.zeros((S, A)), 0.0, []
    for s, a, r, s2 in stream(9):
        greedy_rewards += [r] * int(q[s, a] == q[s].max())
        delta = r - rho + q[s2].max() - q[s, a]
        q[s, a] += 0.1 * delta
        q[1, 2] = 0
        rho = rho + 0.01 * delta if kind is tb.Singh3 else np.mean(greedy_rewards)
    run = fed(kind(reference=(1, 2)), stream(9))
    assert_allclose([*run.q.flat, run.gain], [*q.flat, rho], atol=1e-12)


@pytest.mark.parametrize("auto", [False, True])
def test_h_learning_equals_its_definition(auto):
    counts, paid = np.zeros((S, A, S)), np.zeros((S, A))
    q, h, (rho, kappa) = np.zeros((S, A)), np.zeros(S), (2.0, 0.01) if auto else (0.0, 1.0)
    for s, a, r, s2 in stream(10):
        counts[s, a, s2] += 1
        paid[s, a] += r
        tries = counts[s].sum(1).clip(1)
        lookahead = (paid[s] + counts[s] @ h) / tries
        ranking = q[s] if auto else lookahead
        if ranking[a] == ranking.max():
            rho += kappa * (paid[s, a] / tries[a] - h[s] + h[s2] - rho)
            kappa /= 1 + kappa
        q[s, a] = lookahead[a] - rho
        h[s] = q[s].max() if auto else lookahead.max() - rho
    learner = tb.AutoHLearning(initial_gain=2) if auto else tb.HLearning(gain_rule="gated")
    run = fed(learner, stream(10))
    assert_allclose([*run.v, run.gain], [*h, rho], atol=1e-10)


@pytest.mark.parametrize(
    ("alpha", "rates"),
    [
        (tb.decay(), [1, 1 / 2, 1 / 3]),
        (tb.decay(0.9, end=0.1, scale=0.5, power=2), [0.9, 0.1 + 0.8 / 9, 0.1 + 0.8 / 25]),
        (tb.decay(per="step"), [1, 1 / 3, 1 / 5]),
        (tb.linear(1, 0.5, over=1.25, per="episode"), [1, 0.6, 0.5]),
    ],
)
def test_schedules(alpha, rates):
    run = tb.Run((2, 1), tb.TD0(gamma=0, alpha=alpha), frozen=True)
    for k in range(3):
        run.observe(0, 0, 1, 1)
        run.observe(1, 0, 0, 0, terminated=True)
        assert run.changes[0] == pytest.approx(sum(rates[: k + 1]))
