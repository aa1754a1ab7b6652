"""The rows that other tools write. Each reader rewrites its own kind with the usual keys, and gives
any other row back as it is."""

import reprlib
from collections.abc import Mapping
from typing import Any

from lmcredit.episodes.files import Record
from lmcredit.episodes.messages import Message, is_reply, parsed

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_VERIFIERS_LIMITS = {
    "max_turns_reached": "max_turns",
    "prompt_too_long": "max_turns",
    "has_error": "error",
}


def with_usual_keys(row: Record) -> Record:
    readers = (_exchange, _json_cells, _choices, _responses, _anthropic, _sharegpt, _art)
    for reader in (*readers, _verifiers, _verl):
        row = reader(row)
    return row


def _exchange(row: Record) -> Record:
    """A request and its response side by side, as proxies and OpenAI's batches log them."""
    for key in ("response", "request", "body"):
        match row.get(key):
            case {"body": dict(inner)} | dict(inner):
                outer = {name: x for name, x in row.items() if name != key and x is not None}
                row = inner | outer
    if isinstance(row.get("error"), Mapping) and row["error"]:
        return row | {"finish_reason": "error", "is_truncated": None}
    return row


def _json_cells(row: Record) -> Record:
    """Tables often hold a nested field as JSON text."""
    keys = ("messages", "conversations", "messages_and_choices", "tools", "chat_template_kwargs")
    return row | {key: parsed(row[key]) for key in keys if key in row}


def _choices(row: Record) -> Record:
    """OpenAI's chat completions and completions, with the ids that vLLM may add."""
    match row.get("choices"):
        case [{"message": _} | {"text": _, "finish_reason": _} as choice, *others]:
            if others:
                raise ValueError(
                    f'"choices" holds {len(others) + 1} replies; write one row for each, with its'
                    " own reward"
                )
            logprobs = choice.get("logprobs") or {}
            by_token = [token.get("logprob") for token in logprobs.get("content") or ()]
            given = {
                "finish_reason": choice.get("finish_reason"),
                "token_ids": choice.get("token_ids"),
                "prompt_token_ids": choice.get("prompt_token_ids"),
                "logprobs": by_token or logprobs.get("token_logprobs"),
            }
            reply = [choice["message"]] if "message" in choice else choice["text"]
            return _answered(row, reply) | {key: x for key, x in given.items() if x is not None}
    return row


def _responses(row: Record) -> Record:
    """OpenAI's Responses API, whose items are messages, reasoning, calls and their output."""
    match row.get("output"):
        case [{"type": _}, *_] as output if "input" in row:
            if row.get("previous_response_id"):
                raise ValueError('"previous_response_id" stands for input that the row lacks')
            prompt = row["input"]
            prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            reason = (row.get("incomplete_details") or {}).get("reason")
            return row | {
                "prompt": _from_items(prompt),
                "completion": _from_items(output),
                "system": row.get("instructions"),
                "tools": [_function(tool) for tool in row.get("tools") or ()],
                "finish_reason": row.get("finish_reason") or reason,
            }
    return row


def _from_items(items: list[Any]) -> list[Message]:
    messages: list[Message] = []
    for item in items:
        match item:
            case {"type": "function_call", "name": name}:
                call = {"id": item.get("call_id"), "name": name, "input": item.get("arguments")}
                blocks = [call | {"type": "tool_use"}]
            case {"type": "reasoning", "content": [_, *_] as parts}:
                blocks = [{"type": "thinking", "thinking": part.get("text")} for part in parts]
            case {"role": "assistant", "content": content}:
                blocks = content if isinstance(content, list) else [content]
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
                continue
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
                continue
            case _:
                raise ValueError(f"this item does not hold its text: {reprlib.repr(item)}")
        if not messages or not is_reply(messages[-1]):
            messages.append({"role": "assistant", "content": []})
        messages[-1]["content"] += blocks
    return messages


def _anthropic(row: Record) -> Record:
    """Anthropic's tools, and its response, which is itself a message."""
    match row.get("tools"):
        case [{"input_schema": _}, *_] as tools:
            row = row | {"tools": [_function(tool) for tool in tools]}
    if is_reply(row) and "content" in row:
        keys = ("role", "content", "tool_calls", "reasoning_content", "reasoning", "thinking")
        return _answered(row, [{key: row[key] for key in keys if key in row}])
    return row


def _sharegpt(row: Record) -> Record:
    def message(turn: Any) -> Any:
        match turn:
            case {"from": "function_call", "value": calls, **rest}:
                return rest | {"role": "assistant", "content": "", "tool_calls": calls}
            case {"from": str(speaker), "value": text, **rest}:
                return rest | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": text}
        return turn

    turns = row.get("conversations")
    return row | {"messages": [*map(message, turns)]} if isinstance(turns, list) else row


def _art(row: Record) -> Record:
    """ART's trajectories: the choices are the policy's, and other replies were only shown to it."""
    if not isinstance(items := row.get("messages_and_choices"), list):
        return row
    if row.get("additional_histories"):
        raise ValueError('"additional_histories" is not read; log one row a step instead')
    choices = [at for at, item in enumerate(items) if isinstance(item, dict) and "message" in item]
    if not choices:
        raise ValueError('"messages_and_choices" holds no choice, so the policy wrote nothing')
    chat = [
        item["message"] if at in choices else item | {"weight": 0} if is_reply(item) else item
        for at, item in enumerate(items)
    ]
    reason = row.get("finish_reason") or items[choices[-1]].get("finish_reason")
    first = choices[0]
    return row | {"prompt": chat[:first], "completion": chat[first:], "finish_reason": reason}


def _verifiers(row: Record) -> Record:
    if tools := row.get("oai_tools") or row.get("tool_defs"):
        row = row | {"tools": [_function(tool) for tool in parsed(tools)]}
    if "stop_condition" not in row:
        return row
    reason = "error" if row.get("error") else _VERIFIERS_LIMITS.get(row["stop_condition"])
    if reason == "max_turns" and row.get("is_truncated"):
        reason = "length"
    return row | {"finish_reason": reason, "is_truncated": None} if reason else row


def _verl(row: Record) -> Record:
    """verl's dumps hold flat text. With an `instruction`, `input` is only part of a prompt."""
    match row:
        case {"input": str(prompt), "output": str(completion)} if "instruction" not in row:
            return {"prompt": prompt, "completion": completion} | row
    return row


def _answered(row: Record, reply: Any) -> Record:
    """The row's messages are the request of this reply, which some logs append to them too."""
    request = row.get("messages") or row.get("prompt")
    if isinstance(request, list) and isinstance(reply, list) and is_reply(request[-1]):
        keys = ("content", "tool_calls")
        if all((request[-1].get(key) or None) == (reply[0].get(key) or None) for key in keys):
            request = request[:-1]
    return row | {"prompt": request, "completion": reply, "messages": None}


def _function(tool: Record) -> Record:
    """A tool's definition as chat templates take it."""
    if "function" in tool:
        return tool
    schema = {"parameters": tool.get("input_schema", tool.get("parameters"))}
    named = {key: tool[key] for key in ("name", "description") if key in tool}
    return {"type": "function", "function": named | schema}
