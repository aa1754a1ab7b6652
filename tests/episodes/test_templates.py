"""Chats on real templates, against the template's own rendering."""

import itertools
import json
import random
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from jinja2 import TemplateError

import lmcredit as lc
from lmcredit.model.interaction import Game, gather

CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
# What each family's generation config stops at.
STOPS = re.compile(
    r"</s>|<end_of_\w+>|<turn\|>|<\|tool_response>|<｜end▁of▁sentence｜>|<\|(im_end|eot_id|eom_id|eot"
    r"|return|call|user|observation|END_OF_TURN_TOKEN|content_model_end_sampling)\|>|</assistant>"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text="", **more):
    return {"role": "assistant", "content": text, **more}


def tool(text, call=CALL):
    name = call["function"]["name"]
    return {"role": "tool", "content": text, "tool_call_id": call["id"], "name": name}


def turns_of(episodes):
    """(ids that the model is shown, the actions that follow) for each turn of the only row."""
    turns = []
    for _, start, context, ids in episodes.sequences():
        at = 0
        for chosen, run in itertools.groupby(episodes.mask[0, start : start + len(ids)].tolist()):
            size = len(list(run))
            turns += [(context + ids[:at], ids[at : at + size])] * chosen
            at += size
    return turns


def texts_of(episodes):
    return [tuple(map(episodes.tokenizer.decode, turn)) for turn in turns_of(episodes)]


TWO_TURNS = [user("Q"), assistant("a"), user("R"), assistant("b")]
TOOL_USE = [user("Q"), assistant(tool_calls=[CALL]), tool("42"), assistant("b")]
THOUGHT = [user("Q"), assistant(reasoning_content="hm")]


@pytest.mark.parametrize(
    ("name", "chat", "cut", "actions", "last_context"),
    [
        ("glm4_7", TWO_TURNS, False, ["</think>a<|user|>", "</think>b<|user|>"], "a<|user|>R<|"),
        (
            "glm4moe",
            TOOL_USE,
            False,
            [
                "\n<think></think>\n<tool_call>f\n</tool_call><|observation|>",
                "\n<think></think>\nb<|user|>",
            ],
            "</tool_call><|observation|>\n<tool_response>\n42",
        ),
        (
            "gemma4",
            [user("Q"), assistant("a", tool_calls=[CALL]), tool("42"), assistant("b")],
            False,
            ["<|tool_call>call:f{}<tool_call|>a<|tool_response>", "b<turn|>"],
            "42",
        ),
        (
            "gptoss",
            TWO_TURNS,
            False,
            [f"<|channel|>final<|message|>{x}<|return|>" for x in "ab"],
            "a<|end|><|start|>user",
        ),
        (
            "gptoss",
            [user("Q"), assistant(tool_calls=[CALL], thinking="r"), tool("42"), assistant("b")],
            False,
            [
                "<|channel|>analysis<|message|>r<|end|><|start|>assistant to=functions.f"
                "<|channel|>commentary json<|message|>{}<|call|>",
                "<|channel|>final<|message|>b<|return|>",
            ],
            "<|message|>r<|end|>",
        ),
        (
            "gptoss",
            TOOL_USE[:2],
            True,
            [" to=functions.f<|channel|>commentary json<|message|>{}"],
            "Q",
        ),
        ("gptoss", THOUGHT, True, ["<|channel|>analysis<|message|>hm"], "Q"),
        ("qwen3", THOUGHT, True, ["<think>\nhm"], "Q"),
        ("qwen3", [user("Q"), assistant("<think>\nhm ")], True, ["<think>\nhm "], "Q"),
        ("qwen3_5_think", [user("Q"), assistant("<think>\nhm")], True, ["hm"], "<think>\n"),
        (
            "deepseek_r1_distill",
            [user("Q"), assistant("<think>\nr</think>a"), user("R"), assistant("s</think>b")],
            False,
            ["r</think>a<｜end▁of▁sentence｜>", "s</think>b<｜end▁of▁sentence｜>"],
            "<｜Assistant｜>a<｜end▁of▁sentence｜>",
        ),
        (
            "glm4_7",
            TOOL_USE[:2],
            False,
            ["</think><tool_call>f</tool_call><|observation|>"],
            "<|assistant|><think>",
        ),
        (
            "nemotron_3_nano",
            TOOL_USE[:2],
            False,
            ["</think>\n<tool_call>\n<function=f>\n</function>\n</tool_call>\n<|im_end|>"],
            "<think>\n",
        ),
        (
            "gemma4_v7",
            TOOL_USE[:2],
            False,
            ["<|tool_call>call:f{}<tool_call|><|tool_response>"],
            "<|channel>thought\n<channel|>",
        ),
        (
            "mistral_nemo",
            [{"role": "system", "content": "S"}, *TWO_TURNS],
            False,
            ["a</s>", "b</s>"],
            "<s>[INST]Q[/INST]a</s>[INST]S\n\nR[/INST]",
        ),
        (
            "qwen3",
            [user("Q"), assistant("a", reasoning_content="r"), user("R"), assistant("b")],
            False,
            ["<think>\nr\n</think>\n\na<|im_end|>", "<think>\n\n</think>\n\nb<|im_end|>"],
            "assistant\na<|im_end|>",
        ),
    ],
)
def test_turns_worked_by_hand(family, name, chat, cut, actions, last_context):
    turns = texts_of(lc.episodes_from_chats([chat], family(name), truncated=cut))
    assert [written for _, written in turns] == actions
    assert last_context in turns[-1][0]


@pytest.mark.parametrize(
    ("name", "between"),
    [
        ("qwen3", "<|im_end|>]\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n["),
        ("gptoss", "<|return|>]<|start|>user<|message|>R<|end|><|start|>assistant["),
        ("glm4_7", "<|user|>]R<|assistant|><think>["),
    ],
)
def test_what_others_said_stays_in_a_row_of_several_sequences(family, marked, name, between):
    episodes = lc.episodes_from_chats([TWO_TURNS], family(name), truncated=False)
    assert between in marked(episodes)
    with pytest.raises(ValueError, match="not one sequence"):
        _ = episodes.input_ids


@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen3_8", "gptoss", "glm4_7", "deepseekv4_1_flash", "inkling", "mistral_large_4"],
)
def test_a_game_gives_the_row_that_its_log_would(family, name):
    chat = [m | {"reasoning_content": "r"} if m["role"] == "assistant" else m for m in TWO_TURNS]
    logged = lc.episodes_from_chats([chat], family(name), truncated=False)
    model = SimpleNamespace(tokenizer=family(name), context_length=4096)
    answers = iter(["R", None])
    game = Game(model, chat[:1], lambda _: next(answers), max_turns=2, max_new_tokens=99)
    for shown, ids in turns_of(logged):
        assert game.context == shown
        game.play(ids, cut=False)
    assert gather(model, [game]).episodes.sequences() == logged.sequences()


def test_reasoning_that_the_prompt_rules_out_is_refused(family):
    chat, tokenizer = [user("Q"), assistant("a", reasoning="r")], family("qwen3_5_nothink")
    with pytest.raises(ValueError, match="such as enable_thinking"):
        lc.episodes_from_chats([chat], tokenizer, truncated=False)
    episodes = lc.episodes_from_chats([chat], tokenizer, truncated=False, enable_thinking=True)
    assert texts_of(episodes)[0][1] == "r\n</think>\n\na<|im_end|>"


def test_a_long_chat_that_only_appends_is_one_sequence_and_tokenised_once(family, monkeypatch):
    tokenizer, sizes = family("qwen2_5"), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda x, **k: sizes.append(len(x)) or encode(x, **k))
    chat = [user("Q"), *[assistant(tool_calls=[CALL]), tool("4" * 500)] * 49, assistant("b")]
    episodes = lc.episodes_from_chats([chat], tokenizer, truncated=False)
    whole = tokenizer.apply_chat_template(chat, tokenize=False)
    assert len(episodes.sequences()) == 1 and sum(sizes) < 1.2 * len(whole)
    assert tokenizer.decode(episodes.input_ids[0]) + "\n" == whole


def random_chat(draw):
    """(messages, whether the last was cut off). Every text is a word of its own."""
    words = (f"w{number:03}x" for number in itertools.count())
    chat = [{"role": "system", "content": next(words)}] * (draw.random() < 0.3)
    thinks, uses_tools = draw.random() < 0.3, draw.random() < 0.5

    def reply(text, **more):
        return assistant(text, **more, **({"reasoning_content": next(words)} if thinks else {}))

    for _ in range(draw.randint(1, 3)):
        chat.append(user(next(words)))
        for _ in range(draw.randint(0, 2) * uses_tools):
            calls = [
                {
                    "id": f"call{next(words)}",
                    "type": "function",
                    "function": {"name": next(words), "arguments": {"x": next(words)}},
                }
                for _ in range(draw.choice([1, 1, 1, 2]))
            ]
            chat.append(reply(next(words) * (draw.random() < 0.25), tool_calls=calls))
            chat += [tool(next(words), call) for call in calls]
        chat.append(reply(next(words)))
    if draw.random() > 0.25:
        return chat, False
    if thinks and draw.random() < 0.5:
        chat[-1]["content"] = ""
    return chat[
        : draw.choice([at + 1 for at, m in enumerate(chat) if m["role"] == "assistant"])
    ], True


def words_of(message):
    said = {key: message.get(key) for key in ("content", "reasoning_content")}
    return re.findall(r"w\d+x", str([said, [c["function"] for c in message.get("tool_calls", ())]]))


def renderings(tokenizer, chat, options):
    """For each turn (context, the chat with it, its message); None if the template cannot hold the
    chat, since it raises or leaves a text out, however the messages are laid out."""

    def laid_out(message, as_text, as_parts):
        message = json.loads(json.dumps(message))
        for call in message.get("tool_calls", ()) if as_text else ():
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning"] = message["reasoning_content"]
        parts = [{"type": "text", "text": message["content"]}]
        return message | {"content": parts} if as_parts else message

    def render(messages, to_reply):
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=to_reply, **options
        )

    ends = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    for form in [(False, False), (True, False), (False, True)]:
        given = [laid_out(message, *form) for message in chat]
        try:
            turns = [(render(given[:at], 1), render(given[: at + 1], 0), chat[at]) for at in ends]
        except (TemplateError, TypeError):
            continue
        heard = [chat[before + 1 : at] for before, at in itertools.pairwise([-1, *ends])]
        if all(
            all(word in context for other in others for word in words_of(other))
            and all(word in whole for word in words_of(message))
            for (context, whole, message), others in zip(turns, heard, strict=True)
        ):
            return turns
    return None


def require_right(episodes, expected, cut, stops):
    tokenizer, turns = episodes.tokenizer, turns_of(episodes)
    assert len(turns) == len(expected)
    for number, ((shown, ids), (context, whole, message)) in enumerate(
        zip(turns, expected, strict=True), 1
    ):
        assert shown == tokenizer.encode(context, add_special_tokens=False)
        written = tokenizer.decode(ids)
        assert set(re.findall(r"w\d+x", written)) >= set(words_of(message))
        first_stop = stops.search(written)
        if cut and number == len(turns):
            assert not first_stop
            assert "tool_calls" in message or re.search(r"w\d+x$", written)
        else:
            assert first_stop and first_stop.end() == len(written)
        body = written[: first_stop.start()] if first_stop else written
        assert body in whole
        before = whole[: whole.rindex(body)]
        if whole.startswith(context):
            assert before == context
        else:  # the template lays the history out anew, or the generation prompt opens a thought
            last_word = re.findall(r"w\d+x", before)[-1]
            assert before.rpartition(last_word)[2] in context.rpartition(last_word)[2]


def sweep(family, names, count, seed):
    """How many chats were right, refused, and beyond their template. A wrong one raises."""
    tally = Counter()
    for name in names:
        tokenizer, draw = family(name), random.Random(f"{name}{seed}")
        stops = re.compile(r"<\|end\|>") if re.match("phi3|phi4_mini", name) else STOPS
        for _ in range(count):
            chat, cut = random_chat(draw)
            options = {"enable_thinking": True} if "reasoning_content" in chat[-1] else {}
            expected = renderings(tokenizer, chat, options)
            try:
                episodes = lc.episodes_from_chats([chat], tokenizer, truncated=cut, **options)
            except ValueError as error:
                assert "template" in str(error)
                tally["refused" if expected else "beyond the template"] += 1
                continue
            try:
                assert expected, "the template cannot hold this chat, yet it was taken"
                require_right(episodes, expected, cut, stops)
            except AssertionError as error:
                error.add_note(f"{name}, cut={cut}: {chat}\n{texts_of(episodes)}")
                raise
            tally["right"] += 1
    return tally


@pytest.mark.parametrize(("count", "seed"), [(4, 0), pytest.param(40, 1, marks=pytest.mark.slow)])
def test_random_chats_on_every_stock_template(family, stock_templates, count, seed):
    names = [name for name in stock_templates if not name.endswith("_training")]
    tally = sweep(family, names, count, seed)
    print(f"{len(names)} templates: {dict(tally)}")
    assert tally["refused"] < 0.02 * tally["right"] and tally["right"] > 0.5 * tally.total()


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", "gemma4", "mistral_nemo"])
def test_log_probs_are_those_of_a_plain_pass_on_the_templates_rendering(family, tiny_model, name):
    tokenizer = family(name)
    lm = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048).lm
    chat = [{"role": "system", "content": "S"}, *TOOL_USE, user("R"), assistant("c")]
    episodes = lc.episodes_from_chats([chat], tokenizer, truncated=False)
    expected = []
    for at, (_, ids) in zip((2, 4, 6), turns_of(episodes), strict=True):
        context = tokenizer.apply_chat_template(chat[:at], add_generation_prompt=True)["input_ids"]
        logits = lm(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1]
        expected.append(logits.log_softmax(1)[range(len(ids)), ids])
    logprobs = lc.ActorCritic(lm, tokenizer, None).rescore(episodes).logprobs
    torch.testing.assert_close(logprobs[episodes.mask], torch.cat(expected), atol=1e-3, rtol=0)
