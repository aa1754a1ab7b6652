"""Leaving an episode at one of its tokens, playing on to the end, and scoring the result."""

import dataclasses
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lmcredit.credit.judge import Judge
from lmcredit.episodes.outcomes import TRUNCATION_CHOICES, is_over, settle
from lmcredit.episodes.prompts import Encoder
from lmcredit.episodes.record import Chat, Episodes
from lmcredit.episodes.rewards import Reward
from lmcredit.estimators import checks
from lmcredit.model.forking import Fork, Rule
from lmcredit.model.interaction import Game, gather

_SCORED_TOGETHER = 512


class Turn(NamedTuple):
    context: list[int]
    ids: list[int]


class World(NamedTuple):
    """What answered the policy in multi-turn episodes."""

    environment: Callable[..., Any]  # makes a fresh one
    max_turns: int
    tools: Sequence[Any] | None


@dataclass(eq=False)
class Branch:
    """An episode that left `row` at its action number `step`."""

    row: int
    step: int
    turn: Fork  # what is left of the turn that it is writing
    game: Game | None
    tokens: list[int] = field(default_factory=list)  # all that was sampled for it
    need: int = 1  # the tokens that it is expected to take
    truncated: bool | None = None  # None until it ends


class Forker:
    """Forks `episodes` under the settings that they were sampled with.

    `model` is an `ActorCritic` or a `Server`. `evaluate` gives cut episodes their bootstrap.
    """

    def __init__(
        self,
        model: Any,
        episodes: Episodes,
        reward: Reward | None,
        *,
        max_new_tokens: int,
        on_truncation: str,
        stop_token_ids: Iterable[int] | None,
        seed: int | None,
        evaluate: Callable[[Episodes], Episodes] | None,
        world: World | None = None,
    ) -> None:
        checks.check_choice("on_truncation", on_truncation, TRUNCATION_CHOICES)
        checks.check_count("max_new_tokens", max_new_tokens)
        if on_truncation == "bootstrap" and evaluate is None:
            raise ValueError(
                "on_truncation='bootstrap' needs a trained critic; or choose 'end' or 'drop'"
            )
        if reward is None and world is None:
            raise ValueError("give a reward function, or an environment that pays rewards")
        self.model, self.episodes, self.world = model, episodes.to("cpu"), world
        self.max_new_tokens, self.on_truncation, self.evaluate = (
            max_new_tokens,
            on_truncation,
            evaluate,
        )
        self.judge = None if reward is None else Judge(reward)
        stops = episodes.sampling.stop_token_ids | model.stop_ids(stop_token_ids)
        sampling = episodes.sampling._replace(stop_token_ids=frozenset(stops))
        self.rule = Rule(episodes.temperature, sampling, model.tokenizer)
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.turns = self._turns()
        self._encoder = Encoder(model.tokenizer) if world else None

    def _turns(self) -> list[list[Turn]]:
        rows: list[list[Turn]] = [[] for _ in range(len(self.episodes))]
        masks = self.episodes.mask.tolist()
        for row, start, context, ids in self.episodes.sequences():
            turn: Turn | None = None
            for place, token in enumerate(ids):
                if not masks[row][start + place]:
                    turn = None
                    continue
                if turn is None or (self.world and self.rule.ends([], turn.ids)):
                    rows[row].append(turn := Turn(context + ids[:place], []))
                turn.ids.append(token)
            if len(rows[row]) > 1 and self.world is None:
                raise ValueError(
                    f"row {row} has several turns, and a fork would get no tool output or reply;"
                    " explain can replay them, given environment= and max_turns="
                )
        return rows

    def restore_stops(self) -> list[int]:
        """Give the end-of-text token back to the finished rows that lack a stop; returns those."""
        episodes, stop = self.episodes, self.model.tokenizer.eos_token_id
        rows = [
            row
            for row, (turns, cut) in enumerate(zip(self.turns, episodes.truncated, strict=True))
            if turns
            and not cut
            and not self.world
            and len(turns[0].ids) < self.max_new_tokens
            and not self.rule.ends([], turns[0].ids)
        ]
        if rows and (stop is None or self.rule.sampling.stop):
            raise ValueError(
                f"row {rows[0]} is finished, but ends in no stop token or stop string, so its forks"
                " would not end as it did. Keep the stop in the text, or give stop_token_ids"
            )
        if rows:
            token_ids, mask = pad(episodes.token_ids, (0, 1)), pad(episodes.mask, (0, 1))
            lengths = episodes.lengths.clone()
            for row in rows:
                place = int(mask[row].nonzero()[-1]) + 1
                token_ids[row, place], mask[row, place], lengths[row] = stop, True, place + 1
                self.turns[row][0].ids.append(stop)
            self.episodes = dataclasses.replace(
                episodes,
                token_ids=token_ids,
                mask=mask,
                lengths=lengths,
                logprobs=None,
                sampling_logprobs=None,
                values=None,
            )
        return rows

    def branches(
        self, row: int, step: int, count: int, *, differ: bool, limit: int | None = None
    ) -> list[Branch]:
        """Forks at a row's action, stratified among themselves. With `differ` none repeats it."""
        number, place = 0, step
        while number + 1 < len(self.turns[row]) and place >= len(self.turns[row][number].ids):
            number, place = number + 1, place - len(self.turns[row][number].ids)
        context, ids = self.turns[row][number]
        turn = Fork(context, ids[:place], limit or self.max_new_tokens - place)
        if differ:
            turn = turn._replace(excluded=ids[place], family=step * len(self.turns) + row)
        return [Branch(row, step, turn, self._replay(row, number)) for _ in range(count)]

    def original(self, row: int) -> Branch:
        """A row as it is, so that it is scored just as its forks are."""
        context, ids = self.turns[row][-1]
        game, cut = self._replay(row, len(self.turns[row])), bool(self.episodes.truncated[row])
        if game and not (game.over and game.finished != cut):
            raise ValueError(
                f"replayed, row {row} does not end as it did. Give the episodes' own max_turns and"
                " max_new_tokens, and an environment that answers as before"
            )
        return Branch(row, 0, Fork(context, ids, 0), game, truncated=cut)

    def _replay(self, row: int, turns: int) -> Game | None:
        if self.world is None:
            return None
        chat = self.episodes.messages[row] if self.episodes.messages else None
        prompt = chat.prompt if chat else self.episodes.prompt_ids[row]
        offered = {"row": row} | {name: own[row] for name, own in self.episodes.columns.items()}
        wanted = inspect.signature(self.world.environment).parameters
        game = Game(
            self.model,
            prompt,
            self.world.environment(**{name: offered[name] for name in wanted if name in offered}),
            max_turns=self.world.max_turns,
            max_new_tokens=self.max_new_tokens,
            tools=self.world.tools,
            encoder=self._encoder,
        )
        for number, (context, ids) in enumerate(self.turns[row][: turns + 1]):
            if game.over or game.context != context:
                raise ValueError(
                    f"replayed, turn {number} of row {row} does not follow the text that it did. A"
                    " fresh environment must answer as before (seed it from `row` or a column),"
                    " under the episodes' own max_turns and tools"
                )
            if number < turns:
                game.play(ids, not self.rule.ends([], ids))
        return game

    def play(
        self,
        branches: Sequence[Branch],
        budgets: dict[int, int] | None,
        progress: Callable[[int], object],
    ) -> None:
        """Play branches to their ends, all together, taking each token from its row's budget.

        A row's branches share it by their `need`. One that takes more goes on with what the others
        left over, which runs its text again, and stays unfinished if there is nothing.
        """
        live = list(branches)
        while True:
            live = [branch for branch in live if branch.truncated is None]
            needs = Counter[int]()
            for branch in live:
                needs[branch.row] += branch.need
            shares = (
                b.turn.limit if budgets is None else budgets[b.row] * b.need // needs[b.row]
                for b in live
            )
            funded = [(branch, share) for branch, share in zip(live, shares, strict=True) if share]
            if not (live := [branch for branch, _ in funded]):
                return
            forks = [b.turn._replace(limit=min(b.turn.limit, share)) for b, share in funded]
            temperature, sampling, _ = self.rule
            drawn = self.model.sample_forks(
                forks,
                temperature,
                sampling,
                sampling.stop_token_ids,
                self.generator,
                on_finish=lambda _, tokens: progress(tokens),
            )
            for branch, ids, cut in zip(live, *drawn, strict=True):
                self._extend(branch, ids, cut)
                if budgets is not None:
                    budgets[branch.row] -= len(ids)

    def _extend(self, branch: Branch, ids: list[int], cut: bool) -> None:
        turn, game = branch.turn, branch.game
        branch.tokens += ids
        branch.need = 1
        branch.turn = Fork(
            turn.context, turn.written + ids, turn.limit - len(ids), None, turn.family
        )
        if cut and branch.turn.limit:
            return
        if game is None:
            branch.truncated = cut
            return
        game.play(branch.turn.written, cut)
        if game.over:
            branch.truncated = not game.finished
        else:
            branch.turn = Fork(list(game.context), [], self.max_new_tokens, None, turn.family)

    def outcomes(self, branches: Sequence[Branch]) -> Tensor:
        """All that each ended branch earned, its bootstrap included; NaN if it is left out."""
        starts = range(0, len(branches), _SCORED_TOGETHER)
        parts = [self._outcomes(branches[start : start + _SCORED_TOGETHER]) for start in starts]
        return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64, device="cpu")

    def _outcomes(self, branches: Sequence[Branch]) -> Tensor:
        with torch.device("cpu"):
            episodes, earned = self._as_episodes(branches)
        over = is_over(episodes.truncated, self.on_truncation)
        scores, rest = torch.zeros(2, len(episodes), dtype=torch.float64, device="cpu")
        if self.judge:
            scores[over] = self.judge(episodes[over])
        if self.evaluate and self.on_truncation == "bootstrap" and not over.all():
            bootstrap = self.evaluate(episodes[~over]).bootstrap
            assert bootstrap is not None
            rest[~over] = bootstrap.to(rest)
        paid = settle(episodes, scores, earned, self.on_truncation)
        return (paid.rewards.sum(1) + rest).where(paid.mask.any(1), math.nan)

    def _as_episodes(self, branches: Sequence[Branch]) -> tuple[Episodes, Tensor | None]:
        sources = self.episodes
        columns = {name: [own[b.row] for b in branches] for name, own in sources.columns.items()}
        shared: dict[str, Any] = {"temperature": sources.temperature, "columns": columns}
        if self.world:
            return gather(self.model, [b.game for b in branches if b.game], **shared)[:2]
        episodes = Episodes.from_ids(
            [branch.turn.context for branch in branches],
            [branch.turn.written for branch in branches],
            self.model.tokenizer,
            truncated=[bool(branch.truncated) for branch in branches],
            **shared,
        )
        chats = [sources.messages[b.row] if sources.messages else None for b in branches]
        return dataclasses.replace(episodes, messages=[c and Chat(c.prompt) for c in chats]), None
