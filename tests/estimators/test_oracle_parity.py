"""Every estimator against the float64 oracle, on every back end."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lmcredit as lc
from lmcredit.testing import oracle
from lmcredit.testing.strategies import masked_batches

pytestmark = [
    pytest.mark.usefixtures("each_backend"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),  # its interpreter, at NaN filler
]
# Each mix of dtypes is another compilation, so masks and numbers vary together.
batches = masked_batches(
    max_length=36, dtypes=[torch.float32, torch.bfloat16, torch.float16], mask_dtypes=[torch.bool]
) | masked_batches(
    max_length=36,
    dtypes=[torch.float64],
    mask_dtypes=[torch.float32, torch.uint8, torch.int32, torch.bfloat16],
    tensor_settings=False,
)
quick = settings(max_examples=25)


def assert_matches(actual, expected, like, mask):
    assert actual.dtype == (torch.float64 if like.dtype == torch.float64 else torch.float32)
    assert actual.device == like.device
    assert not actual[mask == 0].any()
    tolerance = 1e-11 if actual.dtype == torch.float64 else 3e-7
    scale = max(1.0, float(expected.abs().max())) if expected.numel() else 1.0
    torch.testing.assert_close(actual.double().cpu(), expected, rtol=0, atol=tolerance * scale)


@quick
@given(batches)
def test_mc_returns(b):
    expected = oracle.mc_returns(b.rewards, b.mask, **b.options)
    assert_matches(lc.mc_returns(b.rewards, b.mask, **b.options), expected, b.rewards, b.mask)


@settings(max_examples=40)
@given(batches)
def test_gae_and_lambda_returns(b):
    arguments, options = (b.rewards, b.values, b.mask), {"lam": b.lam, **b.options}
    expected, actual = oracle.gae(*arguments, **options), lc.gae(*arguments, **options)
    assert_matches(actual.advantages, expected.advantages, b.rewards, b.mask)
    assert_matches(actual.returns, expected.returns, b.rewards, b.mask)
    assert_matches(lc.lambda_returns(*arguments, **options), expected.returns, b.rewards, b.mask)


@settings(max_examples=60)
@given(batches, st.integers(1, 38))
def test_n_step_returns(b, n):
    arguments, options = (b.rewards, b.values, b.mask), {"n": n, "lam": b.lam, **b.options}
    expected = oracle.n_step_returns(*arguments, **options)
    assert_matches(lc.n_step_returns(*arguments, **options), expected, b.rewards, b.mask)


@quick
@given(batches, st.sampled_from([1.0, 0.5, 1.5]))
def test_vtrace(b, max_ratio):
    log_ratios = (b.values / 8).masked_fill(b.values == 1, -math.inf)
    options = {"log_ratios": log_ratios, "max_ratio": max_ratio, "lam": b.lam, **b.options}
    expected = oracle.vtrace(b.rewards, b.values, b.mask, **options)
    for pair in zip(lc.vtrace(b.rewards, b.values, b.mask, **options), expected, strict=True):
        torch.testing.assert_close(pair[0].double().cpu(), pair[1], rtol=1e-5, atol=1e-4)


@quick
@given(batches)
def test_placing_folding_and_whitening(b):
    packing = b.options["cu_seqlens"]
    episodes = len(b.mask) if packing is None else len(packing) - 1
    scores = torch.arange(1, episodes + 1).to(b.values.dtype)
    for name, arguments in [
        ("place_scores", (scores, b.mask, packing)),
        ("fold_rewards", (b.values, b.mask, packing)),
        ("whiten", (b.values, b.mask)),
    ]:
        expected = getattr(oracle, name)(*arguments)
        assert_matches(getattr(lc, name)(*arguments), expected, b.values, b.mask)


@quick
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0.7, 0.0]) | st.floats(-8, 8, width=32),
            st.sampled_from([0, 1, -1, 3]) | st.sampled_from([2**62, -(2**63), 2**40]),
            st.booleans(),
        )
    )
)
def test_group_baselines(rows):
    scores, groups, keep = (
        torch.tensor([row[column] for row in rows], dtype=dtype)
        for column, dtype in enumerate([torch.float32, torch.int64, torch.bool])
    )
    for name, options in [("grpo", {}), ("grpo", {"scale": False}), ("rloo", {})]:
        ours, reference = getattr(lc, name), getattr(oracle, name)
        expected = reference(scores, groups, **options)
        assert_matches(ours(scores, groups, **options), expected, scores, keep | True)
        kept = ours(scores.where(keep, math.nan), groups, keep=keep, **options)
        assert not kept[~keep].any()
        expected = reference(scores[keep], groups[keep], **options)
        assert_matches(kept[keep], expected, scores, keep[keep])


@pytest.mark.parametrize("n", [1, 8, 15, 16, 17, 64, 333, 10**9])
def test_long_gapped_strided_rows(n):
    torch.manual_seed(n)
    mask = (torch.rand(3, 70) < 0.7).repeat_interleave(11, dim=1)
    rewards, values = torch.randn(770, 3).T * mask, torch.randn(3, 1540)[:, ::2]
    options = {
        "gamma": 0.999,
        "lam": 0.99,
        "truncated": torch.tensor([True, False, True]),
        "bootstrap": torch.randn(3),
    }
    expected = oracle.n_step_returns(rewards, values, mask, n=n, **options)
    assert_matches(lc.n_step_returns(rewards, values, mask, n, **options), expected, rewards, mask)
    if n > 770:
        assert_matches(lc.lambda_returns(rewards, values, mask, **options), expected, rewards, mask)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)])
def test_empty_batches(shape):
    x, mask = torch.zeros(shape), torch.ones(shape, dtype=torch.bool)
    for result in [
        *lc.gae(x, x, mask, truncated=False),
        *lc.turn_gae(x, x, mask, truncated=False),
        *lc.vtrace(x, x, mask, x, truncated=False),
        lc.n_step_returns(x, x, mask, truncated=True, bootstrap=torch.ones(shape[0])),
        lc.place_scores(torch.ones(shape[0]), mask),
        lc.fold_rewards(x, mask),
        lc.whiten(x, mask),
    ]:
        assert result.shape == shape


def test_whitening_a_batch_of_several_parts():
    torch.manual_seed(0)
    mask = (torch.rand(3, 40_000) < 0.7) & torch.tensor([[False], [True], [True]])
    x = 1e4 + torch.randn(3, 40_000, dtype=torch.float64) + torch.arange(3)[:, None]
    expected = (x - x[mask].mean()) / (x[mask].var() + 1e-8).sqrt()
    torch.testing.assert_close(lc.whiten(x, mask), expected * mask)
    assert not lc.whiten(0 * x + 0.7, mask).any()


def test_many_short_rows():
    torch.manual_seed(0)
    mask = torch.rand(70, 10) < 0.8
    rewards, values = torch.randn(2, 70, 10) * mask
    options = {"lam": torch.rand(70), "truncated": mask[:, 0], "bootstrap": values[:, 1]}
    expected = oracle.gae(rewards, values, mask, **options).advantages
    assert_matches(lc.gae(rewards, values, mask, **options).advantages, expected, rewards, mask)


def test_rows_longer_than_any_block():
    torch.manual_seed(0)
    mask, bounds = torch.rand(3200) < 0.9, torch.tensor([0, 1024, 1024, 3073, 3200])
    rewards, values = torch.randn(3200) * mask, torch.randn(3200)
    options = {"lam": 0.999, "truncated": True, "bootstrap": torch.randn(4), "cu_seqlens": bounds}
    expected = oracle.gae(rewards, values, mask, **options).advantages
    assert_matches(lc.gae(rewards, values, mask, **options).advantages, expected, rewards, mask)


@pytest.mark.parametrize("n", [1, 5, 16, 300])
def test_windows_on_rows_taken_in_stretches(n):
    torch.manual_seed(n)
    mask = torch.rand(2, 5500) < torch.tensor([[1.0], [0.9]])
    mask[1, 2280:2500] = False  # a gap where the first stretch ends
    rewards, values = torch.randn(2, 2, 5500, dtype=torch.float64) * mask
    cut = {"truncated": True, "bootstrap": torch.tensor([2.0, -3.0])}
    actual = lc.n_step_returns(rewards, values, mask, n, **cut)
    for row, actions in enumerate(mask):
        sums = torch.cat([rewards.new_zeros(1), rewards[row, actions].cumsum(0)])
        after = torch.cat([values[row, actions], cut["bootstrap"][row, None]])
        end = (torch.arange(len(sums) - 1) + n).clamp(max=len(sums) - 1)
        torch.testing.assert_close(actual[row, actions], sums[end] - sums[:-1] + after[end])
    assert not actual[~mask].any()


def test_importance_weights_over_the_whole_range():
    log_ratios = torch.linspace(-700, 700, 101, dtype=torch.float64)[:, None] / torch.tensor(
        [1, 99]
    )
    ones = torch.ones_like(log_ratios)
    weights = lc.vtrace(ones, 0 * ones, ones, log_ratios, 0.0, 1e300, truncated=False).advantages
    torch.testing.assert_close(weights, log_ratios.exp().clamp(max=1e300), rtol=1e-12, atol=0)


@quick
@given(batches, st.sampled_from([None, 3, 100]))
def test_turn_gae(b, span):
    """Against GAE over a list of turns built by hand; `span` tokens share an id."""
    packing, size = b.options["cu_seqlens"], b.mask.numel()
    bounds = range(0, size + 1, b.mask.shape[-1] or 1) if packing is None else packing.tolist()
    turns, counts = [], [0]
    for start, end in itertools.pairwise(bounds):
        actions = [at for at in range(start, end) if b.mask.flatten()[at]]
        runs = itertools.groupby(
            enumerate(actions), lambda x: x[1] // span if span else x[1] - x[0]
        )
        turns += [[at for _, at in run] for _, run in runs]
        counts.append(len(turns))
    r, v = b.rewards.flatten().double(), b.values.flatten().double()
    gamma = (torch.ones_like(b.mask).double() * b.options["gamma"]).flatten()
    table = [[r[turn].sum(), v[turn[0]], gamma[turn[-1]], 1.0] for turn in turns]
    r, v, gamma, mask = torch.tensor(table, dtype=torch.float64).view(-1, 4).T
    options = b.options | {"gamma": gamma, "cu_seqlens": torch.tensor(counts)}

    ids = span and torch.arange(size).view(b.mask.shape) // span
    actual = lc.turn_gae(b.rewards, b.values, b.mask, b.lam, ids, **b.options)
    for ours, by_turn in zip(actual, oracle.gae(r, v, mask, lam=b.lam, **options), strict=True):
        expected = torch.zeros(size, dtype=torch.float64, device="cpu")
        for turn, number in zip(turns, by_turn, strict=True):
            expected[turn] = number
        assert_matches(ours, expected.view(b.mask.shape), b.rewards, b.mask)
