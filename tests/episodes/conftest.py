import functools
import importlib.util
import itertools
import re
from pathlib import Path

import pytest


@pytest.fixture
def tokenizer(tiny_model):
    return tiny_model().tokenizer


@pytest.fixture(scope="session")
def stock_templates():
    """The chat templates that the installed TRL ships, by name."""
    spec = importlib.util.find_spec("trl") or pytest.skip("TRL is not installed")
    files = sorted((Path(spec.origin).parent / "chat_templates").glob("*.jinja"))
    return {file.stem: file.read_text(encoding="utf-8") for file in files}


@pytest.fixture(scope="session")
def family(stock_templates):
    """A byte tokenizer with a stock template and its markers. Two line breaks are one token, as in
    most real ones, so that tokens can merge across the start of a turn."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    marker = r"<[|｜][^<>\s'\"]+>|<\w+\|>|</?think>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"

    @functools.cache
    def make(name):
        core = Tokenizer(models.BPE({x: at for at, x in enumerate(pieces)}, [("Ċ", "Ċ")]))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
        core.add_special_tokens(["<s>", "</s>", *re.findall(marker, stock_templates[name])])
        made = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
        made.chat_template = stock_templates[name]
        return made

    return make


@pytest.fixture(scope="session")
def marked():
    """Gives a row's completion, with each run of actions in brackets."""

    def show(episodes, row=0):
        pairs = zip(episodes.tokens[row], episodes.mask[row].tolist(), strict=False)
        runs = itertools.groupby(pairs, key=lambda pair: pair[1])
        texts = [(chosen, "".join(token for token, _ in run)) for chosen, run in runs]
        return "".join(f"[{text}]" if chosen else text for chosen, text in texts)

    return show
