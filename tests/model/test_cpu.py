"""The CPU's own kernels and the replayed layers, against float64 and plain transformers."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from lmcredit.model.attachments import evaluating
from lmcredit.model.cpu import linear, program, replay
from lmcredit.model.decoding import CachedDecoder, Decoder
from lmcredit.model.rolling import Room

pytestmark = pytest.mark.skipif(not program.available(), reason="needs Linux on x86, with AVX2")

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [9], [4, 5, 6]]
REPLAYED = {
    "llama": {"hidden_size": 160, "head_dim": 80, "initializer_range": 0.1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 4},
    "qwen3": {"head_dim": 8},
    "gemma3_text": {"head_dim": 8},
    "gpt_neox": {},
    "gpt_bigcode": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3},
    "phi3": {},
}


@pytest.fixture(params=[1, 3])
def threads(request):
    usual = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(usual)


@torch.no_grad()
def decode(model, prompts=PROMPTS):
    """The last step's log-probs, a float64 pass's, and how many layers were replayed."""
    texts = [[*ids] for ids in prompts]
    with evaluating(model.lm):
        decoder = CachedDecoder(model.lm).start(texts)
        for step in range(4):
            parents = [*range(len(texts) - 1, 0, -1), 1]  # rows move, leave and branch
            tokens = [20 + step + row for row in range(len(texts))]
            texts = [[*texts[p], token] for p, token in zip(parents, tokens, strict=True)]
            decoder.advance(parents, tokens)
    exact = copy.deepcopy(model.lm).double().eval()
    plain = torch.stack([exact(torch.tensor([ids])).logits[0, -1] for ids in texts])
    replayed = sum(map(bool, decoder._replay.plans.values()))
    return decoder.logits.double().log_softmax(1), plain.log_softmax(1), replayed


def assert_decodes(model, replayed, prompts=PROMPTS):
    ours, exact, count = decode(model, prompts)
    assert count == replayed
    assert_close(ours, exact, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_of_every_shape(dtype, threads, monkeypatch):
    monkeypatch.setattr(linear, "_SMALLEST_WEIGHT", 0)
    monkeypatch.setitem(linear._MOST_ROWS, dtype, 1000)
    monkeypatch.setattr(linear, "functional", None)  # nothing may fall back
    torch.manual_seed(0)
    for rows, depth, columns in itertools.product((1, 5, 7, 26, 100), (3, 48, 2101), (1, 70, 259)):
        x, bias = torch.randn(rows, depth).to(dtype), torch.randn(columns).to(dtype)
        wide = torch.randn(columns + depth + 1, columns + depth + 1, dtype=dtype) / depth**0.5
        for weight in wide[1 : columns + 1, :depth], wide[:depth, 1 : columns + 1].T:
            exact = functional.linear(x.double(), weight.double(), bias.double())
            rounding = 2**-8 if dtype == torch.bfloat16 else 0
            assert_close(linear.product(x, weight, bias).double(), exact, atol=2e-5, rtol=rounding)


@pytest.mark.parametrize("family", REPLAYED)
def test_families_are_replayed(tiny_model, family):
    model = tiny_model(family, None, **REPLAYED[family])
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector.data += 0.2 * torch.randn_like(vector)  # biases and norms start out trivial
    assert_decodes(model, 2)
    assert_decodes(model, 2, [[5, 6], [7, 8]])  # no padding, so no mask


@pytest.mark.parametrize(
    "activation", ["gelu", "gelu_new", "relu", "relu2", "sigmoid", "quick_gelu"]
)
def test_activations(tiny_model, activation):
    assert_decodes(tiny_model(value_head=None, hidden_act=activation), 2)


@pytest.mark.parametrize("rows", [2, 7, 100])
def test_rows_or_weights_are_shared_out(tiny_model, threads, rows):
    model = tiny_model(value_head=None, **REPLAYED["llama"])
    assert_decodes(model, 2, [[3 + row] * (1 + row % 5) for row in range(rows)])


@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_rows_come_and_go_on_shared_stems(tiny_model, seed):
    """Whether no layer, one, or from some step on every layer needs the stems copied in."""
    model, rng = tiny_model("mistral", None, sliding_window=[9, 500][seed % 2]), random.Random(seed)
    if seed in (2, 3):
        model.lm.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    trunks = [tuple(rng.choices(range(2, 258), k=length)) for length in (3, 30, 110)]
    starts = [trunk[:length] for trunk in trunks for length in range(0, len(trunk) + 1, 3)]
    with evaluating(model.lm):
        ours, plain, rows = CachedDecoder(model.lm), Decoder(model.lm), 0
        stems = {decoder: decoder.stems(starts) for decoder in (ours, plain)}
        for step in range(25):
            if seed > 3 and step == 12:
                ours._replay.plans.clear()
            parents = rng.choices([*range(rows)] * 20 + starts, k=(rows := rng.randint(1, 7)))
            tokens, room = rng.choices(range(2, 258), k=rows), Room(0, rng.choice([1, 50]))
            for decoder, own in stems.items():
                decoder.advance([own.get(parent, parent) for parent in parents], tokens, room)
            assert_close(ours.logits, plain.logits, atol=5e-4, rtol=0)
    assert sum(layer.holds_stems for layer in ours._rows.layers) == 1 + (seed > 1)


def test_bfloat16_is_as_near_the_truth_as_torchs_own(tiny_model, monkeypatch):
    model = tiny_model(value_head=None, **REPLAYED["llama"]).bfloat16()
    ours, exact, replayed = decode(model)
    monkeypatch.setattr(replay, "available", lambda: False)
    torchs, _, none = decode(model)
    assert (replayed, none) == (2, 0)
    assert (ours - exact).norm() < 1.2 * (torchs - exact).norm()


def test_changes_between_calls_take_effect(tiny_model, with_lora):
    model = with_lora(tiny_model(), ["q_proj", "down_proj"])
    assert_decodes(model, 2)
    with model.lm.disable_adapter():
        assert_decodes(model, 2)
    for weight in model.parameters():
        weight.data = weight.data.flip(0)
    assert_decodes(model, 2)


def test_the_users_code_sees_every_step(tiny_model):
    class Counting(nn.SiLU):
        def forward(self, x):
            seen.append(x.shape[1])
            return super().forward(x)

    model, seen = tiny_model(value_head=None, num_hidden_layers=4), []
    first, second, third, _ = model.lm.model.layers
    first.mlp.act_fn = Counting()
    second.mlp.register_forward_hook(lambda _, given, out: seen.append(out.shape[1]))
    third.register_forward_hook(lambda _, given, out: seen.append(out.shape[1]))  # around a replay
    assert_decodes(model, 2)
    assert seen.count(1) == 3 * 5


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: (q * 2 if q.sum() > 0 else q, k, v),
        lambda q, k, v: (q * k.shape[2] ** -0.1, k, v),
        lambda q, k, v: (q, k, 2 * v),
        lambda q, k, v: (q, v, k),
        lambda q, k, v: (q.mul_(2), k, v),
    ],
    ids=["a branch", "the length", "changed values", "swapped", "in place"],
)
def test_what_a_trace_cannot_hold_runs_as_it_is(tiny_model, monkeypatch, change):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def attention(module, q, k, v, *rest, **options):
        return sdpa_attention_forward(module, *change(q, k, v), *rest, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sdpa", attention)
    model = tiny_model(value_head=None)
    ours, _, replayed = decode(model)
    monkeypatch.setattr(replay, "available", lambda: False)
    assert replayed == 0
    assert torch.equal(ours, decode(model)[0])


def test_nan_in_a_layer_is_not_hidden(tiny_model):
    for name in "self_attn.k_proj", "mlp.gate_proj":
        model = tiny_model()
        model.sample("a", 1, 1)
        model.lm.model.layers[1].get_submodule(name).weight.data[0, 0] = torch.nan
        with pytest.raises(ValueError, match="NaN or inf"):
            model.sample("a", 3, 1)
