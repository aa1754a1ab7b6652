"""Several gloo ranks on loopback give what one process gives."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist

import lmcredit as lc


def compute(rows, group):
    """Advantages and statistics for these rows, and the gradient of a loss under each weighting."""
    torch.manual_seed(0)
    mask, x = torch.rand(7, 5) < 0.7, torch.randn(7, 5) + torch.arange(7)[:, None]
    scores, groups = torch.randn(7), torch.tensor([5, 2**61, 5, 2**61, 5, -1, 2**61])
    keep, weight = torch.arange(7) != 4, torch.ones(5, requires_grad=True)
    mask, x, scores, groups, keep = (whole[rows] for whole in (mask, x, scores, groups, keep))
    shared = {"process_group": group}
    per_row = [
        lc.whiten(x, mask, **shared),
        lc.whiten(0 * x + 0.9, mask, **shared),
        lc.grpo(scores, groups, keep=keep, **shared),
        lc.rloo(scores.where(keep, torch.nan), groups, **shared),
    ]
    overall = [
        lc.explained_variance(x.cos(), x, mask, **shared),
        lc.update_gain(1, x, mask, 0.5, **shared),
    ]
    loss = lc.policy_loss(x * weight / 99, 0 * x, per_row[0] + per_row[2][:, None], mask)
    for mode in (("token",), ("row",), ("constant", 5)):
        total = (loss * lc.loss_weights(mask, *mode, **shared)).sum()
        overall += torch.autograd.grad(total, weight, retain_graph=True)
        if group is not None:
            dist.all_reduce(overall[-1])
    return per_row, overall


def work(rank, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    per_row, overall = compute(slice(None), None)
    for cut in (3, 7, 0):  # uneven with split groups, then each rank empty
        rows = slice(cut, None) if rank else slice(cut)
        expected = [x[rows] for x in per_row], overall
        torch.testing.assert_close(compute(rows, dist.group.WORLD), expected)
    gc.disable()
    scores = torch.tensor([torch.inf if rank else 0.0])
    with pytest.raises(ValueError, match="scores is inf" if rank else "another rank"):
        lc.grpo(scores, torch.tensor([0]), process_group=dist.group.WORLD)
    group = weakref.ref(dist.group.WORLD)
    dist.destroy_process_group()
    assert group() is None, "a group that outlives this can abort the process as it exits"


@pytest.mark.integration
def test_two_ranks(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    commands = [[sys.executable, __file__, rank, tmp_path / "rendezvous"] for rank in "01"]
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_one_nccl_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path / 'rendezvous'}", rank=0, world_size=1)
    try:
        with torch.device("cuda"):
            alone = compute(slice(None), None)
            torch.testing.assert_close(compute(slice(None), dist.group.WORLD), alone)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
