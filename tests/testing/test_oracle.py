"""The oracle against numbers worked by hand."""

import math

import pytest
import torch

from lmcredit.testing import oracle


def row(*numbers):
    return torch.tensor([numbers], dtype=torch.float64)


def assert_equal(actual, *numbers):
    assert actual.dtype == torch.float64
    assert actual.flatten().tolist() == pytest.approx(numbers, abs=1e-5)


def test_gae_skips_a_gap():
    # δ = [.6 − .2, 1 − .6], so A = [.4 + .5·.4, .4]
    result = oracle.gae(
        row(0, 0, 0, 1), row(0.2, 9, math.nan, 0.6), row(1, 0, 0, 1), lam=0.5, truncated=False
    )
    assert_equal(result.advantages, 0.6, 0, 0, 0.4)
    assert_equal(result.returns, 0.8, 0, 0, 1)


def test_returns_with_a_bootstrap_a_gain_and_a_discount_per_token():
    ones, cut = row(1, 1, 1), {"truncated": True, "bootstrap": torch.tensor([0.8])}
    assert_equal(oracle.mc_returns(row(0, 0, 0), row(1, 1, 0), gamma=0.5, **cut), 0.2, 0.4, 0)
    assert_equal(oracle.mc_returns(ones, ones, gain=0.5, **cut), 2.3, 1.8, 1.3)
    assert_equal(
        oracle.mc_returns(row(0, 0, 1), ones, gamma=row(0.5, 0.9, 0), truncated=False), 0.45, 0.9, 1
    )


def test_packed_episodes_end_separately():
    ends = {
        "truncated": torch.tensor([True, True, False]),
        "bootstrap": torch.tensor([10, 5, math.nan]),
    }
    returns = oracle.mc_returns(
        torch.ones(3), torch.ones(3), cu_seqlens=torch.tensor([0, 2, 2, 3]), **ends
    )
    assert_equal(returns, 12, 11, 1)


def test_n_step_returns_stop_at_the_window():
    returns = oracle.n_step_returns(
        row(1, 2, 4), row(9, 9, 8), row(1, 1, 1), n=2, gamma=0.5, truncated=False
    )
    assert_equal(returns, 1 + 1 + 2, 2 + 2, 4)


def test_vtrace_weighs_each_error_by_the_ratios_up_to_it():
    # δ = [1, 1] and w = [1 (clipped from 2), .5]
    ones = row(1, 1)
    result = oracle.vtrace(ones, 0 * ones, ones, log_ratios=row(2, 0.5).log(), truncated=False)
    assert_equal(result.advantages, 1.5, 0.5)


def test_rewards_reach_actions():
    mask = row(0, 1, 0, 1, 0)
    assert_equal(oracle.place_scores(torch.tensor([3.0]), mask), 0, 0, 0, 3, 0)
    assert_equal(oracle.fold_rewards(row(7, 1, 2, 4, math.nan), mask), 0, 3, 0, 4, 0)


def test_statistics():
    scores, groups = torch.tensor([1.0, 5, 3]), torch.tensor([7, -1, 7])
    assert_equal(oracle.whiten(row(1, 3, 9), row(1, 1, 0)), -0.70711, 0.70711, 0)
    assert_equal(oracle.grpo(scores, groups), -0.70711, 0, 0.70711)
    assert_equal(oracle.grpo(scores, groups, scale=False), -1, 0, 1)
    assert_equal(oracle.rloo(scores, groups), -2, 0, 2)
