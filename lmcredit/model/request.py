"""`sample`'s arguments, checked and encoded. Nothing here runs a model."""

import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

from torch import Tensor

from lmcredit.episodes.prompts import Prompt, encode_prompts, listed, require_fit
from lmcredit.episodes.record import (
    Chat,
    Columns,
    Episodes,
    Sampling,
    checked_columns,
    fresh_groups,
)
from lmcredit.estimators import checks
from lmcredit.model.forking import Fork, Rule

MAX_SAMPLED_TOKENS = 10**9  # rows × max_new_tokens in one call


class Request(NamedTuple):
    """One entry for each row to be sampled."""

    forks: list[Fork]
    rule: Rule
    groups: Tensor
    columns: Columns
    messages: list[Chat | None] | None

    @classmethod
    def checked(
        cls,
        model: Any,
        prompts: Prompt | Sequence[Prompt],
        max_new_tokens: int,
        samples_per_prompt: int,
        *,
        temperature: float,
        stop_token_ids: Iterable[int] | None,
        columns: Columns | None,
        top_p: float,
        top_k: int,
        stop: str | Iterable[str] | None,
        tools: Sequence[Any] | None,
    ) -> Self:
        """`model` has a `tokenizer`, `stop_ids`, `context_length` and `vocabulary_size`."""
        checks.check_count("max_new_tokens", max_new_tokens)
        checks.check_count("samples_per_prompt", samples_per_prompt)
        checks.check_number("temperature", temperature, low=0)
        sampling = _sampling(top_p, top_k, stop, model.stop_ids(stop_token_ids))
        if temperature == 0:
            temperature, sampling = 1.0, sampling._replace(top_k=1)

        given = listed(prompts)
        if len(given) * samples_per_prompt * max_new_tokens > MAX_SAMPLED_TOKENS:
            raise ValueError(f"one call samples {MAX_SAMPLED_TOKENS:,} tokens at most; split it up")
        encoded = encode_prompts(model.tokenizer, given, tools)
        chats = [Chat(list(p)) if isinstance(p[0], Mapping) else None for p in given]
        require_fit(encoded, max_new_tokens, model.context_length, model.vocabulary_size, "prompt")

        each = range(samples_per_prompt)
        return cls(
            [Fork(ids, [], max_new_tokens) for ids in encoded for _ in each],
            Rule(temperature, sampling, model.tokenizer),
            fresh_groups(len(given)).repeat_interleave(samples_per_prompt),
            checked_columns(columns, len(given), samples_per_prompt),
            [chat for chat in chats for _ in each] if any(chats) else None,
        )

    def labelled(self, episodes: Episodes) -> Episodes:
        """The sampled rows, with all that the request says of them."""
        return dataclasses.replace(
            episodes,
            groups=self.groups.to(episodes.mask.device),
            temperature=self.rule.temperature,
            sampling=self.rule.sampling,
            columns=self.columns,
            messages=self.messages,
        )


def end_tokens(more: Iterable[int] | int | None, vocabulary: int, *sources: object) -> set[int]:
    """The `eos_token_id`s of the sources, and `more`."""
    stops = set()
    for token in () if more is None else [more] if isinstance(more, int | Integral) else more:
        if isinstance(token, str):
            raise TypeError(f"stop token {token!r} is text; give its id, or pass it in `stop`")
        stops.add(operator.index(token))
    own: set[int] = set()
    for source in sources:
        ids = getattr(source, "eos_token_id", None)
        own.update([ids] if isinstance(ids, int) else ids or ())
    for token in stops - own:
        if not 0 <= token < vocabulary:
            raise ValueError(f"stop token {token} is outside the model's {vocabulary}")
    return stops | own


def _sampling(
    top_p: float, top_k: int, stop: str | Iterable[str] | None, stop_ids: set[int]
) -> Sampling:
    checks.check_number("top_p", top_p, 0, 1)
    checks.check_positive("top_p", top_p)
    if isinstance(top_k, bool) or not isinstance(top_k, Integral) or top_k < 0:
        raise ValueError(f"top_k is {top_k!r}; it must be a whole number, or 0 to keep every token")
    strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
    for string in strings:
        if not isinstance(string, str) or not string:
            raise ValueError(f"stop holds {string!r}; give texts, and ids in `stop_token_ids`")
    return Sampling(float(top_p), int(top_k), strings, frozenset(stop_ids))
