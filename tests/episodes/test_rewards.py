"""A reward sees its own row, and a row with no score or no action moves no baseline."""

import dataclasses
import functools
import math

import pytest
import torch

import lmcredit as lc
from lmcredit.episodes.record import Chat


@pytest.fixture(scope="module")
def build(tiny_model):
    tokenizer = tiny_model(value_head=None).tokenizer

    def make(texts, truncated=False, **options):
        ids = [tokenizer(text)["input_ids"] for text in texts]
        prompts = [tokenizer("Q")["input_ids"]] * len(ids)
        return lc.Episodes.from_ids(prompts, ids, tokenizer, truncated=truncated, **options)

    return make


def scores(episodes, reward, on_truncation="end"):
    return lc.token_rewards(episodes, reward, on_truncation=on_truncation).scores.tolist()


@pytest.mark.parametrize("missing", [None, math.nan])
def test_a_row_without_a_score_is_left_out(build, missing):
    episodes = build("abc")
    paid = lc.token_rewards(episodes, [1, missing, 0], on_truncation="end")
    assert lc.rloo(paid.scores, episodes.groups, keep=paid.scored).tolist() == [1, 0, -1]
    assert paid.mask[:, 0].tolist() == [True, False, True]


def test_a_row_without_an_action_is_left_out(build):
    episodes = build(["a", ""])
    paid = lc.token_rewards(episodes, [1, 9], on_truncation="end")
    assert lc.grpo(paid.scores, episodes.groups, keep=paid.scored).tolist() == [0, 0]


def test_a_list_zipped_by_hand_stays_aligned_when_rows_are_cut(build):
    episodes = build("123", truncated=[True, False, False])
    assert scores(episodes, lambda texts: list(map(str.__eq__, texts, "123")), "drop") == [0, 1, 1]


def test_columns_follow_their_rows(build):
    def correct(completions, answer, **_):
        return [None if b is None else a == b for a, b in zip(completions, answer, strict=True)]

    episodes = build("123", columns={"answer": ["1", "0", "3"]})
    mixed = lc.Episodes.concat([episodes[[2, 1]], build("9"), episodes[0]])
    assert mixed.columns == {"answer": ["3", "0", None, "1"]}
    paid = lc.token_rewards(mixed, correct, on_truncation="end")
    assert paid.scores.tolist() == [1, 0, 0, 1]
    assert paid.scored.tolist() == [True, True, False, True]


def test_chats_arrive_as_messages_and_texts_as_texts(build):
    question = [{"role": "user", "content": "Q"}]
    episodes = dataclasses.replace(build("ab"), messages=[Chat(question), None])
    seen = {}

    def reward(prompts, completions):
        seen.update(prompts=prompts, completions=completions)
        return [0, 0]

    scores(episodes, reward)
    reply = [{"role": "assistant", "content": "a"}]
    assert seen == {"prompts": [question, "Q"], "completions": [reply, "b"]}
    assert scores(episodes, lambda completions: [c == "a" for c in completions]) == [1, 0]


def test_other_callables(build):
    async def judge(completion_ids, **_):
        return [len(ids) for ids in completion_ids]

    class Module(torch.nn.Module):
        def forward(self, texts):
            return torch.tensor([len(text) for text in texts])

    scaled = functools.partial(lambda texts, by: [by * len(text) for text in texts], by=1)
    for reward in (judge, Module(), scaled):
        assert scores(build(["a", "bb"]), reward) == [1, 2]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions, answer: [], "needs 'answer'"),
        (lambda texts: [1.0], r"one per text: \[2\]"),
        (lambda texts: [1.0, math.nan], "gave nan for 'b'"),
        (lambda texts: ["1", "0"], "holds '1' at row 0"),
        (lambda texts: 1.0, "must be a list"),
    ],
)
def test_a_faulty_reward_is_named(build, reward, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scores(build("ab"), reward)
