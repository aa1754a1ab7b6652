"""Running whole sequences through a model, up to its LM head."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lmcredit.episodes.prompts import context_length
from lmcredit.model import LanguageModel, cache
from lmcredit.model.batching import left_padded, pass_cost, right_padded, similar_lengths
from lmcredit.model.fast_cpu import evaluating


class Reading(NamedTuple):
    """The wanted positions of all sequences, one sequence after another."""

    features: Tensor  # [N, H], what the LM head is given
    states: Tensor  # [N, layers·H], what the value head is given
    plain: bool  # whether the logits are the LM head's output as it is


def read(
    lm: LanguageModel,
    sequences: Sequence[Sequence[int]],
    starts: Sequence[int],
    layers: Sequence[int],
    cached: bool,
) -> Reading:
    """The model's view after each token of sequences[i][starts[i]:].

    If the model can be `cached`, rows that agree up to their start run that part once.
    """
    device = lm.device
    sizes = torch.tensor([len(ids) - start for ids, start in zip(sequences, starts, strict=True)])
    firsts, features, states, places = sizes.cumsum(0) - sizes, [], [], []
    with evaluating(lm):
        for rows, columns, inputs in _passes(lm, sequences, starts, cached):
            step = torch.arange(inputs["input_ids"].shape[1]) - torch.tensor(columns)[:, None]
            wanted = (step >= 0) & (step < sizes[rows, None])
            places.append((firsts[rows, None] + step)[wanted])
            output, head_input, plain = _up_to_head(lm, inputs, bool(layers))
            features.append(head_input[wanted.to(head_input.device)].to(device))
            states.append(head_states(output, layers, wanted.to(device), features[-1]))
    order = torch.cat(places).argsort().to(device)
    return Reading(torch.cat(features)[order], torch.cat(states)[order], plain)


def head_states(output: Any, layers: Sequence[int], index: Any, like: Tensor) -> Tensor:
    """The chosen layers' hidden states at `index`, side by side."""
    if not layers:
        return like.new_zeros(len(like), 0)
    return torch.cat([output.hidden_states[layer].to(like.device)[index] for layer in layers], -1)


def _passes(
    lm: LanguageModel, sequences: Sequence[Sequence[int]], starts: Sequence[int], cached: bool
) -> Iterator[tuple[list[int], list[int], dict[str, Any]]]:
    """(rows, the column at which each is wanted from, the model's inputs), until all have run."""
    device, alone = lm.device, set(range(len(sequences)))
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
        padded = right_padded([sequences[row] for row in rows], device)
        # The mask changes nothing, but without one transformers warns about padding ids.
        inputs = {
            "input_ids": padded,
            "attention_mask": torch.ones_like(padded),
            "use_cache": False,
        }
        yield rows, [starts[row] for row in rows], inputs


def _continuations(
    lm: LanguageModel,
    prefixes: Sequence[Sequence[int]],
    parents: Sequence[int],
    tails: Sequence[Sequence[int]],
) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Run each prefix once; then give the inputs that put tails[i] after prefixes[parents[i]]."""
    ids, mask = left_padded(prefixes, lm.device)
    shared = cache.new_cache(lm.config)
    _up_to_head(lm, cache.inputs(lm, ids, mask, shared), False)
    held = ids.shape[1] // 8  # each row gets a copy of its prefix's cache, which must fit too
    for batch in similar_lengths([held + len(tail) for tail in tails], lm.device):
        own = torch.tensor([parents[index] for index in batch], device=lm.device)
        ids = right_padded([tails[index] for index in batch], lm.device)
        whole = pad(mask[own], (0, ids.shape[1]), value=True)
        yield batch, cache.inputs(lm, ids, whole, cache.branch(shared, own))


def _up_to_head(lm: LanguageModel, given: dict[str, Any], hidden: bool) -> tuple[Any, Tensor, bool]:
    """The model's output and its LM head's input. The head itself sees one position only, and its
    result is swapped for a ramp, which shows whether the model does anything more to the logits."""
    head, seen = lm.get_output_embeddings(), {}

    def before(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        seen["input"] = inputs[0]
        return (inputs[0][:1, :1].detach(),)

    def after(_: nn.Module, inputs: object, logits: Tensor) -> Tensor:
        ramp = torch.linspace(-99, 99, logits.shape[-1], device=logits.device, dtype=logits.dtype)
        seen["ramp"] = ramp.view_as(logits)
        return seen["ramp"].clone()

    with head.register_forward_pre_hook(before), head.register_forward_hook(after):
        output = lm(**given, output_hidden_states=hidden)
    if "input" not in seen or seen["input"].shape[:-1] != given["input_ids"].shape:
        raise ValueError(
            f"{type(lm).__name__} cannot be scored: it does not pass one vector for each token"
            " through its output embeddings"
        )
    return (
        output,
        seen["input"],
        torch.equal(output.logits.float().cpu(), seen["ramp"].float().cpu()),
    )
