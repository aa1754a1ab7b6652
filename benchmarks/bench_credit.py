"""`lmcredit credit`: how time and memory grow with the file, and scoring against transformers."""

import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

from benchmarks.timing import duration, print_table, race

MODEL = "distilbert/distilgpt2"
WORDS = [
    "the",
    "film",
    "was",
    "slow",
    "and",
    "long",
    "but",
    "its",
    "end",
    "felt",
    "new",
    "to",
    "me",
]


def write_rows(path: Path, count: int, typical: int) -> list[dict[str, Any]]:
    """Groups of four, with log-normal lengths. A row is rewarded if it holds "great"."""
    draw, rows = random.Random(0), []
    for number in range(count):
        if number % 4 == 0:
            prompt = " ".join(draw.choices(WORDS, k=draw.randint(4, 20)))
        words = draw.choices(WORDS, k=min(1 + int(typical * draw.lognormvariate(0, 0.8)), 400))
        if rewarded := draw.random() < 0.4:
            words[draw.randrange(len(words))] = "great"
        rows.append(
            {"prompt": prompt, "completion": " " + " ".join(words), "reward": int(rewarded)}
        )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def command(*words: object) -> None:
    from lmcredit.cli import main

    with redirect_stdout(StringIO()):
        assert main(list(map(str, words))) == 0


def make_tiny_models(folder: Path) -> None:
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    import lmcredit as lc

    lm = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=2, n_head=2))
    lc.ActorCritic(lm, AutoTokenizer.from_pretrained(MODEL), None).save_pretrained(folder / "bare")
    command("fit", folder / "40.jsonl", "--model", folder / "bare", "--out", folder / "fitted")


def measure(folder: Path, count: int, model: str, estimator: str) -> tuple[float, float]:
    """(seconds, peak MiB) of one run, after a small one that imports everything."""
    options = ("--estimator", estimator, "--out", folder / "out.jsonl", "--model")
    command("credit", folder / "40.jsonl", *options, folder / "fitted")
    start = time.perf_counter()
    command("credit", folder / f"{count}.jsonl", *options, folder / model)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak / (2**20 if sys.platform == "darwin" else 2**10)


def growth(folder: Path) -> None:
    """Each run has a process of its own. This one stays small, since a child inherits its peak."""
    for count in (40, 2000, 20000):
        write_rows(folder / f"{count}.jsonl", count, typical=12)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        pool.submit(make_tiny_models, folder).result()

        def row(label: str, model: str, estimator: str) -> list[str]:
            runs = [
                pool.submit(measure, folder, n, model, estimator).result() for n in (2000, 20000)
            ]
            return [label, *(f"{duration(seconds)}, {peak:.0f} MiB" for seconds, peak in runs)]

        cases = [
            ("grpo", "bare", "grpo"),
            ("gae, saved head", "fitted", "gae"),
            ("gae, cross-fitted", "bare", "gae"),
        ]
        header = ["estimator", "2,000 rows", "20,000 rows"]
        print_table("Time and peak memory, tiny model", header, (row(*case) for case in cases))


def scoring(folder: Path) -> None:
    import torch

    import lmcredit as lc
    from lmcredit.credit.rollout_backbone import Backbone

    rows = write_rows(folder / "mixed.jsonl", 96, typical=30)
    model, backbone = lc.ActorCritic.from_pretrained(MODEL), Backbone.from_pretrained(MODEL)
    prompts, completions = ([row[key] for row in rows] for key in ("prompt", "completion"))
    episodes = lc.episodes_from_pairs(prompts, completions, model.tokenizer, truncated=False)
    pairs = list(zip(episodes.prompt_ids, episodes.completion_ids, strict=True))
    model.tokenizer.pad_token = model.tokenizer.eos_token
    head = model.value_head
    assert head is not None

    @torch.inference_mode()
    def padded(size: int, by_length: bool) -> torch.Tensor:
        """The same values from transformers' base model, so it too skips the LM head."""
        order = sorted(range(len(pairs)), key=lambda row: by_length * sum(map(len, pairs[row])))
        values = torch.zeros(episodes.mask.shape)
        for chosen in torch.tensor(order).split(size):
            ids = {"input_ids": [pairs[row][0] + pairs[row][1] for row in chosen]}
            inputs = model.tokenizer.pad(ids, return_tensors="pt")
            output = model.lm.base_model(**inputs, use_cache=False, output_hidden_states=True)
            for row, states in zip(chosen, output.hidden_states[head.layers[0]], strict=True):
                start, length = len(pairs[row][0]) - 1, len(pairs[row][1])
                values[row, :length] = head(states[None, start : start + length])[0]
        return values

    ours = partial(backbone.values, episodes, [head] * len(episodes))
    torch.testing.assert_close(ours()[0], padded(8, True), atol=1e-5, rtol=0)
    contenders: dict[str, Any] = {
        "lmcredit": ours,
        "transformers, batches of 8 in file order": partial(padded, 8, False),
        "transformers, batches of 8 sorted by length": partial(padded, 8, True),
        "transformers, a row at a time": partial(padded, 1, False),
    }
    times = race(contenders, rounds=3)
    lengths = episodes.lengths
    print_table(
        f"Values for {len(rows)} rows of {lengths.min()} to {lengths.max()} tokens, distilgpt2",
        ["method", "time", "against lmcredit"],
        ([name, duration(x), f"{x / times['lmcredit']:.1f}×"] for name, x in times.items()),
    )


if __name__ == "__main__":
    parts = {"growth": growth, "scoring": scoring}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
