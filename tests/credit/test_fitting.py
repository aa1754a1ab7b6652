"""Token rewards, and fitting the value head."""

import pytest
import torch

import lmcredit as lc
from lmcredit.model.heads import ValueHead

STOPS = range(2, 40)


@pytest.fixture(scope="module")
def pair(tiny_model):
    """A finished row and a cut one."""
    model = tiny_model()
    ids = model.tokenizer(["ab<|end|>", "cdef"])["input_ids"]
    return model.rescore(
        lc.Episodes.from_ids([[5], [5]], ids, model.tokenizer, truncated=[False, True])
    )


def test_the_three_truncation_choices(pair):
    def returns(choice):
        paid = lc.token_rewards(pair, [2.0, 3.0], on_truncation=choice)
        return lc.mc_returns(paid.rewards, paid.mask, **paid.ending).tolist()

    assert returns("end") == [[2, 2, 2, 0], [3, 3, 3, 3]]
    assert returns("drop") == [[2, 2, 2, 0], [0, 0, 0, 0]]
    assert returns("bootstrap") == [[2, 2, 2, 0], [pair.bootstrap[1].item()] * 4]


def test_a_reward_function_sees_every_row(pair):
    seen = []
    paid = lc.token_rewards(pair, lambda texts: seen.extend(texts) or [1, 5], on_truncation="drop")
    assert seen == ["ab", "cdef"] and paid.scores.tolist() == [1, 0]


def test_rewards_earned_on_the_way_survive_a_cut(pair):
    earned = torch.tensor([[1.0, 0, 2, 0], [0, 3, 0, 0]])
    assert torch.equal(lc.token_rewards(pair, earned, on_truncation="bootstrap").rewards, earned)
    assert not lc.token_rewards(pair, earned, on_truncation="drop").rewards[1].any()


def test_bad_rewards(pair, tiny_model):
    with pytest.raises(TypeError, match="on_truncation"):
        lc.token_rewards(pair, [1, 1])
    with pytest.raises(ValueError, match="none has any reward"):
        lc.token_rewards(pair[1], pytest.fail, on_truncation="bootstrap")
    with pytest.raises(ValueError, match="needs a critic"):
        lc.token_rewards(
            tiny_model(value_head=None).rescore(pair), [1, 1], on_truncation="bootstrap"
        )
    assert lc.token_rewards(pair, [torch.nan, 1], on_truncation="end").scored.tolist() == [0, 1]
    with pytest.raises(ValueError, match="one per text"):
        lc.token_rewards(pair, lambda texts: [1], on_truncation="end")
    with pytest.raises(ValueError, match="no episode has any reward"):
        lc.fit_value_head(tiny_model(), pair, lc.token_rewards(pair, [0, 0], on_truncation="end"))


def coin_flips(model, count):
    """Each token is a (30%), b (40%) or the end (30%); cut at 4. Any 'a' pays 50, none -10."""
    torch.manual_seed(0)
    a, b = model.tokenizer("ab")["input_ids"]
    ids = torch.tensor([a, b, 0])[torch.multinomial(torch.tensor([0.3, 0.4, 0.3]), 4 * count, True)]
    mask, cut = lc.completion_mask(ids.view(count, 4), 0)
    rows = [row[keep].tolist() for row, keep in zip(ids.view(count, 4), mask, strict=True)]
    episodes = model.rescore(
        lc.Episodes.from_ids([[5]] * count, rows, model.tokenizer, truncated=cut)
    )
    scores = [50.0 if "a" in text else -10.0 for text in episodes.texts]
    return episodes, lc.token_rewards(episodes, scores, on_truncation="bootstrap")


@pytest.mark.parametrize("lam", [1.0, 0.5])
def test_a_fit_finds_the_true_values(tiny_model, lam):
    model = tiny_model()
    episodes, paid = coin_flips(model, 1500)
    backbone = [p.clone() for p in model.lm.parameters()]
    assert not model.value_head.trained
    fit = lc.fit_value_head(model, episodes, paid, lam=lam, max_epochs=20)
    assert model.value_head.trained and fit.explained_variance > 0.2
    assert all(map(torch.equal, backbone, model.lm.parameters()))

    # Until an 'a' comes it has an even chance of beating the end: the value is 20, and 50 after.
    # Paying cut rows nothing would give 11 at the start.
    held_out = model.rescore(episodes[fit.held_out])
    is_a = held_out.token_ids == model.tokenizer("a")["input_ids"][0]
    truth = 20 + 30 * (is_a.cumsum(1) > is_a)
    assert (held_out.values - truth)[held_out.mask].abs().mean() < 4


@pytest.mark.parametrize("seed", range(3))
def test_a_head_never_does_worse_than_a_constant(tiny_model, seed):
    model = tiny_model(value_head="linear")
    episodes = model.sample("x", 6, 60, seed=seed)
    scores = torch.randn(60, generator=torch.Generator().manual_seed(seed))
    paid = lc.token_rewards(episodes, scores, on_truncation="end")
    fit = lc.fit_value_head(model, episodes, paid, held_out=0.3, max_epochs=3, seed=seed)
    rows = model.rescore(episodes[fit.held_out])
    returns = scores[fit.held_out, None].expand_as(rows.mask)
    assert lc.explained_variance(rows.values, returns, rows.mask) > -1e-5
    assert not fit.quality.trusted


def test_a_fit_seeds_no_other_device(tiny_model, monkeypatch):
    model = tiny_model()
    episodes, paid = coin_flips(model, 30)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", pytest.fail)
    monkeypatch.setattr(torch.mps, "manual_seed", pytest.fail)
    state = torch.get_rng_state()
    lc.fit_value_head(model, episodes, paid, max_epochs=1, seed=7)
    assert torch.equal(state, torch.get_rng_state())


def test_a_head_of_ones_own(tiny_model):
    class Squashed(ValueHead):
        def predict(self, standardised, noise=0.0):
            return self.output(standardised.tanh())[..., 0]

    model = tiny_model()
    episodes, paid = coin_flips(model, 200)
    model.value_head = Squashed(32, [1], 32)
    assert lc.fit_value_head(model, episodes, paid, max_epochs=5).explained_variance > 0.1
    assert model.value_head.gamma == 1
    model.value_head = torch.nn.Linear(32, 1)
    with pytest.raises(TypeError, match="subclass of ValueHead"):
        lc.fit_value_head(model, episodes, paid)


def test_a_detached_critic_leaves_the_policy_alone(tiny_model, pair):
    model = tiny_model()
    model.score(pair, detach_critic=True).values.sum().backward()
    assert all(p.grad is None for p in model.lm.parameters())
    assert all(p.grad.any() for p in model.value_head.parameters())


def test_a_classifier_as_reward():
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["a fine film", "", "it was long, and I am not sure what to think", "a fine film"]
    results = pipeline("text-classification", name, device="cpu")(texts, top_k=None)
    expected = [next(x["score"] for x in row if x["label"] == "POSITIVE") for row in results]
    reward = lc.classifier_reward(name)
    assert reward(texts) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match="512 at most"):
        reward(["word " * 600])
    with pytest.raises(ValueError, match="NEGATIVE, POSITIVE"):
        lc.classifier_reward(name, "happy")


def test_a_reward_model_scores_an_empty_completion(tiny_model, tmp_path):
    from transformers import AutoModelForSequenceClassification

    model = tiny_model(num_labels=1)
    AutoModelForSequenceClassification.from_config(model.lm.config).save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    reward = lc.classifier_reward(tmp_path)
    assert reward([""]) == reward([model.tokenizer.eos_token])
    with pytest.raises(TypeError, match="not one text"):
        reward("abc")


def test_diagnostics(pair):
    scores, gap = torch.tensor([1.0, 1.0]), torch.tensor([[0.7, 0, 0, 9], [0, 0, 0, 0]])
    report = lc.diagnose(pair, scores=scores, returns=pair.values, logprobs=pair.logprobs + gap)
    assert report == pytest.approx(
        {
            "truncated": 0.5,
            "constant_groups": 1,
            "explained_variance": 1,
            "logprob_gap_mean": 0.1,
            "logprob_gap_max": 0.7,
        },
        abs=1e-5,
    )
    report = lc.diagnose(pair, scores=torch.tensor([0.0, 1.0]), returns=torch.full((2, 4), 0.7))
    assert report["constant_groups"] == report["explained_variance"] == 0
