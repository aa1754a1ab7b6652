"""Credit and critics for a file of rollouts of any size: `lmcredit credit` and `lmcredit fit`."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lmcredit.credit.rollouts.critic import (
    CriticSettings,
    critic_for,
    fit_and_save,
    require_free_folder,
)
from lmcredit.credit.rollouts.estimates import Crediting, Estimator
from lmcredit.credit.rollouts.output import page_of, write_credit
from lmcredit.credit.rollouts.source import open_source
from lmcredit.episodes.files import require_distinct, staged
from lmcredit.estimators import checks


def credit_rollouts(
    file: str | Path,
    model: str | Path,
    *,
    out: str | Path | None = None,
    html: str | Path | None = None,
    html_rows: int = 200,
    estimator: str = "gae",
    gamma: float = 1.0,
    lam: float | None = None,
    n: int | None = None,
    on_truncation: str | None = None,
    keys: Mapping[str, str] | None = None,
    **critic: Any,
) -> str:
    """Write the file's rows with their credit to `out`, and a page to `html`; gives a summary.

    `model` is a Hub name or a folder, and `keys` is as for `read_rollouts`. `critic` holds
    `device`, `dtype`, `fit_rows`, `fit_tokens` and `seed`.
    """
    rows_path, page_path = (None if path is None else Path(path) for path in (out, html))
    if rows_path is None and page_path is None:
        raise ValueError("give --out FILE, --html PAGE or both")
    checks.check_count("--html-rows", html_rows)
    require_distinct(Path(file), rows_path, page_path)
    rule = Estimator(estimator, gamma, lam, n)
    settings = CriticSettings(str(model), gamma, **critic) if rule.needs_critic else None
    reading = (Path(file), str(model), keys or {}, on_truncation, rule.needs_critic)
    with ExitStack() as stack:
        page, rows = (path and stack.enter_context(staged(path)) for path in (page_path, rows_path))
        source = stack.enter_context(open_source(*reading))
        crediting = Crediting(source, rule, critic_for(source, settings) if settings else None)
        summary = source.describe()
        if crediting.critic:
            summary.append(str(crediting.critic))
        elif estimator != "mc":
            summary.append(source.describe_groups())
        replaced = write_credit(crediting, rows) if rows else set()
        if page:
            page_of(crediting, html_rows, summary).save(page)
    if replaced:
        summary.append(f"The output replaces the rows' own {', '.join(sorted(replaced))}.")
    return "\n".join([*summary, f"Wrote {' and '.join(str(x) for x in (out, html) if x)}"])


def fit_rollouts(
    file: str | Path,
    model: str | Path,
    *,
    out: str | Path,
    gamma: float = 1.0,
    on_truncation: str | None = None,
    keys: Mapping[str, str] | None = None,
    **critic: Any,
) -> str:
    """Fit a value head on the file and save it with the model to the folder `out`; gives a summary.

    If `out` is the model's own folder, only the head is replaced. The rest is as for
    `credit_rollouts`.
    """
    require_free_folder(Path(out), str(model))
    settings = CriticSettings(str(model), gamma, **critic)
    with open_source(Path(file), str(model), keys or {}, on_truncation, has_critic=True) as source:
        summary = [*source.describe(), fit_and_save(source, settings, Path(out))]
    return "\n".join([*summary, f"Wrote {out}"])
