"""Spending each episode's budget of forks, in rounds."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from lmcredit.credit import clues
from lmcredit.credit.attribution import Trail
from lmcredit.credit.critic import Critic
from lmcredit.credit.evidence import Evidence, Hint, Scale
from lmcredit.credit.forks import Branch, Forker
from lmcredit.credit.page.content import Alternative

_REPEATS = 16  # scores of each episode itself, where they may be random
# Each round's share of what is left, and the room that it leaves for forks longer than expected.
_ROUNDS = ((0.4, 1.6), (1.0, 1.1), (1.0, 1.3))


class Study:
    """Explains a few rows at a time. Later forks go where earlier ones found a change."""

    def __init__(
        self, forker: Forker, budget: int, critic: Critic | None, progress: Callable[[int], object]
    ) -> None:
        self.forker, self.budget, self.critic, self.progress = forker, budget, critic, progress
        self.low, self.high = math.inf, -math.inf
        self.rows: dict[int, Evidence] = {}
        self.edited: dict[int, np.ndarray] = {}
        # A reward that scores cut episodes can be asked about other unfinished text.
        scores_cuts = forker.on_truncation == "end" and bool(forker.episodes.truncated.any())
        self.may_edit = scores_cuts and not forker.world

    def run(self, rows: range) -> list[tuple[Trail, int]]:
        """Each row's trail, and the tokens sampled for it."""
        forker = self.forker
        if forker.judge:
            forker.judge.known.clear()  # to bound the memory
        self._start([row for row in rows if forker.turns[row]])
        budgets = dict.fromkeys(rows, self.budget)
        forks: dict[tuple[int, int], list[tuple[list[int], float]]] = defaultdict(list)
        for share, margin in _ROUNDS:
            wanting = [row for row in self.rows if budgets[row] > self.budget // 10]
            branches = [
                b for row in wanting for b in self._plan(row, int(share * budgets[row]), margin)
            ]
            forker.play(branches, budgets, self.progress)
            for branch, score in self._record(branches):
                forks[branch.row, branch.step].append((branch.tokens, score))
            if branches:
                self._follow_clues(np.array([score for own in forks.values() for _, score in own]))
        self.progress(sum(budgets.values()))
        if forker.world or (forker.judge and forker.judge.is_random):
            self._repeat_scores()
        tried = [evidence for evidence in self.rows.values() if evidence.tried.any()]
        if tried and not any(evidence.count.any() for evidence in tried):
            raise ValueError(
                "no fork has a score: each was cut off and dropped, or scored None. Raise budget"
                " or max_new_tokens, or choose on_truncation='end'"
            )
        return [(self._trail(row, forks), self.budget - budgets[row]) for row in rows]

    def _start(self, rows: list[int]) -> None:
        scores = self._outcomes([self.forker.original(row) for row in rows])
        scored = {
            row: score
            for row, score in zip(rows, scores.tolist(), strict=True)
            if not math.isnan(score)
        }
        self.rows, self.edited = {}, {}
        if not scored:
            return
        episodes = self.forker.episodes[list(scored)]
        episodes = dataclasses.replace(episodes, sampling=self.forker.rule.sampling)
        other = self.forker.model.sampling_odds(episodes).other.to("cpu", torch.float64).exp()
        for (row, score), chances, mask in zip(scored.items(), other, episodes.mask, strict=True):
            self.rows[row] = Evidence(chances[mask].numpy(), score)
        if self.critic:
            values, advantages = (x.to("cpu", torch.float64) for x in self.critic.predict(episodes))
            self._widen(values[episodes.mask].numpy())
            for row, before, steps, mask in zip(
                scored, values, advantages, episodes.mask, strict=True
            ):
                self.rows[row].hint = Hint(float(before[mask][0]), steps[mask].numpy())

    def _plan(self, row: int, tokens: int, margin: float) -> list[Branch]:
        forker, evidence = self.forker, self.rows[row]
        turns = forker.world.max_turns if forker.world else 1
        most = np.concatenate(
            [
                (turns - number) * forker.max_new_tokens - np.arange(len(turn.ids))
                for number, turn in enumerate(forker.turns[row])
            ]
        )
        costs = np.minimum(margin * evidence.costs(most), most)
        offset = float(torch.rand((), generator=forker.generator, device="cpu"))
        counts = evidence.plan(evidence.estimate(self._scale), costs, tokens, offset)
        return [
            dataclasses.replace(branch, need=math.ceil(costs[step]))
            for step in np.flatnonzero(counts).tolist()
            for branch in forker.branches(row, step, int(counts[step]), differ=True)
        ]

    def _record(self, branches: list[Branch]) -> Iterable[tuple[Branch, float]]:
        families = [
            list(group) for _, group in itertools.groupby(branches, lambda b: (b.row, b.step))
        ]
        # To keep the rest of a family whose long forks ran out of budget would favour short texts.
        whole = [family for family in families if all(b.truncated is not None for b in family)]
        ended = [branch for family in whole for branch in family]
        scores = self._outcomes(ended)
        parts = np.split(scores, np.cumsum([len(family) for family in whole]))
        for family, part in zip(whole, parts, strict=False):
            texts = [branch.tokens for branch in family]
            self.rows[family[0].row].add(
                family[0].step, texts, part, self.forker.model.stratifies_forks
            )
        return zip(ended, scores.tolist(), strict=True)

    def _follow_clues(self, scores: np.ndarray) -> None:
        """Weigh the clues by how well they foretell all the forks so far, which got `scores`."""
        judge, seen = self.forker.judge, np.sort(scores[~np.isnan(scores)])
        if not (self.may_edit and len(seen)) or not judge or judge.is_random:
            return
        try:
            for row, evidence in self.rows.items():
                if row not in self.edited and clues.are_worth_it(evidence.other, self.budget):
                    self.edited[row] = clues.edited_scores(self.forker, row)
        except Exception:  # the reward owes nothing to a text that the model could not have written
            self.may_edit = False
            return
        found = [(self.rows[row], clues.features(own, seen)) for row, own in self.edited.items()]
        weights = clues.weights(evidence.equations(self._scale, own) for evidence, own in found)
        for evidence, own in found:
            evidence.clued = weights @ own

    def _repeat_scores(self) -> None:
        """Where the reward is random, a text's own worth is an estimate too."""
        again = [self.forker.original(row) for row in self.rows for _ in range(_REPEATS - 1)]
        repeats = self._outcomes(again).reshape(len(self.rows), _REPEATS - 1)
        scores = np.column_stack([[evidence.score for evidence in self.rows.values()], repeats])
        variances = np.nanvar(scores, 1) * _REPEATS / (_REPEATS - 1)
        for evidence, own, variance in zip(self.rows.values(), scores, variances, strict=True):
            evidence.rescore(own[~np.isnan(own)], max(variance, variances.mean()))

    def _outcomes(self, branches: list[Branch]) -> np.ndarray:
        scores = self.forker.outcomes(branches).numpy()
        self._widen(scores[~np.isnan(scores)])
        return scores

    def _widen(self, scores: np.ndarray) -> None:
        self.low, self.high = scores.min(initial=self.low), scores.max(initial=self.high)

    @property
    def _scale(self) -> Scale:
        """While all scores agree, nothing says how far others could lie; they count as 1 away."""
        return Scale(self.low, self.high - self.low or 1.0)

    def _trail(
        self, row: int, forks: dict[tuple[int, int], list[tuple[list[int], float]]]
    ) -> Trail:
        if row not in self.rows:
            return Trail(np.full(1, np.nan), np.zeros(1), np.zeros(0), np.zeros(0), np.zeros(0), {})
        low, width = self._scale
        posterior, errors, *_ = self.rows[row].estimate(self._scale)
        values, variances = posterior.values
        sizes = [len(turn.ids) for turn in self.forker.turns[row]]
        turns = np.repeat(np.arange(len(sizes)), sizes)
        trail = Trail(
            low + width * values, width**2 * variances, posterior.links, width * errors, turns, {}
        )
        for step in range(len(errors)):
            if trail.total(step, step + 1).stands_out:
                trail.alternatives[step] = _alternatives(
                    forks[row, step], self.forker.model.tokenizer
                )
        return trail


def _alternatives(forks: list[tuple[list[int], float]], tokenizer: Any) -> list[Alternative]:
    """The commonest first tokens of one action's forks."""
    by_token = defaultdict(list)
    for ids, score in forks:
        if not math.isnan(score):
            by_token[ids[0]].append((ids, score))
    found = []
    for token, own in sorted(by_token.items(), key=lambda item: -len(item[1]))[:4]:
        scores = np.array([score for _, score in own])
        typical = own[np.abs(scores - scores.mean()).argmin()][0]
        example = tokenizer.decode(typical[:60], skip_special_tokens=True)
        found.append(
            Alternative(tokenizer.decode([token]), len(own), float(scores.mean()), example)
        )
    return found
