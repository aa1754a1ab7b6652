"""The keys that a row is read from. `--NAME-key` replaces those of one name."""

from collections.abc import Mapping
from typing import Any

# The first key that a row has is used, so token ids come before text.
USUAL_KEYS = {
    "prompt": ("prompt_ids", "prompt_token_ids", "prompt"),
    "completion": (
        "completion_ids",
        "completion_token_ids",
        "response_ids",
        "token_ids",
        "completion",
    ),
    "messages": ("messages",),
    "mask": ("mask", "action_mask", "completion_mask", "response_mask"),
    "reward": ("reward",),
    "finish_reason": ("finish_reason",),
    "truncated": ("truncated",),
    "group": ("group",),
}


def pick_fields(record: Mapping[str, Any], renamed: Mapping[str, str]) -> dict[str, Any]:
    """The fields that a row has, under their usual names. Null and NaN count as absent."""
    fields: dict[str, Any] = {}
    for name, usual in USUAL_KEYS.items():
        for key in [renamed[name]] if name in renamed else usual:
            if not is_absent(record.get(key)):
                fields.setdefault(name, record[key])
    if "messages" in fields and "completion" in fields:
        chat = fields["messages"]
        awaits_reply = isinstance(chat, list) and chat and _role(chat[-1]) != "assistant"
        if awaits_reply and "prompt" not in fields:  # a request, and the answer to it
            fields["prompt"] = fields.pop("messages")
        elif "completion" in renamed:
            del fields["messages"]
    return fields


def is_absent(value: Any) -> bool:
    return value is None or value != value  # pandas fills a missing cell with NaN


def _role(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None


def option(name: str) -> str:
    return f"--{name.replace('_', '-')}-key"
