"""Tiny random models whose every text can be listed, and their values from plain forward passes."""

import itertools
from collections.abc import Callable

import torch
from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import lmcredit as lc

LETTERS = "$abcd"  # "$" ends a text
Reward = Callable[[list[str]], list[float]]


def letter_model(seed: int, sharpness: float, ends: bool = True) -> lc.ActorCritic:
    """A random Llama that writes a, b, c and d and, if it `ends`, may stop."""
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(LETTERS)}, []))
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="$", pad_token="$")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = LlamaConfig(vocab_size=len(LETTERS), eos_token_id=0, initializer_range=0.5, **sizes)
    torch.manual_seed(seed)
    lm = LlamaForCausalLM(config).eval()
    head = torch.nn.Linear(16, len(LETTERS))
    head.weight.data = sharpness * lm.lm_head.weight.data
    head.bias.data = torch.tensor([-3 * sharpness if ends else -1e4, 0, 0, 0, 0])
    lm.lm_head = head
    return lc.ActorCritic(lm, tokenizer, None)


@torch.no_grad()
def exact_values(
    model: lc.ActorCritic,
    prompt: list[int],
    depth: int,
    reward: Reward,
    *,
    drop: bool = False,
    temperature: float = 1.0,
    top_k: int = 0,
) -> dict[tuple[int, ...], float]:
    """E[score | prefix] for every prefix. With `drop`, among the texts that end within `depth`."""
    letters = range(1, len(LETTERS))
    levels = [list(itertools.product(letters, repeat=n)) for n in range(depth + 1)]
    leaves = levels[-1] + [(*prefix, 0) for level in levels[:-1] for prefix in level]
    scores = reward(["".join(LETTERS[token] for token in leaf if token) for leaf in leaves])
    kept = {leaf: float(leaf[-1] == 0 or not drop) for leaf in leaves}
    paid = {leaf: kept[leaf] * score for leaf, score in zip(leaves, scores, strict=True)}
    for level in reversed(levels[:-1]):
        ids = torch.tensor([[*prompt, *prefix] for prefix in level], device=model.device)
        logits = model.lm(ids).logits[:, -1].double() / temperature
        if top_k:
            logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
        for prefix, chances in zip(level, logits.softmax(1).tolist(), strict=True):
            for table in (kept, paid):
                table[prefix] = sum(p * table[(*prefix, token)] for token, p in enumerate(chances))
    return {prefix: paid[prefix] / kept[prefix] for prefix in kept if kept[prefix]}


def exact_advantages(values: dict[tuple[int, ...], float], episodes: lc.Episodes) -> Tensor:
    """`[B, T]`; 0 for a row that has no value."""
    advantages = torch.zeros(episodes.mask.shape)
    for row, ids in enumerate(map(tuple, episodes.completion_ids)):
        for t in range(len(ids) * (ids in values)):
            advantages[row, t] = values[ids[: t + 1]] - values[ids[:t]]
    return advantages
