"""`lmcredit fit FILE`: fit a value head on rollouts, and save it with the model."""

import argparse
from pathlib import Path

from lmcredit.cli.rollout_options import ROWS, add_rollout_options, shared_options


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "fit",
        help="fit a value head on your own rollouts and save it",
        description=f"{ROWS} The language model stays frozen. Afterwards `lmcredit credit --model"
        " FOLDER` uses the head.",
    )
    add_rollout_options(parser)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="a new folder for the model and its head, or the model's own for the head alone",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from lmcredit.credit.page import visible
    from lmcredit.credit.rollouts import fit_rollouts

    print(visible(fit_rollouts(**shared_options(arguments))))
    return 0
