"""What one line of a rollout file means."""

import hashlib
import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from lmcredit.episodes.encoding import Encoded, Encoder, Ending, token_ids
from lmcredit.episodes.keys import is_absent, option, pick_fields
from lmcredit.episodes.messages import split_chat

MAX_REWARD = 1e15  # a critic squares it in float32
_CUT = ("length", "max_tokens", "max_output_tokens", "model_length", "abort")
_STOPPED = (
    "stop",
    "eos",
    "eos_token",
    "end_turn",
    "stop_sequence",
    "tool_calls",
    "tool_use",
    "function_call",
)
_OUT_OF_TURNS = "max_turns"


class Fate(Enum):
    """What is done with a row's ending and its score, in the summary's words."""

    FINISHED = "finished"
    ENDED = "kept the score and ended there"
    BOOTSTRAPPED = "had no score, bootstrapped"
    SCORE_IGNORED = "bootstrapped, the score ignored"
    DROPPED = "dropped, with mask 0"


class Row(NamedTuple):
    line: int
    record: dict[str, Any]
    encoded: Encoded
    rewards: list[float]  # one for each turn, or one for the whole episode
    fate: Fate
    group: int

    @property
    def size(self) -> int:
        return len(self.encoded.prompt) + len(self.encoded.completion)

    @property
    def bootstrapped(self) -> bool:
        return self.fate in (Fate.BOOTSTRAPPED, Fate.SCORE_IGNORED)


@dataclass(frozen=True)
class RowReader:
    encoder: Encoder
    renamed: Mapping[str, str]
    on_truncation: str | None
    has_critic: bool

    def read(self, line: int, record: dict[str, Any]) -> Row:
        fields = pick_fields(record, self.renamed)
        ending = _ending(fields)
        encoded = self._encode(record, fields, ending)
        rewards = _rewards(fields.get("reward"), encoded.actions, ending)
        fate = self._fate(record, ending, scored=rewards[-1] is not None)
        if fate is Fate.SCORE_IGNORED:
            # A whole turn's reward was earned on the way. Any other judges text that was cut off.
            whole_turn = ending is Ending.CUT_AFTER_TURN or encoded.actions[-1:] == [False]
            if whole_turn and isinstance(fields["reward"], list):
                fate = Fate.BOOTSTRAPPED
            else:
                rewards[-1] = None
        paid = [reward or 0.0 for reward in rewards]
        if fate is Fate.DROPPED:
            encoded, paid = encoded._replace(actions=[False] * len(encoded.actions)), [0.0]
        return Row(line, record, encoded, paid, fate, _group(fields.get("group"), encoded.prompt))

    def _encode(self, record: dict[str, Any], fields: dict[str, Any], ending: Ending) -> Encoded:
        present = {key: value for key, value in record.items() if value and not is_absent(value)}
        template = dict(present.get("chat_template_kwargs", {}))
        if "tools" in present:
            template["tools"] = present["tools"]
        prompt, completion = self._sides(record, fields)
        encoded = self.encoder.encode(prompt, completion, ending, template)
        if token_ids(prompt) is not None:
            self._refuse_padding(encoded.prompt[:2], "the prompt's ids start with padding; cut it")
        if token_ids(completion) is None:
            if "mask" in fields and "mask" in self.renamed:
                raise ValueError("a mask needs the completion as token ids, and this one is text")
            return encoded
        if "mask" not in fields:
            problem = "the completion's ids end in padding; cut it, or give a mask"
            self._refuse_padding(encoded.completion[:-3:-1], problem)
            return encoded
        mask, count = fields["mask"], len(encoded.completion)
        if not isinstance(mask, list) or len(mask) != count or any(x not in (0, 1) for x in mask):
            raise ValueError(f"the mask must hold a 0 or 1 for each of the {count} completion ids")
        return encoded._replace(actions=list(map(bool, mask)))

    def _sides(self, record: dict[str, Any], fields: dict[str, Any]) -> tuple[Any, Any]:
        """(prompt, completion). Token ids come first, then the chat, and then flat text, which
        hides what a tool wrote."""
        prompt, completion = fields.get("prompt"), fields.get("completion")
        has_ids = token_ids(completion) is not None
        if "messages" in fields and not (has_ids and prompt is not None):
            # A prompt may hold worked examples from the assistant, which the policy did not write.
            chat, shown = fields["messages"], len(prompt) if isinstance(prompt, list) else 0
            starts_chat = isinstance(chat, list) and chat[:shown] == prompt
            history, replies = split_chat(chat, shown if starts_chat else 0)
            if has_ids:
                # With several turns, the ids could be those of the last one or of them all.
                prompt = history if len(replies) == 1 else None
            elif replies or prompt is None or completion is None:
                return history, replies
        if prompt is None or completion is None:
            raise self._missing("prompt" if prompt is None else "completion", record)
        return prompt, completion

    def _refuse_padding(self, outermost: list[int], problem: str) -> None:
        """One pad id alone may be a real token: it is often the start or the stop token too."""
        tokenizer = self.encoder.tokenizer
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        if outermost in ([pad, pad], [pad, tokenizer.eos_token_id]):
            raise ValueError(problem)

    def _fate(self, record: dict[str, Any], ending: Ending, scored: bool) -> Fate:
        if ending is Ending.FINISHED:
            if not scored:
                raise self._missing("reward", record)
            return Fate.FINISHED
        if self.on_truncation == "drop":
            return Fate.DROPPED
        if not scored:
            if self.has_critic:
                return Fate.BOOTSTRAPPED
            raise ValueError(
                "the row was cut off and has no reward, and this estimator has no critic to"
                " bootstrap from. Score it, pass --on-truncation drop, or use --estimator gae"
            )
        if self.on_truncation == "bootstrap":
            return Fate.SCORE_IGNORED
        if self.on_truncation == "end" or not self.has_critic:
            return Fate.ENDED
        raise ValueError(
            "the row was cut off and has a reward; that and a bootstrap would count its outcome"
            " twice. Pass --on-truncation bootstrap (the limit was only a budget: ignore the"
            " score), end (the limit is part of the task: keep it) or drop (leave the row out)"
        )

    def _missing(self, name: str, record: dict[str, Any]) -> ValueError:
        key = self.renamed.get(name, name)
        if key in record:
            cut = ', which only a cut row may have ("truncated": true)' if name == "reward" else ""
            return ValueError(f"{key!r} is null or NaN{cut}")
        keys = ", ".join(map(reprlib.repr, list(record)[:12])) or "none"
        return ValueError(
            f"the row has no {key!r} (its keys: {keys}); {option(name)} names another"
        )


def fingerprint(value: Any) -> int:
    """64 bits that stand for a value, so that rows can be compared without being kept."""
    digest = hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _group(group: Any, prompt: list[int]) -> int:
    if isinstance(group, float) and group.is_integer():
        group = int(group)
    return fingerprint(["prompt", prompt] if group is None else ["group", group])


def _ending(fields: dict[str, Any]) -> Ending:
    truncated, given = fields.get("truncated"), fields.get("finish_reason")
    if truncated not in (None, True, False):
        raise ValueError(f"truncated is {reprlib.repr(truncated)}; it must be true or false")
    if given is None:
        return Ending.CUT_IN_TURN if truncated else Ending.FINISHED
    reason = str(given.get("type") if isinstance(given, dict) else given).lower()
    if reason in _STOPPED:
        return Ending.CUT_AFTER_TURN if truncated else Ending.FINISHED
    if reason not in (*_CUT, _OUT_OF_TURNS):
        raise ValueError(
            f"finish_reason is {reprlib.repr(given)}; use 'stop' for a row that finished, and"
            f" 'length' or {_OUT_OF_TURNS!r} for one that was cut off"
        )
    if truncated is not None and not truncated:
        raise ValueError(f"truncated is false, but finish_reason is {reason!r}; remove one")
    return Ending.CUT_AFTER_TURN if reason == _OUT_OF_TURNS else Ending.CUT_IN_TURN


def _rewards(given: Any, actions: list[bool], ending: Ending) -> list[float | None]:
    """Only the last may be None, for a missing one."""
    if not isinstance(given, list):
        return [_number(given)]
    rewards = [_number(item) for item in given]
    turns = sum(now > before for before, now in zip([False, *actions], actions, strict=False))
    if ending is not Ending.FINISHED and len(rewards) == turns - 1:
        rewards.append(None)
    if len(rewards) != turns:
        raise ValueError(
            f"there are {len(given)} rewards for the policy's {turns} turn{'s' * (turns != 1)};"
            " give one number, or one for each turn"
        )
    missing = [turn for turn, reward in enumerate(rewards, 1) if reward is None]
    if missing and (missing[0] < turns or ending is Ending.FINISHED):
        raise ValueError(f"the reward of turn {missing[0]} is null or NaN; write 0 if it had none")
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
