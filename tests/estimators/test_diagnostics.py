from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import tensor

import lmcredit as lc


@pytest.fixture
def episodes():
    """Two groups of two rows; the last row has no action, and the third was cut off."""
    completions, cut = [[7, 8], [9], [7, 9], []], [False, False, True, False]
    tokenizer = SimpleNamespace(pad_token_id=0, eos_token_id=0)
    made = lc.Episodes.from_ids([[1], [1], [2], [2]], completions, tokenizer, truncated=cut)
    return replace(made, logprobs=-1.0 * made.mask)


def test_the_clipped_share(episodes):
    ratios = tensor([[1.25, 0.5], [0.5, 9], [1.25, 0.9], [9, 9]])
    given = {"logprobs": episodes.logprobs + ratios.log(), "advantages": tensor([1, -1, -1, 1])}
    assert lc.diagnose(episodes, **given)["clipped"] == 2 / 5
    assert lc.diagnose(episodes, **given, clip_high=0.28)["clipped"] == 1 / 5
    assert lc.diagnose(episodes, **given, keep=tensor([1, 0, 0, 1]))["clipped"] == 1 / 2
    with pytest.raises(ValueError, match="needs logprobs"):
        lc.diagnose(episodes, advantages=torch.ones(4))


def test_the_samplers_mismatch(episodes):
    assert lc.diagnose(episodes) == {"truncated": 0.25}
    drawn = episodes.logprobs + tensor([[0.5, 0], [-0.25, 9], [0, 0.25], [9, 9]])
    expected = {"truncated": 0.25, "sampler_gap_mean": 0.2, "sampler_gap_max": 0.5}
    assert lc.diagnose(replace(episodes, sampling_logprobs=drawn)) == expected
    from_a_server = replace(episodes, logprobs=None, sampling_logprobs=drawn)
    assert lc.diagnose(from_a_server, logprobs=episodes.logprobs) == expected


def test_a_row_with_no_score_or_no_action_varies_no_group(episodes):
    assert lc.diagnose(episodes, scores=[0, 1, 1, 9])["constant_groups"] == 0.5
    assert lc.diagnose(episodes, scores=[0, 1, None, 9])["constant_groups"] == 0
