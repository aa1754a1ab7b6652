"""Running a model on every prefix of a tree, one new token for each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from tqdm.auto import tqdm

from lmcredit.episodes.prompts import require_fit
from lmcredit.estimators import checks
from lmcredit.model import LanguageModel, private
from lmcredit.model.actor_critic import ActorCritic
from lmcredit.model.attachments import around_head, bare_head, evaluating, input_device, redirected
from lmcredit.model.decoding import CachedDecoder, Decoder
from lmcredit.model.forward import head_states
from lmcredit.model.heads import layers_of
from lmcredit.model.rolling import Room
from lmcredit.tree.prefixes import Prefixes, Subtree

LONGEST_PASS = 4096  # tokens; the mask grows with the square
AGREEMENT = 1e-5  # relative; float32 rounding stays below this
Reading = tuple[Tensor, Tensor]


def require_room(
    model: ActorCritic, prompt: list[int], prefixes: Prefixes, batch_size: int
) -> None:
    checks.check_count("batch_size", batch_size)
    require_fit([prompt], 0, model.context_length, model.vocabulary_size, "prompt")
    if len(prompt) + prefixes.horizon > model.context_length:
        raise ValueError(
            f"the prompt has {len(prompt)} tokens and the horizon is {prefixes.horizon}, past the"
            f" model's context of {model.context_length}"
        )


@torch.no_grad()
def read_tree(
    model: ActorCritic,
    head: nn.Module | None,
    prompt: list[int],
    prefixes: Prefixes,
    batch_size: int,
    progress: bool,
) -> tuple[Tensor, Tensor]:
    """The vocabulary's logits `[S, A]` and the head's values `[S]`, 0 in the ended state.

    The deepest prefixes are taken a batch at a time, with their ancestors, so memory is bounded.
    """
    logits = torch.zeros(len(prefixes) + 1, len(prefixes.vocabulary), dtype=torch.float64)
    values = torch.zeros(len(logits), dtype=torch.float64)
    layers = layers_of(head)
    decoder = model.decoder_class  # chosen while the whole LM head is still there
    deepest = len(prefixes) - prefixes.levels[-1].start
    bar = tqdm(total=deepest, desc="enumerating", leave=False, delay=1, disable=not progress)

    with evaluating(model.lm), _narrowed(model.lm, prefixes.vocabulary) as columns, bar:
        reader = _Reader(model.lm, prompt, layers, columns, decoder)
        for part, (own_logits, states) in reader.read(prefixes, batch_size):
            logits[part.states] = own_logits.cpu().double()
            if head is not None:
                values[part.states[part.paths]] = head(states[part.paths]).cpu().double()
            bar.update(len(part.paths))
    return logits, values


@dataclass(frozen=True)
class _Reader:
    """Two ways from a `Subtree` to its logits `[N, A]` and the value head's input `[N, D]`."""

    lm: LanguageModel
    prompt: list[int]
    layers: Sequence[int]
    columns: list[int] | slice  # of the vocabulary, among the LM head's logits
    decoder: type[Decoder]

    def read(self, prefixes: Prefixes, batch_size: int) -> Iterator[tuple[Subtree, Reading]]:
        most = min(batch_size, 256 + len(self.prompt))  # beyond this, attention costs too much
        parts = sorted(prefixes.subtrees(most), key=lambda part: -len(part.states))
        if first := self._try_one_pass(parts[0]):
            yield parts[0], first
            yield from ((part, self._in_one_pass(part)) for part in parts[1:])
        else:  # each row holds its own copy of the prompt's cache
            rows = min(batch_size, 128 * batch_size // (len(self.prompt) + prefixes.horizon))
            yield from ((part, self._by_level(part)) for part in prefixes.subtrees(max(1, rows)))

    def _in_one_pass(self, part: Subtree) -> Reading:
        """The prefixes' last tokens as one sequence, in which each sees only its own ancestors.

        token      prompt   a   b   aa   ab   ba   bb
        position   0 … 4    5   5   6    6    6    6
        ab sees    ✓        ✓   -   -    ✓    -    -
        """
        root, lm = len(self.prompt) - 1, self.lm
        ids = np.append(self.prompt, part.tokens[1:])
        positions = np.append(np.arange(root), root + part.depths)
        sees = np.tri(len(ids), dtype=bool)
        sees[root:, root:] = False
        later, earlier = np.tril_indices(part.paths.shape[1])
        sees[root + part.paths[:, later], root + part.paths[:, earlier]] = True
        mask = torch.where(torch.from_numpy(sees), 0, torch.finfo(lm.dtype).min).to(lm.dtype)

        device = input_device(lm)
        with around_head(lm, lambda features: features[:, root:]):
            output = lm(
                input_ids=torch.from_numpy(ids)[None].to(device),
                position_ids=torch.from_numpy(positions)[None].to(device),
                attention_mask=mask[None, None].to(device),
                use_cache=False,
                output_hidden_states=bool(self.layers),
            )
        logits = output.logits[0][:, self.columns]
        return logits, head_states(output, self.layers, (0, slice(root, None)), logits)

    def _try_one_pass(self, part: Subtree) -> Reading | None:
        """`_in_one_pass`, if its farthest token comes out as it does from a plain pass.

        It does not where attention counts places in the sequence, as ALiBi and sliding windows do.
        """
        suits = (
            self.decoder is CachedDecoder
            and private.takes_any_mask(self.lm.config)
            and self.lm.dtype.itemsize >= 4  # or rounding would hide a difference
            and len(self.prompt) + len(part.states) <= LONGEST_PASS
        )
        if not suits:
            return None
        try:
            logits, states = self._in_one_pass(part)
        except (TypeError, ValueError, IndexError, RuntimeError):
            return None  # it takes no such mask, or no sequence this long
        ids = [[*self.prompt, *part.tokens[part.paths[-1, 1:]].tolist()]]
        plain = Decoder(self.lm, self.layers).start(ids)
        pairs = (logits[-1], plain.logits[0, self.columns]), (states[-1], plain.states[0])
        agree = all((x - y).norm() <= AGREEMENT * y.norm() for x, y in pairs)
        return (logits, states) if agree else None

    def _by_level(self, part: Subtree) -> Reading:
        """A decoder walks down from the prompt, so siblings share their parent's cache."""
        rows, levels = part.paths.shape
        decoder = self.decoder(self.lm, self.layers).start([self.prompt], Room(rows, levels))
        logits, states = [decoder.logits[:, self.columns]], [decoder.states]
        for above, here in pairwise(part.paths.T):
            nodes, firsts = np.unique(here, return_index=True)
            decoder.advance((above[firsts] - above[0]).tolist(), part.tokens[nodes].tolist())
            logits.append(decoder.logits[:, self.columns])
            states.append(decoder.states)
        return torch.cat(logits), torch.cat(states)


@contextmanager
def _narrowed(lm: LanguageModel, vocabulary: Sequence[int]) -> Iterator[list[int] | slice]:
    """Have a plain LM head compute these tokens only, and say where their logits then are.

    In a small model the head is half the work.
    """
    head, ids = bare_head(lm), list(vocabulary)
    if head is None:
        yield ids
        return
    bias = None if head.bias is None else head.bias[ids]
    with redirected({head: partial(linear, weight=head.weight[ids], bias=bias)}):
        yield slice(None)
