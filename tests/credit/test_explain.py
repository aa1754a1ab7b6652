"""`explain` against exact values from plain forward passes over every text."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch

import lmcredit as lc
from benchmarks.bench_explain import Gate, resampled
from benchmarks.enumerable import exact_advantages, exact_values, letter_model
from lmcredit.credit.smoothing import Normal, smooth

DEPTH = 6
END = {"max_new_tokens": DEPTH, "on_truncation": "end", "seed": 0}


def points(texts):
    return [text.count("c") - 2.0 * ("ab" in text) + len(text) % 2 for text in texts]


@pytest.fixture(scope="module")
def model():
    return letter_model(3, 1.0)


@pytest.fixture(scope="module")
def episodes(model):
    return model.sample([[1]], DEPTH, 40, seed=1)


@pytest.fixture(scope="module")
def exact(model, episodes):
    return exact_advantages(exact_values(model, [1], DEPTH, points), episodes)


def assert_honest(credit, exact, within=0.85):
    missed, errors = (credit.advantages - exact)[credit.mask], credit.errors[credit.mask]
    assert (missed.abs() <= 2 * errors + 1e-5).float().mean() > within
    assert errors.norm() < 2 * missed.norm()
    assert missed.norm() < 0.3 * exact.norm()


def test_it_beats_resampling_at_equal_tokens_and_knows_its_error(model, episodes, exact):
    plain, tokens = resampled(model, episodes, points, 8, **END)
    credit = lc.explain(model, episodes, points, budget=tokens // len(episodes), **END)
    assert (plain - exact).square().sum() > 6 * (credit.advantages - exact).square().sum()
    assert_honest(credit, exact)
    assert torch.allclose(credit.advantages.sum(1), credit.scores - credit.values[:, 0], atol=1e-5)
    assert credit.scores.tolist() == pytest.approx(points(episodes.texts))


def test_the_error_vanishes_as_the_budget_grows(model, episodes, exact):
    found = [lc.explain(model, episodes[:4], points, budget=n, **END) for n in (100, 10_000)]
    few, many = ((credit.advantages - exact[:4]).norm() for credit in found)
    assert many < few / 8 and many < 0.02 * exact[:4].norm()


def test_forks_follow_the_filter_and_the_temperature(model):
    episodes = model.sample([[1]], DEPTH, 30, 1.5, seed=2, top_k=2)
    values = exact_values(model, [1], DEPTH, points, temperature=1.5, top_k=2)
    assert_honest(
        lc.explain(model, episodes, points, budget=100, **END), exact_advantages(values, episodes)
    )


def test_drop_gives_the_values_among_texts_that_end():
    model = letter_model(5, 0.3)
    episodes = model.sample([[1]], DEPTH, 60, seed=2)
    credit = lc.explain(model, episodes, points, budget=1000, **END | {"on_truncation": "drop"})
    assert 0.2 < episodes.truncated.float().mean() < 0.8
    assert torch.equal(credit.mask.any(1), ~episodes.truncated)
    assert_honest(
        credit, exact_advantages(exact_values(model, [1], DEPTH, points, drop=True), episodes)
    )


def test_a_cut_fork_is_worth_its_bootstrap(model, episodes):
    valued = lc.ActorCritic(model.lm, model.tokenizer, "linear")
    options = END | {"on_truncation": "bootstrap", "budget": 300}
    with pytest.raises(ValueError, match="needs a trained critic"):
        lc.explain(valued, episodes, points, **options)
    valued.value_head.output.weight.data.zero_()
    valued.value_head.output.bias.data.fill_(5)

    def five_if_cut(texts):
        return [5 if len(text) == DEPTH else points([text])[0] for text in texts]

    exact = exact_advantages(exact_values(model, [1], DEPTH, five_if_cut), episodes)
    assert_honest(lc.explain(valued, episodes, points, **options), exact)


@pytest.mark.parametrize(("budget", "limit"), [(7, 6), (50, 6), (150, 400)])
def test_every_token_run_counts_against_the_budget(budget, limit, monkeypatch):
    model = letter_model(5, 0.3)
    episodes = model.sample([[1]], limit, 1, seed=4)
    drawn, draw = [], model.sample_forks

    def counted(*arguments, **named):
        drawn.append(draw(*arguments, **named))
        return drawn[-1]

    monkeypatch.setattr(model, "sample_forks", counted)
    credit = lc.explain(model, episodes, points, budget=budget, **END | {"max_new_tokens": limit})
    spent = sum(len(ids) for part in drawn for ids in part.completions)
    assert budget / 2 < credit.sampled_tokens.item() == spent <= budget


def test_scale_and_seed(model, episodes):
    def huge(texts):
        return [1e3 * x - 7e3 for x in points(texts)]

    plain, scaled = (lc.explain(model, episodes[:8], r, budget=100, **END) for r in (points, huge))
    assert torch.allclose(scaled.advantages / 1e3, plain.advantages, atol=1e-3)
    assert torch.allclose(scaled.errors / 1e3, plain.errors, atol=1e-3)


def test_forks_that_all_agree_are_not_taken_for_exact(model, episodes):
    credit = lc.explain(model, episodes[:4], lambda texts: [1] * len(texts), budget=50, **END)
    assert not credit.advantages.abs().gt(1e-6).any() and (credit.errors[credit.mask] > 0).all()
    assert "No token stands out" in credit.page().html and "<details open" not in credit.page().html


def test_equal_texts_are_scored_once_but_for_a_check_on_chance(model, episodes):
    seen = Counter()
    lc.explain(
        model, episodes, lambda texts: seen.update(texts) or points(texts), budget=200, **END
    )
    assert len(seen) > 100 and max(seen.values()) == 2 and seen.total() == len(seen) + 16


@pytest.mark.parametrize("draw", ["gauss", "coin"])
def test_pure_noise_colours_next_to_nothing(model, episodes, draw):
    chance = random.Random(0)

    def noise(texts):
        return [chance.gauss() if draw == "gauss" else chance.random() < 0.3 for _ in texts]

    credit = lc.explain(model, episodes, noise, budget=300, **END)
    assert credit.stands_out[credit.mask].float().mean() < 0.05


def test_forks_keep_their_rows_columns(model):
    def holds(completions, letter, **_):
        return [
            None if x is None else x in text for text, x in zip(completions, letter, strict=True)
        ]

    episodes = model.sample([[1]] * 3, DEPTH, 1, seed=0, columns={"letter": ["b", None, "d"]})
    credit = lc.explain(model, episodes, holds, budget=3000, **END)
    assert not credit.mask[1].any() and credit.sampled_tokens[1] == 0
    for row, letter in [(0, "b"), (2, "d")]:
        start = exact_values(model, [1], DEPTH, lambda texts, x=letter: [x in t for t in texts])[()]
        assert credit.values[row, 0].item() == pytest.approx(start, abs=0.03)


def test_sums_have_errors_of_their_own(model, episodes, exact):
    credit = lc.explain(model, episodes, points, budget=100, **END)
    sums = credit.sums((torch.arange(DEPTH) // 3).expand_as(exact))
    missed = (sums.advantages - exact.view(-1, 2, 3).sum(2))[sums.errors > 0]
    errors = sums.errors[sums.errors > 0]
    assert (missed.abs() <= 2 * errors).float().mean() > 0.8 and errors.norm() < 2 * missed.norm()
    assert sums.texts[0][0] == episodes.texts[0][:3]


def test_a_trusted_critic_explains_without_sampling_and_another_is_not_shown(
    model, episodes, exact
):
    lessons = model.sample([[1]], DEPTH, 600, seed=5)
    options = END | {"budget": 0}
    good = lc.fit_critic(model, lessons, points, on_truncation="end", seed=0)
    credit = lc.explain(model, episodes, points, critic=good, **options)
    assert not credit.sampled_tokens.any()
    assert (credit.advantages - exact).square().sum() < 0.5 * exact.square().sum()
    assert torch.allclose(credit.advantages.sum(1), credit.scores - credit.values[:, 0], atol=1e-5)

    noise = torch.randn(40, generator=torch.Generator().manual_seed(0))
    useless = lc.fit_critic(model, lessons[:40], noise, on_truncation="end", seed=0)
    credit = lc.explain(model, episodes, points, critic=useless, **options)
    assert not credit.stands_out.any() and "It was not used" in credit.page().html


def test_clues_find_a_word_in_free_prose_and_are_dropped_if_refused(tiny_model):
    model = tiny_model(value_head=None, initializer_range=0.02)
    episodes = model.sample([[5]], 8, 12, seed=0)
    options = END | {"max_new_tokens": 8, "budget": 100}

    def letters(texts):
        return [sum(c.isascii() and c.isalpha() for c in text) for text in texts]

    def whole_only(completions, completion_ids):
        assert all(len(ids) == 8 or ids[-1] == 0 for ids in completion_ids)
        return letters(completions)

    # The model is near uniform, and 52 of its 258 tokens are letters.
    pieces = model.tokenizer.batch_decode(episodes.token_ids.view(-1, 1), skip_special_tokens=True)
    exact = torch.tensor(letters(pieces)).view(-1, 8) - 0.2
    clued, plain = (
        (lc.explain(model, episodes, reward, **options).advantages - exact)[episodes.mask].norm()
        for reward in (letters, whole_only)
    )
    assert clued < 0.8 * plain


def test_sentences_and_lines(tiny_model):
    model = tiny_model(value_head=None)
    ids = model.tokenizer("It is 3.5. So\n\nno!")["input_ids"]
    episodes = lc.Episodes.from_ids([[5]], [ids], model.tokenizer, truncated=True)
    credit = lc.explain(model, episodes, points, budget=60, **END | {"max_new_tokens": len(ids)})
    assert credit.sums("sentence").texts == [["It is 3.5.", " So\n\n", "no!"]]
    assert credit.sums("line").texts == [["It is 3.5. So\n\n", "no!"]]
    assert credit.sums("turn").advantages.item() == pytest.approx(
        credit.advantages.sum().item(), abs=1e-5
    )


def test_the_smoother_equals_a_dense_solve():
    rng, steps = np.random.default_rng(0), 6
    other, seen, prior = rng.random((3, steps))
    noise, spread = 0.1 + rng.random((2, steps))
    noise[2] = np.inf
    found = smooth(
        other,
        Normal(seen, noise),
        Normal(prior, spread),
        Normal(np.array([0.3, 0.9]), np.array([0.5, 0.1])),
    )
    # The unknowns are the gaps and the last value. V[t] is that value less the later advantages.
    values = np.column_stack([-np.triu(np.ones((steps + 1, steps))) * other, np.ones(steps + 1)])
    gaps = np.eye(steps, steps + 1)
    design = np.vstack([values[1:] - gaps, gaps, values[[0, -1]]])
    weights = 1 / np.concatenate([noise, spread, [0.5, 0.1]])
    covariance = np.linalg.inv(design.T * weights @ design)
    mean = covariance @ (design.T * weights) @ np.concatenate([seen, prior, [0.3, 0.9]])
    for ours, rows in [
        (found.values, values),
        (found.gaps, gaps),
        (found.others, values[1:] - gaps),
    ]:
        np.testing.assert_allclose(
            ours, [rows @ mean, np.diag(rows @ covariance @ rows.T)], atol=1e-12
        )
    shared = found.values.variance[1] * found.links[1:5].prod()
    assert shared == pytest.approx(values[1] @ covariance @ values[5])


def test_the_deciding_turn_is_on_top():
    model, deciding = letter_model(5, 0.3), [0, 1, 2] * 8
    rules = {"max_turns": 3, "max_new_tokens": 40, "stop_token_ids": [3], "seed": 0}
    played = lc.interact(
        model, ["a"] * 24, list(map(Gate, deciding)), columns={"deciding": deciding}, **rules
    )
    credit = lc.explain(
        model, played.episodes, None, environment=Gate, on_truncation="end", budget=600, **rules
    )
    assert torch.equal(credit.scores, played.rewards.sum(1)) and credit.sampled_tokens.max() <= 600
    sums = credit.sums("turn")
    assert (sums.advantages.abs().argmax(1) == torch.tensor(deciding)).sum() >= 22
    assert torch.equal(sums.segments[credit.mask], played.turns[credit.mask])

    replies = itertools.cycle("ab")
    for wrong, message in [
        ({"environment": lambda: lambda text: next(replies)}, "does not (follow|end)"),
        ({"environment": None, "max_turns": None}, "several turns"),
    ]:
        with pytest.raises(ValueError, match=message):
            lc.explain(model, played.episodes, points, on_truncation="end", **rules | wrong)


def broken(texts):
    return [1 / 0 for _ in texts]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": broken}, "(?s)division by zero.*came from the reward"),
        ({"reward": lambda texts: [float("nan")] * len(texts)}, "gave nan"),
        ({"reward": lambda texts: [1.0]}, "one per text"),
        ({"reward": lambda texts: [None] * len(texts)}, "no episode has a score"),
        ({"budget": 3}, "too small to say anything"),
        ({"max_new_tokens": 5}, "wrote more than"),
        ({"max_new_tokens": 9}, "were cut off at 6"),
        ({"on_truncation": "ignore"}, "on_truncation"),
    ],
)
def test_bad_input_is_named(model, episodes, change, message):
    with pytest.raises((ValueError, ZeroDivisionError), match=message):
        lc.explain(model, episodes, **{"reward": points, **END, **change})


def test_greedy_episodes_are_refused(model):
    with pytest.raises(ValueError, match="greedy"):
        lc.explain(model, model.sample([[1]], DEPTH, 1, 0), points, **END)


def test_a_log_that_lacks_the_stop_token_credits_stopping_to_the_last_token(model):
    logged = lc.Episodes.from_ids([[1]], [[2, 3]], model.tokenizer, truncated=False)
    credit = lc.explain(model, logged, points, budget=3000, **END)
    values = exact_values(model, [1], DEPTH, points)
    expected = [values[(2,)] - values[()], values[2, 3, 0] - values[(2,)]]
    assert credit.advantages[0].tolist() == pytest.approx(expected, abs=0.05)


def test_a_round_whose_texts_are_all_known_calls_no_reward(model):
    episodes, calls = model.sample([[1]], 1, 1, seed=0), []
    options = END | {"max_new_tokens": 1, "budget": 2000}
    credit = lc.explain(model, episodes, lambda texts: calls.append(1) or points(texts), **options)
    assert len(calls) <= 4 and credit.sampled_tokens > 1500


def test_forks_that_fit_the_budget_are_not_stopped_and_run_again(monkeypatch):
    model = letter_model(3, 0.5, ends=False)
    episodes, draw, cut_short = model.sample([[1]], 30, 1, seed=0), model.sample_forks, []

    def watched(forks, *given, **options):
        cut_short.extend(fork for fork in forks if len(fork.written) + fork.limit < 30)
        return draw(forks, *given, **options)

    monkeypatch.setattr(model, "sample_forks", watched)
    credit = lc.explain(model, episodes, points, budget=1000, **END | {"max_new_tokens": 30})
    assert credit.sampled_tokens > 900 and len(cut_short) < 5
