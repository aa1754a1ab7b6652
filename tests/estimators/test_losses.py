import itertools
import math

import pytest
import torch
from torch import tensor

import lmcredit as lc

NAN = math.nan


def test_the_policy_loss_clips_only_where_that_is_pessimistic():
    ratios = tensor([1.1, 2.0, 0.5, 2.0, 0.5, NAN, 1.0])
    logprobs = ratios.log().requires_grad_()
    old = tensor([0, 0, 0, 0, 0, -math.inf, -200])  # the last ratio overflows
    advantages, mask = tensor([1, 1, 1, -1, -1, NAN, 1]), tensor([1, 1, 1, 1, 1, 0, 1])
    loss = lc.policy_loss(logprobs, old, advantages, mask, clip=0.2, clip_high=0.3)
    assert loss.tolist() == pytest.approx([-1.1, -1.3, -0.5, 2.0, 0.8, 0, -1.3])
    loss.sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-1.1, 0, -0.5, 2.0, 0, 0, 0])


def test_no_advantage_is_no_loss_at_any_ratio():
    logprobs = tensor([[0.0, -300]], requires_grad=True)
    loss = lc.policy_loss(logprobs, tensor([[-300.0, 0]]), tensor([0.0]), torch.ones(1, 2), clip=0)
    loss.sum().backward()
    assert not loss.any() and not logprobs.grad.any()


ONES = torch.ones(1, 2)
TERMS = {
    "ppo": lambda new, old: lc.policy_loss(new, old, -3 * ONES, ONES),
    "ppo, rewarded": lambda new, old: lc.policy_loss(new, old, 3 * ONES, ONES),
    "gspo": lambda new, old: lc.policy_loss(new, old, -3 * ONES, ONES, level="sequence"),
    "cispo": lambda new, old: lc.cispo_loss(new, old, -3 * ONES, ONES),
    "weighted": lambda new, old: (
        lc.kl(new, old, ONES) * lc.importance_weights(new, old, ONES, level="sequence")
    ),
    "k2": lambda new, old: lc.kl(new, old, ONES, "k2"),
    "k3": lambda new, old: lc.kl(new, old, ONES, "k3"),
    "exact": lambda new, old: lc.exact_kl(new[None], old[None], ONES[:, :1]),
}


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_finite_logprobs_give_a_finite_loss_and_gradient(term, dtype):
    for pair in itertools.product([-1, -15, -95, torch.finfo(dtype).min], repeat=2):
        for rows in ([pair, pair[::-1]], [pair[:1] * 2, pair[1:] * 2]):
            new, old = tensor(rows, dtype=dtype)[:, None]
            loss = TERMS[term](new.requires_grad_(), old)
            assert loss.isfinite().all()
            assert not torch.autograd.grad((0 * loss).sum(), new, retain_graph=True)[0].any()
            assert torch.autograd.grad(loss.sum(), new)[0].isfinite().all()


def test_gspo_shares_a_ratio_and_keeps_each_tokens_advantage():
    # Geometric means: 1 in the first row, and 2 in the second, where the clip binds for A > 0.
    logprobs = tensor([[4, NAN, 0.25], [4, 1, NAN]]).log().requires_grad_()
    advantages, mask = tensor([[1, NAN, -1], [1, -1, NAN]]), tensor([[1, 0, 1], [1, 1, 0]])
    given = logprobs, torch.zeros(2, 3), advantages, mask
    padded = lc.policy_loss(*given, level="sequence").flatten()
    packed = lc.policy_loss(
        *(x.flatten() for x in given), level="sequence", cu_seqlens=tensor([0, 3, 6])
    )
    for loss in (padded, packed):
        assert loss.tolist() == pytest.approx([-1, 0, 1, -1.2, 2, 0])
        (gradient,) = torch.autograd.grad(loss.sum(), logprobs)
        assert gradient.flatten().tolist() == pytest.approx([-1, 0, 1, 0, 2, 0])


def test_cispo_clips_the_weight_and_keeps_the_gradient():
    logprobs = tensor([-1.0, -1, -1, NAN], requires_grad=True)
    old, mask = logprobs.detach() - tensor([1.1, 9, 0.1, 1]).log(), tensor([1, 1, 1, 0])
    packing = {"cu_seqlens": tensor([0, 2, 4])}
    loss = lc.cispo_loss(logprobs, old, tensor([1, -1]), mask, 0.2, 3, **packing)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([1.1, 4, -0.8, 0])
    assert logprobs.grad.tolist() == pytest.approx([-1.1, -4, 0.8, 0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2, 0, 0.25, 1.5, 2, 0]),
        ({"limit": (0.5, 3.5)}, [3, 0, 0, 1.5, 0, 0]),
        ({"level": "sequence"}, [0.75, 0, 0.75, 2, 2, 0]),
        ({"level": "sequence", "limit": (1, 9)}, [0, 0, 0, 6, 6, 0]),
    ],
)
def test_importance_weights(options, expected):
    logprobs = tensor([[3, NAN, 0.25], [1.5, 4, NAN]]).log().requires_grad_()
    weights = lc.importance_weights(logprobs, torch.zeros(2, 3), logprobs.isfinite(), **options)
    assert weights.flatten().tolist() == pytest.approx(expected) and not weights.requires_grad


@pytest.mark.parametrize("at_once", [2**18, 10])
def test_the_exact_kl(monkeypatch, at_once):
    monkeypatch.setattr("lmcredit.estimators.divergence._CPU_LOGITS", at_once)
    torch.manual_seed(0)
    logits, reference = torch.randn(2, 2, 3, 5, dtype=torch.float64)
    mask = tensor([[True, False, True], [True, True, False]])
    logits[..., 4], logits[~mask] = -math.inf, NAN
    ours = lc.exact_kl(logits.requires_grad_(), reference.requires_grad_(), mask)
    p, q = logits[mask][:, :4].softmax(-1), reference[mask].softmax(-1)[:, :4]
    expected = (p * (p / q).log()).sum(-1)
    torch.testing.assert_close(ours[mask], expected)
    ours.sum().backward()
    torch.testing.assert_close(logits.grad, torch.autograd.grad(expected.sum(), logits)[0])
    assert not ours[~mask].any() and reference.grad is None
    with pytest.raises(ValueError, match="nan at row 0, position 1: logits or reference"):
        lc.exact_kl(logits, reference, mask | True)


@pytest.mark.parametrize(("kind", "expected"), [("k1", 0), ("k2", 0.09 * math.log(9)), ("k3", 0.4)])
def test_which_divergence_each_estimate_descends(kind, expected):
    # For π = (p, 1 − p) beside a fair coin, the first logit's gradient is p(1 − p)·log(p/(1 − p))
    # for KL(π ‖ π_ref), and p − ½ for KL(π_ref ‖ π).
    logits = tensor([0.9, 0.1]).log().requires_grad_()
    terms = lc.kl(logits.log_softmax(0), tensor([0.5, 0.5]).log(), torch.ones(2), kind)
    (tensor([0.9, 0.1]) @ terms).backward()
    assert logits.grad.tolist() == pytest.approx([expected, -expected], abs=1e-6)


def test_the_value_loss():
    values, returns = (
        tensor([2.0, 2, NAN], requires_grad=True),
        tensor([3.0, 0, NAN], requires_grad=True),
    )
    mask = tensor([1, 1, 0])
    assert lc.value_loss(values, returns, mask).tolist() == [0.5, 2, 0]
    loss = lc.value_loss(values, returns, mask, torch.zeros(3), clip=1)
    assert loss.tolist() == [2, 2, 0]
    loss.sum().backward()
    assert values.grad.tolist() == [0, 2, 0] and returns.grad is None
    with pytest.raises(ValueError, match="both"):
        lc.value_loss(values, returns, mask, clip=1)


def test_kl_estimates_average_to_the_divergence():
    p, q, mask = tensor([0.7, 0.2, 0.1]), tensor([0.3, 0.3, 0.4]), torch.ones(3)
    exact = float(torch.distributions.kl_divergence(*map(torch.distributions.Categorical, (p, q))))
    for kind in ("k1", "k3"):
        assert float(p @ lc.kl(p.log(), q.log(), mask, kind)) == pytest.approx(exact)
        assert not lc.kl(p.log(), p.log(), mask, kind).any()
    assert lc.kl(tensor([-1.0]), tensor([-4.0]), mask[:1], "k2").tolist() == [4.5]


def test_shaping_charges_no_masked_token():
    mask = tensor([[1, 0, 1]])
    cost = lc.kl(tensor([[0, 0.3, 0]]), torch.zeros(1, 3), mask)
    assert (lc.place_scores(tensor([1.0]), mask) - cost).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    ("mode", "length", "weights"),
    [
        ("token", None, (1 / 4, 1 / 4)),
        ("row", None, (1 / 6, 1 / 2)),
        ("constant", 10, (1 / 20, 1 / 20)),
    ],
)
def test_loss_weights(mode, length, weights):
    mask = tensor([[1, 1, 1], [0, 0, 0], [0, 1, 0]])
    expected = mask * tensor([weights[0], 0, weights[1]])[:, None]
    torch.testing.assert_close(lc.loss_weights(mask, mode, length), expected)
    packed = lc.loss_weights(mask.flatten(), mode, length, cu_seqlens=tensor([0, 3, 6, 9]))
    torch.testing.assert_close(packed, expected.flatten())
    assert not lc.loss_weights(0 * mask, mode, length).any()


def test_small_formulas():
    assert lc.overlong_penalty(tensor([5, 6, 7, 10, 12]), 10, 4, 2.0).tolist() == [0, 0, 0.5, 2, 2]
    mask = torch.arange(100) < tensor([[0], [10], [40], [100]])
    assert lc.length_adaptive_lam(mask).tolist() == pytest.approx([0, 0, 0.5, 0.8])
    values, returns = tensor([1.0, 2, NAN]), tensor([0.0, 4, 9])
    assert lc.explained_variance(values, returns, tensor([1, 1, 0])) == 1 - 2.25 / 4
    assert lc.explained_variance(values[:2], tensor([0.7, 0.7]), torch.ones(2)) == 0
