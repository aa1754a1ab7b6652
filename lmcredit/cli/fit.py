"""`lmcredit fit FILE`: fit a value head on rollouts, and save it with the model."""

import argparse
from pathlib import Path

from lmcredit.cli.rollout_options import ROWS, add_rollout_options, critic_settings, renamed_keys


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
    from lmcredit.credit.rollout_critic import fit_and_save, require_free_folder
    from lmcredit.credit.rollout_store import open_rollouts
    from lmcredit.credit.rollouts import describe_rows

    require_free_folder(arguments.out, arguments.model)
    settings = critic_settings(arguments)
    reading = (arguments.model, renamed_keys(arguments), arguments.on_truncation)
    with open_rollouts(arguments.file, *reading, has_critic=True) as store:
        summary = [*describe_rows(store), fit_and_save(store, settings, arguments.out)]
    print(visible("\n".join([*summary, f"Wrote {arguments.out}"])))
    return 0
