"""Prompts as token ids, refused before any long work if the model could not take them."""

import math
import operator
from collections.abc import Mapping, Sequence, Set
from typing import Any, TypeAlias

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | Messages | Sequence[int]


def encode_prompts(
    tokenizer: Any, prompts: Prompt | Sequence[Prompt], tools: Sequence[Any] | None = None
) -> list[list[int]]:
    """Text is taken as it is, messages go through the chat template, and ids are kept."""
    return [_encode(tokenizer, prompt, at, tools) for at, prompt in enumerate(listed(prompts))]


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """With the tokenizer's special tokens, but no second start token if the text has its own."""
    ids = tokenizer.encode(text, verbose=False)
    doubled = len(ids) > 1 and ids[0] == ids[1] and tokenizer.encode("")[:1] == ids[:1]
    return ids[1:] if doubled else ids


def listed(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    """A list of prompts, also where the caller gave just one."""
    if isinstance(prompts, Mapping | bytes | Set):
        raise TypeError(
            f"prompts is a {type(prompts).__name__}; give a list of texts, of message lists or of"
            " unpadded token ids"
        )
    given: Any = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    items = [given] if isinstance(given, str) else list(given)
    if not items:
        raise ValueError("prompts is empty; give at least one")
    return [items] if isinstance(items[0], Mapping | int) else items


def _encode(tokenizer: Any, prompt: Any, number: int, tools: Any) -> list[int]:
    if not hasattr(prompt, "__len__") or isinstance(prompt, Mapping | bytes):
        kind = type(prompt).__name__
        raise TypeError(f"prompt {number} is a {kind}; give text, a list of messages, or token ids")
    if len(prompt) == 0:
        ids = []
    elif isinstance(prompt, str):
        ids = encode_text(tokenizer, prompt)
    elif isinstance(prompt[0], Mapping):
        text = render(tokenizer, prompt, tools=tools)
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    else:
        ids = [operator.index(token) for token in prompt]
    if not ids:
        raise ValueError(f"prompt {number} is empty; the model needs a token to start from")
    return ids


def render(tokenizer: Any, messages: Messages, **options: Any) -> str:
    """The chat template's text, up to where the assistant starts to write."""
    if not tokenizer.chat_template:
        raise ValueError("this tokenizer has no chat template; give plain text, not messages")
    options = {"add_generation_prompt": True, **options}
    return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)


def context_length(config: Any) -> float:
    """How many tokens the model can take; inf if it states no limit."""
    config = config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this it rescales every position, which would change the log-probs of earlier tokens.
        return rope["original_max_position_embeddings"]
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", 0)
    return limit if limit > 0 else math.inf


def require_fit(
    sequences: Sequence[Sequence[int]], more: int, context: float, vocabulary: int, name: str
) -> None:
    """Each sequence holds known ids, and has room for `more` tokens."""
    for number, ids in enumerate(sequences):
        if len(ids) + more > context:
            budget = f" and max_new_tokens is {more}" if more else ""
            raise ValueError(
                f"{name} {number} has {len(ids)} tokens{budget},"
                f" past the model's context of {context}"
            )
        if min(ids) < 0 or max(ids) >= vocabulary:
            token = min(ids) if min(ids) < 0 else max(ids)
            raise ValueError(
                f"{name} {number} holds the id {token}, outside the model's {vocabulary} tokens"
            )
