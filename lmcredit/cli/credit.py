"""`lmcredit credit FILE`: per-token advantages for rollouts that were sampled elsewhere."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from lmcredit.cli.rollout_options import ROWS, add_rollout_options, critic_settings, renamed_keys
from lmcredit.episodes.files import require_distinct, staged


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "credit",
        help="give each token of your own rollouts its advantage",
        description=f"{ROWS} gae and n-step use the value head saved with the model, or else"
        " cross-fit one on the file. The other estimators load only the tokenizer.",
    )
    add_rollout_options(parser)
    parser.add_argument(
        "--estimator",
        default="gae",
        choices=("gae", "mc", "n-step", "grpo", "rloo"),
        help="default: gae",
    )
    parser.add_argument("--lam", type=float, help="λ (default: 0.95 for gae, 1 for n-step)")
    parser.add_argument("--n", type=int, help="the window of n-step (default: 4)")
    parser.add_argument(
        "--out",
        type=Path,
        help="the rows again, with tokens, mask, advantages, returns and a critic's values",
    )
    parser.add_argument("--html", type=Path, metavar="PAGE", help="a page of coloured tokens")
    parser.add_argument(
        "--html-rows", type=int, default=200, metavar="N", help="rows on it (default: 200)"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    file, out, html = arguments.file, arguments.out, arguments.html
    if out is None and html is None:
        raise ValueError("give --out FILE, --html PAGE or both")
    if arguments.html_rows < 1:
        raise ValueError("--html-rows must be at least 1")
    require_distinct(file, out, html)
    from lmcredit.credit import rollouts as credit
    from lmcredit.credit.page import visible
    from lmcredit.credit.rollout_store import open_rollouts

    estimator = credit.Estimator(arguments.estimator, arguments.gamma, arguments.lam, arguments.n)
    settings = critic_settings(arguments) if estimator.needs_critic else None
    reading = (arguments.model, renamed_keys(arguments), arguments.on_truncation, bool(settings))
    with ExitStack() as stack:
        page, draft = (path and stack.enter_context(staged(path)) for path in (html, out))
        store = stack.enter_context(open_rollouts(file, *reading))
        summary, critic = credit.describe_rows(store), None
        if settings:
            from lmcredit.credit.rollout_critic import critic_for, verdict

            critic = critic_for(store, settings)
        outcome = credit.write_credit(
            store,
            credit.credit_chunks(store, estimator, critic),
            stack.enter_context(draft.open("w", encoding="utf-8")) if draft else None,
            arguments.html_rows if page else 0,
        )
        if critic:
            summary.append(verdict(critic.origin, outcome.explained_variance))
        elif estimator.name != "mc":
            summary.append(credit.describe_groups(store))
        if page:
            credit.page_of(store, outcome, estimator, summary).save(page)
    if outcome.replaced:
        summary.append(f"The output replaces the rows' own {', '.join(sorted(outcome.replaced))}.")
    summary.append(f"Wrote {' and '.join(str(path) for path in (out, html) if path)}")
    print(visible("\n".join(summary)))
    return 0
