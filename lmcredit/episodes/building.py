"""`Episodes` from text, chats and `generate` output. vLLM's ids go to `Episodes.from_ids`."""

import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lmcredit.episodes.conversation import Ending, transcribe
from lmcredit.episodes.messages import split_chat
from lmcredit.episodes.prompts import Encoder, Prompt
from lmcredit.episodes.record import (
    Columns,
    Episodes,
    Messages,
    Sampling,
    checked_columns,
    fresh_groups,
)
from lmcredit.episodes.transcript import as_episodes
from lmcredit.estimators import checks
from lmcredit.estimators.masks import completion_mask


def episodes_from_pairs(
    prompts: Sequence[Prompt],
    completions: Sequence[Prompt],
    tokenizer: Any,
    *,
    truncated: Sequence[bool] | Tensor | bool,
    groups: Sequence[int] | Tensor | None = None,
    temperature: float = 1.0,
    columns: Columns | None = None,
    sampling_logprobs: Sequence[Sequence[float]] | None = None,
    **template: Any,
) -> Episodes:
    """One episode for each prompt and its completion. Either may be text, messages or token ids.

    Ids are kept as they are, and two plain strings get no chat template and no end token. In a chat
    the actions are the assistant's text and its stop token, which a `truncated` row's last message
    does not have. `sampling_logprobs` are a server's, one for each of a row's actions. `template`
    holds options for the chat template, such as `tools`.
    """
    if isinstance(prompts, str) or isinstance(completions, str):
        raise TypeError("prompts and completions are lists, with one entry for each episode")
    cut = [truncated] * len(prompts) if isinstance(truncated, bool) else list(map(bool, truncated))
    if not len(prompts) == len(completions) == len(cut):
        raise ValueError(
            f"there are {len(prompts)} prompts, {len(completions)} completions and"
            f" {len(cut)} entries in truncated"
        )
    if sampling_logprobs is not None and len(sampling_logprobs) != len(prompts):
        raise ValueError(
            f"there are {len(prompts)} prompts but {len(sampling_logprobs)} sampling_logprobs"
        )
    encoder, rows = Encoder(tokenizer), []
    for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        ending = Ending.CUT_IN_TURN if cut[number] else Ending.FINISHED
        try:
            rows.append(transcribe(encoder, prompt, completion, ending, template))
            if sampling_logprobs is not None:
                rows[-1].set_logprobs(sampling_logprobs[number])
        except ValueError as error:
            raise ValueError(f"episode {number}: {error}") from error
    return as_episodes(
        rows, tokenizer, truncated=cut, groups=groups, temperature=temperature, columns=columns
    )


def episodes_from_chats(
    chats: Sequence[Messages],
    tokenizer: Any,
    *,
    truncated: Sequence[bool] | Tensor | bool,
    **options: Any,
) -> Episodes:
    """`episodes_from_pairs`, each prompt being what comes before the assistant's first message."""
    pairs = [split_chat(chat) for chat in chats]
    prompts, completions = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return episodes_from_pairs(prompts, completions, tokenizer, truncated=truncated, **options)


def episodes_from_generate(
    output: Any,
    attention_mask: Tensor,
    tokenizer: Any,
    *,
    stop_token_ids: Iterable[int] | int,
    stop: Sequence[str] | str = (),
    groups: Sequence[int] | Tensor | None = None,
    temperature: float = 1.0,
    columns: Columns | None = None,
    sampling_logprobs: Tensor | None = None,
) -> Episodes:
    """Episodes from what `generate` returned, `[B·k, P + T]`, and the mask it was given, `[B, P]`.

    `stop_token_ids` is the call's `eos_token_id`, and `stop` its `stop_strings`. The first token
    that meets either is a row's last action, and a row without one is truncated. `groups` and
    `columns` have one entry a prompt or one a row, and `sampling_logprobs` is `[B·k, T]`. By
    default a prompt's k samples form a group or, if k is 1, the rows of equal prompts.
    """
    sequences = getattr(output, "sequences", output)
    checks.check_tensor("output", sequences)
    checks.check_tensor("attention_mask", attention_mask)
    if (
        not sequences.ndim == attention_mask.ndim == 2
        or len(sequences) % max(len(attention_mask), 1)
        or sequences.shape[1] <= attention_mask.shape[1]
    ):
        raise ValueError(
            f"output has shape {list(sequences.shape)} and attention_mask has"
            f" {list(attention_mask.shape)}; they must be [B·k, P + T] and the prompts' [B, P]"
        )
    advice = "the prompt was padded on the right, so generate went on from padding. Pad on the left"
    last = attention_mask[:, -1]
    checks.refuse(last == 0, last, "attention_mask's last column", advice, unit="row")
    each = len(sequences) // max(len(last), 1)
    given = attention_mask.cpu().bool().repeat_interleave(each, 0)
    prompts, completions = sequences.cpu().tensor_split([given.shape[1]], dim=1)
    stop_ids = stop_token_ids if isinstance(stop_token_ids, Iterable) else [stop_token_ids]
    settings = Sampling(
        stop=(stop,) if isinstance(stop, str) else tuple(stop),
        stop_token_ids=frozenset(map(operator.index, stop_ids)),
    )
    mask, truncated = completion_mask(completions, settings.stop_token_ids)
    if settings.stop:
        met = _meets_stop_string(sequences.cpu(), given.shape[1], tokenizer, settings.stop) & mask
        mask, truncated = mask & (met.cumsum(1) == met.long()), truncated & ~met.any(1)
    if tokenizer.pad_token_id is not None:
        padded = truncated & (completions[:, -2:] == tokenizer.pad_token_id).all(1)
        advice = "that is padding, yet no stop token came before it. Add what ended the row to"
        advice += " stop_token_ids or stop, or cut the rows yourself and use Episodes.from_ids"
        checks.refuse(padded, completions[:, -1], "the last token", advice, unit="row")
    if groups is None and each > 1:
        groups = fresh_groups(len(last))
    if groups is not None and len(groups) == len(last):
        groups = [group for group in groups for _ in range(each)]
    if isinstance(columns, Mapping) and all(len(own) == len(last) for own in columns.values()):
        columns = checked_columns(columns, len(last), each)
    drawn = None
    if sampling_logprobs is not None:
        checks.check_like("the completions", mask, sampling_logprobs=sampling_logprobs.cpu())
        drawn = _unpadded(sampling_logprobs.cpu(), mask)
    episodes = Episodes.from_ids(
        _unpadded(prompts, given),
        _unpadded(completions, mask),
        tokenizer,
        truncated=truncated,
        groups=groups,
        temperature=temperature,
        columns=columns,
        sampling_logprobs=drawn,
    )
    return dataclasses.replace(episodes, sampling=settings).to(sequences.device)


def _meets_stop_string(
    sequences: Tensor, start: int, tokenizer: Any, stop: Sequence[str]
) -> Tensor:
    """`[B·k, T]`, by the test that `generate` made after each token."""
    from transformers import StopStringCriteria

    meets: Any = StopStringCriteria(tokenizer, list(stop))
    ends = range(start + 1, sequences.shape[1] + 1)
    return torch.stack([meets(sequences[:, :end], None) for end in ends], 1)


def _unpadded(ids: Tensor, present: Tensor) -> list[list[Any]]:
    return [row.tolist() for row in torch.split(ids[present], present.sum(1).tolist())]
