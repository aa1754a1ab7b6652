"""`lmcredit explain`"""

import argparse
import json
from pathlib import Path
from typing import Any

from lmcredit.cli.loading import load_function
from lmcredit.cli.rollout_options import add_key_options, renamed_keys

_SHOWN = 8  # episodes in the terminal


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "explain",
        help="which token earned the reward, with error bars",
        description="Fork where the model could have chosen otherwise, score the forks,"
        " and write a page with each token's advantage and its standard error.",
    )
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("file", nargs="?", type=Path, metavar="FILE", help="rollouts, as for `lmcredit credit`")
    source("--prompt", action="append", metavar="TEXT", help="a prompt to sample; may be repeated")
    source(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="rows with a `prompt`, and any columns that the reward needs",
    )
    add("--model", required=True, metavar="NAME", help="Hub name or folder")
    add("--reward", required=True, metavar="NAME", help="module:function, or a classifier's name")
    add("--label", help="the classifier's label that earns the reward (default: positive)")
    add("--max-new-tokens", type=int, required=True, metavar="N", help="the episodes' limit")
    add(
        "--on-truncation",
        required=True,
        choices=("bootstrap", "end", "drop"),
        help="a cut text is valued by the saved head, scored as it is, or left out",
    )
    add(
        "--budget",
        type=int,
        default=2000,
        metavar="N",
        help="sampled tokens an episode (default: 2000)",
    )
    add(
        "--html", type=Path, default="lmcredit-explain.html", help="the page (default: %(default)s)"
    )
    add("--out", type=Path, metavar="FILE", help="also write the numbers, as JSON Lines")
    add("--seed", type=int, default=0, metavar="N", help="for sampling and forking (default: 0)")
    add("--device", default="cpu", help="where the models run (default: cpu)")
    add("--server", metavar="URL", help="sample through this server; --model names its tokenizer")
    add("--journal", type=Path, metavar="FILE", help="lets a run through a server resume")

    add = parser.add_argument_group("sampling, or how FILE was sampled").add_argument
    add("--chat", action="store_true", help="send each text prompt as a user's message")
    add("--samples", type=int, default=4, metavar="N", help="episodes a prompt (default: 4)")
    add("--temperature", type=float, metavar="T", help="default: what FILE states, or 1")
    add("--top-p", type=float, default=1.0, metavar="P", help="default: 1, no filter")
    add("--top-k", type=int, default=0, metavar="K", help="default: 0, no filter")
    add("--stop", action="append", default=[], metavar="TEXT", help="ends a text; may be repeated")
    add_key_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    import lmcredit as lc
    from lmcredit.episodes.files import require_distinct, staged

    source = arguments.file or arguments.prompts or Path()
    require_distinct(source, arguments.html, arguments.out, arguments.journal)
    reward = _reward(arguments)
    model: Any
    if arguments.server:
        model = lc.Server(arguments.server, arguments.model, journal=arguments.journal)
    else:
        head = "saved" if arguments.on_truncation == "bootstrap" else None
        model = lc.ActorCritic.from_pretrained(
            arguments.model, value_head=head, device=arguments.device
        )
    episodes, logged = _episodes(model, arguments)
    shared = {
        name: getattr(arguments, name)
        for name in ("max_new_tokens", "on_truncation", "budget", "seed")
    }
    credit = lc.explain(model, episodes, reward, **shared)

    if arguments.out:
        with staged(arguments.out) as draft:
            lines = (json.dumps(row) + "\n" for row in credit.records())
            draft.write_text("".join(lines), encoding="utf-8")
    show(credit, arguments.html)
    if logged is not None and (count := int(((logged - credit.scores.cpu()).abs() > 1e-3).sum())):
        print(f"{count} rows have another reward in the file; this explains {arguments.reward}.")
    return 0


def show(credit: Any, path: Path, note: str = "") -> None:
    """Write the page, and print its first episodes."""
    from rich.console import Console

    from lmcredit.credit.page import MAX_TOKENS

    fitting = int((credit.episodes.lengths.cumsum(0) <= MAX_TOKENS // 10).sum()) or 1
    credit[:fitting].page(note=note).save(path)
    Console().print(credit[:_SHOWN].page(note=note))
    tokens = int(credit.sampled_tokens.sum())
    print(f"\nForks took {tokens:,} tokens. {path} shows {fitting:,} of {len(credit):,} episodes.")


def _reward(arguments: argparse.Namespace) -> Any:
    import lmcredit as lc

    if ":" not in arguments.reward or Path(arguments.reward).is_dir():
        return lc.classifier_reward(arguments.reward, arguments.label, device=arguments.device)
    return load_function(arguments.reward)


def _episodes(model: Any, arguments: argparse.Namespace) -> tuple[Any, Any]:
    """The episodes to explain and, for a file of rollouts, the scores that it holds."""
    import dataclasses

    import lmcredit as lc
    from lmcredit.episodes.files import read_records

    filters = {"top_p": arguments.top_p, "top_k": arguments.top_k, "stop": tuple(arguments.stop)}
    if arguments.file:
        keys, temperature = renamed_keys(arguments), arguments.temperature
        episodes, logged, _ = lc.read_rollouts(
            arguments.file, model.tokenizer, keys=keys, temperature=temperature
        )
        given = {
            name: x for name, x in filters.items() if x != episodes.sampling._field_defaults[name]
        }
        return dataclasses.replace(episodes, sampling=episodes.sampling._replace(**given)), logged

    key = arguments.prompt_key or "prompt"
    rows = [{key: text} for text in arguments.prompt or ()]
    for place, row in read_records(arguments.prompts) if arguments.prompts else ():
        if key not in row:
            raise ValueError(
                f"{arguments.prompts}, {place}: the row has no {key!r}; see --prompt-key"
            )
        rows.append(row)
    prompts = [row.pop(key) for row in rows]
    if arguments.chat:
        prompts = [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts]
    columns = {name: [row.get(name) for row in rows] for name in set().union(*rows)}
    temperature = 1.0 if arguments.temperature is None else arguments.temperature
    options = {"seed": arguments.seed, "columns": columns, **filters}
    return model.sample(
        prompts, arguments.max_new_tokens, arguments.samples, temperature, **options
    ), None
