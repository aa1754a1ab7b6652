"""A critic that is fitted with no tuning, and knows how good it is."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from lmcredit.credit.critic.inputs import PrefixScores, Reader, Row, batches, labelled, prefixes
from lmcredit.credit.critic.network import MEMBERS, Ensemble, normalise
from lmcredit.credit.critic.own import Own, adopt
from lmcredit.credit.critic.quality import (
    AUDITED_ROWS,
    Members,
    Quality,
    audit,
    held_out_values,
    steps,
    surprise,
)
from lmcredit.credit.critic.training import Trainer, seeded
from lmcredit.episodes.files import staged
from lmcredit.episodes.outcomes import TRUNCATION_CHOICES, TokenRewards, token_rewards
from lmcredit.episodes.record import Episodes
from lmcredit.episodes.rewards import Reward, Scores, call_reward
from lmcredit.estimators import checks
from lmcredit.estimators.returns import mc_returns
from lmcredit.model.actor_critic import ActorCritic, split_values

FORMAT = "1"
_MAX_EPOCHS, _PATIENCE, _UPDATE_PASSES, _MANY_PROMPTS = 16, 3, 8, 50


class Prediction(NamedTuple):
    values: Tensor  # [B, T]
    advantages: Tensor  # [B, T]


class Critic:
    """Made by `fit_critic` or `Critic.load`. It reads its model's states under the present weights.

    A row that it was trained on is valued by the member that never saw it, and any other by all.
    """

    def __init__(self, members: Members, reader: Reader, on_truncation: str, gamma: float) -> None:
        self.on_truncation, self.gamma = on_truncation, gamma
        self._members, self._reader = members, reader
        self._trainer: Trainer[Ensemble] | None = None
        self._quality: Quality | None = None
        self._folds: dict[int, int] = {}  # by `_keys`
        self._recent: tuple[Episodes, list[Row]] | None = None  # to train on again, and to audit
        self._last: tuple[Tensor, list[Row]] | None = None  # the token ids read last, as rows

    @property
    def quality(self) -> Quality:
        """Held-out figures. After an `update`, the latest rows are audited when this is read."""
        if self._quality is None:
            assert self._recent is not None
            episodes, old = self._recent
            # The weights have moved since these rows were read. Their prefix scores have not.
            reader = self._reader._replace(judge=None) if self.prefix_stride else self._reader
            rows = [
                row._replace(states=now.states, scores=now.scores if reader.judge else row.scores)
                for row, now in zip(old, reader.rows(episodes), strict=True)
            ]
            with seeded(0, self._reader.model.device):  # looking must not change a training run
                self._quality = audit(self._members, self._reader, episodes, rows, self.gamma)
        return self._quality

    @property
    def prefix_stride(self) -> int:
        """The reward is called on a row's prefix after every so many tokens; 0 if never."""
        judge = self._reader.judge
        return judge.stride if isinstance(judge, PrefixScores) else 0

    def evaluate(self, episodes: Episodes) -> Episodes:
        """The episodes with this critic's values and bootstrap, and nothing else changed."""
        values, bootstrap = split_values(self._read(episodes)[0], episodes)
        return dataclasses.replace(episodes, values=values, bootstrap=bootstrap)

    def predict(self, episodes: Episodes) -> Prediction:
        """The values, and the best estimate of each token's advantage without the row's score:

            Â[t] = c·(1 − p[t])·(δ[t] + w·Σ_k 0.7^(k−1)·δ[t+k])

        c is `quality.scale`. A critic notices some of a token's effect only later, most of all from
        prefix scores, and w grows with what it misses.

        """
        quality, (values, logprobs) = self.quality, self._read(episodes)
        mask = episodes.mask
        now = steps(values, self.gamma).where(mask, 0)
        later = (mc_returns(now, mask, gamma=0.7, truncated=False) - now) / 0.7
        credit = now + (0.35 if self.prefix_stride else 0.1) * (1 - quality.advantage_r2) * later
        advantages = quality.scale * surprise(logprobs) * credit
        return Prediction(values[:, :-1].where(mask, 0), advantages.where(mask, 0))

    def update(self, episodes: Episodes, scores: Scores | Reward | TokenRewards) -> None:
        """Train a little on new episodes, mixed with recent ones. Call it before the policy's step.

        `scores` are as for `fit_critic`. Episodes that were just evaluated are not read again.
        """
        if not len(episodes):
            return
        paid = _paid(episodes, scores, self.on_truncation)
        known = self._last[1] if self._last and self._last[0] is episodes.token_ids else None
        device, self._last = self._reader.model.device, None
        with seeded(None, device):
            rows = _in_folds(episodes, known or self._reader.rows(episodes), paid)
            episodes, rows = _with_actions(episodes.to(device), rows)
            if not rows:
                return
            self._remember(episodes, rows)
            self._quality = None
            if self._trainer is None:
                return
            assert self._recent is not None
            pool, lam = self._recent[1], self._lam()
            for _ in range(_UPDATE_PASSES * math.ceil(len(rows) / 32)):
                # The newest rows come last, and are drawn most.
                places = (1 - torch.rand(32, device="cpu").square()) * (len(pool) - 1)
                self._trainer.step([pool[n] for n in places.round().long().tolist()], lam, 0.3)

    def save(self, file: str | Path) -> None:
        """Write one safetensors file. The model and the reward function are not in it."""
        if self._trainer is None:
            raise ValueError("a critic of your own has nothing to save; pass it as `own` again")
        judge = self._reader.judge
        settings = {
            "on_truncation": self.on_truncation,
            "gamma": self.gamma,
            "layers": self._reader.layers,
            "prefixes": judge[1:] if isinstance(judge, PrefixScores) else None,
            "quality": self.quality._asdict(),
        }
        folds = torch.tensor(list(self._folds.items()), dtype=torch.int64)
        tensors = self._trainer.average.state_dict() | {"folds": folds, "probe": self._probe()}
        with staged(Path(file)) as draft:
            save_file(tensors, draft, {"critic": FORMAT, "settings": json.dumps(settings)})

    @classmethod
    def load(cls, file: str | Path, model: ActorCritic, reward: Reward | None = None) -> Self:
        """A saved critic, for the model that it was saved with, and the `reward` if it reads it."""
        try:
            with safe_open(file, "pt") as stored:
                notes = stored.metadata() or {}
                tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged: {error}") from error
        if "critic" not in notes:
            raise ValueError(f"{file} was not written by Critic.save")
        if notes["critic"] != FORMAT:
            raise ValueError(
                f"{file} has format version {notes['critic']}, and this lmcredit reads {FORMAT};"
                " upgrade lmcredit"
            )
        settings, judge = json.loads(notes["settings"]), None
        if settings["prefixes"]:
            if reward is None:
                raise ValueError(f"{file} reads the reward of prefixes; pass its reward function")
            judge = PrefixScores(reward, *settings["prefixes"])
        with seeded(0, model.device):
            network = Ensemble(len(tensors["centre"]), judge.stride if judge else 0)
            folds, probe = dict(tensors.pop("folds").tolist()), tensors.pop("probe")
            network.load_state_dict(tensors)
            reader = _reader(model, settings["layers"], judge)
            critic = cls._around(network, reader, settings["on_truncation"], settings["gamma"])
        if max(reader.layers) > _depth(model) or not critic._recognises(probe):
            raise ValueError(f"{file} was saved with another model, whose states it reads")
        critic._folds, critic._quality = folds, Quality(**settings["quality"])
        return critic

    @classmethod
    def _around(cls, network: Ensemble, reader: Reader, on_truncation: str, gamma: float) -> Self:
        trainer = Trainer(network.to(reader.model.device), gamma)
        critic = cls(trainer.average, reader, on_truncation, gamma)
        critic._trainer = trainer
        return critic

    def _probe(self) -> Tensor:
        """The model's states on a fixed text. Another model's differ, and rounding's hardly do."""
        tokenizer, ids = self._reader.model.tokenizer, [1, 0, 1, 1, 0, 0]
        text = Episodes.from_ids([ids[:2]], [ids[2:]], tokenizer, truncated=True)
        states = self._reader._replace(judge=None).rows(text)[0].states
        return states.diff(dim=0).flatten().cpu()

    def _recognises(self, probe: Tensor) -> bool:
        now = self._probe()
        return now.shape == probe.shape and bool((now - probe).norm() <= 0.3 * probe.norm())

    def _lam(self, epoch: float = math.inf) -> float:
        """Monte Carlo at first, when the values are noise; then about a tenth of a row ahead."""
        assert self._trainer is not None
        return 1.0 if epoch <= 1 else max(0.0, 1 - 11 / float(self._trainer.network.horizon))

    def _read(self, episodes: Episodes) -> tuple[Tensor, Tensor]:
        """The values `[B, T + 1]`, and the log-probs `[B, T]` that the tokens were drawn with."""
        (count, width), folds = (
            episodes.mask.shape,
            [self._folds.get(k, -1) for k in _keys(episodes)],
        )
        values, logprobs = torch.zeros(2, count, width + 1, device=episodes.mask.device)
        self._last, read = None, {}
        for chosen in batches(episodes.lengths.tolist(), 8):
            pairs = zip(self._reader.rows(episodes[chosen]), chosen, strict=True)
            rows = [row._replace(fold=row.fold.new_tensor(folds[n])) for row, n in pairs]
            found = held_out_values(self._members, rows)
            drawn = pad_sequence([row.logprobs for row in rows], True)
            for whole, part in (values, found), (logprobs, drawn):
                whole[chosen] = pad(part, (0, width + 1 - part.shape[1])).to(whole.device)
            read = dict(zip(chosen, rows, strict=True))
        if len(read) == count:  # a training batch; a whole file would not fit
            self._last = episodes.token_ids, [read[row] for row in range(count)]
        return values, logprobs[:, 1:]

    def _remember(self, episodes: Episodes, rows: list[Row]) -> None:
        if self._trainer is not None:
            folds = torch.stack([row.fold for row in rows]).tolist()
            self._folds.update(zip(_keys(episodes), folds, strict=True))
        keep = max(AUDITED_ROWS, len(rows)) if self._recent else AUDITED_ROWS
        # Copies, or a few rows would hold on to all that were read with them.
        episodes, rows = (
            episodes[-keep:],
            [r._replace(states=r.states.clone()) for r in rows[-keep:]],
        )
        if self._recent and _drawn_alike(self._recent[0], episodes):
            episodes, rows = Episodes.concat([self._recent[0], episodes]), self._recent[1] + rows
        self._recent = episodes[-keep:], rows[-keep:]


def fit_critic(
    model: ActorCritic,
    episodes: Episodes,
    reward: Reward | Scores | TokenRewards,
    *,
    on_truncation: str,
    gamma: float = 1.0,
    max_new_tokens: int | None = None,
    prefix_calls: int = 32,
    own: Own | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Critic:
    """Fit a critic to episodes of this model, and audit it. The model is left as it was.

    `reward` is a function, or whatever else `token_rewards` takes or gives. If it is a function
    whose score of an unfinished text foretells the final one, the critic reads such scores too: at
    most `prefix_calls` a row, spread over `max_new_tokens` (by default the longest row's length).

    With `own`, nothing is trained: that critic is audited, and used. It is a value head, a
    token-classification model with one label or its name, or a function from episodes to the
    values `[B, T + 1]` of all their prefixes.
    """
    checks.check_choice("on_truncation", on_truncation, TRUNCATION_CHOICES)
    checks.check_number("gamma", gamma, 0, 1)
    if prefix_calls != 0:
        checks.check_count("prefix_calls", prefix_calls)
    if max_new_tokens is not None:
        checks.check_count("max_new_tokens", max_new_tokens)
    episodes = episodes.to(model.device)
    paid = _paid(episodes, reward, on_truncation)
    if (count := int(paid.mask.any(1).sum())) < MEMBERS:
        raise ValueError(f"{count} scored episodes are too few to fit a critic and test it")
    horizon = max(int(episodes.lengths.max()), max_new_tokens or 0)

    with seeded(seed, model.device):
        if own is not None:
            members, reader = adopt(own, model, episodes, gamma)
            chosen = paid.mask.any(1).nonzero()[:, 0][torch.randperm(count)[: 4 * AUDITED_ROWS]]
            episodes, paid = episodes[chosen], _some(paid, chosen)
            critic = Critic(members, reader, on_truncation, gamma)
            rows = labelled(reader.rows(episodes, progress), paid, torch.full_like(chosen, -1))
        else:
            judge = None
            if prefix_calls and callable(reward) and _foretells(reward, episodes, paid):
                judge = PrefixScores(reward, math.ceil(horizon / prefix_calls), prefix_calls)
            reader = _reader(model, (0, math.ceil(2 * _depth(model) / 3)), judge)
            rows = _in_folds(episodes, reader.rows(episodes, progress), paid)
            episodes, rows = _with_actions(episodes, rows)
            network = Ensemble(rows[0].states.shape[1], judge.stride if judge else 0)
            network.to(model.device).standardise(rows, gamma, horizon)
            critic = Critic._around(network, reader, on_truncation, gamma)
            assert critic._trainer is not None
            critic._trainer.fit(rows, critic._lam, _MAX_EPOCHS, _PATIENCE, progress)
        critic._quality = audit(critic._members, reader, episodes, rows, gamma)
        order = torch.randperm(len(rows), device="cpu")
        critic._remember(episodes[order], [rows[row] for row in order.tolist()])
    return critic


def _depth(model: ActorCritic) -> int:
    return model.lm.config.get_text_config().num_hidden_layers


def _reader(model: ActorCritic, layers: Sequence[int], judge: PrefixScores | None) -> Reader:
    return Reader(model, tuple(layers), partial(normalise, layers=len(layers)), judge)


def _paid(
    episodes: Episodes, scores: Scores | Reward | TokenRewards, on_truncation: str
) -> TokenRewards:
    if isinstance(scores, TokenRewards):
        checks.check_like("episodes.mask", episodes.mask, rewards=scores.rewards)
        mc_returns(scores.rewards, scores.mask, truncated=False)  # refuses what is not finite
        return scores
    # The critic is its own bootstrap, so the episodes need none.
    valued = dataclasses.replace(episodes, bootstrap=torch.zeros_like(episodes.lengths).float())
    return token_rewards(valued, scores, on_truncation=on_truncation)


def _some(paid: TokenRewards, rows: Tensor) -> TokenRewards:
    return TokenRewards._make(x[rows.to(x.device)] if isinstance(x, Tensor) else x for x in paid)


def _with_actions(episodes: Episodes, rows: list[Row]) -> tuple[Episodes, list[Row]]:
    kept = torch.stack([row.mask.any() for row in rows]).nonzero()[:, 0].tolist()
    return episodes[kept], [rows[number] for number in kept]


def _foretells(reward: Reward, episodes: Episodes, paid: TokenRewards) -> bool:
    """Whether the score two thirds into a row goes with its final one, in up to 256 rows."""
    rows = (paid.scored & (episodes.lengths > 1)).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), device="cpu")[:256]]
    unfinished = prefixes(episodes, rows, 2 * episodes.lengths[rows] // 3)
    try:
        early = call_reward(reward, unfinished, torch.zeros_like(unfinished.truncated))
    except Exception:  # it has scored these rows whole, so it cannot take unfinished text
        return False
    pairs = torch.stack([early.float(), paid.scores[rows].float()])[:, early.isfinite()]
    return pairs.shape[1] > 4 and bool(pairs.corrcoef()[0, 1].abs() > 2 / pairs.shape[1] ** 0.5)


def _in_folds(episodes: Episodes, rows: list[Row], paid: TokenRewards) -> list[Row]:
    """Where prompts are many, each stays in one fold, and the figures hold for unseen prompts.

    Otherwise rows are dealt out. Equal rows that are too unlikely to have been drawn twice are
    copies, and stay together, or a member would be tested on what it had learnt by heart.
    """
    units: list[object] = [tuple(ids) for ids in episodes.prompt_ids]
    if len(set(units)) < _MANY_PROMPTS:
        expected = len(rows) * torch.stack([row.logprobs.sum() for row in rows]).exp()
        pairs = enumerate(zip(_keys(episodes), expected.tolist(), strict=True))
        units = [key if times < 0.1 else (number,) for number, (key, times) in pairs]
    numbers = {unit: number for number, unit in enumerate(dict.fromkeys(units))}
    folds = torch.randperm(len(numbers), device="cpu") % MEMBERS
    return labelled(rows, paid, folds[[numbers[unit] for unit in units]])


def _keys(episodes: Episodes) -> list[int]:
    """A number for each row's tokens, the same in every process."""
    pairs = zip(episodes.prompt_ids, episodes.completion_ids, strict=True)
    texts = (np.array([*prompt, -1, *ids], "<i4").tobytes() for prompt, ids in pairs)
    return [int.from_bytes(hashlib.blake2b(text, digest_size=7).digest()) for text in texts]


def _drawn_alike(a: Episodes, b: Episodes) -> bool:
    return (a.temperature, a.sampling[:2]) == (b.temperature, b.sampling[:2])
