import dataclasses

import numpy as np
import pytest
import torch
from pytest import approx

import lmcredit as lc
import tabular as tb
from lmcredit.model.decoding import Decoder


@torch.no_grad()
def brute_force(model, prompt, vocabulary, stops, horizon, reward, temperature=1.0):
    """prefix -> (π, Q), by recursion, with one plain forward pass for each prefix."""
    found = {}

    def value(prefix):
        if prefix and (prefix[-1] in stops or len(prefix) == horizon):
            return reward([model.tokenizer.decode(list(prefix), skip_special_tokens=True)])[0]
        ids = torch.tensor([prompt + list(prefix)], device=model.device)
        logits = model.lm(ids, attention_mask=torch.ones_like(ids)).logits[0, -1]
        policy = (logits[vocabulary].double() / temperature).softmax(0).cpu().numpy()
        found[prefix] = policy, np.array([value((*prefix, token)) for token in vocabulary])
        return policy @ found[prefix][1]

    value(())
    return found


def assert_matches(tree, found):
    assert sorted(tree.state(prefix) for prefix in found) == list(range(len(tree)))
    for prefix, (policy, q) in found.items():
        state = tree.state(prefix)
        assert tree.policy[state] == approx(policy, abs=2e-5)
        assert tree.q[state] == approx(q, abs=2e-5)
        assert tree.values[state] == approx(policy @ q, abs=2e-5)
        assert tree.advantages[state] == approx(q - policy @ q, abs=2e-5)


@pytest.mark.parametrize(
    ("family", "settings", "batch_size"),
    [
        ("llama", {}, 512),
        ("llama", {}, 1),
        ("gpt2", {}, 5),  # batches that split families of siblings
        ("mistral", {"sliding_window": 3}, 7),
        ("mistral", {"sliding_window": 5}, 512),  # only the deepest prefixes outgrow it
        ("gpt2", {"attn_implementation": "eager", "max_position_embeddings": 8}, 512),
        ("bloom", {}, 512),  # ALiBi counts places in the sequence
        ("mpt", {}, 512),
        ("falcon", {"alibi": True}, 512),
        ("gpt_neo", {"attention_types": [[["local"], 2]], "window_size": 12}, 512),
        ("opt", {"ffn_dim": 64, "init_std": 0.3}, 5),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 2.0}, 512),
        ("phi", {}, 512),  # its LM head has a bias
    ],
)
def test_equals_brute_force(tiny_model, reward, family, settings, batch_size):
    model = tiny_model(family, **settings)
    if (bias := model.lm.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    task = [5, 9, 7], [70, 20, 71, 0, 72], [20, 0], 4
    model.train()
    tree = lc.TokenTree.build(
        model, *task[:2], [20], 4, reward=reward, temperature=0.7, batch_size=batch_size
    )
    assert model.lm.training
    assert_matches(tree, brute_force(model.eval(), *task, reward, 0.7))


@pytest.mark.parametrize(
    ("vocabulary", "stops", "horizon"),
    [([70, 71], [], 3), ([70, 20], [20], 12), ([20, 21], [20, 21, 22], 5), ([70, 20], [20], 1)],
)
def test_odd_shapes(model, reward, vocabulary, stops, horizon):
    task = [5], vocabulary, stops, horizon
    assert_matches(
        lc.TokenTree.build(model, *task, reward=reward), brute_force(model, *task, reward)
    )


def test_one_stop_id_and_scores_with_gradients(model):
    def reward(texts):
        return torch.ones(len(texts), dtype=torch.bfloat16, requires_grad=True)

    tree = lc.TokenTree.build(model, [5], [70, 20], 20, 3, reward=reward)
    assert (len(tree), tree.values[0]) == (3, approx(1))
    with pytest.raises(TypeError, match="give a number"):
        lc.TokenTree.build(model, [5], [70, 20], reward=lambda texts: texts)


def test_a_reward_gets_its_prompt_and_columns(model):
    chat = [{"role": "user", "content": "Hi"}]

    def correct(prompts, completions, answer):
        assert prompts == [chat] * 4
        return [0.1 * (c[0]["content"] == a) for c, a in zip(completions, answer, strict=True)]

    tree = lc.TokenTree.build(
        model, chat, ["a", "b"], horizon=2, reward=correct, columns={"answer": ["ab"]}
    )
    assert tree.rewards[tree.state(["a"]), 1] == tree.rewards.sum() == 0.1


def test_a_wrapped_head_and_no_cache(tiny_model, reward):
    from peft import LoraConfig, get_peft_model

    base = tiny_model()
    config = LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    model = lc.ActorCritic(get_peft_model(base.lm, config).eval(), base.tokenizer)
    model.decoder_class = Decoder
    task = [5, 9], [70, 20, 71], [20], 3
    assert_matches(
        lc.TokenTree.build(model, *task, reward=reward), brute_force(model, *task, reward)
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tiny_model, reward):
    model, task = tiny_model().cuda(), ([5, 9], [70, 20, 71], [20], 3)
    tree = lc.TokenTree.build(model, *task, reward=reward)
    assert_matches(tree, brute_force(model, *task, reward))
    assert tree.head_values(model) == approx(tree.head_values(tiny_model()), abs=1e-4)


@pytest.mark.slow
def test_distilgpt2_equals_brute_force(reward):
    model = lc.ActorCritic.from_pretrained("distilbert/distilgpt2")
    encode = model.tokenizer.encode
    task = encode("The food was"), encode(" good not very."), encode("."), 4
    assert_matches(
        lc.TokenTree.build(model, *task, reward=reward), brute_force(model, *task, reward)
    )


def test_each_prefix_is_fed_one_token(model, reward):
    fed = []
    model.decoder_class  # noqa: B018 (its probe is not counted)
    with model.lm.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: fed.append(ids[0].numel())
    ):
        tree = lc.TokenTree.build(model, [5] * 30, [70, 71, 72], horizon=5, reward=reward)
    assert len(tree) == 121 and fed == [30 + 120, 30 + 4]  # and one prefix again, as a check


def test_texts_and_states(tree):
    assert tree.texts[:4] == ["", "a", "b", "aa"]
    assert tree.texts[tree.state(["b", "a", "b"])] == "bab"
    assert tree.state(["a", "."]) == tree.state(["a"] * 4) == len(tree) == 15
    with pytest.raises(ValueError, match="has ended"):
        tree.state([".", "a"])
    with pytest.raises(ValueError, match="not in this tree"):
        tree.state(["z"])
    with pytest.raises(ValueError, match="read-only"):
        tree.values[0] = 1


def test_gradient_is_the_derivative(tree):
    direction = np.random.default_rng(0).normal(size=tree.policy.shape)

    def value(step):
        policy = torch.tensor(np.log(tree.policy) + step * direction).softmax(1).numpy()
        return dataclasses.replace(tree, policy=policy).values[0]

    assert (value(1e-5) - value(-1e-5)) / 2e-5 == approx((tree.gradient * direction).sum())


@pytest.mark.integration  # it compiles two learners
def test_tabular_learners_run_on_it(tree):
    run = tb.learn(tree.mdp, tb.MonteCarlo(gamma=1.0), episodes=50_000, policy=tree.policy, seed=0)
    assert run.v == approx(tree.values, abs=0.05)
    run = tb.learn(tree.mdp, tb.QLearning(gamma=1.0, alpha=1.0), 20_000, epsilon=1.0, seed=0)
    assert run.v[0] == tree.rewards.max()


@pytest.mark.parametrize("family", ["llama", "bloom"])  # in one pass, and by levels
@pytest.mark.parametrize("kind", ["linear", "pooled"])
def test_head_values_are_what_score_gives(tiny_model, tree, kind, family):
    model = tiny_model(family, value_head=kind)
    torch.nn.init.normal_(model.value_head.output.weight)
    batch = tree.sample(100, tree.head_values(model, batch_size=3), cut=3, tool_gaps=0.5, seed=0)
    scored = model.rescore(batch.episodes)
    assert scored.values[scored.mask].std() > 0.1
    torch.testing.assert_close(batch.episodes.values, scored.values, atol=1e-4, rtol=0)
    torch.testing.assert_close(batch.bootstrap, scored.bootstrap, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocabulary": range(2, 12), "horizon": 8}, "11,111,111 prefixes"),
        ({"horizon": 10**9}, r"over 10\^\d+ prefixes"),
        ({"vocabulary": [70], "horizon": 600}, "context of 512"),
        ({"horizon": 0}, "horizon is 0"),
        ({"vocabulary": []}, "empty"),
        ({"vocabulary": [70, 70]}, "70 more than once"),
        ({"vocabulary": [70, 999]}, "999, outside"),
        ({"vocabulary": [70, -1]}, "-1, outside"),
        ({"vocabulary": ["word"]}, "4 tokens"),
        ({"stop_token_ids": [20]}, "no stop token is in the vocabulary"),
        ({"temperature": 0}, "temperature"),
        ({"prompt": ""}, "empty"),
    ],
)
def test_bad_tasks_are_refused_before_any_work(model, change, message):
    task = {"prompt": "Hi", "vocabulary": [70, 71], "horizon": 3, "reward": pytest.fail} | change
    with (
        model.lm.register_forward_pre_hook(lambda *_: pytest.fail("the model ran")),
        pytest.raises(ValueError, match=message),
    ):
        lc.TokenTree.build(model, **task)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda texts: [1.0], r"one per text: \[4\]"),
        (lambda texts: [0, np.nan, 0, 0], "for 'ab'"),
        (lambda texts: [0, None, 0, 0], "None for 'ab'"),
    ],
)
def test_bad_rewards(model, reward, message):
    with pytest.raises(ValueError, match=message):
        lc.TokenTree.build(model, "Hi", ["a", "b"], horizon=2, reward=reward)
