"""Per-token credit for every row of a rollout file, a chunk at a time."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TextIO

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmcredit.credit.page import Page, credit_page
from lmcredit.credit.rollout_store import Store, progress
from lmcredit.episodes.outcomes import TokenRewards
from lmcredit.episodes.record import Episodes
from lmcredit.episodes.rows import Fate, Row
from lmcredit.estimators import checks
from lmcredit.estimators.groups import grpo, rloo
from lmcredit.estimators.returns import gae, mc_returns, n_step_returns
from lmcredit.estimators.statistics import moments, pooled

if TYPE_CHECKING:
    from lmcredit.credit.rollout_critic import Critic

_GROUP_RULES = {"grpo": grpo, "rloo": rloo}
_PAGE_TOKENS = 200_000


@dataclass(frozen=True)
class Estimator:
    name: str
    gamma: float = 1.0
    lam: float | None = None
    n: int | None = None

    def __post_init__(self) -> None:
        checks.check_number("--gamma", self.gamma, 0, 1)
        if self.lam is not None:
            checks.check_number("--lam", self.lam, 0, 1)
            if not self.needs_critic:
                raise ValueError(f"--lam is for gae and n-step; {self.name} has no λ")
        if self.n is not None:
            checks.check_count("--n", self.n)
            if self.name != "n-step":
                raise ValueError(f"--n is for --estimator n-step, not {self.name}")

    @property
    def needs_critic(self) -> bool:
        return self.name in ("gae", "n-step")

    def with_values(self, paid: TokenRewards, values: Tensor) -> tuple[Tensor, Tensor]:
        """(advantages, returns). What was not given keeps the estimator's own default."""
        given = {name: x for name, x in (("lam", self.lam), ("n", self.n)) if x is not None}
        options = {"gamma": self.gamma, **given, **paid.ending}
        if self.name == "gae":
            return gae(paid.rewards, values, paid.mask, **options)
        returns = n_step_returns(paid.rewards, values, paid.mask, **options)
        return returns - values, returns


class Credited(NamedTuple):
    rows: list[Row]
    episodes: Episodes
    columns: dict[str, Tensor]  # each [B, T]
    spreads: Tensor  # [2, 3]: the `moments` of the returns, and of the critic's errors


def credit_chunks(
    store: Store, estimator: Estimator, critic: "Critic | None"
) -> Iterator[Credited]:
    by_row = None
    if estimator.name in _GROUP_RULES:
        scores, groups = torch.tensor(np.array(store.scores)), torch.tensor(np.array(store.groups))
        by_row = _GROUP_RULES[estimator.name](scores, groups, keep=~scores.isnan())
    for numbers in store.chunks():
        rows = store.rows(numbers)
        episodes, paid = store.batch(rows)
        earned = mc_returns(paid.rewards, paid.mask, gamma=estimator.gamma, truncated=False)
        columns = {"advantages": earned, "returns": earned}
        spreads = torch.zeros(2, 3, dtype=torch.float64)
        if by_row is not None:
            columns["advantages"] = by_row[numbers, None].where(paid.mask, 0)
        if critic is not None:
            values, bootstrap = (x.double() for x in critic.values(episodes, numbers))
            advantages, returns = estimator.with_values(paid._replace(bootstrap=bootstrap), values)
            columns = {"advantages": advantages, "returns": returns, "values": values}
            # A bootstrapped row's return is the critic's own guess, and would flatter it.
            judged = paid.mask & paid.scored[:, None]
            spreads = torch.stack([moments(x, judged, None) for x in (earned, earned - values)])
        yield Credited(rows, episodes, columns, spreads)


class Outcome(NamedTuple):
    first_rows: list[tuple[Row, Tensor]]  # with their advantages, for the page
    explained_variance: float
    replaced: set[str]  # the input's keys that were written over


def write_credit(
    store: Store, chunks: Iterator[Credited], out: TextIO | None, page_rows: int
) -> Outcome:
    fits_page = int((np.cumsum(store.sizes[:page_rows]) <= _PAGE_TOKENS).sum())
    first_rows: list[tuple[Row, Tensor]] = []
    spreads, replaced = [], set[str]()
    with progress("crediting", len(store)) as bar:
        for chunk in chunks:
            room = min(page_rows, max(fits_page, 1)) - len(first_rows)
            for row, advantages in zip(
                chunk.rows[:room], chunk.columns["advantages"], strict=False
            ):
                first_rows.append((row, advantages[: len(row.encoded.completion)].clone()))
            spreads.append(chunk.spreads.tolist())
            if out is not None:
                replaced |= _write(chunk, out)
            bar.update(len(chunk.rows))
    return Outcome(
        first_rows, _explained_variance(torch.tensor(spreads, dtype=torch.float64)), replaced
    )


def _write(chunk: Credited, out: TextIO) -> set[str]:
    columns = {"mask": chunk.episodes.mask.int(), **chunk.columns}
    arrays = {name: column.numpy() for name, column in columns.items()}
    replaced = set()
    for number, (row, tokens) in enumerate(zip(chunk.rows, chunk.episodes.tokens, strict=True)):
        added = {"tokens": tokens} | {
            k: x[number, : len(tokens)].tolist() for k, x in arrays.items()
        }
        replaced |= {key for key, value in added.items() if row.record.get(key, value) != value}
        out.write(json.dumps(row.record | added) + "\n")
    return replaced


def _explained_variance(spreads: Tensor) -> float:
    """1 − Var(G − V)/Var(G) over the whole file, from each chunk's moments."""
    variation, residual = (pooled(parts)[2] for parts in spreads.unbind(1))
    return float(1 - residual / variation) if variation > 0 else 0.0


def describe_rows(store: Store) -> list[str]:
    """How many rows were cut off, and what was done with them."""
    cut = {fate: store.fates[fate] for fate in Fate if fate is not Fate.FINISHED}
    fates = "; ".join(f"{count:,} {fate.value}" for fate, count in cut.items() if count)
    lines = [
        f"{len(store):,} rows, {sum(store.actions):,} actions."
        f" {sum(cut.values()):,} truncated{': ' * bool(fates)}{fates}."
    ]
    if silent := store.actions.count(0) - cut[Fate.DROPPED]:
        lines.append(f"Rows with no action to credit: {silent:,}.")
    return lines


def describe_groups(store: Store) -> str:
    kept = ~np.isnan(store.scores)
    sizes = np.unique(np.array(store.groups)[kept], return_counts=True)[1]
    alone = int((sizes == 1).sum())
    note = f" Rows alone in their group, and so with advantage 0: {alone:,}." if alone else ""
    return f"Groups: {len(sizes):,}.{note}"


def page_of(store: Store, outcome: Outcome, estimator: Estimator, summary: list[str]) -> Page:
    rows = [row for row, _ in outcome.first_rows]
    episodes, paid = store.batch(rows)
    cut = torch.tensor([row.fate is not Fate.FINISHED for row in rows])
    shown = [f"The first {len(rows):,} rows are shown."] * (len(rows) < len(store))
    return credit_page(
        dataclasses.replace(episodes, truncated=cut),
        {estimator.name: pad_sequence([x for _, x in outcome.first_rows], batch_first=True)},
        paid.scores.where(paid.scored, torch.nan),
        title=f"Credit for {store.path.name}",
        note=" ".join([*summary, *shown]),
    )
