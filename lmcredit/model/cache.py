"""Key-value caches: feeding one, branching one, and one whose rows come and go in place."""

import copy
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from lmcredit.model import Ids, LanguageModel


def keyword(lm: LanguageModel) -> str | None:
    """transformers renamed the cache's argument within the versions that we support."""
    unwrapped = next((m for m in lm.modules() if isinstance(m, PreTrainedModel)), lm)
    accepted = inspect.signature(type(unwrapped).forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in accepted), None)


def inputs(name: str | None, ids: Tensor, mask: Tensor, cache: DynamicCache) -> dict[str, Any]:
    """The arguments that feed `ids` after the cache, passed as `name`; `mask` covers both."""
    return {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "position_ids": (mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0),
        "use_cache": True,
        str(name): cache,
    }


def new_cache(config: Any) -> DynamicCache:
    """It keeps every token, so the model's own mask decides on a window, as in a plain pass."""
    cache = DynamicCache(config=config)
    cache.layers = [DynamicLayer() for _ in cache.layers]
    return cache


def branch(cache: DynamicCache, parents: Tensor) -> DynamicCache:
    """A new cache whose row i is a copy of row parents[i]. Gradients flow back through it."""
    branched = copy.copy(cache)
    branched.layers = [copy.copy(layer) for layer in cache.layers]
    branched.reorder_cache(parents)  # type: ignore[arg-type]
    return branched


def holds_only_attention(config: Any) -> bool:
    """Recurrent and compressed layers keep state that left padding would disturb."""
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer}


@dataclass(frozen=True, eq=False)
class Stem:
    """Tokens that are ready to be continued. Their keys and values begin a row of `cache`."""

    ids: Ids
    cache: DynamicCache | None = None
    row: int = 0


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
    """

    def __init__(self, config: Any) -> None:
        self.cache = DynamicCache(config=config)
        self.layers = [_InPlaceLayer() for _ in self.cache.layers]
        self.cache.layers = list(self.layers)
        self.lengths: list[int] = []
        self.shape, self.end = (0, 0), 0
        self.size = 0, 0  # the rows and columns of the present step

    def seat(self, parents: Sequence[int | Stem], room: Room) -> Tensor:
        """Row i is to get one token after parents[i], a present row or a stem. Gives the mask."""
        lengths = [len(p.ids) if isinstance(p, Stem) else self.lengths[p] for p in parents]
        rows, width, old_end = len(parents), max(lengths), self.end
        outgrown = rows > self.shape[0] or not width <= self.end < self.shape[1]
        if outgrown:
            self.end = width + width // 8
            spare = int(min(room.steps, max(64, width // 4)))
            self.shape = max(rows, room.rows), self.end + max(spare, 1)

        moves = []
        joins: dict[int, list[tuple[int, Stem]]] = {}
        for row, parent in enumerate(parents):
            if not isinstance(parent, Stem):
                if outgrown or parent != row:
                    moves.append((row, parent))
            elif parent.cache is not None and parent.ids:
                joins.setdefault(id(parent.cache), []).append((row, parent))
        if outgrown or moves:
            targets, sources = torch.tensor(moves, dtype=torch.int64, device="cpu").view(-1, 2).T
            size = max((lengths[row] for row, _ in moves), default=0)
            old, new = slice(old_end - size, old_end), slice(self.end - size, self.end)
            for layer in self.layers:
                layer.move((sources, old), (targets, new), self.shape, outgrown)
        for joining in joins.values():
            self._join(joining)

        for layer in self.layers:
            layer.window, layer.filled = (rows, slice(self.end - width, self.end + 1)), width
        self.size = rows, width + 1
        self.lengths, self.end = [length + 1 for length in lengths], self.end + 1
        return torch.arange(width, -1, -1) <= torch.tensor(lengths)[:, None]

    def _join(self, joining: list[tuple[int, Stem]]) -> None:
        places = [(row, stem.row, len(stem.ids)) for row, stem in joining]
        targets, sources, lengths = torch.tensor(places, device="cpu").T
        size = int(lengths.max())
        columns = (lengths[:, None] + torch.arange(-size, 0, device="cpu")).clamp(min=0)
        filled: Any = joining[0][1].cache
        for layer, source in zip(self.layers, filled.layers, strict=True):
            if source.is_initialized:
                both = source.keys, source.values
                for buffer, states in zip(layer.buffers_for(*both), both, strict=True):
                    chosen = states.transpose(1, 2)[sources[:, None], columns].transpose(1, 2)
                    buffer[targets, :, self.end - size : self.end] = chosen


class _InPlaceLayer(DynamicLayer):
    """`keys` and `values` are views of larger buffers, so a step copies only its own token, where
    transformers' layer copies the whole cache."""

    def __init__(self) -> None:
        super().__init__()
        self.buffers: list[Tensor] = []
        self.shape, self.window, self.filled = (0, 0), (0, slice(0)), 0

    keys = property(lambda self: self._filled_part(0), lambda *_: None)
    values = property(lambda self: self._filled_part(1), lambda *_: None)

    def _filled_part(self, which: int) -> Tensor | None:
        rows, start = self.window[0], self.window[1].start
        return self.buffers[which][:rows, :, start : start + self.filled] if self.buffers else None

    def get_seq_length(self) -> int:
        return self.filled

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        rows, columns = self.window
        keys, values = self.buffers_for(key_states, value_states)
        keys, values = keys[:rows, :, columns], values[:rows, :, columns]
        keys[:, :, -1:], values[:, :, -1:] = key_states, value_states
        self.filled = columns.stop - columns.start
        return keys, values

    def places(self, like: Tensor) -> list[int]:
        """For a kernel that does the update: the keys' and the values' address and row pitch."""
        columns, found = self.window[1], []
        for buffer in self.buffers_for(like, like):
            row, _, column, _ = buffer.stride()
            size = buffer.element_size()
            found += buffer.data_ptr() + columns.start * column * size, row * size
        self.filled = columns.stop - columns.start
        return found

    def buffers_for(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        if not self.buffers:
            self.lazy_initialization(keys, values)
            self.buffers = [self._allocate(keys), self._allocate(values)]
        return self.buffers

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

    def _allocate(self, like: Tensor) -> Tensor:
        """Zeros, since attention multiplies the padding by 0, and 0 × NaN is NaN."""
        shape = torch.Size([self.shape[0], like.shape[1], self.shape[1], like.shape[3]])
        if not like.is_cpu:
            return like.new_zeros(shape)
        # NumPy's zeros come in huge pages: a 128-row SmolLM2 cache took 0.2 s to fill, not 0.5.
        raw = np.zeros(shape.numel() * like.element_size(), np.uint8)
        return torch.from_numpy(raw).view(like.dtype).view(shape)
