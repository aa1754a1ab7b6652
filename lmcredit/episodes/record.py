"""A batch of episodes."""

import dataclasses
import itertools
import secrets
from collections.abc import Mapping, Sequence, Set, Sized
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lmcredit.estimators import checks

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Columns: TypeAlias = Mapping[str, Sequence[Any]]

_PER_TOKEN = ("token_ids", "mask", "logprobs", "sampling_logprobs", "values")
_PER_ROW = ("lengths", "truncated", "groups", "bootstrap")
_OPTIONAL_LISTS = ("messages", "contexts")
REWARD_ARGUMENTS = ("prompts", "completions", "completion_ids")


class Sampling(NamedTuple):
    """How tokens were drawn, beside the temperature. By default nothing was filtered."""

    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token, and 1 is greedy
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()


class Chat(NamedTuple):
    """A row as messages, which is how a reward function gets it."""

    prompt: Messages
    completion: Messages | None = None  # None: one assistant message with the row's text


class Stretch(NamedTuple):
    """One sequence as the model saw it: `context`, then the row's tokens `ids` from `start` on."""

    row: int
    start: int
    context: list[int]
    ids: list[int]


@dataclass(frozen=True, eq=False)
class Episodes:
    """What followed each prompt. Token ids are the record; text is only ever derived from them.

        position    0     1      2      3      4      5
        token_ids   Two   tool   tool   four   <eos>  pad       lengths = 5
        mask        1     0      0      1      1      0

    `values[b, t]` is the value of the prefix before token t, and `bootstrap[b]` that of a truncated
    row's whole text. Both are None without a critic, and 0 where they do not apply.

    A row is one sequence unless `contexts[b]` maps a position t to token ids. The policy then wrote
    token t after those ids, and not after the row so far: a template dropped its reasoning, say.
    """

    prompt_ids: list[list[int]]
    token_ids: Tensor  # [B, T], right-padded
    mask: Tensor  # [B, T], true where the policy chose the token
    lengths: Tensor  # [B], tokens before the padding, tool output included
    truncated: Tensor  # [B], true if the row was cut off
    groups: Tensor  # [B], equal for rows of one prompt
    tokenizer: Any = field(repr=False)
    temperature: float = 1.0
    logprobs: Tensor | None = None  # [B, T], the model's at that temperature, unfiltered
    values: Tensor | None = None  # [B, T]
    bootstrap: Tensor | None = None  # [B]
    sampling_logprobs: Tensor | None = None  # [B, T], what each token was really drawn with
    sampling: Sampling = field(default_factory=Sampling)
    columns: Columns = field(default_factory=dict)  # one entry a row, for reward functions
    messages: Sequence[Chat | None] | None = None  # None where a row is no chat
    contexts: Sequence[Mapping[int, list[int]] | None] | None = None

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
        columns: Columns | None = None,
        sampling_logprobs: Sequence[Sequence[float]] | None = None,
    ) -> Self:
        """Episodes from unpadded token ids, as vLLM returns them.

        `actions` marks the tokens that the policy chose; by default it chose all. By default rows
        with the same prompt form a group. `sampling_logprobs` are a server's, one for each token.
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

        if sampling_logprobs is not None and [len(row) for row in sampling_logprobs] != lengths:
            raise ValueError("sampling_logprobs must have one for each token of completion_ids")

        sizes = torch.tensor(lengths, dtype=torch.int64)
        present = torch.arange(max(lengths, default=0)) < sizes[:, None]
        token_ids, mask = torch.full(present.shape, padding_id(tokenizer)), present.clone()
        token_ids[present] = torch.tensor([int(t) for ids in completion_ids for t in ids]).long()
        if actions is not None:
            mask[present] = torch.tensor([bool(f) for flags in actions for f in flags]).bool()
        cut, ids = _per_row("truncated", truncated).bool(), _per_row("groups", groups)
        drawn = None
        if sampling_logprobs is not None:
            drawn = torch.zeros(mask.shape)
            drawn[present] = torch.tensor([float(x) for row in sampling_logprobs for x in row])
            checks.require_finite(mask, sampling_logprobs=drawn)
            drawn = drawn.where(mask, 0)
        return cls(
            *(prompts, token_ids, mask, sizes, cut, ids, tokenizer, temperature),
            sampling_logprobs=drawn,
            columns=checked_columns(columns, len(prompts)),
        )

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """One batch from several that share a tokenizer and were sampled alike.

        A column that some lack holds None for their rows.
        """
        if len({part.temperature for part in parts}) != 1:
            raise ValueError("concat needs at least one batch, and all at one temperature")
        if len({part.sampling[:2] for part in parts}) != 1:
            raise ValueError("concat needs batches that were sampled with one top_p and top_k")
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

        def chain(lists: Sequence[Sequence[Any] | None]) -> list[Any]:
            pairs = zip(parts, lists, strict=True)
            return [entry for part, own in pairs for entry in own or [None] * len(part)]

        for name in ("prompt_ids", *_OPTIONAL_LISTS):
            lists = [getattr(part, name) for part in parts]
            joined[name] = None if lists.count(None) == len(lists) else chain(lists)
        names = dict.fromkeys(name for part in parts for name in part.columns)
        columns = {name: chain([part.columns.get(name) for part in parts]) for name in names}
        return dataclasses.replace(parts[0], columns=columns, **joined)

    def __len__(self) -> int:
        return len(self.prompt_ids)

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> Self:
        """Some rows, as a batch of the same width."""
        chosen = torch.arange(len(self), device=self.mask.device)[rows].reshape(-1)
        numbers = chosen.tolist()
        picked = {name: tensor[chosen] for name, tensor in self._tensors().items()}
        for name in ("prompt_ids", *_OPTIONAL_LISTS):
            if (entries := getattr(self, name)) is not None:
                picked[name] = [entries[row] for row in numbers]
        columns = {name: [own[row] for row in numbers] for name, own in self.columns.items()}
        return dataclasses.replace(self, columns=columns, **picked)

    def to(self, device: torch.device | str) -> Self:
        moved = {name: tensor.to(device) for name, tensor in self._tensors().items()}
        return dataclasses.replace(self, **moved)

    def _tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def completion_ids(self) -> list[list[int]]:
        rows = zip(self.token_ids.tolist(), self.lengths.tolist(), strict=True)
        return [ids[:length] for ids, length in rows]

    def sequences(self) -> list[Stretch]:
        """What the model must be shown to score each row, row by row and in order.

        What others said after a sequence's last action is left out where a new context follows.
        """
        stretches = []
        for row, ids in enumerate(self.completion_ids):
            restarts = self.contexts[row] if self.contexts else None
            shown = sorted({0: self.prompt_ids[row], **(restarts or {})}.items())
            for (start, context), (following, _) in itertools.pairwise(shown):
                actions = self.mask[row, start:following].nonzero()
                if len(actions):
                    end = start + int(actions[-1]) + 1
                    stretches.append(Stretch(row, start, context, ids[start:end]))
            start, context = shown[-1]
            stretches.append(Stretch(row, start, context, ids[start:]))
        return stretches

    @property
    def input_ids(self) -> Tensor:
        """`[B, P + T]`: the prompts, padded on the left, and then `token_ids`."""
        present = self.attention_mask[:, : -self.mask.shape[1] or None].bool()
        prompts = self.token_ids.new_full(present.shape, padding_id(self.tokenizer))
        prompts[present] = prompts.new_tensor([token for ids in self.prompt_ids for token in ids])
        return torch.cat([prompts, self.token_ids], 1)

    @property
    def attention_mask(self) -> Tensor:
        """0 on the padding of `input_ids`. Positions are `(mask.cumsum(1) - 1).clamp(min=0)`."""
        for row, restarts in enumerate(self.contexts or ()):
            if restarts:
                raise ValueError(
                    f"row {row} is not one sequence: a turn's context does not extend the last."
                    " Use episodes.sequences(), or model.score"
                )
        sizes = [len(ids) for ids in self.prompt_ids]
        place = torch.arange(-max(sizes, default=0), self.mask.shape[1], device=self.mask.device)
        first = -self.lengths.new_tensor(sizes)
        return ((place >= first[:, None]) & (place < self.lengths[:, None])).long()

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


def checked_columns(columns: Columns | None, count: int, each: int = 1) -> dict[str, list[Any]]:
    """Columns of `count` entries as lists, with every entry repeated `each` times."""
    if not isinstance(columns, Mapping | None):
        raise TypeError(f"columns must be a dict of lists, not {type(columns).__name__}")
    lists = {}
    for name, given in (columns or {}).items():
        if name in REWARD_ARGUMENTS:
            raise ValueError(f"a column cannot be called {name!r}: a reward gets that already")
        if isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Sized):
            raise TypeError(f"column {name!r} must be a list, not {type(given).__name__}")
        if len(given) != count:
            raise ValueError(f"column {name!r} has {len(given)} entries for {count} prompts")
        entries = given.tolist() if hasattr(given, "tolist") else given
        lists[name] = [entry for entry in entries for _ in range(each)]
    return lists


def fresh_groups(count: int) -> Tensor:
    """Ids that no other call or rank will give, whatever the seed."""
    return secrets.randbits(62) + torch.arange(count)


def padding_id(tokenizer: Any) -> int:
    choices = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return next(token for token in choices if token is not None)
