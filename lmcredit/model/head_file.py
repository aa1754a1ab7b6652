"""`value_head.safetensors`.

Version 1 holds the head's `state_dict`, with `version` and `kind` in the metadata. Version 2 adds
`gamma`, `trained` and `adapter` to the metadata, and the model's fingerprint: a few entries of each
of its weights, under "fingerprint/<name>". A hash would change with the dtype of loading.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lmcredit.model import LanguageModel
from lmcredit.model.heads import kind_of

HEAD_FILE = "value_head.safetensors"
VERSION = "2"
_PRINT = "fingerprint/"
_WRAPPERS = ("_orig_mod.", "base_model.model.")  # what torch.compile and PEFT add to a name


class SavedHead(NamedTuple):
    path: Path
    kind: str
    weights: dict[str, Tensor]
    gamma: float | None
    trained: bool
    adapter: bool
    fingerprint: dict[str, Tensor]  # empty in version 1

    def belongs_to(self, lm: LanguageModel) -> bool:
        """Whether these are the weights that it was saved with, to within bfloat16's rounding."""
        now = _fingerprint(lm)
        pairs = [(then, now[name]) for name, then in self.fingerprint.items() if name in now]
        alike = (a.shape == b.shape and torch.allclose(a, b, 2**-7, 1e-7, True) for a, b in pairs)
        return bool(pairs or not now) and self.adapter == _has_adapter(lm) and all(alike)

    def load_into(self, head: Any, lm: LanguageModel) -> None:
        if self.fingerprint and not self.belongs_to(lm):
            raise ValueError(
                f"{self.path} was saved with other weights than this model's, so its values would"
                " be wrong. Restore that model, or load with value_head='pooled' and fit a new head"
            )
        head.load_state_dict(self.weights)
        head.gamma = self.gamma


def contents(head: nn.Module, lm: LanguageModel) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's tensors and metadata."""
    tensors = {name: tensor.contiguous().clone() for name, tensor in head.state_dict().items()}
    tensors |= {_PRINT + name: entries for name, entries in _fingerprint(lm).items()}
    gamma = getattr(head, "gamma", None)
    return tensors, {
        "version": VERSION,
        "kind": kind_of(head),
        "gamma": json.dumps(gamma and float(gamma)),
        "trained": json.dumps(bool(getattr(head, "trained", True))),
        "adapter": json.dumps(_has_adapter(lm)),
    }


def read_head(path: Path) -> SavedHead:
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {k: file.get_tensor(k) for k in file.keys()}  # noqa: SIM118
        if metadata.get("version") not in ("1", VERSION):
            raise ValueError(
                f"{path} has format version {metadata.get('version')}, and this lmcredit reads up"
                f" to {VERSION}; upgrade lmcredit"
            )
        prints = [name for name in tensors if name.startswith(_PRINT)]
        fingerprint = {name.removeprefix(_PRINT): tensors.pop(name) for name in prints}
        defaults = {"gamma": "null", "trained": "true", "adapter": "false"}
        notes = {name: json.loads(metadata.get(name, text)) for name, text in defaults.items()}
        return SavedHead(path, metadata["kind"], tensors, fingerprint=fingerprint, **notes)
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _fingerprint(lm: LanguageModel) -> dict[str, Tensor]:
    """Offloaded and quantised weights have no entries to read, and are left out."""
    entries = {}
    for name, weight in lm.named_parameters():
        readable = type(weight) is nn.Parameter and not weight.is_meta
        if readable and weight.is_floating_point() and weight.element_size() > 1:
            for wrapper in _WRAPPERS:
                name = name.replace(wrapper, "")
            spaced = weight.detach().flatten()[:: weight.numel() // 64 + 1]
            entries[name] = spaced.to("cpu", torch.float32, copy=True).contiguous()
    return entries


def _has_adapter(lm: LanguageModel) -> bool:
    return any(".base_layer." in name for name, _ in lm.named_parameters())
