"""A key-value cache whose rows come and go in place."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from lmcredit.model import Ids


@dataclass(frozen=True, eq=False)
class Stem:
    """Tokens that are ready to be continued. Their keys and values begin a row of `cache`."""

    ids: Ids
    cache: DynamicCache | None = None
    row: int = 0

    @cached_property
    def addresses(self) -> np.ndarray:
        """`[layers, 4]`: where its keys and its values begin, a head's pitch, and its length."""
        layers: Any = self.cache.layers if self.cache else ()
        found = np.zeros((len(layers), 4), np.int64)
        for own, layer in zip(found, layers, strict=True):
            if layer.is_initialized:
                both = layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()
                pitch = layer.keys.nbytes // len(layer.keys)
                own[:2] = [states.data_ptr() + self.row * pitch for states in both]
                own[2:] = pitch // both[0].shape[1], min(len(self.ids), both[0].shape[2])
        return found


class Room(NamedTuple):
    """The most that a batch may yet need, so that memory for it is found once."""

    rows: int = 0
    steps: float = math.inf


class RollingCache:
    """Rows that grow a token at a time. Between steps they branch, leave and join.

    All end in one column, so the model sees an ordinary left-padded batch:

                  start     end
        row 0   · · a b c d e · · ·
        row 1   · · · · · f g · · ·

    A row's stem is copied in only once the model's own code reads the layer. A replayed layer reads
    it where it lies, so all the rows of one stem share it.
    """

    def __init__(self, config: Any) -> None:
        self.cache = DynamicCache(config=config)
        self.layers = [_InPlaceLayer(number) for number in range(len(self.cache.layers))]
        self.cache.layers = list(self.layers)
        self.shape, self.step = (0, 0), Step([], [], 0, 0)

    def seat(self, parents: Sequence[int | Stem], room: Room) -> Tensor:
        """Row i is to get one token after parents[i], a present row or a stem. Gives the mask."""
        last, joining = self.step, [row for row, p in enumerate(parents) if isinstance(p, Stem)]
        copied = all(layer.holds_stems or not layer.buffers for layer in self.layers)
        kept = [Stem(())] * len(last.stems) if copied else last.stems  # lets go of their cache
        stems = [p if isinstance(p, Stem) else kept[p] for p in parents]
        lengths = [len(p.ids) if isinstance(p, Stem) else last.lengths[p] + 1 for p in parents]
        rows, width, end = len(parents), max(lengths), last.end + 1
        outgrown = rows > self.shape[0] or not width <= end < self.shape[1]
        if outgrown:
            end = width + width // 8
            spare = int(min(room.steps, max(64, width // 4)))
            self.shape = max(rows, room.rows), end + max(spare, 1)
        self.step = Step(stems, lengths, width, end)

        moves = [
            (row, parent)
            for row, parent in enumerate(parents)
            if not isinstance(parent, Stem) and (outgrown or parent != row)
        ]
        if outgrown or moves:
            targets, sources = torch.tensor(moves, dtype=torch.int64, device="cpu").view(-1, 2).T
            whole = max((lengths[row] for row, _ in moves), default=0)
            own = max((lengths[row] - len(stems[row].ids) for row, _ in moves), default=0)
            for layer in self.layers:
                size = whole if layer.holds_stems else own
                old, new = slice(last.end + 1 - size, last.end + 1), slice(end - size, end)
                layer.move((sources, old), (targets, new), self.shape, outgrown)
        copies = self.step.copies(joining) if any(x.holds_stems for x in self.layers) else []
        for layer in self.layers:
            layer.step, layer.filled = self.step, width
            if layer.holds_stems:
                layer.copy_in(copies)
        return torch.arange(width, -1, -1) <= torch.tensor(lengths)[:, None]


class Copy(NamedTuple):
    """Tokens of one cache of stems, each as its (row, column) there and in the rolling cache."""

    cache: Any
    sources: tuple[Tensor, Tensor]
    targets: tuple[Tensor, Tensor]


@dataclass
class Step:
    """The rows, before each gets its token in column `end`."""

    stems: list[Stem]
    lengths: list[int]
    width: int  # the greatest length
    end: int

    def copies(self, rows: Sequence[int]) -> list[Copy]:
        """What puts these rows' stems in their place."""
        by_cache: dict[int, list[tuple[int, int, int, int]]] = {}
        for row in rows:
            if (stem := self.stems[row]).ids:
                place = row, stem.row, len(stem.ids), self.end - self.lengths[row]
                by_cache.setdefault(id(stem.cache), []).append(place)
        found = []
        for places in by_cache.values():
            targets, sources, sizes, starts = torch.tensor(places, device="cpu").T
            every = torch.arange(int(sizes.max()), device="cpu")
            which, columns = (every < sizes[:, None]).nonzero().T
            there, here = (sources[which], columns), (targets[which], starts[which] + columns)
            found.append(Copy(self.stems[places[0][0]].cache, there, here))
        return found

    @cached_property
    def all_copies(self) -> list[Copy]:
        return self.copies(range(len(self.stems)))

    def stem_table(self, layers: int) -> np.ndarray:
        """`[layers, rows, 5]`: each stem's `addresses`, and its first column in the mask."""
        table = np.zeros((layers, len(self.stems), 5), np.int64)
        for row, (stem, length) in enumerate(zip(self.stems, self.lengths, strict=True)):
            if stem.ids:
                table[:, row, :4] = stem.addresses
            table[:, row, 4] = self.width - length
        return table


class _InPlaceLayer(DynamicLayer):
    """`keys` and `values` are views of larger buffers, so a step copies only its own token, where
    transformers' layer copies the whole cache."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.buffers: list[Tensor] = []
        self.number, self.holds_stems = number, False
        self.shape, self.step, self.filled = (0, 0), Step([], [], 0, 0), 0

    keys = property(lambda self: self._filled_part(0), lambda *_: None)
    values = property(lambda self: self._filled_part(1), lambda *_: None)

    def get_seq_length(self) -> int:
        return self.filled

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self._take_stems()
        self._buffers_for(key_states, value_states)
        self.filled = self.step.width + 1
        keys, values = self.keys, self.values
        keys[:, :, -1:], values[:, :, -1:] = key_states, value_states
        return keys, values

    def places(self, like: Tensor) -> list[int]:
        """For a kernel that does the update: the keys' and the values' address and row pitch."""
        start, self.filled = self.step.end - self.step.width, self.step.width + 1
        found: list[int] = []
        for buffer in self._buffers_for(like, like):
            (row, _, column, _), size = buffer.stride(), buffer.element_size()
            found += buffer.data_ptr() + start * column * size, row * size
        return found

    def copy_in(self, copies: list[Copy]) -> None:
        for cache, (rows, columns), targets in copies:
            if (source := cache.layers[self.number]).is_initialized:
                both = source.keys, source.values
                for buffer, states in zip(self._buffers_for(*both), both, strict=True):
                    buffer[targets[0], :, targets[1]] = states[rows, :, columns]

    def move(
        self,
        old: tuple[Tensor, slice],
        new: tuple[Tensor, slice],
        shape: tuple[int, int],
        anew: bool,
    ) -> None:
        """Copy (rows, columns) to their new place, in new buffers of `shape` if asked."""
        self.shape, sources = shape, self.buffers
        if anew:
            self.buffers = [self._allocate(like) for like in sources]
        for source, target in zip(sources, self.buffers, strict=True):
            target[new[0], :, new[1]] = source[old[0], :, old[1]]

    def _take_stems(self) -> None:
        if not self.holds_stems:
            self.holds_stems = True
            self.copy_in(self.step.all_copies)

    def _filled_part(self, which: int) -> Tensor | None:
        self._take_stems()
        rows, start = len(self.step.stems), self.step.end - self.step.width
        return self.buffers[which][:rows, :, start : start + self.filled] if self.buffers else None

    def _buffers_for(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        if not self.buffers:
            self.lazy_initialization(keys, values)
            self.buffers = [self._allocate(keys), self._allocate(values)]
        return self.buffers

    def _allocate(self, like: Tensor) -> Tensor:
        """Zeros, since attention multiplies the padding by 0, and 0 × NaN is NaN."""
        shape = torch.Size([self.shape[0], like.shape[1], self.shape[1], like.shape[3]])
        if not like.is_cpu:
            return like.new_zeros(shape)
        size = shape.numel() * like.element_size()
        # NumPy's zeros come in huge pages: a 128-row SmolLM2 cache took 0.2 s to fill, not 0.5.
        # A map's pages are small, so the places of stems that are not copied take no memory.
        dense = self.holds_stems or self.step.width <= self.shape[1] // 2
        raw = np.zeros(size, np.uint8) if dense else mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        return torch.frombuffer(raw, dtype=like.dtype).view(shape)
