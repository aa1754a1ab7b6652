"""A file of rollouts as episodes: all at once, or kept on disk and taken a chunk at a time."""

import dataclasses
import itertools
import math
import reprlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lmcredit.episodes.files import Spool, located, read_records, spooled
from lmcredit.episodes.keys import USUAL_KEYS, has_key, option, pick_fields
from lmcredit.episodes.prompts import Encoder
from lmcredit.episodes.record import REWARD_ARGUMENTS, Episodes, Sampling
from lmcredit.episodes.rows import Rollout, Row, RowReader, fingerprint
from lmcredit.episodes.transcript import Transcript, as_episodes
from lmcredit.estimators import checks

_CHUNK_TOKENS, _CHUNK_EPISODES = 2**16, 512  # the tokens include padding
_NOT_COLUMNS = {*REWARD_ARGUMENTS, *USUAL_KEYS["completion"], "messages"}


class Rollouts(NamedTuple):
    """`token_rewards(episodes, scores, earned=earned, on_truncation=...)` pays them."""

    episodes: Episodes
    scores: Tensor  # [B], for the outcome; NaN where the file has none
    earned: Tensor  # [B, T], the rewards of whole turns and steps, each on its last action


class Limits(NamedTuple):
    context: float = math.inf
    vocabulary: float = math.inf


def read_rollouts(
    path: str | Path,
    tokenizer: Any,
    *,
    keys: Mapping[str, str] | None = None,
    temperature: float | None = None,
) -> Rollouts:
    """The episodes of a log, in the order of their first rows.

    `keys` names other keys or dotted paths, as in `{"reward": "info.correct"}`. The rows' fields
    become `episodes.columns`. By default the `temperature` is the one that the rows state, or 1.
    """
    with open_log(Path(path), tokenizer, keys or {}) as log:
        rollouts = [log.rollouts[number] for number in range(len(log))]
        steps = [[log.rows[number] for number in rollout.spans] for rollout in rollouts]
        episodes, scores, earned = log.batch(range(len(log)))
    if temperature is None:
        stated = {row.fields.get("temperature", 1.0) for rows in steps for row in rows}
        if len(stated) > 1:
            raise ValueError(f"the rows of {path} differ in temperature; pass the one to score at")
        temperature = stated.pop()
    checks.check_number("temperature", temperature, low=0)
    records = [{key: x for row in rows for key, x in row.record.items()} for rows in steps]
    names = dict.fromkeys(key for record in records for key in record if key not in _NOT_COLUMNS)
    episodes = dataclasses.replace(
        episodes,
        temperature=temperature or 1.0,
        sampling=Sampling(top_k=0 if temperature else 1),
        columns={name: [record.get(name) for record in records] for name in names},
    )
    return Rollouts(episodes, scores.float(), earned.float())


class Log:
    """The rows and their episodes lie in temporary files. Memory holds a few numbers for each."""

    def __init__(self, path: Path, tokenizer: Any, rows: Spool[Row], rollouts: Spool[Rollout]):
        self.path, self.tokenizer, self.rows, self.rollouts = path, tokenizer, rows, rollouts
        self.sizes, self.actions, self.cut = array("q"), array("q"), array("b")
        self.groups, self.texts = array("q"), array("q")  # fingerprints
        self.scores, self.earned = array("d"), array("d")
        self.reasons: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self.rollouts)

    def add(self, rollout: Rollout) -> None:
        self.rollouts.append(rollout)
        tokens = rollout.transcript
        self.sizes.append(sum(map(len, (tokens.prompt, tokens.ids, *tokens.contexts.values()))))
        self.actions.append(sum(tokens.actions))
        self.cut.append(bool(rollout.cut))
        named = rollout.group is not None
        self.groups.append(fingerprint(rollout.group if named else {"prompt": tokens.prompt}))
        self.texts.append(fingerprint([tokens.prompt, tokens.ids]))
        self.scores.append(rollout.score)
        self.earned.append(sum(rollout.earned.values()))
        self.reasons.update(filter(None, [rollout.cut]))

    def last_row(self, number: int) -> Row:
        return self.rows[[*self.rollouts[number].spans][-1]]

    def chunks(self, numbers: Iterable[int] | None = None) -> Iterator[list[int]]:
        """These episodes, or all, in order and a bounded number of tokens at a time."""
        chunk: list[int] = []
        longest = 0
        for number in range(len(self)) if numbers is None else numbers:
            longest = max(longest, self.sizes[number])
            is_full = len(chunk) == _CHUNK_EPISODES or (len(chunk) + 1) * longest > _CHUNK_TOKENS
            if chunk and is_full:
                yield chunk
                chunk, longest = [], self.sizes[number]
            chunk.append(number)
        yield chunk

    def batch(self, numbers: Iterable[int]) -> Rollouts:
        """These episodes, with rewards in float64."""
        rollouts = {number: self.rollouts[number] for number in numbers}
        episodes = as_episodes(
            [rollout.transcript for rollout in rollouts.values()],
            self.tokenizer,
            truncated=[self.cut[number] for number in rollouts],
            groups=[self.groups[number] for number in rollouts],
        )
        earned = torch.zeros(episodes.mask.shape, dtype=torch.float64)
        for row, rollout in enumerate(rollouts.values()):
            for position, reward in rollout.earned.items():
                earned[row, position] = reward
        return Rollouts(episodes, earned.new_tensor([self.scores[n] for n in rollouts]), earned)

    def require_fit(self, limits: Limits) -> None:
        for number in range(len(self)):
            with located(self.path, self.last_row(number).place):
                _require_fit(self.rollouts[number].transcript, limits)


@contextmanager
def open_log(
    path: Path, tokenizer: Any, keys: Mapping[str, str], limits: Limits | None = None
) -> Iterator[Log]:
    """Read the whole file, and stop at the first bad row."""
    for name in keys:
        checks.check_choice("a name in keys", name, tuple(USUAL_KEYS))
    limits = limits or Limits()
    reader = RowReader(Encoder(tokenizer, limits.context), keys)
    with spooled() as rows, spooled() as rollouts:
        log = Log(path, tokenizer, rows, rollouts)
        episodes = _read_rows(path, keys, rows)
        for numbers in progress("checking", episodes):
            rollout = None
            for number in _in_step_order(path, rows, numbers):
                row = rows[number]
                with located(path, row.place):
                    rollout = reader.add(rollout, number, row)
                    if len(rollout.spans) == len(numbers):
                        _require_fit(rollout.transcript, limits)
                        log.add(rollout)
        yield log


def progress(doing: str, items: Iterable[Any] | None = None, total: int | None = None) -> tqdm:
    """A bar that shows only on a terminal, and only for slow work."""
    return tqdm(items, doing, total, unit="row", leave=False, delay=1, disable=None)


def _read_rows(path: Path, keys: Mapping[str, str], rows: Spool[Row]) -> list[list[int]]:
    """Fill `rows`; gives the numbers of each episode's."""
    episodes: dict[object, list[int]] = {}
    unseen = {name: key for name, key in keys.items() if key}
    for number, (place, record) in enumerate(progress("reading", read_records(path))):
        with located(path, place):
            fields = pick_fields(record, keys)
            rows.append(Row(place, record, fields))
        trajectory = (fingerprint(fields["trajectory"]),) if "trajectory" in fields else number
        episodes.setdefault(trajectory, []).append(number)
        unseen = {name: key for name, key in unseen.items() if not has_key(record, key)}
    if not episodes:
        raise ValueError(f"{path} has no rows")
    for name, key in unseen.items():
        raise ValueError(f"{option(name)} is {key!r}, but no row of {path} has that key")
    return list(episodes.values())


def _in_step_order(path: Path, rows: Spool[Row], numbers: list[int]) -> list[int]:
    if len(numbers) == 1:
        return numbers
    advice = (
        f"{option('step')} names the key that orders a trajectory's rows, and"
        f" {option('trajectory')}= makes each row an episode"
    )
    steps = []
    for number in numbers:
        place, _, fields = rows[number]
        if not isinstance(step := fields.get("step"), int | float):
            name = reprlib.repr(fields["trajectory"])
            problem = f"trajectory {name} has several rows, and this one has no number as its step"
            raise ValueError(f"{path}, {place}: {problem}. {advice}")
        steps.append((step, number, place))
    steps.sort()
    for (step, _, first), (same, _, place) in itertools.pairwise(steps):
        if step == same:
            raise ValueError(
                f"{path}, {place}: {first} is step {step} of this trajectory. {advice}"
            )
    return [number for _, number, _ in steps]


def _require_fit(transcript: Transcript, limits: Limits) -> None:
    if (size := transcript.longest()) > limits.context:
        raise ValueError(f"{size:,} tokens are past the model's context of {limits.context:,}")
    ids = [*transcript.prompt, *transcript.ids, *itertools.chain(*transcript.contexts.values())]
    for token in (min(ids), max(ids)):
        if not 0 <= token < limits.vocabulary:
            raise ValueError(f"the token id {token} is outside the model's {limits.vocabulary:,}")
