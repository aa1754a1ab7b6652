"""What a sampler is asked for and what it gives: continuations of partly written texts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lmcredit.episodes.record import Sampling
from lmcredit.estimators import checks


class Fork(NamedTuple):
    """Continue `context + written` by at most `limit` tokens, the first not `excluded`."""

    context: list[int]
    written: list[int]  # the completion so far; a stop string may begin in it
    limit: int
    excluded: int | None = None
    family: int | None = None  # equal forks that will be averaged, and so may be stratified


class Continuations(NamedTuple):
    completions: list[list[int]]  # the new tokens only
    truncated: list[bool]


class Odds(NamedTuple):
    """p is the chance that a token was drawn with, after any filter; 1 where there is no action."""

    taken: Tensor  # [B, T], log p
    other: Tensor  # [B, T], log(1 − p); −inf where there was no alternative


class Rule(NamedTuple):
    """How tokens are drawn, and when a text is over. `sampling` lists every stop token."""

    temperature: float
    sampling: Sampling
    tokenizer: Any

    def ends(self, written: Sequence[int], new: Sequence[int]) -> bool:
        """Whether the last of the `new` tokens is a stop token, or completes a stop string."""
        if new[-1] in self.sampling.stop_token_ids:
            return True
        if not self.sampling.stop:
            return False
        # A token is at least a byte. One more goes first, since decoding may strip its space.
        reach = 1 + max(len(stop.encode()) for stop in self.sampling.stop)
        tail = [*written[-reach:], *new[-reach:]][-reach:]
        text = self.tokenizer.decode(tail, clean_up_tokenization_spaces=False)
        return any(stop in text for stop in self.sampling.stop)


def require_forks_fit(forks: Sequence[Fork], context_length: float, vocabulary: int) -> None:
    for number, (context, written, limit, excluded, _) in enumerate(forks):
        checks.check_count("a fork's limit", limit)
        ids = context + written
        if not ids or len(ids) + limit > context_length:
            raise ValueError(
                f"fork {number} has {len(ids)} tokens and may add {limit}; it needs at least one,"
                f" and the model's context is {context_length}"
            )
        if not 0 <= min(*ids, excluded or 0) <= max(*ids, excluded or 0) < vocabulary:
            raise ValueError(f"fork {number} holds an id outside the model's {vocabulary} tokens")
