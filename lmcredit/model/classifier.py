"""A Hugging Face text classifier or reward model as a reward."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lmcredit.episodes.messages import as_messages, is_reply
from lmcredit.episodes.prompts import context_length, render
from lmcredit.episodes.tokens import encode_text
from lmcredit.model.attachments import evaluating
from lmcredit.model.batching import similar_lengths
from lmcredit.model.storage import loading


def classifier_reward(
    name: str | Path, label: str | None = None, *, device: torch.device | str = "cpu"
) -> Callable[..., list[float]]:
    """A reward function that gives the probability of `label`, by default the one called positive.

    A regression, or a model with one output, gives its number as it is. A chat is read whole,
    through the model's own template; without one, and for plain text, the completion is read alone.
    So `reward(texts)` works too. A text that is too long is an error, not cut short. One that has
    no tokens at all is read as the end-of-text token.
    """
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name)
        model, notes = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    if notes["missing_keys"]:
        raise ValueError(f"{name} is not a trained classifier: its scores would be random")
    model.to(device)
    config, index = model.config, _index(model.config.id2label, label, name)
    limit = min(tokenizer.model_max_length, context_length(config))
    pad = getattr(config.get_text_config(), "pad_token_id", None)
    reads_last_place = getattr(config, "summary_type", None) == "last"
    can_pad = pad is not None and pad == tokenizer.pad_token_id and not reads_last_place

    @torch.no_grad()
    def reward(
        completions: Sequence[Any], prompts: Sequence[Any] | None = None, **_: Any
    ) -> list[float]:
        if isinstance(completions, str):
            raise TypeError("give a list of texts, not one text")
        pairs = zip(
            [[]] * len(completions) if prompts is None else prompts, completions, strict=True
        )
        texts = [_text(tokenizer, prompt, completion) for prompt, completion in pairs]
        distinct = list(dict.fromkeys(texts))
        inputs = [_encode(tokenizer, *text) for text in distinct]
        lengths = [len(own["input_ids"]) for own in inputs]
        if max(lengths, default=0) > limit:
            raise ValueError(f"a text has {max(lengths)} tokens, and {name} reads {limit} at most")
        alone = ([row] for row in range(len(distinct)))
        scores: dict[tuple[str, bool], float] = {}
        with evaluating(model):
            for rows in similar_lengths(lengths, model.device) if can_pad else alone:
                batch = tokenizer.pad(
                    [inputs[row] for row in rows],
                    padding=can_pad,
                    padding_side="right",
                    return_tensors="pt",
                    verbose=False,
                )
                outputs = _outputs(model(**batch.to(model.device)).logits, config.problem_type)
                scores.update(
                    zip([distinct[r] for r in rows], outputs[:, index].tolist(), strict=True)
                )
        return [scores[text] for text in texts]

    return reward


def _index(labels: dict[int, str], label: str | None, name: str | Path) -> int:
    if label is None and len(labels) == 1:
        return 0
    for index, text in labels.items():
        if text.lower() == ("positive" if label is None else label.lower()):
            return index
    raise ValueError(f"say which label of {name} earns the reward: {', '.join(labels.values())}")


def _text(tokenizer: Any, prompt: Any, completion: Any) -> tuple[str, bool]:
    """What the model reads, and whether a template wrote it."""
    if isinstance(completion, str):
        return completion, False
    if tokenizer.chat_template:
        before = as_messages(prompt, "user") if isinstance(prompt, str) else prompt
        return render(tokenizer, [*before, *completion], add_generation_prompt=False), True
    replies = filter(is_reply, as_messages(completion, "assistant"))
    return "\n".join(message["content"] for message in replies), False


def _encode(tokenizer: Any, text: str, templated: bool) -> dict[str, list[int]]:
    inputs = tokenizer(text, add_special_tokens=not templated, verbose=False)
    if not inputs["input_ids"]:  # a policy may stop at once, and a model cannot read zero tokens
        return dict(tokenizer(tokenizer.eos_token))
    doubled = 0 if templated else len(inputs["input_ids"]) - len(encode_text(tokenizer, text))
    return {name: entries[doubled:] for name, entries in inputs.items()}


def _outputs(logits: Tensor, problem: str | None) -> Tensor:
    if problem == "multi_label_classification":
        return logits.sigmoid()
    return logits if problem == "regression" or logits.shape[1] == 1 else logits.softmax(1)
