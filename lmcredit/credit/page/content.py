"""What a page shows, whatever it is drawn on."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

STANDS_OUT = 2  # standard errors
# Control characters and direction overrides would act, not show.
_ACTIVE = re.compile(
    "[\\x00-\\x09\\x0b-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069\\ud800-\\udfff]"
)


class Figure(NamedTuple):
    number: float
    error: float | None = None  # a standard error, if one is known

    @property
    def stands_out(self) -> bool:
        return abs(self.number) > STANDS_OUT * (self.error or 0)

    def __format__(self, sign: str) -> str:
        if self.error is None:
            return f"{self.number:{sign}.3g}"
        # As many decimals as show the error, but none that is lost beside the number.
        size = max(self.error, abs(self.number) / 50) or 0.03
        decimals = max(0, math.ceil(-math.log10(size / 1.5)))
        return f"{self.number:{sign}.{decimals}f} ± {self.error:.{decimals}f}"


class Alternative(NamedTuple):
    """A token that the model might have written instead, and what came of it."""

    token: str
    forks: int
    score: float  # the mean over those forks
    example: str  # how the most typical of them went on, this token first


class Token(NamedTuple):
    text: str
    advantage: Figure | None  # None where the policy did not choose it
    before: Figure | None = None  # the value before it
    after: Figure | None = None
    alternatives: Sequence[Alternative] = ()

    @property
    def matters(self) -> bool:
        return self.advantage is not None and self.advantage.stands_out


class Passage(NamedTuple):
    """A sentence or a turn, and the sum of its advantages."""

    text: str
    advantage: Figure


class Row(NamedTuple):
    prompt: str
    score: float | None
    truncated: bool
    lines: dict[str, list[Token]]
    verdict: str = ""
    passages: Sequence[Passage] = ()  # those that stand out

    @property
    def tags(self) -> list[str]:
        return [f"score {self.score or 0:.3g}"] * (self.score is not None) + [
            "truncated"
        ] * self.truncated


class Content(NamedTuple):
    title: str
    note: str
    rows: list[Row]

    @property
    def tokens(self) -> list[Token]:
        return [token for row in self.rows for line in row.lines.values() for token in line]

    @property
    def scale(self) -> float:
        """The advantage that gets full colour."""
        sizes = (abs(t.advantage.number) for t in self.tokens if t.advantage and t.matters)
        return max(sizes, default=0) or 1.0

    @property
    def has_errors(self) -> bool:
        return any(t.advantage and t.advantage.error is not None for t in self.tokens)


def runs(tokens: Sequence[Token]) -> list[tuple[bool, list[Token]]]:
    """(whether the policy wrote them, the tokens) for each turn and each stretch between turns."""
    grouped = itertools.groupby(tokens, lambda token: token.advantage is not None)
    return [(written, list(run)) for written, run in grouped]


def deciding(tokens: Sequence[Token]) -> list[int]:
    """The places of the tokens that stand out from a known error, the largest first."""
    sizes = {
        place: abs(token.advantage.number)
        for place, token in enumerate(tokens)
        if token.advantage and token.advantage.error is not None and token.matters
    }
    return sorted(sizes, key=sizes.__getitem__, reverse=True)


def shortened(text: str, limit: int) -> str:
    """One line of at most `limit` characters, with both of the text's ends."""
    line = visible(text).replace("\n", "↵")
    return line if len(line) <= limit else f"{line[: limit // 2]}…{line[-(limit // 2 - 1) :]}"


def visible(text: str) -> str:
    """Text that cannot act on a terminal."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)
