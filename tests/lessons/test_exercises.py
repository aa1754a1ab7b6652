"""Each exercise's check fails on the blank and on a typical mistake, and passes on the solution."""

import inspect
import math

import numpy as np
import pytest


def fading(errors, rate):
    return [sum(rate**k * e for k, e in enumerate(errors[t:])) for t in range(len(errors))]


# For each exercise, a typical mistake and some words of the hint that it should get.
MISTAKES = {
    "discounted_return": (lambda r, gamma: gamma * fading(r, gamma)[0], "first reward"),
    "advantages_from_q": (lambda q, policy: np.array(q) - np.mean(q), "by its probability"),
    "td_update": (lambda v, r, after, gamma, alpha: v + alpha * (r + gamma * after), "− V(s)"),
    "n_step_target": (lambda r, v, n: sum(r[:n]) + v[min(n, len(v) - 1)], "has ended"),
    "gae_from_errors": (lambda errors, gamma, lam: fading(errors, lam), "both γ and λ"),
    "n_step_weights": (lambda lam, n: [(1 - lam) * lam**k for k in range(n)], "all that is left"),
    "softmax": (lambda logits: np.array(logits) / sum(logits), "np.exp"),
    "logit_moves": (lambda pi, a, adv: adv * (1 - pi[a]) * np.eye(len(pi))[a], "not taken"),
    "leave_one_out": (lambda scores: np.array(scores) - np.mean(scores), "own score"),
    "clipped_loss": (lambda x, advantage: -np.clip(x, 0.8, 1.2) * advantage, "wrong way"),
    "prefix_value": (
        lambda prefix, p, scores: sum(p[t] * scores[t] for t in p if t.startswith(prefix)),
        "Divide",
    ),
    "at_temperature": (lambda pi, t: np.divide(pi, t) / sum(np.divide(pi, t)), "the logits"),
    "bias_and_variance": (
        lambda x, truth: [np.mean(x) - truth, np.mean((np.array(x) - truth) ** 2)],
        "not the truth",
    ),
    "update_error": (lambda bias, variance, n: (bias**2 + variance) / n, "leaves the bias"),
    "row_returns": (lambda r, gamma, cut, guess: fading([*r, guess], gamma)[:-1], "termination"),
    "was_truncated": (lambda tokens, limit: len(tokens) == limit, "last place"),
    "masked_gae": (
        lambda e, mask, lam: np.multiply(fading(np.multiply(e, mask), lam), mask),
        "gap",
    ),
    "count_turns": (lambda mask: mask.count(False) + 1, "where runs begin"),
    "fork_advantages": (lambda p, w, score: (1 - np.array(p)) * (score - np.array(w)), "next V"),
    "fork_policy": (lambda pi, taken: pi * (1 - np.eye(len(pi))[taken]), "add up to 1"),
    "epsilon_greedy": (
        lambda q, epsilon: [1 - epsilon if x == max(q) else epsilon / (len(q) - 1) for x in q],
        "may be the greedy one",
    ),
    "expected_sarsa_target": (lambda r, gamma, q, pi: r + gamma * np.mean(q), "its probability"),
    "mean_maximum": (lambda k: 1 - 0.5**k, "counts as −1"),
    "second_opinion": (lambda first, second: max(second), "where `first` is highest"),
    "episode_weight": (lambda pi, mu: math.prod(mu) / math.prod(pi), "π goes on top"),
    "covers": (lambda pi, mu: min(mu) > 0, "need not"),
    "loop_value": (lambda pay, n, gamma: pay * gamma ** (n - 1) / (1 - gamma), "length more"),
    "ttd_target": (lambda r, h, gain, lam: fading(r, lam)[0] - gain + h[-1], "every step"),
}


@pytest.fixture(scope="module")
def blanks(course, pages):
    """The exercises' functions, as the notebooks hand them to a student."""
    found = []
    for lesson in pages.LESSONS:
        cells = [cell for cell in pages.cells(lesson) if pages.tagged(cell, "exercise")]
        assert cells, lesson.name
        for cell in cells:
            exec(cell.source, {"check": found.append})
    return {function.__name__: function for function in found}


def test_every_exercise_has_a_check_and_a_mistake(course, blanks):
    assert list(blanks) == list(course("exercises").CASES) == list(MISTAKES)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_check_tells_blank_mistake_and_solution_apart(course, blanks, name, capsys):
    def verdict(function):
        course("exercises").check(function)
        return capsys.readouterr().out

    solution, (mistake, hint) = getattr(course("solutions"), name), MISTAKES[name]
    mistake.__name__ = name
    assert "not done yet" in verdict(blanks[name])
    said = verdict(mistake)
    assert "not yet" in said and hint in said
    assert verdict(solution) == f"{name}: right!\n"
    arguments = [list(inspect.signature(f).parameters) for f in (solution, blanks[name])]
    assert arguments[0] == arguments[1]


@pytest.mark.parametrize("answer", [0.5, [[0.5, 0.5]], "half", [0.5, [0.5]], [math.nan] * 2])
def test_an_answer_of_the_wrong_kind_is_wrong(course, answer, capsys):
    def softmax(logits):
        return answer

    course("exercises").check(softmax)
    assert "softmax([2, 2]) gave" in capsys.readouterr().out


def test_a_crash_names_its_input(course):
    def softmax(logits):
        return logits[2]

    with pytest.raises(IndexError, match=r"softmax\(\[2, 2\]\)"):
        course("exercises").check(softmax)
    with pytest.raises(ValueError, match="keep the name"):
        course("exercises").check(len)
