"""A language model as a policy: sampling, scoring, playing turns, saving and loading."""

from typing import Any, TypeAlias

LanguageModel: TypeAlias = Any  # a transformers or a PEFT model; the two share no base class
Ids: TypeAlias = tuple[int, ...]
