"""`sample` beside its peers. Name some of the parts at the bottom, or none for all.

`shape`, `lengths` and `explain` use random weights, need no network, and run on any CUDA device.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import (
    AutoTokenizer,
    GenerationConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

import lmcredit as lc
from benchmarks.timing import duration, print_table
from lmcredit.episodes.prompts import encode_prompts
from lmcredit.model.batching import left_padded

OPENINGS = [
    "The train left the station and",
    "My grandmother always said that",
    "In the middle of the night, the",
    "Scientists have found that",
    "The best way to learn a language is",
    "After the match, the coach",
    "Nobody expected the city to",
    "When I opened the box,",
]
QUESTIONS = [
    "Why is the sky blue?",
    "Name three rivers in Europe.",
    "Write one sentence about autumn.",
    "What is 12 times 12?",
    "How do I boil an egg?",
    "Translate 'good morning' into French.",
    "Give me a tip for sleeping better.",
    "Who wrote Hamlet?",
]
SAMPLES, LIMIT = 8, 48
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def smollm2_shape(dtype: torch.dtype = torch.float32, device: str = DEVICE) -> lc.ActorCritic:
    """Random weights in SmolLM2-135M's shape. It takes token ids, and hardly ever stops."""
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    lm = LlamaForCausalLM(config).eval().to(device, dtype)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, "w0"))
    return lc.ActorCritic(lm, PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2"), None)


def random_ids(rows: int, length: int) -> list[list[int]]:
    return torch.randint(3, 49152, (rows, length)).tolist()


def timed(run: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    """The result, and the seconds until the device had finished."""
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = run(*arguments, **options)
    wait()
    return result, time.perf_counter() - start


def sentence_ends(tokenizer: Any) -> list[int]:
    """Every token that ends a sentence or a line."""
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [token for token, piece in enumerate(pieces) if re.search(r"[.!?\n]", piece)]


def sample(model: lc.ActorCritic, prompts: Any, samples: int, limit: int, stops: Any = ()) -> int:
    return int(model.sample(prompts, limit, samples, 1.0, stops, progress=False).mask.sum())


def speed(model: lc.ActorCritic, prompts: Any, samples: int) -> float:
    tokens, seconds = timed(sample, model, prompts, samples, LIMIT)
    return tokens / seconds


@torch.no_grad()
def generate_and_score(
    model: lc.ActorCritic, prompts: list[list[int]], samples: int, limit: int, stops: list[int]
) -> int:
    """The usual way, at its best: a cache, no filters, and logits only where needed."""
    lm, (ids, present) = model.lm, left_padded(prompts, model.device)
    config = lm.generation_config
    lm.generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=stops[0])
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": samples}
    whole = lm.generate(ids, attention_mask=present.long(), max_new_tokens=limit, **options)
    lm.generation_config = config
    completions = whole[:, ids.shape[1] :]
    mask, _ = lc.completion_mask(completions, stops)
    attention = torch.cat([present.repeat_interleave(samples, 0), mask], dim=1).long()
    logits = lm(
        input_ids=whole,
        attention_mask=attention,
        position_ids=(attention.cumsum(1) - 1).clamp(min=0),
        logits_to_keep=completions.shape[1] + 1,
        use_cache=False,
    ).logits
    for row, tokens in zip(logits, completions, strict=True):
        row[:-1].log_softmax(-1).gather(-1, tokens[:, None])
    return int(mask.sum())


def compare(
    model: lc.ActorCritic, prompts: list[Any], more_stops: Any = (), samples: int = SAMPLES
) -> list[str]:
    ids, stops = encode_prompts(model.tokenizer, prompts), sorted(model.stop_ids(more_stops))
    results = []
    for way in (sample, generate_and_score):
        way(model, ids, samples, LIMIT if DEVICE == "cuda" else 1, stops)  # warm-up
        torch.manual_seed(0)
        results.append(timed(way, model, ids, samples, LIMIT, stops))
    ours, theirs = (tokens / seconds for tokens, seconds in results)
    length = results[0][0] / (samples * len(ids))
    return [f"{length:.0f}", f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.1f}×"]


def beside_generate(name: str, rows: Iterator[list[str]]) -> None:
    header = ["Prompts × samples", "Mean length", "sample", "generate + score", "Lead"]
    print_table(f"{name} on {DEVICE}, action tokens a second (limit {LIMIT})", header, rows)


def distilgpt2() -> None:
    model = lc.ActorCritic.from_pretrained("distilbert/distilgpt2", device=DEVICE)
    cases = {
        "8×8, to end of text": (OPENINGS, []),
        "8×8, one sentence": (OPENINGS, sentence_ends(model.tokenizer)),
        "2×8, to end of text": (OPENINGS[:2], []),
    }
    beside_generate("distilgpt2", ([name, *compare(model, *cases[name])] for name in cases))


def smollm2() -> None:
    model = lc.ActorCritic.from_pretrained(SMOLLM2, device=DEVICE)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    beside_generate("SmolLM2-135M", ([f"{n}×8 chats", *compare(model, chats[:n])] for n in (8, 2)))


def shape() -> None:
    large = DEVICE == "cuda"
    for dtype in (torch.float32, torch.bfloat16)[: 1 + large]:
        model, sizes = smollm2_shape(dtype), [(1, 1), (2, 8), (8, 8), (32, 8)][: 2 + 2 * large]
        rows = ([f"{n}×{k}", *compare(model, random_ids(n, 32), (), k)] for n, k in sizes)
        beside_generate(f"SmolLM2's shape in {dtype}", rows)


def llama() -> None:
    """Both read an 8-token prompt for each row and write 48 tokens. Only we also draw them.

    Each figure is the best of three turns.
    """
    from benchmarks.llama_cpp import program, write_gguf

    if (peer := program("llama-batched-bench")) is None:
        print("\nllama-batched-bench is not installed; `make llama` installs it")
        return
    model, threads = smollm2_shape(device="cpu"), torch.get_num_threads()
    halved = smollm2_shape(torch.bfloat16, "cpu")
    for each in model, halved:
        sample(each, random_ids(64, 8), 1, 2)  # warm-up

    def theirs(count: int, path: Path, cache: str) -> float:
        options = f"-c 4096 -npp 8 -ntg {LIMIT} -npl {count} -t {threads} --output-format jsonl"
        command = [peer, "-m", str(path), *options.split(), *cache.split()]
        output = subprocess.run(command, capture_output=True, text=True, check=True)
        report = re.search(r'{"n_kv_max.*}', output.stdout + output.stderr)
        assert report, output.stderr
        return count * LIMIT / json.loads(report[0])["t"]

    def row(count: int, path: Path) -> list[str]:
        caches = ["", "-kvu"] if count <= 16 else [""]  # one cache for all is slow with many rows
        turns = [
            [max(theirs(count, path, cache) for cache in caches)]
            + [speed(each, random_ids(count, 8), 1) for each in (model, halved)]
            for _ in range(3)
        ]
        other, ours, half = map(max, zip(*turns, strict=True))
        leads = f"{ours / other:.1f}×", f"{half / ours:.1f}×"
        return [str(count), f"{ours:.0f}", f"{other:.0f}", leads[0], f"{half:.0f}", leads[1]]

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model.lm, AutoTokenizer.from_pretrained(SMOLLM2), path := Path(folder, "m.gguf"))
        title = f"SmolLM2's shape in float32 on {threads} threads, tokens a second"
        rows = (row(count, path) for count in (1, 4, 16, 64))
        print_table(title, ["Rows", "sample", "llama.cpp", "Lead", "bfloat16", "Gain"], rows)


def lengths() -> None:
    model, short, long = smollm2_shape(), random_ids(40, 2), random_ids(1, 800)
    sample(model, short, 1, 2)  # warm-up

    def mixed(limit: int) -> list[str]:
        *apart, together = (
            timed(sample, model, p, 1, limit)[1] for p in (short, long, short + long)
        )
        return [str(limit), *map(duration, (*apart, together)), f"{together / sum(apart):.2f}×"]

    header = ["New tokens", "40 of 2 tokens", "1 of 800", "Together", "Over their sum"]
    print_table("One long prompt among short ones", header, map(mixed, (2, 24)))


def explain() -> None:
    """One episode's forks, under a reward that takes no time, beside `sample` at its best."""
    model, large = smollm2_shape(), DEVICE == "cuda"
    sample(model, random_ids(1, 32), 64, 2)  # warm-up

    def rows(length: int, *budgets: int) -> Iterator[list[str]]:
        episode = model.sample(prompt := random_ids(1, length), LIMIT, 1, progress=False)
        best = max(speed(model, prompt, count) for count in (64, 1024 if large else 128))
        options = {"max_new_tokens": LIMIT, "on_truncation": "end", "progress": False}
        for budget in budgets:
            credit, seconds = timed(
                lc.explain, model, episode, lambda x: [*map(len, x)], budget=budget, **options
            )
            ours = int(credit.sampled_tokens) / seconds
            figures = duration(seconds), f"{ours:.0f}", f"{best:.0f}", f"{ours / best:.0%}"
            yield [str(length), str(budget), *figures]

    header = ["Prompt", "Budget", "Time", "explain", "sample", "Share"]
    title = f"One episode of {LIMIT} tokens on {DEVICE}, tokens a second"
    print_table(title, header, chain(rows(32, 2000, 50_000 if large else 8000), rows(400, 2000)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (distilgpt2, smollm2, llama, lengths, explain, shape)}
    for name in sys.argv[1:] or parts:
        parts[name]()
