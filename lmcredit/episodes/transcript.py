"""One episode's tokens as they are put together, and a batch of them as `Episodes`."""

import dataclasses
import itertools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lmcredit.episodes.record import Chat, Episodes


@dataclass
class Transcript:
    """A row of `Episodes`, whose docstring says what `contexts` are."""

    prompt: list[int]
    ids: list[int] = field(default_factory=list)
    actions: list[bool] = field(default_factory=list)
    turns: list[range] = field(default_factory=list)  # where each turn's actions lie
    contexts: dict[int, list[int]] = field(default_factory=dict)
    chat: Chat | None = None
    logprobs: list[float] | None = None  # the sampler's, one for each action

    @property
    def seen(self) -> list[int]:
        """The sequence that the policy has before it now."""
        start = next(reversed(self.contexts), 0)
        return self.contexts.get(start, self.prompt) + self.ids[start:]

    def append(self, ids: list[int], chosen: Sequence[bool] | bool) -> None:
        """Each unbroken run of chosen tokens is a turn."""
        flags = [chosen] * len(ids) if isinstance(chosen, bool) else chosen
        for flag, run in itertools.groupby(flags):
            start = len(self.actions)
            self.actions += run
            self.turns += [range(start, len(self.actions))] * flag
        self.ids += ids

    def show(self, context: list[int], said: Callable[[], list[int]]) -> None:
        """Make `context` what the next token follows. If it does not extend what the policy has
        seen, a new sequence starts, and `said()` is what the row keeps of it."""
        seen = self.seen
        if context[: len(seen)] == seen:
            self.append(context[len(seen) :], False)
        else:
            self.append(said(), False)
            self.contexts[len(self.ids)] = context

    def join(self, step: "Transcript") -> range:
        """Go on with a later model call of the same episode; gives where its tokens now lie."""
        pairs = enumerate(zip(self.seen, step.prompt[:-1], strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), len(step.prompt) - 1)
        self.show(step.prompt, lambda: step.prompt[shared:])
        start = len(self.ids)
        self.ids += step.ids
        self.actions += step.actions
        self.turns += [range(start + turn.start, start + turn.stop) for turn in step.turns]
        self.contexts |= {start + at: context for at, context in step.contexts.items()}
        if self.logprobs is not None:
            self.logprobs = None if step.logprobs is None else self.logprobs + step.logprobs
        return range(start, len(self.ids))

    def clip(self, limit: float) -> None:
        """Cut short what the policy was last given, so that it sees at most `limit` tokens."""
        if (excess := int(max(0, len(self.seen) - limit))) and len(self.ids) in self.contexts:
            self.contexts[len(self.ids)] = self.seen[:-excess]
        elif excess:
            del self.ids[-excess:], self.actions[-excess:]

    def set_logprobs(self, given: Sequence[float]) -> None:
        """From one for each action, or one for each token."""
        if len(given) == len(self.ids):
            given = list(itertools.compress(given, self.actions))
        if len(given) != sum(self.actions):
            raise ValueError(
                f"there are {len(given)} log-probs for {sum(self.actions)} actions. Text may"
                " tokenise differently from how it was sampled, so give the token ids"
            )
        self.logprobs = [float(logprob) for logprob in given]

    def longest(self) -> int:
        """The most tokens that the model is shown at once."""
        shown = [*{0: self.prompt, **self.contexts}.items()]
        sizes = [len(self.seen)]
        for (start, context), (following, _) in itertools.pairwise(shown):
            turns = self.turns_in(range(start, following))
            sizes.append(len(context) + (turns[-1].stop - start if turns else 0))
        return max(sizes)

    def turns_in(self, span: range) -> list[range]:
        ends = (
            bisect_left(self.turns, at, key=lambda x: x.start) for at in (span.start, span.stop)
        )
        return self.turns[slice(*ends)]


def as_episodes(rows: Sequence[Transcript], tokenizer: Any, **options: Any) -> Episodes:
    """`options` are those of `Episodes.from_ids`."""
    known = rows and all(row.logprobs is not None for row in rows)
    episodes = Episodes.from_ids(
        [row.prompt for row in rows],
        [row.ids for row in rows],
        tokenizer,
        actions=[row.actions for row in rows],
        sampling_logprobs=[_at_actions(row) for row in rows] if known else None,
        **options,
    )
    chats, contexts = [row.chat for row in rows], [dict(row.contexts) for row in rows]
    return dataclasses.replace(
        episodes,
        messages=chats if any(chats) else None,
        contexts=contexts if any(contexts) else None,
    )


def turn_numbers(rows: Sequence[Transcript], mask: Tensor) -> Tensor:
    """`[B, T]`: the turn of each action from 0, and 0 elsewhere."""
    numbers = torch.zeros_like(mask, dtype=torch.int64)
    for row, transcript in enumerate(rows):
        for number, turn in enumerate(transcript.turns[1:], 1):
            numbers[row, turn.start : turn.stop] = number
    return numbers


def _at_actions(row: Transcript) -> list[float]:
    logprobs = iter(row.logprobs or ())
    return [next(logprobs) if chosen else 0.0 for chosen in row.actions]
