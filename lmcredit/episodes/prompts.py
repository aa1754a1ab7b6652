"""Prompts as token ids, refused before any long work if the model could not take them."""

import math
import operator
from collections.abc import Mapping, Sequence, Set
from typing import Any, TypeAlias

from lmcredit.episodes.record import Messages
from lmcredit.episodes.template import Template
from lmcredit.episodes.tokens import Tokens

Prompt: TypeAlias = str | Messages | Sequence[int]


class Encoder:
    """A tokenizer and its chat template, with what has been found out about them."""

    def __init__(self, tokenizer: Any, context: float = math.inf) -> None:
        self.tokens = Tokens(tokenizer, context)
        self._template: Template | None = None

    def template(self, options: Mapping[str, Any]) -> Template:
        if self._template is None or self._template.options != options:
            self._template = Template(self.tokens, options)
        return self._template

    def prompt(self, prompt: Any, options: Mapping[str, Any]) -> list[int]:
        """Text is taken as it is, messages go through the chat template, and ids are kept."""
        if isinstance(prompt, str):
            return self.tokens.opening(prompt)
        if not is_chat(prompt):
            return [operator.index(token) for token in prompt]
        template = self.template(options)
        return self.tokens.exact(template.render(template.prepare_all(prompt)))


def encode_prompts(
    tokenizer: Any, prompts: Prompt | Sequence[Prompt], tools: Sequence[Any] | None = None
) -> list[list[int]]:
    encoder, encoded = Encoder(tokenizer), []
    for number, prompt in enumerate(listed(prompts)):
        if not hasattr(prompt, "__len__") or isinstance(prompt, Mapping | bytes):
            raise TypeError(
                f"prompt {number} is a {type(prompt).__name__}; give text, a list of messages, or"
                " token ids"
            )
        encoded.append(encoder.prompt(prompt, {"tools": tools}) if len(prompt) else [])
        if not encoded[-1]:
            raise ValueError(f"prompt {number} is empty; the model needs a token to start from")
    return encoded


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Mapping) or isinstance(next(iter(prompt), None), Mapping)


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


def render(
    tokenizer: Any, messages: Messages, add_generation_prompt: bool = True, **options: Any
) -> str:
    """The chat template's text, by default up to where the assistant starts to write."""
    template = Template(Tokens(tokenizer), options)
    return template.render(template.prepare_all(messages), add_generation_prompt)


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
