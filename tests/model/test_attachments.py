"""A user's model gives the numbers of a plain pass, and is as they left it afterwards."""

import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import lmcredit as lc
from lmcredit.model import private
from lmcredit.model.decoding import CachedDecoder

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")


def use(model):
    """Every call that runs the model."""
    episodes = model.sample(["abc", "d"], 3, 2, seed=0)
    model.score(episodes).logprobs.sum().backward()
    model.evaluate(episodes), model.sampling_odds(episodes)
    lc.TokenTree.build(model, "a", ["a", "b"], horizon=2, reward=lambda texts: [0] * len(texts))
    return episodes


def test_autocast_gives_the_gradient_of_a_plain_pass(build, logprobs, device):
    model = build("phi")
    head = model.lm.lm_head
    head.weight.data.zero_(), head.bias.data.fill_(200.5)  # bfloat16 cannot hold this
    with torch.autocast(device, torch.bfloat16):
        both = logprobs(model)
    ours, plain = (torch.autograd.grad(x.sum(), head.bias)[0] for x in both)
    assert_close(ours, plain, atol=1e-2, rtol=0)
    assert abs(ours.sum()) < 0.02


def test_autocast_inside_the_forward_reaches_the_head(build, logprobs, device):
    model = build("phi")
    model.lm.lm_head.weight.data.zero_()
    model.lm.lm_head.bias.data.copy_(200 + torch.arange(258) / 100)  # bfloat16 rounds these
    model.lm.forward = torch.autocast(device, torch.bfloat16)(
        model.lm.forward
    )  # as accelerate does
    assert_close(*logprobs(model), atol=1e-3, rtol=0)


HOOKS = {
    "output": lambda lm: lm.lm_head.register_forward_hook(lambda _, __, z: z * 0),
    "input": lambda lm: lm.lm_head.register_forward_pre_hook(lambda _, x: (x[0] * 2,)),
    "by token": lambda lm: lm.lm_head.register_forward_hook(
        lambda _, __, z: z + torch.arange(258, device=z.device) / 9
    ),
    "forward": lambda lm: setattr(lm.lm_head, "forward", lambda x: x @ lm.lm_head.weight.T / 3),
    "model": lambda lm: lm.register_forward_hook(
        lambda _, __, out: type(out)(**{**out, "logits": out.logits.clamp(max=99) * 2})
    ),
    "layer": lambda lm: lm.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x + 1),
}


@pytest.mark.parametrize("place", HOOKS)
def test_hooks_are_honoured(build, logprobs, place):
    model = build(hidden_size=256, initializer_range=0.05)  # wide enough for the fast kernels
    before = logprobs(model)[1]
    HOOKS[place](model.lm)
    ours, plain = logprobs(model)
    assert_close(ours, plain, atol=1e-4, rtol=0)
    assert (plain - before).abs().max() > 0.01
    episodes = model.sample("abc", 3, 2, seed=0)
    assert_close(model.score(episodes).logprobs, episodes.logprobs, atol=1e-4, rtol=0)
    tree = lc.TokenTree.build(model, [7], [20, 90], horizon=1, reward=lambda texts: [0, 0])
    logits = model.lm(torch.tensor([[7]], device=model.device)).logits[0, 0, [20, 90]]
    assert tree.policy[0] == pytest.approx(logits.softmax(0).tolist(), abs=1e-4)


def test_pruning_renews_the_weight_that_the_fast_kernel_reads(tiny_model, logprobs):
    from torch.nn.utils import prune

    model = tiny_model(hidden_size=256, initializer_range=0.05)
    layer = prune.random_unstructured(model.lm.model.layers[0].self_attn.o_proj, "weight", 0.5)
    layer.weight_orig.data *= 3
    episodes = lc.Episodes.from_ids([[10, 11, 12]], [[20, 21]], model.tokenizer, truncated=True)
    assert_close(model.score(episodes).logprobs[0], logprobs(model)[1], atol=1e-4, rtol=0)


def test_an_offloaded_model(tiny_model, logprobs, device):
    accelerate = pytest.importorskip("accelerate")
    model = tiny_model()
    expected, sampled = logprobs(model)[1], model.sample(["abc", "d"], 3, 2, seed=0)
    model = lc.ActorCritic(accelerate.cpu_offload(model.lm, torch.device(device)), model.tokenizer)
    with torch.no_grad():
        assert_close(logprobs(model)[0], expected, atol=1e-4, rtol=0)
    assert_close(
        model.sample(["abc", "d"], 3, 2, seed=0).logprobs, sampled.logprobs, atol=1e-4, rtol=0
    )
    assert model.decoder_class is CachedDecoder


def test_an_activated_lora_is_refused(tiny_model, with_lora):
    with pytest.raises(ValueError, match="activated LoRA"):
        with_lora(tiny_model(), alora_invocation_tokens=[11])


def test_a_sharded_model_is_refused(tiny_model):
    from torch.distributed.fsdp import FSDPModule

    model = tiny_model()
    layer = model.lm.model.layers[0]
    layer.__class__ = type("FSDPLayer", (FSDPModule, type(layer)), {})  # what fully_shard does
    with pytest.raises(ValueError, match="sharded"):
        model.sample("a")


def test_two_threads_get_right_answers(build):
    model = build()
    batches = [model.sample(prompt, 4, 2, seed=0) for prompt in ("abc", "defgh")]

    def repeat(episodes):
        return max(
            (model.rescore(episodes).logprobs - episodes.logprobs).abs().max() for _ in range(25)
        )

    with ThreadPoolExecutor(2) as threads:
        assert max(threads.map(repeat, batches)) < 1e-4


def test_the_users_own_pass_in_another_thread_misses_our_hooks(tiny_model):
    model, ids, main, seen = tiny_model(), torch.tensor([[5, 6, 7]]), threading.get_ident(), []
    expected = model.lm(ids).logits

    def meanwhile(*_):
        if threading.get_ident() == main:
            with ThreadPoolExecutor(1) as thread:
                seen.append(thread.submit(model.lm, ids).result().logits)

    model.lm.model.norm.register_forward_hook(meanwhile)
    use(model)
    assert seen and all(torch.allclose(logits, expected, atol=1e-5) for logits in seen)


def test_nothing_is_left_on_the_model(tiny_model):
    model = tiny_model(value_head=None, hidden_size=256)
    lm = model.lm.train()
    lm.gradient_checkpointing_enable()
    lm.disable_input_require_grads()

    def state():
        return [(set(vars(m)), m.training, private.has_hooks(m)) for m in lm.modules()]

    before = state()
    use(lc.ActorCritic(lm, model.tokenizer))
    assert state() == before
    pickle.dumps(lm)
    assert len(lm(torch.tensor([[5]]), output_hidden_states=True).hidden_states) == 3
    use(lc.ActorCritic(lm, model.tokenizer))  # now the recorders are the user's, and stay
    assert len(lm(torch.tensor([[5]]), output_hidden_states=True).hidden_states) == 3


@pytest.mark.parametrize("family", ["llama", "opt"])  # the second drops out in the layer itself
def test_gradient_checkpointing_recomputes_without_dropout(build, family):
    model = build(family, hidden_size=256, initializer_range=0.05, attention_dropout=0.5)
    episodes, runs = model.sample("a long prompt " * 9, 3, 4, seed=0), []

    def gradient():
        scored = model.score(episodes)
        return torch.autograd.grad((scored.logprobs + scored.values).sum(), model.lm.parameters())

    expected = gradient()
    model.train().lm.gradient_checkpointing_enable()
    model.lm.get_decoder().layers[0].self_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    assert_close(gradient(), expected, atol=1e-3, rtol=1e-3)
    assert len(runs) == 2


@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_a_compiled_model_is_cached_and_keeps_its_graph(tiny_model, logprobs, how):
    model, graphs = tiny_model(num_hidden_layers=1), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    expected = logprobs(model)[1]
    lm = torch.compile(model.lm, backend=backend) if how == "wrapped" else model.lm
    if how == "in place":
        lm.lm_head.compile(backend=backend), lm.model.layers[0].mlp.compile(backend=backend)
    model = lc.ActorCritic(lm, model.tokenizer)
    use(model)
    assert model.decoder_class is CachedDecoder and not graphs
    for result in logprobs(model):
        assert_close(result, expected, atol=1e-4, rtol=0)
    assert graphs
    torch.compiler.reset()


def test_tf32_rounding_is_not_taken_for_a_fault(tiny_model):
    class TensorFloat(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and args[0].numel() > args[0].shape[-1]:
                cut = [(x.view(torch.int32) & -(2**13)).view(torch.float32) for x in args[:2]]
                args = (*cut, *args[2:])
            return function(*args, **(kwargs or {}))

    model, encoder = tiny_model(), tiny_model("bert")
    with TensorFloat():
        assert model.decoder_class is CachedDecoder
        with pytest.raises(ValueError, match="not causal"):
            encoder.sample("a")


def test_losing_private_names_costs_only_speed(tiny_model, logprobs, monkeypatch, request):
    model = tiny_model(hidden_size=256, initializer_range=0.05)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(private, "_HOOKS", ("_gone",))
    private.onednn_linear.cache_clear()
    request.addfinalizer(private.onednn_linear.cache_clear)
    assert private.onednn_linear() is None
    assert_close(*logprobs(model), atol=1e-4, rtol=0)
    assert math.isfinite(use(model).logprobs.sum())
