"""A rollout file read for one model, with what is done about each episode that was cut off."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from lmcredit.episodes.files import located
from lmcredit.episodes.keys import missing
from lmcredit.episodes.logs import Limits, Log, open_log
from lmcredit.episodes.outcomes import TRUNCATION_CHOICES, TokenRewards, is_over, settle
from lmcredit.episodes.prompts import context_length
from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks
from lmcredit.model.storage import loading


class Source:
    """A file may hold cut episodes with a score and without, so it takes two of `token_rewards`'
    choices: those that `end` count as finished, and `choice` is for the rest."""

    def __init__(self, log: Log, limits: Limits, on_truncation: str | None, has_critic: bool):
        self.log, self.limits, self._on_truncation = log, limits, on_truncation
        self.cut = torch.tensor(log.cut, dtype=torch.bool)
        scores, earned = (torch.tensor(x, dtype=torch.float64) for x in (log.scores, log.earned))
        self.has_score, self.totals = ~scores.isnan(), scores.nan_to_num() + earned
        self.choice = "bootstrap" if has_critic and on_truncation != "drop" else "drop"
        ends = on_truncation == "end" or (on_truncation is None and not has_critic)
        self.unended = self.cut & ~(self.has_score & ends)
        self.acted = torch.tensor(log.actions) > 0
        self.scored = is_over(self.unended, self.choice) & self.acted
        self.kept = self.scored | (self.acted & (self.choice == "bootstrap"))

    def paid(self, numbers: Iterable[int]) -> tuple[Episodes, TokenRewards]:
        """These episodes and their rewards in float64, as yet without a bootstrap."""
        numbers = list(numbers)
        episodes, scores, earned = self.log.batch(numbers)
        episodes = dataclasses.replace(episodes, truncated=self.unended[numbers])
        return episodes, settle(episodes, scores, earned, self.choice)

    def require_decided(self, keys: Mapping[str, str]) -> None:
        """Refuse the first episode whose outcome is unknown, or would be counted twice."""
        undecided = ~self.cut & ~self.has_score
        if self.choice == "drop" and self._on_truncation != "drop":
            undecided |= self.unended
        elif self._on_truncation is None:
            undecided |= self.cut & self.has_score
        for number in undecided.nonzero()[:1, 0].tolist():
            row = self.log.last_row(number)
            with located(self.log.path, row.place):
                if not self.cut[number]:
                    raise missing("reward", row.record, keys)
                raise ValueError(_SCORED if self.has_score[number] else _UNSCORED)
        if self.choice == "drop" and self.unended.all():
            raise ValueError(
                f"every row of {self.log.path} was cut off, so dropping them leaves nothing"
            )

    def describe(self) -> list[str]:
        """How many episodes were cut off, why, and what was done with them."""
        log, dropped = self.log, self.unended & (self.choice == "drop")
        nonzero = torch.tensor(log.scores).nan_to_num() != 0
        fates = {
            "kept the score and ended there": self.cut & ~self.unended,
            "bootstrapped": self.unended & ~dropped & ~nonzero,
            "bootstrapped, the score ignored": self.unended & ~dropped & nonzero,
            "dropped, with mask 0": dropped,
        }
        done = "; ".join(f"{int(x.sum()):,} {fate}" for fate, x in fates.items() if x.any())
        joined = f" in {len(log):,} episodes" * (len(log) < len(log.rows))
        actions = int(torch.tensor(log.actions)[~dropped].sum())
        lines = [
            f"{len(log.rows):,} rows{joined}, {actions:,} actions."
            f" {int(self.cut.sum()):,} truncated{': ' * bool(done)}{done}."
        ]
        if log.reasons:
            reasons = ", ".join(f"{count:,} {why}" for why, count in log.reasons.most_common())
            lines.append(f"Why they were cut off: {reasons}.")
        if silent := int((~self.acted & ~dropped).sum()):
            lines.append(f"Rows with no action to credit: {silent:,}.")
        return lines

    def describe_groups(self) -> str:
        sizes = torch.tensor(self.log.groups)[self.scored].unique(return_counts=True)[1]
        alone = int((sizes == 1).sum())
        note = f" Rows alone in their group, and so with advantage 0: {alone:,}." if alone else ""
        return f"Groups: {len(sizes):,}.{note}"


_UNSCORED = (
    "the row was cut off and has no reward, and this estimator has no critic to bootstrap from."
    " Score it, pass --on-truncation drop, or use --estimator gae"
)
_SCORED = (
    "the row was cut off and has a reward; that and a bootstrap would count its outcome twice. Pass"
    " --on-truncation bootstrap (the limit was only a budget: ignore the score), end (the limit is"
    " part of the task: keep it) or drop (leave the row out)"
)


@contextmanager
def open_source(
    path: Path, model: str, keys: Mapping[str, str], on_truncation: str | None, has_critic: bool
) -> Iterator[Source]:
    """Read and check the whole file, with only the model's tokenizer and configuration loaded."""
    if on_truncation is not None:
        checks.check_choice("on_truncation", on_truncation, TRUNCATION_CHOICES)
    if on_truncation == "bootstrap" and not has_critic:
        raise ValueError(
            "--on-truncation bootstrap needs a critic: use --estimator gae or n-step (gae with"
            " --lam 1 is Monte Carlo), or choose end or drop"
        )
    with loading(model):
        tokenizer = AutoTokenizer.from_pretrained(model)
    limits = _limits(model, tokenizer)
    with open_log(path, tokenizer, keys, limits) as log:
        source = Source(log, limits, on_truncation, has_critic)
        source.require_decided(keys)
        yield source


def _limits(model: str, tokenizer: Any) -> Limits:
    try:
        config = AutoConfig.from_pretrained(model)
    except (OSError, ValueError):  # a folder with only a tokenizer, or an adapter
        return Limits(tokenizer.model_max_length, len(tokenizer))
    vocabulary = getattr(config.get_text_config(decoder=True), "vocab_size", len(tokenizer))
    return Limits(context_length(config), vocabulary)
