"""`lmcredit check module:function`: run the testing kit on a function."""

import argparse
import inspect

from lmcredit.cli.loading import load_function

# The name on the command line, and the check in `lmcredit.testing`.
CHECKS = {
    "gae": "check_gae",
    "returns": "check_returns",
    "n-step": "check_n_step_returns",
    "groups": "check_group_advantages",
    "whitening": "check_whitening",
    "rewards": "check_reward_placement",
    "mask": "check_completion_mask",
    "loss": "check_policy_loss",
}


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "check",
        help="find and name the bugs in your own return, advantage, mask or loss function",
        description="Check a function against the definition. The exit code is 0 with no fault, "
        "1 with a fault, and 2 if the check could not run.",
    )
    parser.add_argument("target", help="module:function, file.py:function or file.py:Class.method")
    parser.add_argument(
        "--as",
        dest="check",
        choices=CHECKS,
        help="what the function computes (default: told from its parameters)",
    )
    parser.add_argument(
        "--convention",
        action="append",
        default=[],
        metavar="KIND",
        help="a finding that is meant, such as truncation-as-end; may be repeated",
    )
    parser.add_argument(
        "--precondition",
        action="append",
        default=[],
        metavar="NAME",
        help="a promise about the input, such as right-padding-only; may be repeated",
    )
    parser.add_argument(
        "--strict", action="store_true", help="fail on cautions and conventions too"
    )
    parser.add_argument("--max-length", type=int, metavar="T", help="the longest row to try")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from lmcredit import testing

    fn = load_function(arguments.target)
    check = (
        getattr(testing, CHECKS[arguments.check]) if arguments.check else testing.matching_check(fn)
    )
    if check is None:
        raise ValueError(
            f"cannot tell what the function computes from its parameters {inspect.signature(fn)};"
            f" pass --as with one of {', '.join(CHECKS)}"
        )
    report = check(
        fn,
        conventions=arguments.convention,
        preconditions=arguments.precondition,
        strict=arguments.strict,
        max_length=arguments.max_length,
    )
    print(report)
    return 2 if report.could_not_call else 0 if report.ok else 1
