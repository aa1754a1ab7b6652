from functools import partial

import pytest
import torch
from scipy.stats import chisquare
from transformers import TopKLogitsWarper, TopPLogitsWarper

import lmcredit as lc
from lmcredit.model.drawing import draw

assert_near = partial(torch.testing.assert_close, atol=1e-4, rtol=0)


def test_samples_follow_the_policy_whatever_the_checkpoint_says(tiny_model):
    model = tiny_model("gpt2", initializer_range=0.15).train()
    model.lm.generation_config.update(do_sample=True, top_k=3, repetition_penalty=5.0)
    episodes = model.sample(["ab"], 2, 20_000, temperature=1.5, seed=0, batch_size=4096)
    ids = torch.tensor(episodes.prompt_ids[:1])
    with torch.no_grad():
        first = (model.lm.eval()(ids).logits[0, -1].double() / 1.5).softmax(-1)
        longer = torch.cat([ids.expand(258, -1), torch.arange(258)[:, None]], 1)[1:]
        second = first[1:] @ (model.lm(longer).logits[:, -1].double() / 1.5).softmax(-1)
    for step, chances in enumerate([first, second]):
        counts = episodes.token_ids[episodes.mask[:, step], step].bincount(minlength=258)
        assert chisquare(counts, chances / chances.sum() * counts.sum()).pvalue > 1e-3


def test_draw_inverts_the_cdf_and_never_picks_an_impossible_token():
    torch.manual_seed(0)
    logits = torch.randn(1, 1000).masked_fill(torch.rand(1000) < 0.5, -torch.inf)
    logits[0, [0, -1]] = -torch.inf
    chances = logits[0].double().softmax(0)
    possible = chances.nonzero()[:, 0]
    middles = (chances.cumsum(0) - chances / 2)[possible]
    uniforms = torch.cat([middles, torch.tensor([0.0, 1 - 2**-53], dtype=torch.float64)])
    tokens, logprobs = draw(logits, torch.zeros(len(uniforms), dtype=torch.int64), uniforms, 1.0)
    assert tokens.tolist() == possible.tolist() + possible[[0, -1]].tolist()
    torch.testing.assert_close(logprobs, chances.log()[tokens].float())


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.6), (20, 0.7), (999, 0.9)])
def test_filters_are_those_of_transformers(build, top_k, top_p):
    model = build(value_head=None)
    episodes = model.sample(
        [[7, 8]], 1, 2000, 1.3, seed=0, top_k=top_k, top_p=top_p, batch_size=999
    )
    logits = model.lm(torch.tensor([[7, 8]], device=model.device)).logits[:, -1].detach() / 1.3
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 999)(None, logits))[0]
    tokens = episodes.token_ids[:, 0]
    assert_near(episodes.logprobs[:, 0], logits[0].log_softmax(0)[tokens])
    assert_near(episodes.sampling_logprobs[:, 0], kept.log_softmax(0)[tokens])
    counts, chances = tokens.bincount(minlength=258).cpu(), kept.double().softmax(0).cpu()
    assert chisquare(counts[chances > 0], 2000 * chances[chances > 0]).pvalue > 1e-3
    assert episodes.sampling[:2] == (top_p, top_k)
    assert model.rescore(episodes[:3]).sampling_logprobs.equal(episodes.sampling_logprobs[:3])


def test_temperature_zero_is_greedy(build):
    model = build()
    episodes = model.sample([[7, 8]], 6, 2, temperature=0)
    ids = torch.tensor([[7, 8]], device=model.device)
    expected = model.lm.generate(ids, max_new_tokens=6, do_sample=False)[0, 2:].tolist()
    assert episodes.completion_ids == [expected] * 2
    assert (episodes.temperature, episodes.sampling.top_k) == (1, 1)
    assert not episodes.sampling_logprobs.any()
    assert_near(model.score(episodes).logprobs, episodes.logprobs)
    model.lm.lm_head.weight.data.zero_()  # every token ties
    assert len(model.sample("a", 1, 20, temperature=0).token_ids.unique()) == 1


def test_stop_strings_are_matched_in_the_completion_only(tiny_model):
    model = tiny_model("phi", initializer_range=0.02)
    model.lm.lm_head.bias.data[model.tokenizer.encode("abé")] = 20
    episodes = model.sample("a", 8, 200, stop=["ab", "é"], seed=0)
    for text, ids, cut in zip(episodes.texts, episodes.completion_ids, episodes.truncated):  # noqa: B905
        assert "ab" not in text[:-1] and "é" not in text[:-1]
        assert cut != text.endswith(("ab", "é")) and (len(ids) == 8 or not cut)
    assert any(text.startswith("b") and len(text) > 1 for text in episodes.texts)
    assert any(text.endswith("é") for text in episodes.texts)


def test_columns_messages_and_tools_follow_their_rows(tiny_model):
    model, chat = tiny_model(), [{"role": "user", "content": "Hi"}]
    episodes = model.sample([chat, "a"], 2, 2, columns={"answer": [1, 2]})
    assert episodes.columns == {"answer": [1, 1, 2, 2]}
    assert [own and own.prompt for own in episodes.messages] == [chat, chat, None, None]
    model.tokenizer.chat_template = "{{ tools[0].name }}:{{ messages[0].content }}"
    assert model.sample(chat, 1, 1, tools=[{"name": "add"}]).prompts == ["add:Hi"]


def test_a_long_prompt_does_not_pad_the_short_ones(tiny_model):
    model, masks = tiny_model(max_position_embeddings=1024), []
    model.decoder_class  # noqa: B018
    model.lm.register_forward_pre_hook(
        lambda _, __, given: masks.append(given["attention_mask"].numel()), with_kwargs=True
    )
    model.sample([[5, n] for n in range(2, 42)] + [[7] * 800], 2, 1)
    assert sum(masks) < 1.5 * 4 * (800 + 40 * 3)  # four passes each; together 41 × 800 a pass


def test_a_seed_fixes_the_sample_at_any_batch_size(tiny_model):
    model, prompts = tiny_model(), ["b", "a longer one", "cc"]
    state = torch.get_rng_state()
    one, two = (model.sample(prompts, 6, 3, seed=4, batch_size=size) for size in (2, 64))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(one.token_ids, two.token_ids)
    assert not torch.equal(one.token_ids, model.sample(prompts, 6, 3, seed=5).token_ids)
    assert one.prompts == [prompt for prompt in prompts for _ in range(3)]
    assert (one.groups - one.groups[0]).tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert not torch.isin(one.groups, two.groups).any()


def test_endings(build):
    model = build(initializer_range=0.02)
    model.lm.generation_config.eos_token_id = list(range(30))
    episodes = model.sample(["a"], 3, 200, stop_token_ids=range(30, 60), seed=0)
    for ids, cut in zip(episodes.completion_ids, episodes.truncated, strict=True):
        assert all(token >= 60 for token in ids[:-1])
        assert cut == (ids[-1] >= 60) and (len(ids) == 3 or not cut)
    assert (episodes.mask[:, -1] & ~episodes.truncated).any()  # a stop in the last slot ends
    assert torch.equal(episodes.mask.sum(1), episodes.lengths)


def test_only_messages_get_the_chat_template(tiny_model):
    model = tiny_model()
    episodes = model.sample(["Hi", [{"role": "user", "content": "Hi"}], [7, 8]], 1, 1)
    text = [model.tokenizer.decode(ids) for ids in episodes.prompt_ids[:2]]
    assert text == ["Hi", "<|start|>user\nHi<|end|>\n<|start|>assistant\n"]
    assert episodes.prompt_ids[2] == [7, 8]
    assert model.sample("Hi", 1, 2).prompts == ["Hi", "Hi"]


def test_the_context_can_be_filled_exactly(build):
    model = build("gpt2", max_position_embeddings=8)
    episodes = model.sample(["abcde", "a"], 3, 2, seed=0)
    assert_near(model.score(episodes).bootstrap, episodes.bootstrap)
    with pytest.raises(ValueError, match=r"prompt 0 has 5 tokens and max_new_tokens is 4.*of 8"):
        model.sample(["abcde"], 4)


def test_half_precision_gives_float32(build):
    model = build(initializer_range=0.05).to(torch.bfloat16)
    episodes = model.sample(["ab", "c"], 4, 2, seed=0)
    scored = model.score(episodes)
    scored.logprobs.sum().backward()
    assert episodes.logprobs.dtype == episodes.values.dtype == scored.values.dtype == torch.float32
    torch.testing.assert_close(scored.logprobs, episodes.logprobs, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": []}, "prompts is empty"),
        ({"prompts": ["a", ""]}, "prompt 1 is empty"),
        ({"prompts": [[5, 999]]}, "the id 999"),
        ({"temperature": -1}, "temperature is -1"),
        ({"top_p": 0}, "top_p is 0"),
        ({"top_p": 95}, "top_p is 95"),
        ({"top_k": -1}, "top_k is -1"),
        ({"stop": [""]}, "stop holds ''"),
        ({"stop": [13]}, "stop holds 13"),
        ({"columns": {"answer": [1, 2]}}, "2 entries for 1 prompts"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"samples_per_prompt": 10**9}, "at most"),
        ({"stop_token_ids": [999]}, "stop token 999"),
    ],
)
def test_bad_requests(tiny_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny_model().sample(**{"prompts": ["a"], **arguments})


def test_prompts_are_never_a_mappings_keys(tiny_model):
    model = tiny_model()
    for prompts in ({"role": "user", "content": "Hi"}, model.tokenizer(["a", "b"]), b"Hi", {"a"}):
        with pytest.raises(TypeError, match="give a list"):
            model.sample(prompts)
    with pytest.raises(TypeError, match="give its id"):
        model.sample("a", stop_token_ids=["."])


def test_arrays_serve_as_ids(tiny_model):
    ids = torch.tensor([7, 8])
    for prompt in (ids, ids[None], ids.numpy()):
        number = ids.numpy()[0]
        episodes = tiny_model().sample(prompt, 2, 1, stop_token_ids=number, seed=number)
        assert episodes.prompt_ids == [[7, 8]]
    with pytest.raises(TypeError, match="integer"):
        tiny_model().sample(ids, seed=0.5)


def test_episodes_sampled_in_inference_mode_can_be_trained_on(tiny_model):
    model = tiny_model()
    with torch.inference_mode():
        episodes = model.sample("a", 3, 2, seed=0)
    model.score(episodes).logprobs.sum().backward()
    assert model.lm.lm_head.weight.grad.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0.2, 0.7]}, "groups is 0.2 at row 0"),
        ({"truncated": ["stop", "length"]}, "truncated is 'stop' at row 0"),
        ({"truncated": torch.ones(2, 1)}, r"truncated is \[1.0\] at row 0"),
        ({"temperature": 0}, "temperature is 0"),
    ],
)
def test_bad_episodes(tiny_model, options, message):
    with pytest.raises(ValueError, match=message):
        lc.Episodes.from_ids(
            [[1], [1]], [[2], [3]], tiny_model().tokenizer, **{"truncated": False} | options
        )


def test_bad_models(tiny_model, tmp_path):
    with pytest.raises(OSError, match=r"cannot load the model .*nowhere"):
        lc.ActorCritic.from_pretrained(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="not causal"):
        tiny_model("bert").sample(["a"])
    model = tiny_model()
    model.lm.lm_head.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        model.sample(["a"])
    with pytest.raises(ValueError, match="NaN"):
        model.rescore(lc.Episodes.from_ids([[5]], [[6]], model.tokenizer, truncated=False))
    assert not any("forward" in vars(module) for module in model.modules())
