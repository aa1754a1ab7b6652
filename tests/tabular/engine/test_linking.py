"""Learners written outside the package."""

import copy
import importlib
import inspect
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.core import event
from numpy.testing import assert_allclose, assert_array_equal

import tabular as tb

DOCS = Path(__file__).parents[3] / "docs"
MDP = tb.envs.random_mdp(5, 2, seed=0)


def listing(page, name):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.search(rf"^class {name}\(.*?(?=^\S)", text, re.MULTILINE | re.DOTALL)[0].strip()


def moved(learner):
    run = tb.Run((1, 1), learner)
    run.observe(0, 0, 1.0, 0)
    return run.q.item()


@pytest.mark.parametrize(
    ("page", "kind"), [("tabular.md", tb.QLearning), ("average-reward.md", tb.RLambda)]
)
def test_the_docs_show_the_real_source(page, kind):
    assert listing(page, kind.__name__) == inspect.getsource(kind).strip()


def test_the_docs_dyna_q_runs_compiled_from_a_file_of_its_own(tmp_path, monkeypatch):
    source = "import numpy as np\nimport tabular as tb\n" + listing("tabular.md", "DynaQ")
    (tmp_path / "my_dyna.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    dyna, cliff = importlib.import_module("my_dyna").DynaQ, tb.envs.cliff()

    runs = tb.sweep(cliff, dyna(gamma=1, plans=30), 2000, seeds=range(3), workers=2)
    assert_allclose([run.v[36] for run in runs], -13, atol=0.1)
    assert tb.learn(cliff, tb.QLearning(gamma=1, alpha=0.5), 2000, seed=0).v[36] > -12
    compiled, plain = (tb.learn(cliff, dyna(gamma=1), 50, seed=0, debug=d) for d in (False, True))
    assert_array_equal(compiled.q, plain.q)
    unplanned, ours = dyna(gamma=1, plans=0), tb.QLearning(gamma=1, alpha=0.5)
    assert_array_equal(*(tb.learn(cliff, each, 500, seed=0).q for each in (unplanned, ours)))


def test_every_edit_takes_effect_and_nothing_else_compiles(tmp_path, monkeypatch):
    (tmp_path / "my_settings.py").write_text("SCALE = 1.0\ndef offset(): return 0.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    cell = """
class Mine(tb.Learner):
    def bonus(self):
        return BONUS[0]
    def update(self, agent, step):
        target = my_settings.SCALE * shaped(step.reward) + self.bonus() + my_settings.offset()
        agent.move(step.state, step.action, target, {})
"""
    notebook = {"__name__": "__main__", "tb": tb, "BONUS": np.zeros(1)}
    exec("import my_settings\ndef shaped(r): return r" + cell.format(1.0), notebook)
    run = tb.Run((1, 1), notebook["Mine"]())
    for edit, expected in [
        ("", 1),
        ("def shaped(r): return 2 * r", 2),
        ("BONUS[0] = 1", 3),
        ("my_settings.SCALE = 2.0", 5),
        ("my_settings.offset = lambda: 1.0", 6),
        ("Mine.bonus = lambda self: 3.0", 8),
    ]:
        exec(edit, notebook)
        run.observe(0, 0, 1.0, 0)
        assert run.q.item() == moved(notebook["Mine"]()) == expected
    exec(cell.format(0.5), notebook)
    assert moved(notebook["Mine"]()) == 3

    exec("step = reward = 7", notebook)  # names that it uses, but not as globals
    with event.install_recorder("numba:compile") as compiles:
        moved(notebook["Mine"]())
    assert not compiles.buffer


def test_a_subclass_may_replace_one_method_of_ours():
    class Doubled(tb.NStepSarsa):
        alpha = 0.125

        def update_oldest(self, agent):
            target = self.window.lambda_return(agent, self.gamma, from_taken=True)
            state, action, _ = self.window.pop_oldest()
            agent.move(state, action, target, self.alpha, 2.0)

    mine, ours = Doubled(gamma=0.9), tb.NStepSarsa(gamma=0.9, alpha=0.25)
    assert_array_equal(*(tb.learn(MDP, x, 200, time_limit=9, seed=0).q for x in (mine, ours)))


class Counting(tb.Learner):
    """Keeps a number and an array, and makes the mistake that it is asked for."""

    mistake: int = 0

    def start(self, agent):
        self.count, self.halves = 0, np.ones(1)

    def update(self, agent, step):
        self.count += 1
        self.halves *= 0.5
        if self.mistake == 1:
            self.halves = self.halves * 0.5
        action = step.next_action if self.mistake == 2 else 0
        agent.move(0, action, self.count + self.halves[0], 1.0)


def test_what_a_learner_keeps_belongs_to_the_run():
    learner = Counting()
    run = tb.learn(MDP, learner, 2)
    assert copy.copy(run).learn(1).q[0, 0] == run.learn(1).q[0, 0] == 3.125
    assert moved(learner) == 1.5


def test_mistakes_are_errors_that_say_what_to_do():
    class Writes(tb.Learner):
        def update(self, agent, step):
            agent.q[step.state, step.action] += 1.0

    class Truncates(Counting):
        def update(self, agent, step):
            self.count += step.reward

    for learner, error, message in [
        (Counting(mistake=1), ValueError, r"self.halves\[:\]"),
        (Counting(mistake=2), IndexError, "out of bounds"),
        (Writes(), TypeError, "agent.move"),
        (Truncates(), TypeError, "self.count started as int64"),
        (tb.Learner(), TypeError, "needs a method update"),
    ]:
        with pytest.raises(error, match=message):
            moved(learner)


def test_a_debugger_sees_each_line_of_an_update():
    seen, before = [], sys.gettrace()

    def tracer(frame, *_):
        if frame.f_code is tb.QLearning.update.__code__:
            seen.append(frame.f_locals.get("target"))
            return tracer

    run = tb.Run((2, 1), tb.QLearning(gamma=0.5), initial=4, debug=True)
    sys.settrace(tracer)
    try:
        run.observe(0, 0, 1.0, 1)
    finally:
        sys.settrace(before)
    assert seen[0] is None and seen[-1] == 3
