"""`fit_critic`, judged against a token tree whose advantages are summed here, leaf by leaf."""

import copy
import dataclasses
import itertools
from collections import defaultdict

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    GPT2Config,
    GPT2ForTokenClassification,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)

import lmcredit as lc
from lmcredit.credit import critic as critic_module
from lmcredit.credit.critic import quality as critic_quality
from lmcredit.model.rivals import draw_rivals

WORDS, END, LIMIT, PROMPTS = ["a", "b", "c", "<end>"], 3, 4, [[0], [1, 2]]


@pytest.fixture(scope="module", autouse=True)
def short_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(critic_module, "_MAX_EPOCHS", 4)
        yield


@pytest.fixture(scope="module")
def model():
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<end>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "num_labels": 1}
    config = GPT2Config(vocab_size=4, bos_token_id=END, eos_token_id=END, **sizes)
    torch.manual_seed(0)
    lm = GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        lm.transformer.wte.weight *= 3
    return lc.ActorCritic(
        lm, PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>"), None
    )


def has_a(texts):
    return [float("a" in text) for text in texts]


def draw(model, each, seed=0, **options):
    return model.sample(PROMPTS, LIMIT, each, seed=seed, progress=False, **options)


def fit(model, episodes, reward, on_truncation="end", **options):
    return lc.fit_critic(model, episodes, reward, on_truncation=on_truncation, seed=0, **options)


class Tree:
    """Every episode with its probability, and every prefix's true value."""

    def __init__(self, model, reward):
        ids = [
            [*start, END][:LIMIT]
            for n in range(LIMIT + 1)
            for start in itertools.product(range(END), repeat=n)
        ]
        prompts, ids = zip(*itertools.product(PROMPTS, ids), strict=True)
        cut = [row[-1] != END for row in ids]
        self.leaves = model.rescore(
            lc.Episodes.from_ids(prompts, ids, model.tokenizer, truncated=cut)
        )
        self.chance = self.leaves.logprobs.sum(1).exp()
        self.mass, self.earned = defaultdict(float), defaultdict(float)
        scores = reward(self.leaves.texts)
        for prompt, row, p, score in zip(prompts, ids, self.chance.tolist(), scores, strict=True):
            for t in range(len(row) + 1):
                self.mass[len(prompt), *row[:t]] += p
                self.earned[len(prompt), *row[:t]] += p * score

    def values(self, episodes):
        rows = zip(episodes.prompt_ids, episodes.completion_ids, strict=True)
        places = range(episodes.mask.shape[1] + 1)
        keys = [[(len(prompt), *ids[:t]) for t in places] for prompt, ids in rows]
        return torch.tensor([[self.earned[key] / self.mass[key] for key in row] for row in keys])

    def r2(self, estimate):
        true = self.values(self.leaves).diff()
        missed, total = (x.square().sum(1) @ self.chance for x in (estimate - true, true))
        return float(1 - missed / total)


@pytest.fixture(scope="module")
def tree(model):
    return Tree(model, has_a)


@pytest.fixture(scope="module")
def episodes(model):
    return draw(model, 200)


@pytest.fixture(scope="module")
def critic(model, episodes):
    return fit(model, episodes, has_a)


def test_it_finds_the_true_advantages_and_says_so(critic, tree):
    values, advantages = critic.predict(tree.leaves)
    true, quality = tree.r2(advantages), critic.quality
    assert true > 0.75 and quality.trusted and critic.prefix_stride == 1
    assert abs(quality.advantage_r2 - true) < 4 * quality.advantage_r2_error < 0.5
    errors = (values - tree.values(tree.leaves)[:, :-1]).where(tree.leaves.mask, 0)
    assert errors.abs().amax(1) @ tree.chance / len(PROMPTS) < 0.15


def test_any_scale_of_reward_from_scores_alone(model, episodes):
    def reward(texts):
        return [-3000 + 500 * score for score in has_a(texts)]

    critic, tree = fit(model, episodes, reward(episodes.texts)), Tree(model, reward)
    assert critic.prefix_stride == 0 and critic.quality.trusted
    assert tree.r2(critic.predict(tree.leaves).advantages) > 0.6


def test_knowing_which_prompts_are_hard_earns_no_trust(model, episodes):
    noise = torch.randn(len(episodes), generator=torch.Generator().manual_seed(0))
    scores = torch.tensor([5.0 * len(ids) for ids in episodes.prompt_ids]) + noise
    critic = fit(model, episodes, scores)
    assert not critic.quality.trusted and "not trusted" in str(critic.quality)
    assert critic.quality.explained_variance < 0.05 and critic.quality.advantage_r2 < 0.1
    assert critic.evaluate(episodes).values[[0, -1], 0].tolist() == pytest.approx([5, 10], abs=0.7)


@pytest.mark.parametrize(("noise", "share"), [(0.0, 32), (0.25, 32), (0.0, 1)])
def test_the_audit_of_a_known_critic(model, tree, noise, share, monkeypatch):
    """The truth, with an error of its own at each prefix."""
    monkeypatch.setattr(critic_quality, "_RIVALS", share)
    monkeypatch.setattr(critic_quality, "AUDITED_ROWS", 1500)

    def own(episodes):
        code = torch.nn.functional.pad((episodes.token_ids + 1) * 5 ** torch.arange(LIMIT), (1, 0))
        return tree.values(episodes) + noise * (code.cumsum(1) * 12.9).sin()

    critic = fit(model, draw(model, 750), has_a, own=own)
    doubt = 1 - tree.leaves.logprobs.exp()
    true = tree.r2(critic.quality.scale * doubt * own(tree.leaves).diff())
    assert abs(critic.quality.advantage_r2 - true) < 3.5 * critic.quality.advantage_r2_error < 0.3
    assert critic.quality.trusted and (true > 0.9 if not noise else 0.1 < true < 0.7)


def test_cut_rows_do_not_confirm_a_critic_that_wanders(model, episodes):
    def own(episodes):
        return torch.nn.functional.pad(episodes.token_ids - 1.0, (1, 0)).cumsum(1)

    scores = torch.randn(len(episodes), generator=torch.Generator().manual_seed(1))
    assert not fit(model, episodes, scores, "bootstrap", own=own).quality.trusted


def test_evaluate_changes_only_values_and_feeds_gae(critic, model):
    fresh = draw(model, 8, seed=5)
    valued = critic.evaluate(fresh)
    same = {field.name for field in dataclasses.fields(fresh)} - {"values", "bootstrap"}
    assert all(getattr(valued, name) is getattr(fresh, name) for name in same)
    assert not valued.values[~fresh.mask].any() and not valued.bootstrap[~fresh.truncated].any()
    torch.testing.assert_close(critic.evaluate(fresh[[3, 1]]).values, valued.values[[3, 1]])
    paid = lc.token_rewards(valued, has_a, on_truncation="bootstrap")
    assert lc.gae(paid.rewards, valued.values, paid.mask, **paid.ending).advantages.any()
    assert critic.predict(fresh[:0]).advantages.shape == (0, LIMIT)


def test_a_row_is_never_valued_by_a_member_that_saw_it(tiny_model):
    model = tiny_model(value_head=None)
    episodes = model.sample("x", 4, 40, seed=0)
    scores = torch.randn(40, generator=torch.Generator().manual_seed(0))
    critic = fit(model, episodes, scores)
    for _ in range(10):
        critic._trainer.step(critic._recent[1], 1.0, 1.0)

    def correlation():
        return torch.stack([critic.evaluate(episodes).values[:, -1], scores]).corrcoef()[0, 1]

    assert correlation() < 0.5
    critic._folds.clear()
    assert correlation() > 0.7


def test_it_follows_a_change(model, episodes):
    def has_b(texts):
        return [float("b" in text) for text in texts]

    critic, tree = fit(model, episodes, has_a(episodes.texts)), Tree(model, has_b)
    assert tree.r2(critic.predict(tree.leaves).advantages) < 0
    torch.manual_seed(0)
    for seed in range(5):
        critic.update(draw(model, 48, seed + 1), has_b)
    state = torch.get_rng_state()
    assert tree.r2(critic.predict(tree.leaves).advantages) > 0.5 and critic.quality.trusted
    assert torch.equal(state, torch.get_rng_state())


def test_prefix_calls_are_bounded_and_not_repeated(model, episodes):
    seen = []

    def reward(completions, mark, completion_ids):
        assert mark == ["m"] * len(completions)
        seen.extend(completion_ids)
        return has_a(completions)

    critic = fit(model, draw(model, 50, columns={"mark": ["m", "m"]}), reward, prefix_calls=2)
    fresh, seen[:] = draw(model, 8, seed=3, columns={"mark": ["m", "m"]}), []
    critic.update(critic.evaluate(fresh), has_a)
    assert sorted(seen) == sorted(
        ids[:n] for ids in fresh.completion_ids for n in (2, 4) if n <= len(ids)
    )


@pytest.mark.parametrize("unfinished", [None, 0.0, "raises"])
def test_a_reward_that_cannot_judge_unfinished_text_is_left_alone(model, episodes, unfinished):
    calls = []

    def verifier(completions, completion_ids):
        calls.append(len(completions))
        whole = [ids[-1] == END or len(ids) == LIMIT for ids in completion_ids]
        if unfinished == "raises" and not all(whole):
            raise SyntaxError
        return [
            s if over else unfinished for s, over in zip(has_a(completions), whole, strict=True)
        ]

    assert fit(model, episodes[::8], verifier).prefix_stride == 0 and len(calls) == 2


def test_save_and_load(critic, model, tree, tiny_model, tmp_path):
    file = tmp_path / "critic.safetensors"
    critic.save(file)
    loaded = lc.Critic.load(file, model, has_a)
    assert loaded.quality == critic.quality
    torch.testing.assert_close(loaded.predict(tree.leaves), critic.predict(tree.leaves))
    loaded.update(draw(model, 16), has_a)
    assert loaded.quality != critic.quality
    with pytest.raises(ValueError, match="pass its reward function"):
        lc.Critic.load(file, model)
    for notes, message in [({"critic": "2"}, "version 2"), ({"version": "1"}, "not written by")]:
        save_file({}, file, notes)
        with pytest.raises(ValueError, match=message):
            lc.Critic.load(file, model, has_a)
    file.write_text("cut off")
    with pytest.raises(ValueError, match="damaged"):
        lc.Critic.load(file, model, has_a)


def test_a_token_classifier_as_critic(model, episodes, tmp_path):
    classifier = GPT2ForTokenClassification(copy.deepcopy(model.lm.config))
    classifier.save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    row = episodes[int(episodes.lengths.argmax())]
    ids = torch.tensor([row.prompt_ids[0] + row.completion_ids[0]])
    expected = classifier.eval()(ids).logits[:, len(row.prompt_ids[0]) - 1 : -1, 0]
    for own in tmp_path, classifier.train():
        critic = fit(model, episodes[::8], has_a, own=own)
        torch.testing.assert_close(critic.evaluate(row).values, expected)
    with pytest.raises(ValueError, match="nothing to save"):
        critic.save(tmp_path / "critic.safetensors")


def test_a_value_head_as_critic(model, episodes):
    model = lc.ActorCritic(model.lm, model.tokenizer)
    paid = lc.token_rewards(episodes, has_a, on_truncation="end")
    stated = lc.fit_value_head(model, episodes, paid, held_out=0.3, max_epochs=8).quality
    critic = fit(model, draw(model, 200, seed=1), has_a, own=model.value_head)
    torch.testing.assert_close(critic.evaluate(episodes).values, model.rescore(episodes).values)
    assert stated.trusted and critic.quality.trusted
    assert abs(stated.advantage_r2 - critic.quality.advantage_r2) < 4 * stated.advantage_r2_error
    with pytest.raises(ValueError, match="gamma"):
        fit(model, episodes, has_a, own=model.value_head, gamma=0.5)


def test_turns_tools_contexts_and_discounts(model):
    """One action, a word from a tool, and a second action, shown in a context of its own."""
    first = torch.randint(3, (90,), generator=torch.Generator().manual_seed(0)).tolist()
    episodes = lc.Episodes.from_ids(
        [[0]] * 90,
        [[token, token, END] for token in first],
        model.tokenizer,
        truncated=False,
        actions=[[True, False, True]] * 90,
    )
    episodes = dataclasses.replace(episodes, contexts=[{2: [1, token]} for token in first])
    earned = torch.tensor([[1.0, 0, 4 * (token == 1)] for token in first])
    values = fit(model, episodes, earned, gamma=0.5).evaluate(episodes).values
    assert (values[:, 0] - 1 - earned[:, 2].mean() / 2).abs().mean() < 0.3
    assert (values[:, 2] - earned[:, 2]).abs().mean() < 0.6


def test_rivals_are_drawn_as_the_episodes_were(model):
    episodes = draw(model, 150, temperature=0.5, top_k=2)
    torch.manual_seed(1)
    found = draw_rivals(model, episodes, episodes.mask, [1])
    rows, places, tokens, logprobs, states = map(torch.cat, zip(*found, strict=True))
    doubt = (1 - episodes.sampling_logprobs.exp()).where(episodes.mask, 0)
    assert len(rows) == pytest.approx(float(doubt.sum()), rel=0.2)
    torch.testing.assert_close(logprobs.exp(), doubt[rows, places])  # there are only two tokens
    for n in range(0, len(rows), 40):
        ids = episodes.prompt_ids[rows[n]] + episodes.completion_ids[rows[n]][: places[n]]
        plain = model.lm(torch.tensor([[*ids, tokens[n]]]), output_hidden_states=True)
        torch.testing.assert_close(states[n], plain.hidden_states[1][0, -1])


def test_a_seed_repeats_the_fit_in_any_mode_and_touches_no_generator(model, episodes):
    state, few = torch.get_rng_state(), episodes[::20]
    plain = fit(model, few, has_a)
    with torch.inference_mode():
        again = fit(model, few, has_a)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(plain.evaluate(few).values, again.evaluate(few).values)


def test_equal_scores_give_a_constant(model, episodes):
    critic = fit(model, episodes[::20], [7.0] * 20)
    values, advantages = critic.predict(episodes)
    assert not critic.quality.trusted and not advantages.any()
    assert (values[episodes.mask] - 7).abs().max() < 1e-3


def test_bad_input(model, episodes):
    with pytest.raises(ValueError, match="3 scored episodes are too few"):
        fit(model, episodes[:9], [1, 0, 1] + [None] * 6)
    with pytest.raises(ValueError, match="prefix_calls"):
        fit(model, episodes, has_a, prefix_calls=-1)
    with pytest.raises(ValueError, match=r"\[B, T \+ 1\]"):
        fit(model, episodes, has_a, own=lambda episodes: episodes.mask.float())
    with pytest.raises(ValueError, match="must be causal"):
        fit(model, episodes, has_a, own=lambda e: e.lengths[:, None].expand(-1, LIMIT + 1))
