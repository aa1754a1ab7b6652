"""How good a critic is, found without knowing the true values.

With δ = γ·V̂(after the token) − V̂(before it) and p the token's probability, the critic's credit is
c·D, where D = (1 − p)·δ. Let D′ be the same for a second token drawn at that state. The two are
alike but for this: only the first can move the return G. So, A being the true advantage,

    E[(D − D′)·(G − V̂)] = E[D·A]          Σ_t E[A²] = Var(G₀ | prompt)

which give the best c = E[D·A] / E[D²], and the advantage R² = 1 − E[(c·D − A)²] / E[A²].
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmcredit.credit.critic.inputs import Reader, Row, batches, prefixes, stacked
from lmcredit.episodes.record import Episodes
from lmcredit.estimators.returns import mc_returns
from lmcredit.model.rivals import Rivals, draw_rivals
from tabular.rules import td_error

AUDITED_ROWS = 384
_RIVALS = 32  # a row, on average, at most
_FEWEST_ROWS, _STANDARD_ERRORS = 20, 3.0  # to be trusted

Members: TypeAlias = Callable[[Row], Tensor]  # a batch's values by each member, [K, B, T + 1]


class Quality(NamedTuple):
    """A critic's figures on rows that it was not trained on."""

    explained_variance: float  # of the returns, among rows of one prompt
    advantage_r2: float  # of its token credit: 1 is exact, and 0 is as good as saying 0
    advantage_r2_error: float  # one standard error
    trusted: bool  # whether that credit is clearly better than saying 0
    scale: float  # c: the credit is c·(1 − p)·δ; 0 unless it is trusted

    def __str__(self) -> str:
        return (
            f"explained variance {self.explained_variance:.2f} within prompts, advantage R²"
            f" {self.advantage_r2:.2f} ± {self.advantage_r2_error:.2f};"
            f" its token credit is {'trusted' if self.trusted else 'not trusted'}"
        )


@torch.no_grad()
def held_out_values(members: Members, rows: Sequence[Row]) -> Tensor:
    """`[B, T + 1]`: each row by the member that never saw it, or by their mean if none did."""
    sizes = [len(row.mask) for row in rows]
    values = rows[0].logprobs.new_zeros(len(rows), max(sizes))
    for chosen in batches(sizes):
        found = _by_fold(members, stacked([rows[index] for index in chosen]))
        values[chosen, : found.shape[1]] = found
    return values


def _by_fold(members: Members, batch: Row) -> Tensor:
    values = members(batch).to(batch.logprobs.dtype)
    own = values[batch.fold % len(values), torch.arange(len(batch.fold), device=values.device)]
    return own.where(batch.fold[:, None] >= 0, values.mean(0))


def steps(values: Tensor, gamma: float) -> Tensor:
    """δ `[B, T]` from values `[B, T + 1]`. No reward enters, so no error of the critic's can land
    on the last token and pass for credit."""
    return td_error(0.0, gamma, values[:, 1:], values[:, :-1])


def surprise(logprobs: Tensor) -> Tensor:
    """1 − p."""
    return -logprobs.clamp(max=0).expm1()


@torch.no_grad()
def audit(
    members: Members, reader: Reader, episodes: Episodes, rows: Sequence[Row], gamma: float
) -> Quality:
    """The quality on these episodes, which `reader` made into `rows`."""
    values = held_out_values(members, rows)
    logprobs, rewards, mask = (
        pad_sequence([getattr(row, name) for row in rows], True)
        for name in ("logprobs", "rewards", "mask")
    )
    rewards, mask, before = rewards[:, :-1], mask[:, :-1], values[:, :-1]
    # A cut row counts as earning its first value: its last would confirm the critic's own steps.
    cut = torch.stack([row.cut for row in rows])
    returns = mc_returns(rewards, mask, gamma=gamma, truncated=cut, bootstrap=values[:, 0])
    numbers: dict[tuple[int, ...], int] = {}
    prompts = [numbers.setdefault(tuple(ids), len(numbers)) for ids in episodes.prompt_ids]
    groups = torch.tensor(prompts, device=mask.device)
    explained, variance = _within_prompts(returns, before, mask, groups)

    chosen = torch.randperm(len(rows), device="cpu")[:AUDITED_ROWS]
    doubt = surprise(logprobs[chosen, 1:])
    returns, mask, before = returns[chosen], mask[chosen], before[chosen]
    credit = (doubt * steps(values[chosen], gamma)).where(mask, 0)
    share = min(1.0, _RIVALS * len(chosen) / max(1.0, float(doubt.sum())))
    wanted = mask & (torch.rand(mask.shape, device="cpu") < share).to(mask.device)
    rival = credit.clone()
    episodes, rows = episodes[chosen].to(mask.device), [rows[index] for index in chosen.tolist()]
    for rivals in draw_rivals(reader.model, episodes, wanted, reader.layers):
        at = rivals.rows, rivals.positions
        after = _values_after(members, reader, episodes, rows, rivals)
        rival[at] = surprise(rivals.logprobs).to(after) * td_error(0.0, gamma, after, before[at])

    discount = gamma ** (2.0 * (mask.cumsum(1) - 1).clamp(min=0))
    contrast = (credit - rival.where(wanted, 0) / share).double()
    agreement = (discount * contrast * (returns - before).where(mask, 0)).sum(1)
    size = (discount * credit.double().square()).sum(1)
    return _verdict(explained, agreement, size, variance[chosen])


def _within_prompts(
    returns: Tensor, values: Tensor, mask: Tensor, groups: Tensor
) -> tuple[float, Tensor]:
    """The explained variance, and each row's estimate of Var(G₀ | prompt).

    A prompt's only row is measured from the critic's first value, which can only add to that.
    """
    returns, values = returns.double(), values.double()
    first = mask & (mask.cumsum(1) == 1)
    count = groups.bincount()[groups, None]
    start = values.where(first, 0).sum(1, keepdim=True)

    def squares(x: Tensor, where: Tensor, alone: Tensor | float) -> Tensor:
        sums, sizes = (groups.bincount(y.sum(1).double()) for y in (x.where(where, 0), where))
        centre = (sums / sizes)[groups, None].where(count > 1, alone)
        return (x - centre).where(where, 0).square().sum(1)

    total, missed = squares(returns, mask, start).sum(), squares(returns - values, mask, 0).sum()
    variance = squares(returns, first, start) * (count / (count - 1).clamp(min=1))[:, 0]
    return float(1 - missed / total) if total > 0 else 0.0, variance


def _values_after(
    members: Members, reader: Reader, episodes: Episodes, rows: Sequence[Row], rivals: Rivals
) -> Tensor:
    """`[N]`: the value of each row's prefix, were the rival its next token."""
    lengths, found = rivals.positions + 1, rows[0].logprobs.new_zeros(len(rivals.rows))
    for chosen in batches(lengths.tolist()):
        owners, _, tokens, logprobs, states = (x[chosen] for x in rivals)
        ends, scores = lengths[chosen], torch.full_like(found[chosen], torch.nan)
        if reader.judge:
            scores = reader.judge.last(prefixes(episodes, owners, ends, tokens))
        batch = stacked(
            [
                Row(*(x[: end + 1] if x.ndim else x for x in rows[owner]))
                for owner, end in zip(owners.tolist(), ends.tolist(), strict=True)
            ]
        )
        last = torch.arange(len(chosen), device=ends.device), ends
        new = reader.prepare(states), logprobs, scores
        for field, entries in zip((batch.states, batch.logprobs, batch.scores), new, strict=True):
            field[last] = entries.to(field)
        found[chosen] = _by_fold(members, batch)[last]
    return found


def _verdict(explained: float, agreement: Tensor, size: Tensor, variance: Tensor) -> Quality:
    """From each row's Σ D·A, Σ D² and Σ A², or rather their unbiased estimates."""
    count, total = len(size), float(variance.sum())
    if count < 2 or not total > 0 or not agreement.sum() > 0 or not size.sum() > 0:
        return Quality(explained, 0.0, 0.0, False, 0.0)
    scale = float(agreement.sum() / size.sum())
    gained = 2 * scale * agreement - scale**2 * size
    r2 = float(gained.sum()) / total
    error = float((gained - r2 * variance).std()) * count**0.5 / total
    clear = bool(agreement.mean() > _STANDARD_ERRORS * agreement.std() / count**0.5)
    trusted = clear and count >= _FEWEST_ROWS
    # A scale that chance could explain gives credit far worse than none, if the reward is noisy.
    return Quality(explained, min(r2, 1.0), error, trusted, scale if trusted else 0.0)
