"""What a chat template shows the policy before a turn, and what the policy wrote in it.

    context   the template's text for the messages so far, with the generation prompt
    reply     what the turn's message adds to that, up to and including the stop token

Nothing here knows a model family. To learn where a template puts something, we render a mark in its
place and look for it.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from lmcredit.episodes.messages import (
    REASONING_KEYS,
    Message,
    as_messages,
    is_reply,
    parsed,
    reasoning_key,
    since_last_reply,
)
from lmcredit.episodes.tokens import Tokens

_MARK, _CUT = "LMCREDIT5d1e8bMARK", "LMCREDIT5d1e8bCUT"
_HELLO = {"role": "user", "content": "Hello"}
_MARKED_REPLY = {"role": "assistant", "content": _MARK}
_TAG, _HALF_TAG = re.compile(r"\s*(<[^<>\s]+>)"), re.compile(r"[<\[][^<>\[\]\s]*\Z")


class Template:
    """A tokenizer's chat template, with `options` for it such as `tools`."""

    def __init__(self, tokens: Tokens, options: Mapping[str, Any]) -> None:
        if not options.get("chat_template", tokens.tokenizer.chat_template):
            raise ValueError("this tokenizer has no chat template; give plain text, not messages")
        self.tokens, self.options = tokens, options
        self._written_shapes: set[tuple[bool, bool, int]] = set()

    def prepare(self, message: Message) -> Message:
        """The message with its reasoning and its calls' arguments as this template reads them."""
        if key := reasoning_key(message):
            message = message | dict.fromkeys(REASONING_KEYS, message[key])
        if "tool_calls" in message:
            convert = _as_json if self._takes_json_text else parsed
            message = _with_calls(message, "arguments", lambda _, given: convert(given))
        return message

    def prepare_all(self, chat: Any) -> list[Message]:
        return [self.prepare(message) for message in as_messages(chat, "user")]

    def render(self, messages: list[Message], to_reply: bool = True) -> str:
        if self._takes_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return self._render(messages, to_reply)

    def context(self, messages: list[Message]) -> str:
        """What the policy sees. Some templates skip a role that they do not know, in silence."""
        first = since_last_reply(messages)
        heard = {_mark(at): message for at, message in enumerate(messages[first:])}
        text = self.render([*messages[:first], *(m | {"content": x} for x, m in heard.items())])
        for mark, message in heard.items():
            if mark not in text:
                raise ValueError(
                    f"this chat template leaves out messages from {message['role']!r};"
                    " use the role that the policy was shown"
                )
        return self.render(messages)

    def since_reply(self, messages: list[Message], reply: str, to_reply: bool) -> str:
        """The template's text after the last turn, however it has rewritten that turn's `reply`."""
        first = since_last_reply(messages)
        marked = [m | {"content": _MARK + m["content"]} for m in messages[first : first + 1]]
        text = self.render([*messages[:first], *marked, *messages[first + 1 :]], to_reply)
        before, _, after = text.partition(_MARK)
        ends = (self._last_marker(reply), self._first_marker(self._before_role("user")))
        starts = [before.rindex(end) + len(end) for end in ends if end and end in before]
        return before[max(starts, default=len(before)) :] + after

    def reply(self, history: list[Message], context: str, message: Message, answerer: str) -> str:
        """A whole turn. `answerer` is the role of the message that follows it."""
        text = self._written(history, context, message)
        if self.end:
            return text
        # Where nothing closes a turn, the policy stops by opening the next speaker's.
        calls = "tool_calls" in message or answerer == "tool"
        return text + self._first_marker(self._before_role("tool" if calls else "user"))

    def cut_reply(self, history: list[Message], context: str, message: Message) -> str:
        """A turn that was cut off: none of what the template would close it with."""
        if "tool_calls" in message:
            text = self._written(history, context, message)
            stop = self.end if text.endswith(self.end) else self._last_marker(text)
            return text.removesuffix(stop)
        key = "content" if message["content"] else reasoning_key(message)
        if key is None:
            return ""
        keys = ["content"] if key == "content" else REASONING_KEYS
        marked = message | dict.fromkeys(keys, message[key] + _CUT)
        return self._written(history, context, marked).partition(_CUT)[0]

    def message_of(self, text: str) -> Message:
        """The message that the template would spell as this sampled turn, less its stop token."""
        parts = next(filter(None, (layout.fullmatch(text) for layout in self._layouts)), None)
        found = parts.groupdict() if parts else {"content": text}
        return self.prepare({"role": "assistant", **found})

    @cached_property
    def _layouts(self) -> list[re.Pattern[str]]:
        """Patterns for a turn with reasoning and for one without."""
        layouts, context = [], self.render([_HELLO])
        for message in (_MARKED_REPLY | dict.fromkeys(REASONING_KEYS, _CUT), _MARKED_REPLY):
            text = self._added([_HELLO], context, message)[0].removesuffix(self.end)
            if text.count(_MARK) == 1 and text.count(_CUT) <= 1:
                pattern = re.escape(text).replace(_CUT, "(?P<reasoning_content>.*?)")
                layouts.append(re.compile(pattern.replace(_MARK, "(?P<content>.*)"), re.DOTALL))
        return layouts

    @cached_property
    def end(self) -> str:
        """What the policy closes a turn with. A chat's last turn may have more after it."""
        closing = self._closing.rstrip()
        is_whole = self._before_role("user").startswith(closing)
        return closing if is_whole else self._first_marker(closing)

    def _written(self, history: list[Message], context: str, message: Message) -> str:
        self._require_written(message)
        content, key = message["content"], reasoning_key(message)
        text, unused = self._added(history, context, message)
        if key and unused.strip() and unused.strip() in text:
            raise ValueError(
                f'the message has "{key}", but this template\'s generation prompt rules reasoning'
                " out. Give the template the options of the run, such as enable_thinking"
            )
        tag = match[1] if (match := _TAG.match(content)) else ""
        opened = context[context.rindex(tag) :] if tag and context.rstrip().endswith(tag) else ""
        doubled = tag and text.lstrip().startswith(tag) and text.count(tag) > content.count(tag)
        if not key and (opened or doubled or content.strip() not in text):
            # The content holds its own reasoning, which the template drops or lays out anew.
            if opened:
                content = content.lstrip().removeprefix(_shared(opened, content.lstrip()))
            marked = self._added(history, context, message | {"content": _MARK})[0]
            text = content + _after(marked, _MARK)
        # What a template writes may depend on the turns before, so this very turn is checked too.
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if any(text.count(name) < count for name, count in Counter(names).items()):
            raise _unwritten("tool_calls")
        for name in ("content", key) if key else ():
            if message[name].strip() not in text:
                raise _unwritten(name)
        return text

    def _added(self, history: list[Message], context: str, message: Message) -> tuple[str, str]:
        """(what the message adds to the context, the end of the context that it does not use)."""
        whole = self.render([*history, message], False)
        if not whole.startswith(context):  # compare only what follows the message before
            history = [*history[:-1], history[-1] | {"content": _mark(0)}]
            context = _after(self.render(history), _mark(0))
            whole = _after(self.render([*history, message], False), _mark(0))
        shared = context
        if not whole.startswith(context):
            shared = _HALF_TAG.sub("", _shared(context, whole))
        text = whole[len(shared) :].removesuffix(self._closing[len(self.end) :])
        return text.rstrip() if self.end else text, context[len(shared) :]

    def _require_written(self, message: Message) -> None:
        """Checked once for each kind of message: a template may drop text beside a call, say."""
        key, calls = reasoning_key(message), len(message.get("tool_calls", ()))
        shape = (bool(message["content"].strip()), bool(key), calls)
        if shape in self._written_shapes:
            return
        marks = {_mark(at): "tool_calls" for at in range(calls)}
        marked = _with_calls(message, "name", lambda at, _: _mark(at)) if calls else dict(message)
        if key:
            marks[_CUT] = "reasoning_content"
            marked |= dict.fromkeys(REASONING_KEYS, _CUT)
        if shape[0]:
            marks[_MARK], marked["content"] = "content", _MARK
        text = self.render([_HELLO, marked], False)
        for mark, name in marks.items():
            if mark not in text:
                raise _unwritten(name)
        self._written_shapes.add(shape)

    @cached_property
    def _closing(self) -> str:
        """What follows a chat's last reply."""
        return _after(self.render([_HELLO, _MARKED_REPLY], False), _MARK)

    def _before_role(self, role: str) -> str:
        """What follows a reply when `role` speaks next, if the template keeps earlier ones."""
        text = self.render([_HELLO, _MARKED_REPLY, _HELLO | {"role": role}])
        return _after(text, _MARK) if _MARK in text else self._closing

    def _first_marker(self, text: str) -> str:
        """The marker that the text opens with, and any space before it."""
        bare = text.lstrip()
        marker = max(filter(bare.startswith, self.tokens.markers.values()), key=len, default="")
        return text[: len(text) - len(bare) + len(marker)] if marker else ""

    def _last_marker(self, text: str) -> str:
        return max(filter(text.endswith, self.tokens.markers.values()), key=len, default="")

    @cached_property
    def _takes_parts(self) -> bool:
        """A vision model's template may read content only as a list of parts."""
        as_parts = [{"type": "text", "text": _MARK}]
        shown = (self._shows([_HELLO | {"content": content}]) for content in (_MARK, as_parts))
        return not next(shown) and next(shown)

    @cached_property
    def _takes_json_text(self) -> bool:
        """Most templates take a call's arguments as an object, and would quote a text again."""

        def shows(arguments: Any) -> bool:
            call = {"type": "function", "function": {"name": _MARK, "arguments": arguments}}
            reply = {"role": "assistant", "content": "", "tool_calls": [call | {"id": "a" * 9}]}
            return self._shows([_HELLO, reply])

        return not shows({"x": 1}) and shows('{"x": 1}')

    def _shows(self, messages: list[Message]) -> bool:
        try:
            return _MARK in self._render(messages, not is_reply(messages[-1]))
        except ValueError:
            return False

    def _render(self, messages: list[Message], to_reply: bool) -> str:
        try:
            return self.tokens.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=to_reply, **self.options
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from error


def _mark(number: int) -> str:
    return f"LMCREDIT5d1e8bN{number}N"


def _shared(one: str, other: str) -> str:
    """What both start with."""
    differs = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differs, len(other))]


def _after(text: str, mark: str) -> str:
    if mark not in text:
        raise ValueError("this chat template drops a message's text; give token ids")
    return text.rpartition(mark)[2]


def _unwritten(key: str) -> ValueError:
    advice = "Give" if key == "content" else 'Put it in the message\'s "content", or give'
    return ValueError(
        f'this chat template does not write "{key}" as the message has it, so what the policy wrote'
        f" is unknown. {advice} token ids"
    )


def _with_calls(message: Message, key: str, change: Any) -> Message:
    """The message with `change(number, old)` in place of that key of each call."""
    calls = [
        call | {"function": call["function"] | {key: change(at, call["function"][key])}}
        for at, call in enumerate(message["tool_calls"])
    ]
    return message | {"tool_calls": calls}


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
