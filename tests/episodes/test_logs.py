"""`read_rollouts`: the files and rows that people's tools write."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
import torch

import lmcredit as lc


def user(text):
    return {"role": "user", "content": text}


def assistant(text="", **more):
    return {"role": "assistant", "content": text, **more}


PAIR = {"prompt": "Q", "completion": "a"}
CHOICE = {"message": assistant("b"), "finish_reason": "stop"}
TWO_TURNS = [user("Q"), assistant("a"), user("R"), assistant("b")]
HEARD = "\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def read(tmp_path, family):
    def read(rows, template="qwen2_5", **options):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps({"reward": 1} | row) + "\n" for row in rows))
        return lc.read_rollouts(path, family(template), **options)

    return read


def essence(rollouts):
    """Everything that an estimator could depend on."""
    episodes, scores, earned = rollouts
    paid = lc.token_rewards(episodes, scores, earned=earned, on_truncation="end")
    tensors = (
        episodes.mask,
        episodes.truncated,
        paid.rewards,
        lc.rloo(paid.scores, episodes.groups),
    )
    return episodes.sequences(), [x.tolist() for x in tensors]


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), path)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("rows.json", lambda path, rows: path.write_text(json.dumps(rows))),
        ("rows.json", lambda path, rows: path.write_text(json.dumps(rows, indent=2), "utf-8-sig")),
        (
            "rows.json.gz",
            lambda path, rows: path.write_bytes(gzip.compress(json.dumps(rows).encode())),
        ),
        (
            "rows.jsonl.gz",
            lambda path, rows: path.write_bytes(
                gzip.compress("\n".join(map(json.dumps, rows)).encode())
            ),
        ),
        ("rows.parquet", write_parquet),
    ],
)
def test_every_kind_of_file_gives_the_same(read, tmp_path, family, name, write):
    def calling(**arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"messages": [user("Q"), assistant(tool_calls=[call])], "reward": len(arguments)}

    rows = [PAIR | {"reward": 1}, calling(x=1), calling(y=2, z=3)]
    write(path := tmp_path / name, rows)
    assert essence(lc.read_rollouts(path, family("qwen2_5"))) == essence(read(rows))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name}.*(cut-off JSON|whole gzip|Parquet)"):
        lc.read_rollouts(path, family("qwen2_5"))


SCHEMA = {"name": "f", "description": "d", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]
SYSTEM = {"role": "system", "content": "S"}
FUNCTION = {"name": "f", "arguments": '{"x": 1}'}
CALLING = assistant(None, tool_calls=[{"id": "1", "type": "function", "function": FUNCTION}])
RESULT = {"role": "tool", "tool_call_id": "1", "content": "42"}


def as_openai(answer):
    first = {"messages": [SYSTEM, user("Q")], "tools": TOOLS}
    second = first | {"messages": [*first["messages"], CALLING, RESULT]}
    return [
        {"request": request, "response": {"choices": [{"message": reply, "finish_reason": why}]}}
        for request, reply, why in [
            (first, CALLING, "tool_calls"),
            (second, assistant(answer), "stop"),
        ]
    ]


def as_openai_batch(answer):
    return [
        {"body": row["request"], "response": {"body": row["response"]}, "error": None}
        for row in as_openai(answer)
    ]


def as_responses(answer):
    call = {"type": "function_call", "call_id": "1", **FUNCTION}
    result = {"type": "function_call_output", "call_id": "1", "output": "42"}
    said = {"type": "message", **assistant([{"type": "output_text", "text": answer}])}
    request = {"instructions": "S", "tools": [{"type": "function", **SCHEMA}]}
    return [
        {"request": request | {"input": given}, "response": {"output": [item]}}
        for given, item in [("Q", call), ([user("Q"), call, result], said)]
    ]


def as_anthropic(answer):
    use = assistant([{"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}])
    result = user([{"type": "tool_result", "tool_use_id": "1", "content": "42"}])
    tools = [{"name": "f", "description": "d", "input_schema": SCHEMA["parameters"]}]
    request = {"system": [{"type": "text", "text": "S"}], "tools": tools}
    said = assistant([{"type": "text", "text": answer}], stop_reason="end_turn")
    return [
        {"request": request | {"messages": given}, "response": reply}
        for given, reply in [([user("Q")], use), ([user("Q"), use, result], said)]
    ]


def as_growing_chats(answer):
    chat = [SYSTEM, user("Q"), CALLING, RESULT, assistant(answer)]
    return [{"messages": chat[:end], "tools": TOOLS} for end in (3, 5)]


def as_sharegpt(answer):
    call = json.dumps({"name": "f", "arguments": {"x": 1}})
    turns = [("human", "Q"), ("function_call", call), ("observation", "42"), ("gpt", answer)]
    spoken = [{"from": speaker, "value": text} for speaker, text in turns]
    return [{"conversations": spoken, "system": "S", "tools": json.dumps(TOOLS)}]


def as_art(answer):
    first, last = ({"message": x, "finish_reason": "stop"} for x in (CALLING, assistant(answer)))
    return [{"messages_and_choices": [SYSTEM, user("Q"), first, RESULT, last], "tools": TOOLS}]


def as_verifiers(answer):
    calling = assistant("", tool_calls=[json.dumps({"id": "1", **FUNCTION})])
    chat = {"prompt": [SYSTEM, user("Q")], "completion": [calling, RESULT, assistant(answer)]}
    ending = {"is_truncated": False, "stop_condition": "no_tools_called", "error": None}
    return [chat | ending | {"example_id": 3, "tool_defs": [SCHEMA]}]


@pytest.mark.parametrize(
    "form",
    [
        *(as_openai, as_openai_batch, as_responses, as_anthropic, as_growing_chats),
        *(as_sharegpt, as_art, as_verifiers),
    ],
)
def test_the_same_rollouts_in_every_format_give_the_same(read, form):
    answers = {"right": 1, "wrong": 0}
    plain = read([as_growing_chats(text)[1] | {"reward": x} for text, x in answers.items()])
    assert essence(plain)[1][-1] == [1, -1]
    rows = []
    for text, reward in answers.items():
        steps = [row | {"trajectory_id": text, "step": at} for at, row in enumerate(form(text))]
        rows += [steps[-1] | {"reward": reward}, *(row | {"reward": None} for row in steps[:-1])]
    assert essence(read(rows)) == essence(plain)


def test_trainers_rows_of_ids_and_of_flat_text_give_the_same(read):
    plain = read([{"messages": TWO_TURNS, "reward": x} for x in (1, 0)])
    prompt, ids = plain.episodes.prompt_ids[0], plain.episodes.completion_ids[0]
    mask = plain.episodes.mask[0].int().tolist()
    trl = {"prompt_ids": prompt, "completion_ids": ids, "tool_mask": mask}
    verl = {"prompt_ids": prompt, "response_ids": ids, "response_mask": mask, "uid": "u"}
    for row in (trl, verl):
        assert essence(read([row | {"reward": x} for x in (1, 0)])) == essence(plain)
    dump = [{"input": "Q", "output": "a", "score": x, "step": 1} for x in (1, 0)]
    flat = read([PAIR | {"reward": x} for x in (1, 0)])
    assert essence(read(dump, keys={"reward": "score"})) == essence(flat)


IDS = {"prompt_ids": [5], "completion_ids": [64, 65, 66]}
ONE_TURN = {"messages": TWO_TURNS[:2]}
CUT = ("max_tokens", "model_context_window_exceeded", "pause_turn", "refusal")


@pytest.mark.parametrize(
    ("row", "expected", "cut"),
    [
        ({"messages": TWO_TURNS[:3], "choices": [CHOICE]}, "[b<|im_end|>]", False),
        ({"messages": TWO_TURNS, "choices": [CHOICE]}, "[b<|im_end|>]", False),
        ({"messages": [user("Q")], "choices": [CHOICE | {"finish_reason": "length"}]}, "[b]", True),
        ({"prompt": "Q", "choices": [{"text": "a", "finish_reason": "stop"}]}, "[a]", False),
        (PAIR | {"choices": ["yes", "no"]}, "[a]", False),
        ({"messages_and_choices": [*TWO_TURNS[:3], CHOICE]}, "[b<|im_end|>]", False),
        (
            {"messages_and_choices": [user("Q"), CHOICE, user("R"), assistant("c")]},
            f"[b<|im_end|>]{HEARD}c<|im_end|>",
            False,
        ),
        (
            {"prompt": [user("Q")], "completion": [assistant("a")], "is_truncated": True},
            "[a]",
            True,
        ),
        (
            ONE_TURN | {"stop_condition": "max_turns_reached", "is_truncated": False},
            "[a<|im_end|>]",
            True,
        ),
        ({"body": {"messages": [user("Q")]}, "response": None, "error": {"code": 500}}, "", True),
        *(
            (
                {"messages": [user("Q"), assistant("a", **{key: 0}), *TWO_TURNS[2:]]},
                f"a<|im_end|>{HEARD}[b<|im_end|>]",
                False,
            )
            for key in ("weight", "step_loss_mask")
        ),
        *((ONE_TURN | {"stop_reason": reason}, "[a]", True) for reason in CUT),
        (ONE_TURN | {"finish_reason": "stop", "stop_reason": ";"}, "[a<|im_end|>]", False),
        (IDS | {"tool_mask": [1, 0, 1]}, "[a]b[c]", False),
        (IDS | {"env_mask": [1, 0, 1], "completion_mask": [1, 1, 0]}, "[a]bc", False),
    ],
)
def test_what_a_row_says_is_honoured(read, marked, row, expected, cut):
    episodes = read([row]).episodes
    assert (marked(episodes), episodes.truncated.item()) == (expected, cut)


def test_a_thinking_block_is_reasoning(read, marked):
    blocks = [
        {"type": "thinking", "thinking": "r", "signature": "x"},
        {"type": "text", "text": "a"},
    ]
    episodes = read([{"messages": [user("Q"), assistant(blocks)]}], "qwen3").episodes
    assert marked(episodes) == "[<think>\nr\n</think>\n\na<|im_end|>]"


@pytest.mark.parametrize("key", ["example_id", "group_id", "uid", "system"])
def test_what_tells_groups_apart(read, key):
    groups = read([ONE_TURN | {key: name} for name in "SSTT"]).episodes.groups.tolist()
    assert groups[0] == groups[1] != groups[2] == groups[3]


def test_a_reward_in_parts(read):
    row = PAIR | {"reward": {"correct": 1, "format": 0.5}}
    with pytest.raises(ValueError, match=r"--reward-key reward\.correct or"):
        read([row])
    assert read([row], keys={"reward": "reward.format"}).scores.tolist() == [0.5]
    assert read([PAIR | {"reward": {"only": 2}}]).scores.tolist() == [2]


def test_steps_that_do_not_extend_each_other_keep_their_contexts(read, marked):
    step = {"trajectory_id": "t", "reward": 2}
    rows = [
        step | {"prompt": "R", "completion": "c", "step": 2, "finish_reason": "length"},
        step | {"prompt": "Q", "completion": "a", "step": 0},
        step | {"prompt": "Qa!", "completion": "b", "step": 1},
    ]
    episodes, scores, earned = read(rows)
    assert marked(episodes) == "[a]![b]R[c]"
    shown = [episodes.tokenizer.decode(x.context + x.ids) for x in episodes.sequences()]
    assert shown == ["Qa!b", "Rc"]
    assert (earned.tolist(), scores.tolist()) == ([[2, 0, 2, 0, 0]], [2])
    assert episodes.truncated.item()


def test_a_cut_row_is_not_valued_after_its_padding(read, family):
    pad = family("qwen2_5").eos_token_id
    row = {"prompt_ids": [5], "completion_ids": [64, pad], "mask": [1, 0], "truncated": True}
    last = read([row]).episodes.sequences()[-1]
    assert last.context + last.ids == [5, 64]


def test_columns_log_probs_and_the_temperature_come_along(read):
    logprobs = {"content": [{"logprob": -0.5}]}
    choice = CHOICE | {"token_ids": [65], "logprobs": logprobs}
    row = {"messages": [user("Q")], "choices": [choice], "temperature": 0.7, "reward": None}
    episodes, scores, _ = read([row | {"answer": "b"}, row])
    assert (episodes.temperature, episodes.sampling_logprobs.tolist()) == (0.7, [[-0.5]] * 2)
    assert scores.isnan().all()

    def correct(completions, answer, **_):
        return [x[0]["content"] == y for x, y in zip(completions, answer, strict=True)]

    paid = lc.token_rewards(episodes, correct, on_truncation="end")
    assert torch.equal(paid.scores, torch.tensor([1.0, 0]))
    with pytest.raises(ValueError, match="differ in temperature"):
        read([row, PAIR])


STEP = PAIR | {"trajectory_id": 1}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"messages": [user("Q")], "choices": [CHOICE] * 2}], '"choices" holds 2 replies'),
        (
            [{"messages_and_choices": [user("Q"), CHOICE], "additional_histories": [{}]}],
            "additional",
        ),
        ([{"messages_and_choices": TWO_TURNS}], "holds no choice"),
        ([{"input": "Q", "output": [{"type": "reasoning", "summary": []}]}], "not hold its text"),
        ([as_responses("a")[1] | {"previous_response_id": "r"}], "previous_response_id"),
        ([{"instruction": "Add", "input": "2, 2", "output": "4"}], "has no 'prompt'"),
        ([{"messages": [user("Q"), assistant("a", weight=0.5)]}], '"weight" is 0.5'),
        ([{"messages": [user("Q")]}], "the policy wrote nothing"),
        ([PAIR | {"system": "S"}], 'has a "system"'),
        ([STEP, STEP], "no number as its step"),
        ([STEP | {"step": 0}] * 2, "line 1 is step 0 of this trajectory"),
        ([STEP | {"step": x, "group": x} for x in (0, 1)], "an earlier step"),
        ([{"messages": [user("Q")], "choices": [CHOICE | {"logprobs": 3}]}], "not laid out"),
    ],
)
def test_what_cannot_be_honoured_is_named(read, rows, message):
    with pytest.raises(ValueError, match=rf"rows\.jsonl, line \d: .*{message}"):
        read(rows)
