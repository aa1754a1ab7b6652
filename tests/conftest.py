import importlib.util
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

BACKENDS = ["numba-cpu", "torch-cpu"]
if torch.cuda.is_available():
    BACKENDS += ["torch-cuda", "triton-cuda"]
elif importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    BACKENDS += ["triton-cpu"]


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return request.param


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs a test on each back end; tensors made inside it are on that back end's device."""
    name, device = request.param.split("-")
    monkeypatch.setenv("LMCREDIT_BACKEND", name)
    if device == "cpu":
        yield name
    else:
        with torch.device(device):
            yield name


_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,  # large enough that a wrong position or mask shows
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def tiny_model():
    """Makes a random `ActorCritic` of any family, with a byte tokenizer. Token 0 ends and pads."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    import lmcredit as lc

    pieces = ["<|end|>", "<|start|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(pieces[:2])

    def make(family="llama", value_head="pooled", **settings):
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>"
        )
        tokenizer.chat_template = CHAT_TEMPLATE
        ids = {"vocab_size": len(pieces), "eos_token_id": 0, "bos_token_id": 1, "pad_token_id": 0}
        settings = {k: v for k, v in (_SIZES | ids | settings).items() if v is not ...}
        torch.manual_seed(0)
        lm = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
        return lc.ActorCritic(lm.eval(), tokenizer, value_head)

    return make


@pytest.fixture
def run_page(request, tmp_path, monkeypatch):
    """Runs a docs page's Python blocks in order, in an empty folder, and gives their namespace."""

    def run(page, peers=False):
        text = (request.config.rootpath / page).read_text(encoding="utf-8")
        monkeypatch.chdir(tmp_path)
        namespace = {"__name__": "docs"}
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            if peers or not block[1].startswith("# needs: peers"):
                lines_before = "\n" * text.count("\n", 0, block.start(1))
                exec(compile(lines_before + block[1], page, "exec"), namespace)
        return namespace

    return run
