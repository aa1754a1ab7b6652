"""Extending a set of prefixes one token at a time. Use inside `evaluating`, without gradients."""

from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from lmcredit.model import Ids, LanguageModel, cache
from lmcredit.model.attachments import around_head, input_device
from lmcredit.model.batching import right_padded, shared_starts, similar_lengths, trunks
from lmcredit.model.cpu.replay import Replay
from lmcredit.model.forward import head_states, plain_inputs
from lmcredit.model.rolling import RollingCache, Room, Stem

_UNKNOWN = Room()


class Decoder:
    """`logits` `[prefixes, V]` and `states` `[prefixes, layers·H]` describe the present prefixes.

    This class runs every prefix afresh at each step: slow, but right for any causal model.
    """

    logits: Tensor
    states: Tensor
    _prefixes: list[Ids]

    def __init__(self, lm: LanguageModel, layers: Sequence[int] = ()) -> None:
        self.lm, self.layers, self.device = lm, layers, input_device(lm)

    def start(self, prompts: Sequence[Sequence[int]], room: Room = _UNKNOWN) -> Self:
        """Make these the prefixes."""
        stems = self.stems([tuple(ids[:-1]) for ids in prompts])
        self.advance(
            [stems[tuple(ids[:-1])] for ids in prompts], [ids[-1] for ids in prompts], room
        )
        return self

    def stems(self, sequences: Collection[Ids]) -> dict[Ids, Stem]:
        """Each sequence as a parent for `advance`."""
        return {ids: Stem(ids) for ids in sequences}

    def advance(
        self, parents: Sequence[int | Stem], tokens: Sequence[int], room: Room = _UNKNOWN
    ) -> None:
        """Prefix i becomes parents[i], a present prefix's row or a stem, followed by tokens[i]."""
        starts = [p.ids if isinstance(p, Stem) else self._prefixes[p] for p in parents]
        self._prefixes = [(*ids, token) for ids, token in zip(starts, tokens, strict=True)]
        order, parts = [], []
        for rows in similar_lengths([len(ids) for ids in self._prefixes], self.device):
            batch = [self._prefixes[row] for row in rows]
            last = (list(range(len(batch))), [len(ids) - 1 for ids in batch])
            parts.append(self._run(last, plain_inputs(batch, self.device)))
            order += rows
        places = torch.tensor(order, device=self.device).argsort()
        self.logits, self.states = (torch.cat(part)[places] for part in zip(*parts, strict=True))

    def _run(self, last: Any, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        with around_head(self.lm, lambda features: features[last][:, None]):
            output = self.lm(**inputs, output_hidden_states=bool(self.layers))
        logits = output.logits[:, -1].to(self.device)
        return logits, head_states(output, self.layers, last, logits)


class CachedDecoder(Decoder):
    """The same, feeding only the new token. A child in its parent's row copies no cache."""

    def __init__(self, lm: LanguageModel, layers: Sequence[int] = ()) -> None:
        super().__init__(lm, layers)
        self._keyword, self._rows = cache.keyword(lm), RollingCache(lm.config)
        self._replay = Replay(lm, self._rows)

    def stems(self, sequences: Collection[Ids]) -> dict[Ids, Stem]:
        """Only those that no other extends are run, and a long start that they share runs once."""
        covered = trunks(filter(None, sequences))
        stems: dict[Ids, Stem] = {(): Stem(())}
        for start, longest in shared_starts(covered, self.device).items():
            opening = self._filled(cache.new_cache(self.lm.config), [start], 0) if start else None
            for rows in similar_lengths([len(ids) for ids in longest], self.device):
                if opening is None:
                    before = cache.new_cache(self.lm.config)
                else:
                    before = cache.branch(opening, torch.zeros(len(rows), dtype=torch.int64))
                filled = self._filled(before, [longest[row] for row in rows], len(start))
                for place, row in enumerate(rows):
                    stems |= {own: Stem(own, filled, place) for own in covered[longest[row]]}
        return stems

    def _filled(self, held: DynamicCache, sequences: Sequence[Ids], known: int) -> DynamicCache:
        """A cache that holds the first `known` tokens of each sequence, after it gets the rest."""
        ids = right_padded(sequences, self.device)
        with around_head(self.lm, lambda features: features[:1, :1]):
            self.lm(**cache.inputs(self._keyword, ids[:, known:], torch.ones_like(ids), held))
        return held

    def advance(
        self, parents: Sequence[int | Stem], tokens: Sequence[int], room: Room = _UNKNOWN
    ) -> None:
        mask = self._rows.seat(parents, room).to(self.device)
        ids = torch.tensor(tokens, device=self.device)[:, None]
        inputs = cache.inputs(self._keyword, ids, mask, self._rows.cache)
        with self._replay.stepping():
            self.logits, self.states = self._run((slice(None), -1), inputs)


def choose_decoder(lm: LanguageModel, vocabulary: int) -> type[Decoder]:
    """The cached decoder if, on a small padded batch, it gives what plain passes give."""
    a, b, c, d, e = (int(vocabulary * share) for share in (0.11, 0.23, 0.37, 0.53, 0.71))
    errors = []

    def first_token(features: Tensor) -> Tensor:
        errors.append(_rounding(features.device, lm.get_output_embeddings().weight.dtype))
        return features[:, :1]

    with around_head(lm, first_token):
        logits = lm(**plain_inputs([[b, a, c, d], [b, e, e, a]], input_device(lm))).logits[:, 0]
    tolerance = min(max(200 * errors[0], 3e-4), 0.25) if errors else 3e-4

    def agree(x: Tensor, y: Tensor) -> bool:
        x, y = x.float().log_softmax(-1).clamp(min=-50), y.float().log_softmax(-1).clamp(min=-50)
        return not (x - y).abs().mean() > tolerance * y.std()

    if not agree(*logits):
        raise ValueError(
            f"{type(lm).__name__} is not causal: what it predicts depends on later tokens"
        )
    if not cache.keyword(lm) or not cache.holds_only_attention(lm.config):
        return Decoder

    def trial(kind: type[Decoder]) -> Tensor:
        decoder = kind(lm).start([[a, b, c, d, e], [b], [a, b, d]])
        decoder.advance([1, 0, 1, 2], [c, a, d, e])
        return decoder.logits

    expected = trial(Decoder)
    try:
        return CachedDecoder if agree(trial(CachedDecoder), expected) else Decoder
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError):
        return Decoder  # it wants a cache of its own kind, or takes no positions


def _rounding(device: torch.device, dtype: torch.dtype) -> float:
    """A matrix product's relative error as things stand: TF32 and autocast both raise it."""
    exact = torch.arange(128 * 128, dtype=torch.float64, device="cpu").square().sin().view(128, 128)
    dtype = dtype if dtype.is_floating_point else torch.float16  # quantised weights
    given = exact.to(dtype).to(device)
    error = functional.linear(given, given.flip(1)).cpu().double() - exact @ exact.flip(1).T
    return float(error.norm() / (exact @ exact.flip(1).T).norm())
