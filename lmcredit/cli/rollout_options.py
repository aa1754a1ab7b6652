"""The options that `lmcredit credit` and `lmcredit fit` share."""

import argparse
from pathlib import Path
from typing import Any

from lmcredit.episodes.keys import USUAL_KEYS, option

ROWS = """Each row of FILE is a JSON object with `prompt` and `completion` (text, messages or token
ids) or with `messages`; a `reward`, or a list of one for each turn; and optionally `finish_reason`
or `truncated`, `group`, `trajectory_id` and `step`. The rows of OpenAI, Anthropic, ShareGPT, ART,
verifiers, TRL and verl are read as they are."""


def add_rollout_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="JSON Lines or a JSON array, also as .gz, or .parquet",
    )
    parser.add_argument("--model", required=True, metavar="NAME", help="Hub name or folder")
    parser.add_argument("--gamma", type=float, default=1.0, help="discount per action (default: 1)")
    parser.add_argument(
        "--on-truncation",
        choices=("bootstrap", "end", "drop"),
        help="for a cut row with a reward: ignore it and bootstrap, or keep it and end there;"
        " drop leaves out every cut row",
    )
    add_key_options(parser)
    critic = parser.add_argument_group("the critic")
    critic.add_argument("--device", default="cpu", help="where the model runs (default: cpu)")
    critic.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    for flag, default, meaning in [
        ("--fit-rows", 2000, "the most rows that a fit holds"),
        ("--fit-tokens", 200_000, "the most completion tokens that a fit holds"),
        ("--seed", 0, "for choosing those rows and for the fit"),
    ]:
        critic.add_argument(
            flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )


def add_key_options(parser: argparse.ArgumentParser) -> None:
    keys = parser.add_argument_group(
        "other names for the keys",
        "A KEY may be a dotted path, as in --reward-key reward.correct. An empty one is not read.",
    )
    for name, usual in USUAL_KEYS.items():
        keys.add_argument(option(name), metavar="KEY", help=f"default: {', '.join(usual)}")


def renamed_keys(arguments: argparse.Namespace) -> dict[str, str]:
    given = {name: getattr(arguments, f"{name}_key") for name in USUAL_KEYS}
    return {name: key for name, key in given.items() if key is not None}


def shared_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments that `credit_rollouts` and `fit_rollouts` both take."""
    names = (
        "file",
        "model",
        "out",
        "gamma",
        "on_truncation",
        "device",
        "dtype",
        "fit_rows",
        "fit_tokens",
        "seed",
    )
    return {name: vars(arguments)[name] for name in names} | {"keys": renamed_keys(arguments)}
