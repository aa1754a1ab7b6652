"""`lmcredit demo`"""

import argparse
import re
from pathlib import Path
from typing import Any

from lmcredit.cli.explain import show

SUMS = [(27, 48), (36, 19), (58, 27), (45, 38)]
NOTE = "The model adds two numbers. A reply earns 1 if its last number is their sum."


def correct(completions: list[Any], answer: list[int], **_: Any) -> list[bool]:
    last = [re.findall(r"\d+", reply[-1]["content"])[-1:] for reply in completions]
    return [found == [str(right)] for found, right in zip(last, answer, strict=True)]


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="find the token at which a model's sum went wrong",
        description=f"{NOTE} `explain` finds the tokens that decided it.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a chat model's name or folder",
    )
    add("--episodes", type=int, default=4, help="replies to explain")
    add("--budget", type=int, default=1000, help="sampled tokens for each")
    add("--max-new-tokens", type=int, default=24, help="where a reply is cut")
    add("--seed", type=int, default=0, help="for sampling and forking")
    add("--device", default="cpu", help="where the model runs")
    add("--html", type=Path, default="lmcredit-demo.html", help="the page to write")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.html.is_dir() or not arguments.html.parent.is_dir():
        raise ValueError(f"cannot write {arguments.html}: give a file in a folder that exists")
    import lmcredit as lc

    model = lc.ActorCritic.from_pretrained(
        arguments.model, value_head=None, device=arguments.device
    )
    sums = [SUMS[number % len(SUMS)] for number in range(arguments.episodes)]
    chats = [[{"role": "user", "content": f"Calculate {a} + {b}. Be brief."}] for a, b in sums]
    shared = {"max_new_tokens": arguments.max_new_tokens, "seed": arguments.seed}
    answers = {"answer": [a + b for a, b in sums]}
    episodes = model.sample(chats, samples_per_prompt=1, temperature=0.7, columns=answers, **shared)
    credit = lc.explain(
        model, episodes, correct, on_truncation="end", budget=arguments.budget, **shared
    )
    show(credit[credit.scores.argsort(stable=True)], arguments.html, NOTE)
    return 0
