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
from lmcredit.credit.rollouts import critic as rollout_critic
from lmcredit.credit.rollouts import output as rollout_output
from lmcredit.episodes import logs

CHAT = [{"role": role, "content": "x"} for role in ("user", "assistant", "tool", "assistant")]


def words(count, reward=lambda text: float("!" in text)):
    draw = random.Random(0)
    texts = ["".join(draw.choices("abcdefg!", k=draw.randint(3, 7))) for _ in range(count)]
    return [{"prompt": "q", "completion": text, "reward": reward(text)} for text in texts]


@pytest.fixture
def fits(monkeypatch):
    """Makes fits short, and records the texts that each was given."""
    seen = []

    def recording(model, episodes, paid, **options):
        seen.append(episodes.texts)
        monkeypatch.setattr("lmcredit.credit.critic._MAX_EPOCHS", 8 if len(episodes) > 140 else 1)
        return lc.fit_critic(model, episodes, paid, **options)

    monkeypatch.setattr(rollout_critic, "fit_critic", recording)
    short = functools.partial(lc.fit_value_head, max_epochs=2)
    monkeypatch.setattr(rollout_critic, "fit_value_head", short)
    return seen


@pytest.fixture
def painted(monkeypatch):
    """The numbers that each page was coloured by."""
    lines = []

    def recording(episodes, advantages, *more, **options):
        lines.extend(advantages.values())
        return lc.credit_page(episodes, advantages, *more, **options)

    monkeypatch.setattr(rollout_output, "credit_page", recording)
    return lines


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
    assert "1 truncated: 1 bootstrapped." in credit.summary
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


def test_each_step_is_valued_in_its_own_context_and_gae_runs_across_them(credit, saved):
    rows = [
        {"prompt": "other", "completion": "c", "reward": 4, "trajectory_id": 1, "step": 1},
        {"prompt": "hi", "completion": "ab", "reward": 1, "trajectory_id": 1, "step": 0},
    ]
    a, b, _ = plain_values(saved, "hi", "ab")
    second, first = credit(rows, "--lam", 0.5, "--gamma", 0.9)
    (c,) = second["values"]
    deltas = [0.9 * b - a, 1 + 0.9 * c - b, 4 - c]
    expected = [sum(0.45**k * x for k, x in enumerate(deltas[t:])) for t in range(3)]
    assert first["advantages"] + second["advantages"] == approx(expected, abs=1e-4)
    by_turn = [0.9 * 1 + 0.81 * c - a + 0.5 * 0.81 * (4 - c), 4 - c]
    assert first["turn_advantages"] + second["turn_advantages"] == approx(by_turn, abs=1e-4)
    assert credit([rows[0] | {"prompt": "hiabother"}, rows[1]])[0]["values"] != approx([c])


def test_a_rows_copies_do_not_teach_the_critic_its_reward(credit, fits, tmp_path, painted):
    coin = random.Random(1)
    rows = words(40, lambda _: coin.random()) * 8
    out = credit(rows, "--fit-tokens", 1500, "--html", tmp_path / "page.html")
    assert sum(len(text) + 1 for text in fits[0]) <= 1500
    values, rewards = np.array([[row["values"][-1], row["reward"]] for row in out]).T
    assert (rewards - values).var() > 0.75 * rewards.var()
    assert "not trusted" in credit.summary and not out[0]["critic_trusted"]
    assert not painted[0].any()


def test_a_critic_finds_the_token_in_a_bounded_sample(
    credit, fits, painted, monkeypatch, tiny_model, tmp_path
):
    credit.model = tmp_path / "model"  # with small weights, a state still shows its token
    model = tiny_model(initializer_range=0.02)
    model.save_pretrained(credit.model)
    monkeypatch.setattr(logs, "_CHUNK_EPISODES", 256)
    rows = words(600)
    rows[0]["reward"] += 100  # kept from the fit, so that no critic could foresee it
    sample = rollout_critic._sample
    monkeypatch.setattr(rollout_critic, "_sample", lambda *given: [*filter(None, sample(*given))])
    out = credit(rows, "--lam", 0, "--fit-rows", 400, "--html", tmp_path / "page.html")
    assert len(fits[0]) in (399, 400) and out[0]["critic_trusted"], credit.summary
    rewarded = [row for row in out if row["reward"]]
    assert np.mean([row["tokens"][np.argmax(row["advantages"])] == "!" for row in rewarded]) > 0.7
    assert out[0]["advantages"][-1] > 90 and 0 < painted[0][0].abs().max() < 3


def test_files_that_teach_a_critic_little(credit, fits):
    assert "too few different rows" in credit.refusal(words(1, len) * 50)
    assert "nothing to learn" in credit.refusal(words(8, lambda _: 0))


def test_fit_saves_a_head_that_credit_uses(credit, fits, tmp_path, model_folder):
    credit.out = folder = tmp_path / "fitted"
    assert credit.run(words(100), [], "fit") == 0
    assert "fitted on 100 episodes, of which 10 held out" in credit.summary
    assert "is in use" in credit.refusal(words(100), command="fit")

    credit.model = credit.out = shutil.copytree(model_folder, tmp_path / "own")
    weights = (credit.model / "model.safetensors").stat().st_mtime_ns
    assert credit.run(words(100), [], "fit") == 0
    assert (credit.model / "model.safetensors").stat().st_mtime_ns == weights

    credit.out = tmp_path / "out.jsonl"
    (row,) = credit(words(1))
    expected = plain_values(lc.ActorCritic.from_pretrained(folder), "q", row["completion"])
    assert row["values"] == approx(expected[:-1], abs=1e-5)
    assert not fits and "too few rows to judge" in credit.summary
    credit(words(40))
    assert "the saved head; explained variance" in credit.summary


def test_a_saved_head_serves_only_its_own_gamma_and_model(credit, fits, tmp_path, tiny_model):
    rows, out = words(30), credit.out
    credit.out = folder = tmp_path / "fitted"
    assert credit.run(rows, ["--gamma", 0.5], "fit") == 0
    credit.model, credit.out = folder, out
    assert "fitted with gamma 0.5" in credit.refusal(rows[:1])
    assert credit(rows[:1], "--gamma", 0.5)

    credit.model = other = tmp_path / "other"
    tiny_model(initializer_range=0.1).save_pretrained(other)
    shutil.copy(folder / "value_head.safetensors", other)
    assert "saved with other weights" in credit.refusal(rows[:1], "--gamma", 0.5)
    credit.out = other
    assert credit.run(rows, [], "fit") == 0  # the way out
    credit.out = out
    assert credit(rows[:1])
