"""Critics that users bring: a value head, a token classifier, or any function of episodes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from transformers import AutoModelForTokenClassification, AutoTokenizer, PreTrainedModel

from lmcredit.credit.critic.inputs import Reader, prefixes
from lmcredit.credit.critic.quality import Members
from lmcredit.episodes.prompts import context_length
from lmcredit.episodes.record import Episodes
from lmcredit.model.actor_critic import ActorCritic
from lmcredit.model.attachments import evaluating
from lmcredit.model.batching import right_padded, similar_lengths
from lmcredit.model.heads import ValueHead, layers_of
from lmcredit.model.storage import loading

Own: TypeAlias = str | Path | nn.Module | Callable[[Episodes], Tensor]


def adopt(own: Own, model: ActorCritic, episodes: Episodes, gamma: float) -> tuple[Members, Reader]:
    """A user's critic as a network of one member, with the reader that feeds it."""
    if isinstance(own, str | Path):
        own = _load(own, model)
    if isinstance(own, ValueHead):
        own.require_gamma(gamma)
    if isinstance(own, nn.Module) and hasattr(own, "layers") and not hasattr(own, "config"):
        head = own
        return lambda batch: head(batch.states)[None], Reader(model, layers_of(head))
    if not callable(own):
        raise TypeError(f"own must be a checkpoint, a module or a function, not {own!r:.80}")
    is_classifier = isinstance(getattr(own, "get_base_model", lambda: own)(), PreTrainedModel)
    judge = _Values(_token_values(own) if is_classifier else own)
    judge.require_causal(episodes[:8].to(model.device))
    return lambda batch: batch.scores[None], Reader(model, (), judge=judge)


class _Values(NamedTuple):
    function: Callable[[Episodes], Tensor]

    @torch.no_grad()
    def every(self, episodes: Episodes) -> Tensor:
        values, (rows, width) = self.function(episodes), episodes.mask.shape
        if not isinstance(values, Tensor) or values.shape != (rows, width + 1):
            raise ValueError(
                f"the critic gave {getattr(values, 'shape', type(values).__name__)}; it must give a"
                f" value before each token and after the last: [B, T + 1] = [{rows}, {width + 1}]"
            )
        device = episodes.mask.device
        present = torch.arange(width + 1, device=device) <= episodes.lengths[:, None]
        values = values.to(device, torch.float32).where(present, 0)
        if not values.isfinite().all():
            raise ValueError("the critic's values hold NaN or inf")
        return values

    def last(self, episodes: Episodes) -> Tensor:
        return self.every(episodes).gather(1, episodes.lengths[:, None])[:, 0]

    def require_causal(self, episodes: Episodes) -> None:
        """One that reads ahead would pass any audit, and its values would be no baseline."""
        rows, half = torch.arange(len(episodes), device=episodes.mask.device), episodes.lengths // 2
        whole = self.every(episodes)
        gap = (whole[rows, half] - self.last(prefixes(episodes, rows, half))).abs().max()
        if gap > 0.05 * whole.abs().max():  # half precision alone can differ by a few percent
            raise ValueError(
                "this critic's value of a prefix depends on the tokens after it; it must be causal"
            )


def _load(name: str | Path, model: ActorCritic) -> nn.Module:
    with loading(name):
        classifier, notes = AutoModelForTokenClassification.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
        vocabulary = AutoTokenizer.from_pretrained(name).get_vocab()
    if notes["missing_keys"]:
        raise ValueError(f"{name} is not a trained token classifier: its values would be random")
    if any(vocabulary.get(piece) != n for piece, n in model.tokenizer.get_vocab().items()):
        raise ValueError(
            f"{name} has another vocabulary than the policy, so it cannot read its ids"
        )
    return classifier.to(model.device)


def _token_values(classifier: Any) -> Callable[[Episodes], Tensor]:
    """The output at a token is the value of the text up to and including it."""
    if classifier.config.num_labels != 1:
        raise ValueError(f"a critic has one label, and this has {classifier.config.num_labels}")

    def values(episodes: Episodes) -> Tensor:
        parts = episodes.sequences()
        sizes = [len(part.context) + len(part.ids) for part in parts]
        if max(sizes) > (limit := context_length(classifier.config)):
            raise ValueError(f"an episode has {max(sizes)} tokens, and the critic reads {limit}")
        outputs: dict[int, Tensor] = {}
        with evaluating(classifier):
            for batch in similar_lengths(sizes, classifier.device):
                ids = right_padded(
                    [parts[n].context + parts[n].ids for n in batch], classifier.device
                )
                logits = classifier(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
                if logits.ndim != 3:
                    raise ValueError("this model scores whole texts; a critic scores each token")
                outputs.update(zip(batch, logits[..., 0], strict=True))
        found = torch.zeros(len(episodes), episodes.mask.shape[1] + 1, device=classifier.device)
        for n, (row, start, context, own) in enumerate(parts):
            found[row, start : start + len(own) + 1] = outputs[n][len(context) - 1 : sizes[n]]
        return found

    return values
