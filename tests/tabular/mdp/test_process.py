import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabular as tb

P = np.array([[[0.5, 0.5], [0, 1]], [[1, 0], [0, 1]]])
R = np.array([[1.0, 2], [3, 4]])


def edited(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p": edited(P, (1, 0, 0), 0.9)}, "state 1, action 0 sum to 0.9"),
        ({"p": edited(P, 1, 0)}, "state 1, action 0 sum to 0,"),
        ({"p": edited(P, (0, 0), [1.5, -0.5])}, r"p\[0, 0, 1\] is a negative"),
        ({"p": edited(P, (0, 1, 0), np.nan)}, r"p\[0, 1, 0\] is nan"),
        ({"p": P[:, :, :1]}, "shape"),
        ({"r": edited(R, (1, 1), np.inf)}, r"r\[1, 1\] is inf"),
        ({"r": R[0]}, "shape"),
        ({"start": 2}, "start"),
        ({"start": [0.5, 0.6]}, "start sums to 1.1"),
        ({"start": 1, "terminal": [1]}, "which is terminal"),
        ({"terminal": [-1]}, "terminal"),
        ({"terminal": [0, 0]}, "dtype bool"),
        ({"terminal": [0, 1]}, "every state"),
        ({"allowed": [[True, True], [False, False]]}, "allows no action"),
    ],
)
def test_bad_models_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tb.MDP.from_dense(**{"p": P, "r": R} | options)


def test_bad_columns_are_refused():
    with pytest.raises(ValueError, match="share one shape"):
        tb.MDP.from_transitions([0, 0], [0], 0, 1, 0)
    with pytest.raises(ValueError, match=r"next_state\[0\] is 3"):
        tb.MDP.from_transitions([0], 0, [3], 1, 0, shape=(2, 1))
    with pytest.raises(TypeError, match="integers"):
        tb.MDP.from_transitions([0.0], 0, 0, 1, 0)


@pytest.mark.parametrize("terminal", [1, [1], {1}, [False, True]])
def test_a_terminal_state_needs_no_rows_and_pays_nothing(terminal):
    for p in (P, edited(P, 1, 0), edited(P, 1, np.nan)):
        mdp = tb.MDP.from_dense(p, R, terminal=terminal)
        assert_allclose(tb.evaluate_policy(mdp, [0, 0], 1).q, [[2, 2], [0, 0]])


def test_an_action_that_is_not_allowed_may_pay_minus_infinity():
    r = edited(R, (0, 1), -np.inf)
    solution = tb.value_iteration(tb.MDP.from_dense(P, r, allowed=r > -np.inf), 0)
    assert solution.q.tolist() == r.tolist()


@pytest.mark.filterwarnings("error")
def test_tensors_are_read_as_arrays():
    import torch

    mdp = tb.MDP.from_dense(torch.tensor(P).float(), torch.tensor(R), start=torch.tensor(0))
    values = tb.evaluate_policy(mdp, torch.tensor([1, 1]), torch.tensor(0.5)).values
    assert values.tolist() == [6, 8]
    with pytest.raises(TypeError, match="r must be an array of numbers"):
        tb.MDP.from_dense(P, torch.tensor(R, requires_grad=True))


def test_a_tree_needs_no_rows_for_its_leaves():
    # 0 → 1 or leaf 2; 1 → leaf 3 or leaf 4, listed out of order.
    tree = tb.MDP.from_transitions(
        [1, 0, 0, 1], [1, 0, 1, 0], [4, 1, 2, 3], 1.0, [8, 0, 1, 4], [1, 0, 1, 1], start=0
    )
    assert tb.evaluate_policy(tree, np.full((5, 2), 0.5), 1).values.tolist() == [3.5, 6, 0, 0, 0]


def test_float32_probabilities_are_renormalised():
    mdp = tb.MDP.from_dense(np.full((3, 1, 3), 1 / 3, np.float32), np.ones((3, 1)))
    assert_allclose(tb.evaluate_policy(mdp, [0] * 3, 0.9999).values, 10_000, rtol=1e-10)


def test_stepping_by_hand_draws_the_outcomes():
    mdp = tb.MDP.from_transitions(
        0, 0, [0, 1], [0.25, 0.75], [2, -1], [False, True], reward_std=[0, 0.5]
    )
    assert mdp.outcomes(0, 0) == [(0.25, 0, 2, False), (0.75, 1, -1, True)]
    rng = np.random.default_rng(0)
    to, reward, terminated = np.transpose([mdp.step(0, 0, rng) for _ in range(2000)])
    assert to.mean() == pytest.approx(0.75, abs=0.04) and (terminated == to).all()
    assert set(reward[to == 0]) == {2}
    assert_allclose([reward[to == 1].mean(), reward[to == 1].std()], [-1, 0.5], atol=0.06)
    assert mdp.step(0, 0, seed=3) == mdp.step(0, 0, seed=3)
    assert {tb.envs.access_control().reset(rng) for _ in range(30)} == {40, 41, 42, 43}


@pytest.mark.parametrize(
    ("state", "action", "message"), [(-1, 0, "state"), (0, 2, "action"), (1, 1, "not allowed")]
)
def test_a_step_that_does_not_exist_is_refused(state, action, message):
    with pytest.raises(ValueError, match=message):
        tb.envs.puterman_two_states().step(state, action)


def test_a_copy_is_read_only_too():
    mdp = tb.envs.cliff()
    assert mdp.rewards.min() == -100
    for other in (copy.deepcopy(mdp), pickle.loads(pickle.dumps(mdp))):
        assert other.grid == mdp.grid
        assert not any(x.flags.writeable for x in (other.transitions, other.start, other.rewards))
