"""Episodes with each token coloured by its advantage: as a file, in a notebook, in a terminal."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.table import Table
from rich.text import Text
from torch import Tensor

from lmcredit.credit.page.content import Content, Figure, Row, Token
from lmcredit.credit.page.content import visible as visible
from lmcredit.credit.page.terminal import renderables
from lmcredit.credit.page.web import document, fragment
from lmcredit.episodes.record import Episodes
from lmcredit.episodes.rewards import as_scores
from lmcredit.estimators import checks

MAX_TOKENS = 2_000_000  # a browser could not open more
TITLE = "Which token earned the reward?"


@dataclass(frozen=True, repr=False)
class Page:
    """Displays itself in a notebook and with `rich.print`; `html` is a self-contained document."""

    content: Content

    @property
    def html(self) -> str:
        return document(self.content)

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        return fragment(self.content)

    def __rich_console__(self, *_: object) -> Iterator[Text | Table]:
        return renderables(self.content)


def credit_page(
    episodes: Episodes,
    advantages: Tensor | Mapping[str, Tensor],
    scores: Sequence[float | None] | Tensor | None = None,
    *,
    title: str = TITLE,
    note: str = "",
) -> Page:
    """Colour each token by its advantage `[B, T]`; a dict of them gives one labelled line each.

    All lines share one colour scale. `scores` `[B]` are shown beside the prompts, except NaN. It
    draws the numbers as they are given; `explain(...).page()` draws only what is known to be real.
    """
    named = dict(advantages) if isinstance(advantages, Mapping) else {"advantage": advantages}
    require_room(episodes, len(named))
    arguments = {f"advantages {label!r}": line for label, line in named.items()}
    checks.check_like("episodes.mask", episodes.mask, **arguments)
    checks.require_finite(episodes.mask, **arguments)
    given = torch.full([len(episodes)], math.nan) if scores is None else scores
    rows = bare_rows(episodes, as_scores(given, len(episodes), "scores"))
    for number, (row, pieces) in enumerate(zip(rows, episodes.tokens, strict=True)):
        chosen = episodes.mask[number].tolist()
        for label, line in named.items():
            row.lines[label] = [
                Token(piece, Figure(x) if action else None)
                for piece, x, action in zip(pieces, line[number].tolist(), chosen, strict=False)
            ]
    return Page(Content(title, note, rows))


def require_room(episodes: Episodes, lines: int = 1) -> None:
    if int(episodes.lengths.sum()) * lines > MAX_TOKENS:
        raise ValueError(
            f"a page holds {MAX_TOKENS:,} tokens at most; take the first 100 rows, say"
        )


def bare_rows(episodes: Episodes, scores: Tensor) -> list[Row]:
    """Each row's prompt, score and ending, with no lines yet."""
    prompts = episodes.prompts
    for row, chat in enumerate(episodes.messages or ()):
        if chat and len(chat.prompt) == 1 and isinstance(chat.prompt[0].get("content"), str):
            prompts[row] = chat.prompt[0]["content"]  # without what the template adds
    rows = zip(prompts, scores.tolist(), episodes.truncated.tolist(), strict=True)
    return [Row(text, None if math.isnan(score) else score, cut, {}) for text, score, cut in rows]
