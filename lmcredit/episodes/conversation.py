"""Text and chats as token ids, with a flag on each token that the policy wrote.

    ...<start>assistant↵   2+2<end>   ↵<start>tool↵4<end>↵<start>assistant↵   Four<end>
    prompt                 actions    the template and the tool               actions

Each turn follows the very tokens that the template gives for the messages before it. Where those
extend the turn before, as above, the row is one sequence. Otherwise it records a new context.
"""

import itertools
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from lmcredit.episodes.messages import (
    Message,
    as_messages,
    is_credited,
    is_reply,
    require_known_roles,
)
from lmcredit.episodes.prompts import Encoder
from lmcredit.episodes.record import Chat
from lmcredit.episodes.template import Template
from lmcredit.episodes.tokens import Tokenised, token_ids
from lmcredit.episodes.transcript import Transcript

MAX_TURNS = 1000  # each turn renders the chat so far


class Ending(Enum):
    FINISHED = auto()
    CUT_IN_TURN = auto()  # by a limit on tokens: the last turn has no stop token
    CUT_AFTER_TURN = auto()  # by a limit on turns


class Conversation:
    """A chat that grows by turns: `write` or `sampled` for the policy, then `hear` for the rest."""

    def __init__(self, template: Template, prompt: list[Message]) -> None:
        self._template, self._tokens = template, template.tokens
        self._messages = [template.prepare(message) for message in prompt]
        self._context = template.context(self._messages)
        self._reply, self._was_sampled = "", False
        self._latest = Tokenised(self._context, self._tokens.exact(self._context))
        self.transcript = Transcript(self._latest.ids)

    def write(self, message: Message, answerer: str, cut: bool) -> None:
        """A turn from a log, which the template spells out. `answerer` is the next role."""
        template, context = self._template, self._latest.ids
        content = message["content"].removesuffix(template.end.strip())  # some logs keep it
        message = template.prepare(message | {"content": content})
        turn = (self._messages, self._context, message)
        self._reply = template.cut_reply(*turn) if cut else template.reply(*turn, answerer)
        ids = self._tokenise(self._context + self._reply)
        merged = ids[: len(context)] != context  # with the context's last token, which was given
        ids = self._tokens.continuation(self._reply) if merged else ids[len(context) :]
        self.transcript.append(ids, is_credited(message))
        self._messages.append(message)

    def sampled(self, ids: list[int]) -> None:
        """A turn whose ids are known. They are kept, and text is derived from them."""
        self._reply, self._was_sampled = self._decode(ids), True
        content = self._reply.removesuffix(self._template.end)
        if content == self._reply and not self._decode(ids[-1:], skip_special_tokens=True):
            content = self._decode(ids[:-1])  # another of the model's stop tokens
        self.transcript.append(ids, True)
        self._messages.append(self._template.message_of(content))

    def hear(self, messages: list[Message], goes_on: bool = True) -> None:
        """What others said after a turn and, if the chat `goes_on`, the next generation prompt."""
        template, so_far = self._template, self._context + self._reply
        self._messages += map(template.prepare, messages)
        if not goes_on:  # no action follows, so no context is needed
            said = template.since_reply(self._messages, self._reply, False)
            self.transcript.append(self._tokens.continuation(said), False)
            return
        self._context = template.context(self._messages)
        if self._was_sampled and self._context.startswith(so_far):
            self.transcript.append(self._tokens.continuation(self._context[len(so_far) :]), False)
        else:
            self.transcript.show(self._tokenise(self._context), self._said)

    def _said(self) -> list[int]:
        said = self._template.since_reply(self._messages, self._reply, True)
        return self._tokens.continuation(said)

    def _tokenise(self, text: str) -> list[int]:
        self._latest = self._tokens.grown(self._latest, text)
        return self._latest.ids

    def _decode(self, ids: list[int], **options: bool) -> str:
        return self._tokens.tokenizer.decode(ids, clean_up_tokenization_spaces=False, **options)


def transcribe(
    encoder: Encoder, prompt: Any, completion: Any, ending: Ending, options: Mapping[str, Any]
) -> Transcript:
    """Each side is text, messages or token ids. `options` go to the chat template."""
    prompt_ids, ids = token_ids(prompt), token_ids(completion)
    is_plain = prompt_ids is not None or isinstance(prompt, str)
    if ids is None and not (is_plain and isinstance(completion, str)):
        if prompt_ids:
            raise ValueError("after a prompt of token ids, give the completion as ids or text")
        chat = as_messages(prompt, "user"), as_messages(completion, "assistant")
        transcript = _from_chat(encoder.template(options), *chat, ending)
        transcript.chat = Chat(*chat)
        return transcript
    transcript = Transcript(encoder.prompt(prompt, options))
    if not transcript.prompt:
        raise ValueError("the prompt is empty; the model needs a token to start from")
    transcript.append(encoder.tokens.continuation(completion) if ids is None else ids, True)
    transcript.chat = None if is_plain else Chat(as_messages(prompt, "user"))
    return transcript


def _from_chat(
    template: Template, prompt: list[Message], completion: list[Message], ending: Ending
) -> Transcript:
    require_known_roles(completion)
    messages = prompt + completion
    turns = [at for at, message in enumerate(completion, len(prompt)) if is_reply(message)]
    if not turns:
        raise ValueError('no message has the role "assistant", so the policy wrote nothing')
    if len(turns) > MAX_TURNS:
        raise ValueError(f"the chat has {len(turns):,} turns; the limit is {MAX_TURNS:,}")
    if turns[0] == 0:
        raise ValueError("the prompt is empty: no message comes before the assistant's first")
    if is_reply(messages[turns[0] - 1]):
        raise ValueError(
            "the prompt ends with an assistant message, which the completion may continue or"
            " follow. Give both as text or as token ids"
        )
    conversation = Conversation(template, messages[: turns[0]])
    for turn, following in itertools.pairwise([*turns, len(messages)]):
        heard, is_last = messages[turn + 1 : following], following == len(messages)
        cut = is_last and not heard and ending is Ending.CUT_IN_TURN
        conversation.write(messages[turn], heard[0]["role"] if heard else "user", cut)
        if heard or not is_last:  # a cut row is valued where its next action would be chosen
            conversation.hear(heard, goes_on=not is_last or ending is not Ending.FINISHED)
    return conversation.transcript
