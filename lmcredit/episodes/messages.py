"""Chat messages as servers log them, brought to the one form that chat templates expect."""

import contextlib
import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "step_loss_mask")
_OTHER_NAMES = ("ai", "bot", "gpt", "model")  # for the assistant; its turns would get no credit


def as_messages(given: Any, role: str) -> list[Message]:
    """Messages with text content and OpenAI's tool calls. Bare text is one message from `role`."""
    if isinstance(given, str):
        return [{"role": role, "content": given}]
    if not isinstance(given, Mapping | list | tuple):
        raise ValueError(f"{reprlib.repr(given)} is not text, a list of messages or token ids")
    items = [given] if isinstance(given, Mapping) else given
    return [message for item in items for message in _messages(item)]


def split_chat(chat: Any, start: int = 0) -> tuple[list[Message], list[Message]]:
    """(prompt, completion): the completion begins at the assistant's first message from `start`."""
    if not isinstance(chat, list | tuple):
        raise ValueError(f"a chat is a list of messages, not {reprlib.repr(chat)}")
    first = next((at for at in range(start, len(chat)) if is_reply(chat[at])), len(chat))
    prompt, completion = as_messages(chat[:first], "user"), as_messages(chat[first:], "user")
    require_known_roles(prompt[start:])
    return prompt, completion


def is_reply(message: Any) -> bool:
    return isinstance(message, Mapping) and message.get("role") == "assistant"


def since_last_reply(messages: Sequence[Mapping[str, Any]]) -> int:
    """Where the messages after the assistant's last one begin."""
    return next((at for at in range(len(messages), 0, -1) if is_reply(messages[at - 1])), 0)


def require_known_roles(messages: list[Message]) -> None:
    for role in (message["role"] for message in messages):
        if role in _OTHER_NAMES or not re.fullmatch("[a-z0-9_-]+", role):
            raise ValueError(
                f"a message has the role {reprlib.repr(role)}. Roles are lower-case words, and"
                ' only "assistant" counts as the policy'
            )


def reasoning_key(message: Message) -> str | None:
    texts = (key for key in REASONING_KEYS if isinstance(message.get(key), str))
    return next((key for key in texts if message[key].strip()), None)


def is_credited(message: Message) -> bool:
    """False for a reply that a weight of 0 leaves out of the loss."""
    for key in _WEIGHT_KEYS:
        if message.get(key, 1) not in (0, 1):
            raise ValueError(f'a message\'s "{key}" is {reprlib.repr(message[key])}; give 0 or 1')
    return all(message.get(key, 1) for key in _WEIGHT_KEYS)


def parsed(given: Any) -> Any:
    """What a JSON text stands for. Anything else stays: a policy may well write broken JSON."""
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            return json.loads(given)
    return given


def _messages(given: Any) -> Iterator[Message]:
    """One message, after the tool results that it holds as content blocks."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f'a message needs a "role" and a "content", unlike {reprlib.repr(given)}')
    # Templates ask `"tool_calls" in message`, and exports fill absent fields with null or [].
    message = {key: value for key, value in given.items() if value is not None and value != []}
    calls = parsed(message.pop("tool_calls", []) or [])
    calls = [*calls] if isinstance(calls, list | tuple) else [calls]
    calls += [message.pop("function_call")] if "function_call" in message else []
    if is_reply(message):
        lacks_content = len(message) > 1 and not {"content", "refusal"} & {*given}
    else:
        lacks_content = given.get("content") is None
    if lacks_content and not calls and not reasoning_key(message):
        raise ValueError(f'a message has no "content": {reprlib.repr(given)}')

    texts, results = [], []
    for block in _blocks(message.get("content", message.get("refusal", ""))):
        match block:
            case {"type": "tool_use", "name": name}:
                calls.append({"id": block.get("id"), "name": name, "arguments": block.get("input")})
            case {"type": "tool_result", "tool_use_id": call}:
                output = "".join(map(_text, _blocks(block.get("content") or "")))
                results.append({"role": "tool", "tool_call_id": call, "content": output})
            case {"type": "thinking", "thinking": str(thought)}:
                message["reasoning_content"] = message.get("reasoning_content", "") + thought
            case _:
                texts.append(_text(block))
    yield from results
    if texts or not results:
        written = {"tool_calls": [_call(call) for call in calls]} if calls else {}
        yield message | {"content": "".join(texts)} | written


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _text(block: Any) -> str:
    match block:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
    raise ValueError(f"a message's content must be text, not {reprlib.repr(block)}")


def _call(given: Any) -> dict[str, Any]:
    call = parsed(given)
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a name and arguments, unlike {reprlib.repr(given)}")
    if function is call:
        function = {key: call.get(key) for key in ("name", "arguments")}
        call = {"id": call["id"]} if call.get("id") else {}
    arguments = function.get("arguments") or {}
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}
