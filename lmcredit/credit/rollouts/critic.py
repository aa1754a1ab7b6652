"""The critic for a file: the saved head, or one fitted on a bounded sample of the file itself."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lmcredit.credit.critic import Critic, fit_critic
from lmcredit.credit.critic.network import MEMBERS
from lmcredit.credit.critic.quality import AUDITED_ROWS
from lmcredit.credit.fitting import fit_value_head
from lmcredit.credit.rollouts.source import Source
from lmcredit.episodes.files import staged
from lmcredit.episodes.logs import Limits
from lmcredit.episodes.outcomes import TokenRewards
from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks
from lmcredit.model.actor_critic import ActorCritic
from lmcredit.model.heads import HEADS, ValueHead
from lmcredit.model.storage import load_head

_FEWEST_ROWS = 8  # in a sample, however long they are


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
        checks.check_number("--fit-rows", self.fit_rows, low=_FEWEST_ROWS)
        checks.check_count("--fit-tokens", self.fit_tokens)
        checks.check_number("--seed", self.seed, 0, 2**32)
        checks.check_choice("--dtype", self.dtype, ("float32", "bfloat16", "float16"))
        try:
            torch.zeros(1, device=self.device)
        except (RuntimeError, AssertionError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"cannot use the device {self.device!r}: {reason}") from error


class FileCritic(NamedTuple):
    valuer: ActorCritic | Critic  # a saved head needs none of the log-probs that a `Critic` reads
    judged: Critic | None  # None if the file is too small to tell how good it is
    origin: str

    @property
    def trusted(self) -> Critic | None:
        """The critic, if its token credit can be taken as fact."""
        return self.judged if self.judged and self.judged.quality.trusted else None

    def __str__(self) -> str:
        quality = self.judged.quality if self.judged else "too few rows to judge it by"
        caveat = " Take differences between one row's tokens as noise." * (not self.trusted)
        return f"Critic: {self.origin}; {quality}.{caveat}"


def critic_for(source: Source, settings: CriticSettings) -> FileCritic:
    model = _load(source, settings, "saved")
    head = model.value_head
    saved = head if isinstance(head, ValueHead) and head.trained else None
    rows = _sample(source, settings)[: AUDITED_ROWS if saved else None]
    if saved:
        saved.require_gamma(settings.gamma)
        if len(rows) < MEMBERS:
            return FileCritic(model, None, "the saved head")
    elif len({source.log.texts[row] for row in rows}) < MEMBERS:
        raise ValueError(
            f"{source.log.path} has too few different rows to fit a critic on some and value the"
            " others. Use --estimator mc, grpo or rloo, or a model saved by `lmcredit fit`"
        )
    critic = fit_critic(
        model,
        *(source.paid(rows) if saved else _lessons(source, rows)),
        on_truncation=source.choice,
        gamma=settings.gamma,
        own=saved,
        seed=settings.seed,
        progress=sys.stderr.isatty(),
    )
    if saved:
        return FileCritic(model, critic, "the saved head")
    return FileCritic(critic, critic, f"cross-fitted on {len(rows):,} episodes")


def fit_and_save(source: Source, settings: CriticSettings, folder: Path) -> str:
    """Write the model with a newly fitted head or, into the model's own folder, only the head."""
    in_place = _is_own_folder(folder, settings.model)
    with nullcontext(folder) if in_place else staged(folder) as draft:
        old = load_head(settings.model)  # only its kind matters: it may be another model's
        model = _load(source, settings, old.kind if old and old.kind in HEADS else "pooled")
        rows = _sample(source, settings)
        options: dict[str, Any] = {
            "gamma": settings.gamma,
            "seed": settings.seed,
            "progress": sys.stderr.isatty(),
        }
        fit = fit_value_head(model, *_lessons(source, rows), **options)
        (model.save_head if in_place else model.save_pretrained)(draft)
    origin = f"fitted on {len(rows):,} episodes, of which {len(fit.held_out):,} held out"
    return f"Critic: {origin}; {fit.quality}."


def require_free_folder(folder: Path, model: str) -> None:
    if not folder.resolve().parent.is_dir():
        raise ValueError(f"cannot write {folder}: the folder above it does not exist")
    taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    if taken and not _is_own_folder(folder, model):
        raise ValueError(
            f"{folder} is in use. Give a new folder, or the same one as --model to replace only"
            " its value head"
        )


def _is_own_folder(folder: Path, model: str) -> bool:
    return folder.is_dir() and Path(model).is_dir() and folder.samefile(model)


def _load(source: Source, settings: CriticSettings, head: str) -> ActorCritic:
    dtype = getattr(torch, settings.dtype)
    model = ActorCritic.from_pretrained(
        settings.model, value_head=head, device=settings.device, dtype=dtype
    )
    limits = Limits(model.context_length, model.vocabulary_size)
    if any(new < old for new, old in zip(limits, source.limits, strict=True)):
        source.log.require_fit(limits)  # an adapter's folder does not state its base model's
    return model


def _sample(source: Source, settings: CriticSettings) -> list[int]:
    """Random episodes, as many as a fit may hold. A prompt's states are not kept, so it is free."""
    usable = np.random.default_rng(settings.seed).permutation(np.flatnonzero(source.kept))
    rows = usable[: settings.fit_rows].tolist()
    held = np.cumsum([len(source.log.rollouts[row].transcript.ids) + 1 for row in rows])
    return rows[: max(_FEWEST_ROWS, int((held <= settings.fit_tokens).sum()))]


def _lessons(source: Source, rows: list[int]) -> tuple[Episodes, TokenRewards]:
    episodes, paid = source.paid(rows)
    if not paid.rewards.any():
        raise ValueError(
            f"none of the {len(rows):,} rows to fit on has a reward other than 0, so a critic has"
            " nothing to learn"
        )
    return episodes, paid
