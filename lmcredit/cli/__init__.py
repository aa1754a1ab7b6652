"""The `lmcredit` command.

Each subcommand is a module with `add_parser(commands)`, which sets `run`. They import torch
inside `run`, so that `--help` answers at once.
"""

import argparse
import sys
from collections.abc import Sequence

from lmcredit.cli import check, credit, demo, explain, fit


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lmcredit", description="Which token earned the reward?")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, explain, credit, fit, check):
        command.add_parser(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except Exception as error:
        notes = getattr(error, "__notes__", [])  # these say that a user's own code raised it
        if not (notes or isinstance(error, ValueError | TypeError | OSError)):
            raise
        from lmcredit.credit.page import visible  # the message may quote a file's text

        cause = [repr(error), *notes] if notes else [str(error)]
        print("lmcredit:", *map(visible, cause), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
