"""Values without a critic: sample the rest of the text again, and average (VinePPO)."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lmcredit.episodes.outcomes import TRUNCATION_CHOICES, token_rewards
from lmcredit.episodes.record import Episodes
from lmcredit.episodes.rewards import Scores
from lmcredit.estimators import checks
from lmcredit.model.actor_critic import ActorCritic


def sampled_values(
    model: ActorCritic,
    episodes: Episodes,
    reward: Callable[[list[str]], Scores],
    segments: Tensor,
    *,
    samples: int = 8,
    max_new_tokens: int,
    on_truncation: str,
    stop_token_ids: Iterable[int] | None = None,
    seed: int | None = None,
) -> Episodes:
    """The episodes with sampled values: V(prefix) is the mean reward of fresh completions of it.

    A segment is a run of tokens with one id in `segments` `[B, T]`; its tokens all get the value
    of its start. Then `turn_gae(..., lam=0, turns=segments)` gives each segment its reward plus the
    change of V across it. `reward` sees whole completions. Pass the episodes' own `max_new_tokens`
    and stop tokens: under `on_truncation="end"` a prefix counts against the limit, and otherwise
    each prefix gets the full budget, as does the end of a cut row, for its bootstrap.
    """
    checks.check_choice("on_truncation", on_truncation, TRUNCATION_CHOICES)
    checks.check_like("episodes.mask", episodes.mask, segments=segments)
    if (episodes.mask.sum(1) != episodes.lengths).any():
        raise ValueError("these episodes hold tool output, which a fresh completion would not get")
    if on_truncation == "bootstrap" and model.value_head is None:
        raise ValueError("on_truncation='bootstrap' needs a critic; choose 'end' or 'drop'")
    ends = on_truncation == "end"
    if ends and (episodes.lengths > max_new_tokens).any():
        raise ValueError(f"some episodes are longer than max_new_tokens={max_new_tokens}")

    starts = episodes.mask & (segments != segments.roll(1, 1))
    starts[:, :1] = episodes.mask[:, :1]
    cut = episodes.truncated & (not ends)
    places = starts.nonzero().tolist()
    places += [[row, int(episodes.lengths[row])] for row in cut.nonzero()[:, 0].tolist()]
    by_budget = defaultdict(list)
    for number, (_, position) in enumerate(places):
        by_budget[max_new_tokens - position * ends].append(number)

    completions, stops = episodes.completion_ids, model.stop_ids(stop_token_ids)
    parts, owners = [], []
    for budget, numbers in by_budget.items():
        heads = [
            (episodes.prompt_ids[row], completions[row][:t])
            for row, t in (places[n] for n in numbers)
        ]
        prefixes, part_seed = (
            [a + b for a, b in heads],
            None if seed is None else hash((seed, budget)),
        )
        tails = model.sample(prefixes, budget, samples, episodes.temperature, stops, part_seed)
        heads = [head for head in heads for _ in range(samples)]
        whole = Episodes.from_ids(
            [prompt for prompt, _ in heads],
            [start + rest for (_, start), rest in zip(heads, tails.completion_ids, strict=True)],
            model.tokenizer,
            truncated=tails.truncated,
        )
        parts.append(whole.to(model.device))
        owners += numbers
    branches = Episodes.concat(parts)
    if on_truncation == "bootstrap":
        branches = model.rescore(branches)

    paid = token_rewards(branches, reward, on_truncation=on_truncation)
    outcomes = paid.scores + (0 if paid.bootstrap is None else paid.bootstrap)
    counts = paid.mask.any(1).view(-1, samples).sum(1)
    if not counts.all():
        row, position = places[owners[int(counts.argmin())]]
        raise ValueError(
            f"every completion from row {row}, position {position} was cut off and dropped,"
            " so it has no value. Raise max_new_tokens or samples"
        )
    means = (outcomes.view(-1, samples).sum(1) / counts)[torch.tensor(owners).argsort()].to(
        cut.device
    )
    segment = (starts.flatten().cumsum(0) - 1).view(starts.shape)
    bootstrap = means.new_zeros(len(episodes)).masked_scatter(cut, means[int(starts.sum()) :])
    return dataclasses.replace(
        episodes, values=means[segment].where(episodes.mask, 0), bootstrap=bootstrap
    )
