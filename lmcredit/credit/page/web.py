"""A page as HTML: one file, with no script."""

import html
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from lmcredit.credit.page.content import (
    STANDS_OUT,
    Content,
    Figure,
    Row,
    Token,
    deciding,
    runs,
    shortened,
    visible,
)

_FOLD = 160  # characters that others may say before they are folded away


def document(content: Content) -> str:
    return (
        '<!doctype html>\n<html lang="en" style="color-scheme:light dark;'
        'background:light-dark(#fff,#12161b)"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{_escape(content.title)}</title>{fragment(content)}</html>\n"
    )


def fragment(content: Content) -> str:
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    pen = _Pen(content)
    sections = "".join(f"<section>{''.join(pen.cells(row))}</section>" for row in content.rows)
    return (
        f'<div class="lmcredit"><style>{style}</style><div class="{"sure" * content.has_errors}">'
        f"<h1>{_escape(content.title)}</h1><p>{_escape(content.note)}</p><p>{pen.key}</p>"
        f"{sections}</div></div>"
    )


class _Pen:
    """Draws every row of a page on the same scales."""

    def __init__(self, content: Content) -> None:
        self.scale = content.scale
        values = [x.number for t in content.tokens for x in (t.before, t.after) if x]
        self.low, self.high = min(values, default=0), max(values, default=0)
        up, down = (
            self._marked(Token(text, Figure(sign * self.scale)))
            for text, sign in [("raised", 1), ("lowered", -1)]
        )
        if content.has_errors:
            self.key = (
                f"Tokens that {up} or {down} the expected score by more than {STANDS_OUT} standard"
                f" errors are marked; full colour is ±{self.scale:.2g}. The line above the text is"
                f" the expected score after each token, from {self.low:.2g} at the bottom to"
                f" {self.high:.2g} at the top, in a band of {STANDS_OUT} standard errors."
            )
        else:
            self.key = (
                f"Tokens with {up} and {down} odds under these advantages; full colour is"
                f" ±{self.scale:.2g}. Hover for a token's number."
            )

    def cells(self, row: Row) -> Iterator[str]:
        tags = "".join(f"<em>{tag}</em>" for tag in row.tags)
        yield f"<b>prompt</b><div>{_given(row.prompt, tags)}</div>"
        for label, tokens in row.lines.items():
            yield from self._line(label, tokens)
        if row.verdict:
            findings = [f"<p>{_escape(row.verdict)}</p>"]
            for tokens in row.lines.values():
                findings += [
                    self._finding(tokens, place, not rank)
                    for rank, place in enumerate(deciding(tokens))
                ]
                findings += [
                    f"<div>{self._marked(Token(shortened(text, 120), total))} {total:+}</div>"
                    for text, total in row.passages
                ]
                findings.append(_every_token(tokens))
            yield f"<b>found</b><div>{''.join(findings)}</div>"

    def _line(self, label: str, tokens: Sequence[Token]) -> Iterator[str]:
        parts, turn = runs(tokens), 0
        several = sum(written for written, _ in parts) > 1
        for written, run in parts:
            if written:
                turn += 1
                name = f"{label}, turn {turn}" if several else label
                kind = "text chart" if run[0].after else "text"
                text = "".join(map(self._token, run))
                if run[0].before:  # lead in with the value that the turn starts from
                    text = f"<span{self._plotted(run[0].before)}>&emsp;</span>{text}"
                yield f'<b>{_escape(name)}</b><div class="{kind}" dir="auto">{text}</div>'
            elif (text := "".join(token.text for token in run)).strip():
                yield f"<b>given</b><div>{_given(text)}</div>"

    def _token(self, token: Token) -> str:
        plot = self._plotted(token.after) if token.after else ""
        return f'<span title="{token.advantage:+}"{plot}>{self._marked(token)}</span>'

    def _plotted(self, value: Figure) -> str:
        reach = STANDS_OUT * (value.error or 0)
        low, middle, high = (self._height(value.number + side * reach) for side in (-1, 0, 1))
        return f' style="--low:{low:.0%};--value:{middle:.0%};--high:{high:.0%}"'

    def _height(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return min(max(0.04 + 0.92 * share, 0), 1)

    def _marked(self, token: Token) -> str:
        # A charted line is tall, so there a line break only shows its sign.
        text = _escape(token.text).replace("\n", "↵" if token.after else "↵\n")
        if token.advantage is None or not token.matters:
            return text
        kind, size = "up" if token.advantage.number > 0 else "down", abs(token.advantage.number)
        return (
            f'<mark class="{kind}" style="--strength:{min(size / self.scale, 1):.0%}">{text}</mark>'
        )

    def _finding(self, tokens: Sequence[Token], place: int, unfolded: bool) -> str:
        token, lead = tokens[place], "".join(t.text for t in tokens[max(place - 5, 0) : place])
        marked = self._marked(token._replace(text=shortened(token.text, 60)))
        summary = (
            f'<span class="given">{"…" * (place > 5)}{_escape(shortened(lead, 60))}</span>'
            f'<span class="text">{marked}</span> &ensp;<b>{token.advantage:+}</b>: the expected'
            f" score went from {token.before} to {token.after}"
        )
        others = (
            (
                shortened(other.token, 30),
                other.forks,
                f"{other.score:.3g}",
                shortened(other.example, 160),
            )
            for other in token.alternatives
        )
        header = ("Had it written", "Forks", "Mean score", "For example")
        body = _table(header, others) if token.alternatives else "<p>No fork started here.</p>"
        return f"<details{' open' * unfolded}><summary>{summary}</summary>{body}</details>"


def _every_token(tokens: Sequence[Token]) -> str:
    rows = (
        (shortened(t.text, 30), f"{t.advantage:+}", f"{t.after}") for t in tokens if t.advantage
    )
    table = _table(("Token", "Advantage", "Expected score after it"), rows)
    return f'<details><summary class="given">Every token in numbers</summary>{table}</details>'


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{name}" for name in header)
    body = "".join(
        "<tr>" + "".join(f'<td dir="auto">{_escape(str(cell))}' for cell in row) for row in rows
    )
    return f"<table><tr>{head}{body}</table>"


def _given(text: str, tags: str = "") -> str:
    """Text that the policy did not write, folded if it is long."""
    text = text.strip("\n")
    whole = f'<span class="given" dir="auto">{_escape(text)}</span>'
    if len(text) <= _FOLD:
        return whole + tags
    short = f'<span class="given">{_escape(shortened(text, _FOLD // 2))}</span>'
    return f"<details><summary>{short}{tags}</summary>{whole}</details>"


def _escape(text: str) -> str:
    return html.escape(visible(text))
