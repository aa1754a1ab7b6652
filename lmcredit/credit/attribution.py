"""What `explain` found: each token's advantage with its error, their sums, and their page."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lmcredit.credit.page import TITLE, Page, bare_rows, require_room
from lmcredit.credit.page.content import STANDS_OUT, Alternative, Content, Figure, Passage, Token
from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks

# A full stop ends a sentence only before white space, so "3.5" stays whole.
_BOUNDARIES = {
    "sentence": re.compile(r"[.!?][\"'”’)]*(?=\s)|[。！？]|\n+"),
    "line": re.compile(r"\n+"),
}


class Trail(NamedTuple):
    """One row's actions, in order. Its n actions lie between n + 1 values."""

    values: np.ndarray
    variances: np.ndarray
    links: np.ndarray  # as in `smoothing.Posterior`
    errors: np.ndarray  # of the advantages
    turns: np.ndarray
    alternatives: dict[int, list[Alternative]]  # for the actions that stand out

    def total(self, start: int, end: int) -> Figure:
        """The sum of the advantages of actions[start:end], which is V[end] − V[start]."""
        shared = self.variances[start] * self.links[start:end].prod()
        variance = max(self.variances[start] + self.variances[end] - 2 * shared, 0)
        error = self.errors[start] if end == start + 1 else variance**0.5
        return Figure(float(self.values[end] - self.values[start]), float(error))

    def with_last_two_joined(self) -> "Trail":
        last = len(self.errors) - 2
        if last < 0:
            return self
        return Trail(
            np.delete(self.values, -2),
            np.delete(self.variances, -2),
            np.append(self.links[:last], self.links[last:].prod()),
            np.append(self.errors[:last], self.total(last, last + 2).error or 0),
            self.turns[:-1],
            self.alternatives,
        )

    def value(self, place: int) -> Figure:
        return Figure(float(self.values[place]), float(self.variances[place]) ** 0.5)


class Sums(NamedTuple):
    advantages: Tensor  # [B, S]; 0 past a row's last segment
    errors: Tensor  # [B, S]
    segments: Tensor  # [B, T], the column of each action; -1 elsewhere
    texts: list[list[str]]


@dataclass(frozen=True, eq=False)
class Credit:
    """A token's advantage is the expected score after it, less the one before it.

    The tensors are 0 outside `mask`, which leaves out the rows that were dropped or had no score.
    """

    episodes: Episodes = field(repr=False)
    advantages: Tensor  # [B, T]
    errors: Tensor  # [B, T], standard errors
    values: Tensor  # [B, T], before each token
    mask: Tensor  # [B, T]
    scores: Tensor  # [B], NaN where a row was left out; for a random reward, its estimated mean
    sampled_tokens: Tensor  # [B]
    note: str
    trails: Sequence[Trail] = field(repr=False)

    @property
    def stands_out(self) -> Tensor:
        """`[B, T]`: where the advantage is more than two standard errors from 0."""
        return self.advantages.abs() > STANDS_OUT * self.errors

    def __len__(self) -> int:
        return len(self.episodes)

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> Self:
        chosen = torch.arange(len(self), device=self.mask.device)[rows].reshape(-1)
        picked: dict[str, Any] = {
            name: x[chosen] for name, x in vars(self).items() if isinstance(x, Tensor | Episodes)
        }
        return dataclasses.replace(
            self, **picked, trails=[self.trails[row] for row in chosen.tolist()]
        )

    def alternatives(self, row: int, position: int) -> list[Alternative]:
        """What the forks wrote most often in place of a token that stands out, and how it ended."""
        action = int(self.mask[row, :position].sum())
        return self.trails[row].alternatives.get(action, []) if self.mask[row, position] else []

    def sums(self, by: str | Tensor = "sentence") -> Sums:
        """Advantages summed by "sentence", "line" or "turn", or over runs of one id in `[B, T]`.

        Neighbours' errors largely cancel, so a sum is often surer than any of its tokens.
        """
        if isinstance(by, Tensor):
            checks.check_like("credit.mask", self.mask, by=by)
        else:
            checks.check_choice("by", by, (*_BOUNDARIES, "turn"))
        rows = [
            list(self._passages(row, pieces, by)) for row, pieces in enumerate(self.episodes.tokens)
        ]
        table = torch.zeros(len(self), max(map(len, rows), default=0), 2, device="cpu")
        for row, passages in enumerate(rows):
            table[row, : len(passages)] = table.new_tensor([p.advantage for _, p in passages]).view(
                -1, 2
            )
        columns = [
            n for passages in rows for n, (size, _) in enumerate(passages) for _ in range(size)
        ]
        segments = torch.full_like(self.episodes.token_ids, -1)
        segments[self.mask] = segments.new_tensor(columns)
        advantages, errors = table.to(self.advantages).unbind(2)
        return Sums(
            advantages, errors, segments, [[p.text for _, p in passages] for passages in rows]
        )

    def records(self) -> list[dict[str, Any]]:
        """One plain dict a row, for JSON or a data frame. Its lists have one entry a token."""
        episodes, names = self.episodes, ("mask", "advantages", "errors", "values")
        rows = zip(episodes.prompts, episodes.tokens, self.scores.tolist(), strict=True)
        return [
            {
                "version": 1,
                "prompt": prompt,
                "score": None if math.isnan(score) else score,
                "tokens": tokens,
            }
            | {name: getattr(self, name)[row, : len(tokens)].tolist() for name in names}
            for row, (prompt, tokens, score) in enumerate(rows)
        ]

    def page(self, *, title: str = TITLE, note: str = "") -> Page:
        """The text with its value along it, and in colour what stands out from its error."""
        require_room(self.episodes)
        rows = bare_rows(self.episodes, self.scores)
        for number, pieces in enumerate(self.episodes.tokens):
            trail, tokens = self.trails[number], [Token(piece, None) for piece in pieces]
            for action, place in enumerate(self.mask[number].nonzero()[:, 0].tolist()):
                figures = (
                    trail.total(action, action + 1),
                    trail.value(action),
                    trail.value(action + 1),
                )
                tokens[place] = Token(pieces[place], *figures, trail.alternatives.get(action, ()))
            passages = [
                p
                for _, p in self._passages(
                    number, pieces, "turn" if trail.turns.any() else "sentence"
                )
            ]
            passages = [p for p in passages if p.advantage.stands_out and len(passages) > 1]
            passages.sort(key=lambda passage: -abs(passage.advantage.number))
            rows[number] = rows[number]._replace(
                lines={"reply": tokens}, verdict=_verdict(trail, tokens), passages=passages
            )
        return Page(Content(title, f"{note} {self.note}".strip(), rows))

    def _repr_html_(self) -> str:
        more = f"The first 50 of {len(self):,} episodes." * (len(self) > 50)
        return self[:50].page(note=more)._repr_html_()

    def _passages(
        self, row: int, pieces: list[str], by: str | Tensor
    ) -> Iterator[tuple[int, Passage]]:
        """(how many actions, their text and sum) for each of a row's segments."""
        trail = self.trails[row]
        written = [pieces[place] for place in self.mask[row].nonzero()[:, 0].tolist()]
        ids = by[row, self.mask[row]].cpu().numpy() if isinstance(by, Tensor) else trail.turns
        starts = {0, *(np.flatnonzero(ids[1:] != ids[:-1]) + 1).tolist(), len(written)}
        if isinstance(by, str) and by in _BOUNDARIES:
            ends = [match.end() for match in _BOUNDARIES[by].finditer("".join(written))]
            after = np.searchsorted(np.cumsum([len(piece) for piece in written]), ends) + 1
            starts.update(after.tolist())
        for start, end in itertools.pairwise(sorted(starts)):
            yield end - start, Passage("".join(written[start:end]), trail.total(start, end))


def _verdict(trail: Trail, tokens: Sequence[Token]) -> str:
    if not len(trail.errors):
        return "Left out: it has no score, or the policy wrote nothing."
    start, count = f"The expected score began at {trail.value(0)}.", sum(t.matters for t in tokens)
    if count:
        return f"{start} {'One token stands' if count == 1 else f'{count} tokens stand'} out."
    reach = (np.abs(np.diff(trail.values)) + STANDS_OUT * trail.errors).max()
    return (
        f"{start} No token stands out from its error; one worth up to {reach:.2g} could be hidden."
    )
