"""Runs: seeds, continuing, curves, interruption, live environments and refusals."""

import _thread
import copy
import os
import pickle
import signal
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import tabular as tb
from tabular import envs

MDP = envs.random_mdp(20, 3, termination=0.01, seed=0)
Q_LEARNING = tb.QLearning(gamma=0.9)
ONE_OF_EACH_MEMORY = [
    tb.Sarsa(gamma=0.9, alpha=tb.decay(per="episode")),
    tb.DoubleQLearning(gamma=0.9),
    tb.Retrace(gamma=0.9, target=0.05),
    tb.NStepSarsa(gamma=0.9, n=100),
    tb.MonteCarloControl(gamma=0.9),
    tb.RVIQLearning(reference="max"),
    tb.HLearning(),
    tb.AutoHLearning(initial_gain=3),
]


def same(one, other):
    assert_array_equal(one.q, other.q)
    assert_array_equal(one.returns, other.returns)
    assert (one.gain, one.steps) == (other.gain, other.steps)


@pytest.mark.parametrize("learner", ONE_OF_EACH_MEMORY, ids=lambda x: type(x).__name__)
def test_a_run_continues_exactly_even_from_a_copy(learner):
    whole = tb.learn(MDP, learner, 50_000, seed=1)
    part = tb.learn(MDP, learner, 777, seed=1)
    for run in (pickle.loads(pickle.dumps(part)), copy.deepcopy(part), copy.copy(part), part):
        same(run.learn(1).learn(50_000 - 778), whole)
    assert (tb.learn(MDP, learner, 50_000, seed=2).q != whole.q).any()


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_learns_apart_from_the_original(duplicate, debug):
    run = tb.Run((1, 1), tb.QLearning(gamma=1, alpha=0.5), debug=debug)
    other = duplicate(run)
    other.observe(0, 0, 1, 0, True)
    assert (run.q.item(), run.steps, other.q.item(), other.steps) == (0, 0, 0.5, 1)


def test_a_copy_has_a_live_environment_of_its_own():
    run = tb.learn(gym.make("FrozenLake-v1"), Q_LEARNING, 5, initial=1, seed=0)
    same(copy.copy(run).learn(200), run.learn(200))


@pytest.mark.parametrize("learner", ONE_OF_EACH_MEMORY, ids=lambda x: type(x).__name__)
def test_plain_python_gives_the_compiled_numbers(learner):
    plain, compiled = (tb.learn(MDP, learner, 300, seed=1, debug=each) for each in (True, False))
    assert_array_equal(plain.visits, compiled.visits)
    assert_allclose(plain.q, compiled.q, atol=1e-12)


def test_a_record_of_updates_by_hand():
    learner = tb.TDLambda(gamma=1, alpha=0.5, lam=0.5)
    run = tb.Run((3, 1), learner, initial=[0.25, 0.5, 0], record=True)
    run.observe(0, 0, 0, 1)
    run.observe(1, 0, 1, 2, terminated=True)
    assert str(run.updates).splitlines() == [
        "step  state  action  target  error  before  after",
        "   0      0       -     0.5   0.25    0.25  0.375",
        "   1      0       -   0.875    0.5   0.375    0.5",
        "   1      1       -       1    0.5     0.5   0.75",
    ]
    run = tb.Run((2, 2), tb.QLearning(gamma=0.5, alpha=0.25), initial=4, record=True)
    run.observe(0, 1, 10, 1)
    assert run.updates == [(0, 0, 1, 12, 8, 4, 6)]


def test_softmax_exploration():
    q = [[0, 2 * np.log(3), -np.inf]]
    run = tb.Run((1, 3), Q_LEARNING, initial=q, temperature=2, seed=0)
    shares = np.bincount([run.act(0) for _ in range(5000)], minlength=3) / 5000
    assert_allclose(shares, [0.25, 0.75, 0], atol=0.025)
    assert shares[2] == 0
    learner = tb.ExpectedSarsa(gamma=1, alpha=1)
    run = tb.Run((1, 3), learner, initial=q, temperature=tb.linear(2, 0, over=1), frozen=True)
    for total in (0.75, 0.75 + 1):  # of the better action's value, once the policy is greedy
        run.observe(0, 0, 0, 0)
        assert run.changes[0, 0] == pytest.approx(total * q[0][1])


def test_a_learner_cannot_be_changed_behind_its_runs():
    with pytest.raises(AttributeError, match="replace"):
        Q_LEARNING.alpha = 0.5


def test_a_sweep_equals_single_runs():
    for env in (MDP, gym.make("FrozenLake-v1")):
        runs = tb.sweep(env, Q_LEARNING, 3000, seeds=[5, 3, 4], initial=1, workers=3)
        for seed, run in zip([5, 3, 4], runs, strict=True):
            same(run, tb.learn(env, Q_LEARNING, 3000, seed=seed, initial=1))


@pytest.mark.parametrize("kind", [tb.QLearning, tb.SarsaLambda, tb.NStepSarsa, tb.Retrace])
def test_simulated_live_and_hand_fed_runs_are_the_same_run(kind):
    """Cliff walking is deterministic, so only the learner draws random numbers."""
    env, learner = gym.make("CliffWalking-v1", max_episode_steps=200), kind(gamma=0.99, alpha=0.1)
    simulated = tb.learn(tb.MDP.from_gymnasium(env), learner, 4000, time_limit=200, seed=0)
    same(tb.learn(env, learner, 1500, seed=0).learn(2500), simulated)
    assert simulated.lengths.max() == 200 > simulated.lengths.min()

    run, (state, _) = tb.Run((48, 4), learner, seed=0), env.reset()
    following = None
    for _ in range(4000):
        action = run.act(state) if following is None else following
        next_state, reward, terminated, truncated, _ = env.step(action)
        commits = kind in (tb.SarsaLambda, tb.NStepSarsa) and not terminated
        following = run.act(next_state) if commits else None
        run.observe(state, action, reward, next_state, terminated, truncated, next_action=following)
        state, following = (
            (env.reset()[0], None) if terminated or truncated else (next_state, following)
        )
    same(run, simulated)


def test_a_live_task_restarts_for_an_average_reward_learner():
    env = gym.make("CliffWalking-v1")
    env = gym.wrappers.TransformReward(env, lambda _: float(env.unwrapped.s == 47))
    table = envs.cliff().transitions
    columns = [table[name] for name in table.dtype.names[:4]]
    mdp = tb.MDP.from_transitions(*columns, table["terminated"], start=36, terminal=[47])
    simulated = tb.learn(mdp, tb.RLambda(), 20_000, seed=0)
    same(tb.learn(env, tb.RLambda(), 20_000, seed=0), simulated)
    assert simulated.episodes > 0


def test_evaluating_on_the_runs_own_environment_teaches_it_nothing_false():
    env, cliff = gym.make("CliffWalking-v1"), envs.cliff()
    learner = tb.QLearning(gamma=0.5, alpha=1)
    exact = tb.value_iteration(cliff, 0.5).q
    options = {"initial": exact, "epsilon": 1, "seed": 0}
    run = tb.learn(env, learner, 300, every=5, measure=lambda _: env.reset(), **options)
    assert_allclose(run.q, exact, atol=1e-8)


class Echo(gym.Env):
    """Pays 1 for repeating the observation, in any space."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        shown, given = (spaces.flatten(self.action_space, x) for x in (self.shown, action))
        return self.shown, float((shown == given).all()), True, True, {}


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4, start=-2),
        spaces.MultiDiscrete([2, 3], start=[5, -1]),
        spaces.Box(np.array([-1, 3]), np.array([1, 4]), dtype=np.int8),
        spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Tuple([spaces.Discrete(2, start=1)])),
    ],
    ids=repr,
)
def test_any_discrete_space_works_live(space):
    q = tb.learn(Echo(space), tb.QLearning(gamma=1, alpha=1), 1500, epsilon=1, seed=0).q
    assert_array_equal(q, np.eye(len(q)))


def test_blackjack_works_live():
    run = tb.learn(gym.make("Blackjack-v1"), tb.MonteCarloControl(gamma=1), episodes=3000, seed=0)
    assert run.q.reshape(32, 11, 2, 2)[20, 10, 0].argmax() == 0  # stick on 20


def test_epsilon_greedy_splits_ties_equally():
    q = [[1, 0, 1, -np.inf, 0]]
    run = tb.Run((1, 5), Q_LEARNING, initial=q, epsilon=0.2, seed=0)
    shares = np.bincount([run.act(0) for _ in range(20_000)], minlength=5) / 20_000
    assert_allclose(tb.epsilon_greedy(q, 0.2), [[0.45, 0.05, 0.45, 0, 0.05]])
    assert_allclose(shares, [0.45, 0.05, 0.45, 0, 0.05], atol=0.01)
    assert shares[3] == 0


def test_terminal_states_are_worth_nothing_whatever_the_initial_table():
    run = tb.Run(envs.random_walk(), tb.TD0(gamma=1), initial=0.5)
    assert run.v.tolist() == [0, 0.5, 0.5, 0.5, 0.5, 0.5, 0]


def test_a_state_that_only_ends_the_episode_still_bars_actions():
    allowed = [[True, True], [True, False]]
    mdp = tb.MDP.from_transitions([0, 0, 1], [0, 1, 0], 1, 1, [1, 0, 0], [0, 0, 1], allowed=allowed)
    run = tb.learn(mdp, Q_LEARNING, 100, epsilon=1, seed=0)
    assert (run.visits > 0).tolist() == allowed


def test_a_flush_just_after_a_restart_records_no_empty_episode():
    run = tb.learn(envs.corner_grid(), tb.RLambda(), episodes=2, seed=0)
    run.flush()
    assert run.episodes == 2


def test_a_curve_keeps_measurements_of_different_shapes():
    run = tb.learn(MDP, Q_LEARNING, 10, every=10, measure=lambda r: r.v).learn(10, every=10)
    assert [np.shape(each) for each in run.curve.measured] == [(20,), ()]


def test_curves():
    run = tb.learn(envs.two_loops(), tb.RLearning(), 25_000, every=10_000, measure=lambda r: r.q)
    last = run.learn(5000, every=10_000, measure=lambda r: r.q)
    assert run.curve.steps.tolist() == [10_000, 20_000, 30_000]
    assert run.curve.reward[-1] == pytest.approx(0.39, abs=0.005)  # 1 loop in 20 is the worse one
    assert run.curve.gain[-1] == last.gain
    assert_array_equal(run.curve.measured[-1], last.q)
    run = tb.learn(envs.corner_grid(), tb.QLearning(gamma=1), episodes=1000, seed=0)
    assert_array_equal(run.returns, -run.lengths)
    assert (len(run.returns), run.lengths.sum(), run.visits.sum()) == (1000, run.steps, run.steps)


def test_ctrl_c_leaves_a_run_that_continues(request):
    # A process started in the background ignores Ctrl-C, and these runs would never end.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    tb.learn(MDP, Q_LEARNING, 1)
    for start, found in (
        (lambda: tb.learn(MDP, Q_LEARNING, 10**15, seed=0), lambda stop: stop.run),
        (lambda: tb.sweep(MDP, Q_LEARNING, 10**15, seeds=range(4)), lambda stop: stop.runs[0]),
    ):
        with pytest.raises(KeyboardInterrupt) as caught:
            threading.Timer(0.3, _thread.interrupt_main).start()
            start()
        run = found(caught.value).learn(10)
        same(run, tb.learn(MDP, Q_LEARNING, run.steps, seed=0))


def test_a_second_process_compiles_nothing_and_loads_no_torch():
    tb.learn(MDP, tb.Sarsa(gamma=0.9), 1)
    script = (
        "import sys, tabular as tb; tb.learn(tb.envs.cliff(), tb.Sarsa(gamma=0.9), 100);"
        "assert not {'torch', 'gymnasium'} & set(sys.modules)"
    )
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    log = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "data loaded" in log and "saved" not in log


def test_divergence_is_an_error_that_stays():
    run = tb.Run(envs.access_control(), tb.DifferentialQLearning(alpha=1, eta=3), seed=0)
    for _ in range(2):
        with pytest.raises(tb.DivergenceError, match="DifferentialQLearning diverged"):
            run.learn(10_000)
    assert run.steps < 100


PAYING_LOOP = tb.MDP.from_transitions(0, [0, 1], [0, 1], 1, [1, 0], [False, True])
CLIFF, UP = envs.cliff(), [0] * 48


@pytest.mark.parametrize(
    ("env", "learner", "options", "message"),
    [
        (envs.ring(), tb.QLearning(gamma=1), {}, "proper policy"),
        (PAYING_LOOP, tb.QLearning(gamma=1), {}, "infinite"),
        (CLIFF, tb.TD0(gamma=1), {"policy": UP, "time_limit": 5}, "proper policy"),
        (envs.ring(), tb.MonteCarloControl(gamma=0.9), {}, "time_limit"),
        (envs.ring(), Q_LEARNING, {"steps": None, "episodes": 1}, "no episode ends"),
        (CLIFF, tb.TD0(gamma=0.9), {}, "needs policy="),
        (CLIFF, tb.TD0(gamma=0.9, target=[1] * 48), {"policy": UP}, "no coverage"),
        (CLIFF, Q_LEARNING, {"policy": UP, "epsilon": 0.1}, "no effect"),
        (CLIFF, Q_LEARNING, {"epsilon": 1.5}, "epsilon"),
        (CLIFF, Q_LEARNING, {"epsilon": tb.decay(2)}, "epsilon"),
        (CLIFF, Q_LEARNING, {"epsilon": 0.1, "temperature": 1}, "only one"),
        (CLIFF, Q_LEARNING, {"policy": UP, "temperature": 1}, "no effect"),
        (CLIFF, Q_LEARNING, {"temperature": -1}, "temperature"),
        (CLIFF, Q_LEARNING, {"initial": np.nan}, "initial"),
        (CLIFF, Q_LEARNING, {"initial": np.zeros(48)}, "shape"),
        (CLIFF, Q_LEARNING, {"steps": -1}, "steps"),
        (CLIFF, Q_LEARNING, {"steps": None}, "how long"),
        (CLIFF, Q_LEARNING, {"measure": len}, "every="),
        (CLIFF, tb.Singh3(reference=(48, 0)), {}, "reference state"),
        (CLIFF, tb.HLearning(), {"frozen": True}, "frozen"),
        ((3, 2), Q_LEARNING, {}, "no environment"),
    ],
)
def test_runs_that_cannot_be_right_are_refused(env, learner, options, message):
    with pytest.raises(ValueError, match=message):
        tb.learn(env, learner, **{"steps": 10} | options)


def test_a_loop_that_costs_more_than_it_pays_is_fine():
    mdp = tb.MDP.from_transitions(
        [0, 0, 1, 1], [0, 1, 0, 1], [1, 2, 0, 2], 1, [1, 0, -2, 0], terminal=[2]
    )
    run = tb.learn(mdp, tb.QLearning(gamma=1, alpha=1), 1000, seed=0, epsilon=1)
    assert run.v.tolist() == [1, 0, 0]


def test_bad_environments_are_refused():
    with pytest.raises(TypeError, match="discrete spaces"):
        tb.learn(gym.make("CartPole-v1"), Q_LEARNING, 1)
    lake = gym.make("FrozenLake-v1")
    with pytest.raises(ValueError, match="reward of nan"):
        tb.learn(gym.wrappers.TransformReward(lake, lambda _: np.nan), Q_LEARNING, 1)
    with pytest.raises(ValueError, match="outside Discrete"):
        tb.learn(gym.wrappers.TransformObservation(lake, lambda _: 16, None), Q_LEARNING, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tb.QLearning(gamma=1.01), "gamma"),
        (lambda: tb.QLearning(gamma=0.9, alpha=float("nan")), "alpha"),
        (lambda: tb.NStepTD(gamma=0.9, n=0), "n must"),
        (lambda: tb.RLambda(lam=1, replacing=False), "lam < 1"),
        (lambda: tb.RLambda(gain_rule="other"), "gain_rule"),
        (lambda: tb.TTDLambda(lam=1), "window"),
        (lambda: tb.decay(per="day"), "per"),
        (lambda: tb.linear(1, 0, over=0), "above 0"),
    ],
)
def test_bad_parameters_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tb.QLearning(gamma=None), "gamma must be a number"),
        (lambda: tb.Run(MDP, tb.Singh3(reference=3)), "reference must be a"),
        (lambda: tb.Run(MDP, Q_LEARNING, seed="1"), "seed must be an integer"),
        (lambda: tb.Run((1, 2, 3), Q_LEARNING), r"shape \(S, A\)"),
        (lambda: tb.sweep(MDP, Q_LEARNING, 1, seeds=4), r"range\(4\)"),
        (lambda: tb.MDP.from_gymnasium("FrozenLake-v1"), "Gymnasium environment"),
    ],
)
def test_the_wrong_kind_of_argument_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    ("learner", "step", "message"),
    [
        (Q_LEARNING, (3, 0, 0, 0), "state"),
        (Q_LEARNING, (1, -1, 0, 0), "action"),
        (Q_LEARNING, (1, 0, np.inf, 0), "reward"),
        (Q_LEARNING, (1, 0, 0, -1), "next_state"),
        (tb.Sarsa(gamma=0.9), (1, 0, 0, 0, False, True), "next_action"),
        (tb.WatkinsQLambda(gamma=0.9), (2, 0, 0, 0), "led to state 1"),
        (tb.RLearning(), (1, 0, 0, 0, True), "never end"),
        (tb.TD0(gamma=0.9, target=[0, 0, 0]), (1, 0, 0, 0), "probability="),
    ],
)
def test_a_bad_transition_is_refused_and_changes_nothing(learner, step, message):
    run = tb.Run((3, 2), learner)
    run.observe(0, 0, 1.0, 1, next_action=0, probability=0.5)
    before = pickle.dumps(run)
    with pytest.raises(ValueError, match=message):
        run.observe(*step)
    assert pickle.dumps(run) == before
