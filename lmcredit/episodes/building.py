"""`Episodes` from text, chats and `generate` output. vLLM's ids go to `Episodes.from_ids`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lmcredit.episodes.encoding import Encoder, Ending
from lmcredit.episodes.messages import split_chat
from lmcredit.episodes.prompts import Messages, Prompt
from lmcredit.episodes.record import Episodes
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
    **template: Any,
) -> Episodes:
    """One episode for each prompt and its completion. Either may be text, messages or token ids.

    Ids are kept as they are, and two plain strings get no chat template and no end token. In a chat
    the actions are the assistant's text and its end-of-turn token, which a `truncated` row's last
    message does not have. `template` holds options for the chat template, such as `tools`.
    """
    if isinstance(prompts, str) or isinstance(completions, str):
        raise TypeError("prompts and completions are lists, with one entry for each episode")
    cut = [truncated] * len(prompts) if isinstance(truncated, bool) else list(map(bool, truncated))
    if not len(prompts) == len(completions) == len(cut):
        raise ValueError(
            f"there are {len(prompts)} prompts, {len(completions)} completions and"
            f" {len(cut)} entries in truncated"
        )
    encoder, rows = Encoder(tokenizer), []
    for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        ending = Ending.CUT_IN_TURN if cut[number] else Ending.FINISHED
        try:
            rows.append(encoder.encode(prompt, completion, ending, template))
        except ValueError as error:
            raise ValueError(f"episode {number}: {error}") from error
    return Episodes.from_ids(
        [row.prompt for row in rows],
        [row.completion for row in rows],
        tokenizer,
        truncated=cut,
        actions=[row.actions for row in rows],
        groups=groups,
        temperature=temperature,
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
    temperature: float = 1.0,
) -> Episodes:
    """Episodes from what `generate` returned, `[B·k, P + T]`, and the mask it was given, `[B, P]`.

    `stop_token_ids` is the call's `eos_token_id`. A row's first stop token is its last action, and
    a row without one is truncated.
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
    given = attention_mask.cpu().bool().repeat_interleave(len(sequences) // max(len(last), 1), 0)
    prompts, completions = sequences.cpu().tensor_split([given.shape[1]], dim=1)
    mask, truncated = completion_mask(completions, stop_token_ids)
    if tokenizer.pad_token_id is not None:
        padded = truncated & (completions[:, -2:] == tokenizer.pad_token_id).all(1)
        advice = "that is padding, yet no stop token came before it. Add what ended the row to"
        advice += " stop_token_ids, or cut the rows yourself and use Episodes.from_ids"
        checks.refuse(padded, completions[:, -1], "the last token", advice, unit="row")
    return Episodes.from_ids(
        _unpadded(prompts, given),
        _unpadded(completions, mask),
        tokenizer,
        truncated=truncated,
        temperature=temperature,
    ).to(sequences.device)


def _unpadded(ids: Tensor, present: Tensor) -> list[list[int]]:
    return [row.tolist() for row in torch.split(ids[present], present.sum(1).tolist())]
