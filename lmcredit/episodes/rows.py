"""What the rows of a rollout file mean: one episode each, or one step of an episode each."""

import hashlib
import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lmcredit.episodes.conversation import Ending, transcribe
from lmcredit.episodes.files import Record
from lmcredit.episodes.keys import is_absent, missing, option
from lmcredit.episodes.messages import as_messages, is_reply, since_last_reply, split_chat
from lmcredit.episodes.prompts import Encoder
from lmcredit.episodes.record import Chat
from lmcredit.episodes.tokens import token_ids
from lmcredit.episodes.transcript import Transcript

MAX_REWARD = 1e15  # a critic squares it in float32
_REASONS = {
    Ending.FINISHED: "stop eos eos_token end_turn stop_sequence completed"
    " tool_calls tool_use function_call",
    Ending.CUT_IN_TURN: "length max_tokens max_output_tokens model_length"
    " model_context_window_exceeded pause_turn repetition"
    " abort aborted cancelled timeout error insufficient_system_resource malformed_function_call"
    " content_filter refusal safety recitation blocklist prohibited_content spii",
    Ending.CUT_AFTER_TURN: "max_turns",
}
_ENDINGS = {reason: ending for ending, reasons in _REASONS.items() for reason in reasons.split()}


class Row(NamedTuple):
    place: str  # "line 3"
    record: Record
    fields: Record  # from `pick_fields`


@dataclass
class Rollout:
    """One episode."""

    transcript: Transcript
    spans: dict[int, range] = field(default_factory=dict)  # where each row's tokens lie, by step
    earned: dict[int, float] = field(default_factory=dict)  # on the way, by position
    score: float = math.nan  # for the outcome; NaN if there is none
    cut: str | None = None  # why the episode did not finish
    group: Any = None  # as the rows name it


@dataclass(frozen=True)
class RowReader:
    encoder: Encoder
    renamed: Mapping[str, str]

    def add(self, rollout: Rollout | None, number: int, row: Row) -> Rollout:
        """The episode with this row as its next step; without one, the row starts it."""
        ending, reason = _ending(row.fields)
        step = self._transcribe(row, ending, is_first=rollout is None)
        *on_the_way, last = _rewards(row.fields.get("reward"), len(step.turns), ending)
        by_turn = isinstance(row.fields.get("reward"), list) or rollout is not None
        if rollout is None:
            rollout, span = Rollout(step), range(len(step.ids))
        else:
            _earn_score(rollout)
            span = rollout.transcript.join(step)
            rollout.transcript.chat = _joined(rollout.transcript.chat, step.chat)
        for turn, reward in zip(step.turns, on_the_way, strict=False):
            rollout.earned[span[turn[-1]]] = reward or 0.0
        rollout.spans[number], rollout.cut = span, reason
        rollout.score = math.nan if last is None else last
        if last is None and ending is Ending.FINISHED and rollout.earned:
            rollout.score = 0.0  # an earlier step holds the reward
        # A whole turn's reward was earned on the way. Any other judges text that was cut off.
        is_whole = ending is not Ending.CUT_IN_TURN or step.actions[-1:] == [False]
        if by_turn and is_whole:
            _earn_score(rollout)
        group = row.fields.get("group", rollout.group)
        if rollout.group not in (None, group):
            raise ValueError(
                f"the group is {reprlib.repr(group)}, but an earlier step of this trajectory has"
                f" {reprlib.repr(rollout.group)}; {option('group')} names another key"
            )
        rollout.group = group
        return rollout

    def _transcribe(self, row: Row, ending: Ending, is_first: bool) -> Transcript:
        fields = row.fields
        tools = {"tools": fields["tools"]} if fields.get("tools") else {}
        prompt, completion = self._sides(row, ending, is_first)
        prompt = _with_system(prompt, fields["system"]) if fields.get("system") else prompt
        options = dict(fields.get("template") or {}) | tools
        step = transcribe(self.encoder, prompt, completion, ending, options)
        if token_ids(prompt) is not None:
            self._refuse_padding(step.prompt[:2], "the prompt's ids start with padding; cut it")
        if token_ids(completion) is None:
            if any(mask != step.actions for mask in fields.get("mask", ())):
                raise ValueError("a mask needs the completion as token ids, and this one is text")
            return step
        if "mask" in fields:
            step = self._masked(step, fields["mask"], ending)
        else:
            problem = "the completion's ids end in padding; cut it, or give a mask"
            self._refuse_padding(step.ids[:-3:-1], problem)
        logprobs = fields.get("logprobs")
        if isinstance(logprobs, list) and len(logprobs) == len(step.ids):
            given = [x for x, chosen in zip(logprobs, step.actions, strict=True) if chosen]
            if all(isinstance(x, int | float) and math.isfinite(x) for x in given):
                step.set_logprobs(given)
        return step

    def _sides(self, row: Row, ending: Ending, is_first: bool) -> tuple[Any, Any]:
        """(prompt, completion). Token ids come first, then the chat, and then flat text, which
        hides what a tool wrote."""
        prompt, completion = row.fields.get("prompt"), row.fields.get("completion")
        has_ids = token_ids(completion) is not None and completion != []
        if "messages" in row.fields and not (has_ids and prompt is not None):
            chat = row.fields["messages"]
            history, replies = split_chat(chat, _shown(chat, prompt, is_first))
            if has_ids:
                # With several turns, the ids could be those of the last one or of them all.
                prompt = history if len(replies) == 1 else None
            elif replies or prompt is None or completion is None:
                prompt, completion = history, replies or None
        if completion is None and ending is not Ending.FINISHED:
            completion = []  # the server failed before the first token
        if prompt is None or completion is None:
            if prompt is not None and "messages" in row.fields:
                raise ValueError('no message has the role "assistant", so the policy wrote nothing')
            raise missing("prompt" if prompt is None else "completion", row.record, self.renamed)
        return prompt, completion

    def _masked(self, step: Transcript, masks: list[Any], ending: Ending) -> Transcript:
        count = len(step.ids)
        for mask in masks:
            if (
                not isinstance(mask, list)
                or len(mask) != count
                or mask.count(0) + mask.count(1) < count
            ):
                raise ValueError(
                    f"the mask must hold a 0 or 1 for each of the {count} completion ids"
                )
        masked = Transcript(step.prompt, chat=step.chat)
        masked.append(step.ids, [all(flags) for flags in zip(*masks, strict=True)])
        while count and not masked.actions[count - 1] and step.ids[count - 1] == self._pad:
            count -= 1
        if count < len(step.ids) and ending is Ending.CUT_IN_TURN:  # a bootstrap sees no padding
            masked.contexts[len(step.ids)] = step.prompt + step.ids[:count]
        return masked

    @property
    def _pad(self) -> int | None:
        tokenizer = self.encoder.tokens.tokenizer
        return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def _refuse_padding(self, outermost: list[int], problem: str) -> None:
        """One pad id alone may be a real token: it is often the start or the stop token too."""
        stop = self.encoder.tokens.tokenizer.eos_token_id
        if outermost in ([self._pad] * 2, [self._pad, stop]):
            raise ValueError(problem)


def fingerprint(value: Any) -> int:
    """64 bits that stand for a value, so that rows can be compared without being kept."""
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    text = json.dumps(whole, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _shown(chat: Any, prompt: Any, is_first: bool) -> int:
    """How many of the chat's messages the policy did not write in this row, at least."""
    if not isinstance(chat, list):
        return 0
    if isinstance(prompt, list) and prompt and chat[: len(prompt)] == prompt:
        return len(prompt)  # it may hold worked examples from the assistant
    # A later step repeats the turns of the earlier ones.
    return 0 if is_first else max(since_last_reply(chat) - 1, 0)


def _with_system(prompt: Any, system: Any) -> Any:
    if isinstance(prompt, str):
        raise ValueError(
            'the row has a "system" and a prompt of plain text, which gets no chat template. Give'
            f" the prompt as messages, or pass {option('system')}= to leave that key out"
        )
    if token_ids(prompt):
        return prompt
    opening = as_messages({"role": "system", "content": system}, "system")
    messages = as_messages(prompt, "user")
    return messages if messages[:1] == opening else opening + messages


def _joined(chat: Chat | None, step: Chat | None) -> Chat | None:
    if chat is None or step is None or chat.completion is None or step.completion is None:
        return None
    heard = step.prompt[since_last_reply(step.prompt) :] if is_reply(chat.completion[-1]) else []
    return Chat(chat.prompt, [*chat.completion, *heard, *step.completion])


def _earn_score(rollout: Rollout) -> None:
    """Count the score so far as earned by the last action so far."""
    if rollout.transcript.turns and not math.isnan(rollout.score):
        last = rollout.transcript.turns[-1][-1]
        rollout.earned[last], rollout.score = rollout.earned.get(last, 0.0) + rollout.score, 0.0


def _ending(fields: Record) -> tuple[Ending, str | None]:
    """How the row ended and, if it was cut off, the reason that it gives."""
    truncated, given = fields.get("truncated"), fields.get("finish_reason")
    if truncated not in (None, True, False):
        raise ValueError(f"truncated is {reprlib.repr(truncated)}; it must be true or false")
    if given is None:
        return (Ending.CUT_IN_TURN, "truncated") if truncated else (Ending.FINISHED, None)
    reason = str(given.get("type") if isinstance(given, dict) else given).lower()
    if reason not in _ENDINGS:
        raise ValueError(
            f"finish_reason is {reprlib.repr(given)}; use 'stop' for a row that finished, and"
            " 'length' or 'max_turns' for one that was cut off"
        )
    if _ENDINGS[reason] is Ending.FINISHED:
        return (Ending.CUT_AFTER_TURN, "truncated") if truncated else (Ending.FINISHED, None)
    if truncated is not None and not truncated:
        raise ValueError(f"truncated is false, but finish_reason is {reason!r}; remove one")
    return _ENDINGS[reason], reason


def _rewards(given: Any, turns: int, ending: Ending) -> list[float | None]:
    """One for the row, or one for each turn. Only the last may be None, for a missing one."""
    if not isinstance(given, list):
        return [_number(given)]
    rewards = [_number(item) for item in given]
    if ending is not Ending.FINISHED and len(rewards) == turns - 1:
        rewards.append(None)
    if len(rewards) != turns:
        raise ValueError(
            f"there are {len(given)} rewards for the policy's {turns} turn{'s' * (turns != 1)};"
            " give one number, or one for each turn"
        )
    absent = [turn for turn, reward in enumerate(rewards, 1) if reward is None]
    if absent and (absent[0] < turns or ending is Ending.FINISHED):
        raise ValueError(f"the reward of turn {absent[0]} is null or NaN; write 0 if it had none")
    return rewards or [0.0 if ending is Ending.FINISHED else None]


def _number(given: Any) -> float | None:
    if is_absent(given):
        return None
    if not isinstance(given, int | float) or abs(given) > MAX_REWARD:
        raise ValueError(
            f"the reward {reprlib.repr(given)} must be a number, without quotes, within"
            f" ±{MAX_REWARD:g}"
        )
    return float(given)
