import pytest
import torch

import lmcredit as lc


@pytest.fixture
def build(tiny_model, device, monkeypatch):
    """`tiny_model` on each device that there is, with short prompts worth sharing on all."""
    for module in ("batching", "forward"):
        monkeypatch.setattr(f"lmcredit.model.{module}.pass_cost", lambda device: 96)
    return lambda *given, **settings: tiny_model(*given, **settings).to(device)


@pytest.fixture
def with_lora():
    """Puts a random LoRA on a model's `q_proj`, or on other targets."""

    def wrap(model, targets=("q_proj",), name="default", **options):
        from peft import LoraConfig, get_peft_model

        settings = {"task_type": "CAUSAL_LM", "lora_dropout": 0.5, "init_lora_weights": False}
        config = LoraConfig(target_modules=list(targets), **settings, **options)
        return lc.ActorCritic(get_peft_model(model.lm, config, name), model.tokenizer)

    return wrap


@pytest.fixture
def logprobs():
    """(ours, a plain pass's) for the completion [20, 21] of the prompt [10, 11, 12]."""

    def both(model):
        episodes = lc.Episodes.from_ids([[10, 11, 12]], [[20, 21]], model.tokenizer, truncated=True)
        logits = model.lm(torch.tensor([[10, 11, 12, 20]], device=model.device)).logits[0, 2:]
        return model.score(episodes).logprobs[0], logits.float().log_softmax(1)[[0, 1], [20, 21]]

    return both
