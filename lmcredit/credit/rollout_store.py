"""A rollout file, checked and tokenised in one pass and then kept on disk."""

import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoTokenizer

from lmcredit.episodes.encoding import Encoder
from lmcredit.episodes.files import at_line, read_records
from lmcredit.episodes.keys import option
from lmcredit.episodes.outcomes import TRUNCATION_CHOICES, TokenRewards
from lmcredit.episodes.prompts import context_length
from lmcredit.episodes.record import Episodes
from lmcredit.episodes.rows import Fate, Row, RowReader, fingerprint
from lmcredit.estimators import checks
from lmcredit.estimators.rewards import place_step_scores
from lmcredit.model.storage import loading

_CHUNK_TOKENS, _CHUNK_ROWS = 2**16, 512  # the tokens include padding


class Limits(NamedTuple):
    context: float
    vocabulary: int


class Store:
    """The rows lie in a temporary file. Memory holds the six numbers a row that are set up here."""

    def __init__(self, path: Path, tokenizer: Any, limits: Limits, spool: IO[bytes]) -> None:
        self.path, self.tokenizer, self.limits, self._spool = path, tokenizer, limits, spool
        self._offsets, self.sizes = array("q"), array("q")
        self.groups, self.texts = array("q"), array("q")  # fingerprints
        self.scores = array("d")  # NaN if dropped
        self.actions = array("q")
        self.fates: Counter[Fate] = Counter()

    def add(self, row: Row) -> None:
        self._require_fit(row)
        self._offsets.append(self._spool.tell())
        pickle.dump(row, self._spool)
        self.sizes.append(row.size)
        self.groups.append(row.group)
        self.texts.append(fingerprint(row.encoded[:2]))
        self.scores.append(torch.nan if row.fate is Fate.DROPPED else sum(row.rewards))
        self.actions.append(sum(row.encoded.actions))
        self.fates[row.fate] += 1

    def __len__(self) -> int:
        return len(self._offsets)

    def rows(self, numbers: Iterable[int]) -> list[Row]:
        rows = []
        for number in numbers:
            self._spool.seek(self._offsets[number])
            rows.append(pickle.load(self._spool))
        return rows

    def chunks(self, numbers: Iterable[int] | None = None) -> Iterator[list[int]]:
        """These rows, or all, in order and a bounded number of tokens at a time."""
        chunk: list[int] = []
        longest = 0
        for number in range(len(self)) if numbers is None else numbers:
            longest = max(longest, self.sizes[number])
            if chunk and (len(chunk) == _CHUNK_ROWS or (len(chunk) + 1) * longest > _CHUNK_TOKENS):
                yield chunk
                chunk, longest = [], self.sizes[number]
            chunk.append(number)
        yield chunk

    def batch(self, rows: list[Row]) -> tuple[Episodes, TokenRewards]:
        """In these episodes `truncated` marks the rows to bootstrap. The rewards are float64."""
        episodes = Episodes.from_ids(
            [row.encoded.prompt for row in rows],
            [row.encoded.completion for row in rows],
            self.tokenizer,
            truncated=[row.bootstrapped for row in rows],
            actions=[row.encoded.actions for row in rows],
            groups=[row.group for row in rows],
        )
        mask, most = episodes.mask, max(len(row.rewards) for row in rows)
        table = [row.rewards + [0.0] * (most - len(row.rewards)) for row in rows]
        scores = torch.tensor(table, dtype=torch.float64)
        by_turn = torch.tensor([len(row.rewards) > 1 for row in rows])
        steps = (~mask).cumsum(1) * by_turn[:, None]
        rewards = place_step_scores(scores * mask.any(1, keepdim=True), mask, steps)
        scored = torch.tensor([row.fate in (Fate.FINISHED, Fate.ENDED) for row in rows])
        total = scores.sum(1).where(scored, 0)
        return episodes, TokenRewards(rewards, mask, episodes.truncated, None, total, scored)

    def require_fit(self, limits: Limits) -> None:
        """Check the rows again, if the loaded model takes less than its files had said."""
        if limits.context < self.limits.context or limits.vocabulary < self.limits.vocabulary:
            self.limits = limits
            for chunk in self.chunks():
                for row in self.rows(chunk):
                    with at_line(self.path, row.line):
                        self._require_fit(row)

    def _require_fit(self, row: Row) -> None:
        context, vocabulary = self.limits
        if row.size > context:
            raise ValueError(f"{row.size:,} tokens are past the model's context of {context:,}")
        ids = row.encoded.prompt + row.encoded.completion
        for token in (min(ids), max(ids)):
            if not 0 <= token < vocabulary:
                raise ValueError(f"the token id {token} is outside the model's {vocabulary:,}")


@contextmanager
def open_rollouts(
    path: Path, model: str, renamed: Mapping[str, str], on_truncation: str | None, has_critic: bool
) -> Iterator[Store]:
    """Read the whole file with the model's tokenizer, and stop at the first bad row."""
    if on_truncation is not None:
        checks.check_choice("on_truncation", on_truncation, TRUNCATION_CHOICES)
    if on_truncation == "bootstrap" and not has_critic:
        raise ValueError(
            "--on-truncation bootstrap needs a critic: use --estimator gae or n-step (gae with"
            " --lam 1 is Monte Carlo), or choose end or drop"
        )
    if not path.exists() or path.is_dir():
        raise ValueError(f"there is no file {path}")
    with loading(model):
        tokenizer = AutoTokenizer.from_pretrained(model)
    limits = _limits(model, tokenizer)
    reader = RowReader(Encoder(tokenizer, limits.context), renamed, on_truncation, has_critic)
    unseen = dict(renamed)
    with tempfile.TemporaryFile() as spool:
        store = Store(path, tokenizer, limits, spool)
        with progress("checking") as bar:
            for line, record in read_records(path):
                with at_line(path, line):
                    store.add(reader.read(line, record))
                unseen = {name: key for name, key in unseen.items() if key not in record}
                bar.update()
        if not len(store):
            raise ValueError(f"{path} has no rows")
        for name, key in unseen.items():
            raise ValueError(f"{option(name)} is {key!r}, but no row of {path} has that key")
        if store.fates[Fate.DROPPED] == len(store):
            raise ValueError(f"every row of {path} was cut off, so dropping them leaves nothing")
        yield store


def progress(doing: str, total: int | None = None) -> tqdm:
    """A bar that shows only on a terminal, and only for slow work."""
    return tqdm(desc=doing, total=total, unit="row", leave=False, delay=1, disable=None)


def _limits(model: str, tokenizer: Any) -> Limits:
    try:
        config = AutoConfig.from_pretrained(model)
    except (OSError, ValueError):  # a folder with only a tokenizer, or an adapter
        return Limits(tokenizer.model_max_length, len(tokenizer))
    vocabulary = getattr(config.get_text_config(decoder=True), "vocab_size", len(tokenizer))
    return Limits(context_length(config), vocabulary)
