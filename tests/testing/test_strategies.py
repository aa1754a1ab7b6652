"""The strategies against their promises."""

import pytest
import torch
from hypothesis import Phase, find, given, settings

from lmcredit.testing import oracle, strategies


@given(strategies.masked_batches())
def test_every_batch_is_valid(batch):
    returns = oracle.lambda_returns(
        batch.rewards, batch.values, batch.mask, lam=batch.lam, **batch.options
    )
    assert returns.isfinite().all()
    assert not batch.rewards[batch.mask == 0].nan_to_num(0, 0, 0).any()


def has_gap(batch):
    return batch.mask.ndim == 2 and (batch.mask.int().diff() > 0).any()


FEATURES = {
    "gaps": has_gap,
    "packing": lambda b: (
        b.options["cu_seqlens"] is not None and (b.options["cu_seqlens"].diff() == 0).any()
    ),
    "truncation": lambda b: b.options["truncated"] is not False,
    "gain": lambda b: b.options["gain"] != 0,
    "filler": lambda b: not b.values.isfinite().all(),
    "tensor_settings": lambda b: torch.is_tensor(b.lam) or torch.is_tensor(b.options["gamma"]),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_occurs(feature):
    shows = FEATURES[feature]
    search = settings(phases=[Phase.generate], max_examples=500)
    assert shows(
        find(strategies.masked_batches(), lambda batch: bool(shows(batch)), settings=search)
    )


@given(strategies.masked_batches(**dict.fromkeys(FEATURES, False)))
def test_each_feature_can_be_turned_off(batch):
    assert not any(shows(batch) for shows in FEATURES.values())
