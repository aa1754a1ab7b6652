"""`lmcredit demo`"""

import argparse
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="watch a critic find the word that earned a reward",
        description="Sample sentences, pay 1 for those with a praise word, fit a value head, and"
        " colour the tokens of held-out sentences by their advantage.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="Hub name or folder")
    parser.add_argument("--episodes", type=int, default=2000, help="sentences to sample")
    parser.add_argument("--max-new-tokens", type=int, default=24, help="where a sentence is cut")
    parser.add_argument("--seed", type=int, default=0, help="for sampling and fitting")
    parser.add_argument("--device", default="cpu", help="where the model runs")
    parser.add_argument("--html", type=Path, default="lmcredit-demo.html", help="the page to write")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.html.is_dir() or not arguments.html.parent.is_dir():
        raise ValueError(f"cannot write {arguments.html}: give a file in a folder that exists")
    if arguments.episodes < 50:
        raise ValueError("--episodes must be at least 50, to fit a critic and to test it")
    from rich.console import Console

    from lmcredit import ActorCritic, token_rewards
    from lmcredit.credit import demo

    model = ActorCritic.from_pretrained(arguments.model, device=arguments.device)
    episodes = demo.sample_sentences(
        model, arguments.episodes, arguments.max_new_tokens, arguments.seed
    )
    paid = token_rewards(episodes, demo.praise, on_truncation="bootstrap")
    summary = [
        f"\n{len(episodes)} sentences: {paid.scores.mean():.0%} rewarded,"
        f" {episodes.truncated.float().mean():.0%} cut off and bootstrapped. On held-out ones:"
    ]
    for kind in ("linear", "pooled"):
        fit, held_out = demo.fit_and_test(model, kind, episodes, paid, arguments.seed)
        hits = demo.praise_on_top(held_out)
        summary.append(
            f"  {kind} head: a praise word has the largest λ=0 advantage in"
            f" {sum(hits) / max(len(hits), 1):.0%} of {len(hits)} rewarded episodes;"
            f" explained variance {fit.explained_variance:.2f}"
        )
    page = demo.showcase(held_out)
    page.save(arguments.html)
    Console().print(page)
    print(*summary, f"The page, from the pooled head, is {arguments.html}", sep="\n")
    return 0
