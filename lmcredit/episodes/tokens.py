"""Text as token ids: at the start of a sequence, after other text, and as a chat grows."""

import math
import reprlib
from collections.abc import Mapping
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

_LONGEST_TOKEN = 256  # characters


class Tokenised(NamedTuple):
    text: str
    ids: list[int]


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """With the tokenizer's special tokens, but no second start token if the text has its own."""
    ids = tokenizer.encode(text, verbose=False)
    doubled = len(ids) > 1 and ids[0] == ids[1] and tokenizer.encode("")[:1] == ids[:1]
    return ids[1:] if doubled else ids


def token_ids(given: Any) -> list[int] | None:
    """`given` as a list of ids, or None if it is something else."""
    items = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(items, list | tuple) or (items and isinstance(items[0], Mapping)):
        return None
    if not all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, items))):
        raise ValueError(f"{reprlib.repr(given)} is not text, a list of messages or token ids")
    return list(items)


class Tokens:
    """`context` only lets text that could never fit be refused before it is tokenised."""

    def __init__(self, tokenizer: Any, context: float = math.inf) -> None:
        self.tokenizer, self.context = tokenizer, context

    @cached_property
    def markers(self) -> dict[int, str]:
        """The added tokens. No other token reaches across one."""
        added = self.tokenizer.get_added_vocab()
        return {token: text for text, token in added.items() if text.strip()}

    def opening(self, text: str) -> list[int]:
        """Plain text that starts a sequence."""
        return encode_text(self.tokenizer, self._checked(text))

    def exact(self, text: str) -> list[int]:
        """Text that brings its own special tokens, as a chat template's does."""
        return self.tokenizer.encode(self._checked(text), add_special_tokens=False, verbose=False)

    def continuation(self, text: str) -> list[int]:
        """Text that follows other text."""
        if anchor := self._anchor:
            ids = self.exact("\n" + text)
            if ids[: len(anchor)] == anchor:
                return ids[len(anchor) :]
        return self.exact(text)

    def grown(self, old: Tokenised, text: str) -> Tokenised:
        """`exact(text)`. Where it extends `old`, only what follows the last marker is tokenised."""
        at = next((at for at in reversed(range(len(old.ids))) if old.ids[at] in self.markers), 0)
        start = old.text.rfind(self.markers[old.ids[at]]) if at else -1
        if start > 0 and text.startswith(old.text[:start]):
            rest = self.exact(text[start:])
            if rest[:1] == [old.ids[at]]:
                return Tokenised(text, old.ids[:at] + rest)
        return Tokenised(text, self.exact(text))

    @cached_property
    def _anchor(self) -> list[int]:
        """SentencePiece puts a space before any text. A line break in front can take it instead."""
        adds_space = self.tokenizer.decode(self.exact("a") * 2) == "a a"
        return self.exact("\n") if adds_space else []

    def _checked(self, text: str) -> str:
        if len(text) > _LONGEST_TOKEN * self.context:
            raise ValueError(
                f"{len(text):,} characters are past the model's context of {self.context:,} tokens"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text holds {text[error.start]!a}, half a character") from None
        return text
