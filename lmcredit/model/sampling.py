"""The sampling loop.

Texts with the same prefix share one row of the model until they part. A text that is over leaves
the batch, and one that is waiting joins it, unless that would cost more in padding than it saves.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from lmcredit.backends.layout import result_dtype, widest_float
from lmcredit.episodes.record import Episodes
from lmcredit.model import Ids
from lmcredit.model.batching import pass_cost, trunks, unpack
from lmcredit.model.decoding import Decoder
from lmcredit.model.drawing import choose, choose_other, require_numbers
from lmcredit.model.forking import Fork, Rule
from lmcredit.model.heads import split_values
from lmcredit.model.rolling import Room, Stem

_TOKENS_A_ROW = 128  # the cache holds `batch_size` times this many tokens
_RECORDED_TOKENS = 8192  # at a time
Child = tuple[int | Stem, int]  # a row of the decoder or a stem, and the token that follows it


@dataclass(slots=True)
class Draft:
    """A fork while it is being written."""

    number: int
    fork: Fork
    child: Child  # what the model must read next
    length: int  # of the whole text
    tokens: list[int] = field(default_factory=list)
    # (unfiltered, as drawn) for each token; neither holds for one that was drawn under an exclusion
    logprobs: list[tuple[float, float]] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)  # before each token, and after a cut
    truncated: bool = True

    @property
    def left(self) -> int:
        return self.fork.limit - len(self.tokens)


def write(
    decoder: Decoder,
    forks: Sequence[Fork],
    rule: Rule,
    generator: torch.Generator | None,
    batch_size: int,
) -> Iterator[Draft]:
    """Each fork as soon as it is over.

    Each has random numbers of its own, whatever the batching, unless it is of a family.
    """
    firsts = list(accumulate((fork.limit for fork in forks), initial=0))
    uniforms = torch.rand(firsts[-1], dtype=torch.float64, generator=generator, device="cpu")
    uniforms = uniforms.to(widest_float(decoder.device)).to(decoder.device)
    stratified = any(fork.family is not None for fork in forks)
    queue = _Queue(decoder, forks, batch_size)
    live: list[Draft] = []
    while live := queue.fill(live):
        children = _seat(list(dict.fromkeys(draft.child for draft in live)))
        steps = math.inf if queue.waiting else 1 + max(draft.left for draft in live)
        parents, last_tokens = zip(*children, strict=True)
        decoder.advance(parents, last_tokens, Room(len(live), steps))
        seats = {child: seat for seat, child in enumerate(children)}
        if decoder.layers:
            states = decoder.states.unbind()
            for draft in live:
                draft.states.append(states[seats[draft.child]])
            yield from (draft for draft in live if not draft.left)
            if not (live := [draft for draft in live if draft.left]):
                continue

        places = [(seats[draft.child], firsts[draft.number] + len(draft.tokens)) for draft in live]
        sources, numbers = torch.tensor(places, device=decoder.device).T
        own = _stratify(uniforms[numbers], live) if stratified else uniforms[numbers]
        drawn = _draw(decoder.logits, sources, own, live, rule)
        writing, live = live, []
        for draft, (seat, _), token, logprob, real in zip(writing, places, *drawn, strict=True):
            draft.tokens.append(token)
            draft.logprobs.append((logprob, real))
            draft.child, draft.length = (seat, token), draft.length + 1
            draft.truncated = not rule.ends(draft.fork.written, draft.tokens)
            if draft.truncated and (draft.left or decoder.layers):  # a critic reads the last too
                live.append(draft)
            else:
                yield draft


def recorded(
    drafts: Iterable[Draft], decoder: Decoder, tokenizer: Any, head: nn.Module | None
) -> Episodes:
    """The drafts as episodes, in their forks' order. States are held only until they are valued."""

    def record(chunk: list[Draft]) -> Episodes:
        contexts, tokens = [d.fork.context for d in chunk], [d.tokens for d in chunk]
        cut = [draft.truncated for draft in chunk]
        part = Episodes.from_ids(contexts, tokens, tokenizer, truncated=cut).to(decoder.device)
        pairs = [pair for draft in chunk for pair in draft.logprobs]
        both = unpack(torch.tensor(pairs, dtype=result_dtype(decoder.logits)), part.mask)
        part = replace(part, logprobs=both[..., 0], sampling_logprobs=both[..., 1])
        if head is None:
            return part
        places = torch.arange(part.mask.shape[1] + 1, device=decoder.device)
        states = torch.stack([state for draft in chunk for state in draft.states])
        seen = places < (part.lengths + part.truncated)[:, None]
        values, bootstrap = split_values(head(unpack(states, seen)), part)
        return replace(part, values=values, bootstrap=bootstrap)

    order, parts, chunk = [], [], []
    for draft in drafts:
        order.append(draft.number)
        chunk.append(draft)
        if len(chunk) * draft.fork.limit >= _RECORDED_TOKENS:
            parts.append(record(chunk))
            chunk = []
    parts += [record(chunk)] if chunk else []
    return Episodes.concat(parts)[torch.tensor(order).argsort()]


def _stratify(uniforms: Tensor, live: list[Draft]) -> Tensor:
    """Systematic sampling: k forks of a family that have not parted take (rank + u)/k, one u."""
    teams: dict[object, list[int]] = {}
    places = []
    for row, draft in enumerate(live):
        family = draft.fork.family
        team = [] if family is None else teams.setdefault((family, draft.child), [])
        places.append((team, len(team)))
        team.append(row)
    table = [(team[0], rank, len(team)) for team, rank in places]
    first, rank, size = torch.tensor(table, device=uniforms.device).T
    return (rank + uniforms[first]) / size


def _draw(
    logits: Tensor, sources: Tensor, uniforms: Tensor, live: list[Draft], rule: Rule
) -> tuple[list[int], list[float], list[float]]:
    settings = rule.temperature, rule.sampling
    barred = [
        (row, draft.fork.excluded)
        for row, draft in enumerate(live)
        if not draft.tokens and draft.fork.excluded is not None
    ]
    if barred:
        rows, excluded = torch.tensor(barred, device=logits.device).T
        others = choose_other(logits[sources[rows]], excluded, uniforms[rows], *settings)
    tokens, logprobs, real = choose(logits, sources, uniforms, *settings)
    require_numbers(logprobs)
    if barred:
        tokens[rows] = others
    return tokens.tolist(), logprobs.tolist(), real.tolist()


def _seat(children: list[Child]) -> list[Child]:
    """Order them so that as many as can stay in their parent's row."""
    heirs: dict[int | Stem, Child] = {
        child[0]: child
        for child in children
        if isinstance(child[0], int) and child[0] < len(children)
    }
    others = (child for child in children if heirs.get(child[0]) != child)
    return [heirs.get(row) or next(others) for row in range(len(children))]


class _Queue:
    """The forks that have not begun, shortest first: the batch's rows grow to meet the next."""

    def __init__(self, decoder: Decoder, forks: Sequence[Fork], batch_size: int) -> None:
        self.waiting, self._most_rows = len(forks), batch_size
        self._most_tokens = _TOKENS_A_ROW * batch_size
        # Reading this many cached tokens takes about half as long as a pass with no rows would.
        self._most_padding = 48 * pass_cost(decoder.device)
        self._drafts = _drafts(decoder, forks, self._most_tokens // 2)
        self._next: Draft | None = None

    def fill(self, live: list[Draft]) -> list[Draft]:
        """The batch, with those that join it now."""
        if not self.waiting:
            return live
        total, width = sum(d.length for d in live), max((d.length for d in live), default=0)
        final = max((d.length + d.left for d in live), default=0)
        while self.waiting and len(live) < self._most_rows:
            self._next = draft = self._next or next(self._drafts)
            total, width = total + draft.length, max(width, draft.length)
            final, rows = max(final, draft.length + draft.left), len(live) + 1
            # Rows far behind would stay padded to their end, and could fill a batch of their own.
            behind = (width - draft.length) * min(self.waiting, self._most_rows) // 2
            padding = max(rows * width - total, behind)
            if live and (rows * final > self._most_tokens or padding > self._most_padding):
                break
            live.append(draft)
            self._next, self.waiting = None, self.waiting - 1
        if not self.waiting:
            self._drafts = iter(())  # lets go of the stems' cache
        return live


def _drafts(decoder: Decoder, forks: Sequence[Fork], most_tokens: int) -> Iterator[Draft]:
    """The forks, ready for their prefix's last token. Stems are run a bounded wave at a time."""
    sharers: dict[Ids, list[tuple[int, int]]] = {}
    for number, fork in enumerate(forks):
        *stem, last = fork.context + fork.written
        sharers.setdefault(tuple(stem), []).append((number, last))
    waves: list[list[Ids]] = []
    held = most_tokens
    for trunk, covered in sorted(trunks(sharers).items(), key=lambda item: len(item[0])):
        held += len(trunk) + 1
        if held > most_tokens:
            waves.append([])
            held = len(trunk) + 1
        waves[-1] += covered
    for wave in waves:
        stems = decoder.stems(wave)
        for ids in sorted(wave, key=len):
            ready = stems.pop(ids)
            for number, last in sharers[ids]:
                yield Draft(number, forks[number], (ready, last), len(ids) + 1)
