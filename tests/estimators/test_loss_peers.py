"""The losses beside verl's, in value and gradient."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import lmcredit as lc

pytestmark = pytest.mark.peers


@pytest.fixture
def batch():
    """Log-probs, older ones, advantages and a gapped mask. Some ratios are clipped on each side."""
    torch.manual_seed(0)
    old = -1 - torch.rand(12, 9, dtype=torch.float64)
    drift = 0.3 * torch.randn(12, 1) + 0.3 * torch.randn(12, 9)
    return (old + drift).requires_grad_(), old, torch.randn(12, 9).double(), torch.rand(12, 9) < 0.7


def assert_same(ours, theirs, leaf):
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-9)
    gradients = [torch.autograd.grad(x.sum(), leaf, retain_graph=True)[0] for x in (ours, theirs)]
    assert gradients[0].any()
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-9)


def verl_loss(name, new, old, advantages, mask, mode="token-mean", weights=None):
    from verl.trainer.ppo.core_algos import get_policy_loss_fn
    from verl.workers.config import ActorConfig

    clips = {"clip_ratio_low": 0.2, "clip_ratio_high": 0.28, "clip_ratio_c": 1e30}
    config = ActorConfig(strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **clips)
    return get_policy_loss_fn(name)(old, new, advantages, mask.double(), mode, config, weights)


@pytest.mark.parametrize("name", ["vanilla", "gspo", "cispo"])
@pytest.mark.parametrize("mode", [("token", "token-mean"), ("row", "seq-mean-token-mean")])
def test_policy_losses(batch, name, mode):
    new, old, _, mask = batch
    correction = lc.importance_weights(old, old.roll(1, 1), mask)
    loss = lc.cispo_loss if name == "cispo" else lc.policy_loss
    terms = loss(*batch, 0.2, 0.28, **{"level": "sequence"} if name == "gspo" else {})
    theirs, _ = verl_loss(name, *batch, mode[1], correction)
    assert_same((terms * correction * lc.loss_weights(mask, mode[0])).sum(), theirs, new)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("limit", [(2.0, 2.0), ((0.7, 1.5), "0.7_1.5")])
def test_importance_weights(batch, level, limit):
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights

    new, old, _, mask = batch
    theirs, _ = compute_rollout_correction_weights(new - old, mask.double(), level, limit[1])
    ours = lc.importance_weights(new, old, mask, limit[0], level=level)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", ["k1", "k2", "k3"])
def test_kl_estimates(batch, kind):
    from verl.trainer.ppo.core_algos import kl_penalty

    new, old, _, mask = batch
    assert_same(lc.kl(new, old, mask, kind), kl_penalty(new, old, kind) * mask, new)


def test_on_policy_distillation(batch):
    from verl.trainer.ppo.core_algos import kl_penalty

    new, old, teacher, mask = batch
    terms = lc.policy_loss(new, old, -lc.kl(new, teacher, mask), mask, 0.2, 0.28)
    theirs, _ = verl_loss("vanilla", new, old, -kl_penalty(new, teacher, "k1").detach(), mask)
    assert_same((terms * lc.loss_weights(mask)).sum(), theirs, new)


def test_the_exact_kl(batch):
    from verl.trainer.distillation.fsdp.losses import kl_divergence

    logits, reference, *_ = batch
    ours = lc.exact_kl(logits, reference, torch.ones(12))
    theirs = kl_divergence(reference.log_softmax(-1), logits.log_softmax(-1))  # in float32
    torch.testing.assert_close(ours.float(), theirs)
    gradients = (torch.autograd.grad(x.sum(), logits)[0].float() for x in (ours, theirs))
    torch.testing.assert_close(*gradients)


def test_the_clipped_share(batch):
    new, old, advantages, mask = batch
    tokenizer = SimpleNamespace(pad_token_id=0, eos_token_id=0)
    episodes = lc.Episodes.from_ids([[1]] * 12, [[2] * 9] * 12, tokenizer, truncated=False)
    episodes = replace(episodes, mask=mask, logprobs=old)
    report = lc.diagnose(episodes, logprobs=new, advantages=advantages, clip_high=0.28)
    assert report["clipped"] == pytest.approx(verl_loss("vanilla", *batch)[1]["actor/pg_clipfrac"])
