"""`score` with its backward pass, beside the plain way that builds all the logits.

Name some of the `BATCHES`, or none for all. On CUDA the model is random, in SmolLM2's shape, and
needs no network.
"""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from typing import Any

import torch

import lmcredit as lc
from benchmarks.bench_sample import DEVICE, smollm2_shape, timed
from benchmarks.timing import duration, print_table

MODEL = "distilgpt2" if DEVICE == "cpu" else "SmolLM2's shape on CUDA"
BATCHES = {"small": (8, 64, 8), "long": (16, 512, 8), "shared": (32, 160, 128)}


def in_own_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The function's result, and the peak memory in GiB of a fresh process that runs it."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_with_peak, (function, *arguments))


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    result = function(*arguments)
    on_gpu = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_initialized() else 0
    return result, on_gpu or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def step(way: str, rows: int, width: int, prompt: int) -> float:
    """Rows of `width` tokens, of which the first `prompt` are shared by groups of 8."""
    on_cpu = DEVICE == "cpu"
    model = lc.ActorCritic.from_pretrained("distilbert/distilgpt2") if on_cpu else smollm2_shape()

    def ours(ids: torch.Tensor) -> torch.Tensor:
        parts = ids[:, :prompt].tolist(), ids[:, prompt:].tolist()
        return model.score(lc.Episodes.from_ids(*parts, model.tokenizer, truncated=False)).logprobs

    def plain(ids: torch.Tensor) -> torch.Tensor:
        logits = model.lm(
            input_ids=ids[:, :-1], logits_to_keep=ids.shape[1] - prompt, use_cache=False
        ).logits
        return -torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), ids[:, prompt:].flatten(), reduction="none"
        )

    run = ours if way == "ours" else plain
    ids = torch.randint(49_000, (rows, width), device=DEVICE)
    ids[:, :prompt] = ids[::8, :prompt].repeat_interleave(8, 0)
    run(ids[:1, : prompt + 8] if on_cpu else ids).mean().backward()  # warm-up
    model.zero_grad()
    return timed(lambda: run(ids).mean().backward())[1]


def comparison(ours: tuple[float, float], theirs: tuple[float, float]) -> list[str]:
    """Table cells for two (seconds, GiB) results."""
    cells = [f"{duration(seconds)}, {peak:.1f} GiB" for seconds, peak in (ours, theirs)]
    return [*cells, f"{theirs[0] / ours[0]:.1f}×", f"{ours[1] / theirs[1]:.0%}"]


if __name__ == "__main__":
    print_table(
        f"Scoring and its backward pass, {MODEL}",
        ["Batch", "score", "Full logits", "Lead", "Share of the memory"],
        (
            [
                f"{b}×{t}, {p} of them prompt",
                *comparison(*(in_own_process(step, way, b, t, p) for way in ("ours", "plain"))),
            ]
            for b, t, p in (BATCHES[name] for name in sys.argv[1:] or BATCHES)
        ),
    )
