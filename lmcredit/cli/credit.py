"""`lmcredit credit FILE`: per-token advantages for rollouts that were sampled elsewhere."""

import argparse
from pathlib import Path

from lmcredit.cli.rollout_options import ROWS, add_rollout_options, shared_options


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
        help="the rows again, with each token's and each turn's advantage and return",
    )
    parser.add_argument("--html", type=Path, metavar="PAGE", help="a page of coloured tokens")
    parser.add_argument(
        "--html-rows", type=int, default=200, metavar="N", help="rows on it (default: 200)"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from lmcredit.credit.page import visible
    from lmcredit.credit.rollouts import credit_rollouts

    own = {name: vars(arguments)[name] for name in ("estimator", "lam", "n", "html", "html_rows")}
    print(visible(credit_rollouts(**shared_options(arguments), **own)))
    return 0
