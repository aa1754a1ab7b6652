"""The keys that a row is read from. `--NAME-key` replaces those of one name."""

import reprlib
from collections.abc import Mapping
from typing import Any

from lmcredit.episodes.files import Record
from lmcredit.episodes.formats import with_usual_keys
from lmcredit.episodes.messages import is_reply

# The first key that a row has is used, so token ids come before text. Masks all count.
USUAL_KEYS = {
    "prompt": ("prompt_ids", "prompt_token_ids", "prompt"),
    "completion": (
        "completion_ids",
        "completion_token_ids",
        "response_ids",
        "token_ids",
        "completion",
        "response",
    ),
    "messages": ("messages",),
    "system": ("system",),
    "mask": (
        "mask",
        "action_mask",
        "completion_mask",
        "response_mask",
        "loss_mask",
        "tool_mask",
        "env_mask",
    ),
    "reward": ("reward", "score"),
    "finish_reason": ("finish_reason", "stop_reason"),
    "truncated": ("truncated", "is_truncated"),
    "group": ("group", "group_id", "example_id", "uid"),
    "trajectory": ("trajectory_id",),
    "step": ("step", "step_index"),
}
_FIXED_KEYS = {
    "tools": ("tools",),
    "template": ("chat_template_kwargs",),
    "temperature": ("temperature",),
    "logprobs": ("logprobs", "rollout_log_probs"),
}


def pick_fields(record: Record, renamed: Mapping[str, str]) -> Record:
    """The fields that a row has, under their usual names. Null and NaN count as absent."""
    try:
        row, fields = with_usual_keys(record), {}
    except (AttributeError, KeyError) as error:
        raise ValueError(f"a nested field is not laid out as its format has it: {error}") from error
    for name, keys in (USUAL_KEYS | _FIXED_KEYS).items():
        if name in renamed:
            given = [look_up(record, renamed[name])]
        else:  # a null reward says that there is none, whatever else the row holds
            given = [row[key] for key in keys if key in row][: 1 if name == "reward" else None]
        if given := [value for value in given if not is_absent(value)]:
            fields[name] = given if name == "mask" else given[0]
    if isinstance(parts := fields.get("reward"), dict):
        fields["reward"] = _only_part(parts, renamed.get("reward", "reward"))
    if "messages" in fields and "completion" in fields:
        chat = fields["messages"]
        awaits_reply = isinstance(chat, list) and chat and not is_reply(chat[-1])
        if awaits_reply and "prompt" not in fields:  # a request, and the answer to it
            fields["prompt"] = fields.pop("messages")
        elif "completion" in renamed:
            del fields["messages"]
    return fields


def look_up(record: Any, key: str, default: Any = None) -> Any:
    """The value of a key or of a dotted path, such as `info.scores.0`."""
    if isinstance(record, list):
        record = {str(at): item for at, item in enumerate(record)}
    if not isinstance(record, dict):
        return default
    first, dot, rest = key.partition(".")
    if key in record or not dot:
        return record.get(key, default)
    return look_up(record.get(first), rest, default)


def has_key(record: Record, key: str) -> bool:
    return look_up(record, key, ...) is not ...


def missing(name: str, record: Record, renamed: Mapping[str, str]) -> ValueError:
    if has_key(record, key := renamed.get(name, name)):
        cut = ', which only a cut row may have ("truncated": true)' if name == "reward" else ""
        return ValueError(f"{key!r} is null or NaN{cut}")
    keys = ", ".join(map(reprlib.repr, list(record)[:12])) or "none"
    return ValueError(f"the row has no {key!r} (its keys: {keys}); {option(name)} names another")


def is_absent(value: Any) -> bool:
    return value is None or value != value  # pandas fills a missing cell with NaN


def option(name: str) -> str:
    return f"--{name.replace('_', '-')}-key"


def _only_part(reward: Record, key: str) -> Any:
    if len(reward) != 1:
        choices = " or ".join(f"{option('reward')} {key}.{part}" for part in list(reward)[:12])
        raise ValueError(f"the reward has {len(reward)} parts; choose one: {choices}")
    return next(iter(reward.values()))
