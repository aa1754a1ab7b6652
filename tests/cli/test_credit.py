"""`lmcredit credit` without a critic. The tokenizer has one token for each byte."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

import lmcredit as lc
from lmcredit.cli import main
from lmcredit.credit import rollouts as pipeline
from lmcredit.episodes import files, logs
from lmcredit.episodes.record import padding_id

MC = ("--estimator", "mc")
CHAT = [
    {"role": "user", "content": "q"},
    {"role": "assistant", "content": "a"},
    {"role": "tool", "content": "4"},
    {"role": "assistant", "content": "b"},
]


def pair(completion="ab", reward=1, prompt="q", **more):
    return {"prompt": prompt, "completion": completion, "reward": reward, **more}


def at_actions(row, key):
    return [x for x, chosen in zip(row[key], row["mask"], strict=True) if chosen]


def test_fields_are_kept_and_columns_added(credit):
    rows = [pair(id=7, note={"x": [None, "é"]}), pair("", 2)]
    first, empty = credit(rows, *MC, "--gamma", 0.5)
    added = {"tokens": ["a", "b"], "mask": [1, 1], "advantages": [0.5, 1], "returns": [0.5, 1]}
    added |= {"turn_spans": [[0, 2]], "turn_advantages": [0.5], "turn_returns": [0.5]}
    assert first == rows[0] | added
    assert empty == rows[1] | {key: [] for key in added}
    assert "Rows with no action to credit: 1" in credit.summary
    assert credit([pair("")], *MC)[0]["tokens"] == []


def test_a_reward_for_each_turn(credit):
    rows = [{"messages": CHAT, "reward": [1, 8]}, {"messages": CHAT, "reward": 8}]
    by_turn, whole = credit(rows, *MC, "--gamma", 0.5)
    assert at_actions(by_turn, "tokens") == ["a", "<|end|>", "b", "<|end|>"]
    assert at_actions(by_turn, "returns") == [1.5, 3, 4, 8]
    assert at_actions(whole, "returns") == [1, 2, 4, 8]
    assert (by_turn["turn_returns"], whole["turn_returns"]) == ([1.5, 4], [1, 4])
    assert ["".join(whole["tokens"][a:b]) for a, b in whole["turn_spans"]] == [
        "a<|end|>",
        "b<|end|>",
    ]
    assert sum(whole["returns"]) == 15  # so 0 at the tool's tokens


def test_groups_reach_across_chunks(credit, monkeypatch):
    monkeypatch.setattr(logs, "_CHUNK_EPISODES", 2)
    rows = [pair(reward=1), pair(reward=5, prompt="other"), pair(reward=0), pair(reward=3)]
    out = credit(rows, "--estimator", "rloo")
    assert [row["advantages"] for row in out] == [approx([x, x]) for x in (-0.5, 0, -2, 2.5)]
    assert [row["returns"] for row in out] == [[1, 1], [5, 5], [0, 0], [3, 3]]
    assert "alone in their group, and so with advantage 0: 1" in credit.summary

    named = [row | {"group": name} for row, name in zip(rows, [1, 1.0, "b", "b"], strict=True)]
    out = credit(named, "--estimator", "grpo")
    assert [row["advantages"][0] for row in out] == approx([-(0.5**0.5), 0.5**0.5] * 2, abs=1e-5)


def test_token_ids_come_before_text(credit):
    ids = {"prompt_token_ids": [5], "token_ids": [66, 0, 67], "mask": [1, 0, 1]}
    (row,) = credit([pair("something else", [1, 2]) | ids], *MC)
    assert (row["tokens"], row["returns"]) == (["a", "<|end|>", "b"], [3, 0, 2])


def test_messages_may_be_the_request_of_a_completion(credit):
    (row,) = credit([{"messages": CHAT[:3], "completion": "b", "reward": 1}], *MC)
    assert row["tokens"] == ["b", "<|end|>"]


def test_token_ids_beside_a_chat_are_not_tokenised_again(credit):
    (row,) = credit([{"messages": CHAT[:2], "completion_ids": [67, 68], "reward": 1}], *MC)
    assert row["tokens"] == ["b", "c"]
    several_turns = {"messages": CHAT, "completion_ids": [67], "reward": 1}
    assert "has no 'prompt'" in credit.refusal([several_turns], *MC)


@pytest.mark.parametrize("key", ["action_mask", "completion_mask", "response_mask"])
def test_trainers_names_for_the_mask_are_read(credit, key):
    row = {"prompt_ids": [5], "response_ids": [66, 67, 68], key: [1, 0, 1], "reward": 1}
    assert credit([row], *MC)[0]["returns"] == [1, 0, 1]


def test_a_mask_that_was_asked_for_is_never_ignored(credit):
    error = credit.refusal([pair(kept=[1, 0])], *MC, "--mask-key", "kept")
    assert "a mask needs the completion as token ids" in error
    for key in ("mask", "action_mask"):
        assert "a mask needs the completion" in credit.refusal([pair(**{key: [1, 0]})], *MC)


def test_padding_gets_no_credit(credit, tokenizer):
    pad, stop = padding_id(tokenizer), tokenizer.eos_token_id
    assert "end in padding" in credit.refusal([pair([66, stop, pad])], *MC)
    assert "start with padding" in credit.refusal([pair(prompt=[pad, pad, 66])], *MC)
    rows = [pair([66, stop, pad], mask=[1, 1, 0]), pair([66, stop], prompt=[pad, 66])]
    assert [row["returns"] for row in credit(rows, *MC)] == [[1, 1, 0], [1, 1]]


@pytest.mark.parametrize("completion", [{}, {"completion": "b"}, {"completion": CHAT[3:]}])
def test_replies_inside_the_prompt_get_no_credit(credit, completion):
    (row,) = credit([{"prompt": CHAT[:3], "messages": CHAT, "reward": 1} | completion], *MC)
    assert row["tokens"] == ["b", "<|end|>"]


def test_cells_that_pandas_filled_with_nan_are_absent(credit):
    keys = ("messages", "prompt_ids", "truncated", "finish_reason", "group", "tools")
    (row,) = credit([pair() | dict.fromkeys(keys, float("nan"))], *MC)
    assert row["returns"] == [1, 1]


def test_other_names_for_the_keys(credit):
    rows = [{"ask": "q", "said": ["a"], "paid": {"right": x, "tidy": 9}} for x in (0.0, 1.0)]
    assert "has no 'prompt' (its keys: 'ask', 'said'," in credit.refusal(rows, *MC)
    keys = ("--prompt-key", "ask", "--completion-key", "said.0", "--reward-key", "paid.right")
    assert [row["advantages"] for row in credit(rows, "--estimator", "rloo", *keys)] == [
        approx([-1]),
        approx([1]),
    ]
    assert "--group-key is 'uid', but no row" in credit.refusal(rows, *MC, *keys, "--group-key=uid")


def test_cut_rows_without_a_critic(credit):
    rows = [pair(reward=0), pair(reward=1), pair(reward=5, finish_reason="length")]
    assert [row["advantages"][0] for row in credit(rows, "--estimator", "rloo")] == approx(
        [-3, -1.5, 4.5]
    )
    assert "1 truncated: 1 kept the score" in credit.summary
    rows.append(pair(reward=None, truncated=True))
    assert "line 4: the row was cut off and has no reward" in credit.refusal(rows, *MC)
    assert "needs a critic" in credit.refusal(rows, *MC, "--on-truncation", "bootstrap")
    out = credit(rows, "--estimator", "rloo", "--on-truncation", "drop")
    assert [row["advantages"][0] for row in out] == approx([-1, 1, 0, 0])
    assert (out[2]["tokens"], out[2]["mask"], out[2]["returns"]) == (["a", "b"], [0, 0], [0, 0])
    assert "2 truncated: 2 dropped" in credit.summary


@pytest.mark.parametrize(
    ("ending", "last"),
    [
        ({"finish_reason": "length"}, "b"),
        ({"finish_reason": {"type": "length"}}, "b"),
        ({"finish_reason": "max_turns"}, "<|end|>"),
        ({"finish_reason": "stop", "truncated": True}, "<|end|>"),
    ],
)
def test_a_limit_on_turns_leaves_the_last_turn_whole(credit, ending, last):
    (row,) = credit([{"messages": CHAT, "reward": 1} | ending], *MC)
    assert row["tokens"][-1] == last
    assert "1 truncated" in credit.summary


def test_the_summary_counts_each_reason_for_a_cut(credit):
    reasons = ["content_filter", "repetition", "error", "error", "SAFETY"]
    rows = [pair(), pair(is_truncated=True), *(pair(finish_reason=x) for x in reasons)]
    out = credit(rows, *MC, "--on-truncation", "drop")
    assert [row["returns"] for row in out] == [[1, 1]] + [[0, 0]] * 6
    assert "2 error, 1 truncated, 1 content_filter, 1 repetition, 1 safety" in credit.summary


def test_steps_in_any_order_are_one_episode_and_each_row_gets_its_own_credit(credit):
    rows = [
        pair("b", 1, "R", trajectory_id="t", step=1),
        pair("c", 0, "Q", trajectory_id="u", step=0),
        pair("aa", 2, "Q", trajectory_id="t", step=0),
        pair("d", None, "Qc!", trajectory_id="u", step=7),
    ]
    out = credit(rows, *MC, "--gamma", 0.5)
    assert [(row["tokens"], row["returns"], row["turn_spans"]) for row in out] == [
        (["b"], [1], [[0, 1]]),
        (["c"], [0], [[0, 1]]),
        (["a", "a"], [1.25, 2.5], [[0, 2]]),
        (["d"], [0], [[0, 1]]),
    ]
    assert "4 rows in 2 episodes" in credit.summary
    out = credit(rows, "--estimator", "rloo")
    assert [row["turn_advantages"] for row in out] == [approx([x]) for x in (3, -3, 3, -3)]
    assert credit(rows[:3], *MC, "--trajectory-key=")[2]["returns"] == [2, 2]


def test_a_row_with_no_action_moves_no_baseline(credit):
    out = credit([pair(reward=1), pair("", 9), pair(reward=0)], "--estimator", "rloo")
    assert [row["turn_advantages"] for row in out] == [approx([1]), [], approx([-1])]


def test_the_command_agrees_with_the_functions(credit, tokenizer):
    rows = [{"messages": CHAT, "reward": [1, 8]}, pair(reward=3, finish_reason="length")]
    out = credit(rows, *MC, "--gamma", 0.5, "--on-truncation", "end")
    episodes, scores, earned = lc.read_rollouts(credit.file, tokenizer)
    paid = lc.token_rewards(episodes, scores, earned=earned, on_truncation="end")
    returns = lc.mc_returns(paid.rewards, paid.mask, gamma=0.5, **paid.ending)
    assert [row["returns"] for row in out] == [returns[0].tolist(), returns[1, :2].tolist()]


def test_files_as_people_save_them(credit):
    rows = [pair("naïve 世界\u2028🙂"), pair("مرحبا\x85", 0)]
    clean = credit(rows, *MC)
    assert ["".join(row["tokens"]) for row in clean] == [row["completion"] for row in rows]
    first, second = (json.dumps(row, ensure_ascii=False) for row in rows)
    for text in (f"\ufeff{first}\r\n\r\n \t\r\n{second}", f"\n{first}\n\ufeff{second}\n\n"):
        assert credit(text.encode(), *MC) == clean
    assert "UTF-8" in credit.refusal(first.encode("utf-16"), *MC)
    assert "has no rows" in credit.refusal(b"\n", *MC)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b'{"prompt": "q", "compl', "broken or cut-off JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b"[" * 100_000, "recursion"),
        (b'{"prompt": "caf\xe9"}', "byte 16 is not UTF-8"),
        ({"prompt": "q", "completion": "a"}, "has no 'reward'"),
        ({"prompt": "q", "reward": 1}, "has no 'completion'"),
        (pair(reward=None), "'reward' is null or NaN"),
        (pair(reward=float("nan")), "'reward' is null or NaN"),
        (pair(reward=float("inf")), "must be a number"),
        (pair(reward="1"), "without quotes"),
        (pair(reward=[1, 2]), "2 rewards for the policy's 1 turn;"),
        ({"messages": CHAT, "reward": [None, 1]}, "turn 1 is null"),
        ({"messages": "hello", "reward": 1}, "a chat is a list of messages"),
        (pair("a" * 512), "513 tokens are past the model's context of 512"),
        (pair("a" * 200_000), "characters are past the model's context"),
        (pair([3, 258]), "id 258 is outside"),
        (pair([3, -100]), "id -100 is outside"),
        (pair([3, 4], mask=[1]), "a 0 or 1 for each of the 2"),
        (pair(finish_reason="tired"), "finish_reason is 'tired'"),
        (pair(truncated="false"), "must be true or false"),
        (pair(finish_reason="length", truncated=False), "remove one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_before_the_model_loads(credit, monkeypatch, bad, message):
    monkeypatch.setattr("lmcredit.model.storage.load_lm", None)
    bad = bad if isinstance(bad, bytes) else json.dumps(bad).encode()
    error = credit.refusal(json.dumps(pair()).encode() + b"\n\n" + bad)
    assert "rows.jsonl, line 3: " in error
    assert message in error


def test_an_endless_line_is_refused(credit, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 20)
    assert "line 1: it is longer than" in credit.refusal([pair()], *MC)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gamma", "1.5"], "--gamma is 1.5"),
        (["--lam", "nan"], "--lam is nan"),
        ([*MC, "--lam", "0.5"], "mc has no λ"),
        (["--n", "3"], "--n is for --estimator n-step"),
        (["--device", "abacus"], "cannot use the device"),
    ],
)
def test_bad_options(credit, options, message):
    assert message in credit.refusal([pair()], *options)


def test_output_never_replaces_the_input(credit, tmp_path):
    credit([pair()], *MC)
    before = credit.file.read_bytes()
    (tmp_path / "soft").symlink_to(credit.file)
    (tmp_path / "hard").hardlink_to(credit.file)
    for flag in ("--out", "--html"):
        for name in ("rows.jsonl", "soft", "hard"):
            assert "replace the input" in credit.refusal([pair()], *MC, flag, tmp_path / name)
    assert "replace the other output" in credit.refusal([pair()], *MC, "--html", credit.out)
    assert "not a regular file" in credit.refusal([pair()], *MC, "--out", tmp_path)
    assert "does not exist" in credit.refusal([pair()], *MC, "--out", tmp_path / "no" / "x")
    assert credit.file.read_bytes() == before


def test_output_never_replaces_the_log_that_it_prints_to(credit):
    credit([pair()], *MC)
    before = credit.out.read_bytes()
    terminal = os.dup(1)
    with credit.out.open("a") as log:
        os.dup2(log.fileno(), 1)
        try:
            error = credit.refusal([pair()], *MC)
        finally:
            os.dup2(terminal, 1)
            os.close(terminal)
    assert "it is the standard output" in error
    assert credit.out.read_bytes() == before


def test_an_interrupted_run_leaves_the_old_output(credit, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    credit.out.write_text("old")
    monkeypatch.setattr(pipeline, "page_of", interrupt)
    assert credit.run([pair()], [*MC, "--html", tmp_path / "page.html"]) == 130
    assert credit.out.read_text() == "old"
    assert set(tmp_path.iterdir()) == {credit.file, credit.out}


def test_a_run_that_is_told_to_stop_leaves_nothing_behind(credit, monkeypatch, tmp_path):
    def stop(*_):
        assert callable(signal.getsignal(signal.SIGTERM))  # or it would end the tests
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(pipeline, "page_of", stop)
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        credit.run([pair()], [*MC, "--html", tmp_path / "page.html"])
    assert set(tmp_path.iterdir()) == {credit.file}
    assert signal.getsignal(signal.SIGTERM) == before


def test_replaced_fields_are_reported(credit):
    once = credit([pair(tokens=57)], *MC)
    assert "replaces the rows' own tokens" in credit.summary
    assert credit(once, *MC) == once
    assert "replaces" not in credit.summary


def test_text_stays_text(credit, tmp_path):
    hostile = "<script>alert(1)</script>\x1b[2J\x9b"
    page = tmp_path / "page.html"
    credit([pair(hostile, prompt=hostile)] * 3, *MC, "--html", page, "--html-rows", 2)
    html = page.read_text(encoding="utf-8")
    assert (html.count("<section>"), html.count("&lt;script&gt;")) == (2, 2)
    assert "The first 2 episodes are shown" in html
    credit.file = tmp_path / "\x1b[2J.jsonl"
    error = credit.refusal([{hostile: 1}], *MC)
    assert "\\x1b[2J.jsonl" in error
    assert not {"\x1b", "\x9b"} & set(html + error + credit.out.read_text())


def test_only_the_tokenizer_is_needed(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    sample = Path(__file__).parents[2] / "examples" / "tool_chats.jsonl"
    given = ["credit", sample, "--model", tmp_path, "--estimator=grpo", "--out", tmp_path / "out"]
    assert main(list(map(str, given))) == 0
    assert len((tmp_path / "out").read_text().splitlines()) == 24


def test_help_loads_nothing_heavy():
    code = (
        "import sys; sys.modules.update(torch=None, numpy=None, transformers=None)\n"
        "from lmcredit.cli import main; main(['credit', '--help'])"
    )
    assert "--on-truncation" in subprocess.check_output([sys.executable, "-c", code], text=True)
