import gymnasium as gym
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import CliffWalkingEnv
from numpy.testing import assert_allclose

import tabular as tb


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FrozenLake-v1", {}),
        ("CliffWalking-v1", {"is_slippery": True}),
        ("Taxi-v4", {}),
    ],
)
def test_gymnasium_tables_satisfy_the_bellman_equation(name, options):
    env = gym.make(name, **options)
    mdp = tb.MDP.from_gymnasium(env)
    assert_allclose(mdp.start, env.unwrapped.initial_state_distrib)
    for gamma in (0.9, 1):
        v = tb.value_iteration(mdp, gamma).values
        for state, actions in env.unwrapped.P.items():
            q = [
                sum(p * (r + (0 if done else gamma * v[to])) for p, to, r, done in outcomes)
                for outcomes in actions.values()
            ]
            assert v[state] == pytest.approx(max(q), abs=1e-8)


def test_frozen_lake_is_crossed_14_times_in_17():
    mdp = tb.MDP.from_gymnasium(gym.make("FrozenLake-v1"))
    policy = tb.value_iteration(mdp, 1).policy
    assert tb.evaluate_policy(mdp, policy, 1).values[0] == pytest.approx(14 / 17)


@pytest.mark.parametrize(
    ("space", "names"),
    [
        (spaces.Discrete(3, start=-1), [-1, 0, 1]),
        (spaces.Tuple([spaces.Discrete(1), spaces.Discrete(3, start=4)]), [(0, 4), (0, 5), (0, 6)]),
        (spaces.MultiDiscrete([1, 3]), [0, 1, 2]),
    ],
    ids=repr,
)
def test_a_table_may_be_keyed_by_observations_and_lack_a_start(space, names):
    env, (first, second, last) = gym.Env(), names
    env.observation_space, env.action_space = space, spaces.Discrete(2, start=1)
    env.P = {
        second: {2: [(1, last, 4, True)], 1: [(1, last, 3, True)]},
        first: {1: [(1, second, 1, False)], 2: [(1, last, 2, True)]},
    }
    with pytest.warns(UserWarning, match="start="):
        mdp = tb.MDP.from_gymnasium(env)
    assert mdp.start.tolist() == [0.5, 0.5, 0]
    assert tb.value_iteration(mdp, 1).q.tolist() == [[5, 2], [3, 4], [0, 0]]
    assert tb.MDP.from_gymnasium(env, start=0).start.tolist() == [1, 0, 0]


def test_a_table_that_is_not_the_environment_is_refused():
    doubled = gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda r: 2 * r)
    for env, message in [
        (gym.make("Blackjack-v1"), "has no `P`"),
        (gym.make("Taxi-v4", fickle_passenger=True), "fickle"),
        (doubled, "TransformReward"),
    ]:
        with pytest.raises(ValueError, match=message):
            tb.MDP.from_gymnasium(env)


def changed(base, **methods):
    return type("Changed", (base,), methods)


def doubled(self, action):
    state, reward, *rest = super(type(self), self).step(action)
    return state, 2 * reward, *rest


@pytest.mark.parametrize(
    "wrap",
    [
        gym.wrappers.NormalizeReward,
        changed(gym.Wrapper, step=doubled),
        changed(gym.Wrapper, step=lambda self, action: self.env.step(3 - action)),
        changed(gym.Wrapper, reset=lambda self, **_: (0, {})),
        lambda env: changed(gym.wrappers.TimeLimit, step=doubled)(env, 10),
        lambda env: gym.wrappers.TimeLimit(gym.wrappers.NormalizeReward(env), 10),
        lambda _: changed(CliffWalkingEnv, step=doubled)(),
    ],
)
def test_any_code_that_may_change_the_task_is_refused(wrap):
    with pytest.raises(ValueError, match=r"leaves? out what (Changed|NormalizeReward)"):
        tb.MDP.from_gymnasium(wrap(gym.make("CliffWalking-v1")))


def test_wrappers_that_change_nothing_are_fine():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CliffWalking-v1", max_episode_steps=50))
    mdp = tb.MDP.from_gymnasium(changed(gym.Wrapper, name="mine")(env))
    assert tb.value_iteration(mdp, 1).values[36] == pytest.approx(-13)
