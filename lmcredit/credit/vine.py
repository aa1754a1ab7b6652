"""Values without a critic: sample the rest of the text again, and average (VinePPO)."""

import dataclasses
from collections.abc import Iterable

from torch import Tensor
from tqdm.auto import tqdm

from lmcredit.credit.forks import Forker
from lmcredit.episodes.record import Episodes
from lmcredit.episodes.rewards import Reward
from lmcredit.estimators import checks
from lmcredit.model.actor_critic import ActorCritic


def sampled_values(
    model: ActorCritic,
    episodes: Episodes,
    reward: Reward,
    segments: Tensor,
    *,
    samples: int = 8,
    max_new_tokens: int,
    on_truncation: str,
    stop_token_ids: Iterable[int] | None = None,
    seed: int | None = None,
) -> Episodes:
    """The episodes with sampled values: V(prefix) is the mean reward of fresh completions of it.

    This is VinePPO as published: unbiased, for training. To read single tokens, use `explain`.

    A segment is a run of tokens with one id in `segments` `[B, T]`; its tokens all get the value
    of its start. Then `turn_gae(..., lam=0, turns=segments)` gives each segment its reward plus the
    change of V across it. `reward` sees whole completions. Pass the episodes' own `max_new_tokens`:
    under `on_truncation="end"` a prefix counts against the limit, and otherwise each prefix gets
    the full budget, as does the end of a cut row, for its bootstrap.
    """
    checks.check_like("episodes.mask", episodes.mask, segments=segments)
    checks.check_count("samples", samples)
    forker = Forker(
        model,
        episodes,
        reward,
        max_new_tokens=max_new_tokens,
        on_truncation=on_truncation,
        stop_token_ids=stop_token_ids,
        seed=seed,
        evaluate=None if model.value_head is None else model.evaluate,
    )
    mask, ends = episodes.mask, on_truncation == "end"
    if ends and (mask.sum(1) > max_new_tokens).any():
        raise ValueError(f"some episodes are longer than max_new_tokens={max_new_tokens}")

    steps = mask.cumsum(1) - 1
    starts = mask & ((segments != segments.roll(1, 1)) | (steps == 0))
    cut = episodes.truncated & mask.any(1) & (not ends)
    places = list(zip(starts.nonzero()[:, 0].tolist(), steps[starts].tolist(), strict=True))
    places += zip(cut.nonzero()[:, 0].tolist(), mask[cut].sum(1).tolist(), strict=True)
    limit = None if ends else max_new_tokens
    branches = [
        b for place in places for b in forker.branches(*place, samples, differ=False, limit=limit)
    ]
    with tqdm(desc="forking", unit="token", leave=False, delay=1) as bar:
        forker.play(branches, None, bar.update)

    means = forker.outcomes(branches).view(-1, samples).nanmean(1).float().to(mask.device)
    if means.isnan().any():
        row, step = places[int(means.isnan().nonzero()[0])]
        raise ValueError(
            f"every completion from row {row}, position {step} was cut off and dropped, or had no"
            " score, so it has no value. Raise max_new_tokens or samples"
        )
    values = means.new_zeros(mask.shape).masked_scatter(mask, means[starts[mask].cumsum(0) - 1])
    bootstrap = means.new_zeros(len(episodes)).masked_scatter(cut, means[int(starts.sum()) :])
    return dataclasses.replace(episodes, values=values, bootstrap=bootstrap)
