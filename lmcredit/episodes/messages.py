"""Chat messages as servers log them, in the form that chat templates expect."""

import contextlib
import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]
_OTHER_NAMES = ("ai", "bot", "gpt", "model")  # for the assistant; its turns would get no credit
_REASONING = ("reasoning_content", "reasoning", "thinking")


def as_messages(given: Any, role: str) -> list[Message]:
    """A list of messages with text content. Bare text is one message from `role`."""
    if isinstance(given, str):
        return [{"role": role, "content": given}]
    if not isinstance(given, Mapping | list | tuple):
        raise ValueError(f"{reprlib.repr(given)} is not text, a list of messages or token ids")
    return [_message(item) for item in ([given] if isinstance(given, Mapping) else given)]


def split_chat(chat: Any, start: int = 0) -> tuple[list[Message], list[Message]]:
    """(prompt, completion): the completion begins at the assistant's first message from `start`."""
    if not isinstance(chat, list | tuple):
        raise ValueError(f"a chat is a list of messages, not {reprlib.repr(chat)}")
    messages = as_messages(chat, "user")
    replies = (at for at in range(start, len(messages)) if messages[at]["role"] == "assistant")
    first = next(replies, len(messages))
    return messages[:first], messages[first:]


def written_beside_content(message: Message) -> Iterator[tuple[str, str]]:
    """(key, some of its text) for each thing that the policy wrote outside the content."""
    for call in message.get("tool_calls", ()):
        yield "tool_calls", str(call.get("function", call).get("name"))
    if "function_call" in message:
        yield "function_call", str(_call(message["function_call"]).get("name"))
    for key in _REASONING:
        if isinstance(message.get(key), str) and message[key].strip():
            yield key, message[key].strip()


def _message(given: Any) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f'a message needs a "role" and a "content", unlike {reprlib.repr(given)}')
    role = given["role"]
    if role in _OTHER_NAMES or not re.fullmatch("[a-z0-9_-]+", role):
        raise ValueError(
            f"a message has the role {reprlib.repr(role)}. Roles are lower-case words, and only"
            ' "assistant" counts as the policy'
        )
    # Templates ask `"tool_calls" in message`, and exports fill absent fields with null or [].
    message = {key: value for key, value in given.items() if value is not None and value != []}
    if "tool_calls" in message:
        message["tool_calls"] = [_call(call) for call in message["tool_calls"]]
    elif "content" not in (given if role == "assistant" else message):
        raise ValueError(f'a message has no "content": {reprlib.repr(given)}')
    return message | {"content": _text(message.get("content", message.get("refusal", "")))}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise ValueError(f"a message's content must be text, not {reprlib.repr(content)}")


def _call(call: Any) -> dict[str, Any]:
    """OpenAI's servers give the arguments as JSON text, which a template would quote again."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise ValueError(f"a tool call needs a name and arguments, unlike {reprlib.repr(call)}")
    parsed = dict(function)
    if isinstance(parsed.get("arguments"), str):
        with contextlib.suppress(ValueError):  # a policy may well write broken JSON
            parsed["arguments"] = json.loads(parsed["arguments"])
    return {**call, "function": parsed} if "function" in call else parsed
