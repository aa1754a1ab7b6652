"""A Hugging Face text classifier as a reward."""

from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lmcredit.episodes.prompts import context_length
from lmcredit.model.attachments import evaluating
from lmcredit.model.batching import similar_lengths
from lmcredit.model.storage import loading


def classifier_reward(
    name: str | Path, label: str | None = None, *, device: torch.device | str = "cpu"
) -> Callable[[list[str]], list[float]]:
    """A function from texts to the probability of `label`.

    It defaults to the one called positive. A reward model with a single output gives that number
    as it is. A text too long for the classifier is an error, not cut short. An empty text that has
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
    labels = {text.lower(): index for index, text in model.config.id2label.items()}
    if label is None:
        index = 0 if len(labels) == 1 else labels.get("positive")
    else:
        index = labels.get(label.lower())
    if index is None:
        choices = ", ".join(model.config.id2label.values())
        raise ValueError(f"say which label of {name} earns the reward: {choices}")
    limit = min(tokenizer.model_max_length, context_length(model.config))
    can_pad = (
        tokenizer.pad_token_id is not None and tokenizer.pad_token_id == model.config.pad_token_id
    )
    # A policy may stop at once, and a model cannot read zero tokens.
    empty = "" if tokenizer("")["input_ids"] else tokenizer.eos_token

    @torch.no_grad()
    def reward(texts: list[str]) -> list[float]:
        if isinstance(texts, str):
            raise TypeError("give a list of texts, not one text")
        texts = [text or empty for text in texts]
        distinct = list(dict.fromkeys(texts))
        lengths = [len(tokenizer(text, verbose=False)["input_ids"]) for text in distinct]
        if max(lengths, default=0) > limit:
            raise ValueError(f"a text has {max(lengths)} tokens, and {name} reads {limit} at most")
        scores: dict[str, float] = {}
        batches = (
            similar_lengths(lengths, model.device)
            if can_pad
            else ([row] for row in range(len(distinct)))
        )
        with evaluating(model):
            for rows in batches:
                batch = [distinct[row] for row in rows]
                inputs = tokenizer(
                    batch, padding=can_pad, padding_side="right", return_tensors="pt"
                )
                logits = model(**inputs.to(model.device)).logits
                if model.config.problem_type == "multi_label_classification":
                    logits = logits.sigmoid()
                elif len(labels) > 1:
                    logits = logits.softmax(1)
                scores.update(zip(batch, logits[:, index].tolist(), strict=True))
        return [scores[text] for text in texts]

    return reward
