"""The `lmcredit` command.

Each subcommand is a module with `add_parser(commands)`, which sets `run`. They import torch
inside `run`, so that `--help` answers at once.
"""

import argparse
import sys
from collections.abc import Sequence

from lmcredit.cli import check, credit, demo, fit


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lmcredit", description="Which token earned the reward?")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, credit, fit, check):
        command.add_parser(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, OSError) as error:
        from lmcredit.credit.page import visible  # the message may quote a file's text

        print(f"lmcredit: {visible(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
