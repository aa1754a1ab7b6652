"""`lmcredit credit` with a critic, and `lmcredit fit`."""

import functools
import random
import re
import shutil

import numpy as np
import pytest
import torch
from pytest import approx

import lmcredit as lc
from lmcredit.credit import rollout_critic as critic
from lmcredit.credit.rollout_backbone import Backbone
from lmcredit.episodes import logs

CHAT = [{"role": role, "content": "x"} for role in ("user", "assistant", "tool", "assistant")]


def words(count, reward=lambda text: float("!" in text)):
    draw = random.Random(0)
    texts = ["".join(draw.choices("abcdefg!", k=draw.randint(3, 7))) for _ in range(count)]
    return [{"prompt": "q", "completion": text, "reward": reward(text)} for text in texts]


def explained(summary):
    return float(re.search(r"explained variance (-?\d+\.\d+)", summary)[1])


@pytest.fixture
def fits(monkeypatch):
    """Makes fits short, and records the texts that each was given."""
    seen = []

    def recording(model, episodes, paid, **options):
        seen.append(episodes.texts)
        epochs = 12 if len(episodes) > 140 else 2
        return lc.fit_value_head(model, episodes, paid, max_epochs=epochs, **options)

    monkeypatch.setattr(critic, "fit_value_head", recording)
    return seen


@pytest.fixture
def saved(credit, tiny_model, tmp_path):
    """A model with a trained head, which `credit` now uses."""
    model = tiny_model()
    torch.nn.init.normal_(model.value_head.output.weight)
    torch.nn.init.ones_(model.value_head.output.bias)
    credit.model = tmp_path / "saved"
    model.save_pretrained(credit.model)
    return model


def plain_values(model, prompt, completion):
    """The value before each token and after the last, by a whole forward pass."""
    ids = torch.tensor([model.tokenizer.encode(prompt + completion)])
    states = model.lm(ids, output_hidden_states=True).hidden_states[1]
    return model.value_head(states[:, len(prompt) - 1 :])[0].tolist()


def test_estimators_follow_their_definitions(credit, saved):
    rows = [
        {"prompt": "hi", "completion": "abc", "reward": 2},
        {"prompt": "q", "completion": "de", "truncated": True},
    ]
    (a, b, c, _), (d, e, after) = (plain_values(saved, r["prompt"], r["completion"]) for r in rows)
    close = functools.partial(approx, abs=1e-4)

    done, cut = credit(rows, "--lam", 0.5, "--gamma", 0.9)
    assert (done["values"], cut["values"]) == (close([a, b, c]), close([d, e]))
    deltas = [0.9 * b - a, 0.9 * c - b, 2 - c]
    expected = [sum(0.45**k * x for k, x in enumerate(deltas[t:])) for t in range(3)]
    assert done["advantages"] == close(expected)
    assert cut["returns"] == close([0.45 * e + 0.45 * 0.9 * after, 0.9 * after])
    assert "1 truncated: 1 had no score, bootstrapped" in credit.summary
    assert "the saved head" in credit.summary

    done, cut = credit(rows, "--estimator", "n-step", "--n", 2)
    assert (done["returns"], cut["returns"]) == (close([c, 2, 2]), close([after, after]))
    assert done["advantages"] == close([c - a, 2 - b, 2 - c])


def test_a_cut_row_with_a_reward_needs_a_choice(credit, saved):
    rows = [*words(1), {"prompt": "q", "completion": "de", "reward": 7, "finish_reason": "length"}]
    assert re.search("line 2: .* Pass --on-truncation", credit.refusal(rows))
    after = plain_values(saved, "q", "de")[-1]
    for choice, outcome, said in [
        ("end", 7, "kept the score"),
        ("bootstrap", after, "the score ignored"),
        ("drop", 0, "dropped"),
    ]:
        cut = credit(rows, "--lam", 1, "--on-truncation", choice)[1]
        assert cut["returns"] == approx([outcome] * 2, abs=1e-4)
        assert said in credit.summary


def test_whole_turns_keep_their_rewards_under_a_bootstrap(credit, saved):
    cases = [
        (None, "length"),
        ([3], "length"),
        ([3, None], "length"),
        ([3, 9], "length"),
        (None, "max_turns"),
        ([3, 9], "max_turns"),
    ]
    rows = [{"messages": CHAT, "reward": reward, "finish_reason": why} for reward, why in cases]
    first = [row["returns"][0] for row in credit(rows, "--lam", 1, "--on-truncation", "bootstrap")]
    assert [x - first[0] for x in first[1:4]] + [first[5] - first[4]] == approx([3, 3, 3, 12])


def test_no_row_is_valued_by_a_head_that_saw_its_reward(credit, fits):
    rows = words(24) * 2
    before = credit(rows)
    changed = [rows[0] | {"reward": 50}, *rows[1:]]
    after = credit(changed)
    same = [old["values"] == new["values"] for old, new in zip(before, after, strict=True)]
    assert same[0] and same[24]  # the row and its copy
    assert sum(same) == 12  # and the rest of their fold


def test_cross_fitting_finds_the_token_in_a_bounded_sample(
    credit, fits, monkeypatch, tiny_model, tmp_path
):
    credit.model = tmp_path / "model"  # with small weights, a state still shows its token
    tiny_model(initializer_range=0.02).save_pretrained(credit.model)
    monkeypatch.setattr(logs, "_CHUNK_EPISODES", 128)
    out = credit(words(600), "--lam", 0, "--fit-rows", 200)
    assert sum(map(len, fits)) == 200 * (critic.FOLDS - 1)
    values = np.concatenate([row["values"] for row in out])
    earned = np.concatenate([[row["reward"]] * len(row["values"]) for row in out])
    assert explained(credit.summary) == approx(
        1 - (earned - values).var() / earned.var(), abs=0.006
    )
    assert "explains nothing" not in credit.summary
    rewarded = [row for row in out if row["reward"]]
    assert np.mean([row["tokens"][np.argmax(row["advantages"])] == "!" for row in rewarded]) > 0.7


def test_noise_is_called_noise(credit, fits):
    coin = random.Random(1)
    credit(words(60, lambda _: coin.random()) * 3, "--fit-tokens", 500)
    assert "It explains nothing" in credit.summary
    assert all(sum(len(text) + 1 for text in texts) < 500 for texts in fits)


def test_files_that_teach_a_critic_little(credit, fits):
    assert "too few different rows" in credit.refusal(words(1, len) * 50)
    rows = words(8, lambda _: 0)
    assert "nothing to learn" in credit.refusal(rows)
    rows[0]["reward"] = 1
    assert set(credit(rows)[0]["values"]) == {0}  # the other folds earned nothing


def test_fit_saves_a_head_that_credit_uses(credit, fits, tmp_path, model_folder):
    credit.out = folder = tmp_path / "fitted"
    assert credit.run(words(100), [], "fit") == 0
    assert "fitted on 100 rows, of which 10 held out" in credit.summary
    assert "is in use" in credit.refusal(words(100), command="fit")

    credit.model = credit.out = shutil.copytree(model_folder, tmp_path / "own")
    weights = (credit.model / "model.safetensors").stat().st_mtime_ns
    assert credit.run(words(100), [], "fit") == 0
    assert (credit.model / "model.safetensors").stat().st_mtime_ns == weights

    credit.out = tmp_path / "out.jsonl"
    (row,) = credit(words(1))
    expected = plain_values(lc.ActorCritic.from_pretrained(folder), "q", row["completion"])
    assert row["values"] == approx(expected[:-1], abs=1e-5)
    assert len(fits) == 2


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "bloom", "gptj"])
@pytest.mark.parametrize("head", ["pooled", "linear"])
def test_skipping_layers_changes_no_value(tiny_model, family, head):
    sizes = {"num_hidden_layers": 4} | ({"rotary_dim": 4} if family == "gptj" else {})
    model = tiny_model(family, head, **sizes)
    backbone = Backbone(model.lm, model.tokenizer, head)
    episodes = lc.episodes_from_pairs(
        ["a", "longer", "a"], ["one", "two more", "one"], model.tokenizer, truncated=[0, 1, 1]
    )
    values, bootstrap = backbone.values(episodes, [backbone.value_head] * 3)
    expected = model.rescore(episodes)
    torch.testing.assert_close((values, bootstrap), (expected.values, expected.bootstrap))
    if family in ("llama", "gpt2"):
        assert len(backbone._unread_layers) == (2 if head == "pooled" else 0)
