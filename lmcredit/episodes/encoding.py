"""Text and chats as token ids, with a flag on each token that the policy wrote.

    ...<start>assistant↵   2+2<end>   ↵<start>tool↵4<end>↵<start>assistant↵   Four<end>
    prompt                 actions    the template and the tool               actions

A turn is what the chat template adds to the generation prompt, up to its end-of-turn token, so no
generation markers are needed. Each piece is tokenised alone, as it was when it was sampled.
"""

import math
import reprlib
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from jinja2 import TemplateError

from lmcredit.episodes.messages import Message, as_messages, written_beside_content
from lmcredit.episodes.prompts import render

MAX_TURNS = 1000  # each turn renders the chat so far
_LONGEST_TOKEN = 256  # characters
_MARK = "LMCREDIT-CONTENT-5d1e8b"


class Ending(Enum):
    FINISHED = auto()
    CUT_IN_TURN = auto()  # by a limit on tokens: the last turn has no end-of-turn token
    CUT_AFTER_TURN = auto()  # by a limit on turns


class Encoded(NamedTuple):
    prompt: list[int]
    completion: list[int]
    actions: list[bool]


class Encoder:
    """`context` only lets text that could never fit be refused before it is tokenised."""

    def __init__(self, tokenizer: Any, context: float = math.inf) -> None:
        self.tokenizer, self.context = tokenizer, context
        self._shown_roles = {"assistant"}

    def encode(
        self, prompt: Any, completion: Any, ending: Ending, template: Mapping[str, Any]
    ) -> Encoded:
        """Each side is text, messages or token ids. `template` goes to the chat template."""
        prompt_ids, ids = token_ids(prompt), token_ids(completion)
        plain_prompt = prompt_ids is not None or isinstance(prompt, str)
        if ids is None and not (plain_prompt and isinstance(completion, str)):
            if prompt_ids:
                raise ValueError("after a prompt of token ids, give the completion as ids or text")
            history, replies = as_messages(prompt, "user"), as_messages(completion, "assistant")
            return self._chat(history, replies, ending, template)
        if isinstance(prompt, str):
            prompt_ids = self._tokenise(prompt, special=True)
        elif prompt_ids is None:
            prompt_ids = self._tokenise(self._render(as_messages(prompt, "user"), template))
        if not prompt_ids:
            raise ValueError("the prompt is empty; the model needs a token to start from")
        ids = self._continuation(completion) if ids is None else ids
        return Encoded(prompt_ids, ids, [True] * len(ids))

    def _chat(
        self,
        prompt: list[Message],
        completion: list[Message],
        ending: Ending,
        template: Mapping[str, Any],
    ) -> Encoded:
        messages = prompt + completion
        turns = [at for at, m in enumerate(completion, len(prompt)) if m["role"] == "assistant"]
        if not turns:
            raise ValueError('no message has the role "assistant", so the policy wrote nothing')
        if len(turns) > MAX_TURNS:
            raise ValueError(f"the chat has {len(turns):,} turns; the limit is {MAX_TURNS:,}")
        if turns[0] == 0:
            raise ValueError("the prompt is empty: no message comes before the assistant's first")
        if messages[turns[0] - 1]["role"] == "assistant":
            raise ValueError(
                "the prompt ends with an assistant message, which the completion may continue or"
                " follow. Give both as text or as token ids"
            )
        pieces = self._pieces(messages, turns, ending, template)
        encoded = Encoded(self._tokenise(next(pieces)), [], [])
        for number, text in enumerate(pieces):
            ids = self._continuation(text)
            encoded.completion.extend(ids)
            encoded.actions.extend([number % 2 == 0] * len(ids))
        return encoded

    def _pieces(
        self, messages: list[Message], turns: list[int], ending: Ending, template: Mapping[str, Any]
    ) -> Iterator[str]:
        """The prompt, and then by turns what the policy wrote and what it was given."""
        before = self._render(messages[: turns[0]], template)
        self._require_shown(messages, template)
        yield before
        for turn, following in zip(turns, [*turns[1:], len(messages)], strict=True):
            reply = self._reply(messages[: turn + 1], before, template)
            if turn + 1 == len(messages):
                yield reply.removesuffix(self._tail[0]) if ending is Ending.CUT_IN_TURN else reply
                return
            yield reply
            # A cut row is valued where its next action would be chosen.
            goes_on = following < len(messages) or ending is not Ending.FINISHED
            after = self._render(messages[:following], template, goes_on)
            if after.startswith(before + reply):
                yield after[len(before + reply) :]
            else:  # the template rewrites earlier turns, as those that drop reasoning do
                marked = [*messages[:turn], _marked("assistant"), *messages[turn + 1 : following]]
                yield self._after_mark(self._render(marked, template, goes_on))[1]
            before = after

    def _reply(self, messages: list[Message], before: str, template: Mapping[str, Any]) -> str:
        """What the policy wrote to produce the last message, given the text `before`."""
        end, trailer = self._tail
        content = messages[-1]["content"].removesuffix(end.strip())  # some logs keep that token
        whole = self._render([*messages[:-1], messages[-1] | {"content": content}], template, False)
        reply = whole[len(before) :].removesuffix(trailer)
        if not (whole.startswith(before) and content.strip() in reply):
            reply = content + end
        for key, text in written_beside_content(messages[-1]):
            if reply.count(text) <= (content + end).count(text):  # the content may name a tool too
                raise ValueError(
                    f'this chat template does not write "{key}", so what the policy wrote is'
                    ' unknown. Put it in the message\'s "content", or give token ids'
                )
        return reply

    def _require_shown(self, messages: list[Message], template: Mapping[str, Any]) -> None:
        """Some templates skip the roles that they do not know, and say nothing."""
        for at, message in enumerate(messages):
            if message["role"] not in self._shown_roles:
                marked = [*messages[:at], message | {"content": _MARK}, *messages[at + 1 :]]
                if _MARK not in self._render(marked, template):
                    raise ValueError(
                        f"this chat template leaves out messages from {message['role']!r};"
                        " use the role that the policy was shown"
                    )
                self._shown_roles.add(message["role"])

    @cached_property
    def _tail(self) -> tuple[str, str]:
        """What follows a chat's last reply: the policy's end of turn, and the template's own."""
        chat = [{"role": "user", "content": "Hello"}, _marked("assistant")]
        return self._after_mark(self._render(chat, {}, False))

    def _after_mark(self, text: str) -> tuple[str, str]:
        """The text after the marked reply, split after the special token that ends the turn."""
        _, found, rest = text.partition(_MARK)
        if not found:
            raise ValueError("this chat template drops the assistant's text; give token ids")
        ends = [token for token in self._special_tokens if rest.lstrip().startswith(token)]
        size = len(rest) - len(rest.lstrip()) + max(map(len, ends)) if ends else 0
        return rest[:size], rest[size:]

    @cached_property
    def _special_tokens(self) -> list[str]:
        return [token for token in self.tokenizer.get_added_vocab() if token.strip()]

    def _render(
        self, messages: list[Message], template: Mapping[str, Any], to_reply: bool = True
    ) -> str:
        try:
            return render(self.tokenizer, messages, add_generation_prompt=to_reply, **template)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from error

    def _continuation(self, text: str) -> list[int]:
        """Tokens for text that follows other text."""
        if anchor := self._anchor:
            ids = self._tokenise("\n" + text)
            if ids[: len(anchor)] == anchor:
                return ids[len(anchor) :]
        return self._tokenise(text)

    @cached_property
    def _anchor(self) -> list[int]:
        """SentencePiece puts a space before any text. A line break in front can take it instead."""
        adds_space = self.tokenizer.decode(self._tokenise("a") * 2) == "a a"
        return self._tokenise("\n") if adds_space else []

    def _tokenise(self, text: str, special: bool = False) -> list[int]:
        if len(text) > _LONGEST_TOKEN * self.context:
            raise ValueError(
                f"{len(text):,} characters are past the model's context of {self.context:,} tokens"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text holds {text[error.start]!a}, half a character") from None
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)


def token_ids(given: Any) -> list[int] | None:
    """`given` as a list of ids, or None if it is something else."""
    items = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(items, list | tuple) or (items and isinstance(items[0], Mapping)):
        return None
    if not all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, items))):
        raise ValueError(f"{reprlib.repr(given)} is not text, a list of messages or token ids")
    return list(items)


def _marked(role: str) -> Message:
    return {"role": role, "content": _MARK}
