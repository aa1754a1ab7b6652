"""Running whole sequences through a model, up to its LM head."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lmcredit.episodes.prompts import context_length, require_fit
from lmcredit.episodes.record import Episodes
from lmcredit.model import LanguageModel, cache
from lmcredit.model.attachments import around_head, evaluating, input_device, recomputes, redirected
from lmcredit.model.batching import left_padded, pass_cost, right_padded, similar_lengths


class Reading(NamedTuple):
    """The wanted positions of all sequences, one sequence after another."""

    features: Tensor  # [N, H], what the LM head is given
    states: Tensor  # [N, layers·H], what the value head is given
    head_dtype: torch.dtype | None  # the LM head's output's; None if the model goes on to change it


def read_episodes(
    lm: LanguageModel, episodes: Episodes, layers: Sequence[int], cached: bool
) -> tuple[Reading, Tensor]:
    """The model's view of each row's states, and where they lie in `[B, T + 1]`: from 0, unbroken.

    A position that no sequence of its row shows is masked, and repeats the state before it.
    """
    if not len(episodes):
        raise ValueError("there are no episodes to score")
    stretches, cut = episodes.sequences(), episodes.truncated.tolist()
    whole = [stretch.context + stretch.ids for stretch in stretches]
    name = "episode" if len(whole) == len(cut) else "sequence"
    require_fit(whole, 0, context_length(lm.config), len(lm.get_input_embeddings().weight), name)
    shown = torch.zeros(len(cut), episodes.mask.shape[1] + 1, dtype=torch.bool, device="cpu")
    sequences, starts = [], []
    for number, (row, start, context, ids) in enumerate(stretches):
        # Only a cut row's very last token has a state after it, so no other last one is fed.
        last = number + 1 == len(stretches) or stretches[number + 1].row != row
        count = max(1, len(ids) + (last and cut[row]))
        sequences.append(context + ids[: count - 1])
        starts.append(len(context) - 1)
        shown[row, start : start + count] = True
    reading = _read(lm, sequences, starts, layers, cached)
    seen = shown.flip(1).cummax(1).values.flip(1)
    if not torch.equal(seen, shown):
        counts = shown.sum(1, keepdim=True)
        places = ((shown.cumsum(1) - 1).clamp(min=0) + counts.cumsum(0) - counts)[seen]
        reading = Reading(reading.features[places], reading.states[places], reading.head_dtype)
    return reading, seen.to(episodes.mask.device)


def _read(
    lm: LanguageModel,
    sequences: Sequence[Sequence[int]],
    starts: Sequence[int],
    layers: Sequence[int],
    cached: bool,
) -> Reading:
    """The model's view after each token of sequences[i][starts[i]:].

    If the model can be `cached`, rows that agree up to their start run that part once.
    """
    device = input_device(lm)
    sizes = torch.tensor([len(ids) - start for ids, start in zip(sequences, starts, strict=True)])
    firsts, features, states, places = sizes.cumsum(0) - sizes, [], [], []
    with evaluating(lm):
        for rows, columns, inputs in _passes(lm, sequences, starts, cached and not recomputes(lm)):
            step = torch.arange(inputs["input_ids"].shape[1]) - torch.tensor(columns)[:, None]
            wanted = (step >= 0) & (step < sizes[rows, None])
            places.append((firsts[rows, None] + step)[wanted])
            output, head_input, dtype = _up_to_head(lm, inputs, bool(layers))
            features.append(head_input[wanted.to(head_input.device)].to(device))
            states.append(head_states(output, layers, wanted.to(device), features[-1]))
    order = torch.cat(places).argsort().to(device)
    return Reading(torch.cat(features)[order], torch.cat(states)[order], dtype)


def head_states(output: Any, layers: Sequence[int], index: Any, like: Tensor) -> Tensor:
    """The chosen layers' hidden states at `index`, side by side."""
    if not layers:
        return like.new_zeros(len(like), 0)
    return torch.cat([output.hidden_states[layer].to(like.device)[index] for layer in layers], -1)


def plain_inputs(sequences: Sequence[Sequence[int]], device: torch.device) -> dict[str, Any]:
    ids = right_padded(sequences, device)
    # The mask changes nothing, but without one transformers warns about padding ids.
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}


def skipping_above(lm: LanguageModel, top: int | None) -> AbstractContextManager[None]:
    """Let the layers after hidden state `top` pass their input on unchanged; none if it is None."""
    depth = getattr(lm.config.get_text_config(decoder=True), "num_hidden_layers", None)
    stacks = (m for m in lm.modules() if isinstance(m, nn.ModuleList) and len(m) == depth)
    skipped = [] if top is None else list(next(stacks, []))[top:]
    return redirected(dict.fromkeys(skipped, lambda hidden_states, *_, **__: hidden_states))


def can_skip_above(lm: LanguageModel, top: int) -> bool:
    """Whether a trial shows that `skipping_above` leaves the hidden states up to `top` alone."""
    trial = lm, [[1, 2, 0]], [0], range(top + 1), False
    expected = _read(*trial).states
    try:
        with skipping_above(lm, top):
            return torch.equal(_read(*trial).states, expected)
    except (TypeError, ValueError, IndexError, RuntimeError):  # its layers return tuples
        return False


def _passes(
    lm: LanguageModel, sequences: Sequence[Sequence[int]], starts: Sequence[int], cached: bool
) -> Iterator[tuple[list[int], list[int], dict[str, Any]]]:
    """(rows, the column at which each is wanted from, the model's inputs), until all have run."""
    device, alone = input_device(lm), set(range(len(sequences)))
    sharers: dict[tuple[int, ...], list[int]] = {}
    for row, (ids, start) in enumerate(zip(sequences, starts, strict=True)):
        if cached and start:
            sharers.setdefault(tuple(ids[:start]), []).append(row)
    distinct = list(sharers)
    for batch in similar_lengths([len(prefix) for prefix in distinct], device):
        prefixes = [distinct[index] for index in batch]
        rows = [row for prefix in prefixes for row in sharers[prefix]]
        tails = [sequences[row][starts[row] :] for row in rows]
        saved = sum(starts[row] for row in rows) - sum(map(len, prefixes))
        width = len(prefixes[0]) + max(map(len, tails))
        if saved > 2 * pass_cost(device) and width <= context_length(lm.config):
            alone.difference_update(rows)
            parents = [place for place, prefix in enumerate(prefixes) for _ in sharers[prefix]]
            for chosen, inputs in _continuations(lm, prefixes, parents, tails):
                yield [rows[index] for index in chosen], [0] * len(chosen), inputs
    others = sorted(alone)
    for batch in similar_lengths([len(sequences[row]) for row in others], device):
        rows = [others[index] for index in batch]
        inputs = plain_inputs([sequences[row] for row in rows], device)
        yield rows, [starts[row] for row in rows], inputs


def _continuations(
    lm: LanguageModel,
    prefixes: Sequence[Sequence[int]],
    parents: Sequence[int],
    tails: Sequence[Sequence[int]],
) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Run each prefix once; then give the inputs that put tails[i] after prefixes[parents[i]]."""
    device, keyword = input_device(lm), cache.keyword(lm)
    ids, mask = left_padded(prefixes, device)
    shared = cache.new_cache(lm.config)
    _up_to_head(lm, cache.inputs(keyword, ids, mask, shared), False)
    held = ids.shape[1] // 8  # each row gets a copy of its prefix's cache, which must fit too
    for batch in similar_lengths([held + len(tail) for tail in tails], device):
        own = torch.tensor([parents[index] for index in batch], device=device)
        ids = right_padded([tails[index] for index in batch], device)
        whole = pad(mask[own], (0, ids.shape[1]), value=True)
        yield batch, cache.inputs(keyword, ids, whole, cache.branch(shared, own))


def _up_to_head(
    lm: LanguageModel, given: dict[str, Any], hidden: bool
) -> tuple[Any, Tensor, torch.dtype | None]:
    """The model's output and its LM head's input. The head itself sees one position only, and its
    result is swapped for a ramp, which shows whether the model does anything more to the logits."""
    seen = {}

    def before(features: Tensor) -> Tensor:
        seen["input"] = features
        return features[:1, :1].detach()

    def after(logits: Tensor) -> Tensor:
        ramp = torch.linspace(-99, 99, logits.shape[-1], device=logits.device, dtype=logits.dtype)
        seen["ramp"] = ramp.view_as(logits)
        return seen["ramp"].clone()

    with around_head(lm, before, after):
        output = lm(**given, output_hidden_states=hidden)
    if "input" not in seen or seen["input"].shape[:-1] != given["input_ids"].shape:
        raise ValueError(
            f"{type(lm).__name__} cannot be scored: it does not pass one vector for each token"
            " through its output embeddings"
        )
    unchanged = torch.equal(output.logits.float().cpu(), seen["ramp"].float().cpu())
    return output, seen["input"], seen["ramp"].dtype if unchanged else None
