"""A batch of episodes."""

import dataclasses
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lmcredit.estimators import checks

_PER_TOKEN = ("token_ids", "mask", "logprobs", "values")
_PER_ROW = ("lengths", "truncated", "groups", "bootstrap")


@dataclass(frozen=True, eq=False)
class Episodes:
    """What followed each prompt. Token ids are the record; text is only ever derived from them.

        position    0     1      2      3      4      5
        token_ids   Two   tool   tool   four   <eos>  pad       lengths = 5
        mask        1     0      0      1      1      0

    `values[b, t]` is the value of the prefix before token t, and `bootstrap[b]` that of a truncated
    row's whole text. Both are None without a critic, and 0 where they do not apply.
    """

    prompt_ids: list[list[int]]
    token_ids: Tensor  # [B, T], right-padded
    mask: Tensor  # [B, T], true where the policy chose the token
    lengths: Tensor  # [B], tokens before the padding, tool output included
    truncated: Tensor  # [B], true if the row was cut off
    groups: Tensor  # [B], equal for rows of one prompt
    tokenizer: Any = field(repr=False)
    temperature: float = 1.0
    logprobs: Tensor | None = None  # [B, T], at that temperature
    values: Tensor | None = None  # [B, T]
    bootstrap: Tensor | None = None  # [B]

    @classmethod
    def from_ids(
        cls,
        prompt_ids: Sequence[Sequence[int]],
        completion_ids: Sequence[Sequence[int]],
        tokenizer: Any,
        *,
        truncated: Sequence[bool] | Tensor | bool,
        actions: Sequence[Sequence[bool]] | None = None,
        groups: Sequence[int] | Tensor | None = None,
        temperature: float = 1.0,
    ) -> Self:
        """Episodes from unpadded token ids, as vLLM returns them.

        `actions` marks the tokens that the policy chose; by default it chose all. By default rows
        with the same prompt form a group.
        """
        checks.check_positive("temperature", temperature)
        prompts = [[int(token) for token in ids] for ids in prompt_ids]
        lengths = [len(ids) for ids in completion_ids]
        if isinstance(truncated, bool):
            truncated = [truncated] * len(prompts)
        if groups is None:
            numbers: dict[tuple[int, ...], int] = {}
            order = [numbers.setdefault(tuple(ids), len(numbers)) for ids in prompts]
            groups = fresh_groups(len(numbers))[order]
        for name, rows in [
            ("completion_ids", lengths),
            ("truncated", truncated),
            ("groups", groups),
        ]:
            if len(rows) != len(prompts):
                raise ValueError(f"there are {len(prompts)} prompts but {len(rows)} {name}")
        if not all(prompts):
            raise ValueError(f"prompt {prompts.index([])} is empty; a first token needs a state")
        if actions is not None and [len(flags) for flags in actions] != lengths:
            raise ValueError("actions must have one flag for each token of completion_ids")

        sizes = torch.tensor(lengths, dtype=torch.int64)
        present = torch.arange(max(lengths, default=0)) < sizes[:, None]
        token_ids, mask = torch.full(present.shape, padding_id(tokenizer)), present.clone()
        token_ids[present] = torch.tensor([int(t) for ids in completion_ids for t in ids]).long()
        if actions is not None:
            mask[present] = torch.tensor([bool(f) for flags in actions for f in flags]).bool()
        cut, ids = _per_row("truncated", truncated).bool(), _per_row("groups", groups)
        return cls(prompts, token_ids, mask, sizes, cut, ids, tokenizer, temperature)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """One batch from several that share a tokenizer and a temperature."""
        if len({part.temperature for part in parts}) != 1:
            raise ValueError("concat needs at least one batch, and all at one temperature")
        width = max(part.mask.shape[1] for part in parts)

        def join(name: str) -> Tensor | None:
            tensors = [getattr(part, name) for part in parts]
            if any(tensor is None for tensor in tensors):
                return None
            if name in _PER_TOKEN:
                fill = padding_id(parts[0].tokenizer) if name == "token_ids" else 0
                tensors = [pad(x, (0, width - x.shape[1]), value=fill) for x in tensors]
            return torch.cat(tensors)

        joined: dict[str, Any] = {name: join(name) for name in _PER_TOKEN + _PER_ROW}
        prompts = [ids for part in parts for ids in part.prompt_ids]
        return dataclasses.replace(parts[0], prompt_ids=prompts, **joined)

    def __len__(self) -> int:
        return len(self.prompt_ids)

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> Self:
        """Some rows, as a batch of the same width."""
        chosen = torch.arange(len(self), device=self.mask.device)[rows].reshape(-1)
        prompts = [self.prompt_ids[row] for row in chosen.tolist()]
        picked = {name: tensor[chosen] for name, tensor in self._tensors().items()}
        return dataclasses.replace(self, prompt_ids=prompts, **picked)

    def to(self, device: torch.device | str) -> Self:
        moved = {name: tensor.to(device) for name, tensor in self._tensors().items()}
        return dataclasses.replace(self, **moved)

    def _tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def completion_ids(self) -> list[list[int]]:
        rows = zip(self.token_ids.tolist(), self.lengths.tolist(), strict=True)
        return [ids[:length] for ids, length in rows]

    @property
    def prompts(self) -> list[str]:
        """Each row's prompt as text, without special tokens."""
        return [self._decode(ids) for ids in self.prompt_ids]

    @property
    def texts(self) -> list[str]:
        """Each row's completion as text, tool output included, without special tokens."""
        return [self._decode(ids) for ids in self.completion_ids]

    @property
    def tokens(self) -> list[list[str]]:
        """Each completion token as text. A character split over tokens shows at the last one."""
        from tokenizers.decoders import DecodeStream

        rows = []
        for prompt, ids in zip(self.prompt_ids, self.completion_ids, strict=True):
            stream, context = DecodeStream(skip_special_tokens=False), prompt[-8:]
            steps = [stream.step(self.tokenizer.backend_tokenizer, t) for t in context + ids]
            rows.append([piece or "" for piece in steps[len(context) :]])
            if ids and steps[-1] is None:  # the text stops inside a character
                rows[-1][-1] = "\N{REPLACEMENT CHARACTER}"
        return rows

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)


def _per_row(name: str, given: Sequence[int] | Tensor) -> Tensor:
    entries = given.tolist() if hasattr(given, "tolist") else given
    for row, entry in enumerate(entries):
        if not isinstance(entry, Real | np.bool_ | Tensor) or entry % 1:
            raise ValueError(f"{name} is {entry!r} at row {row}; give a flag or a whole number")
    return torch.tensor([int(entry) for entry in entries], dtype=torch.int64, device="cpu")


def fresh_groups(count: int) -> Tensor:
    """Ids that no other call or rank will give, whatever the seed."""
    return secrets.randbits(62) + torch.arange(count)


def padding_id(tokenizer: Any) -> int:
    choices = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return next(token for token in choices if token is not None)
