import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from lmcredit.testing import check_gae
from lmcredit.trainers.verl import compute_gae_advantage_return, install

needs_verl = pytest.mark.skipif(
    not importlib.util.find_spec("verl"), reason="make test-oldest installs the verl extra"
)


def batch(dtype=torch.int64):
    torch.manual_seed(0)
    mask = (torch.rand(16, 60) > 0.3) & (torch.arange(60) < torch.randint(1, 61, (16, 1)))
    return torch.randn(16, 60) * mask, torch.randn(16, 60), mask.to(dtype)


def test_the_kit_finds_no_fault():
    report = check_gae(compute_gae_advantage_return)
    assert report.ok, report


def test_a_score_on_a_tool_token_goes_to_the_action_before():
    rewards, mask = torch.tensor([[0.0, 0, 1]]), torch.tensor([[1, 1, 0]])
    values = torch.tensor([[0.0, 0, torch.nan]])
    advantages, returns = compute_gae_advantage_return(rewards, values, mask, 0.5, 1.0)
    assert returns.tolist() == [[0.5, 1, 0]]
    assert advantages[0].tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5, 0])


def test_a_row_that_verl_has_masked_out_changes_nothing():
    rewards, values, mask = batch()
    mask[0], rewards[0, -1] = 0, 5
    advantages, _ = compute_gae_advantage_return(rewards, values, mask, 1.0, 0.9)
    without, _ = compute_gae_advantage_return(rewards[1:], values[1:], mask[1:], 1.0, 0.9)
    assert not advantages[0].any()
    torch.testing.assert_close(advantages[1:], without)


def test_folding_hides_no_bad_reward():
    rewards, mask = torch.tensor([[0.0, 0], [torch.nan, 1]]), torch.tensor([[1, 1], [1, 0]])
    with pytest.raises(ValueError, match="rewards is nan at row 1, position 0"):
        compute_gae_advantage_return(rewards, torch.zeros(2, 2), mask, 1.0, 1.0)


@needs_verl
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.99, 0.95), (0.9, 0.0)])
def test_it_matches_verl_at_the_actions(dtype, gamma, lam):
    from verl.trainer.ppo import core_algos

    given = (*batch(dtype), gamma, lam)
    theirs = [x * given[2] for x in core_algos.compute_gae_advantage_return(*given)]
    torch.testing.assert_close(compute_gae_advantage_return(*given), theirs, atol=1e-5, rtol=1e-5)


@needs_verl
def test_verl_is_changed_only_while_it_is_installed():
    from verl.trainer.ppo import core_algos

    original, undo = core_algos.compute_gae_advantage_return, install()
    installed = core_algos.compute_gae_advantage_return
    undo()
    assert installed is compute_gae_advantage_return is not original
    assert core_algos.compute_gae_advantage_return is original


@needs_verl
def test_verls_trainer_calls_it():
    from verl import DataProto
    from verl.trainer.ppo.trainer_utils import compute_advantage

    def first_return():
        tensors = {
            "token_level_rewards": torch.tensor([[0.0, 0, 1]]),
            "values": torch.zeros(1, 3),
            "response_mask": torch.tensor([[1, 1, 0]]),
        }
        data = compute_advantage(DataProto.from_dict(tensors), "gae", config={})
        return data.batch["returns"][0, 0]

    assert first_return() == 0  # verl loses this score
    undo = install()
    try:
        assert first_return() == 1
    finally:
        undo()
    assert first_return() == 0


@needs_verl
def test_the_environment_variable_installs_it():
    code = "from verl.trainer.ppo import core_algos as c; print(c.compute_gae_advantage_return.__module__)"  # noqa: E501
    asked = os.environ | {"VERL_USE_EXTERNAL_MODULES": "lmcredit.trainers.verl_plugin"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=asked, text=True)
    assert printed.split()[-1] == "lmcredit.trainers.verl"
