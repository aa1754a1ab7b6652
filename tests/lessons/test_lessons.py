"""Each lesson is run on seeds other than its page's, and its claims are read from its variables.

Expected numbers are those that the lesson works by hand, or are derived here. The few that come
from a pretrained model are those that the text quotes, to the digits that it quotes.
"""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx

SEEDS = [41, pytest.param(42, marks=pytest.mark.slow)]
pytestmark = pytest.mark.parametrize("seed", SEEDS)


def wording(printed):
    """The text without what a seed may change: numbers, and the tokens of a sampled completion."""
    printed = re.sub(r"""^(['"].*['"] +\S+ ± \S+\n)+""", "tokens\n", printed, flags=re.MULTILINE)
    return "".join(re.sub(r"[-+]?\d[\d.e+-]*", "0", printed).split())


@pytest.fixture
def lesson(pages, seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.pyplot.switch_backend("Agg")

    def run(number):
        path = pages.LESSONS[number - 1]
        variables, printed = pages.run(path, seed)
        page = (pages.PAGES / pages.page_name(path)).read_text(encoding="utf-8")
        assert wording(pages.page(path, printed)) == wording(page)
        assert (tmp_path / f"{path.stem[3:]}.png").stat().st_size > 10_000
        return SimpleNamespace(**variables)

    return run


def same(expected, *results):
    """The lesson's table and token forms both give what it worked by hand."""
    for result in results:
        result = result.detach() if hasattr(result, "detach") else result
        assert np.ravel(result) == approx(np.ravel(expected), abs=1e-5)


def rising(numbers):
    return (np.diff(list(numbers)) > 0).all()


def test_values(lesson, course):
    ran, tasks = lesson(1), course("tasks")
    same([0.2, 0.4, 0.8], ran.exact.values[:3])
    same([0.2, 0.4, 0.2], ran.by_states, ran.by_tokens)
    same([1, 1, 1], ran.returns)
    assert ran.aimless.values[8] < 0 and ran.best.values[8] == approx(0.9**4)
    assert ran.sampled == approx(ran.tree.values[0], abs=4 * 0.5 / 10_000**0.5)
    praise, blame = ran.credit
    assert praise.argmax() == 0 and ran.tree.policy[ran.tree.state([" very"]), 0] > 0.85
    assert ran.tree.values[[0, ran.tree.state([" very"])]] == approx([0.34, 0.82], abs=0.006)
    assert blame[0] < 0.9 * blame.sum() and blame[2] == approx(0, abs=1e-3)
    same(np.array([1, 0]) - ran.tree.values[0], [praise.sum(), blame.sum()])
    # The later lessons import the very tasks that this one builds.
    assert np.array_equal(ran.corridor.transitions, tasks.corridor.transitions)
    same(ran.walker, tasks.walker)
    same(ran.tree.values, tasks.food_tree().values)


def test_monte_carlo_and_td(lesson):
    ran = lesson(2)
    for name, values in {"Monte Carlo": [0.55, 0.75, 0.8], "TD": [0.3, 0.55, 0.8]}.items():
        same(values, ran.by_states[name], ran.by_tokens[name])
    coins = ran.seen["Monte Carlo"]
    assert coins.mean(1) == approx(0.5, abs=4 * 0.5 / 200**0.5)
    assert coins.var(1) == approx(0.25, abs=0.02)
    for initial in (0, 1):
        targets = ran.seen[f"TD from {initial}"]
        assert (targets[0] == initial).all()
        assert abs(targets[2].mean() - 0.5) > 0.2 > 0.05 > abs(targets[-1].mean() - 0.5)
        assert targets.var(1).max() < 0.25 / 4
    assert ran.sweeps == {n: 32 // n for n in (1, 4, 32)}


def test_td_lambda_and_gae(lesson):
    ran = lesson(3)
    same([0.55, 0.3, 0.4], ran.by_states, ran.by_tokens)
    same(np.dot([0.5, 0.6, 1], [0.5, 0.25, 0.25]), ran.lambda_returns[0, 0])
    for traces, gae in ran.critics.values():
        assert abs(traces - gae).max() < 1e-12 and np.count_nonzero(gae) > 5
    # Errors of 1, 0 and 1 for GAE. TD(λ) has moved V(0) by the time that it comes back.
    assert ran.revisited[1][0] == approx(0.1 * (1 + 0.25 + 1))
    assert ran.revisited[0][0] == approx(0.1 + 0.05 * 0.1 + 0.125 * (1 - 0.105))


def test_gradient(lesson):
    ran = lesson(4)
    same([[0.1, -0.1], [0.2, -0.2], [0.04, -0.04]], ran.by_states, ran.by_tokens)
    odds = np.array([1, 1, 4]) * np.exp([0.2, 0.4, 0.08])
    same(odds / (1 + odds), ran.improved[:, 0])
    for result in ran.measured.values():
        assert result.gradient_scale.mean == approx(1, abs=4 * result.gradient_scale.se)
    shifted, plain, centred, true = (r.gradient.variance.mean for r in ran.measured.values())
    assert shifted / 100 > plain > centred > true > 1
    lottery, *others = (runs[:, -1] for runs in ran.curves.values())
    assert lottery.min() < 0.3 and all(final.min() > 0.8 for final in others)


def test_grpo_and_ppo(lesson):
    ran = lesson(5)
    same([1.5, -0.5, -0.5, -0.5], ran.advantages)
    same([-1.65, -1.8, -0.75], ran.by_states, ran.by_tokens)
    assert ran.pushing == [True, False, True]
    assert all(runs[:, -1].mean() > 0.9 for runs in ran.curves.values())
    assert ran.ties["GRPO"] > 0.4
    clipped, free = (float(x.log().abs().max()) for x in ran.ratios.values())
    assert -np.log(0.8) < clipped < free / 2


@pytest.mark.integration
def test_score_and_value(lesson):
    ran = lesson(6)
    same([-0.4, 0.8, 0.1], ran.by_states, ran.by_tokens)
    same([0.2, 0.4, 0.2], ran.true)
    but = ran.examples[-1]
    assert ran.scores[but] > 0.99 and ran.values[but] == approx(ran.after_but[0], abs=1e-4)
    assert ran.after_but[::2] == approx([0.36, 0.05], abs=0.006)
    assert ran.after_but[1] == approx(ran.after_but[2], abs=0.02)  # more room changes little
    assert np.ptp(ran.start_values) == approx(0.5, abs=0.05)
    assert ran.biases["score"] > 1 / 3 and ran.biases["value"] < 0.05


@pytest.mark.integration
def test_bias_and_variance(lesson):
    ran = lesson(7)
    for lam, row in {0.0: [0.5] * 3, 0.5: [0.15, 0.35, 0.6], 1.0: [-0.2, -0.2, 0.8]}.items():
        same(row, ran.by_states[lam], ran.by_tokens[lam])
    assert rising(-ran.squared_bias.mean(0)) and rising(ran.variance.mean(0)[2:])
    assert ran.variance[:, -1].mean() > ran.variance[:, 0].mean()
    assert abs(ran.squared_bias[:, -1]).max() < 0.002
    assert rising(each.mean() for each in ran.best.values())
    assert len(set(ran.best[64])) > 1
    constant, *heads = ran.typical_error.values()
    assert max(heads) < constant / 2


def test_truncation(lesson):
    ran = lesson(8)
    assert ran.by_states == approx({"terminated": 0.2, "truncated": 0.6})
    same([0.2, -0.4], ran.by_tokens["terminated"].advantages)
    same([0.2, 0.4], ran.by_tokens["truncated"].advantages)
    errors = {name: np.array(row) - ran.tree.values[0] for name, row in ran.estimates.items()}
    noise = 4 * 0.5 / len(ran.episodes) ** 0.5
    assert errors["pay 0"][:2].max() < -0.15
    partial = errors["score the partial text"]
    assert partial[0] < -0.15 and abs(partial[1:]).max() < 2 * noise
    assert ran.estimates["drop cut rows"][0] == 0 and errors["drop cut rows"][1:3].min() > 0.08
    assert abs(errors["bootstrap, true values"]).max() < noise
    assert abs(errors["bootstrap, learned critic"]).max() < 2 * noise
    assert ran.credit["pay 0"] < 0 < ran.credit["truth"]
    assert ran.credit["bootstrap"] == approx(ran.credit["truth"], abs=0.02)
    assert ran.estimates["pay 0"] == approx(ran.with_deadline, abs=noise)
    assert ran.estimates["bootstrap, true values"][1] > ran.with_deadline[1] + 0.15


def test_tools(lesson):
    ran = lesson(9)
    same([0.55, 0.4375], ran.by_states, [row[0] for row in ran.by_tokens])
    # Row 0's value doubles from 1/8 at each piece of good news.
    for name, replies in [("masked", np.zeros(len(ran.lengths))), ("as steps", ran.lengths)]:
        fade = 0.95 ** np.array(replies)
        same(fade * 0.95**2, ran.call_credit[f"zero critic, {name}"])
        same(1 / 8 + fade * (0.95 / 4 + 0.95**2 / 2), ran.call_credit[f"text critic, {name}"])
    same([0, 1 / 8, 1 / 4, 1 / 2], ran.td_errors["text"], ran.credit["token"][0])
    same([0, 1 / 4, 1 / 2, 0], ran.td_errors["all-seeing"])
    same([1 / 8, 1 / 8, 3 / 4, 3 / 4], ran.credit["turn"][0])
    same([7 / 8] * 4, ran.credit["episode"][0])
    # V = p·q/2, and a coin's logit moves its p by p(1 − p) = 1/4.
    same([0, 1 / 16, 1 / 16], *(rows.mean(0) for rows in ran.moves.values()))
    assert rising(float(rows.var(0).sum()) for rows in ran.moves.values())


def test_forks(lesson):
    ran = lesson(10)
    same([0.4, 0.5, 0.8, 1], ran.by_states)
    same([0.5, 0.8, 1], ran.by_tokens)
    for rows in ran.estimates.values():
        assert (abs(rows.mean(0) - ran.truth) <= 4 * rows.std(0) / len(rows) ** 0.5 + 1e-6).all()
    resampling, forks = (((rows - ran.truth) ** 2).mean(0) for rows in ran.estimates.values())
    assert forks.sum() < resampling.sum() / 4 and (forks / resampling).argmax() == 0
    assert ran.truth[:2] == approx([0.48, 0.06], abs=0.006)
    start, error = float(ran.credit.values[0, 0]), float(ran.credit.errors.norm())
    assert float(ran.credit.advantages.sum()) == approx(1 - start, abs=1e-4)
    assert start == approx(ran.scores.mean(), abs=3 * error + 0.05)


def test_cliff(lesson):
    ran = lesson(11)
    same([-4.5, 0, 0.5], ran.by_states, 0.5 * np.array(ran.by_tokens))
    late = {name: returns[400:].mean() for name, returns in ran.returns.items()}
    assert min(late, key=late.get) == "Q-learning" and late["Q-learning"] < late["SARSA"] - 10
    assert late["Q-learning, softmax"] == approx(late["Expected SARSA"], abs=5)
    fatal = ran.cliff.rewards == -100
    fatal[37:] = False  # nobody ever stands on the cliff itself
    falls = {name: np.mean([run.visits[fatal] for run in runs]) for name, runs in ran.runs.items()}
    assert falls["Q-learning, softmax"] < 2 and falls["Q-learning"] > 10  # for each fatal step
    assert ran.optimal[36].max() == approx(-13)
    # The table solves the Bellman equation of its own ε-greedy policy.
    following = ran.cliff.transitions["next_state"].reshape(-1, 4)
    worth = 0.9 * ran.slipping.max(1) + 0.1 * ran.slipping.mean(1)
    same(ran.slipping[:37], (ran.cliff.rewards + worth[following])[:37])
    gap = ran.optimal - ran.slipping
    assert gap.min() > -1e-9 and gap.max() == approx(7.7, abs=0.05)
    never, large, small, by_episode, by_visit = ran.found.values()
    assert all(100 / (100 + run.visits[1].sum()) > 1 / 16 for run in ran.tries)  # by_visit's ε
    assert ran.visits["GLIE, 100/(100 + visits)"] < ran.visits["GLIE, 1/√episodes"] / 10
    assert never < 0.5 and max(large, by_visit) < 0.1 and min(small, by_episode) > 0.9


def test_greedy_tokens(lesson):
    ran = lesson(12)
    same([0.5, 0], ran.by_states, ran.by_tokens)
    decoded, likeliest, hacked, restrained = ran.written.values()
    assert likeliest[1] > 1.3 * decoded[1] and restrained == likeliest
    assert hacked[0] == " very very very good." and hacked[1] < 0.001
    assert rising(ran.claimed["Q-learning"]) and ran.claimed["Q-learning"][-1] > 1
    assert ran.claimed["Expected SARSA"] == approx([0] * 4, abs=0.05)
    assert ran.tried[0] > 0.9 and ran.tried[-1] < 0.1


def test_off_policy(lesson):
    ran = lesson(13)
    same([4, 2, 2], ran.by_states, ran.by_tokens[1e9])
    same([1, 1, 1], ran.by_tokens[1.0])
    own, rare, top_two = ran.weighted.values()
    for samples, mean in [(own, 0.06 + 0.2), (rare, 0.06 + 0.2), (top_two, 0.06)]:
        assert samples.mean() == approx(mean, abs=4 * samples.std() / len(samples) ** 0.5)
    assert top_two.std() < own.std() == approx(rare.std() / 5, rel=0.15)
    # The mean update is linear, so 999 of them are one matrix power.
    errors = 0.99 * ran.shared[[6] * 7] - ran.shared
    updates = np.linalg.matrix_power(np.eye(8) + 0.01 * ran.shared.T @ errors / 7, 999)
    growing = ran.largest.pop("all three")
    assert rising(growing) and growing[-1] == approx(abs(ran.shared @ updates @ ran.start).max())
    assert all(rising(-sizes) for sizes in ran.largest.values())


def test_average_reward(lesson, course):
    ran = lesson(14)
    by_hand = {"R-learning": [-1, -1, 2], "TTD(λ)": [-1.5, 0, 2], "R(λ)": [-1, 0, 2]}
    for name, targets in by_hand.items():
        same(targets, ran.by_states[name], ran.by_tokens[name])
    # 5γ⁴/(1 − γ⁵) = 20γ⁹/(1 − γ¹⁰) where 1 + γ⁵ = 4γ⁵.
    same(np.where(ran.gammas > 3 ** (-1 / 5), 2, 1), ran.gains)
    worth = course("solutions").loop_value
    assert [worth(20, 1000, g) > worth(5, 500, g) for g in (0.997, 0.998)] == [False, True]
    assert list(ran.in_tables.values()) == approx([1, 2, 2, 2], abs=0.11)
    (discounted, _), *others = ran.on_tokens.values()
    assert discounted[-1] < 0
    assert all(leads[-1] > 0 and gain == approx(2, abs=0.1) for leads, gain in others)
    assert max(ran.wrong["R(λ)"], ran.wrong["TTD(λ)"]) < ran.wrong["R-learning"]
