"""Episodes with each token coloured by its advantage: as a page, in a notebook, in a terminal."""

import html
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from rich.table import Table
from rich.text import Text
from torch import Tensor

from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks

MAX_TOKENS = 2_000_000  # a browser could not open more
_UP, _DOWN = (86, 170, 255), (255, 140, 70)  # blue and orange survive colour blindness
_STYLE = """
.lmcredit{font:15px/1.7 system-ui,sans-serif;color:#1b1f24;background:#fff;max-width:62rem;
 margin:auto;padding:.5rem 1.25rem 1rem}
.lmcredit h1{font-size:1.35rem;margin:.4rem 0 0}
.lmcredit p{margin:.15rem 0;color:#57606a}
.lmcredit section{display:grid;grid-template-columns:max-content minmax(0,1fr);gap:.2rem 1rem;
 border-top:1px solid #d8dee4;margin-top:.7rem;padding-top:.6rem}
.lmcredit section>b{font-size:.8rem;line-height:1.6rem;color:#57606a;font-weight:500}
.lmcredit section>div{white-space:pre-wrap;overflow-wrap:anywhere}
.lmcredit p span[title]{color:#1b1f24;padding:.1rem .3rem}
.lmcredit .prompt{color:#57606a;max-height:12rem;overflow:auto}
.lmcredit span{border-radius:3px;padding:.1rem 0;box-shadow:1px 0 #fff}
.lmcredit span:empty{padding:.1rem .15rem}
.lmcredit span[title]:hover{outline:1px solid #1b1f24}
.lmcredit .given{color:#6e7781;font-style:italic}
.lmcredit em{font:600 .75rem system-ui,sans-serif;background:#eaeef2;border-radius:1rem;
 padding:.1rem .55rem;margin-left:.5rem;white-space:nowrap}
.lmcredit em.cut{background:#fff1b8}
"""
# Control characters and direction overrides would act, not show.
_ACTIVE = re.compile(
    "[\\x00-\\x09\\x0b-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069\\ud800-\\udfff]"
)


class _Token(NamedTuple):
    text: str
    advantage: float | None  # None where the policy did not choose it


class _Episode(NamedTuple):
    prompt: str
    score: str
    truncated: bool
    lines: dict[str, list[_Token]]


@dataclass(frozen=True, repr=False)
class Page:
    """Displays itself in a notebook and with `rich.print`; `html` is a self-contained document."""

    title: str
    note: str
    scale: float
    episodes: list[_Episode]

    @property
    def html(self) -> str:
        return (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width">'
            f"<title>{_escape(self.title)}</title>{self._repr_html_()}</html>\n"
        )

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        key = [_Token(f"{x:+.2g}", x) for x in (-self.scale, self.scale)]
        low, high = map(self._span, key)
        return (
            f'<div class="lmcredit"><style>{_STYLE}</style><h1>{_escape(self.title)}</h1>'
            f"<p>{_escape(self.note)}</p><p>Advantage runs from {low} to {high}; hover for a"
            ' token\'s number. <span class="given">Grey italics</span> were not chosen by the'
            " policy.</p>"
            f"{''.join(map(self._section, self.episodes))}</div>"
        )

    def _section(self, episode: _Episode) -> str:
        tags = f"<em>{episode.score}</em>" * bool(episode.score)
        tags += '<em class="cut">truncated</em>' * episode.truncated
        lines = "".join(
            f'<b>{_escape(label)}</b><div dir="auto">{"".join(map(self._span, tokens))}</div>'
            for label, tokens in episode.lines.items()
        )
        prompt = f'<b>prompt</b><div class="prompt">{_escape(episode.prompt)}{tags}</div>'
        return f"<section>{prompt}{lines}</section>"

    def _span(self, token: _Token) -> str:
        text = _escape(token.text).replace("\n", "↵\n")
        if token.advantage is None:
            return f'<span class="given">{text}</span>'
        colour = self._colour(token.advantage)
        return f'<span style="background:{colour}" title="{token.advantage:+.3g}">{text}</span>'

    def _colour(self, advantage: float) -> str:
        strength = min(abs(advantage) / self.scale, 1)
        full = _UP if advantage > 0 else _DOWN
        return "#" + "".join(f"{round(255 + strength * (part - 255)):02x}" for part in full)

    def __rich_console__(self, *_: object) -> Iterator[Text | Table]:
        yield Text(_line(self.title), style="bold")
        yield Text(
            f"{_line(self.note)} Blue is above 0, orange below;".lstrip()
            + f" full colour is ±{self.scale:.2g}."
        )
        for episode in self.episodes:
            table = Table.grid(padding=(0, 2))
            table.add_column(style="dim", no_wrap=True)
            tags = [(f"  [{episode.score}]" * bool(episode.score), "bold")]
            tags += [("  [truncated]" * episode.truncated, "bold yellow")]
            table.add_row("prompt", Text.assemble(_line(episode.prompt), *tags))
            for label, tokens in episode.lines.items():
                pieces = [
                    (_line(text), "dim italic" if x is None else f"#000000 on {self._colour(x)}")
                    for text, x in tokens
                ]
                table.add_row(Text(_line(label)), Text.assemble(*pieces))
            yield Text()
            yield table


def credit_page(
    episodes: Episodes,
    advantages: Tensor | Mapping[str, Tensor],
    scores: Sequence[float] | Tensor | None = None,
    *,
    title: str = "Which token earned the reward?",
    note: str = "",
) -> Page:
    """Colour each token by its advantage `[B, T]`; a dict of them gives one labelled line each.

    All lines share one colour scale. `scores` `[B]` are shown beside the prompts, except NaN.
    """
    named = dict(advantages) if isinstance(advantages, Mapping) else {"advantage": advantages}
    if int(episodes.lengths.sum()) * len(named) > MAX_TOKENS:
        raise ValueError(f"a page holds {MAX_TOKENS:,} tokens at most; pass episodes[:100], say")
    checks.check_like(
        "episodes.mask", episodes.mask, **{f"advantages {k!r}": x for k, x in named.items()}
    )
    checks.require_finite(episodes.mask, **{f"advantages {k!r}": x for k, x in named.items()})
    shown = torch.as_tensor([torch.nan] * len(episodes) if scores is None else scores).cpu()
    checks.check_per_episode("scores", shown, episodes.mask.cpu(), None)

    rows = []
    for row, (prompt, pieces) in enumerate(zip(episodes.prompts, episodes.tokens, strict=True)):
        chosen = episodes.mask[row].tolist()
        lines = {
            label: [
                _Token(piece, x if action else None)
                for piece, x, action in zip(pieces, values[row].tolist(), chosen, strict=False)
            ]
            for label, values in named.items()
        }
        score = "" if shown[row].isnan() else f"score {shown[row].item():.3g}"
        rows.append(_Episode(prompt, score, bool(episodes.truncated[row]), lines))
    sizes = (abs(t.advantage or 0) for row in rows for line in row.lines.values() for t in line)
    return Page(title, note, max(sizes, default=0) or 1.0, rows)


def visible(text: str) -> str:
    """Text that cannot act on a terminal."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def _line(text: str) -> str:
    return visible(text).replace("\n", "↵")


def _escape(text: str) -> str:
    return html.escape(visible(text))
