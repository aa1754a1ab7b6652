"""`lmcredit credit`: how time and memory grow with the file, and scoring against transformers.

Name parts to run only those: files, long, saved, fitted, scoring.
"""

import json
import multiprocessing
import random
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.timing import duration, print_table, race

MODEL = "distilbert/distilgpt2"
WORDS = re.findall(r"\w+", "the film was slow and long but its end felt new to me")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|endoftext|>\n{% endfor %}"
    "{{ 'assistant\n' if add_generation_prompt }}"
)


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


def write_chats(path: Path, count: int, turns: int, words: int, by_step: bool = False) -> None:
    """Chats whose tool gives `words` words a turn: a row each, or a row a step in random order."""
    draw, rows = random.Random(0), list[dict[str, Any]]()
    for number in range(count):
        chat = [{"role": "user", "content": f"Task {number // 4}"}]
        for step in range(turns):
            if step:
                chat.append({"role": "tool", "content": " ".join(draw.choices(WORDS, k=words))})
            chat.append({"role": "assistant", "content": " ".join(draw.choices(WORDS, k=8))})
            if by_step or step == turns - 1:
                labels = {"trajectory_id": number, "step": step, "reward": draw.random()}
                rows.append({"messages": list(chat), **labels})
    draw.shuffle(rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_tiny_models(folder: Path) -> None:
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    import lmcredit as lc

    tokenizer = AutoTokenizer.from_pretrained(MODEL, model_max_length=10**8)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "tokenizer")
    lm = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=2, n_head=2))
    lc.ActorCritic(lm, tokenizer, None).save_pretrained(folder / "bare")
    write_rows(folder / "few.jsonl", 40, typical=12)
    lc.fit_rollouts(folder / "few.jsonl", folder / "bare", out=folder / "fitted")


def measure(folder: Path, model: str) -> list[str]:
    """Time and peak memory for the usual file and then the larger one, after a warm-up."""
    import lmcredit as lc

    estimator = "grpo" if model == "tokenizer" else "gae"
    credit = partial(lc.credit_rollouts, estimator=estimator, out=folder / "out.jsonl")
    credit(folder / "few.jsonl", folder / model.replace("bare", "fitted"))
    cells = []
    for size in (1, 10):
        start = time.perf_counter()
        credit(folder / f"{size}.jsonl", folder / model)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        mebibytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
        cells.append(f"{duration(time.perf_counter() - start)}, {mebibytes:.0f} MiB")
    return cells


def growth(folder: Path, cases: Mapping[str, tuple[str, Callable[[Path, int], object]]]) -> None:
    """Each case has a process of its own. This one stays small, since a child inherits its peak."""
    starter = multiprocessing.get_context("forkserver")
    starter.set_forkserver_preload(
        ["lmcredit.credit.rollouts", "transformers.models.gpt2.modeling_gpt2"]
    )
    with ProcessPoolExecutor(1, starter, max_tasks_per_child=1) as pool:
        pool.submit(make_tiny_models, folder).result()

        def row(label: str) -> list[str]:
            model, write = cases[label]
            for size in (1, 10):
                write(folder / f"{size}.jsonl", size)
            return [label, *pool.submit(measure, folder, model).result()]

        header = ["file", "n = 1", "n = 10"]
        print_table("Time and peak memory, tiny model", header, map(row, cases))


def write_pairs(path: Path, n: int) -> None:
    write_rows(path, 2000 * n, typical=12)


FILES = {
    "grpo, 2,000n pairs": ("tokenizer", write_pairs),
    "grpo, 200n chats of 4 turns": ("tokenizer", lambda x, n: write_chats(x, 200 * n, 4, 30)),
    "grpo, the same by step": ("tokenizer", lambda x, n: write_chats(x, 200 * n, 4, 30, True)),
}
LONG_ROWS = {
    "grpo, a chat of 50n turns": ("tokenizer", lambda x, n: write_chats(x, 1, 50 * n, 100)),
    "grpo, a chat of 0.4n MB": ("tokenizer", lambda x, n: write_chats(x, 1, 11, 10_000 * n)),
}


def scoring(folder: Path) -> None:
    import torch

    import lmcredit as lc

    rows = write_rows(folder / "mixed.jsonl", 96, typical=30)
    model = lc.ActorCritic.from_pretrained(MODEL)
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

    ours = partial(model.evaluate, episodes)
    torch.testing.assert_close(ours().values, padded(8, True), atol=1e-5, rtol=0)
    contenders: dict[str, Any] = {
        "lmcredit": ours,
        "transformers, batches of 8 in file order": partial(padded, 8, False),
        "transformers, batches of 8 sorted by length": partial(padded, 8, True),
        "transformers, a row at a time": partial(padded, 1, False),
    }
    times = race(contenders, rounds=2)
    lengths = episodes.lengths
    print_table(
        f"Values for {len(rows)} rows of {lengths.min()} to {lengths.max()} tokens, distilgpt2",
        ["method", "time", "against lmcredit"],
        ([name, duration(x), f"{x / times['lmcredit']:.1f}×"] for name, x in times.items()),
    )


if __name__ == "__main__":
    parts: dict[str, Callable[[Path], None]] = {
        "files": partial(growth, cases=FILES),
        "long": partial(growth, cases=LONG_ROWS),
        "saved": partial(growth, cases={"gae, saved head, 2,000n pairs": ("fitted", write_pairs)}),
        "fitted": partial(growth, cases={"gae, fitted, 2,000n pairs": ("bare", write_pairs)}),
        "scoring": scoring,
    }
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
