"""Sampling and scoring against plain transformers, one unpadded row at a time."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lmcredit as lc
from lmcredit.model.decoding import CachedDecoder

PROMPTS = ["A much longer prompt than the others", "Hi", "Tea, please"]
STOPS = list(range(2, 26))
CACHED = {
    "llama": {},
    "gpt2": {"hidden_size": 256},  # wide enough for the fast linear layers
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 5},
    "mistral": {"sliding_window": 4},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_neox": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3},
    "phi": {},
    "bloom": {},
    "moshi": {"sliding_window": 12, "ffn_dim": 64, "head_dim": 8},  # a window its mask ignores
}
OTHERS = {
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.3},
}


def plain_pass(model, episodes, row):
    """(log-probs, entropies, values with the one after the last token)"""
    prompt, completion = episodes.prompt_ids[row], episodes.completion_ids[row]
    ids = torch.tensor([prompt + completion], device=model.device)
    output = model.lm(input_ids=ids, output_hidden_states=True, use_cache=False)
    logprobs = (output.logits[0, len(prompt) - 1 : -1] / episodes.temperature).log_softmax(-1)
    states = torch.cat([output.hidden_states[layer] for layer in model.value_head.layers], -1)
    return (
        logprobs[range(len(completion)), completion],
        -(logprobs.exp() * logprobs).sum(-1),
        model.value_head(states[:, len(prompt) - 1 :])[0],
    )


@torch.no_grad()
def assert_parity(model, episodes):
    scored = model.score(episodes, entropy=True)
    for row, length in enumerate(episodes.lengths.tolist()):
        logprobs, entropy, values = plain_pass(model, episodes, row)
        action = episodes.mask[row, :length]
        for ours in (episodes, scored):
            assert (ours.logprobs[row, :length] - logprobs * action).abs().max() < 1e-3
            assert (ours.values[row, :length] - values[:-1] * action).abs().max() < 1e-3
            assert abs(ours.bootstrap[row] - values[-1] * episodes.truncated[row]) < 1e-3
            assert not ours.logprobs[row, length:].any() and not ours.values[row, length:].any()
        assert (scored.entropy[row, :length] - entropy * action).abs().max() < 1e-3


def loud(model):
    """A new head's values are near 0, which would make the comparison easy."""
    torch.nn.init.normal_(model.value_head.output.weight)
    return model


@pytest.mark.parametrize("family", CACHED | OTHERS)
def test_tiny_families(build, family):
    model = loud(build(family, **(CACHED | OTHERS)[family]))
    episodes = model.sample(PROMPTS, 10, 4, temperature=0.8, stop_token_ids=STOPS, seed=0)
    assert (model.decoder_class is CachedDecoder) == (family in CACHED)
    assert_parity(model, episodes)


def tokens_fed(model, episodes):
    sizes = []
    with model.lm.get_input_embeddings().register_forward_pre_hook(
        lambda _, given: sizes.append(given[0].numel())
    ):
        model.rescore(episodes)
    return sum(sizes)


@pytest.mark.parametrize("family", CACHED)
def test_a_start_that_prompts_share_is_run_once(build, family):
    model, sizes = loud(build(family, **CACHED[family])), []
    endings = ["tea?", "some coffee?", "toast?", "two eggs?"]
    prompts = [name + " long prompt" * 10 + end for name in "AB" for end in endings] + ["C"]
    model.sample("C", 1, 1)  # the trial of its cache
    with model.lm.get_input_embeddings().register_forward_pre_hook(
        lambda _, given: sizes.append(given[0].numel())
    ):
        episodes = model.sample(prompts, 3, 1, seed=0)
    assert sum(sizes) < 400  # the prompts hold 1,031
    assert_parity(model, episodes)


@pytest.mark.parametrize("family", CACHED)
def test_a_groups_prompt_is_scored_once(build, family):
    model = loud(build(family, **CACHED[family]))
    prompts = ["A" + " long prompt" * 25, "B" + " long prompt" * 24, "C"]
    episodes = model.sample(prompts, 10, 8, stop_token_ids=STOPS, seed=0)[torch.randperm(24)]
    assert_parity(model, episodes)
    assert tokens_fed(model, episodes) < 1000  # the 24 prompts alone hold 4,728

    valued = model.evaluate(dataclasses.replace(episodes, values=None, bootstrap=None))
    expected = episodes.values, episodes.bootstrap  # it skips the upper layers, and their caches
    torch.testing.assert_close((valued.values, valued.bootstrap), expected, rtol=0, atol=1e-3)


def test_evaluate_skips_the_layers_above_the_head(build):
    model, runs = build(), []
    episodes = model.sample(PROMPTS, 3, 1, seed=0)
    model.evaluate(episodes)
    with model.lm.model.layers[1].mlp.register_forward_hook(lambda *_: runs.append(1)):
        assert model.evaluate(episodes).logprobs.equal(episodes.logprobs) and not runs
        assert model.hidden_states(episodes, [0, 2])[0].shape[1] == 64 and runs


def test_a_row_with_several_contexts(build):
    """Each turn is scored in its own context, and the last context gives the bootstrap."""
    model = loud(build(value_head="linear"))
    ids, actions = [20, 21, 22, 23, 24, 25, 26], [1, 1, 0, 0, 1, 1, 0]
    turns = [[10, 11], [30, 31, 32], [40, 41]], [[20, 21], [24, 25], []]
    apart = model.rescore(lc.Episodes.from_ids(*turns, model.tokenizer, truncated=True))
    row = lc.Episodes.from_ids(
        [[10, 11]] * 2, [ids] * 2, model.tokenizer, truncated=True, actions=[actions] * 2
    )
    contexts = [{4: [30, 31, 32], 7: [40, 41]}, None]
    both = model.rescore(dataclasses.replace(row, contexts=contexts))
    for name in ("logprobs", "values"):
        expected = getattr(apart, name)[:2].flatten()
        torch.testing.assert_close(
            getattr(both, name)[0, both.mask[0]], expected, atol=1e-4, rtol=0
        )
    torch.testing.assert_close(both.bootstrap[0], apart.bootstrap[2], atol=1e-4, rtol=0)
    assert_parity(model, both[1])
    assert model.read(both)[1].all()


def test_shared_prompts_stay_within_the_context(build):
    model = loud(build("gpt2", max_position_embeddings=64))
    prompts, completions = [[5] * 60] * 8 + [[6] * 50], [[7] * 4] * 8 + [[8] * 14]
    episodes = lc.Episodes.from_ids(prompts, completions, model.tokenizer, truncated=True)
    assert_parity(model, model.rescore(episodes))


@pytest.mark.integration
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models(name, device):
    model = loud(lc.ActorCritic.from_pretrained(name, device=device))
    prompts = ["The film was", "Here is a longer opening, and it"]
    if model.tokenizer.chat_template:
        prompts[1] = [{"role": "user", "content": "Say hi."}]
    stops = model.tokenizer.convert_tokens_to_ids([".", ",", "!"])
    episodes = model.sample(prompts, 10, 4, temperature=0.7, stop_token_ids=stops, seed=1)
    assert model.decoder_class is CachedDecoder
    assert 0 < episodes.truncated.sum() < len(episodes)
    assert_parity(model, episodes)


def test_multi_turn_episodes(build):
    model = loud(build())
    chat = [{"role": "user", "content": "Hi"}]
    played = lc.interact(
        model, [chat, "Plain"] * 2, lambda text: "ok", max_turns=3, stop_token_ids=STOPS, seed=0
    )
    assert played.turns.max() == 2
    assert_parity(model, played.episodes)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "phi", "lora", "lora on the head"])
@pytest.mark.parametrize("samples", [2, 9])  # with 9 the rows of a prompt share it
def test_gradients(build, with_lora, kind, samples):
    if kind.startswith("lora"):
        model = with_lora(build(hidden_size=256), ["q_proj"] + ["lm_head"] * (kind != "lora"))
    else:
        model = build(kind, **(CACHED[kind] | {"hidden_size": 256, "initializer_range": 0.1}))
    model = loud(model).train()
    episodes = model.sample(PROMPTS, 8, samples, temperature=0.8, stop_token_ids=STOPS, seed=0)
    weights = torch.randn(3, *episodes.mask.shape, device=model.device)
    parameters = [p for p in model.parameters() if p.requires_grad]

    scored = model.score(episodes, entropy=True)
    terms = torch.stack([scored.logprobs, scored.entropy, scored.values])
    ours = torch.autograd.grad((weights * terms).sum() + scored.bootstrap.sum(), parameters)

    assert all(module.training for module in model.modules())
    model.eval()
    assert_parity(model, episodes)
    total = 0
    for row, length in enumerate(episodes.lengths.tolist()):
        logprobs, entropy, values = plain_pass(model, episodes, row)
        total += (weights[:, row, :length] * torch.stack([logprobs, entropy, values[:-1]])).sum()
        total += values[-1] * episodes.truncated[row]
    for actual, expected in zip(ours, torch.autograd.grad(total, parameters), strict=True):
        assert (actual - expected).abs().max() < 1e-3 * max(1, expected.abs().max())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_score_never_holds_all_logits(build, family):
    model = build(family, vocab_size=20_000, **CACHED[family])
    ids = torch.randint(20_000, (8, 160)).tolist()
    episodes = lc.Episodes.from_ids([[5]] * 8, ids, model.tokenizer, truncated=False)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    def kept(tensor):
        saved.append(tensor.numel())
        return tensor

    saved = []
    with Watch(), torch.autograd.graph.saved_tensors_hooks(kept, lambda tensor: tensor):
        model.score(episodes, entropy=True).logprobs.sum().backward()
    assert max(sizes) <= 8 * 160 * 20_000 / 3.9
    assert sum(saved) < 8 * 160 * 20_000 / 2


def test_reference_is_the_model_without_its_adapter(build, with_lora):
    model, base = with_lora(build(), ["q_proj"]), build()
    episodes = model.sample(PROMPTS, 6, 2, seed=0)
    expected = model.reference_logprobs(episodes, base)
    torch.testing.assert_close(model.reference_logprobs(episodes), expected)
    assert (episodes.logprobs - expected).abs().max() > 0.01
    with pytest.raises(ValueError, match="no PEFT adapter"):
        base.reference_logprobs(episodes)
