"""The critic for a file: a saved head, or heads fitted on a bounded sample of the file itself."""

import copy
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmcredit.credit.fitting import Fit, fit_value_head
from lmcredit.credit.rollout_backbone import Backbone
from lmcredit.credit.rollout_source import Source
from lmcredit.episodes.files import staged
from lmcredit.episodes.logs import Limits, progress
from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks
from lmcredit.estimators.returns import mc_returns
from lmcredit.estimators.statistics import explained_variance
from lmcredit.model.heads import ValueHead
from lmcredit.model.storage import HEAD_FILE, save_head

FOLDS = 4
_FEWEST_ROWS = 3  # to train on, to stop by and to test with
_NOTHING = 0.05  # an explained variance below this is within the noise of most files


@dataclass(frozen=True)
class CriticSettings:
    model: str
    gamma: float
    device: str = "cpu"
    dtype: str = "float32"
    fit_rows: int = 2000
    fit_tokens: int = 200_000
    seed: int = 0

    def __post_init__(self) -> None:
        checks.check_number("--gamma", self.gamma, 0, 1)
        checks.check_number("--fit-rows", self.fit_rows, low=2 * FOLDS)
        checks.check_count("--fit-tokens", self.fit_tokens)
        checks.check_number("--seed", self.seed, 0, 2**32)
        try:
            torch.zeros(1, device=self.device)
        except (RuntimeError, AssertionError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"cannot use the device {self.device!r}: {reason}") from error


class Quality(NamedTuple):
    explained_variance: float
    trusted: bool


_UNKNOWN = Quality(0.0, False)


@dataclass
class FileCritic:
    backbone: Backbone
    heads: list[ValueHead | None]  # None stands for 0, the fit to rows that earned nothing
    folds: np.ndarray  # each row's head
    origin: str
    quality: Quality = _UNKNOWN

    def __str__(self) -> str:
        return verdict(self.origin, self.quality.explained_variance)

    def values(self, episodes: Episodes, numbers: list[int]) -> tuple[Tensor, Tensor]:
        heads = [self.heads[self.folds[row]] for row in numbers]
        values, bootstrap = self.backbone.values(episodes, heads)
        return values.double(), bootstrap.double()

    def judged(self, store: Source, settings: CriticSettings) -> "FileCritic":
        rows = list(range(min(len(store.log), settings.fit_rows)))
        episodes, paid = store.paid(rows)
        returns = mc_returns(paid.rewards, paid.mask, gamma=settings.gamma, truncated=False)
        judged = paid.mask & paid.scored[:, None]
        score = float(explained_variance(self.values(episodes, rows)[0], returns, judged))
        self.quality = Quality(score, score >= _NOTHING)
        return self


def critic_for(store: Source, settings: CriticSettings) -> FileCritic:
    """The model's saved head if it is trained. Otherwise each fold of the rows gets a head that
    was fitted on the other folds. Rows with the same tokens share a fold, or copies would leak."""
    backbone = _load(store, settings)
    assert backbone.value_head is not None
    if backbone.value_head.trained:
        return FileCritic(
            backbone, [backbone.value_head], np.zeros(len(store.log), int), "the saved head"
        ).judged(store, settings)
    folds = np.unique(store.log.texts, return_inverse=True)[1] % FOLDS
    sample = _sample(store, settings)
    parts = [sample[folds[sample] != fold] for fold in range(folds.max() + 1)]
    if min(map(len, parts)) < _FEWEST_ROWS:
        raise ValueError(
            f"{store.log.path} has too few different rows to fit a critic on some and value the"
            " others. Use --estimator mc, grpo or rloo, or a model saved by `lmcredit fit`"
        )
    _remember(backbone, store, sample)
    heads: list[ValueHead | None] = []
    for rows in parts:
        rewarded = _rewarded(store, rows)
        if rewarded:
            _fit(backbone, store, rows, settings, held_out=0)
        heads.append(copy.deepcopy(backbone.value_head) if rewarded else None)
    origin = f"cross-fitted in {len(parts)} folds on {len(sample):,} rows"
    return FileCritic(backbone, heads, folds, origin).judged(store, settings)


def fit_and_save(store: Source, settings: CriticSettings, folder: Path) -> str:
    """Write the model with a newly fitted head or, into the model's own folder, only the head."""
    in_place = _is_own_folder(folder, settings.model)
    with staged(folder / HEAD_FILE if in_place else folder) as draft:
        backbone, sample = _load(store, settings), _sample(store, settings)
        _remember(backbone, store, sample)
        fit = _fit(backbone, store, sample, settings, held_out=0.1)
        if in_place:
            save_head(backbone.value_head, draft.parent)
        else:
            backbone.save_pretrained(draft)
    origin = f"fitted on {len(sample):,} rows, of which {len(fit.held_out):,} held out"
    return verdict(origin, fit.explained_variance)


def require_free_folder(folder: Path, model: str) -> None:
    if not folder.resolve().parent.is_dir():
        raise ValueError(f"cannot write {folder}: the folder above it does not exist")
    taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    if taken and not _is_own_folder(folder, model):
        raise ValueError(
            f"{folder} is in use. Give a new folder, or the same one as --model to replace only"
            " its value head"
        )


def verdict(origin: str, explained_variance: float) -> str:
    text = f"Critic: {origin}; explained variance {explained_variance:.2f}."
    if explained_variance < _NOTHING:
        text += (
            " It explains nothing: differences between one row's tokens are noise, and its error"
            " lands on the last token, where it looks like credit."
        )
    return text


def _is_own_folder(folder: Path, model: str) -> bool:
    return folder.is_dir() and Path(model).is_dir() and folder.samefile(model)


def _load(store: Source, settings: CriticSettings) -> Backbone:
    dtype = getattr(torch, settings.dtype)
    backbone = Backbone.from_pretrained(settings.model, device=settings.device, dtype=dtype)
    limits = Limits(backbone.context_length, backbone.vocabulary_size)
    if any(new < old for new, old in zip(limits, store.limits, strict=True)):
        store.log.require_fit(limits)
    return backbone


def _sample(store: Source, settings: CriticSettings) -> np.ndarray:
    """Random rows, as many as a fit may hold. Prompts do not count: their states are not kept."""
    usable = np.random.default_rng(settings.seed).permutation(np.flatnonzero(store.kept))
    rows = usable[: settings.fit_rows]
    held = np.cumsum([len(store.log.rollouts[row].transcript.ids) + 1 for row in rows])
    rows = np.sort(rows[: max(2 * FOLDS, np.searchsorted(held, settings.fit_tokens, "right"))])
    if not _rewarded(store, rows):
        raise ValueError(
            f"none of the {len(rows):,} rows to fit on has a reward other than 0, so a critic has"
            " nothing to learn"
        )
    return rows


def _rewarded(store: Source, rows: np.ndarray) -> bool:
    return bool(store.paid(rows)[1].rewards.any())


def _remember(backbone: Backbone, store: Source, sample: np.ndarray) -> None:
    by_size = sorted(sample, key=lambda row: store.log.sizes[row])
    with progress("reading", total=len(sample)) as bar:
        for rows in store.log.chunks(by_size):
            backbone.remember(store.paid(rows)[0])
            bar.update(len(rows))


def _fit(
    backbone: Backbone, store: Source, rows: np.ndarray, settings: CriticSettings, held_out: float
) -> Fit:
    episodes, paid = store.paid(rows)
    paid = paid._replace(rewards=paid.rewards.float())
    return fit_value_head(
        backbone,
        episodes,
        paid,
        gamma=settings.gamma,
        held_out=held_out,
        seed=settings.seed,
        progress=sys.stderr.isatty(),
    )
