"""`sample` beside `generate` plus one scoring pass, in action tokens a second."""

import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig

import lmcredit as lc
from benchmarks.timing import print_table
from lmcredit.credit.demo import sentence_ends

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
SAMPLES, LIMIT, ROUNDS = 8, 48, 2


@torch.no_grad()
def generate_and_score(model: lc.ActorCritic, prompts: list[Any], stops: list[int]) -> int:
    """The usual way, at its best: float32, a cache, no filters, logits only where needed."""
    lm, tokenizer = model.lm, model.tokenizer
    if not isinstance(prompts[0], str):
        prompts = tokenizer.apply_chat_template(prompts, tokenize=False, add_generation_prompt=True)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(lm.device)
    lm.generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=tokenizer.pad_token_id)
    ids = lm.generate(
        **batch, do_sample=True, top_k=0, max_new_tokens=LIMIT, num_return_sequences=SAMPLES
    )
    completions = ids[:, batch["input_ids"].shape[1] :]
    mask, _ = lc.completion_mask(completions, stops)
    attention = torch.cat([batch["attention_mask"].repeat_interleave(SAMPLES, 0), mask], dim=1)
    logits = lm(
        input_ids=ids,
        attention_mask=attention,
        position_ids=(attention.cumsum(1) - 1).clamp(min=0),
        logits_to_keep=completions.shape[1] + 1,
        use_cache=False,
    ).logits
    for row, tokens in zip(logits, completions, strict=True):
        row[:-1].log_softmax(-1).gather(-1, tokens[:, None])
    return int(mask.sum())


def compare(model: lc.ActorCritic, prompts: list[Any], extra_stops: list[int]) -> list[str]:
    stops, config = sorted(model.stop_ids(extra_stops)), model.lm.generation_config
    contenders: list[Callable[[], int]] = [
        lambda: int(model.sample(prompts, LIMIT, SAMPLES, stop_token_ids=stops).mask.sum()),
        lambda: generate_and_score(model, prompts, stops),
    ]
    model.sample(prompts, 2, SAMPLES)  # warm-up
    totals = torch.zeros(2, 2)
    for seed in range(ROUNDS):
        for total, run in zip(totals, contenders, strict=True):
            torch.manual_seed(seed)
            start = time.perf_counter()
            tokens = run()
            total += torch.tensor([tokens, time.perf_counter() - start])
    model.lm.generation_config = config
    ours, theirs = totals[:, 0] / totals[:, 1]
    length = totals[0, 0] / (ROUNDS * SAMPLES * len(prompts))
    return [f"{length:.0f}", f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.1f}×"]


def rows() -> Any:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = lc.ActorCritic.from_pretrained("distilbert/distilgpt2", device=device)
    yield "distilgpt2", "8×8, to end of text", *compare(model, OPENINGS, [])
    yield (
        "distilgpt2",
        "8×8, one sentence",
        *compare(model, OPENINGS, sentence_ends(model.tokenizer)),
    )
    yield "distilgpt2", "2×8, to end of text", *compare(model, OPENINGS[:2], [])
    model = lc.ActorCritic.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", device=device)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    yield "SmolLM2-135M", "8×8 chats", *compare(model, chats, [])
    yield "SmolLM2-135M", "2×8 chats", *compare(model, chats[:2], [])


if __name__ == "__main__":
    header = ["Model", "Prompts × samples", "Mean length", "sample", "generate + score", "Lead"]
    print_table(f"Sampling, action tokens a second (limit {LIMIT})", header, rows())
