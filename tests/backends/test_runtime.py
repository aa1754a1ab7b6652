"""Threads, forks, imports, torch.compile and the GPU path."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lmcredit as lc
from lmcredit.backends import numba_backend
from lmcredit.estimators.action_values import RULES


def python(code, **environment):
    inherited = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    subprocess.run(
        [sys.executable, "-c", code], check=True, timeout=300, env=inherited | environment
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_stays_light_keeps_its_thread_count_and_forks():
    python(
        """
import os, sys, tabular, lmcredit.cli
tabular.learn, tabular.value_iteration
assert not {"torch", "gymnasium"} & set(sys.modules)
import numpy, torch, lmcredit as lc
lc.grpo, lc.token_rewards, lc.credit_page, lc.policy_loss
torch.set_num_threads(3)
x = torch.from_numpy(numpy.ones((512, 2000), "f"))
right = lambda: (lc.gae(x, x, x, 1.0, truncated=False)[1].numpy()[:, 0] == 2000).all()
assert right() and torch.get_num_threads() == 3
assert not {"transformers", "triton", "trl", "verl"} & set(sys.modules)
if not (child := os.fork()):
    os._exit(0 if right() else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    )


def test_many_callers_at_once_keep_their_own_results(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    ones, bounds = torch.ones(700_000), torch.tensor([0, 0, 5, 400_000, 400_000, 700_000])

    def run(scale):
        for _ in range(3):  # results that die give their memory to later ones
            returns = lc.mc_returns(scale * ones, ones, truncated=False, cu_seqlens=bounds)
        return returns[::5]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(1, 9)))
    steps = torch.cat([torch.arange(n, 0, -1) for n in (5, 399_995, 300_000)])[::5]
    assert all(torch.equal(x, scale * steps.float()) for scale, x in enumerate(results, 1))
    rewards = ones.clone()
    rewards[-1] = torch.nan
    with pytest.raises(ValueError, match="episode 4, position 299999"):
        lc.mc_returns(rewards, ones, truncated=False, cu_seqlens=bounds)


def everything(rewards, values, mask, cut, bootstrap, gamma, validate=True):
    check = {"validate": validate}
    ending = {"truncated": cut, "bootstrap": bootstrap, "gamma": gamma, **check}
    q, groups = torch.stack([values, -values], -1), cut.long()
    flat = {"cu_seqlens": torch.arange(len(cut) + 1, device=cut.device) * mask.shape[1], **ending}
    return (
        *lc.gae(rewards, values, mask, lc.length_adaptive_lam(mask, 1.0), **ending),
        *lc.vtrace(rewards, values, mask, values, **ending),
        *lc.turn_gae(rewards, values, mask, **ending),
        lc.mc_returns(rewards.flatten(), mask.flatten(), **flat),
        lc.n_step_returns(rewards, values, mask, 3, **ending),
        lc.q_returns(
            rewards, q, mask.long(), mask, "tree_backup", target_probs=q.softmax(-1), **ending
        ),
        lc.place_scores(bootstrap, mask, **check),
        lc.fold_rewards(values, mask, **check),
        lc.whiten(values, mask, **check),
        lc.grpo(bootstrap, groups, **check),
        lc.rloo(bootstrap, groups, keep=cut, **check),
        lc.policy_loss(values, rewards, bootstrap, mask, **check) * lc.loss_weights(mask, **check),
    )


def batch(width):
    torch.manual_seed(width)
    mask = torch.rand(4, width) < 0.7
    return (
        torch.randn(4, width) * mask,
        torch.randn(4, width),
        mask,
        torch.arange(4) > 0,
        torch.randn(4),
    )


def test_inputs_stay_resizable():
    given = batch(9)
    everything(*given, 0.9)
    for x in given:
        x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no data of its own"):
        lc.gae(*given[:3], truncated=False)


def test_work_shared_between_threads(monkeypatch):
    monkeypatch.setattr(numba_backend, "TOKENS_PER_THREAD", 10)
    monkeypatch.setattr(numba_backend, "PART", 50)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    shared = everything(*batch(70), 0.9)
    monkeypatch.setenv("LMCREDIT_BACKEND", "torch")
    torch.testing.assert_close(shared, everything(*batch(70), 0.9))


def test_many_short_episodes(monkeypatch):
    monkeypatch.setattr(numba_backend, "TOKENS_PER_THREAD", 10)
    monkeypatch.setattr(numba_backend, "PART", 2)
    rewards, values, mask, cut, bootstrap = batch(9)

    def results():
        given = rewards[:, 1:], values.bfloat16()[:, 1:], mask[:, 1:]
        ending = {"truncated": cut, "bootstrap": bootstrap, "gamma": 0.9}
        return lc.vtrace(*given, values[:, 1:], **ending), lc.gae(rewards, values, mask, **ending)

    short = results()
    assert len(numba_backend.numba_short.scan._variants) >= 2
    for wrong, message in (
        (rewards.where(mask, 1.0), "would be lost"),
        (rewards.where(~mask, torch.inf), "rewards is inf"),
    ):
        with pytest.raises(ValueError, match=message):
            lc.gae(wrong, values, mask, truncated=False)
    monkeypatch.setenv("LMCREDIT_BACKEND", "torch")
    torch.testing.assert_close(short, results())


def test_large_slices_and_bfloat16_are_read_in_place(monkeypatch):
    monkeypatch.setattr(numba_backend, "TOKENS_PER_THREAD", 10)
    rewards, values, mask, *_ = batch(70)
    sliced = rewards[:, 3:-2], values.bfloat16().requires_grad_()[:, 5:], mask[:, 3:-2]
    fast = lc.gae(*sliced, truncated=False), lc.n_step_returns(*sliced, truncated=False)
    assert all(x.untyped_storage().resizable() for x in sliced)
    monkeypatch.setenv("LMCREDIT_BACKEND", "torch")
    slow = lc.gae(*sliced, truncated=False), lc.n_step_returns(*sliced, truncated=False)
    torch.testing.assert_close(fast, slow)


@pytest.mark.parametrize("rule", RULES)
def test_wide_tables_give_what_narrow_ones_give(rule):
    rewards, values, mask, *_ = batch(9)
    q, actions = torch.randn(4, 9, 3), torch.randint(3, (4, 9))
    unreachable = torch.cat([q, torch.full((4, 9, 50), -200.0)], -1)
    given = {"behaviour_logprobs": -values.abs(), "truncated": False}
    narrow, wide = (
        lc.q_returns(rewards, table, actions, mask, rule, target_probs=table.softmax(-1), **given)
        for table in (q, unreachable)
    )
    torch.testing.assert_close(narrow, wide)


@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param("aot_eager", marks=pytest.mark.integration),
        pytest.param("inductor", marks=pytest.mark.slow),
    ],
)
def test_one_graph_under_torch_compile(compiler):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, backend=compiler)
    for width in range(5, 17):  # more widths than torch will recompile for
        arguments = (*batch(width), 0.9)
        torch.testing.assert_close(compiled(*arguments), everything(*arguments))
    arguments[0][2] = 1.0
    with pytest.raises(ValueError, match="rewards is 1 at row 2"):
        compiled(*arguments)


def test_unchecked_calls_never_read_data():
    # A meta tensor has no data, so anything that would wait for a GPU fails on it.
    results = everything(*(x.to("meta") for x in batch(9)), 0.9, validate=False)
    assert all(result.is_meta for result in results)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_unchecked_calls_never_wait_for_the_gpu(monkeypatch, name):
    monkeypatch.setenv("LMCREDIT_BACKEND", name)
    arguments = [x.cuda() for x in batch(9)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(everything(*arguments, 0.9, validate=False)) == 15
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_the_gpu_gives_what_the_cpu_gives(compiler):
    arguments = batch(3000)
    run = torch.compile(everything, fullgraph=True, backend=compiler) if compiler else everything
    results = run(*(x.cuda() for x in arguments), 0.9)
    torch.testing.assert_close(results, everything(*arguments, 0.9), check_device=False)


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("LMCREDIT_BACKEND", "fortran")
    with pytest.raises(ValueError, match="numba, torch or triton"):
        lc.whiten(torch.ones(2), torch.ones(2))


@pytest.mark.integration
def test_the_triton_kernel_compiles_for_sm_90(tmp_path):
    pytest.importorskip("triton")
    python(
        """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from lmcredit.backends.triton_backend import Tensors, scan_kernel

gae = {"mask": "*i1", **dict.fromkeys("advantages rewards expected".split(), "*fp32")}
packed = dict.fromkeys(Tensors._fields[:8], "*bf16")
packed |= {"cut": "*i1", "mask": "*i64", "cu_seqlens": "*i32", "wrong": "*i32"}
for given, rows, block in ((gae, 1, 1024), (packed, 32, 16)):
    kinds = Tensors(**dict.fromkeys(Tensors._fields, "constexpr") | given | {"returns": "*fp32"})
    constants = {(0, place): None for place, kind in enumerate(kinds) if kind == "constexpr"}
    sizes = {"CAPPED": "trace" in given, "ROWS": rows, "BLOCK": block}
    signature = dict.fromkeys(scan_kernel.arg_names, "fp64") | dict.fromkeys(sizes, "constexpr")
    signature |= {"tensors": kinds, "episodes": "i64", "width": "i64"}
    source = ASTSource(scan_kernel, signature, constants | sizes)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
""",
        TRITON_CACHE_DIR=str(tmp_path),
    )
