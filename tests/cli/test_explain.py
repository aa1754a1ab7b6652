import json

import pytest

from lmcredit.cli import main

REWARDS = """
def holds(completions, letter, **_):
    return [x in text for text, x in zip(completions, letter)]

def length(texts):
    return [len(text) for text in texts]

def broken(texts):
    return {}["answer"]
"""


@pytest.fixture
def explain(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(value_head=None).save_pretrained("model")
    (tmp_path / "rewards.py").write_text(REWARDS)
    fixed = "explain --model model --max-new-tokens 4 --on-truncation end --budget 60 --out o.jsonl"

    def run(*options):
        if status := main([*fixed.split(), *options]):
            return status
        return [json.loads(line) for line in (tmp_path / "o.jsonl").read_text().splitlines()]

    return run


def test_prompts_with_columns(explain, tmp_path):
    (tmp_path / "p.jsonl").write_text(
        '{"prompt": "Q", "letter": ""}\n{"prompt": "R", "letter": "no such"}'
    )
    rows = explain("--prompts", "p.jsonl", "--reward", "rewards.py:holds", "--samples", "2")
    assert [(row["prompt"], round(row["score"])) for row in rows] == [("Q", 1)] * 2 + [("R", 0)] * 2
    assert "Every token in numbers" in (tmp_path / "lmcredit-explain.html").read_text("utf-8")


def test_a_file_of_rollouts(explain, tmp_path, capsys):
    (tmp_path / "r.jsonl").write_text(
        '{"prompt": "Q", "completion": "ab", "finish_reason": "stop", "reward": 7}'
    )
    (row,) = explain("r.jsonl", "--reward", "rewards.py:length")
    assert sum(row["advantages"]) == pytest.approx(2 - row["values"][0], abs=1e-5)
    assert "1 rows have another reward in the file" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--reward", "rewards.py:broken"], "KeyError('answer') This came from the reward"),
        (["--reward", "rewards.py:holds"], "needs 'letter'"),
        (["--reward", "rewards.py:length", "--budget", "1"], "too small to say anything"),
        (["--reward", "rewards.py:length", "--html", "nowhere/x"], "cannot write"),
    ],
)
def test_bad_input_is_named(explain, capsys, options, message):
    assert explain("--prompt", "Q", *options) == 2
    assert message in capsys.readouterr().err


@pytest.mark.integration
def test_the_demo_runs_on_a_real_model(tmp_path, capsys):
    page = tmp_path / "page.html"
    assert main(["demo", "--episodes", "2", "--budget", "200", "--html", str(page)]) == 0
    assert "The expected score began at" in capsys.readouterr().out
    assert "Calculate 27 + 48" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--model", "./nowhere/at/all", "cannot load the model"),
        ("--html", "nowhere/x", "cannot write"),
    ],
)
def test_the_demo_refuses_bad_input(capsys, option, value, message):
    assert main(["demo", option, value]) == 2
    assert message in capsys.readouterr().err
