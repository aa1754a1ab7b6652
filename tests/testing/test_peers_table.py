import math

import numpy as np
import pytest
import torch
from torch import tensor

pytestmark = pytest.mark.peers


def test_the_table_in_the_docs_is_what_the_kit_finds():
    from benchmarks import audit_peers

    assert audit_peers.table() in audit_peers.PAGE.read_text(encoding="utf-8")


def peer(name, number=0):
    from benchmarks import audit_peers

    return list(getattr(audit_peers, name)())[number].fn


def test_the_findings_in_gae_hold_when_called_by_hand():
    one, nan = tensor([[1.0]]), tensor([[math.nan]])
    ended = {"done": one.bool(), "terminated": one.bool()}
    with pytest.raises(IndexError):
        peer("torchrl", 1)(0.9, 0.0, one, one, one, **ended)
    for gae in peer("torchrl", 0), peer("torchrl", 1):
        assert gae(0.9, 0.9, one, nan, one, **ended)[0].isnan().all()
        assert gae(0.9, 0.9, one.clone().requires_grad_(), one, one, **ended)[1].requires_grad
    assert np.isnan(peer("rlax")(np.ones(1), np.zeros(1), 0.9, np.array([0, np.nan]))).all()

    buffer = peer("stable_baselines3").__self__
    buffer.compute_returns_and_advantage(nan[0], np.ones(1))
    assert np.isnan(buffer.advantages[-1]).all()
    whole, half, flag = np.ones((1, 1), int), np.full((1, 1), 0.5), np.ones(1)
    assert peer("cleanrl")(whole, half, 0 * half, 0 * flag, flag, 1.0, 1.0)[0] == 0  # not 1 − ½
    for gae in peer("cleanrl", 0), peer("cleanrl", 1):
        assert np.isnan(gae(half, half, 0 * half, np.nan * flag, flag, 1.0, 1.0)[0]).all()

    # A last action that is worth and earns 1 gives the first a return of 1, at any λ.
    last, gapped = tensor([[0.0, 0, 1]]), tensor([[1.0, 0, 1]])
    assert peer("openrlhf")(None, last, last, gapped, 1.0, 0.5)[1][0, 0] == 0.5
    assert peer("openrlhf", 1)(None, last.long(), torch.ones(1, 3).long(), 0.5)[0, 0] == 0  # not ¼

    scores, group = torch.full((7, 1), 0.7), np.zeros(7)
    assert peer("verl", 2)(scores, torch.ones(7, 1), group)[0].abs().min() > 0.05


def test_the_findings_in_trls_loss_hold_when_called_by_hand():
    def gradient(number, old, advantages, tokens, parts=1):
        logprobs = torch.zeros(1, len(advantages), requires_grad=True)
        given = tensor([old]), tensor([advantages]), torch.ones_like(logprobs)
        peer("trl", number)(logprobs, *given, 0.2, 0.2, tensor(tokens), parts).backward()
        return logprobs.grad[0].tolist()

    for number in 0, 1, 2, 3, 5:
        assert math.isnan(gradient(number, [-100.0], [1.0], 1)[0])
    # As the first of two micro-batches, one token of four should weigh ¼.
    assert gradient(3, [0.0], [1.0], 4, parts=2) == [-0.5]
    assert gradient(5, [0.0, 0.0], [1.0, -1.0], 2) == [0, 0]
