import dataclasses
from types import SimpleNamespace

import pytest

import lmcredit as lc

TOKENIZER = SimpleNamespace(pad_token_id=0, eos_token_id=0)


def test_input_ids_pad_prompts_left_and_completions_right():
    episodes = lc.Episodes.from_ids([[1], [2, 3]], [[4, 5], [6]], TOKENIZER, truncated=False)
    assert episodes.input_ids.tolist() == [[0, 1, 4, 5], [2, 3, 6, 0]]
    assert episodes.attention_mask.tolist() == [[0, 1, 1, 1], [1, 1, 1, 0]]


def test_a_new_context_starts_a_new_sequence():
    plain = lc.Episodes.from_ids(
        [[1]], [[4, 5, 6]], TOKENIZER, truncated=False, actions=[[1, 0, 1]]
    )
    rewritten = dataclasses.replace(plain, contexts=[{2: [1, 9, 5]}])
    both = lc.Episodes.concat([rewritten, plain])[[1, 0]]
    assert both.sequences() == [(0, 0, [1], [4, 5, 6]), (1, 0, [1], [4]), (1, 2, [1, 9, 5], [6])]
    with pytest.raises(ValueError, match="row 1 is not one sequence"):
        _ = both.input_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"answer": "ab"}}, "must be a list"),
        ({"columns": {"answer": [1]}}, "1 entries for 2 prompts"),
        ({"columns": {"prompts": [1, 2]}}, "cannot be called"),
        ({"sampling_logprobs": [[-1.0], []]}, "one for each token"),
    ],
)
def test_what_does_not_match_the_rows_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lc.Episodes.from_ids([[1], [1]], [[2], [3]], TOKENIZER, truncated=False, **options)
