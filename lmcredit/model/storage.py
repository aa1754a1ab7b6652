"""Saving and loading a model with its tokenizer and value head."""

import filecmp
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmcredit.model import LanguageModel, head_file
from lmcredit.model.folders import finish_saving, replacing
from lmcredit.model.head_file import HEAD_FILE, SavedHead, read_head
from lmcredit.model.heads import HEADS, kind_of

PREVIOUS_HEAD_FILE = "value_head.previous.safetensors"
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_TOKENIZER_FILES = (
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")


class Loaded(NamedTuple):
    lm: LanguageModel
    tokenizer: Any
    other_heads: list[str]  # the weights of another library's value or reward head


@contextmanager
def loading(name: str | Path) -> Iterator[None]:
    """Say which model failed to load, and what a name should be."""
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"cannot load the model {str(name)!r}; give a Hub name or a folder written by"
            f" save_pretrained. {reason}"
        ) from error


def load_lm(name: str | Path, dtype: torch.dtype, **options: Any) -> Loaded:
    """The causal LM, with its PEFT adapter trainable if it is one, and its tokenizer."""
    if Path(name).is_dir():
        name = Path(name, options.pop("subfolder", None) or "")
        finish_saving(name)
    with loading(name):
        if _find(name, _ADAPTER_CONFIG, options, sure=False) is None:
            tokenizer = _load_tokenizer(name, options)
            lm, notes = _load_weights(name, dtype, options)
        else:
            lm, tokenizer, notes = _load_adapter(name, dtype, options)
    if notes["missing_keys"]:
        raise ValueError(
            f"{name} is no trained causal LM: it has no weights for"
            f" {', '.join(sorted(notes['missing_keys'])[:3])}, which would be random"
        )
    heads = ("score.", "classifier.", "v_head.", "value_head.")
    return Loaded(lm, tokenizer, sorted(k for k in notes["unexpected_keys"] if k.startswith(heads)))


def choose_head(
    name: str | Path, asked: str | nn.Module | None, other_heads: list[str], **options: Any
) -> tuple[str | nn.Module | None, SavedHead | None]:
    """The head to give a loaded model, and the saved weights that go into it."""
    if isinstance(asked, nn.Module):
        saved = load_head(name, **options)
        return asked, saved if saved and saved.kind == kind_of(asked) else None
    if asked != "saved":
        return asked, None
    if saved := load_head(name, **options):
        if saved.kind not in HEADS:
            raise ValueError(f"the saved head is of your own {saved.kind}; pass one as value_head")
        return saved.kind, saved
    if other_heads:
        raise ValueError(
            f"{name} holds another library's head ({other_heads[0]}), which would be dropped."
            " Pass value_head='pooled' or None to use its language model alone"
        )
    return "pooled", None


def load_head(name: str | Path, **options: Any) -> SavedHead | None:
    """The head saved with a model, or None if there is known to be none."""
    try:
        path = _find(name, HEAD_FILE, options, sure=True)
    except OSError as error:
        raise OSError(
            f"cannot tell whether {str(name)!r} has a trained value head: {HEAD_FILE} could not be"
            " fetched. Try again online, or load with value_head='pooled' or None to do without it"
        ) from error
    return None if path is None else read_head(path)


def save(lm: LanguageModel, tokenizer: Any, head: nn.Module | None, folder: Path) -> None:
    with replacing(folder) as (draft, outdated):
        lm.save_pretrained(draft)
        _put_active_adapter_on_top(lm, draft)
        adapter = (draft / _ADAPTER_CONFIG).exists()
        if not adapter and not (draft / "config.json").exists():
            return  # transformers leaves the writing to the first rank
        if (folder / "README.md").exists():
            (draft / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
        tokenizer.save_pretrained(draft)
        # Whole weights stay beside an adapter, whose base they may be.
        outdated += [*_TOKENIZER_FILES, *_ADAPTER_FILES, *(() if adapter else _MODEL_FILES)]
        if head is not None:
            _write_head(head, lm, draft)
        elif (folder / HEAD_FILE).exists():
            outdated.append(HEAD_FILE)
            _keep_head(read_head(folder / HEAD_FILE), lm, draft)


def save_head(lm: LanguageModel, head: nn.Module, folder: Path) -> None:
    with replacing(folder) as (draft, _):
        _write_head(head, lm, draft)


def _write_head(head: nn.Module, lm: LanguageModel, folder: Path) -> None:
    tensors, metadata = head_file.contents(head, lm)
    save_file(tensors, folder / HEAD_FILE, metadata)


def _keep_head(old: SavedHead, lm: LanguageModel, draft: Path) -> None:
    """Saving a model that has no head never loses the trained one in its folder."""
    if old.fingerprint:
        belongs = old.belongs_to(lm)
    else:
        weights = [path.name for path in draft.glob("*.safetensors")]
        belongs = filecmp.cmpfiles(draft, old.path.parent, weights, shallow=False)[0] == weights
    if belongs or old.trained:
        shutil.copyfile(old.path, draft / (HEAD_FILE if belongs else PREVIOUS_HEAD_FILE))
    if not belongs and old.trained:
        warnings.warn(
            f"{old.path} is the head of other weights; it becomes {PREVIOUS_HEAD_FILE}",
            stacklevel=4,
        )


def _put_active_adapter_on_top(lm: LanguageModel, draft: Path) -> None:
    """PEFT writes only the adapter called "default" at the top, which is where loading looks."""
    active = getattr(lm, "active_adapters", None)
    if not isinstance(active, list) or active == ["default"]:
        return
    if len(active) != 1:
        raise ValueError(f"the adapters {active} are active, and one can be saved; merge them")
    for name in _ADAPTER_FILES:
        if (draft / name).exists():
            (draft / "default").mkdir(exist_ok=True)
            (draft / name).rename(draft / "default" / name)
    shutil.copytree(draft / active[0], draft, dirs_exist_ok=True)


def _load_weights(name: str | Path, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, output_loading_info=True, **options
    )


def _load_tokenizer(name: str | Path, options: dict[str, Any]) -> Any:
    return AutoTokenizer.from_pretrained(name, **_only(options, *_HUB_OPTIONS, "trust_remote_code"))


def _load_adapter(name: str | Path, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    """The base model has a revision of its own, and the tokenizer too if the adapter has none."""
    from peft import PeftConfig, PeftModel

    where = _only(options, *_HUB_OPTIONS)
    config = PeftConfig.from_pretrained(str(name), **where)
    if config.task_type not in (None, "CAUSAL_LM"):
        raise ValueError(f"It is an adapter for {config.task_type}, not for a causal LM")
    base, others = config.base_model_name_or_path or "", options | {"revision": config.revision}
    others.pop("subfolder", None)
    own = _find(name, "tokenizer_config.json", options, sure=False)
    tokenizer = _load_tokenizer(name, options) if own else _load_tokenizer(base, others)
    lm, notes = _load_weights(base, dtype, others)
    if own and len(tokenizer) > len(lm.get_input_embeddings().weight):
        lm.resize_token_embeddings(len(tokenizer))
    lm = PeftModel.from_pretrained(lm, str(name), is_trainable=True, **where)
    return lm.eval(), tokenizer, notes


def _find(name: str | Path, file: str, options: dict[str, Any], sure: bool) -> Path | None:
    """A model's file, or None if it has none. Not knowing is an error if we must be `sure`."""
    inside = Path(options.get("subfolder") or "", file)
    if Path(name).is_dir():
        return path if (path := Path(name, inside)).exists() or path.is_symlink() else None
    try:
        return Path(hf_hub_download(str(name), file, **_only(options, *_HUB_OPTIONS)))
    except OSError as error:
        answers = (getattr(own, "response", None) for own in (error, error.__cause__))
        refused = any(answer is not None and answer.status_code == 404 for answer in answers)
        # The cache gives a path, None if it knows nothing, or a marker for a missing file.
        where = _only(options, "revision", "cache_dir")
        cached = try_to_load_from_cache(str(name), inside.as_posix(), **where)
        if refused or not sure or not isinstance(cached, str | None):
            return None
        raise


def _only(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
