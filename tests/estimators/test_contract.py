"""Known faults of return code, on numbers worked by hand, and the errors for bad input."""

import math

import pytest
import torch
from torch import tensor

import lmcredit as lc

pytestmark = [
    pytest.mark.usefixtures("each_backend"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),  # its interpreter, at NaN filler
]
NAN = math.nan
CUT = {"truncated": True, "gamma": 0.5}

# rewards, values, mask, settings (γ = λ = 1 and terminated, unless given), λ-returns
FAULTS = {
    "a gap ends the episode": ([0, 0, 2], [0, 0, 0], [1, 0, 1], {"gamma": 0.5}, [1, 0, 2]),
    "a gap's values are used": (
        [0, 0, 0, 1],
        [0.2, 9, 9, 0.6],
        [1, 0, 0, 1],
        {"lam": 0.5},
        [0.8, 0, 0, 1],
    ),
    "a gap uses up discount": ([0, 0, 0, 1], [0] * 4, [1, 0, 0, 1], {"gamma": 0.5}, [0.5, 0, 0, 1]),
    "a gap is worth 0": (
        [0] * 101 + [1],
        [1] * 102,
        [1, *[0] * 100, 1],
        {"lam": 0.95},
        [1, *[0] * 100, 1],
    ),
    "bootstrap from padding": ([0, 1, 0], [0.2, 0.6, 9], [1, 1, 0], {"lam": 0.5}, [0.8, 1, 0]),
    "masked NaN spreads": ([1, NAN], [0.1, NAN], [1, 0], {}, [1, 0]),
    "values shifted": ([0, 0, 1], [0.2, 0.4, 0.6], [1, 1, 1], {"lam": 0}, [0.4, 0.6, 1]),
    "truncation as the end": ([0, 0], [5, 7], [1, 1], {**CUT, "bootstrap": [0.8]}, [0.2, 0.4]),
    "bootstrap after the end": ([1], [0], [1], {"truncated": [False], "bootstrap": [NAN]}, [1]),
    "discount from column 0": ([1, 1, 1], [0, 0, 0], [1, 1, 1], {"gamma": 0.5}, [1.75, 1.5, 1]),
    "gamma shifted": ([0, 0, 1], [0] * 3, [1] * 3, {"gamma": [[0.5, 0.9, 0.1]]}, [0.45, 0.9, 1]),
    "gamma per row": ([0, 0, 1], [0] * 3, [1] * 3, {"gamma": [0.5]}, [0.25, 0.5, 1]),
    "return from a whitened advantage": ([1], [0.3], [1], {}, [1]),
    "gamma of 0": ([1, 2], [3, 4], [1, 1], {"gamma": 0}, [1, 2]),
    "gain counted in gaps": (
        [1, 0, 1],
        [0] * 3,
        [1, 0, 1],
        {"truncated": True, "bootstrap": [2.0], "gain": 0.25},
        [3.5, 0, 2.75],
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_returns(fault):
    *row, settings, expected = FAULTS[fault]
    rewards, values, mask = (tensor([x], dtype=torch.float32) for x in row)
    settings = {k: tensor(x) if isinstance(x, list) else x for k, x in settings.items()}
    settings = {"lam": 1.0, "truncated": False, **settings}
    advantages, returns = lc.gae(rewards, values, mask, **settings)
    assert returns[0].tolist() == pytest.approx(expected)
    torch.testing.assert_close(advantages, (returns - values).where(mask == 1, 0))
    torch.testing.assert_close(lc.n_step_returns(rewards, values, mask, 500, **settings), returns)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [([1, 1, 1, 0], [0, 0, 1, 0]), ([0, 1, 0, 1], [0, 0, 0, 1]), ([0, 0, 0, 0], [0, 0, 0, 0])],
)
def test_a_score_lands_on_the_last_action(mask, expected):
    assert lc.place_scores(tensor([1.0]), tensor([mask])).tolist() == [expected]


def test_folding_carries_across_a_long_gap_and_names_bad_input():
    rewards, mask = torch.zeros(1, 100), torch.zeros(1, 100)
    mask[0, [3, 90]], rewards[0, [0, 3, 70, 71, 99]] = 1, tensor([8, 1, 2, torch.inf, 4])
    assert lc.fold_rewards(rewards, mask).tolist() == [[0] * 3 + [3] + [0] * 86 + [4] + [0] * 9]
    with pytest.raises(ValueError, match="mask is 2 at row 0, position 3"):
        lc.fold_rewards(rewards, 2 * mask)
    mask[0, 71] = 1
    with pytest.raises(ValueError, match="rewards is inf at row 0, position 71"):
        lc.fold_rewards(rewards, mask)


def test_folding_stays_inside_an_episode():
    rewards, mask = tensor([1, 2, NAN, 4, 8, 16, 32]), tensor([1, 0, 0, 0, 0, 1, 0])
    assert lc.fold_rewards(rewards, mask, tensor([0, 4, 7])).tolist() == [7, 0, 0, 0, 0, 48, 0]


def test_step_scores():
    mask, scores = tensor([[1, 1, 0, 1, 1], [0, 1, 1, 1, 0]]), tensor([[1, 2], [3, NAN]])
    assert lc.place_step_scores(scores, mask).tolist() == [[0, 1, 0, 0, 2], [0, 0, 0, 3, 0]]
    packed = lc.place_step_scores(scores, mask.flatten(), cu_seqlens=tensor([0, 5, 10]))
    assert packed.tolist() == [0, 1, 0, 0, 2, 0, 0, 0, 3, 0]
    steps = tensor([[4, 5, 9, 5, 5], [0, 0, 0, 0, 0]])
    assert lc.place_step_scores(scores, mask, steps).tolist() == [[1, 0, 0, 0, 2], [0, 0, 0, 3, 0]]
    with pytest.raises(ValueError, match="row 1, position 1: the row has no such step"):
        lc.place_step_scores(tensor([[1, 2], [3, 4]]), mask)
    with pytest.raises(ValueError, match="steps is 2 at row 0"):
        lc.place_step_scores(scores[:, :1], mask)


def test_masks_and_endings_from_ids():
    ids = tensor([[5, 6, 2, 2], [5, 3, 0, 0], [5, 6, 7, 2], [5, 6, 7, 8]])
    mask, truncated = lc.completion_mask(ids, [2, 3])
    assert mask.tolist() == [[1, 1, 1, 0], [1, 1, 0, 0], [1, 1, 1, 1], [1, 1, 1, 1]]
    assert truncated.tolist() == [False, False, False, True]


def test_statistics():
    whitened = lc.whiten(tensor([1, 3, 0, NAN]), tensor([1, 1, 0, 0]))
    assert whitened.tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5, 0, 0])
    for dtype in (torch.float32, torch.float64):
        assert not lc.whiten(torch.full((1, 11), 0.9, dtype=dtype), torch.ones(1, 11)).any()
        scores, groups = tensor([0.7] * 7 + [1, 3, 5], dtype=dtype), tensor([9] * 7 + [4, 4, -2])
        assert lc.rloo(scores, groups).tolist() == [0] * 7 + [-2, 2, 0]
        advantages = lc.grpo(scores, groups, eps=0)
        assert advantages.tolist() == pytest.approx(
            [0] * 7 + [-(0.5**0.5), 0.5**0.5, 0], abs=0, rel=1e-6
        )
    assert not lc.whiten(tensor([[3.0, 4.0]]), tensor([[1, 0]])).any()
    far = lc.whiten(tensor([[1e7, 1e7 + 2]]), torch.ones(1, 2))
    assert far[0].tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5])


@pytest.mark.parametrize("validate", [True, False])
def test_a_row_with_no_score_moves_no_baseline(validate):
    groups = tensor([0, 0, 0, 1, 1, 2])
    for scores in ([1, None, 0, None, 5, None], tensor([1, NAN, 0, NAN, 5, NAN])):
        assert lc.rloo(scores, groups, validate=validate).tolist() == [1, 0, -1, 0, 0, 0]
        advantages = lc.grpo(scores, groups, validate=validate)
        assert advantages.tolist() == pytest.approx([0.5**0.5, 0, -(0.5**0.5), 0, 0, 0], rel=1e-5)


@pytest.mark.parametrize("huge", [1e30, math.inf])
def test_nothing_leaks_into_a_window_an_episode_or_a_row(huge):
    rewards, ones = torch.ones(40), torch.ones(40)
    rewards[21] = huge
    options = {"truncated": False, "validate": False}
    windows = lc.n_step_returns(rewards[None], 0 * ones[None], ones[None], 5, **options)[0]
    if huge < math.inf:
        assert windows[:17].tolist() + windows[22:36].tolist() == [5] * 31
    packed = lc.mc_returns(rewards, ones, cu_seqlens=tensor([0, 21, 22, 40]), **options)
    assert packed.tolist() == [*range(21, 0, -1), pytest.approx(huge), *range(18, 0, -1)]
    rows = lc.mc_returns(rewards.view(4, 10), ones.view(4, 10), **options)
    assert rows[[0, 1, 3]].tolist() == [list(range(10, 0, -1))] * 3


def test_half_precision_does_not_accumulate():
    rewards = torch.full((1, 4096), 0.001, dtype=torch.bfloat16)
    expected = torch.arange(4096, 0, -1) * rewards.double()
    returns = lc.mc_returns(rewards, torch.ones(1, 4096), truncated=False)
    assert (returns - expected).abs().max() < 1e-6


@pytest.mark.filterwarnings("error")
def test_results_are_detached_and_inputs_unchanged():
    x, bootstrap = torch.rand(2, 3, requires_grad=True), torch.rand(2, requires_grad=True)
    mask, before = torch.ones(2, 3), x.detach().clone()
    rate = tensor(0.5, requires_grad=True)
    options = {"truncated": tensor([1, 1]), "bootstrap": bootstrap, "gamma": x, "gain": rate}
    results = [
        *lc.gae(x, x, mask, rate, **options),
        *lc.turn_gae(x, x, mask, **options),
        *lc.vtrace(x, x, mask, x, **options),
        lc.n_step_returns(x, x, mask, 2, **options),
        lc.place_scores(bootstrap, mask),
        lc.fold_rewards(x, mask),
        lc.whiten(x, mask),
        lc.grpo(bootstrap, tensor([0, 0])),
    ]
    assert not any(result.requires_grad for result in results)
    assert torch.equal(x, before) and mask.all()


@pytest.mark.parametrize("estimator", [lc.gae, lc.n_step_returns, lc.turn_gae])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [[0, 0], [0, 1]]}, "rewards is 1 at row 1, position 1.*fold_rewards.*KL"),
        ({"rewards": [[0, NAN], [0, 0]]}, "rewards is nan at row 0, position 1"),
        ({"values": [[0, 0], [math.inf, 0]], "lam": 0}, "values is inf at row 1, position 0"),
        ({"values": [[0, NAN], [0, 0]], "gamma": 0}, "values is nan at row 0, position 1"),
        ({"values": [[0, 0]]}, r"values has shape \[1, 2\] but mask has \[2, 2\]"),
        ({"mask": [[1, 2], [1, 0]]}, "mask is 2 at row 0, position 1"),
        ({"mask": [[1, 0.5], [1, 0]]}, "mask is 0.5 at row 0, position 1"),
        ({"gamma": 1.5}, "gamma is 1.5"),
        ({"gamma": [[1, -0.1], [1, 1]]}, "gamma is -0.1 at row 0, position 1"),
        ({"gamma": [[1, NAN], [1, 1]]}, "gamma is nan at row 0, position 1"),
        ({"gamma": [[1], [1]]}, "gamma has shape"),
        ({"lam": NAN}, "lam is nan"),
        ({"lam": [0.5, 2]}, "lam is 2 at row 1"),
        ({"lam": [0.5]}, "lam has shape"),
        ({"truncated": True}, "bootstrap is required"),
        ({"truncated": [False, False]}, "bootstrap is required"),
        ({"truncated": [0, 2], "bootstrap": [0, 0]}, "truncated is 2 at row 1"),
        ({"truncated": [0, 1], "bootstrap": [NAN, NAN]}, "bootstrap is nan at row 1"),
        ({"truncated": True, "bootstrap": [[0], [0]]}, "bootstrap has shape"),
        ({"gain": 0.1}, "length penalty"),
        ({"gain": 0.1, "truncated": [1, 0], "bootstrap": [0, 0]}, "at row 1.*length penalty"),
        ({"cu_seqlens": [0, 4]}, r"flat \[N\]"),
    ],
)
def test_bad_input_is_named(estimator, change, message):
    zeros = [[0.0, 0], [0, 0]]
    given = {
        "rewards": zeros,
        "values": zeros,
        "mask": [[1, 1], [1, 0]],
        "truncated": False,
        **change,
    }
    with pytest.raises(ValueError, match=message):
        estimator(**{k: tensor(x) if isinstance(x, list) else x for k, x in given.items()})


def test_importance_weights_that_overflow_are_refused():
    ones = torch.ones(1, 200)
    assert lc.vtrace(ones, ones, ones, 1e38 * ones, truncated=False).returns[0, 0] == 200
    with pytest.raises(ValueError, match="row 0, position 0: weights above 1 multiply"):
        lc.vtrace(ones, ones, ones, ones, max_ratio=2, truncated=False)


def test_more_bad_input():
    x, mask = tensor([0.0, 0, 1]), tensor([1, 1, 0])
    for bounds in ([1, 3], [0, 2], [0, 3, 2, 3], [0, 9]):
        with pytest.raises(ValueError, match="cu_seqlens is"):
            lc.mc_returns(0 * x, mask, truncated=False, cu_seqlens=tensor(bounds))
    with pytest.raises(ValueError, match=r"episode 1, position 1 \(flat index 2\)"):
        lc.mc_returns(x, mask, truncated=False, cu_seqlens=tensor([0, 1, 3]))
    assert not lc.mc_returns(x[None], mask[None], truncated=False, validate=False).any()
    with pytest.raises(TypeError, match="truncated"):
        lc.mc_returns(x[None], mask[None])
    with pytest.raises(TypeError, match="truncated must be"):
        lc.mc_returns(x[None], mask[None], truncated=None)
    with pytest.raises(ValueError, match="n is 0"):
        lc.n_step_returns(x[None], x[None], mask[None], 0, truncated=False)
    for bad in (math.inf, NAN):
        with pytest.raises(ValueError, match=f"log_ratios is {bad} at row 0, position 0"):
            lc.vtrace(0 * x[None], x[None], mask[None], x[None] + bad, truncated=False)
    with pytest.raises(ValueError, match="scores is inf at row 1"):
        lc.grpo(tensor([NAN, math.inf]), tensor([0, 1]))
    with pytest.raises(TypeError, match="groups must hold integers"):
        lc.rloo(x, x)
