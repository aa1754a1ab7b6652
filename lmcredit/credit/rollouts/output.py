"""The rows of a file again with their credit, and the page of its first episodes."""

import dataclasses
import json
from array import array
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lmcredit.credit.page import Page, credit_page
from lmcredit.credit.rollouts.estimates import Credited, Crediting
from lmcredit.episodes.files import spooled
from lmcredit.episodes.logs import progress

_PAGE_TOKENS = 200_000


def write_credit(crediting: Crediting, out: Path) -> set[str]:
    """One line for each row, in the file's order. Gives the rows' keys that were written over."""
    log, replaced = crediting.source.log, set()
    caveat = {"critic_trusted": bool(crediting.critic.trusted)} if crediting.critic else {}
    order = array("q")  # an episode's rows need not be neighbours
    with spooled() as lines, progress("crediting", total=len(log.rows)) as bar:
        for numbers in log.chunks():
            for number, added in _by_row(crediting.credit(numbers)).items():
                record, added = log.rows[number].record, added | caveat
                replaced |= {key for key, x in added.items() if record.get(key, x) != x}
                lines.append(json.dumps(record | added, default=str) + "\n")
                order.append(number)
                bar.update()
        with out.open("w", encoding="utf-8") as file:
            file.writelines(lines[at] for at in np.argsort(order))
    return replaced


def _by_row(chunk: Credited) -> dict[int, dict[str, Any]]:
    mask = chunk.paid.mask.int().numpy()
    by_token = {"mask": mask} | {name: x.numpy() for name, x in chunk.by_token.items()}
    by_turn = {f"turn_{name}": x.numpy() for name, x in chunk.by_turn.items()}
    rows = {}
    for at, (rollout, tokens) in enumerate(zip(chunk.rollouts, chunk.episodes.tokens, strict=True)):
        for number, span in rollout.spans.items():
            own = slice(span.start, span.stop)
            turns = [t for t in rollout.transcript.turns_in(span) if mask[at, t.start]]
            rows[number] = {
                "tokens": tokens[own],
                **{name: x[at, own].tolist() for name, x in by_token.items()},
                "turn_spans": [[t.start - span.start, t.stop - span.start] for t in turns],
                **{name: [float(x[at, t.start]) for t in turns] for name, x in by_turn.items()},
            }
    return rows


def page_of(crediting: Crediting, most: int, summary: list[str]) -> Page:
    source, critic = crediting.source, crediting.critic
    count = max(1, int((np.cumsum(source.log.sizes[:most]) <= _PAGE_TOKENS).sum()))
    _, episodes, paid, columns, _ = crediting.credit(list(range(count)))
    notes = [f"The first {count:,} episodes are shown."] * (count < len(source.log))
    label, shown = crediting.estimator.name, columns["advantages"]
    if critic and critic.trusted:
        # An estimator's last step holds all that the critic failed to foresee. This one has none.
        label, shown = "critic", critic.trusted.predict(episodes).advantages.cpu()
        notes.append("The colours are the credit that was judged, not the estimator's numbers.")
    elif critic:
        shown = torch.zeros_like(shown)
        notes.append("So no token is coloured.")
    return credit_page(
        dataclasses.replace(episodes, mask=paid.mask, truncated=source.cut[:count]),
        {label: shown},
        paid.scores.where(paid.scored, torch.nan),
        title=f"Credit for {source.log.path.name}",
        note=" ".join([*summary, *notes]),
    )
