"""A verifier task that runs in seconds: a tiny model, trained from scratch, adds many digits.

    3 8 5 =  so 3 then 1 now 6

It writes each running sum modulo 10 after a filler word, and only the last one is checked. Its
teacher was careless: it slips now and then, and is half wrong about a tenth of the addition table.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import lmcredit as lc
from benchmarks.truth import FOLDER, Truth

TERMS, SLIP = 12, 0.02
FILLERS = ["so", "then", "now", "next", "makes", "gives"]
WORDS = [*"0123456789", "=", *FILLERS, "<end>"]
TOKENS = 2 * TERMS


def word_model(words: list[str], width: int, positions: int, **settings: Any) -> lc.ActorCritic:
    """A random two-layer GPT-2 over these words, of which the last ends a text."""
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, words[-1]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=words[-1])
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], len(words) - 1)
    sizes = {"n_embd": width, "n_positions": positions, "n_layer": 2, "n_head": 4}
    config = GPT2Config(vocab_size=len(words), **sizes, **ends, **settings)
    return lc.ActorCritic(GPT2LMHeadModel(config).eval(), tokenizer, None)


def prompts(count: int) -> list[list[int]]:
    return [[*terms, 10] for terms in torch.randint(10, (count, TERMS)).tolist()]


def correct(prompts: list[str], completions: list[str]) -> list[bool]:
    sums = [sum(map(int, prompt.split()[:-1])) % 10 for prompt in prompts]
    return [
        text.split()[TOKENS - 1 :] == [str(n)] for text, n in zip(completions, sums, strict=True)
    ]


def checked_credit(episodes: lc.Episodes) -> Tensor:
    """`[B, T]` from a check of every sum, which no verifier of answers has: −1 for a wrong step."""
    width, ids = episodes.mask.shape[1], episodes.token_ids
    totals = pad(ids, (0, TOKENS - width))[:, 1::2]
    right = (pad(totals, (1, -1)) + ids.new_tensor(episodes.prompt_ids)[:, :-1]) % 10 == totals
    credit = torch.zeros(len(ids), TOKENS, device=ids.device)
    credit[:, 1::2] = right.float() - 1
    return credit[:, :width]


def lessons(count: int) -> Tensor:
    """The teacher's prompts and completions, `[count, 3·TERMS + 1]`."""
    asked, total, written = torch.tensor(prompts(count)), torch.zeros(count).long(), []
    for term in asked.T[:-1]:
        mistaken = ((3 * total + term) % 10 == 7) & (torch.rand(count) < 0.5)
        slip = torch.randint(1, 10, (count,)) * (torch.rand(count) < SLIP)
        total = (total + term + mistaken + slip) % 10
        written += [11 + torch.randint(len(FILLERS), (count,)), total]
    return torch.cat([asked, torch.stack(written, 1)], 1)


def load(device: str = "cpu", path: Path = FOLDER / "sums.safetensors") -> lc.ActorCritic:
    """The model after its lessons, which take a few minutes the first time."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = word_model(WORDS, 64, 3 * TERMS + 1, initializer_range=0.1)
        if not path.exists():
            _teach(model.lm.to(device), 4000)
            if _success(model) < 0.3:  # the sums are learnt suddenly, and not always in time
                raise RuntimeError("the model has not learnt to add; teach it for more steps")
            path.parent.mkdir(parents=True, exist_ok=True)
            save_model(model.lm, str(path))
    load_model(model.lm, path)
    return model.to(device)


def true_advantages(model: lc.ActorCritic, count: int, samples: int = 32) -> Truth:
    """Fresh episodes, valued by plain continuations of every prefix."""
    episodes = model.sample(prompts(count), TOKENS, 1)
    rows = list(zip(episodes.prompt_ids, episodes.completion_ids, strict=True))
    answers = torch.tensor(episodes.prompt_ids)[:, :-1].sum(1, keepdim=True) % 10
    outcomes = [(episodes.token_ids[:, -1:] == answers).expand(-1, samples)]
    for t in reversed(range(TOKENS)):
        tails = model.sample([a + b[:t] for a, b in rows], TOKENS - t, samples, progress=False)
        outcomes.insert(0, tails.token_ids[:, -1].view(count, samples) == answers)
    variances, values = torch.var_mean(torch.stack(outcomes, 1).float(), 2)
    return Truth(episodes, values.diff(), (variances[:, 1:] + variances[:, :-1]) / samples)


def _success(model: lc.ActorCritic) -> float:
    episodes = model.sample(prompts(200), TOKENS, 1, progress=False)
    return sum(correct(episodes.prompts, episodes.texts)) / len(episodes)


def _teach(lm: GPT2LMHeadModel, steps: int) -> None:
    optimiser = torch.optim.AdamW(lm.parameters(), betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, steps, cycle_momentum=False)
    for ids in lessons(32 * steps).to(lm.device).split(32):
        logits = lm(ids[:, :-1], attention_mask=torch.ones_like(ids[:, 1:])).logits[:, TERMS:]
        optimiser.zero_grad()
        cross_entropy(logits.mT, ids[:, TERMS + 1 :]).backward()
        torch.nn.utils.clip_grad_norm_(lm.parameters(), 1.0)
        optimiser.step()
        schedule.step()
