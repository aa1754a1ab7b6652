"""What a critic reads at each state, and the rows that it learns from."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from lmcredit.episodes.outcomes import TokenRewards
from lmcredit.episodes.record import Chat, Episodes, padding_id
from lmcredit.episodes.rewards import Reward, call_reward
from lmcredit.model.actor_critic import ActorCritic

_TOKENS_AT_ONCE = 2**14


class Row(NamedTuple):
    """An episode of n tokens at its n + 1 states, unpadded. `stacked` makes a batch of the same."""

    states: Tensor  # [n + 1, D], the policy's
    logprobs: Tensor  # [n + 1], of the token that led here; 0 if the policy did not choose it
    scores: Tensor  # [n + 1], what a `Judge` says of the prefix; NaN where none was asked
    rewards: Tensor  # [n + 1], for the token that follows
    mask: Tensor  # [n + 1], true where an action follows
    length: Tensor  # n
    cut: Tensor  # whether the last state's value stands in for the rest
    fold: Tensor  # the member of the critic that never trains on it; -1 if all may


def stacked(rows: Sequence[Row]) -> Row:
    fields = zip(*rows, strict=True)
    return Row(*(pad_sequence(list(x), True) if x[0].ndim else torch.stack(x) for x in fields))


def batches(sizes: Sequence[int], times: int = 1) -> Iterator[list[int]]:
    """The indices of `sizes`, longest first, in batches that hold a bounded number of states."""
    order, done = sorted(range(len(sizes)), key=lambda index: -sizes[index]), 0
    while done < len(order):
        count = max(1, times * _TOKENS_AT_ONCE // (sizes[order[done]] + 1))
        yield order[done : done + count]
        done += count


class Judge(Protocol):
    """A number for a prefix, from outside the policy."""

    def every(self, episodes: Episodes) -> Tensor:
        """`[B, T + 1]`, for each prefix of each row; NaN for one that it passes over."""

    def last(self, episodes: Episodes) -> Tensor:
        """`[B]`, what `every` gives at each row's end."""


class PrefixScores(NamedTuple):
    """The reward of the text so far, after every `stride` tokens, at most `calls` times a row."""

    reward: Reward
    stride: int
    calls: int

    def every(self, episodes: Episodes) -> Tensor:
        lengths = torch.arange(episodes.mask.shape[1] + 1, device=episodes.mask.device)
        asked = self._asks(lengths) & (lengths <= episodes.lengths[:, None])
        scores = torch.full(asked.shape, torch.nan, device=asked.device)
        for part in asked.nonzero().split(1024):
            rows, ends = part.T
            scores[rows, ends] = self.last(prefixes(episodes, rows, ends))
        return scores

    def last(self, episodes: Episodes) -> Tensor:
        asked = self._asks(episodes.lengths)
        scores = torch.full(asked.shape, torch.nan, device=asked.device)
        try:
            given = call_reward(self.reward, episodes[asked], torch.zeros_like(asked[asked]))
        except Exception as error:
            error.add_note("It was given unfinished texts; prefix_calls=0 fits without them.")
            raise
        scores[asked] = given.float().where(given.isfinite(), torch.nan)
        return scores

    def _asks(self, lengths: Tensor) -> Tensor:
        return (lengths > 0) & (lengths % self.stride == 0) & (lengths <= self.stride * self.calls)


def prefixes(
    episodes: Episodes, rows: Tensor, lengths: Tensor, last: Tensor | None = None
) -> Episodes:
    """Each of `rows`, cut off at its entry of `lengths`. `last` replaces their last tokens."""
    whole = episodes[rows]
    kept = torch.arange(whole.mask.shape[1], device=lengths.device) < lengths[:, None]
    ids = whole.token_ids.where(kept, padding_id(whole.tokenizer))
    if last is not None:
        ids.scatter_(1, lengths[:, None] - 1, last[:, None])
    contexts = whole.contexts and [
        own and {start: context for start, context in own.items() if start < length}
        for own, length in zip(whole.contexts, lengths.tolist(), strict=True)
    ]
    return dataclasses.replace(
        whole,
        token_ids=ids,
        mask=whole.mask & kept,
        lengths=lengths,
        truncated=torch.ones_like(whole.truncated),
        messages=whole.messages and [chat and Chat(chat.prompt) for chat in whole.messages],
        contexts=contexts,
        logprobs=None,
        sampling_logprobs=None,
        values=None,
        bootstrap=None,
    )


class Reader(NamedTuple):
    """Turns episodes into rows: the hidden `layers`, through `prepare`, and a `judge`'s numbers."""

    model: ActorCritic
    layers: tuple[int, ...]
    prepare: Callable[[Tensor], Tensor] = lambda states: states
    judge: Judge | None = None

    @torch.no_grad()
    def rows(self, episodes: Episodes, progress: bool = False) -> list[Row]:
        """Rows that earn nothing and are in no fold: see `labelled`."""
        episodes, found = episodes.to(self.model.device), {}
        mask, none = pad(episodes.mask, (0, 1)), episodes.lengths.new_tensor(-1)
        with tqdm(
            total=len(mask), desc="reading", unit="row", leave=False, delay=1, disable=not progress
        ) as bar:
            for chosen in batches(episodes.lengths.tolist()):
                for row, (states, *own) in zip(chosen, self._read(episodes[chosen]), strict=True):
                    logprobs, scores, actions = (x[: len(states)] for x in (*own, mask[row]))
                    ending = episodes.lengths[row], episodes.truncated[row]
                    found[row] = Row(states, logprobs, scores, 0 * logprobs, actions, *ending, none)
                bar.update(len(chosen))
        return [found[row] for row in range(len(mask))]

    def _read(self, episodes: Episodes) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        sizes = episodes.lengths + 1
        drawn = episodes.sampling_logprobs
        if drawn is None:
            drawn = self.model.sampling_odds(episodes).taken
        logprobs = pad(drawn.float().clamp(min=-100), (1, 0))
        states = logprobs.new_zeros(int(sizes.sum()), 0)
        if self.layers:  # as if cut off, a row has a state after its last token too
            whole = dataclasses.replace(episodes, truncated=torch.ones_like(episodes.truncated))
            states = self.prepare(self.model.hidden_states(whole, self.layers)[0])
        scores = self.judge.every(episodes) if self.judge else torch.full_like(logprobs, torch.nan)
        return zip(states.split(sizes.tolist()), logprobs, scores.to(logprobs), strict=True)


def labelled(rows: Sequence[Row], paid: TokenRewards, folds: Tensor) -> list[Row]:
    """The rows with their rewards, their ending under `paid`, and their folds `[B]`."""
    device = rows[0].mask.device
    rewards, mask = (pad(x.to(device), (0, 1)) for x in (paid.rewards.float(), paid.mask))
    cut = torch.as_tensor(paid.truncated, device=device).expand(len(rows))
    return [
        row._replace(rewards=r[: len(row.mask)], mask=m[: len(row.mask)], cut=c, fold=fold)
        for row, r, m, c, fold in zip(rows, rewards, mask, cut, folds.to(device), strict=True)
    ]
