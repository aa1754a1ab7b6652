"""A page in a terminal, through rich."""

from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from lmcredit.credit.page.content import (
    STANDS_OUT,
    Content,
    Row,
    Token,
    deciding,
    runs,
    shortened,
    visible,
)

_UP, _DOWN = (86, 170, 255), (255, 140, 70)  # blue and orange survive colour blindness


def renderables(content: Content) -> Iterator[Text | Table]:
    scale = content.scale
    key = f"Blue is above 0, orange below; full colour is ±{scale:.2g}."
    if content.has_errors:
        key += f" Only what is {STANDS_OUT} standard errors from 0 is coloured."
    yield Text(_line(content.title), style="bold")
    yield Text(f"{_line(content.note)} {key}".lstrip())
    for row in content.rows:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", no_wrap=True)
        tags = [(f"  [{tag}]", "bold") for tag in row.tags]
        table.add_row("prompt", Text.assemble(shortened(row.prompt, 400), *tags))
        for label, tokens in row.lines.items():
            table.add_row(Text(_line(label)), Text.assemble(*_pieces(tokens, scale)))
        if row.verdict:
            table.add_row("found", Text("\n".join(_findings(row))))
        yield Text()
        yield table


def _pieces(tokens: list[Token], scale: float) -> Iterator[tuple[str, str]]:
    for written, run in runs(tokens):
        if written:
            yield from ((_line(token.text), _style(token, scale)) for token in run)
        else:
            yield shortened("".join(token.text for token in run), 200), "dim italic"


def _style(token: Token, scale: float) -> str:
    if token.advantage is None or not token.matters:
        return ""
    strength = min(abs(token.advantage.number) / scale, 1)
    full = _UP if token.advantage.number > 0 else _DOWN
    return "#000000 on #" + "".join(f"{round(255 + strength * (x - 255)):02x}" for x in full)


def _findings(row: Row) -> Iterator[str]:
    yield row.verdict
    for tokens in row.lines.values():
        for place in deciding(tokens)[:3]:
            token, lead = tokens[place], "".join(t.text for t in tokens[max(place - 4, 0) : place])
            finding = f"{token.advantage:+}  {shortened(lead, 40)}[{shortened(token.text, 30)}]"
            for other in token.alternatives[:1]:
                finding += f", where [{shortened(other.token, 30)}] scored {other.score:.2g}"
            yield finding
    for text, total in row.passages[:3]:
        yield f"{total:+}  {shortened(text, 70)}"


def _line(text: str) -> str:
    return visible(text).replace("\n", "↵")
